//! `MPI_Comm_spawn`.

use cmde_protocol::Role;
use rand::SeedableRng;

use crate::support::faults::Fault;
use crate::support::ring::{end_ring, end_ring_in_attempt};
use crate::support::scenes::{self, assert_children_wrote_each_step_once};
use crate::support::{Cluster, Scratch, kill};

const SPAWNS: &str = "tests/programs/spawns.c";

#[test]
fn children_get_their_programs_arguments_and_hints_and_refusals_reach_every_parent() {
    let scratch = Scratch::with_program(SPAWNS);
    scratch.write("below/file", "");
    for options in [
        "-n 1",
        "-n 3 --executors 2",
        "-n 2 --recovery job --executors 2",
        "-n 2 --recovery executor",
    ] {
        let ended = scratch.run(&format!("run {options} --universe-size 9 ./spawns checks"));
        assert_eq!(ended.output(), "all checks passed\n");
    }
}

#[test]
fn kills_during_and_after_a_spawn_start_nothing_twice() {
    for interval in ["1h", "100ms"] {
        scenes::spawning(&Scratch::with_program(SPAWNS), "./spawns", interval);
    }
}

#[test]
fn a_job_goes_back_to_before_its_spawn_and_to_after_it() {
    let scratch = Scratch::with_program(SPAWNS);
    scratch.write("meet", "");
    let cluster = Cluster::start(&scratch, "--executors 2 --slots 2");
    let job = cluster.submit("-n 2 --checkpoint-every 1h --savepoint-every 1h ./spawns ring", &[]);
    let random = &mut rand_pcg::Pcg64::seed_from_u64(0);
    for fault in [
        Fault::KillAll(Some(Role::ChannelMemory)),
        Fault::Suspend,
        Fault::KillAll(Some(Role::ChannelMemory)),
    ] {
        job.await_more_output();
        let before = job.status().attempt;
        assert!(fault.inject(&job, random));
        job.until("a new attempt", |job| job.attempt > before);
    }
    job.await_more_output();
    assert_eq!(job.status().ranks.len(), 4);
    end_ring_in_attempt(&job, 4);
    assert_children_wrote_each_step_once(&job);
}

#[test]
fn children_without_room_wait_with_a_reason_and_outlive_the_dispatcher() {
    let scratch = Scratch::with_program(SPAWNS);
    scratch.write("meet", "");
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let job = cluster.submit("-n 1 ./spawns ring", &[]);
    job.until("it says why", |job| {
        job.ranks
            .get(2)
            .and_then(|child| child.reason.as_ref())
            .is_some_and(|reason| reason.contains("free slot"))
    });
    assert!(
        Fault::KillAll(Some(Role::Dispatcher)).inject(&job, &mut rand_pcg::Pcg64::seed_from_u64(0))
    );
    cluster.add("executor");
    job.await_more_output();
    end_ring(&job);
    assert_eq!(job.status().ranks.len(), 3);
}

#[test]
fn a_step_spawns_within_the_room_of_its_script() {
    let scratch = Scratch::with_program(SPAWNS);
    scratch.write(
        "job.sh",
        "#!/bin/sh\n#SBATCH -n 3\nsrun -n 1 ./spawns count 2\nsrun -n 1 ./spawns count 3\n",
    );
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 8");
    let job = cluster.submit("-o out job.sh", &[]);
    assert_ne!(job.wait().status, Some(0));
    let logs = job.logs();
    let printed = logs.stdout + &logs.stderr;
    assert!(
        printed.starts_with("granted, in a universe of 3\n") && printed.contains("larger --ntasks"),
        "{printed}"
    );
}

#[test]
fn a_job_whose_children_come_and_go_is_saved() {
    let scratch = Scratch::with_program(SPAWNS);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let job = cluster.submit("-n 1 --savepoint-every 100ms ./spawns cycles", &[]);
    assert!(job.until("it is saved", |job| job.savepoints >= 3).ranks.len() < 200);
    end_ring(&job);
}

#[test]
fn a_parent_whose_group_has_exited_children_finds_room_again() {
    let scratch = Scratch::with_program(SPAWNS);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let job = cluster
        .submit("-n 1 --checkpoint-every 1h --savepoint-every 1h ./spawns cycles 100000", &[]);
    let joined = job.until("a member has exited", |job| {
        job.ranks.iter().any(|rank| rank.finished && rank.group == 0)
    });
    kill(joined.ranks[0].pid.unwrap());
    job.until("it goes back", |job| job.attempt == 2);
    job.await_more_output();
    end_ring_in_attempt(&job, 2);
}

/// The parent dies after its synchronous send, before it has heard that the child has taken it.
#[test]
fn a_replay_that_polls_for_the_answer_of_an_exited_child_goes_on() {
    let scratch = Scratch::with_program(SPAWNS);
    scratch.go();
    for message in 3..=6 {
        assert_eq!(
            scratch
                .run(&format!("run -n 1 --chaos kill:rank=0@message={message} ./spawns cycles"))
                .output(),
            "step 0\n"
        );
    }
}
