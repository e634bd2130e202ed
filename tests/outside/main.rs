//! Programs built for the real MPICH, installed applications, and mpi4py's suite.
//! `tests/outside/run` installs what these need. If anything is missing, they fail.

mod applications;
mod browser;
mod buckets;
mod deployment;
mod hosts;
mod images;
mod installation;
mod mpi4py_suite;
mod nfs;
mod python;
mod released;
mod slurm;
#[path = "../support/mod.rs"]
mod support;
mod toolchains;

use support::{Cluster, Running, Scratch, source};

const LAPLACE: &str = "sweep 6000: 249.9929356226 V at the centre\n";
const PI: &str = "6283553 hits of 8000000: pi is about 3.141777\n";

fn installed(path: &str) -> String {
    let directory =
        std::env::var("CMDE_TEST_OUTSIDE").expect("run these tests with tests/outside/run");
    format!("{directory}/{path}")
}

fn python() -> String {
    installed("venv/bin/python")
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

fn under_mpich(scratch: &Scratch, launcher: &str, ranks: &str, program: &[&str]) -> String {
    let mut command = scratch.command(launcher, &[&["-n", ranks], program].concat());
    // With allocated windows, Debian's MPICH gives NWChem wrong energies.
    command.env("LD_LIBRARY_PATH", installed("mpich")).env("ARMCI_USE_WIN_ALLOCATE", "0");
    Running::start(&mut command).end().output()
}

/// MPICH's ranks spin, and take minutes when they outnumber the cores. So it gets two, and these
/// programs print the same on any number.
fn prints_what_mpich_prints(scratch: &Scratch, program: &[&str], last_line: &str) {
    let expected = under_mpich(scratch, "mpiexec.mpich", "2", program);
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
        &[&python(), &source("examples/laplace.py")],
        LAPLACE,
    );
}

#[test]
fn pi_in_python() {
    prints_what_mpich_prints(&Scratch::new(), &[&python(), &source("examples/pi.py")], PI);
}

/// Shows that the checks ask what MPICH gives, and that its header's constants mean the same here.
#[test]
fn the_conformance_programs_pass_under_mpich_and_as_it_builds_them() {
    for name in ["point_to_point", "collectives", "derived"] {
        let scratch = built_with_mpich(&format!("tests/programs/{name}.c"));
        assert_eq!(
            under_mpich(&scratch, "mpiexec.mpich", "3", &["./program"]),
            "all checks passed\n"
        );
        assert_eq!(scratch.run("run -n 3 ./program").output(), "all checks passed\n");
    }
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
