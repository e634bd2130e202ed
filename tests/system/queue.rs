//! Resources, limits and records.

use std::collections::BTreeSet;

use cmde_protocol::status::JobState;

use crate::support::namespace::Namespace;
use crate::support::{Cluster, Scratch};

#[test]
fn limits_end_a_job_without_root_and_history_tells_what_it_used() {
    let scratch = Scratch::new().for_ordinary_user();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let endless = cluster.submit("--time 0:01 --seed 7 sh -c", &["while :; do :; done"]);
    // The memory is a child's.
    let greedy = cluster.submit(
        "--mem 40m --wrap",
        &["head -c 900000000 /dev/zero | tail -c 800000000 | sleep 600"],
    );
    endless.wait().assert_failed(124, "time limit of 1 s");
    greedy.wait().assert_failed(137, "over its limit of 40 MiB");
    let [endless, greedy] = [endless, greedy].map(|job| job.history().remove(0));
    assert_eq!((endless.state, greedy.state), (JobState::Timeout, JobState::OutOfMemory));
    assert!(
        endless.run_ms >= 1_000 && endless.cpu_ms > 0 && greedy.peak_memory_bytes > 40 << 20,
        "{endless:?} {greedy:?}"
    );
    let hash = blake3::hash(&std::fs::read("/bin/sh").unwrap()).to_string();
    assert_eq!((endless.seed, endless.program_hash), (7, Some(hash)));
    assert!(cluster.run("history").output().contains("sh -c 'while :; do :; done'"));
}

#[test]
fn of_two_jobs_that_each_lack_a_slot_the_later_gives_way() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 3 --slots 2");
    let code = "echo begun; until [ -e go ]; do sleep 0.05; done; echo ended";
    let jobs = [(); 2].map(|()| cluster.submit("-n 3 sh -c", &[code]));
    let [first, second] = jobs.each_ref().map(|job| {
        BTreeSet::from_iter(job.await_running().ranks.into_iter().filter_map(|rank| rank.executor))
    });
    cluster.run(&format!("drain {}", first.intersection(&second).next().unwrap())).output();
    jobs[0].await_running();
    scratch.write("go", "");
    for job in &jobs {
        let output = job.output();
        assert_eq!(["begun", "ended"].map(|line| output.matches(line).count()), [3, 3]);
    }
    let events = jobs[1].status().events;
    assert!(events.iter().any(|event| event.message.contains("to make room")), "{events:#?}");
}

#[test]
fn a_job_that_no_executor_could_hold_says_so_and_holds_up_no_other() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1 --memory 1G");
    for (options, words) in [
        ("-p big", "no executor is labelled big"),
        ("--mem 2G", "2048 MiB each"),
        ("-c 3", "3 slots each"),
    ] {
        cluster.run(&format!("submit {options} printenv OMP_NUM_THREADS")).assert_failed(0, words);
    }
    cluster.submit("true", &[]).output();
    cluster.add("executor --slots 3 --memory 4G --label big,fast");
    assert_eq!([1, 2, 3].map(|id| cluster.job(id).output()), ["1\n", "1\n", "3\n"]);
}

#[test]
fn a_short_job_goes_ahead_of_one_that_it_cannot_delay() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let held = cluster.submit("--time 1:00:00 --wrap", &["until [ -e go ]; do sleep 0.02; done"]);
    let [wide, long, short] =
        ["-n 2 -t 10", "-t 2-0", "-t 5"].map(|options| cluster.submit(options, &["true"]));
    short.output();
    let (started_ms, wide_status) = (held.status().started_ms.unwrap(), wide.status());
    assert_eq!((wide_status.state, long.status().state), (JobState::Pending, JobState::Pending));
    assert_eq!(wide_status.expected_start_ms, Some(started_ms + 3_600_000));
    scratch.go();
    long.output();
    assert!(long.status().started_ms.unwrap() >= wide.status().started_ms.unwrap());
}

#[test]
fn ranks_are_pinned_to_cores_of_their_own() {
    let scratch = Scratch::new();
    // Cores are claimed within a network namespace, and the other tests have the host's.
    let host = Namespace::new(&scratch, "--net", None);
    let ranks = std::thread::available_parallelism().unwrap().get().min(4);
    scratch.write("rank", format!("grep Cpus_allowed_list /proc/self/status; touch here-$CMDE_RANK; until [ $(ls here-* | wc -l) = {ranks} ]; do sleep 0.02; done"));
    let output = host
        .start(&format!(r#""$0" submit --wait --no-journal -n {ranks} sh rank"#))
        .end()
        .output();
    let cores = BTreeSet::from_iter(
        output.lines().map(|line| line.split('\t').nth(1).unwrap().parse::<u32>().unwrap()),
    );
    assert_eq!(cores.len(), ranks, "{output}");
}
