//! Output is right wherever it goes, also for programs that do not repeat themselves.

use std::io::Write;

use cmde_protocol::Role;
use cmde_protocol::status::{EventKind, JobStatus};
use nix::sys::signal::Signal;

use crate::support::{Cluster, Job, Running, Scratch, kill, send_signal, wait_for, wait_until};
use crate::views::OnTerminal;

/// Prints the file `words`, which the tests change behind its back, and ends when it is told to.
const FICKLE: &str = "cat words; until [ -e go ]; do sleep 0.02; done; echo end";
const RUN: &str = "$CMDE run -n 1 --checkpoint-every 1h sh fickle";
const FIRST: &str = "same\nfirst\nthen\n";
const SECOND: &str = "same\nsecond\nnow\n";

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("fickle", FICKLE);
    scratch.write("words", FIRST);
    scratch
}

fn shell(scratch: &Scratch, code: &str) -> Running {
    let mut command = scratch.command("bash", &["-o", "pipefail", "-c", code]);
    Running::start(command.env("CMDE", env!("CARGO_BIN_EXE_cmde")).env("CMDE_CLUSTER", "cluster"))
}

fn job_named<'a>(cluster: &'a Cluster, name: &str) -> Job<'a> {
    let is_it = |job: &JobStatus| job.name == name && job.exit_code.is_none();
    cluster.job(wait_for("the job begins", || cluster.status("").jobs.into_iter().find(is_it)).id)
}

fn await_in_file(scratch: &Scratch, name: &str, text: &str) {
    let read = || std::fs::read_to_string(scratch.path(name)).unwrap_or_default();
    wait_until(&format!("{name} has {text:?}"), || read().contains(text));
}

fn append(scratch: &Scratch, name: &str, text: &str) {
    let mut file = std::fs::File::options().append(true).open(scratch.path(name)).unwrap();
    file.write_all(text.as_bytes()).unwrap();
}

/// Kills the job's rank, whose replay prints `words`, and waits for the next attempt.
fn go_back(job: &Job, words: &str) {
    job.cluster.scratch.write("words", words);
    let before = job.await_running();
    kill(before.ranks[0].pid.unwrap());
    job.until("it has gone back", |job| job.attempt > before.attempt);
}

/// While they are stopped, a savepoint is neither committed nor refused.
fn signal_checkpoint_servers(cluster: &Cluster, signal: Signal) {
    let servers = cluster.up().into_iter().filter(|one| one.role == Role::CheckpointServer);
    servers.for_each(|server| send_signal(server.pid, signal));
}

fn kept_output(scratch: &Scratch, said: &str) -> String {
    let path = said.lines().find_map(|line| line.strip_prefix("cmde: its right output is in "));
    scratch.read(path.unwrap_or_else(|| panic!("{said}")))
}

#[test]
fn a_redirection_is_cut_back_around_the_shells_lines_and_cmdes_notes() {
    let scratch = scratch();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let run = shell(&scratch, &format!("{{ echo before; {RUN} && echo after; }} > out 2>&1"));
    await_in_file(&scratch, "out", FIRST);
    let job = cluster.job(1);
    let follower = shell(&scratch, "$CMDE logs -f 1 >> log");
    await_in_file(&scratch, "log", FIRST);
    go_back(&job, SECOND);
    scratch.go();
    assert_eq!((run.end().status, follower.end().status), (Some(0), Some(0)));
    let out = scratch.read("out");
    let (notes, lines): (Vec<_>, Vec<_>) = out.lines().partition(|line| line.starts_with("cmde: "));
    assert_eq!(lines, ["before", "same", "second", "now", "end", "after"]);
    assert!(notes.concat().contains("was killed") && notes.concat().contains("by line 3"), "{out}");
    assert_eq!([scratch.read("log"), job.logs().stdout], ["same\nsecond\nnow\nend\n"; 2]);
}

