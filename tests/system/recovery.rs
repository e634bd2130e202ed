//! Ranks, executors and servers are killed, and the job prints what it would have printed.

use std::io::Write;
use std::process::Stdio;

use cmde_protocol::Role;
use cmde_protocol::status::{EventKind, JobState, JobStatus};
use nix::sys::signal::Signal;

use crate::support::{Cluster, Job, Running, Scratch, kill, send_signal, wait_until};

const SCENES: &str = "tests/programs/scenes.c";

fn steps_taken(scratch: &Scratch, rank: usize) -> usize {
    std::fs::read(scratch.path(&format!("steps-{rank}"))).map_or(0, |steps| steps.len())
}

/// Ends the ring, checks that each step was printed once and in order, and returns their number.
fn end_ring(job: &Job) -> usize {
    job.cluster.scratch.go();
    let output = job.output();
    assert!(
        output.lines().enumerate().all(|(step, line)| line == format!("step {step}")),
        "{output}"
    );
    output.lines().count()
}

fn await_more_steps(scratch: &Scratch, rank: usize) {
    let before = steps_taken(scratch, rank);
    wait_until("the ring goes on", || steps_taken(scratch, rank) > before + 20);
}

#[test]
fn the_demo_tells_its_story_and_leaves_nothing() {
    let scratch = Scratch::new();
    let story = scratch.run("demo").output();
    for words in [
        "rank 1 was restored from image",
        "was lost, with ranks 2, 3",
        "messages",
        "kept its process",
        "the same, bit for bit",
    ] {
        assert!(story.contains(words), "{story}");
    }
    assert_eq!((scratch.processes(), scratch.private_clusters()), (vec![], vec![]));
}

#[test]
fn a_rank_waits_for_a_slot_and_is_restored_elsewhere_while_the_others_redo_nothing() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "");
    let job = cluster.submit("-n 4 --checkpoint-every 200ms ./scenes ring", &[]);
    job.await_output("step 100\n");
    job.await_images(0, 2);
    let before = job.await_running();
    kill(cluster.pid_of(before.ranks[0].executor.as_ref().unwrap()));

    let waiting = job.until("rank 0 waits", |job| job.ranks[0].pid.is_none());
    assert_eq!((waiting.state, &waiting.ranks[0].executor), (JobState::Running, &None));
    assert!(waiting.ranks[0].reason.as_ref().unwrap().contains("free slot"));
    assert!(cluster.run("status").output().contains("rank 0 waits"));

    let joined = cluster.add("executor");
    let recovery = job.await_recovery(&before.ranks[0]);
    assert_eq!((recovery.executor, recovery.image.is_some()), (Some(joined), true));
    let others = |job: &JobStatus| {
        job.ranks[1..].iter().map(|rank| (rank.pid, rank.incarnation)).collect::<Vec<_>>()
    };
    await_more_steps(&scratch, 1);
    assert_eq!(others(&job.status()), others(&before));

    let steps = end_ring(&job);
    assert_eq!([1, 2, 3].map(|rank| steps_taken(&scratch, rank)), [steps; 3]);
    let redone = steps_taken(&scratch, 0) - steps;
    assert!(
        redone <= recovery.replayed.unwrap() as usize + 1 && redone + 100 <= steps,
        "{redone} of {steps}"
    );
}

#[test]
fn a_rank_with_no_image_begins_again_and_replays() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 3");
    let job = cluster.submit("-n 3 --checkpoint-every 1h ./scenes ring", &[]);
    job.await_output("step 100\n");
    let recovery = job.kill_rank(0);
    assert!(recovery.image.is_none() && recovery.replayed.unwrap() >= 50, "{recovery:?}");
    let steps = end_ring(&job);
    assert!(steps_taken(&scratch, 0) > steps + 100 && steps_taken(&scratch, 1) == steps);
}

