//! Channel memories, checkpoint servers and the dispatcher die, freeze and join, and no rank
//! loses its work.

use std::path::PathBuf;
use std::process::Stdio;

use cmde_protocol::status::{EventKind, JobStatus};
use nix::sys::signal::Signal;

use crate::support::faults::{files, limit_files, store_pid};
use crate::support::namespace::Network;
use crate::support::ring::{SCENES, await_more_steps, end_ring, is_ring_output};
use crate::support::{Cluster, Job, Running, Scratch, kill, send_signal, wait_until};

fn processes(job: &JobStatus) -> Vec<(Option<u32>, u32)> {
    job.ranks.iter().map(|rank| (rank.pid, rank.incarnation)).collect()
}

fn await_copies(job: &Job, copies: usize, without: &str) -> JobStatus {
    job.until("every channel has its copies", |job| {
        let mut channels = job.ranks.iter().map(|rank| &rank.channel);
        channels.all(|servers| {
            servers.len() == copies && servers.iter().all(|server| server != without)
        })
    })
}

#[test]
fn channel_memories_die_until_one_is_left_and_no_rank_restarts() {
    for copies in [2, 3] {
        let scratch = Scratch::with_program(SCENES);
        let cluster = Cluster::start(&scratch, "--executors 3 --channel-memories 4");
        let job = cluster.submit(
            &format!("-n 3 --channel-copies {copies} --checkpoint-every 1h ./scenes ring"),
            &[],
        );
        job.await_output("step 10\n");
        let before = job.await_running();
        assert_eq!((before.ranks[0].channel.len(), before.warnings.len()), (copies, 0));
        for left in [3, 2, 1] {
            let victim = job.rank(0).channel.remove(0);
            kill(cluster.pid_of(&victim));
            await_copies(&job, copies.min(left), &victim);
            job.until("only the last copy is warned of", |job| {
                job.warnings.len() == usize::from(left == 1)
            });
            await_more_steps(&scratch, 0);
        }
        let after = job.status();
        assert!(after.warnings[0].contains("one copy"), "{after:#?}");
        assert_eq!(processes(&after), processes(&before));
        // The whole log has come through three hand-overs.
        assert!(job.kill_rank(0).image.is_none());
        end_ring(&job);
    }
}

#[test]
fn a_channel_memory_that_joins_takes_its_share() {
    for (copies, servers, shares) in [(2, 2, 2..=4), (1, 1, 2..=3)] {
        let scratch = Scratch::with_program(SCENES);
        let cluster = Cluster::start(
            &scratch,
            &format!("--executors 2 --slots 3 --channel-memories {servers}"),
        );
        let job = cluster.submit(
            &format!("-n 5 --channel-copies {copies} --checkpoint-every 1h ./scenes ring"),
            &[],
        );
        job.await_output("step 10\n");
        let before = job.await_running();
        let joined = cluster.add("channel-memory");
        let after = job.until("it holds and leads its share", |job| {
            let held = job.ranks.iter().filter(|rank| rank.channel.contains(&joined)).count();
            shares.contains(&held)
                && job.ranks.iter().all(|rank| rank.channel.len() == copies)
                && job.ranks.iter().any(|rank| rank.channel[0] == joined)
        });
        assert_eq!(processes(&after), processes(&before));
        job.kill_rank(
            after.ranks[..4].iter().position(|rank| rank.channel.contains(&joined)).unwrap(),
        );
        end_ring(&job);
    }
}

#[test]
fn a_frozen_channel_memory_is_passed_over_and_the_last_copy_is_waited_for() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2 --timeout 3s");
    let job = cluster.submit("-n 2 ./scenes ring", &[]);
    job.await_output("step 10\n");
    let [first, second] = ["cm-1", "cm-2"].map(|id| cluster.pid_of(id));
    send_signal(first, Signal::SIGSTOP);
    await_copies(&job, 1, "cm-1");
    await_more_steps(&scratch, 0);
    send_signal(second, Signal::SIGSTOP);
    job.until("it waits", |job| job.warnings.iter().any(|warning| warning.contains("last copy")));
    send_signal(first, Signal::SIGCONT);
    send_signal(second, Signal::SIGCONT);
    await_copies(&job, 2, "");
    end_ring(&job);
}