#[test]
fn a_file_that_another_program_appends_to_is_right_or_is_named() {
    let by_option = "$CMDE submit --wait --checkpoint-every 1h -o out sh fickle";
    for (code, is_repeated) in [
        (format!("{RUN} >> out"), true),
        (format!("{RUN} >> out"), false),
        (by_option.into(), true),
        (by_option.into(), false),
    ] {
        let scratch = scratch();
        let cluster = Cluster::start(&scratch, "--executors 1");
        // The other program's line falls between two of the job's, and the replay differs in one.
        let more = "cat words; until [ -e more ]; do sleep 0.02; done";
        scratch.write("fickle", format!("{more}; {}", FICKLE.replace("words", "more")));
        let run = shell(&scratch, &code);
        await_in_file(&scratch, "out", FIRST);
        append(&scratch, "out", "outside\n");
        scratch.write("draft", "old\n");
        std::fs::rename(scratch.path("draft"), scratch.path("more")).unwrap();
        await_in_file(&scratch, "out", "old\n");
        scratch.write("more", "new\n");
        go_back(&cluster.job(1), if is_repeated { FIRST } else { SECOND });
        scratch.go();
        let (ended, out) = (run.end(), scratch.read("out"));
        if is_repeated {
            assert_eq!((ended.status, out), (Some(0), format!("{FIRST}outside\nnew\nend\n")));
            continue;
        }
        ended.assert_failed(125, scratch.path("out").to_str().unwrap());
        assert!(out.starts_with(&format!("{FIRST}outside\n")), "{out}");
        let right = match code == by_option {
            true => cluster.job(1).logs().stdout,
            false => kept_output(&scratch, &ended.stderr),
        };
        assert_eq!(right, format!("{SECOND}new\nend\n"));
    }
}

#[test]
fn a_terminal_is_shown_a_mark_and_then_what_differs() {
    let scratch = scratch();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let words = "run --cluster cluster -n 1 --checkpoint-every 1h sh fickle";
    let terminal = OnTerminal::start(&scratch, words);
    terminal.await_text("then");
    go_back(&cluster.job(1), SECOND);
    scratch.go();
    let screen = terminal.end();
    let is_shown = |line: &&str| !line.starts_with("cmde: ") || line.starts_with("cmde: ---");
    let lines = screen.lines().filter(is_shown).map(|line| line.split(' ').next().unwrap());
    assert_eq!(Vec::from_iter(lines), ["same", "first", "then", "cmde:", "second", "now", "end"]);
}

#[test]
fn a_pipe_gets_only_the_lines_that_a_savepoint_covers() {
    let scratch = scratch();
    let cluster = Cluster::start(&scratch, "--executors 1 --timeout 10m");
    signal_checkpoint_servers(&cluster, Signal::SIGSTOP);
    let run = shell(&scratch, &format!("{RUN} | cat"));
    let job = job_named(&cluster, "sh");
    job.await_output(FIRST);
    go_back(&job, SECOND);
    signal_checkpoint_servers(&cluster, Signal::SIGCONT);
    wait_until("the lines pass", || !run.stdout().is_empty());
    assert!(job.status().savepoints > 0);
    scratch.go();
    assert_eq!(run.end().output(), format!("{SECOND}end\n"));
}

#[test]
fn a_line_that_has_left_by_a_pipe_and_is_contradicted_fails_the_run() {
    let unbuffered = RUN.replace("-n", "--unbuffered -n");
    // With no checkpoint server the job cannot be saved, so its lines are let go.
    for (servers, run) in [(1, &unbuffered[..]), (0, RUN)] {
        let scratch = scratch();
        let options = format!("--executors 1 --checkpoint-servers {servers}");
        let cluster = Cluster::start(&scratch, &options);
        let run = shell(&scratch, &format!("{run} | cat"));
        wait_until("the lines pass", || run.stdout() == FIRST);
        go_back(&cluster.job(1), SECOND);
        scratch.go();
        let ended = run.end();
        ended.assert_failed(125, "the pipe of its standard output");
        assert_eq!(ended.stdout, format!("{FIRST}second\nnow\nend\n"));
        assert_eq!(kept_output(&scratch, &ended.stderr), format!("{SECOND}end\n"));
    }
}

#[test]
fn an_interrupted_run_lets_its_held_lines_go() {
    let scratch = scratch();
    let cluster = Cluster::start(&scratch, "--executors 1 --timeout 10m");
    signal_checkpoint_servers(&cluster, Signal::SIGSTOP);
    // Standard error is not held, and this line comes after the others.
    scratch.write("fickle", "cat words; echo printed >&2; sleep 600");
    let run = shell(&scratch, &format!("(echo $BASHPID > pid; exec {RUN}) | cat"));
    wait_until("it has printed", || run.stderr().contains("printed"));
    send_signal(scratch.read("pid").trim().parse().unwrap(), Signal::SIGTERM);
    let ended = run.end();
    signal_checkpoint_servers(&cluster, Signal::SIGCONT);
    assert_eq!((ended.status, &ended.stdout[..]), (Some(143), FIRST));
}