#[test]
fn a_racing_master_is_killed_and_still_agrees_with_its_workers() {
    let scratch = Scratch::with_program("tests/programs/master.c");
    // Apart and together, from images and from the start.
    for (layout, interval) in [
        ("--executors 3", "50ms"),
        ("--executors 3", "1h"),
        ("--executors 1 --slots 3", "50ms"),
        ("--executors 1 --slots 3", "1h"),
    ] {
        let cluster = Cluster::start(&scratch, layout);
        // The last worker reads a file, which is not logged, so it gets an executor that is spared.
        cluster.add("executor --slots 1");
        let job = cluster.submit(&format!("-n 4 --checkpoint-every {interval} ./master"), &[]);
        for round in 1..=4 {
            job.await_output(&format!("task {}\n", job.logs().stdout.lines().count() * 50));
            if round % 2 == 0 {
                job.kill_executor_of(0)
            } else {
                job.kill_rank(0)
            };
        }
        // Again, in the middle of its replay.
        job.kill_rank(0);
        job.kill_rank(1);
        scratch.go();
        let output = job.output();
        let tasks: String =
            (0..output.lines().count() - 1).map(|line| format!("task {}\n", line * 50)).collect();
        assert_eq!(output, tasks + "the master and its workers agree\n");
        drop(cluster);
        std::fs::remove_dir_all(scratch.path("cluster"))
            .and(std::fs::remove_file(scratch.path("go")))
            .unwrap();
    }
}

#[test]
fn every_kind_of_send_probe_and_test_survives_kills() {
    let scratch = Scratch::with_program("tests/programs/point_to_point.c");
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    // The last rank reads a file, which is not logged, so it gets an executor that is spared.
    cluster.add("executor --slots 1");
    let job = cluster.submit("-n 3 --checkpoint-every 30ms ./point_to_point go", &[]);
    for round in 0..12 {
        job.await_images(round % 2, 1);
        if round % 3 == 2 {
            job.kill_executor_of(0)
        } else {
            job.kill_rank(round % 2)
        };
    }
    scratch.go();
    assert_eq!(job.output(), "all checks passed\n");
}

#[test]
fn clocks_random_bytes_and_addresses_are_the_same_in_a_replay_also_after_an_exec() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 1h bash -c", &["exec ./scenes logged"]);
    job.await_output("told");
    job.kill_executor_of(0);
    scratch.go();
    assert_eq!(job.output(), "told\n");
}

#[test]
fn the_child_of_a_wrapper_recovers_by_replay() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job =
        cluster.submit("-n 2 --checkpoint-every 1h sh -c", &["./scenes ring && echo after >&2"]);
    job.await_output("step 10\n");
    job.kill_rank(0);
    end_ring(&job);
    assert_eq!(job.logs().stderr, "after\nafter\n");
}

#[test]
fn images_do_not_cut_a_blocked_write_short() {
    let scratch = Scratch::with_program(SCENES);
    let output = scratch.run("run -n 1 --checkpoint-every 1ms ./scenes write 30").output();
    assert_eq!(output.len(), 30 * 2 * 1_000_000);
}

#[test]
fn a_replay_that_diverges_starts_the_job_over_once_and_then_fails_it() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 1h ./scenes unlogged", &[]);
    for attempt in 1..=2 {
        job.until("the attempt has begun", |job| job.attempt == attempt);
        job.await_output("told");
        kill(job.await_running().ranks[0].pid.unwrap());
    }
    job.wait().assert_failed(125, "a replay diverged again");
    assert_eq!(job.logs().stdout, "told\n");
}

#[test]
fn a_rank_that_cannot_be_checkpointed_is_named_and_recovers_by_replay() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 300ms ./scenes socket", &[]);
    job.until("it is warned of", |job| {
        job.events
            .iter()
            .any(|event| event.message.contains("rank 0 cannot be checkpointed: it has socket"))
    });
    job.kill_rank(0);
    end_ring(&job);
}

#[test]
fn standard_input_is_read_once_across_a_restore() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let text: String = (0..400_000).map(|line| format!("{line}\n")).collect();
    let mut run = Running::start(
        cluster
            .command("run -n 2 --checkpoint-every 50ms ./scenes copy 1000000", &[])
            .stdin(Stdio::piped()),
    );
    let (mut stdin, sent) = (run.child.stdin.take().unwrap(), text.clone());
    let feeder = std::thread::spawn(move || stdin.write_all(sent.as_bytes()).unwrap());
    wait_until("it is half-way", || scratch.path("halted").exists());
    let job = Job { cluster: &cluster, id: "1".into() };
    job.await_images(0, 3);
    assert!(job.kill_executor_of(0).image.is_some());
    scratch.go();
    assert!(run.end().output() == text);
    feeder.join().unwrap();
}

