//! Injected faults: that each does its harm, at its moment, and is recorded.

use std::time::Instant;

use cmde_protocol::Role;
use cmde_protocol::status::EventKind;

use crate::support::ring::{
    SCENES, TALLIES, await_more_steps, end_ring, is_ring_output, steps_taken,
};
use crate::support::{Cluster, Job, Scratch, wait_until};

fn inject(job: &Job, faults: &str) {
    job.cluster.run(&format!("chaos {faults}")).output();
}

fn faults(job: &Job) -> Vec<serde_json::Value> {
    job.cluster.run(&format!("report {} --output record.json", job.id)).output();
    let mut record: serde_json::Value =
        serde_json::from_str(&job.cluster.scratch.read("record.json")).unwrap();
    serde_json::from_value(record["faults"].take()).unwrap()
}

#[test]
fn each_fault_of_a_rank_or_its_executor_does_its_harm_and_the_result_stands() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--timeout 2s");
    let job = cluster.submit("-n 2 --checkpoint-every 200ms ./scenes ring", &[]);
    job.await_images(1, 1);
    for fault in [
        "kill:rank=1",
        "partition:executor/of=1/for=1h/way=out",
        "drain:executor/of=1",
        "pause:executor/of=1/for=1h",
        "kill:executor/of=1",
        "partition:executor/of=1/for=1h/way=in",
    ] {
        let before = job.await_running().ranks.remove(1);
        inject(&job, fault);
        assert!(job.await_recovery(&before).image.is_some(), "{fault}");
        await_more_steps(&scratch, 0);
        cluster.add("executor");
    }
    let costs = faults(&job);
    let times = |fault: usize| {
        ["detect_ms", "restore_ms", "replay_ms"].map(|name| costs[fault][name].as_u64())
    };
    assert!((0..6).all(|fault| times(fault).iter().all(Option::is_some)), "{costs:#?}");
    assert!(
        times(1)[0] > Some(1_000) && times(3)[0] > Some(1_000),
        "only the timeout finds these: {costs:#?}"
    );
    let lost_ms: u64 = costs.iter().map(|cost| cost["lost_work_ms"].as_u64().unwrap()).sum();
    assert_eq!((costs[2]["lost_work_ms"].as_u64(), lost_ms), (Some(0), job.status().lost_work_ms));
    end_ring(&job);
}

#[test]
fn faults_that_pass_hold_the_job_back_for_their_time_and_kill_nothing() {
    let of_executors =
        ["partition:executor/way=in", "delay:executor/by=1h", "loss:executor/share=80%"];
    hold_back("auto", &[&["pause:rank=0", "pause:host"], &of_executors[..]].concat());
    // With a direct path, ranks would not wait for these.
    hold_back("channel", &["partition:cm-1+cm-2"]);
}

fn hold_back(route: &str, faults: &[&str]) {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--timeout 1m");
    let job = cluster.submit(&format!("-n 2 --route {route} ./scenes ring"), &[]);
    let before = job.await_running();
    for fault in faults {
        await_more_steps(&scratch, 0);
        let began = Instant::now();
        inject(&job, &format!("{fault}/for=1500ms"));
        await_more_steps(&scratch, 0);
        await_more_steps(&scratch, 0);
        // A lower bound, which no slow machine can miss.
        assert!(began.elapsed().as_millis() > 1_400, "{fault}");
    }
    assert_eq!(job.rank(0).pid, before.ranks[0].pid);
    end_ring(&job);
}

#[test]
fn servers_lose_their_disks_their_images_and_their_lives() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--channel-memories 3");
    let job =
        cluster.submit("-n 2 --checkpoint-every 200ms --savepoint-every 300ms ./scenes ring", &[]);
    job.until("it has a savepoint", |job| job.savepoints > 0);
    inject(&job, "kill:channel-memory/of=0");
    wait_until("its channels have two copies again", || faults(&job)[0]["restore_ms"].is_u64());
    let dispatcher = cluster.up().into_iter().find(|one| one.role == Role::Dispatcher).unwrap();
    let mut killer =
        crate::support::Running::start(&mut cluster.command("chaos kill:dispatcher", &[]));
    cluster.replace(&[dispatcher.pid]);
    assert!(killer.child.wait().unwrap().success());
    assert_eq!(faults(&job).len(), 2, "it is not done again by the next");

    job.await_images(1, 2);
    inject(&job, "full-disk:cs-1+cs-2/for=1h");
    job.until("it is warned", |job| {
        job.warnings.iter().any(|warning| warning.contains("cannot write"))
    });
    let before = job.rank(1);
    inject(&job, "damage:rank=1,kill:rank=1@100ms");
    job.await_recovery(&before);
    let events = job.status().events;
    assert!(
        events.iter().any(|event| event.rank == Some(1) && event.message.contains("damaged")),
        "{events:#?}"
    );
    await_more_steps(&scratch, 0);
    end_ring(&job);
}