#[test]
fn images_are_copied_again_when_a_checkpoint_server_dies_and_freed_at_the_end() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --savepoint-every 1h --checkpoint-every 1h ./scenes ring", &[]);
    // A drain leaves one image of each rank, and no more will be taken.
    for rank in 0..2 {
        let before = job.await_running().ranks.remove(rank);
        cluster.add("executor");
        cluster.run(&format!("drain {}", before.executor.as_ref().unwrap())).output();
        job.await_recovery(&before);
    }
    assert_eq!([1, 2].map(|server| files(&scratch, server, "images").len()), [2, 2]);
    for (victim, newcomer) in [(1, 3), (2, 4)] {
        kill(store_pid(&scratch, victim));
        cluster.add("checkpoint-server");
        wait_until("both images are copied", || files(&scratch, newcomer, "images").len() == 2);
    }
    assert_eq!(job.kill_rank(0).image.unwrap(), "1.1");

    // With none left, ranks run on. What was lost is taken again when one joins.
    [3, 4].into_iter().for_each(|server| kill(store_pid(&scratch, server)));
    job.until("it is warned of", |job| {
        job.warnings.iter().any(|warning| warning.contains("no checkpoint server"))
    });
    await_more_steps(&scratch, 0);
    cluster.add("checkpoint-server");
    job.until("there is a new image", |job| job.ranks[0].checkpoints > 1);
    assert!(job.kill_rank(0).image.is_some());
    end_ring(&job);
    wait_until("all is freed", || {
        ["images", "chunks"].iter().all(|kind| files(&scratch, 5, kind).is_empty())
    });
}

#[test]
fn a_damaged_image_comes_from_its_other_copy_then_the_older_image_then_the_start() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --savepoint-every 1h --checkpoint-every 1h ./scenes ring", &[]);
    let take_image = || {
        let (before, known) = (job.await_running().ranks.remove(0), files(&scratch, 1, "chunks"));
        cluster.add("executor");
        cluster.run(&format!("drain {}", before.executor.as_ref().unwrap())).output();
        job.await_recovery(&before);
        await_more_steps(&scratch, 0);
        files(&scratch, 1, "chunks")
            .into_iter()
            .filter(|chunk| !known.contains(chunk))
            .collect::<Vec<_>>()
    };
    let damage = |chunks: &[PathBuf], server: u32| {
        for name in chunks.iter().map(|chunk| chunk.file_name().unwrap()) {
            let path =
                scratch.path(&format!("cluster/checkpoint-server-{server}/chunks")).join(name);
            // A server that is mending a copy has a draft here, which may be empty or gone by now.
            let mut bytes = std::fs::read(&path).unwrap_or_default();
            let Some(end) = bytes.last_chunk_mut() else { continue };
            // Not a flip, since some are damaged twice.
            *end = *b"damaged!";
            std::fs::write(path, bytes).unwrap();
        }
    };
    job.await_output("step 10\n");
    let (older, newer) = (take_image(), take_image());
    // Each server lacks a half, so whichever is asked first, the other is needed.
    let halves = older.split_at(older.len() / 2);
    [1, 2].into_iter().for_each(|server| damage(&newer, server));
    damage(halves.0, 1);
    damage(halves.1, 2);
    assert_eq!(job.kill_rank(0).image.unwrap(), "1.1");
    assert!(
        job.status().events.iter().any(|event| event.message.contains("cannot use its image 2.1"))
    );

    // Asking again for an image that no server has whole would put a good one in its place.
    let rank = job.await_running().ranks[0].pid.unwrap();
    send_signal(rank, Signal::SIGSTOP);
    [1, 2].into_iter().for_each(|server| damage(&files(&scratch, server, "chunks"), server));
    kill(rank);
    let events = job.until("it starts over", |job| job.attempt == 2).events;
    assert!(
        events.iter().any(|event| event.kind == EventKind::NewAttempt
            && event.message.contains("no usable image"))
    );
    scratch.go();
    job.wait().output();
    assert!(is_ring_output(&job.logs().stdout));
}

