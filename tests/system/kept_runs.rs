//! `cmde run --state`: the same command goes on after any end.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::support::metadata::Metadata;
use crate::support::ring::{SCENES, await_more_steps, is_ring_output, starts, steps_taken};
use crate::support::{Running, Scratch, kill, send_signal, wait_for, wait_until};

const RING: &str = "run --state kept -n 3 ./scenes ring";
const PAUSED: i32 = 75;

/// For processes that may end by themselves meanwhile.
fn signal_all(scratch: &Scratch, signal: Signal) {
    for pid in scratch.processes() {
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), signal);
    }
}

fn await_savepoints(scratch: &Scratch, more: u64) {
    let count = || {
        let status = scratch.run("status --json --cluster kept/cluster 1").output();
        serde_json::from_str::<serde_json::Value>(&status).unwrap()["jobs"][0]["savepoints"]
            .as_u64()
            .unwrap()
    };
    let before = count();
    wait_until("it has savepoints", || count() >= before + more);
}

#[test]
fn a_run_that_is_told_to_end_saves_its_job_and_the_same_command_repeats_nothing() {
    let scratch = Scratch::with_program(SCENES);
    for (signal, status) in
        [(Signal::SIGTERM, PAUSED), (Signal::SIGINT, 130), (Signal::SIGTERM, PAUSED)]
    {
        let run = scratch.start(RING);
        await_more_steps(&scratch, 0);
        scratch.run(RING).assert_failed(2, "another process is using");
        send_signal(run.child.id(), signal);
        run.end().assert_failed(status, "the job is saved");
        assert_eq!(scratch.processes(), [0; 0]);
    }
    for (command, words) in [
        ("run --state kept -n 2 ./scenes ring", "the job of another command, `-n 3 ./scenes ring`"),
        ("run --state kept -n 3 ./scenes mixed", "another command"),
        ("run --state kept -n 3 --log-quota 8M ./scenes ring", "other options"),
        ("run --state kept -n 3 --seed 7 ./scenes ring", "other options"),
        ("run --state __pycache__ -n 3 ./scenes ring", "holds other files"),
        ("run --state kept --cluster there -n 3 ./scenes ring", "for a private cluster"),
        ("run --state other --requeue -n 3 ./scenes ring", "inside a job of Slurm"),
    ] {
        scratch.run(command).assert_failed(2, words);
    }
    std::fs::rename(scratch.path("kept"), scratch.path("moved")).unwrap();
    scratch.run(&RING.replace("kept", "moved")).assert_failed(2, "move it back");
    std::fs::rename(scratch.path("moved"), scratch.path("kept")).unwrap();

    // How the ranks are spread, and where libmp is, may differ on the next host.
    scratch.go();
    let mut elsewhere = scratch.cmde(&RING.replace("-n 3", "--executors 3 --ranks 3"), &[]);
    let output = Running::start(&mut elsewhere).end().output();
    assert!(is_ring_output(&output), "{output}");
    assert_eq!([0, 1, 2].map(|rank| steps_taken(&scratch, rank)), [output.lines().count(); 3]);
    assert_eq!(scratch.run(RING).output(), output);
    assert_eq!(starts(&scratch), 1);
    assert!(!scratch.path("kept/cluster/checkpoint-server-1").exists());

    scratch.write("scenes", [std::fs::read(scratch.path("scenes")).unwrap(), vec![0]].concat());
    scratch.run(RING).assert_failed(2, "program has changed");
}

#[test]
fn a_run_goes_on_from_its_newest_savepoint_whatever_is_killed() {
    let scratch = Scratch::with_program(SCENES);
    let command = RING.replace("-n", "--savepoint-every 200ms -n");
    // More rounds than a job may lose attempts in a row.
    for signal in [Some(Signal::SIGKILL), None, Some(Signal::SIGTERM)].repeat(2) {
        let run = scratch.start(&command);
        await_more_steps(&scratch, 0);
        await_savepoints(&scratch, 1);
        match signal {
            // A machine stops all at once. One by one, the rest would mend what has gone.
            Some(signal) => [Signal::SIGSTOP, signal, Signal::SIGCONT]
                .into_iter()
                .for_each(|signal| signal_all(&scratch, signal)),
            None => send_signal(run.child.id(), Signal::SIGKILL),
        }
        let ended = run.end();
        assert_eq!(ended.status, (signal == Some(Signal::SIGTERM)).then_some(PAUSED), "{ended:?}");
        wait_until("all have gone", || scratch.processes().is_empty());
    }
    scratch.go();
    let output = scratch.run(&command).output();
    assert!(is_ring_output(&output) && starts(&scratch) == 1, "{output}");
}

