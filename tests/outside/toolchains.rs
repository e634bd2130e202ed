//! MPICH's header, other languages' bindings, and build systems.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;

use crate::support::{Cluster, Running, Scratch, source};
use crate::{PASSED, PI, Peer, installed, succeeds};

/// The header of MPICH 4.0 lacks these, or says that it does not have them.
const NEWER: [&str; 10] = [
    "MPI_BUFFER_AUTOMATIC",
    "MPI_COMPLEX4",
    "MPI_INTEGER16",
    "MPI_LOGICAL1",
    "MPI_LOGICAL16",
    "MPI_LOGICAL2",
    "MPI_LOGICAL4",
    "MPI_LOGICAL8",
    "MPI_REAL2",
    "MPIX_BFLOAT16",
];

fn header_agrees_with(include: &str, lacking: &[&str]) {
    let (scratch, header) = (Scratch::new(), cmde_libmp::header());
    let mut program = String::from("#include <stddef.h>\n#include <mpi.h>\n");
    for line in header.lines() {
        let define = line.strip_prefix("#define ").and_then(|rest| rest.split_once(' '));
        match define {
            // cmde reports MPI 3.1, and a function's address is no constant.
            Some(("MPI_VERSION" | "MPI_SUBVERSION", _) | (_, "MPIR_Dup_fn")) => {}
            Some((name, _)) if lacking.contains(&name) => {}
            Some((name, value)) => {
                program += &format!("_Static_assert((long){name} == (long){value}, \"{name}\");\n")
            }
            // A declaration that differs from an earlier one does not compile. Conversions are macros there.
            None if line.ends_with(");") && !line.contains("2f(") && !line.contains("2c(") => {
                program += &format!("{line}\n")
            }
            None => {}
        }
    }
    assert!(program.lines().count() > 1300);
    let layout = "sizeof(MPI_Status), offsetof(MPI_Status, MPI_SOURCE), offsetof(MPI_Status, MPI_TAG), \
        offsetof(MPI_Status, MPI_ERROR), sizeof(MPI_F08_status), sizeof(MPI_File), sizeof(MPI_Win), sizeof(MPI_Aint), \
        sizeof(MPI_Count), sizeof(MPI_Offset), sizeof(MPI_Fint)";
    let main = format!(
        "#include <stdio.h>\nint main(void) {{ size_t all[] = {{{layout}}}; \
         for (size_t at = 0; at < sizeof all / sizeof *all; at++) printf(\"%zu \", all[at]); }}\n"
    );
    std::fs::write(scratch.path("theirs.c"), program + &main).unwrap();
    std::fs::write(scratch.path("ours.c"), format!("#include <mpi.h>\n{main}")).unwrap();
    succeeds(&scratch, "cc", &["-w", "-I", include, "-o", "theirs", "theirs.c"]);
    scratch.run("cc -Wall -Wextra -Wpedantic -Werror -o ours ours.c").output();
    assert_eq!(succeeds(&scratch, "./ours", &[]), succeeds(&scratch, "./theirs", &[]));
}