#[test]
fn a_component_whose_lock_outlasts_it_is_started_again() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "");
    let (whole, victim) = (cluster.up().len(), store_pid(&scratch, 1));
    let open = |name| std::fs::File::open(scratch.path("cluster").join(name)).unwrap();
    kill(victim);
    // As its last thread would hold it.
    let lock = open("checkpoint-server-1/lock");
    lock.lock().unwrap();
    let start = scratch.start("local start cluster");
    let stat = format!("/proc/{}/stat", start.child.id());
    wait_until("it has its turn, and waits", || {
        open("local.lock").try_lock().is_err()
            && std::fs::read_to_string(&stat).unwrap().contains(") S ")
    });
    drop(lock);
    start.end().output();
    assert_eq!((cluster.up().len(), store_pid(&scratch, 1) != victim), (whole, true));
}

#[test]
fn a_dead_dispatcher_stops_no_rank_and_its_clients_find_the_next() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 3 --channel-memories 3");
    let run = Running::start(
        &mut cluster.command("run -n 3 --checkpoint-every 100ms ./scenes ring", &[]),
    );
    wait_until("it runs", || run.stdout().contains("step 10\n"));
    let job = Job { cluster: &cluster, id: "1".into() };
    let queued = cluster.submit("-n 1 echo queued", &[]);
    let [wait, logs] =
        ["wait 1", "logs -f 1"].map(|words| Running::start(&mut cluster.command(words, &[])));
    let is_linked =
        |client: &Running| !crate::lifecycle::sockets(client.child.id(), "unix").is_empty();
    wait_until("both follow", || is_linked(&wait) && logs.stdout().contains("step 10\n"));
    let (before, channel_memory) = (job.await_running(), cluster.pid_of("cm-1"));
    kill(cluster.pid_of("dp-1"));

    let stored = || (1..=2).flat_map(|server| files(&scratch, server, "images")).count();
    let images = stored();
    wait_until("ranks take images", || stored() > images + 12);
    await_more_steps(&scratch, 0);
    wait_until("clients say why they wait", || wait.stderr().contains("the dispatcher is away"));
    kill(before.ranks[1].pid.unwrap());
    kill(channel_memory);
    scratch.run("local start cluster").output();
    job.await_recovery(&before.ranks[1]);
    assert_eq!(job.rank(0).pid, before.ranks[0].pid);
    let steps = end_ring(&job);
    let output = run.end().output();
    assert!(is_ring_output(&output) && output.lines().count() == steps);
    assert_eq!((logs.end().output(), wait.end().status), (output, Some(0)));
    assert_eq!(queued.output(), "queued\n");
}

#[test]
fn a_full_disk_at_the_dispatcher_or_a_channel_memory_is_told_and_waited_out() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2 --channel-memories 1");
    let run = Running::start(&mut cluster.command("run -n 2 ./scenes ring", &[]));
    wait_until("it runs", || run.stdout().contains("step 10\n"));
    let dispatcher = cluster.pid_of("dp-1");
    limit_files(dispatcher, Some(0));
    wait_until("it says so", || run.stderr().contains("the dispatcher cannot write its state"));
    await_more_steps(&scratch, 0);
    assert!(
        cluster.run("logs 1").output().contains("step 10\n") && cluster.status("1").jobs.len() == 1
    );
    limit_files(dispatcher, None);
    end_ring(&Job { cluster: &cluster, id: "1".into() });
    assert!(is_ring_output(&run.end().output()));

    std::fs::remove_file(scratch.path("go")).unwrap();
    limit_files(cluster.pid_of("cm-1"), Some(0));
    let job = cluster.submit("-n 2 --log-quota 16M ./scenes blocking-flood 200", &[]);
    job.until("it says so", |job| {
        job.warnings.iter().any(|warning| warning.contains("cm-1 cannot write to its disk"))
    });
    scratch.go();
    assert_eq!(job.output().lines().count(), 200);
}

#[test]
fn an_executor_that_reaches_no_channel_memory_gives_up_its_rank() {
    let scratch = Scratch::with_program(SCENES);
    let roles = [
        "channel-memory",
        "channel-memory",
        "checkpoint-server",
        "executor",
        "executor",
        "executor",
    ];
    let network = Network::start(&scratch, "--timeout 2s", &roles, "");
    let job = network.cluster.submit("-n 2 --checkpoint-every 200ms ./scenes ring", &[]);
    job.await_images(0, 1);
    let before = job.await_running().ranks.remove(0);
    let pid = network.cluster.pid_of(before.executor.as_ref().unwrap());
    let host = network.parts.iter().position(|part| part.child.id() == pid).unwrap();
    network.hosts[host - 1].run("ip route add blackhole 10.0.1.2; ip route add blackhole 10.0.2.2");
    job.await_recovery(&before);
    assert_ne!(job.rank(0).executor, before.executor);
    await_more_steps(&scratch, 0);
    end_ring(&job);
}

