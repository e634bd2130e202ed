//! When one rank cannot recover alone, all go back to a savepoint, and no line is stored twice.

use cmde_protocol::Role;
use cmde_protocol::status::{EventKind, JobState, JobStatus};
use nix::sys::signal::Signal;

use crate::support::ring::{SCENES, await_more_steps, is_ring_output, starts, steps_taken};
use crate::support::{Cluster, Job, Running, Scratch, kill, send_signal, wait_until};

/// Ends the ring, which must have taken so many attempts, and returns its number of steps.
fn end_ring_in(job: &Job, attempts: u32) -> usize {
    job.cluster.scratch.go();
    job.wait().output();
    let (status, output) = (job.status(), job.logs().output());
    assert!(status.attempt == attempts && is_ring_output(&output), "{status:#?}\n{output}");
    output.lines().count()
}

fn await_savepoints(job: &Job, more: u32) {
    let before = job.status().savepoints;
    job.until("savepoints are taken", |job| job.savepoints >= before + more);
}

fn has_told(job: &JobStatus, kind: EventKind, words: &str) -> bool {
    job.events.iter().any(|event| event.kind == kind && event.message.contains(words))
}

#[test]
fn with_every_copy_or_the_whole_cluster_lost_the_job_goes_on_from_its_savepoint() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2 --slots 2");
    let job = cluster.submit("-n 4 --savepoint-every 300ms ./scenes ring", &[]);
    for (attempt, is_all) in [(2, false), (3, true)] {
        await_more_steps(&scratch, 0);
        job.await_output("step 200\n");
        await_savepoints(&job, 2);
        let victims =
            cluster.up().into_iter().filter(|one| is_all || one.role == Role::ChannelMemory);
        let pids: Vec<u32> = victims.map(|one| one.pid).collect();
        pids.iter().for_each(|&pid| send_signal(pid, Signal::SIGSTOP));
        pids.iter().for_each(|&pid| kill(pid));
        wait_until("they have gone", || scratch.processes().iter().all(|pid| !pids.contains(pid)));
        scratch.run("local start cluster").output();
        let status = job.until("it runs again", |job| job.attempt == attempt);
        assert!(
            has_told(&status, EventKind::NewAttempt, "from its newest savepoint"),
            "{status:#?}"
        );
        job.await_running();
    }
    // In the new attempt a rank recovers alone, from the savepoint's image or a later one.
    let before = job.await_running().ranks.remove(1);
    kill(before.pid.unwrap());
    job.until("it is back", |job| {
        job.ranks[1].incarnation > before.incarnation && job.ranks[1].pid.is_some()
    });
    let steps = end_ring_in(&job, 3);
    assert!(starts(&scratch) == 1 && steps_taken(&scratch, 0) >= steps);
}

#[test]
fn a_suspended_job_frees_its_slots_outlives_the_cluster_and_repeats_nothing() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 3");
    let run = Running::start(&mut cluster.command("run -n 3 ./scenes ring", &[]));
    wait_until("it runs", || run.stdout().contains("step 10\n"));
    let job = Job { cluster: &cluster, id: "1".into() };
    for round in 1..=2 {
        let pids: Vec<u32> =
            job.await_running().ranks.iter().map(|rank| rank.pid.unwrap()).collect();
        for _ in 0..2 {
            cluster.run("suspend 1").output();
        }
        assert_eq!((job.status().state, job.status().savepoints), (JobState::Suspended, round));
        wait_until("its ranks have gone", || {
            scratch.processes().iter().all(|pid| !pids.contains(pid))
        });
        assert_eq!(cluster.submit("-n 3 echo other", &[]).output(), "other\n".repeat(3));
        if round == 2 {
            scratch.run("local stop cluster").output();
            scratch.run("local start cluster").output();
        }
        cluster.run("resume 1").output();
        await_more_steps(&scratch, 0);
    }
    let steps = end_ring_in(&job, 3);
    assert_eq!([0, 1, 2].map(|rank| steps_taken(&scratch, rank)), [steps; 3]);
    assert_eq!(run.end().output(), job.logs().stdout);
    cluster.run("suspend 1").assert_failed(2, "has ended");
    cluster.run("resume 99").assert_failed(2, "there is no job 99");
}