#[test]
fn a_frozen_executor_is_replaced_and_its_ranks_end_when_it_wakes() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 3");
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./scenes ring", &[]);
    job.await_images(0, 1);
    let before = job.await_running().ranks.remove(0);
    let executor = cluster.pid_of(before.executor.as_ref().unwrap());
    send_signal(executor, Signal::SIGSTOP);
    job.await_recovery(&before);
    await_more_steps(&scratch, 1);
    send_signal(executor, Signal::SIGCONT);
    wait_until("the old incarnation has gone", || {
        !scratch.processes().contains(&before.pid.unwrap())
    });
    end_ring(&job);
}

#[test]
fn a_dead_dispatcher_stops_no_rank() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 3");
    let job = cluster.submit("-n 3 --checkpoint-every 100ms ./scenes ring", &[]);
    job.await_output("step 10\n");
    let before = job.await_running();
    kill(cluster.pid_of("dp-1"));
    await_more_steps(&scratch, 0);
    kill(before.ranks[1].pid.unwrap());
    scratch.run("local start cluster").output();
    job.await_recovery(&before.ranks[1]);
    assert_eq!(job.rank(0).pid, before.ranks[0].pid);
    end_ring(&job);
}

#[test]
fn an_image_outlives_one_checkpoint_server_and_damage_falls_back_to_the_start() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./scenes ring", &[]);
    job.await_images(0, 3);
    let lock = |number| {
        std::fs::read_to_string(scratch.path(&format!("cluster/checkpoint-server-{number}/lock")))
            .unwrap()
    };
    kill(lock(1).trim().parse().unwrap());
    assert!(job.kill_rank(0).image.is_some());

    // With no server left, the rank waits for one. That comes back with every chunk damaged.
    kill(lock(2).trim().parse().unwrap());
    wait_until("both are lost", || {
        cluster.up().iter().all(|component| component.role != Role::CheckpointServer)
    });
    kill(job.await_running().ranks[0].pid.unwrap());
    job.until("it waits", |job| {
        job.ranks[0].reason.as_ref().is_some_and(|reason| reason.contains("out of reach"))
    });
    for number in [1, 2] {
        for chunk in
            std::fs::read_dir(scratch.path(&format!("cluster/checkpoint-server-{number}/chunks")))
                .unwrap()
        {
            std::fs::write(chunk.unwrap().path(), "damaged").unwrap();
        }
    }
    scratch.run("local start cluster").output();
    let events = job.until("it starts over", |job| job.attempt == 2).events;
    assert_eq!(
        events.iter().filter(|event| event.message.contains("cannot use its image")).count(),
        2,
        "{events:#?}"
    );
    scratch.go();
    job.wait().output();
}

#[test]
fn a_lost_channel_memory_starts_the_job_over_and_says_so() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 ./scenes ring", &[]);
    job.await_output("step 10\n");
    assert_eq!([0, 1].map(|rank| job.rank(rank).channel), [["cm-2", "cm-1"], ["cm-1", "cm-2"]]);
    kill(cluster.pid_of("cm-1"));
    let events = job.until("it starts over", |job| job.attempt == 2).events;
    assert!(events.iter().any(
        |event| event.kind == EventKind::NewAttempt && event.message.contains("cm-1 was lost")
    ));
    scratch.go();
    job.wait().output();
    assert_eq!(job.logs().stdout.matches("step 0\n").count(), 1);
}

#[test]
fn chaos_kills_ranks_and_executors_of_a_private_cluster() {
    let scratch = Scratch::with_program(SCENES);
    let chaos = "--chaos kill:rank=1/every=700ms --chaos kill:executor=ex-1@500ms";
    let run = scratch.start(&format!(
        "run -n 3 --executors 3 --checkpoint-every 50ms --report report.json {chaos} ./scenes ring"
    ));
    wait_until("faults of both kinds", || {
        run.stderr().contains("ex-1 was lost")
            && run.stderr().matches("rank 1 was killed").count() >= 2
    });
    scratch.go();
    let output = run.end().output();
    assert!(
        output.lines().enumerate().all(|(step, line)| line == format!("step {step}")),
        "{output}"
    );
    let report: JobStatus =
        serde_json::from_slice(&std::fs::read(scratch.path("report.json")).unwrap()).unwrap();
    assert_eq!((report.state, report.attempt), (JobState::Completed, 1));
    assert!(
        report.ranks[1].incarnation >= 3
            && report.events.iter().any(|event| event.kind == EventKind::FaultInjected)
    );
}