#[test]
fn a_rank_whose_executor_cannot_fetch_its_image_moves() {
    let scratch = Scratch::with_program(SCENES);
    let roles = ["checkpoint-server", "channel-memory", "executor", "executor", "executor"];
    let network = Network::start(&scratch, "--timeout 2s", &roles, "");
    let job = network.cluster.submit("-n 2 --checkpoint-every 200ms ./scenes ring", &[]);
    job.await_images(0, 1);
    let [before, other] = job.await_running().ranks.try_into().unwrap();
    // Both free slots lose the server, so the rank is sure to be given one that cannot serve it.
    let kept = network.cluster.pid_of(other.executor.as_ref().unwrap());
    let hosts = || {
        let all = network.hosts.iter().zip(&network.parts[1..]).skip(2);
        all.filter(|(_, part)| part.child.id() != kept)
    };
    hosts().for_each(|(host, _)| drop(host.run("ip route add blackhole 10.0.1.2")));
    kill(before.pid.unwrap());
    let waiting = job.until("it waits", |job| {
        job.ranks[0].reason.as_ref().is_some_and(|reason| reason.contains("out of reach"))
    });
    let stuck = network.cluster.pid_of(waiting.ranks[0].executor.as_ref().unwrap());
    let (spare, _) = hosts().find(|(_, part)| part.child.id() != stuck).unwrap();
    spare.run("ip route del blackhole 10.0.1.2");
    assert!(job.await_recovery(&before).image.is_some());
    assert_ne!(job.rank(0).executor, waiting.ranks[0].executor);
    assert_eq!(job.rank(1).pid, other.pid);
    await_more_steps(&scratch, 0);
    end_ring(&job);
}

#[test]
fn an_image_is_waited_for_while_the_servers_that_have_it_restart() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 2 --timeout 1m");
    let job = cluster.submit("-n 2 --checkpoint-every 100ms ./scenes ring", &[]);
    job.await_images(0, 3);
    let before = job.await_running().ranks.remove(0);
    [1, 2].into_iter().for_each(|server| kill(store_pid(&scratch, server)));
    kill(before.pid.unwrap());
    cluster.add("checkpoint-server");
    job.until("it waits", |job| {
        job.ranks[0].reason.as_ref().is_some_and(|reason| reason.contains("may have it"))
    });
    scratch.run("local start cluster").output();
    assert!(job.await_recovery(&before).image.is_some());
    end_ring(&job);
}

#[test]
fn a_run_whose_output_is_not_being_read_outlives_the_dispatcher() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1 --timeout 1s");
    let script = "head -c 1000000 /dev/zero; until [ -e go ]; do sleep 0.02; done";
    let mut run = cluster.command("run -n 1 sh -c", &[script]);
    let run = run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("its pipe is full", || {
        rustix::io::ioctl_fionread(run.stdout.as_ref().unwrap()).unwrap() > 0
    });
    // Another submitter really goes, which shows when the time for both has run out.
    let gone = Running::start(&mut cluster.command("run -n 1 true", &[]));
    wait_until("it is queued", || cluster.status("").jobs.len() == 2);
    let dispatcher = cluster.pid_of("dp-1");
    kill(dispatcher);
    drop(gone);
    cluster.replace(&[dispatcher]);
    cluster.run("wait 2").assert_failed(143, "has gone");
    scratch.go();
    let ended = run.wait_with_output().unwrap();
    assert_eq!((ended.status.code(), ended.stdout.len()), (Some(0), 1_000_000));
}

#[test]
fn short_lines_flow_through_a_channel_memory_that_cannot_spill() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1 --channel-memories 1");
    limit_files(cluster.pid_of("cm-1"), Some(0));
    let script = "for line in $(seq 3000); do /bin/echo; done";
    let job = cluster
        .submit("-n 1 --log-quota 4M --savepoint-every 1h --checkpoint-every 1h sh -c", &[script]);
    assert_eq!(job.output().len(), 3000);
}
