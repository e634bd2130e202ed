//! Executors that cannot see the submitter's directory.

use nix::sys::signal::Signal;

use crate::support::namespace::Namespace;
use crate::support::{Cluster, Ended, Running, Scratch, kill, send_signal, wait_until};

/// Each executor has an empty disk in place of `job`, and a disk of its own for private directories.
struct Apart<'a> {
    _executors: Vec<(Running, Namespace<'a>)>,
    cluster: Cluster<'a>,
}

impl<'a> Apart<'a> {
    fn start(scratch: &'a Scratch, executors: usize) -> Self {
        let cluster = Cluster::start(scratch, "--executors 0");
        ["job/.keep", "disk/.keep"].into_iter().for_each(|name| scratch.write(name, ""));
        let start = |number| {
            let host = Namespace::new(scratch, "--mount", None);
            host.run("mount -t tmpfs none job; mount -t tmpfs none disk");
            (
                host.start(&format!(
                    r#"exec "$0" executor --state host-{number} --cluster cluster --slots 1"#
                )),
                host,
            )
        };
        let started = Vec::from_iter((0..executors).map(start));
        wait_until("all have joined", || cluster.up().len() == 5 + executors);
        Self { _executors: started, cluster }
    }

    fn run(&self, words: &str) -> Ended {
        let (scratch, mut command) = (self.cluster.scratch, self.cluster.command(words, &[]));
        command
            .current_dir(scratch.path("job"))
            .env("CMDE_CLUSTER", "../cluster")
            .env("CMDE_SCRATCH", scratch.path("disk"));
        Running::start(&mut command).end()
    }
}

#[test]
fn a_private_directory_moves_with_its_rank_and_can_be_fetched_meanwhile() {
    let scratch = Scratch::with_program("tests/programs/tally.c");
    let apart = Apart::start(&scratch, 3);
    std::fs::rename(scratch.path("tally"), scratch.path("job/tally")).unwrap();
    let words = format!(
        "submit -n 2 --checkpoint-every 100ms --outputs results/*.txt -o log ./tally {}",
        scratch.path("go").display()
    );
    let job = apart.cluster.job(apart.run(&words).output());
    job.await_output("halfway");
    job.await_images(0, 2);
    let before = job.rank(0);
    kill(apart.cluster.pid_of(before.executor.as_ref().unwrap()));
    assert!(job.await_recovery(&before).image.is_some());
    job.kill_rank(1);
    let lines = |count| String::from_iter((0..count).map(|step| format!("{}\n", 2 * step)));
    apart.run("fetch 1 --to early").assert_failed(0, "may be cut short");
    assert_eq!(
        (scratch.read("job/early/results/tally-0.txt"), scratch.read("job/early/log")),
        (lines(50), "halfway\n".into())
    );
    assert!(!scratch.path("job/results").exists());
    scratch.go();
    apart.run("wait 1").output();
    assert_eq!(
        Vec::from_iter(scratch.contents("job/results").into_values().skip(1)),
        [lines(100), lines(100)].map(String::into_bytes)
    );
    assert_eq!(scratch.read("job/log"), "halfway\ndone\n");
}

#[test]
fn inputs_go_out_once_and_outputs_reach_dependents_and_come_back() {
    let scratch = Scratch::new();
    let apart = Apart::start(&scratch, 1);
    scratch.write("job/data/a.txt", "first\n");
    scratch.write("job/data/b c.txt", "second\n");
    scratch.write("job/unnamed", "");
    scratch.write(
        "job/scan.sh",
        r#"[ ! -e unnamed ] && tr a-z A-Z < "data/$1.txt" > "results/$1"; : > litter"#,
    );
    let job = "command = ['sh', 'scan.sh', '{x}']\ninputs = ['scan.sh', 'data/{x}.txt']\noutputs = ['results/*']\nsweep = {x = ['a', 'b c']}";
    scratch.write("job/job.toml", job);
    scratch.write("job/collect.sh", "#SBATCH -d afterok:1\ncat results/* > all; echo collected");
    apart.run("submit job.toml").output();
    apart.run("submit --wait collect.sh").output();
    assert_eq!(
        (scratch.read("job/all"), scratch.read("job/slurm-2.out")),
        ("FIRST\nSECOND\n".into(), "collected\n".into())
    );
    apart.run("fetch 1 --to back").output();
    assert_eq!(
        (scratch.contents("job/back").len(), scratch.read("job/back/results/b c")),
        (4, "SECOND\n".into())
    );
    // Three inputs and two outputs, after the directory itself.
    assert_eq!(scratch.contents("host-0/cache").len(), 6);
    assert_eq!(apart.run("run -n 1 cat data/a.txt").output(), "first\n");
    apart.run("purge 1").output();
    apart.run("fetch 1 --to gone").assert_failed(0, ": 0");
}

#[test]
fn the_ranks_of_a_frozen_executor_write_no_more_to_their_successors_files() {
    for files in ["shared", "private"] {
        let scratch = Scratch::new();
        let cluster = Cluster::start(&scratch, "--executors 2 --timeout 2s");
        let code = format!(
            "i=0; until [ -e {} ]; do i=$((i + 1)); echo $i >> $PWD/list; sleep 0.02; done",
            scratch.path("go").display()
        );
        let job =
            cluster.submit(&format!("--files {files} --checkpoint-every 200ms sh -c"), &[&code]);
        job.await_images(0, 1);
        let before = job.await_running().ranks.remove(0);
        let executor = cluster.pid_of(before.executor.as_ref().unwrap());
        send_signal(executor, Signal::SIGSTOP);
        job.await_recovery(&before);
        job.await_images(0, 2);
        scratch.go();
        job.output();
        let list = scratch.read("list");
        assert!(
            list.lines().zip(1..).all(|(line, number)| line == number.to_string()),
            "{files}: {list}"
        );
        send_signal(executor, Signal::SIGCONT);
    }
}

#[test]
fn a_dependent_passes_on_only_what_it_has_changed() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let submit =
        |options: &str, code| cluster.submit(&format!("--files private {options} sh -c"), &[code]);
    submit("", "echo old > x");
    submit("-d afterok:1", "cat x");
    submit("-d afterok:1", "echo new > x");
    assert_eq!(submit("-d afterok:2:3", "cat x*").output(), "new\n");
    cluster.run("purge 3").output();
    cluster.run("submit --files private -d afterok:3 true").assert_failed(2, "have been purged");
    let held = submit("", "echo kept > y; echo written; sleep 600");
    held.await_output("written");
    ["suspend 5", "fetch 5"].into_iter().for_each(|words| drop(cluster.run(words).output()));
    assert_eq!(scratch.read("y"), "kept\n");
}