#[test]
fn a_rank_dies_at_the_very_message_that_is_named() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    let halt = |message: u32| {
        let job = cluster.submit(
            &format!("-n 2 --chaos pause:rank=1@message={message}/for=1h ./scenes ring"),
            &[],
        );
        job.until("it has struck", |job| {
            job.events.iter().any(|event| event.kind == EventKind::FaultInjected)
        });
        let steps = steps_taken(&scratch, 1);
        cluster.run(&format!("cancel {}", job.id)).output();
        std::fs::remove_dir_all(scratch.path(TALLIES)).unwrap();
        steps
    };
    let [first, again, later] = [101, 101, 201].map(halt);
    assert_eq!([first, again, later], [50, 50, 100], "it sends two in each step");
}

#[test]
fn faults_wait_for_their_phases_and_are_given_back_as_a_scenario() {
    let scratch = Scratch::with_program(SCENES);
    let run = |options: &str, report: &str| {
        let _ = std::fs::remove_file(scratch.path("go"));
        let run = scratch.start(&format!("run -n 3 --executors 3 --channel-copies 3 --checkpoint-every 400ms --report {report} {options} ./scenes ring"));
        wait_until("all have struck", || run.stderr().matches("chaos: ").count() == 7);
        await_more_steps(&scratch, 0);
        scratch.go();
        assert!(is_ring_output(&run.end().output()));
        let untimed = |line: &str| {
            let (head, rest) = line.split_once('@').unwrap_or((line, ""));
            format!("{head}/{}", rest.split_once('/').unwrap_or_default().1)
        };
        let mut lines = Vec::from_iter(scratch.read(report).lines().skip(1).map(untimed));
        lines.sort();
        lines
    };
    scratch.write(
        "plan",
        "\u{feff}# phases\r\nkill:rank=0@500ms/during=upload\r\n\r\nkill:rank/during=replay # whichever\r\nkill:cm-1@2s, pause:rank/during=filling/for=50ms\r\npause:rank+executor/mtbf=300ms/times=3/for=20ms\r\n",
    );
    let first = run("--scenario plan", "first.scenario");
    for phase in ["upload", "replay", "filling"] {
        assert!(first.iter().any(|line| line.contains(phase)), "{first:?}");
    }
    assert_eq!(run("--scenario first.scenario --chaos-seed 9", "second.scenario"), first);
}

#[test]
fn a_bad_fault_is_refused_with_its_place_and_a_joined_cluster_takes_none_unasked() {
    let scratch = Scratch::new();
    for (line, words) in [
        ("crash:rank@1s", "plan, line 2: `crash:rank@1s` is not a fault"),
        ("pause:rank/for=soon", "write it like pause:"),
        ("kill:rank=2@1s", "plan, line 2: kill:rank=2@1s names rank 2"),
        ("kill:cm-7", "plan, line 2: kill:cm-7 names cm-7, which is not up"),
        ("kill:host=elsewhere", "plan, line 2: kill:host=elsewhere names"),
        ("version = 2", "reads version 1"),
    ] {
        scratch.write("plan", format!("kill:rank@1h\n{line}\n"));
        for command in ["run", "trial"] {
            scratch
                .run(&format!(
                    "{command} -n 2 --scenario plan touch {}",
                    scratch.path("ran").display()
                ))
                .assert_failed(2, words);
        }
    }
    assert!(!scratch.path("ran").exists());

    let cluster = Cluster::open(&scratch, "--executors 1");
    let job = cluster.submit("sleep 1000", &[]);
    let before = job.await_running().ranks.remove(0);
    cluster.run("chaos kill:rank").assert_failed(2, "--allow-chaos");
    cluster
        .run("local start cluster --listen 127.0.0.1:0 --allow-chaos")
        .assert_failed(2, "local stop");
    assert_eq!(job.rank(0).pid, before.pid);
    cluster.run("local stop cluster").output();
    cluster.run("local start cluster --listen 127.0.0.1:0 --allow-chaos").output();
    let before = job
        .until("it runs again", |job| job.ranks[0].pid.is_some_and(|pid| Some(pid) != before.pid))
        .ranks
        .remove(0);
    cluster.user("--user other").run("chaos kill:rank --job 1").assert_failed(2, "no job");
    inject(&job, "kill:rank");
    job.until("it is back", |job| job.ranks[0].incarnation > before.incarnation);
}
