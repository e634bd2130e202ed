//! Clusters and components that stop in order, and machines that stand still.

use std::time::Duration;

use cmde_protocol::Role;
use cmde_protocol::status::{ComponentState, EventKind};
use nix::sys::signal::Signal;

use crate::support::metadata::Metadata;
use crate::support::ring::{
    SCENES, await_more_steps, end_ring, end_ring_in_attempt, is_ring_output, steps_taken,
};
use crate::support::{Cluster, Running, Scratch, send_signal, wait_until};

#[test]
fn a_local_cluster_saves_its_jobs_when_it_stops_and_nothing_is_lost() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 3");
    let job = cluster.submit("-n 2 ./scenes ring", &[]);
    scratch.write("apart/here", "");
    let unsavable = cluster.submit("sh -c", &["cd apart; exec ../scenes socket"]);
    unsavable.await_output("step 10\n");
    for _ in 0..2 {
        await_more_steps(&scratch, 0);
        unsavable.await_more_output();
        let stopped = cluster.run("local stop cluster");
        stopped.assert_failed(0, "job 2 has not been saved");
        assert!(!stopped.stderr.contains("job 1") && scratch.processes().is_empty(), "{stopped:?}");
        cluster.run("local start cluster").output();
        let components = cluster.status("").components;
        assert!(components.iter().all(|one| one.state != ComponentState::Lost), "{components:#?}");
    }
    end_ring_in_attempt(&job, 3);
    assert_eq!(steps_taken(&scratch, 0), job.logs().stdout.lines().count());
    assert_eq!(job.history()[0].restarts, 0);
    scratch.write("apart/go", "");
    assert!(unsavable.wait().status == Some(0) && is_ring_output(&unsavable.logs().stdout));
}

#[test]
fn a_process_that_only_has_the_id_in_a_lock_is_not_signalled() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let mut bystander = Running::start(&mut scratch.command("sleep", &["600"]));
    // So the lock looks from another host: held, with an id that means something else here.
    let (path, up) = ("cluster/executor-1/lock", cluster.up().len());
    let own = scratch.read(path);
    scratch.write(path, format!("{}\n", bystander.child.id()));
    let refused = cluster.run("local stop cluster");
    scratch.write(path, own);
    refused.assert_failed(2, "runs on another host");
    assert!(bystander.child.try_wait().unwrap().is_none() && cluster.up().len() == up);
}

#[test]
fn an_executor_hands_over_at_its_clouds_notice_and_has_left() {
    for cloud in ["aws", "gce", "azure"] {
        let (mut scratch, service) = (Scratch::with_program(SCENES), Metadata::start());
        scratch.variables.push(service.variable());
        let cluster = Cluster::start(&scratch, "--executors 0");
        let spot = scratch.start(&format!(
            "executor --cluster cluster --state spot --slots 2 --preemption-notice {cloud}"
        ));
        let job = cluster.submit("-n 2 ./scenes ring", &[]);
        await_more_steps(&scratch, 0);
        cluster.run("local add cluster executor --slots 2").output();
        wait_until("it has asked in vain", || service.polls() > 1);
        let id = job.rank(0).executor.unwrap();
        assert_eq!(cluster.pid_of(&id), spot.child.id());
        service.give_notice();
        spot.end().assert_failed(0, "about to take this machine back");
        let has_left = || {
            cluster
                .status("")
                .components
                .iter()
                .any(|one| one.id == id && one.state == ComponentState::Left)
        };
        wait_until("it has left", has_left);
        assert_eq!(end_ring(&job), steps_taken(&scratch, 0));
        assert!(job.status().events.iter().all(|event| event.kind != EventKind::ExecutorLost));
    }
}

#[test]
fn a_machines_sleep_is_no_fault_and_does_not_count_against_a_time_limit() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let job = cluster.submit("--time 20s sh -c", &["until [ -e go ]; do sleep 0.02; done"]);
    job.await_running();
    let mut all = cluster.up();
    all.sort_by_key(|one| one.role != Role::Dispatcher);
    all.iter().for_each(|one| send_signal(one.pid, Signal::SIGSTOP));
    std::thread::sleep(Duration::from_secs(21));
    all.iter().rev().for_each(|one| send_signal(one.pid, Signal::SIGCONT));
    assert_eq!(job.status().exit_code, None);
    scratch.go();
    job.output();
    assert_eq!(job.history()[0].restarts, 0);
}
