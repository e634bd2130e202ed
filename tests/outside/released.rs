//! Jobs that release 0.1.0 began are finished by this code. Their images hold that release's libmp.

use std::sync::LazyLock;

use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use crate::installed;
use crate::support::{Cluster, Job, Running, Scratch, source, wait_until};

const LEDGER: &str = "tests/programs/ledger.c";

/// The path of the release's binary. Its first build takes minutes.
static RELEASED: LazyLock<String> = LazyLock::new(|| {
    let mut build = std::process::Command::new(source("tests/outside/install-released"));
    assert!(build.arg(installed("released")).status().unwrap().success());
    installed("released/cmde")
});

fn released(scratch: &Scratch, words: &str, more: &[&str]) -> String {
    let words = [&Vec::from_iter(words.split(' ')), more].concat();
    let mut command = scratch.command(&*RELEASED, &words);
    Running::start(command.env("CMDE_CLUSTER", "cluster")).end().output()
}

fn open_gate(scratch: &Scratch, gate: u32) {
    scratch.write(&format!("gate-{gate}"), "");
}

fn await_gate_under_release(scratch: &Scratch, gate: u32) {
    wait_until("the job is at its gate", || {
        released(scratch, "logs 1", &[]).contains(&format!("at gate {gate}"))
    });
}

/// Leaves job 1 suspended at its first gate, and unable to begin again from its start.
fn suspend_under_release(scratch: &Scratch, way: &str) {
    std::fs::create_dir(scratch.path("files")).unwrap();
    open_gate(scratch, 0);
    released(scratch, "cc -O2 -o ledger", &[&source(LEDGER)]);
    released(scratch, "local start cluster --executors 2", &[]);
    let options = "-n 2 --checkpoint-every 1h --savepoint-every 1h -o out";
    released(scratch, &format!("submit {options} ./ledger {way}"), &[]);
    await_gate_under_release(scratch, 1);
    released(scratch, "suspend 1", &[]);
    std::fs::remove_file(scratch.path("gate-0")).unwrap();
}

/// Returns whether the rank has come back alone.
fn kill_at_gate(job: &Job, gate: u32, rank: usize) -> bool {
    job.await_output(&format!("at gate {gate}"));
    let before = job.await_running();
    crate::support::kill(before.ranks[rank].pid.unwrap());
    let after = job.until("the rank is back", |job| {
        job.restarts > before.restarts && job.ranks[rank].pid.is_some()
    });
    after.attempt == before.attempt
}

fn assert_ends_as_with_no_fault(job: &Job, way: &str) {
    let (scratch, calm) = (job.cluster.scratch, Scratch::with_program(LEDGER));
    std::fs::create_dir(calm.path("files")).unwrap();
    (0..4).for_each(|gate| open_gate(&calm, gate));
    let output = calm.run(&format!("run -n 2 --no-journal ./ledger {way}")).output();
    open_gate(scratch, 3);
    job.wait().output();
    assert_eq!((&job.logs().output(), &scratch.read("out")), (&output, &output));
    assert!(scratch.contents("files") == calm.contents("files"), "{:#?}", job.status().events);
}

fn a_suspended_job_goes_on(way: &str) {
    let scratch = Scratch::new();
    let cluster = Cluster::stopped_at_the_end(&scratch);
    suspend_under_release(&scratch, way);
    released(&scratch, "local stop cluster", &[]);

    cluster.run("local start cluster").output();
    cluster.run("resume 1").output();
    let job = cluster.job(1);
    open_gate(&scratch, 1);
    // The release's library does not say when it is in MPI-IO, so all ranks go back.
    assert_eq!(kill_at_gate(&job, 2, 0), way == "plain");
    // The second kill goes back to an image that this code has taken.
    cluster.run("suspend 1").output();
    let savepoints = job.status().savepoints;
    cluster.run("resume 1").output();
    open_gate(&scratch, 2);
    let is_alone = kill_at_gate(&job, 3, 1);
    // A job that has gone back saves often, and a rank with an image from after its MPI-IO needs no other.
    let may_be_alone = way == "plain" || job.status().savepoints > savepoints;
    assert!(if is_alone { may_be_alone } else { way != "plain" }, "{:#?}", job.status().events);
    assert_ends_as_with_no_fault(&job, way);
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn a_suspended_job_that_writes_files_goes_on_through_kills() {
    a_suspended_job_goes_on("plain");
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn a_suspended_job_that_uses_mpi_io_goes_on_through_kills() {
    a_suspended_job_goes_on("mpi-io");
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn a_job_whose_cluster_was_killed_goes_back_to_its_savepoint() {
    let scratch = Scratch::new();
    let cluster = Cluster::stopped_at_the_end(&scratch);
    suspend_under_release(&scratch, "plain");
    released(&scratch, "resume 1", &[]);
    open_gate(&scratch, 1);
    await_gate_under_release(&scratch, 2);
    let pids = scratch.processes();
    for each in [Signal::SIGSTOP, Signal::SIGKILL] {
        for &pid in &pids {
            // A rank may have ended with its executor.
            let _ = signal::kill(Pid::from_raw(pid as i32), each);
        }
    }

    cluster.replace(&pids);
    let job = cluster.job(1);
    job.until("a third attempt", |job| job.attempt == 3);
    open_gate(&scratch, 2);
    assert!(kill_at_gate(&job, 3, 0));
    assert_ends_as_with_no_fault(&job, "plain");
}
