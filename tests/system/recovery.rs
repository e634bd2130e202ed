//! Ranks and executors are killed, and the job prints what it would have printed.

use std::io::Write;
use std::process::Stdio;

use cmde_protocol::status::{Event, EventKind, JobState, JobStatus};

use crate::support::ring::{SCENES, await_more_steps, end_ring, is_ring_output, steps_taken};
use crate::support::{Cluster, Job, Running, Scratch, kill, wait_until};

#[test]
fn the_demo_tells_its_story_and_leaves_nothing() {
    let scratch = Scratch::new();
    let story = scratch.run("demo").output();
    for words in [
        "rank 1 was restored from image",
        "was lost, with ranks 2, 3",
        "messages",
        "kept its process",
        "With faults: 250.0000 V",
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
fn a_rank_that_cannot_be_checkpointed_is_named_and_recovers_by_replay() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 300ms ./scenes socket", &[]);
    job.until("it is warned of", |job| {
        job.events
            .iter()
            .any(|event| event.message.contains("rank 0 cannot be checkpointed: it has a socket"))
    });
    assert!(job.kill_rank(0).image.is_none());
    end_ring(&job);
    let names_rank_0 = |event: &&Event| event.message.contains("rank 0 cannot be checkpointed");
    assert_eq!(job.status().events.iter().filter(names_rank_0).count(), 1);
}

#[test]
fn standard_input_is_read_once_across_a_restore() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let text: String = (0..1_400_000).map(|line| format!("{line}\n")).collect();
    let mut run = Running::start(
        cluster
            .command("run -n 2 --checkpoint-every 50ms ./scenes copy 5000000", &[])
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
fn a_rank_waits_for_a_checkpoint_server_that_has_its_image() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2 --checkpoint-servers 1");
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./scenes ring", &[]);
    job.await_images(0, 3);
    kill(cluster.pid_of("cs-1"));
    let before = job.await_running().ranks.remove(0);
    kill(before.pid.unwrap());
    job.until("it waits", |job| {
        job.ranks[0].reason.as_ref().is_some_and(|reason| reason.contains("out of reach"))
    });
    scratch.run("local start cluster").output();
    assert!(job.await_recovery(&before).image.is_some());
    end_ring(&job);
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
    assert!(is_ring_output(&output), "{output}");
    let report: JobStatus =
        serde_json::from_slice(&std::fs::read(scratch.path("report.json")).unwrap()).unwrap();
    assert_eq!((report.state, report.attempt), (JobState::Completed, 1));
    assert!(
        report.ranks[1].incarnation >= 3
            && report.events.iter().any(|event| event.kind == EventKind::FaultInjected)
    );
}
