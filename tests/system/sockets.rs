//! Ranks that hold sockets and inotify watches.

use crate::support::ring::end_ring;
use crate::support::{Cluster, Scratch};

#[test]
fn a_rank_with_sockets_and_a_watch_recovers_from_its_images() {
    let scratch = Scratch::with_program("tests/programs/sockets.c");
    let cluster = Cluster::start(&scratch, "--executors 2 --slots 1");
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./sockets", &[]);
    job.await_output("step 10\n");
    for _ in 0..2 {
        job.await_images(0, 2);
        assert!(job.kill_rank(0).image.is_some());
    }
    job.await_images(0, 2);
    assert!(job.kill_executor_of(0).image.is_some());
    job.await_images(0, 1);
    assert!(end_ring(&job) > 10);
}