#[test]
fn a_script_reads_a_steps_output_only_once_that_stands_or_else_the_step_fails() {
    for option in ["", "--unbuffered"] {
        let scratch = scratch();
        let cluster = Cluster::start(&scratch, "--executors 1 --timeout 10m");
        scratch.write("fickle", format!("until [ -e begin ]; do sleep 0.02; done; {FICKLE}"));
        let code = format!("srun {option} sh fickle 2> said; echo status $?");
        let script = cluster.submit("--checkpoint-every 1h --wrap", &[&code]);
        let step = job_named(&cluster, "sh");
        step.await_running();
        signal_checkpoint_servers(&cluster, Signal::SIGSTOP);
        scratch.write("begin", "");
        step.await_output(FIRST);
        scratch.write("words", SECOND);
        kill(step.rank(0).pid.unwrap());
        wait_until("the replay differs", || {
            step.status().events.iter().any(|event| event.message.contains("diverged"))
        });
        signal_checkpoint_servers(&cluster, Signal::SIGCONT);
        scratch.go();
        let right = match option {
            "" => format!("{SECOND}end\nstatus 0\n"),
            _ => format!("{FIRST}status 125\n"),
        };
        assert_eq!(script.output(), right, "{}", scratch.read("said"));
        assert_eq!(scratch.read("slurm-1.out"), right);
    }
}

#[test]
fn a_program_that_never_repeats_itself_goes_on_from_savepoints_through_many_kills() {
    let scratch = Scratch::with_program("tests/programs/fickle.c");
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 --checkpoint-every 1h -o out ./fickle", &[]);
    job.await_output("step 1 ");
    for attempt in 1..=12 {
        let saved = job.await_running().savepoints;
        let status = job.until("it is saved", |job| attempt == 1 || job.savepoints > saved);
        kill(status.ranks[attempt as usize % 2].pid.unwrap());
        job.until("it has gone back", |job| job.attempt > attempt);
    }
    scratch.go();
    job.wait().output();
    let events = job.status().events;
    let replays = events.iter().filter(|event| event.kind == EventKind::RankRecovered);
    assert!(replays.count() <= 1, "{events:#?}");
    let (out, mut total) = (scratch.read("out"), 0);
    assert_eq!(out, job.logs().stdout);
    for (step, line) in out.lines().enumerate() {
        let drawn: u64 = line.split(' ').nth(3).unwrap().parse().unwrap();
        total += drawn;
        assert_eq!(line, format!("step {step} adds {drawn} to give {total}"));
    }
}

#[test]
fn the_file_of_o_is_whole_when_its_executor_dies_under_a_flood() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    scratch.write("out", "an older run\n");
    let code = "seq 2000000; until [ -e go ]; do sleep 0.02; done";
    let job = cluster.submit("-o out sh -c", &[code]);
    await_in_file(&scratch, "out", "\n1000\n");
    job.kill_executor_of(0);
    scratch.go();
    job.wait().output();
    let right = String::from_iter((1..=2_000_000).map(|number| format!("{number}\n")));
    assert!(scratch.read("out") == right);
}

#[test]
fn a_flood_that_waits_for_the_dispatcher_goes_on_when_that_dies() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let code = "echo ready; until [ -e go ]; do sleep 0.02; done
        head -c 16000000 /dev/zero; touch begun; head -c 24000000 /dev/zero; touch printed";
    let job = cluster.submit("-o out sh -c", &[code]);
    job.await_output("ready");
    let dispatcher = cluster.pid_of("dp-1");
    send_signal(dispatcher, Signal::SIGSTOP);
    scratch.go();
    wait_until("the flood has begun", || scratch.path("begun").exists());
    kill(dispatcher);
    wait_until("all is printed", || scratch.path("printed").exists());
    cluster.replace(&[dispatcher]);
    job.wait().output();
    assert_eq!(scratch.path("out").metadata().unwrap().len(), 40_000_006);
}

#[test]
fn lines_that_trickle_all_come_while_the_rank_waits() {
    let scratch = Scratch::new();
    let script = "for line in $(seq 400); do echo $line; read -t 0.001 <> <(:); done; until [ -e go ]; do sleep 0.01; done";
    let running =
        Running::start(&mut scratch.cmde("run -n 1 --checkpoint-every 1h bash -c", &[script]));
    let expected = String::from_iter((1..=400).map(|line| format!("{line}\n")));
    wait_until("the last line", || running.stdout() == expected);
    scratch.go();
    assert_eq!(running.end().output(), expected);
}
