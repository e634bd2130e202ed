//! Builds `libmpi.so.12` and its two stubs for the binary to embed, because `cargo install` installs binaries alone.

use std::env;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let root = PathBuf::from(env::var("OUT_DIR")?).join("libmpi");
    fs::create_dir_all(&root)?;
    // Clippy makes no binary, so any file will do.
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    if env::var_os("CLIPPY_ARGS").is_some() {
        for variable in ["CMDE_LIBRARY", "CMDE_OPEN_MPI_STUB", "CMDE_FORTRAN_STUB"] {
            println!("cargo::rustc-env={variable}={}", env::current_exe()?.display());
        }
        return Ok(());
    }
    // In a packaged build the crates name one another by version, and the patches find them.
    let mut paths = Vec::new();
    for name in ["libmp", "mailbox", "protocol", "task-list"] {
        let source =
            env::var(format!("DEP_CMDE_{}_SOURCE", name.to_uppercase().replace('-', "_")))?;
        println!("cargo::rerun-if-changed={source}/src");
        println!("cargo::rerun-if-changed={source}/Cargo.toml");
        paths.push(format!("cmde-{name} = {{ path = {source:?} }}"));
    }
    let manifest = format!(
        r#"
        [package]
        name = "mpi"
        edition = "2024"

        [lib]
        path = "lib.rs"
        crate-type = ["cdylib"]

        [dependencies]
        {}

        [patch.crates-io]
        {}

        [profile.release]
        codegen-units = 1
        lto = true
        panic = "abort"
        strip = "debuginfo"

        [workspace]
        "#,
        paths[0],
        paths[1..].join("\n"),
    );
    fs::write(root.join("Cargo.toml"), manifest)?;
    fs::write(root.join("lib.rs"), "extern crate cmde_libmp;\n")?;
    println!("cargo::rerun-if-changed=Cargo.lock");
    fs::copy("Cargo.lock", root.join("Cargo.lock"))?;

    let target = env::var("TARGET")?;
    let built = Command::new(env::var("CARGO")?)
        .args(["rustc", "--release", "--offline", "--target", &target, "--target-dir", "target"])
        .args(["--", "-Clink-arg=-Wl,-soname,libmpi.so.12"])
        .current_dir(&root)
        // The user's flags are left out: an image must not need more of a processor than its program.
        .env("CARGO_ENCODED_RUSTFLAGS", "--cfg=cmde_exports")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .status()?;
    if !built.success() {
        return Err("libmpi.so.12 did not build".into());
    }
    let library = root.join("target").join(target).join("release/libmpi.so");
    println!("cargo::rustc-env=CMDE_LIBRARY={}", library.display());

    let face = PathBuf::from(env::var("DEP_CMDE_LIBMP_SOURCE")?).join("src/abi/open_mpi");
    let [objects, stub] = ["objects.rs", "stub.rs"].map(|name| face.join(name));
    let modules =
        format!("#[macro_use] #[path = {objects:?}] mod objects; #[path = {stub:?}] mod stub;");
    let open_mpi = build_stub(&root, "libmpi.so.40", &modules, &library)?;
    println!("cargo::rustc-env=CMDE_OPEN_MPI_STUB={}", open_mpi.display());
    let fortran = build_stub(&root, "libmpi_mpifh.so.40", "", &open_mpi)?;
    println!("cargo::rustc-env=CMDE_FORTRAN_STUB={}", fortran.display());
    Ok(())
}

/// Builds a small library that needs the one at `next`, and finds that in its own directory.
fn build_stub(root: &Path, name: &str, code: &str, next: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let (source, library) = (root.join("stub.rs"), root.join(name));
    let handler = "#[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! { loop {} }";
    fs::write(&source, format!("#![no_std] {handler} {code}"))?;
    let linking =
        format!("-Clink-args=-nostartfiles -Wl,-soname,{name},-rpath,$ORIGIN,--no-as-needed");
    let built = Command::new(env::var("RUSTC")?)
        .args([
            "--edition=2024",
            "--crate-type=cdylib",
            "--cfg=cmde_exports",
            "--target",
            &env::var("TARGET")?,
        ])
        .args(["-Copt-level=2", "-Cpanic=abort", "-Cstrip=symbols", &linking])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .arg(format!("-Clink-arg={}", next.display()))
        .args([Path::new("-o"), &library, &source])
        .status()?;
    built.success().then_some(library).ok_or_else(|| format!("{name} did not build").into())
}
