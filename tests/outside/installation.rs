//! The ways to get the binary. Each is a whole release build.

use std::process::Command;

use crate::support::{Running, Scratch, source};
use crate::{PI, built_with_mpich};

/// In the checkout, and with the builder's own variables.
fn build(script: &str, scratch: &Scratch) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).arg(scratch.path("")).current_dir(source(""));
    Running::start(&mut command).end_slowly().output()
}

#[test]
#[ignore = "it needs `tests/outside/run --all`"]
fn the_archive_and_an_install_from_git_work_outside_the_checkout() {
    let scratch = built_with_mpich("examples/pi.c");
    // The archive's binary is that of `cargo install --path .`
    build(r#"tar -xzf "$(deploy/archive)" -C "$0" --strip-components=1"#, &scratch);
    build(
        r#"cargo install --locked --git "file://$PWD" cmde --root "$0" --target-dir target"#,
        &scratch,
    );
    for binary in ["./cmde", "bin/cmde"] {
        let run = |words: &[&str]| {
            Running::start(
                scratch
                    .command(scratch.path(binary), words)
                    .env("XDG_CACHE_HOME", scratch.path("cache")),
            )
            .end()
        };
        run(&["demo"]).output();
        assert!(run(&["run", "-n", "3", "./program"]).output().ends_with(PI));
    }
    assert!(
        scratch.path("man/cmde-run.1").exists() && scratch.path("completions/cmde.zsh").exists()
    );
}

#[test]
#[ignore = "it needs `tests/outside/run --all`"]
fn the_packages_build_from_what_is_in_them() {
    // Cargo's own verification builds the dependencies again for each of some twenty packages. So all
    // are unpacked, and checked as one workspace in which they find one another by version.
    let script = r#"
        cargo package --workspace --locked --allow-dirty --no-verify --target-dir "$0"
        cp Cargo.lock "$0" && cd "$0" && mkdir unpacked
        printf '[workspace]\nresolver = "3"\nmembers = ["unpacked/*"]\n[patch.crates-io]\n' > Cargo.toml
        for package in package/*.crate; do
            tar -xzf "$package" -C unpacked
            name=$(basename "$package" .crate)
            echo "${name%-*} = { path = 'unpacked/$name' }" >> Cargo.toml
        done
        cargo check --workspace --target-dir target
        ls unpacked"#;
    let listed = build(script, &Scratch::new());
    assert!(listed.contains(&format!("cmde-{}\n", env!("CARGO_PKG_VERSION"))), "{listed}");
}