#[test]
fn a_savepoint_holds_messages_in_flight_parked_ones_too_and_ranks_that_have_exited() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let flood = cluster.submit("-n 2 --log-quota 32M ./scenes flood 100", &[]);
    flood.await_output("all are there");
    cluster.run(&format!("suspend {}", flood.id)).output();

    let script = r#"echo "$CMDE_RANK begins"; [ "$CMDE_RANK" = 0 ] || exec ./scenes idle"#;
    let uneven = cluster.submit("-n 2 sh -c", &[script]);
    uneven.until("one rank has exited", |job| job.ranks[0].finished);
    uneven.await_output("idle");
    cluster.run(&format!("suspend {}", uneven.id)).output();
    scratch.go();
    for (job, lines) in [(flood, 1), (uneven, 3)] {
        cluster.run(&format!("resume {}", job.id)).output();
        job.wait().output();
        assert_eq!((job.status().attempt, job.logs().stdout.lines().count()), (2, lines));
    }
}

#[test]
fn a_job_that_cannot_be_saved_is_not_suspended_and_runs_on() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 ./scenes socket", &[]);
    job.await_output("step 10\n");
    cluster.run("suspend 1").assert_failed(125, "cannot be checkpointed: it has a socket");
    end_ring_in(&job, 1);
}

#[test]
fn the_last_channel_memory_leaves_its_jobs_saved() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2 --channel-memories 1");
    let job = cluster.submit("-n 2 ./scenes ring", &[]);
    job.await_output("step 10\n");
    cluster.run("drain cm-1").output();
    assert!(job.status().reason.unwrap().contains("no channel memory"));
    cluster.add("channel-memory");
    await_more_steps(&scratch, 0);
    assert_eq!(end_ring_in(&job, 2), steps_taken(&scratch, 0));
}

#[test]
fn a_divergence_is_named_and_then_restarts_fails_or_is_ignored() {
    let named = "what rank 0 sent to rank 1 is not what it had sent before, by message 0 (in a collective, 8 bytes)";
    for (policy, status, attempts, kind) in [
        ("restart", 0, 2, EventKind::NewAttempt),
        ("fail", 125, 1, EventKind::Failed),
        // The program's own check finds the harm.
        ("ignore", 99, 1, EventKind::ReplayDiffers),
    ] {
        let scratch = Scratch::with_program(SCENES);
        let cluster = Cluster::start(&scratch, "--executors 2");
        let job = cluster.submit(
            &format!("-n 2 --on-divergence {policy} --checkpoint-every 1h ./scenes unlogged"),
            &[],
        );
        job.await_output("told");
        kill(job.await_running().ranks[0].pid.unwrap());
        wait_until("it is named", || has_told(&job.status(), kind, named));
        scratch.go();
        assert_eq!((job.wait().status, job.status().attempt), (Some(status), attempts), "{policy}");
        assert_eq!(job.logs().stdout, "told\n");
    }
}

#[test]
fn a_replay_that_blocks_short_of_its_past_is_a_divergence_and_no_deadlock() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job =
        cluster.submit("-n 2 --on-divergence fail --checkpoint-every 1h ./scenes forgetful", &[]);
    job.await_output("told");
    std::fs::write(scratch.path("forget"), "").unwrap();
    job.kill_rank(0);
    scratch.go();
    job.wait().assert_failed(125, "a replay diverged: rank 0 waits for a message from rank 1 with tag 1, where it had sent rank 1 message 0");
}

#[test]
fn a_deadlock_is_reported_with_who_waits_for_whom() {
    for layout in ["", "--executors 4"] {
        let ended =
            Scratch::with_program(SCENES).run(&format!("run -n 4 {layout} ./scenes deadlock"));
        for words in [
            "deadlock",
            "rank 0 waits for a message from rank 1 with tag 7",
            "rank 1 waits for rank 0 to receive its message",
            "rank 2 waits for a message from any rank",
            "in a collective",
        ] {
            ended.assert_failed(125, words);
        }
    }
}

#[test]
fn a_resume_that_misses_a_file_keeps_the_savepoint() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 1");
    std::fs::write(scratch.path("held"), "").unwrap();
    let job = cluster.submit("-n 1 ./scenes doze", &[]);
    wait_until("it runs", || steps_taken(&scratch, 0) > 0);
    cluster.run("suspend 1").output();
    std::fs::rename(scratch.path("held"), scratch.path("away")).unwrap();
    cluster.run("resume 1").output();
    job.until("it says why", |job| {
        has_told(job, EventKind::Suspended, "held") && job.state == JobState::Suspended
    });
    std::fs::rename(scratch.path("away"), scratch.path("held")).unwrap();
    cluster.run("resume 1").output();
    scratch.go();
    job.wait().output();
    assert!(!has_told(&job.status(), EventKind::NewAttempt, ""));
}
