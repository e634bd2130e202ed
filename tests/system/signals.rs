//! Signals for ranks and scripts, and the grace before SIGKILL.

use nix::sys::signal::Signal;

use crate::support::{Cluster, Running, Scratch, send_signal, wait_until};

const TRAPS: &str = "trap 'echo warned' USR1; trap 'echo saved; exit 0' TERM; echo ready; until [ -e go ]; do sleep 0.02 & wait; done";

#[test]
fn a_launcher_passes_signals_on_and_prints_what_handlers_say() {
    let scratch = Scratch::new();
    let run = Running::start(&mut scratch.cmde("run -n 1 sh -c", &[TRAPS]));
    for (awaited, signal) in [("ready", Signal::SIGUSR1), ("warned", Signal::SIGTERM)] {
        wait_until(awaited, || run.stdout().contains(awaited));
        send_signal(run.child.id(), signal);
    }
    let ended = run.end();
    assert_eq!(
        (ended.status, &ended.stdout[..]),
        (Some(143), "ready\nwarned\nsaved\n"),
        "{ended:?}"
    );
}

#[test]
fn a_time_limit_warns_then_terminates_and_kills_after_the_grace() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 3");
    scratch.write("traps", TRAPS);
    let shell = cluster.submit("--time 8s --signal B:USR1@3 --wrap", &[TRAPS]);
    let step = cluster.submit("--time 8s --signal USR1@3 --wrap", &["srun sh traps"]);
    let deaf = cluster.submit("--grace 1s sh -c", &["trap '' TERM; echo ready; sleep 600"]);
    deaf.await_output("ready");
    cluster.run(&format!("cancel {}", deaf.id)).output();
    assert_eq!(deaf.wait().status, Some(143));
    for job in [shell, step] {
        assert_eq!(
            (job.wait().status, job.logs().stdout),
            (Some(124), "ready\nwarned\nsaved\n".into())
        );
    }
}

#[test]
fn a_signal_is_had_once_whether_the_image_is_from_before_it_or_after() {
    // No image can hold a connected socket.
    for start in [":", "exec 9<> /dev/udp/127.0.0.1/9"] {
        let scratch = Scratch::new();
        let cluster = Cluster::start(&scratch, "--executors 2");
        let code = format!(
            "trap 'n=$((n + 1)); echo got' USR1; {start}; echo ready; until [ -e __pycache__/go ] && [ $n ]; do sleep 0.02 & wait; done; echo $n"
        );
        let job = cluster.submit("--checkpoint-every 200ms --on-divergence fail bash -c", &[&code]);
        job.await_output("ready");
        cluster.run("cancel --signal USR1 1").output();
        job.await_output("got");
        (start == ":").then(|| job.await_images(0, 2));
        job.kill_executor_of(0);
        scratch.write("__pycache__/go", "");
        assert_eq!(job.output(), "ready\ngot\n1\n");
    }
}
