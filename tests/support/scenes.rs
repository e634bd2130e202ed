//! Kills of test programs that are built for either binary interface.

use cmde_protocol::status::JobStatus;

use super::ring::{end_ring, end_ring_in_attempt};
use super::{Cluster, Job, Scratch, kill};

/// Kills a rank once the job has been saved anew, and waits until all have gone back and on.
pub fn kill_and_go_back(job: &Job, rank: usize) -> JobStatus {
    job.await_more_output();
    let wanted = job.status().savepoints + 1;
    job.until("it is saved", |job| job.savepoints >= wanted);
    let before = job.await_running();
    kill(before.ranks[rank].pid.unwrap());
    job.until("it goes back", |job| job.attempt > before.attempt);
    job.await_more_output();
    job.await_running()
}

/// For `threads.c`.
pub fn racing_threads(scratch: &Scratch, program: &str) {
    let cluster = Cluster::start(scratch, "--executors 2 --slots 2");
    let job = cluster.submit(&format!("-n 3 --checkpoint-every 200ms {program} racing"), &[]);
    for rank in [0, 2] {
        let after = kill_and_go_back(&job, rank);
        assert!(after.events.iter().any(|event| event.message.contains("threads")), "{after:#?}");
    }
    end_ring_in_attempt(&job, 3);
}

/// For `spawns.c`. The root and a child die during the spawn, and then a child, the root and an executor.
pub fn spawning(scratch: &Scratch, program: &str, interval: &str) {
    let cluster = Cluster::start(scratch, "--executors 4 --slots 1");
    let job = cluster.submit(&format!("-n 2 --checkpoint-every {interval} {program} ring"), &[]);
    job.until("it has spawned", |job| job.ranks.len() == 4);
    job.kill_rank(0);
    job.kill_rank(2);
    scratch.write("meet", "");
    for rank in [2, 0] {
        job.await_more_output();
        (interval != "1h").then(|| job.await_images(rank, 1));
        assert_eq!(job.kill_rank(rank).image.is_some(), interval != "1h");
    }
    job.kill_executor_of(2);
    job.await_more_output();
    end_ring(&job);
    assert_eq!(
        Vec::from_iter(job.status().ranks.iter().map(|rank| rank.incarnation)),
        [3, 1, 4, 1]
    );
    assert_children_wrote_each_step_once(&job);
}

pub fn assert_children_wrote_each_step_once(job: &Job) {
    for child in ["child-0", "child-1"] {
        assert_eq!(job.cluster.scratch.read(child), job.logs().stdout);
    }
}

/// For `sharing.c`.
pub fn sharing(scratch: &Scratch, program: &str) {
    let cluster = Cluster::start(scratch, "--executors 1 --slots 3");
    let job = cluster.submit(&format!("-n 3 --checkpoint-every 200ms {program} world"), &[]);
    for rank in [1, 0] {
        assert!(kill_and_go_back(&job, rank).ranks.iter().all(|rank| rank.group == 0));
    }
    end_ring_in_attempt(&job, 3);
}

/// For a program of two ranks that prints its steps. Rank 0 is killed before and after it has an image.
pub fn lone_recovery(scratch: &Scratch, command: &str) -> String {
    let cluster = Cluster::start(scratch, "--executors 2 --slots 1");
    let job = cluster.submit(&format!("--checkpoint-every 1h {command}"), &[]);
    job.await_more_output();
    assert_eq!(job.kill_rank(0).image, None);
    job.await_more_output();
    let before = job.rank(0);
    cluster.add("executor");
    cluster.run(&format!("drain {}", before.executor.as_ref().unwrap())).output();
    job.await_recovery(&before);
    assert!(job.kill_rank(0).image.is_some());
    job.await_more_output();
    end_ring(&job);
    job.logs().stderr
}