#[test]
fn a_kept_job_has_its_input_files_and_temporary_directory_and_ends_as_it_did() {
    let scratch = Scratch::new();
    let script = r#"trap 'echo told to end' TERM; read first; echo $first | tee -a log > $TMPDIR/note; echo read; echo aside >&2
        until [ -e go ]; do sleep 0.02; done; cat $TMPDIR/note - | tee -a log; exit 3"#;
    let start = |input: &str, ends: bool| {
        let mut run = Running::start(
            scratch.cmde("run --state kept -n 1 sh -c", &[script]).stdin(Stdio::piped()),
        );
        run.child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
        run.child.stdin.take_if(|_| ends);
        run
    };
    let run = start("one\ntwo\n", false);
    wait_until("it has read", || run.stdout() == "read\n");
    send_signal(run.child.id(), Signal::SIGTERM);
    run.end().assert_failed(PAUSED, "the job is saved");
    for other in ["one\nTWO\nthree\n", ""] {
        start(other, true).end().assert_failed(2, "another standard input");
    }
    scratch.go();
    for input in ["one\ntwo\nthree\n", "one\ntwo\nthree\n", ""] {
        let ended = start(input, true).end();
        ended.assert_failed(3, "aside\n");
        assert_eq!(
            (&ended.stdout[..], &scratch.read("log")[..]),
            ("read\none\ntwo\nthree\n", "one\none\ntwo\nthree\n")
        );
    }
    start("one\ntwo\nthree\nfour\n", true).end().assert_failed(2, "another standard input");
}

#[test]
fn a_job_that_cannot_be_saved_says_so_and_begins_again() {
    let scratch = Scratch::with_program(SCENES);
    let command = "run --state kept -n 2 ./scenes socket";
    let run = scratch.start(command);
    await_more_steps(&scratch, 0);
    send_signal(run.child.id(), Signal::SIGTERM);
    run.end().assert_failed(PAUSED, "has not been saved");
    scratch.go();
    assert!(is_ring_output(&scratch.run(command).output()) && starts(&scratch) == 2);
}

#[test]
fn a_file_that_is_missing_on_this_host_costs_no_savepoint() {
    let scratch = Scratch::with_program(SCENES);
    scratch.write("held", "");
    let command = "run --state kept -n 1 ./scenes doze";
    let run = scratch.start(command);
    wait_until("it runs", || steps_taken(&scratch, 0) > 0);
    send_signal(run.child.id(), Signal::SIGTERM);
    run.end().assert_failed(PAUSED, "the job is saved");
    std::fs::rename(scratch.path("held"), scratch.path("away")).unwrap();
    scratch.run(command).assert_failed(125, "mend that and give the command again");
    std::fs::rename(scratch.path("away"), scratch.path("held")).unwrap();
    scratch.go();
    scratch.run(command).output();
}

#[test]
fn a_run_saves_its_job_at_a_clouds_notice() {
    let (mut scratch, service) = (Scratch::with_program(SCENES), Metadata::start());
    scratch.variables.push(service.variable());
    let run = scratch.start(&RING.replace("-n", "--preemption-notice gce -n"));
    await_more_steps(&scratch, 0);
    service.give_notice();
    run.end().assert_failed(PAUSED, "the job is saved");
    scratch.go();
    assert_eq!(scratch.run(RING).output().lines().count(), steps_taken(&scratch, 0));
}

#[test]
fn a_pipe_whose_writer_is_interrupted_with_the_command_has_not_ended() {
    let scratch = Scratch::new();
    let start = |input: &str| {
        let mut run =
            Running::start(scratch.cmde("run --state kept -n 1 cat", &[]).stdin(Stdio::piped()));
        run.child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
        run
    };
    let mut run = start("one\n");
    wait_until("it has read", || run.stdout() == "one\n");
    let writer = run.child.stdin.take();
    send_signal(run.child.id(), Signal::SIGTERM);
    drop(writer);
    run.end().assert_failed(PAUSED, "the job is saved");
    let mut run = start("one\ntwo\n");
    run.child.stdin = None;
    let ended = run.end();
    assert!(!ended.stderr.contains("the cluster has 0"), "{ended:?}");
    assert_eq!((ended.status, &ended.stdout[..]), (Some(0), "one\ntwo\n"));
}

#[test]
fn a_dispatcher_that_is_killed_while_the_others_join_is_replaced() {
    let scratch = Scratch::new();
    let code = "until [ -e go ]; do sleep 0.02; done; echo done";
    let run =
        Running::start(&mut scratch.cmde("run --state kept --executors 8 -n 1 sh -c", &[code]));
    let children = format!("/proc/{0}/task/{0}/children", run.child.id());
    let dispatcher = wait_for("a dispatcher that listens", || {
        let first = std::fs::read_to_string(&children).ok()?.split(' ').next()?.parse().ok();
        first.filter(|_| scratch.run("status --cluster kept/cluster").status == Some(0))
    });
    kill(dispatcher);
    scratch.go();
    assert_eq!(run.end().stdout, "done\n");
}
