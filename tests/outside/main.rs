//! Programs built for the real MPICH, and Python on the wheels of mpi4py and NumPy.
//! `tests/outside/run` installs what these need. If anything is missing, they fail.

mod hosts;
#[path = "../support/mod.rs"]
mod support;

use support::{Cluster, Running, Scratch, source};

const LAPLACE: &str = "sweep 6000: 249.9929356226 V at the centre\n";
const PI: &str = "6283553 hits of 8000000: pi is about 3.141777\n";

fn installed(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set: run these tests with tests/outside/run"))
}

fn built_with_mpich(path: &str) -> Scratch {
    let scratch = Scratch::new();
    Running::start(
        &mut scratch.command("mpicc.mpich", &["-O2", "-w", "-o", "program", &source(path)]),
    )
    .end()
    .output();
    scratch
}

fn under_mpich(scratch: &Scratch, ranks: &str, program: &[&str]) -> String {
    let mut command = scratch.command("mpiexec.mpich", &[&["-n", ranks], program].concat());
    Running::start(command.env("LD_LIBRARY_PATH", installed("CMDE_TEST_MPICH_LIBRARIES")))
        .end()
        .output()
}

/// MPICH's ranks spin, and take minutes when they outnumber the cores. So it gets two, and these
/// programs print the same on any number.
fn prints_what_mpich_prints(scratch: &Scratch, program: &[&str], last_line: &str) {
    let expected = under_mpich(scratch, "2", program);
    assert!(expected.ends_with(last_line), "{expected}");
    let calm = Running::start(&mut scratch.cmde("run -n 4", program)).end();
    assert_eq!((calm.status, &calm.stdout, &calm.stderr[..]), (Some(0), &expected, ""));
    assert_eq!(Cluster::start(scratch, "").run_with_kills(program), expected);
}

#[test]
fn laplace_built_with_mpich() {
    prints_what_mpich_prints(&built_with_mpich("examples/laplace.c"), &["./program"], LAPLACE);
}

#[test]
fn pi_built_with_mpich() {
    prints_what_mpich_prints(&built_with_mpich("examples/pi.c"), &["./program"], PI);
}

#[test]
fn laplace_in_python() {
    prints_what_mpich_prints(
        &Scratch::new(),
        &[&installed("CMDE_TEST_PYTHON"), &source("examples/laplace.py")],
        LAPLACE,
    );
}

#[test]
fn pi_in_python() {
    prints_what_mpich_prints(
        &Scratch::new(),
        &[&installed("CMDE_TEST_PYTHON"), &source("examples/pi.py")],
        PI,
    );
}

/// Shows that the checks ask what MPICH gives, and that its header's constants mean the same here.
#[test]
fn the_conformance_programs_pass_under_mpich_and_as_it_builds_them() {
    for path in ["tests/programs/point_to_point.c", "tests/programs/collectives.c"] {
        let scratch = built_with_mpich(path);
        assert_eq!(under_mpich(&scratch, "3", &["./program"]), "all checks passed\n");
        assert_eq!(scratch.run("run -n 3 ./program").output(), "all checks passed\n");
    }
}

#[test]
fn every_constant_and_prototype_is_mpichs() {
    let (scratch, header) = (Scratch::new(), cmde_libmp::header());
    let mut program = String::from("#include <stddef.h>\n#include <mpi.h>\n");
    for line in header.lines() {
        let define = line.strip_prefix("#define ").and_then(|rest| rest.split_once(' '));
        match define {
            // cmde reports MPI 3.1, and a function's address is no constant.
            Some(("MPI_VERSION" | "MPI_SUBVERSION" | "MPI_COMM_DUP_FN", _)) => {}
            Some((name, value)) => {
                program += &format!("_Static_assert((long){name} == (long){value}, \"{name}\");\n")
            }
            // A declaration that differs from an earlier one does not compile.
            None if line.starts_with("int ") || line.starts_with("double ") => {
                program += &format!("{line}\n")
            }
            None => {}
        }
    }
    assert!(program.lines().count() > 300);
    program += "_Static_assert(sizeof(MPI_Status) == 20 && offsetof(MPI_Status, MPI_SOURCE) == 8, \"MPI_Status\");\n";
    std::fs::write(scratch.path("same.c"), program).unwrap();
    Running::start(&mut scratch.command("mpicc.mpich", &["-fsyntax-only", "same.c"]))
        .end()
        .output();
}

#[test]
fn a_racing_master_built_with_mpich_survives() {
    let scratch = built_with_mpich("tests/programs/master.c");
    let cluster = Cluster::start(&scratch, "");
    let job = cluster.submit("-n 4 --checkpoint-every 100ms ./program", &[]);
    job.await_images(0, 2);
    job.kill_rank(0);
    job.kill_executor_of(0);
    scratch.go();
    assert!(job.output().ends_with("the master and its workers agree\n"));
}
