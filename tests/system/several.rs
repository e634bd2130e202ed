//! Several programs in one world.

use std::os::unix::fs::symlink;

use crate::support::{Cluster, Running, Scratch, scenes};

const COUPLED: &str = "tests/programs/coupled.c";

fn with_two_programs() -> Scratch {
    let scratch = Scratch::with_program(COUPLED);
    for name in ["air", "sea"] {
        std::fs::copy(scratch.path("coupled"), scratch.path(name)).unwrap();
    }
    scratch
}

#[test]
fn each_launcher_runs_every_program_with_its_number() {
    let scratch = with_two_programs();
    scratch.go();
    let wanted = "0 ./air a\n1 ./sea b :\n1 ./sea b :\n";
    let line = r"-n 1 ./air a : -n 2 ./sea b \:";
    assert_eq!(scratch.run(&format!("run {line}")).stderr, wanted);
    symlink(env!("CARGO_BIN_EXE_cmde"), scratch.path("mpiexec")).unwrap();
    let words = Vec::from_iter(line.split(' '));
    assert_eq!(
        Running::start(&mut scratch.command(scratch.path("mpiexec"), &words)).end().stderr,
        wanted
    );

    let line = line.replace(r"\:", r"'\:'");
    scratch.write("programs", "# The air first.\r\n0 ./air a\r\n1-2 ./sea b :\r\n");
    scratch.write(
        "job.sh",
        format!(
            "#!/bin/sh -e\n#SBATCH -n 3\nsrun {line}\nmpiexec {line}\nsrun --multi-prog programs\n"
        ),
    );
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 3");
    cluster.submit("-o out job.sh", &[]).wait().output();
    assert_eq!(scratch.read("out"), wanted.repeat(3));
}

#[test]
fn a_rank_comes_back_as_its_own_program() {
    let told = scenes::lone_recovery(&with_two_programs(), "-n 1 ./air a : -n 1 ./sea b");
    assert_eq!(told, "0 ./air a\n1 ./sea b\n");
}

#[test]
fn a_program_that_is_missing_stops_all_before_they_start() {
    with_two_programs().run("run -n 1 ./air : -n 1 ./land").assert_failed(127, "./land");
}
