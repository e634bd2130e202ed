//! Tasks from code.

use std::process::Command;

use cmde_tasks::{Options, Tasks};

use crate::support::namespace::CMDE;
use crate::support::{Cluster, Ended, Running, Scratch, source};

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

/// The test runs itself as the program.
#[test]
fn rust_closures_run_once_each_on_executors() {
    const AS_THE_PROGRAM: &str = "AS_THE_PROGRAM";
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
