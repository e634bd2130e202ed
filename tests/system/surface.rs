//! The wider MPI: derived types, background work, windows and files, and the other names of the binary.

use std::os::unix::fs::symlink;

use cmde_protocol::status::EventKind;

use crate::support::scenes;
use crate::support::{Cluster, Running, Scratch, kill, wait_until};

const PASSED: &str = "all checks passed\n";
const BACKGROUND: &str = "tests/programs/background.c";

#[test]
fn derived_datatypes_move_the_right_bytes() {
    let scratch = Scratch::with_program("tests/programs/derived.c");
    for words in ["run -n 3 ./derived", "run -n 6 --executors 2 ./derived"] {
        assert_eq!(scratch.run(words).output(), PASSED);
    }
}

#[test]
fn bad_arguments_give_their_classes_through_the_right_handler() {
    assert_eq!(
        Scratch::with_program("tests/programs/misuse.c").run("run -n 2 ./misuse").output(),
        PASSED
    );
}

#[test]
fn after_an_error_mpi_is_still_in_working_order() {
    let scratch = Scratch::with_program("tests/programs/mishaps.c");
    for options in ["", "--executors 2 --recovery executor"] {
        assert_eq!(scratch.run(&format!("run -n 5 {options} ./mishaps")).output(), PASSED);
    }
}

#[test]
fn a_session_begins_before_mpi_init_or_without_it_and_survives_kills() {
    for command in ["-n 2 ./sessions", "-n 2 ./sessions alone"] {
        scenes::lone_recovery(&Scratch::with_program("tests/programs/sessions.c"), command);
    }
}

#[test]
fn ranks_that_poll_for_what_cannot_come_are_named_until_they_go_on() {
    let scratch = Scratch::with_program("tests/programs/pollers.c");
    let cluster = Cluster::start(&scratch, "--executors 2 --slots 2");
    let jobs =
        ["", "finalize"].map(|scene| cluster.submit(&format!("-n 2 ./pollers {scene}"), &[]));
    for (job, words) in
        jobs.iter().zip(["rank 0 polls", "rank 0 waits for the other ranks in MPI_Finalize"])
    {
        let status = job.until("it is named", |job| !job.warnings.is_empty());
        let reason = &status.warnings[0];
        assert!(reason.contains(words) && reason.contains("rank 1 polls"), "{reason}");
        assert!(
            status
                .events
                .iter()
                .any(|event| event.kind == EventKind::Warning && event.message == *reason)
        );
        assert!(cluster.run(&format!("status {}", job.id)).output().contains(words));
    }
    scratch.go();
    for job in jobs {
        job.output();
        assert_eq!(job.status().warnings, [""; 0]);
    }
}

#[test]
fn what_mpich_lets_programs_do_works() {
    assert_eq!(
        Scratch::with_program("tests/programs/liberties.c").run("run -n 5 ./liberties").output(),
        PASSED
    );
}

#[test]
fn nonblocking_collectives_windows_and_files_take_effect_once_through_kills() {
    let scratch = Scratch::with_program(BACKGROUND);
    let cluster = Cluster::start(&scratch, "");
    let job = cluster.submit("-n 4 --checkpoint-every 150ms ./background", &[]);
    job.await_output("under way\n");
    for victim in [0, 1, 2, 0, 2, 1] {
        job.await_images(victim, 1);
        job.kill_rank(victim);
        // Once more while it replays.
        job.kill_rank(victim);
    }
    scratch.go();
    assert_eq!(job.output(), format!("under way\n{PASSED}"));
}

#[test]
fn a_replay_from_the_start_neither_creates_nor_writes_a_file_again() {
    let scratch = Scratch::with_program(BACKGROUND);
    let cluster = Cluster::start(&scratch, "");
    let job = cluster.submit("-n 3 --checkpoint-every 1h ./background", &[]);
    job.await_output("under way\n");
    assert_eq!(job.kill_rank(0).image, None);
    scratch.go();
    assert_eq!(job.output(), format!("under way\n{PASSED}"));
}

#[test]
fn a_replay_that_would_remove_empty_or_rename_what_mpi_io_has_written_takes_all_back() {
    let scratch = Scratch::with_program("tests/programs/snapshots.c");
    let cluster = Cluster::start(&scratch, "");
    let job = cluster.submit("-n 3 --checkpoint-every 1h ./snapshots", &[]);
    job.await_output("written\n");
    kill(job.await_running().ranks[0].pid.unwrap());
    job.until("it starts afresh", |job| job.attempt == 2);
    scratch.go();
    assert_eq!((job.wait().status, job.logs().stdout), (Some(0), format!("written\n{PASSED}")));
}

