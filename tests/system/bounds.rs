//! Memory and disk stay bounded, and nothing deadlocks for it.

use cmde_protocol::Role;
use cmde_protocol::status::JobStatus;

use crate::support::{Cluster, Scratch, kill, memory, wait_until};

const MIB: u64 = 1 << 20;

#[test]
fn unmatched_payloads_stay_in_the_channel_through_trimming_and_a_restore() {
    let scratch = Scratch::with_program("tests/programs/scenes.c");
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    // 100 MB, to a rank that may keep 256 KiB of it.
    let job = cluster.submit(
        "-n 2 --recovery rank --log-quota 4M --checkpoint-every 200ms ./scenes flood 1000",
        &[],
    );
    job.await_output("all are there");
    job.await_images(1, 3);
    let servers =
        cluster.up().into_iter().filter(|component| component.role == Role::ChannelMemory);
    for pid in servers.map(|server| server.pid).chain(job.rank(1).pid) {
        assert!(
            memory(pid, "VmHWM") < 50 * MIB,
            "process {pid} has held {} bytes",
            memory(pid, "VmHWM")
        );
    }
    assert!(job.kill_rank(1).image.is_some());
    scratch.go();
    job.output();
}

#[test]
fn over_its_quota_a_channel_holds_the_sender_until_receives_are_posted() {
    let scratch = Scratch::with_program("tests/programs/scenes.c");
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster
        .submit("-n 2 --log-quota 4M --checkpoint-every 100ms ./scenes blocking-flood 1000", &[]);
    job.await_output("sent 40\n");
    // Images go on being taken, so they measure the time in which it would have sent everything.
    job.await_images(0, 10);
    assert!(job.logs().stdout.lines().count() < 500);
    job.kill_rank(0);
    scratch.go();
    assert_eq!(job.output().lines().count(), 1000);
}

#[test]
fn the_envelopes_of_small_messages_count_against_the_quota() {
    let scratch = Scratch::with_program("tests/programs/scenes.c");
    let cluster = Cluster::start(&scratch, "--executors 3");
    let job =
        cluster.submit("-n 3 --log-quota 4M --checkpoint-every 100ms ./scenes trickle 400000", &[]);
    job.await_output("sent 10000\n");
    for _ in 0..2 {
        job.await_images(1, 15);
        let (lines, bytes) =
            (job.logs().stdout.lines().count(), memory(job.rank(0).pid.unwrap(), "VmHWM"));
        assert!(lines < 30 && bytes < 100 * MIB, "{lines} lines, {bytes} bytes");
        job.kill_rank(0);
    }
    scratch.go();
    assert_eq!(job.output().lines().count(), 40);
}

#[test]
fn the_log_of_a_rank_with_no_images_is_dropped_at_its_bound_and_then_all_go_back() {
    let scratch = Scratch::with_program("tests/programs/scenes.c");
    let cluster = Cluster::start(&scratch, "--executors 2 --checkpoint-servers 0");
    let job = cluster.submit("-n 2 --log-quota 4M --recovery rank ./scenes torrent 100", &[]);
    let has_said =
        |job: &JobStatus, words| job.events.iter().any(|event| event.message.contains(words));
    job.until("it says so", |job| has_said(job, "the log of rank 0 has reached twice --log-quota"));
    let server = cluster.pid_of("cm-1");

    wait_until("far more has passed", || {
        let files =
            walkdir::WalkDir::new(scratch.path("cluster/channel-memory-1")).into_iter().flatten();
        let spilled: u64 = files.filter_map(|file| Some(file.metadata().ok()?.len())).sum();
        assert!(spilled + memory(server, "VmHWM") < 200 * MIB, "{spilled} bytes are spilled");
        job.logs().stdout.contains("round 400\n")
    });
    kill(job.rank(0).pid.unwrap());
    job.until("all go back", |job| job.attempt == 2 && has_said(job, "its log had been dropped"));
    scratch.go();
    assert_eq!(job.wait().status, Some(0));
}

#[test]
fn heavy_traffic_brings_images_by_itself_and_ended_jobs_are_freed() {
    let scratch = Scratch::with_program("benches/peers/patterns.c");
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let job = cluster.submit(
        "-n 2 --recovery rank --checkpoint-every 1h ./patterns ping-pong 1048576 3600",
        &[],
    );
    // At most two images for each 32 MiB that a rank gets, and each server has both ranks' logs.
    job.await_images(0, 34);
    for component in cluster.up() {
        assert!(memory(component.pid, "VmHWM") < 600 * MIB, "{component:?}");
    }
    let stored = |kind: &str| {
        std::fs::read_dir(scratch.path(&format!("cluster/checkpoint-server-1/{kind}")))
            .unwrap()
            .count()
    };
    wait_until("only the newest images are kept", || stored("images") <= 6);
    cluster.run(&format!("cancel {}", job.id)).output();
    wait_until("the images are freed", || stored("images") + stored("chunks") == 0);
    assert_all_shrink(&cluster);
}

#[track_caller]
fn assert_all_shrink(cluster: &Cluster) {
    for component in cluster.up() {
        let what = format!("{} has given its memory back", component.id);
        wait_until(&what, || memory(component.pid, "RssAnon") < 12 * MIB);
    }
}

#[test]
fn a_channel_memory_gives_back_what_small_messages_took() {
    let scratch = Scratch::with_program("benches/peers/patterns.c");
    let cluster = Cluster::start(&scratch, "--executors 2 --checkpoint-servers 0");
    let job = cluster.submit("-n 2 ./patterns ping-pong 16384 3600", &[]);
    let server = cluster.pid_of("cm-1");
    wait_until("its logs have grown", || memory(server, "RssAnon") > 50 * MIB);
    cluster.run(&format!("cancel {}", job.id)).output();
    assert_all_shrink(&cluster);
}

/// An inbox of such messages is far more than this quota lets a rank keep unmatched.
#[test]
fn a_long_replay_of_bundled_messages_ends_as_it_would_have() {
    let scratch = Scratch::with_program("examples/laplace.c");
    let calm = scratch.run("run -n 1 ./laplace 2 400000").output();
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let hold = r#""$@" && until [ -e go ]; do sleep 0.02; done"#;
    let words = [hold, "hold", "./laplace", "2", "400000"];
    let job = cluster.submit("-n 2 --log-quota 8M --checkpoint-every 1h sh -c", &words);
    job.await_output("sweep 40000:");
    job.kill_rank(1);
    job.await_output("sweep 200000:");
    job.kill_rank(0);
    scratch.go();
    assert_eq!(job.output(), calm);
}
