//! `MPI_THREAD_MULTIPLE`.

use crate::support::ring::end_ring;
use crate::support::scenes;
use crate::support::{Cluster, Scratch};

const THREADS: &str = "tests/programs/threads.c";

#[test]
fn threads_that_call_at_once_go_back_with_the_whole_job() {
    scenes::racing_threads(&Scratch::with_program(THREADS), "./threads");
}

#[test]
fn threads_that_take_turns_keep_lone_recovery() {
    let scratch = Scratch::with_program(THREADS);
    let cluster = Cluster::start(&scratch, "--executors 2 --slots 1");
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./threads taking", &[]);
    job.await_images(0, 2);
    job.kill_rank(0);
    job.await_more_output();
    assert_eq!(job.rank(1).incarnation, 1);
    end_ring(&job);
}