/// The executor dies right after the write, and so as a rule before it has logged the outcome.
#[test]
fn an_mpi_io_write_that_the_replay_does_not_make_again_is_taken_back() {
    for (instead, has_image, table) in
        [("nothing", false, ""), ("elsewhere", false, "head"), ("nothing", true, "")]
    {
        let scratch = Scratch::with_program("tests/programs/stray_write.c");
        let cluster = Cluster::start(&scratch, "--executors 1");
        let options = "-n 1 --checkpoint-every 1h --savepoint-every 1h";
        let job = cluster.submit(&format!("{options} ./stray_write {instead}"), &[]);
        job.await_output("open\n");
        if has_image {
            let before = job.await_running().ranks.remove(0);
            cluster.add("executor");
            cluster.run(&format!("drain {}", before.executor.as_ref().unwrap())).output();
            job.await_recovery(&before);
        }
        let before = job.await_running().ranks.remove(0);
        let executor = cluster.pid_of(before.executor.as_ref().unwrap());
        scratch.write("write", "");
        wait_until("it has written", || scratch.read("table").ends_with("last"));
        kill(executor);
        scratch.write("other", "");
        cluster.add("executor");
        if has_image {
            // It has made no MPI call since its restore, and no undo to a savepoint would reach the write.
            job.await_recovery(&before);
            let refused = cluster.run(&format!("suspend {}", job.id));
            assert!(refused.stderr.contains("still replaying"), "{refused:?}");
        }
        scratch.go();
        assert_eq!((job.wait().status, job.status().attempt), (Some(0), 2));
        assert_eq!(scratch.read("table"), table);
    }
}

#[test]
fn a_replay_whose_wrapper_would_remove_a_file_of_mpi_io_takes_all_back() {
    let scratch = Scratch::with_program(BACKGROUND);
    let cluster = Cluster::start(&scratch, "");
    let script = r#"[ "$CMDE_RANK" != 0 ] || rm -f ledger journal; exec ./background"#;
    let job = cluster.submit("-n 3 --checkpoint-every 1h --savepoint-every 1h sh -c", &[script]);
    job.await_output("under way\n");
    kill(job.await_running().ranks[0].pid.unwrap());
    let events = job.until("it starts afresh", |job| job.attempt == 2).events;
    let why = events.iter().find(|event| event.kind == EventKind::NewAttempt).unwrap();
    // Either is a cause, and the claims are gone through in the order of their paths' hashes.
    let names = |file| why.message.contains(&format!("/{file} again, which MPI-IO has changed"));
    assert!(names("ledger") || names("journal"), "{events:#?}");
    scratch.go();
    assert_eq!((job.wait().status, job.logs().stdout), (Some(0), format!("under way\n{PASSED}")));
}

#[test]
fn long_queues_match_rightly_and_a_crowd_gets_through() {
    let scratch = Scratch::with_program("tests/programs/scale.c");
    for words in
        ["-n 2 ./scale posted 100000", "-n 2 ./scale unexpected 100000", "-n 64 ./scale crowd 20"]
    {
        scratch.run(&format!("run {words}")).output();
    }
}

#[test]
#[ignore = "it needs 7 GiB of memory and 7 GiB of disk; docs/testing.md has the command"]
fn a_message_of_3_gib_arrives_whole() {
    let scratch = Scratch::with_program("tests/programs/scale.c");
    scratch.start(&format!("run -n 2 ./scale huge {}", 3u64 << 30)).end_slowly().output();
}

#[test]
fn under_other_names_it_takes_their_flags() {
    let scratch = Scratch::new();
    for name in ["mpiexec", "mpirun", "mpicc"] {
        symlink(env!("CARGO_BIN_EXE_cmde"), scratch.path(name)).unwrap();
    }
    let run = |name: &str, words: &str, more: &[&str]| {
        let words: Vec<&str> = words.split_whitespace().chain(more.iter().copied()).collect();
        Running::start(&mut scratch.command(scratch.path(name), &words)).end()
    };
    let script = ["sh", "-c", r#"[ "$CMDE_RANK" = 1 ] && echo "$A $B $PWD $0"; true"#, "-n"];
    let hydra = run("mpiexec", "-ppn 1 -np 2 -genv A a=1 -env B=b -wdir / -bind-to core", &script);
    assert_eq!(hydra.output(), "a=1 b / -n\n");
    let open = run(
        "mpirun",
        "--mca btl self --oversubscribe -x A=2 -x HOME --checkpoint-every=1s -n 2 --wdir /",
        &script,
    );
    assert_eq!(open.output(), "2  / -n\n");
    assert_eq!(run("mpiexec", "echo alone", &[]).output(), "alone\n");
    assert!(run("mpirun", "--version", &[]).output().starts_with("cmde "));
    assert_eq!(run("mpicc", "-show", &[]).output(), scratch.run("cc -show").output());
    scratch.write("hosts", "localhost:2\nlocalhost\n");
    assert_eq!(run("mpiexec", "-f hosts echo x", &[]).output(), "x\nx\nx\n");
    assert_eq!(run("mpiexec", "-ppn 2 echo x", &[]).output(), "x\nx\n");
    run("mpiexec", "-n", &[]).assert_failed(2, "-n needs a value");
    run("mpiexec", "-n 2 -frob true", &[]).assert_failed(2, "-frob is no option");

    run("mpiexec", "-wdir missing true", &[]).assert_failed(2, "cannot run in missing");
}
