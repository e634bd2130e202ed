//! Tasks from code.

use std::process::Command;

use cmde_tasks::{Options, Tasks};
use nix::sys::signal::Signal;

use crate::support::namespace::CMDE;
use crate::support::{Cluster, Ended, Running, Scratch, send_signal, source, wait_until};

/// With this variable, a test is the program that has tasks.
const AS_THE_PROGRAM: &str = "AS_THE_PROGRAM";

fn run_by_hand(command: &mut Command) -> Ended {
    Running::start(command.env("CMDE_BINARY", CMDE).env("CMDE_SEED", "5")).end()
}

#[test]
fn a_c_program_gets_the_same_from_a_cluster_and_from_none() {
    let scratch = Scratch::with_program("examples/queue/tasks.c");
    let alone = run_by_hand(&mut scratch.command("./tasks", &[])).output();
    assert!(alone.lines().count() == 6 && alone.contains("task 5: pi is about 3.14"), "{alone}");
    let cluster = Cluster::start(&scratch, "");
    assert_eq!(
        run_by_hand(scratch.command("./tasks", &[]).env("CMDE_CLUSTER", "cluster")).output(),
        alone
    );
    // Of its three groups, two run at once.
    let [first, second, third] = ["1_0", "1_1", "1_2"].map(|id| cluster.job(id).status());
    assert!(third.started_ms >= first.ended_ms.min(second.ended_ms));
}

#[test]
fn a_list_that_is_another_on_the_executor_is_an_error() {
    let scratch = Scratch::new();
    Running::start(
        &mut scratch
            .cmde("c++ -Wall -Wextra -Werror -o tasks", &[&source("tests/programs/tasks.cpp")]),
    )
    .end()
    .output();
    let run = |twist| run_by_hand(&mut scratch.command("./tasks", &[twist]));
    assert_eq!(
        run("").output(),
        "alone\n0 in group 0 on 2\n1 in group 0 on 2\n2 in group 1 on 2\nafter\n"
    );
    run("longer").assert_failed(125, "the list has 4 tasks here, and had 3 at submission");
    run("renamed").assert_failed(125, "other labels");
    run("throws").assert_failed(1, "task 1 (1) has failed");
}

#[test]
fn rust_closures_run_once_each_on_executors() {
    if std::env::var_os(AS_THE_PROGRAM).is_some() {
        let mut tasks = Tasks::new();
        for name in ["a", "b", "c"] {
            tasks.add(name, move |task| {
                let mut file = std::fs::File::create_new(task.label)?;
                Ok(std::io::Write::write_all(
                    &mut file,
                    format!("{name} {}", std::env::var("CMDE_TASK_ID")?).as_bytes(),
                )?)
            });
        }
        return tasks.run(&Options::default()).unwrap();
    }
    let scratch = Scratch::new();
    let mut command = scratch
        .command(std::env::current_exe().unwrap(), &["rust_closures_run_once", "--nocapture"]);
    run_by_hand(command.env(AS_THE_PROGRAM, "1")).output();
    assert_eq!(["a", "b", "c"].map(|name| scratch.read(name)), ["a 0", "b 1", "c 2"]);
}

/// Runs this test as the program, with a cluster and with no binary.
fn with_no_binary(scratch: &Scratch, test: &str, part: &str) -> Running {
    let mut command = scratch.command(std::env::current_exe().unwrap(), &[test, "--nocapture"]);
    command.envs([
        (AS_THE_PROGRAM, part),
        ("CMDE_CLUSTER", "cluster"),
        ("CMDE_BINARY", "./absent"),
    ]);
    Running::start(&mut command)
}

#[tokio::test]
async fn rust_submits_with_no_binary_even_from_a_runtime() {
    if std::env::var_os(AS_THE_PROGRAM).is_some() {
        let _held = std::io::stdout().lock();
        let outcome = Tasks::run_labelled(["a", "b"], &Options::default(), |task| {
            println!("<{}>", task.label);
            if task.index == 0 { Ok(()) } else { Err("no beam".into()) }
        });
        return assert!(matches!(outcome, Err(cmde_tasks::Error::Failed { status: 1 })));
    }
    let scratch = Scratch::new();
    let _cluster = Cluster::start(&scratch, "--executors 1");
    let ended = with_no_binary(&scratch, "rust_submits_with_no_binary", "1").end();
    assert!(ended.stderr.contains("task 1 (b) has failed: no beam"), "{ended:?}");
    let output = ended.output();
    assert!(output.find("<a>").unwrap() < output.find("<b>").unwrap());
}

#[test]
fn a_signal_cancels_the_tasks_and_still_ends_the_program() {
    if let Ok(part) = std::env::var(AS_THE_PROGRAM) {
        let stay = |place| {
            if part == place {
                std::fs::write(place, "").unwrap();
                std::thread::sleep(std::time::Duration::from_secs(1_000));
            }
        };
        let _ = Tasks::run_labelled(0..1, &Options::default(), |_| {
            stay("during");
            Ok(())
        });
        return stay("after");
    }
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    for (job, part, status) in [(1, "during", 143), (2, "after", 0)] {
        let program = with_no_binary(&scratch, "a_signal_cancels_the_tasks", part);
        wait_until(part, || scratch.path(part).exists());
        send_signal(program.child.id(), Signal::SIGTERM);
        assert_eq!([program.end().status, cluster.job(job).wait().status], [None, Some(status)]);
    }
}