#[test]
fn every_constant_prototype_and_layout_is_mpichs() {
    header_agrees_with("/usr/include/x86_64-linux-gnu/mpich", &NEWER);
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn and_that_of_mpich_5() {
    header_agrees_with(&installed("conda/include"), &[]);
}

pub fn library_directory(scratch: &Scratch) -> String {
    let shown = scratch.run("cc -show").output();
    shown.split_whitespace().find_map(|word| word.strip_prefix("-L")).unwrap().into()
}

#[test]
fn every_function_of_mpichs_is_exported() {
    let scratch = Scratch::new();
    let functions = |library: &str| -> BTreeSet<String> {
        let symbols =
            succeeds(&scratch, "nm", &["-D", "--defined-only", "--format=just-symbols", library]);
        symbols
            .lines()
            .filter(|name| name.trim_start_matches('P').starts_with("MPI_"))
            .map(Into::into)
            .collect()
    };
    let ours = functions(&format!("{}/libmpi.so.12", library_directory(&scratch)));
    let theirs = functions("/usr/lib/x86_64-linux-gnu/libmpich.so.12");
    assert!(theirs.len() > 1000);
    assert_eq!(theirs.difference(&ours).collect::<Vec<_>>(), [""; 0]);
}

fn fortran_works_with_each_binding(peer: Peer) {
    for binding in ["-DBINDING=77", "-DBINDING=90", "-DBINDING=2008"] {
        let scratch = Scratch::new();
        let build = |name: &str| {
            let program = source(&format!("tests/programs/{name}.F90"));
            peer.compile(
                &scratch,
                "mpif90",
                &["-fallow-argument-mismatch", binding, "-o", name, &program],
            );
        };
        // MPICH's programs have its own bindings, and only Open MPI's have ours.
        if matches!(peer, Peer::OpenMpi | Peer::OpenMpi5) {
            build("conventions");
            assert_eq!(peer.run(&scratch, "2", &["./conventions"]), PASSED);
            assert_eq!(scratch.run("run -n 3 ./conventions").output(), PASSED);
        }
        build("bindings");
        let cluster = Cluster::start(&scratch, "");
        let job = cluster.submit("-n 3 --checkpoint-every 100ms ./bindings", &[]);
        job.await_images(1, 3);
        assert!(job.kill_rank(1).image.is_some());
        job.await_images(0, 1);
        job.kill_rank(0);
        scratch.go();
        assert_eq!(job.output(), PASSED);
    }
}

#[test]
fn mpichs_fortran_survives_kills_with_each_binding() {
    fortran_works_with_each_binding(Peer::Mpich);
}

#[test]
fn open_mpis_fortran_survives_kills_with_each_binding() {
    fortran_works_with_each_binding(Peer::OpenMpi);
}

/// These programs have an RPATH that leads to the real libraries.
#[test]
fn and_that_of_open_mpi_5() {
    fortran_works_with_each_binding(Peer::OpenMpi5);
}

#[test]
fn mpichs_cxx_library_calls_back_and_throws() {
    let scratch = Scratch::new();
    succeeds(&scratch, "mpicxx.mpich", &[&source("tests/programs/bindings.cpp")]);
    assert_eq!(scratch.run("run -n 2 ./a.out").output(), "2 7 1 1\n");
}

/// With `mpicc` and `mpiexec` in its `bin`.
fn with_wrappers() -> Scratch {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("bin")).unwrap();
    for name in ["mpicc", "mpicxx", "mpiexec"] {
        symlink(env!("CARGO_BIN_EXE_cmde"), scratch.path("bin").join(name)).unwrap();
    }
    scratch
}

/// Only cmde's library names cmde when another launcher has started it.
fn is_built_for_cmde(scratch: &Scratch, program: &str) {
    Running::start(scratch.command(program, &[]).env("PMI_SIZE", "2"))
        .end()
        .assert_failed(15, "this program needs cmde");
    assert!(succeeds(scratch, "bin/mpiexec", &["-n", "2", program]).ends_with(PI));
}

#[test]
fn cmake_and_pkg_config_find_it() {
    let (scratch, pi) = (with_wrappers(), source("examples/pi.c"));
    let project = format!(
        "cmake_minimum_required(VERSION 3.18)\nproject(pi C CXX)\nfind_package(MPI 3.1 REQUIRED)\n\
         add_executable(pi {pi})\ntarget_link_libraries(pi MPI::MPI_C)\n"
    );
    std::fs::write(scratch.path("CMakeLists.txt"), project).unwrap();
    succeeds(
        &scratch,
        "cmake",
        &["-B", "build", &format!("-DMPI_HOME={}", scratch.path("").display())],
    );
    succeeds(&scratch, "cmake", &["--build", "build"]);
    is_built_for_cmde(&scratch, "build/pi");

    let path = format!("PKG_CONFIG_PATH={}", library_directory(&scratch));
    let flags = succeeds(&scratch, "env", &[&path, "pkg-config", "--cflags", "--libs", "mpi"]);
    succeeds(
        &scratch,
        "cc",
        &[pi.as_str()].into_iter().chain(flags.split_whitespace()).collect::<Vec<_>>(),
    );
    is_built_for_cmde(&scratch, "./a.out");
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn the_mpi_crate_builds_against_it() {
    let scratch = with_wrappers();
    let manifest = "[package]\nname = 'sum'\nedition = '2021'\n[[bin]]\nname = 'sum'\npath = 'sum.rs'\n\
        [dependencies]\nmpi = { version = '0.8', default-features = false }\n";
    let program = "use mpi::traits::*; fn main() {
        let (universe, mut sum) = (mpi::initialize().unwrap(), 0);
        let (world, add) = (universe.world(), mpi::collective::SystemOperation::sum());
        world.all_reduce_into(&(world.rank() + 1), &mut sum, add);
        if world.rank() == 0 { println!(\"{sum} from {}\", mpi::environment::library_version().unwrap()) }
    }";
    std::fs::write(scratch.path("Cargo.toml"), manifest).unwrap();
    std::fs::write(scratch.path("sum.rs"), program).unwrap();
    let wrapper = format!("MPICC={}", scratch.path("bin/mpicc").display());
    succeeds(
        &scratch,
        "env",
        &[&wrapper, env!("CARGO"), "build", "--quiet", "--target-dir", "target"],
    );
    let needed = succeeds(&scratch, "readelf", &["--dynamic", "target/debug/sum"]);
    assert!(needed.contains("[libmpi.so.12]"), "{needed}");
    assert!(scratch.run("run -n 3 target/debug/sum").output().starts_with("6 from cmde"));
}
