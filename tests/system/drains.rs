//! Components are told to leave, and hand over what they hold.

use cmde_protocol::Role;
use nix::sys::signal::Signal;

use crate::support::faults::{files, store_pid};
use crate::support::ring::{SCENES, TALLIES, await_more_steps, end_ring, steps_taken};
use crate::support::{Cluster, Running, Scratch, kill, send_signal, wait_until};

#[test]
fn each_kind_of_component_is_drained_or_told_to_end_and_no_step_is_done_twice() {
    let scratch = Scratch::with_program(SCENES);
    let cluster =
        Cluster::start(&scratch, "--executors 4 --channel-memories 3 --checkpoint-servers 3");
    let job = cluster.submit("-n 3 --channel-copies 1 --checkpoint-every 1h ./scenes ring", &[]);
    job.await_output("step 10\n");
    let leave = |id: &str, by_signal: bool| {
        let pid = cluster.pid_of(id);
        if by_signal {
            send_signal(pid, Signal::SIGTERM);
        } else {
            cluster.run(&format!("drain {id}")).output();
        }
        wait_until("it has ended", || !scratch.processes().contains(&pid));
        await_more_steps(&scratch, 0);
    };
    for (number, by_signal) in [(1, true), (2, false)] {
        let before = job.await_running().ranks.remove(number - 1);
        leave(before.executor.as_ref().unwrap(), by_signal);
        assert!(job.await_recovery(&before).image.is_some());
        cluster.add("executor");
        leave(&format!("cm-{number}"), by_signal);
        leave(&format!("cs-{number}"), by_signal);
    }
    let last_store =
        cluster.up().into_iter().find(|one| one.role == Role::CheckpointServer).unwrap();
    let number = (1..=3).find(|&number| store_pid(&scratch, number) == last_store.pid).unwrap();
    assert_eq!(files(&scratch, number, "images").len(), 2);
    let steps = end_ring(&job);
    assert_eq!([0, 1, 2].map(|rank| steps_taken(&scratch, rank)), [steps; 3]);
}

#[test]
fn a_drain_ends_at_its_deadline_and_bad_ones_are_refused() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 3 --timeout 1h");
    let job = cluster.submit("-n 2 --checkpoint-every 1h ./scenes ring", &[]);
    job.await_output("step 10\n");
    let before = job.await_running().ranks.remove(0);
    let executor = before.executor.as_ref().unwrap();
    send_signal(cluster.pid_of(executor), Signal::SIGSTOP);
    let drain =
        Running::start(&mut cluster.command(&format!("drain {executor} --deadline 2s"), &[]));
    wait_until("it shows", || cluster.run("status").output().contains("draining"));
    drain.end().output();
    job.await_recovery(&before);
    end_ring(&job);
    for (words, cause) in
        [("ex-9", "there is no ex-9"), ("dp-1", "nothing to hand over"), ("ex", "like ex-2")]
    {
        cluster.run(&format!("drain {words}")).assert_failed(2, cause);
    }
}

#[test]
fn a_machine_that_shuts_down_may_signal_its_ranks_too() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 3");
    let job = cluster.submit("-n 2 ./scenes ring", &[]);
    job.await_output("step 10\n");
    let before = job.await_running().ranks.remove(0);
    for pid in [before.pid.unwrap(), cluster.pid_of(before.executor.as_ref().unwrap())] {
        send_signal(pid, Signal::SIGTERM);
    }
    job.await_recovery(&before);
    end_ring(&job);
}

#[test]
fn a_hand_over_waits_for_a_moment_at_which_the_rank_can_be_saved() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 3");
    let job = cluster.submit("-n 2 --checkpoint-every 1h ./scenes call", &[]);
    let before = job.await_running().ranks.remove(0);
    wait_until("it has a socket", || scratch.path(TALLIES).join("calls-0").exists());
    let drain = format!("drain {} --deadline 5m", before.executor.as_ref().unwrap());
    let drain = Running::start(&mut cluster.command(&drain, &[]));
    job.until("it says why it waits", |job| {
        job.events.iter().any(|event| event.message.contains("cannot be checkpointed"))
    });
    std::fs::write(scratch.path("done"), "").unwrap();
    drain.end().output();
    assert!(job.await_recovery(&before).image.is_some());
    end_ring(&job);
}

#[test]
fn a_channel_memory_does_not_leave_its_channels_to_one_that_is_silent() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2 --timeout 1m");
    let job = cluster.submit("-n 2 ./scenes ring", &[]);
    job.await_output("step 10\n");
    let silent = cluster.pid_of("cm-2");
    send_signal(silent, Signal::SIGSTOP);
    let drain = Running::start(&mut cluster.command("drain cm-1 --deadline 5m", &[]));
    wait_until("it drains", || cluster.run("status").output().contains("draining"));
    kill(silent);
    drain.end().output();
    let status = job.status();
    assert!(status.savepoints == 1 && status.reason.unwrap().contains("no channel memory"));
}
