//! Ranks that share memory through a window.

use crate::support::ring::{end_ring, end_ring_in_attempt};
use crate::support::scenes::{self, kill_and_go_back};
use crate::support::{Cluster, Scratch, kill};

const SHARING: &str = "tests/programs/sharing.c";
const TABLE_BYTES: usize = 32 << 20;

#[test]
fn sharers_go_back_together_with_their_memory() {
    scenes::sharing(&Scratch::with_program(SHARING), "./sharing");
}

#[test]
fn the_ranks_of_each_machine_share_and_move_together() {
    let scratch = Scratch::with_program(SHARING);
    let cluster = Cluster::start(&scratch, "--executors 2 --slots 2");
    let job =
        cluster.submit("-n 4 --recovery executor --checkpoint-every 200ms ./sharing machine", &[]);
    let before = kill_and_go_back(&job, 3);
    assert_eq!(job.logs().stderr, "2 share\n");
    // Room enough, but not on one executor.
    for _ in 0..2 {
        cluster.add("executor --slots 1");
    }
    kill(cluster.pid_of(before.ranks[0].executor.as_ref().unwrap()));
    job.until("it waits", |job| {
        job.ranks[0].reason.as_ref().is_some_and(|reason| reason.contains("one executor"))
    });
    cluster.add("executor --slots 2");
    job.await_more_output();
    let ranks = job.await_running().ranks;
    assert!(ranks[0].executor == ranks[1].executor && ranks[2].executor == ranks[3].executor);
    end_ring_in_attempt(&job, 3);
}

#[test]
fn a_drain_moves_the_sharers_and_their_memory_is_stored_once() {
    let scratch = Scratch::with_program(SHARING);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 4 --checkpoint-servers 1");
    let job =
        cluster.submit("-n 4 --checkpoint-every 1h --savepoint-every 1h ./sharing world", &[]);
    job.await_more_output();
    let home = job.rank(0).executor.unwrap();
    cluster.add("executor --slots 4");
    cluster.run(&format!("drain {home}")).output();
    let moved = job.until("it has moved", |job| {
        job.ranks.iter().all(|rank| rank.pid.is_some() && rank.executor.as_ref() != Some(&home))
    });
    let stored: usize =
        scratch.contents("cluster/checkpoint-server-1").values().map(Vec::len).sum();
    assert!((TABLE_BYTES..2 * TABLE_BYTES).contains(&stored), "{stored}");
    job.await_more_output();
    end_ring_in_attempt(&job, moved.attempt);
}

#[test]
fn a_rank_that_shares_nothing_still_recovers_alone() {
    let scratch = Scratch::with_program(SHARING);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 4");
    let job = cluster.submit("-n 4 --recovery rank --checkpoint-every 100ms ./sharing pair", &[]);
    job.await_more_output();
    job.await_images(2, 1);
    job.kill_rank(2);
    job.await_more_output();
    end_ring(&job);
}

#[test]
fn machines_are_told_only_where_ranks_stay_together_and_a_window_over_two_is_refused() {
    let scratch = Scratch::with_program(SHARING);
    scratch.go();
    for (options, sharers) in
        [("", 1), ("--recovery executor", 4), ("--recovery job --executors 2", 2)]
    {
        let ended = scratch.run(&format!("run -n 4 {options} ./sharing machine"));
        assert_eq!((ended.status, ended.stderr), (Some(0), format!("{sharers} share\n")));
    }
    let ended = scratch.run("run -n 2 --executors 2 ./sharing world");
    assert!(ended.status != Some(0) && ended.stderr.contains("not on one executor"), "{ended:?}");
}

#[test]
fn ranks_that_are_parted_before_their_window_wait_to_come_together() {
    let scratch = Scratch::with_program(SHARING);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let job = cluster.submit("-n 2 ./sharing late", &[]);
    let before = job.await_running().ranks.remove(0);
    for _ in 0..2 {
        cluster.add("executor --slots 1");
    }
    cluster.run(&format!("drain {}", before.executor.as_ref().unwrap())).output();
    job.await_recovery(&before);
    scratch.write("begin", "");
    job.until("it waits", |job| {
        job.ranks[0].reason.as_ref().is_some_and(|reason| reason.contains("one executor"))
    });
    cluster.add("executor --slots 2");
    job.await_more_output();
    end_ring_in_attempt(&job, 2);
}

#[test]
fn a_window_that_is_never_freed_outlives_its_first_rank() {
    let scratch = Scratch::with_program(SHARING);
    scratch.go();
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let job = cluster.submit("-n 2 --savepoint-every 100ms ./sharing unfreed", &[]);
    let wanted = job.until("rank 0 exits", |job| job.ranks[0].finished).savepoints + 2;
    kill(job.until("it is saved", |job| job.savepoints >= wanted).ranks[1].pid.unwrap());
    job.until("it goes back", |job| job.attempt == 2);
    scratch.write("end", "");
    job.wait().output();
}
