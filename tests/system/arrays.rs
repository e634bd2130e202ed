//! Arrays, their dependents, and the examples.

use std::collections::BTreeSet;

use cmde_protocol::status::JobState;

use crate::support::{Cluster, Scratch, kill, source, wait_until};

#[test]
fn the_doublet_map_has_its_known_peak() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let map = cluster.submit("", &[&source("examples/queue/doublet.toml")]);
    let peak = cluster
        .submit(&format!("--dependency afterok:{}", map.id), &[&source("examples/queue/peak.sh")]);
    let line = peak.output();
    let percent: f64 = line
        .strip_prefix("peak: ")
        .and_then(|rest| rest.strip_suffix("% at 18 A and 19 A\n"))
        .expect(&line)
        .parse()
        .unwrap();
    // Each of the two figures has a standard error of 0.011.
    assert!((percent - 94.78).abs() < 0.06, "{line}");
    assert_eq!((map.status().tasks.unwrap().completed, scratch.read("peak.txt")), (12, line));
}

#[test]
fn the_detectors_tasks_are_independent_and_find_the_known_efficiency() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 4");
    cluster.submit("--wait --seed 1", &[&source("examples/queue/detector.sh")]);
    let hits = |task| {
        scratch
            .read(&format!("detector-1_{task}.txt"))
            .split(' ')
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let (hits, known, trials) = (BTreeSet::from_iter((0..8).map(hits)), 0.0088078, 64e6_f64);
    let off = (hits.iter().sum::<u64>() as f64 / trials - known) / (known / trials).sqrt();
    assert!(hits.len() == 8 && off.abs() < 4.0, "{hits:?} {off}");
}

#[test]
fn only_failed_and_missing_tasks_are_run_again_with_their_seeds() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let code = "echo {task} $CMDE_TASK_SEED; [ -e go ] || [ {task} != 4 ] || exit 3; [ {task} = 8 ] && [ ! -e go ] || : > out/{task}";
    let first = cluster.submit("--array 0-9:2%1 --outputs out/{task} sh -c", &[code]);
    let [on_success, on_failure] =
        ["afterok", "afternotok"].map(|after| cluster.submit(&format!("-d {after}:1 true"), &[]));
    first.wait().assert_failed(3, "1 of 5 tasks did not complete, first 1_4");
    on_success.wait().assert_failed(143, "was to run if job 1 completed");
    on_failure.output();
    assert_eq!(
        cluster.run("tasks 1 --json").output(),
        "{\"id\":\"1\",\"tasks\":{\"COMPLETED\":[0,2,6],\"FAILED\":[4],\"MISSING\":[8]}}\n"
    );
    let printed = first.logs().output();
    let lines = Vec::from_iter(printed.lines());
    let seeds = Vec::from_iter(
        first.history()[1..]
            .iter()
            .map(|task| format!("{} {}", &task.id[2..], task.task_seed.unwrap())),
    );
    assert_eq!(lines, seeds);
    scratch.go();
    let again = cluster.job(cluster.run("rerun 1").output());
    assert_eq!(again.output(), format!("{}\n{}\n", lines[2], lines[4]));
    cluster.run(&format!("rerun {}", again.id)).assert_failed(0, "nothing to run again");
}

#[test]
fn a_lost_executor_costs_a_task_only_the_work_since_its_image() {
    let scratch = Scratch::with_program("tests/programs/tally.c");
    let cluster = Cluster::start(&scratch, "--executors 2");
    let array = cluster.submit(
        "--array 0-2 --checkpoint-every 100ms --outputs results/* -o out-%a ./tally go {task}",
        &[],
    );
    let task = cluster.job("1_1");
    task.await_output("halfway");
    task.await_images(0, 2);
    assert!(task.kill_executor_of(0).image.is_some());
    kill(cluster.up().iter().find(|one| one.role == cmde_protocol::Role::Dispatcher).unwrap().pid);
    wait_until("the dispatcher has gone", || cluster.run("status").status != Some(0));
    cluster.run("local start cluster").output();
    scratch.go();
    assert_eq!(array.output(), "halfway\ndone\n".repeat(3));
    for task in 0..3 {
        assert_eq!(
            scratch.read(&format!("results/{task}-0.txt")),
            String::from_iter((0..100).map(|step| format!("{step}\n")))
        );
        assert_eq!(scratch.read(&format!("out-{task}")), "halfway\ndone\n");
    }
    assert_eq!(Vec::from_iter(array.history().iter().map(|entry| entry.restarts)), [1, 0, 1, 0]);
}

#[test]
fn a_million_tasks_are_one_job_that_can_be_cancelled_in_part_or_whole() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let array = cluster.submit("--array 1-1000000 sleep 600", &[]);
    for task in ["1_3", "1_1"] {
        cluster.run(&format!("cancel {task}")).output();
    }
    cluster.job("1_4").await_running();
    let (jobs, counts) = (cluster.status("").jobs, array.status().tasks.unwrap());
    assert_eq!((jobs.len(), counts.running, counts.failed, counts.not_started), (3, 2, 2, 999_996));
    cluster.run("cancel 1").output();
    assert_eq!(
        (array.status().state, cluster.run("logs -f 1").output()),
        (JobState::Cancelled, String::new())
    );
    assert!(cluster.run("tasks 1").output().contains("MISSING    999996  5-1000000"));
}

#[test]
fn one_tasks_death_does_not_cut_what_another_has_added_to_a_file() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let code = "[ {task} = 0 ] || until [ -e turn ]; do sleep 0.02; done; echo {task} >> all; echo written; until [ -e go ]; do sleep 0.02; done";
    let array = cluster.submit("--array 0-1 --checkpoint-every 1h sh -c", &[code]);
    cluster.job("1_0").await_output("written");
    scratch.write("turn", "");
    cluster.job("1_1").await_output("written");
    cluster.job("1_0").kill_rank(0);
    scratch.go();
    array.output();
    assert_eq!(scratch.read("all"), "0\n1\n");
}

#[test]
fn a_task_that_follows_short_ones_is_restored_from_its_image_with_its_files() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let code = r#"echo {task} >> started; sleep 1000 &
        until [ {task} != 3 ] || [ -e go ]; do sleep 0.05; done; echo {task} >> ended; echo {task}"#;
    let array = cluster.submit("--array 1-5 --checkpoint-every 0.2s sh -c", &[code]);
    let task = cluster.job("1_3");
    wait_until("the third task", || {
        scratch.path("started").exists() && scratch.read("started").contains('3')
    });
    task.await_images(0, 2);
    task.kill_rank(0);
    scratch.go();
    let all = "1\n2\n3\n4\n5\n";
    assert_eq!([array.output(), scratch.read("started"), scratch.read("ended")], [all; 3]);
}
