//! Status 0 means that files and output are right, whatever a program does with files and chance.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use cmde_protocol::status::JobStatus;
use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::support::appender::{Appender, OUTSIDER};
use crate::support::namespace::Namespace;
use crate::support::{Cluster, Job, Scratch, kill, wait_until};

const PATTERNS: &str = "tests/programs/patterns.c";
const SOLITARY: &str = "tests/programs/solitary.c";
const SHAPE: &str = "--executors 1 --slots 16";
const NO_IMAGES: &str = "--checkpoint-every 1h --savepoint-every 1h";
/// As in `patterns.c`.
const STEPS: usize = 20;

fn with_solitary() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile(SOLITARY, "dynamic", &["-pthread"]);
    scratch
}

fn with_solitary_linked_both_ways() -> Scratch {
    let scratch = with_solitary();
    scratch.compile(SOLITARY, "static", &["-pthread", "-static"]);
    scratch
}

fn numbers(count: usize) -> String {
    String::from_iter((0..count).map(|number| format!("{number}\n")))
}

fn remove(scratch: &Scratch, name: &str) {
    std::fs::remove_file(scratch.path(name)).unwrap();
}

/// Returns once the rank has printed "ready" and its loss is known, however the job recovers.
fn kill_when_ready(job: &Job) {
    job.await_output("ready");
    let before = job.await_running();
    kill(before.ranks[0].pid.unwrap());
    wait_until("the loss is known", || job.status().restarts > before.restarts);
}

/// Returns the output of a job that ends with 0, in whichever attempt.
#[track_caller]
fn finish(job: &Job) -> String {
    job.cluster.scratch.go();
    job.wait().output();
    remove(job.cluster.scratch, "go");
    job.logs().output()
}

#[test]
fn a_replay_does_not_clear_the_directory_that_others_have_written_to() {
    let scratch = Scratch::with_program(PATTERNS);
    scratch.write("out/stale", "");
    let ended = scratch
        .run(&format!("run -n 3 {NO_IMAGES} --chaos kill:rank=0@message=12 ./patterns clear"));
    ended.assert_failed(0, "rank 0 was killed");
    assert_eq!(scratch.path("out").read_dir().unwrap().count(), 3);
    for rank in 0..3 {
        assert_eq!(scratch.read(&format!("out/{rank}")), numbers(STEPS));
    }
}

#[test]
fn lookups_of_every_kind_wait_for_the_writers_replay() {
    const WAYS: usize = 15;
    let scratch = Scratch::with_program(PATTERNS);
    std::fs::create_dir(scratch.path("made")).unwrap();
    scratch.write("grown", "old");
    scratch.write("removed", "");
    let cluster = Cluster::start(&scratch, SHAPE);
    let job = cluster.submit(&format!("-n {} {NO_IMAGES} ./patterns lookups", WAYS + 1), &[]);
    job.await_output(&"told\n".repeat(WAYS));
    scratch.write("slow", "");
    job.kill_rank(0);
    scratch.go();
    job.await_output(&"looking\n".repeat(WAYS));
    scratch.write("again", "");
    assert_eq!(job.output(), "told\n".repeat(WAYS) + &"looking\n".repeat(WAYS));
    assert_eq!(scratch.read("grown"), "oldmore");
}

/// Returns when its first line is in the table.
fn start_appender(scratch: &Scratch, stays_open: bool) -> Appender {
    let appender = Appender::start(scratch.path("table"), Duration::ZERO, stays_open);
    wait_until("the outside program has appended", || scratch.read("table").contains(OUTSIDER));
    appender
}

fn lines_of(scratch: &Scratch, writer: &str) -> Vec<String> {
    scratch
        .read("table")
        .lines()
        .filter(|line| line.starts_with(writer))
        .map(String::from)
        .collect()
}

/// Each line of each task is there once and in order, after one header if `way` writes any.
#[track_caller]
fn assert_table_is_whole(scratch: &Scratch, way: &str, tasks: usize) {
    for task in 0..tasks {
        let expected = Vec::from_iter((0..STEPS).map(|step| format!("task {task} step {step}")));
        assert_eq!(lines_of(scratch, &format!("task {task} ")), expected, "{way}");
    }
    let headers = usize::from(way != "plain");
    assert_eq!(lines_of(scratch, "header").len(), headers, "{way}");
    assert!(scratch.read("table").starts_with(&"header\n".repeat(headers)), "{way}");
}

#[test]
fn ranks_and_an_outside_program_append_to_one_file() {
    let scratch = Scratch::with_program(PATTERNS);
    let cluster = Cluster::start(&scratch, SHAPE);
    for (way, ranks, stays_open) in
        [("plain", 1, true), ("plain", 2, false), ("empty", 2, true), ("absent", 2, false)]
    {
        let job = cluster.submit(&format!("-n {ranks} {NO_IMAGES} ./patterns append {way}"), &[]);
        job.await_output("ready");
        let appender = start_appender(&scratch, stays_open);
        kill_when_ready(&job);
        assert_eq!(finish(&job), "ready\n");
        assert_eq!(appender.stop(), Ok(()), "{way}");
        assert_table_is_whole(&scratch, way, 1);
        remove(&scratch, "table");
    }
}

#[test]
fn the_tasks_of_an_array_append_to_one_file() {
    let scratch = Scratch::with_program(PATTERNS);
    let cluster = Cluster::start(&scratch, SHAPE);
    for way in ["plain", "empty", "absent"] {
        let array =
            cluster.submit(&format!("--array 0-2 {NO_IMAGES} ./patterns append {way}"), &[]);
        let tasks = [0, 1, 2].map(|task| cluster.job(format!("{}_{task}", array.id)));
        tasks[0].await_output("ready");
        scratch.write("begin", "");
        tasks.iter().for_each(|task| task.await_output("ready"));
        tasks[..2].iter().for_each(kill_when_ready);
        assert_eq!(finish(&array), "ready\n".repeat(3));
        assert_table_is_whole(&scratch, way, 3);
        ["table", "begin"].iter().for_each(|name| remove(&scratch, name));
    }
}

#[test]
fn appends_that_a_replay_does_not_repeat_are_cut_only_if_no_one_elses_follow() {
    let scratch = Scratch::with_program(PATTERNS);
    let cluster = Cluster::start(&scratch, SHAPE);
    let words = format!("{NO_IMAGES} ./patterns append unrepeatable");
    scratch.write("table", "earlier\n");
    let alone = cluster.submit(&words, &[]);
    kill_when_ready(&alone);
    finish(&alone);
    let table = scratch.read("table");
    let lines = Vec::from_iter(table.lines().map(|line| line.split(" at ").next().unwrap()));
    assert_eq!(lines[0], "earlier");
    assert_eq!(lines[1..], Vec::from_iter((0..STEPS).map(|step| format!("task 0 step {step}"))));

    let followed = cluster.submit(&words, &[]);
    followed.await_output("ready");
    let appender = start_appender(&scratch, false);
    kill_when_ready(&followed);
    scratch.go();
    followed.wait().assert_failed(125, "/table");
    assert_eq!(appender.stop(), Ok(()));
    assert!(scratch.read("table").starts_with(&table));
}

#[test]
fn a_write_that_bypasses_libcs_usual_calls_happens_once() {
    const FAR: usize = 1 << 20;
    let scratch = with_solitary_linked_both_ways();
    let cluster = Cluster::start(&scratch, SHAPE);
    let ways = ["static", "lio_listio", "mremap", "posix_spawn", "splice"];
    let jobs = ways.map(|way| {
        scratch.write(&format!("{way}.data"), vec![b'0'; 2 * FAR]);
        let program = if way == "static" { way } else { "dynamic" };
        cluster.submit(&format!("{NO_IMAGES} ./{program} increment {way}"), &[])
    });
    jobs.iter().for_each(kill_when_ready);
    scratch.go();
    jobs.iter().for_each(|job| assert_eq!(job.output(), "ready\n"));
    let counts = ways.map(|way| (way, scratch.read(&format!("{way}.data")).replace('0', "")));
    assert_eq!(counts, ways.map(|way| (way, "1".to_owned())));
}

#[test]
fn a_descriptor_is_followed_from_one_file_to_another() {
    let (scratch, names) = (with_solitary(), ["one", "two"]);
    names.iter().for_each(|name| scratch.write(name, "old\n"));
    let cluster = Cluster::start(&scratch, SHAPE);
    let job = cluster.submit(&format!("{NO_IMAGES} ./dynamic switch"), &[]);
    kill_when_ready(&job);
    assert_eq!(finish(&job), "x\nx\nready\n");
    assert_eq!(names.map(|name| scratch.read(name)), ["old\nx\nx\n"; 2]);
}

#[test]
fn modes_and_extended_attributes_go_back_too() {
    let scratch = with_solitary();
    scratch.write("marked", "");
    scratch.write("linked", "");
    let marked = scratch.path("marked");
    std::fs::set_permissions(&marked, std::fs::Permissions::from_mode(0o640)).unwrap();
    std::fs::hard_link(&marked, scratch.path("a-link")).unwrap();
    rustix::fs::setxattr(&marked, "user.old", b"1", rustix::fs::XattrFlags::empty()).unwrap();
    let cluster = Cluster::start(&scratch, SHAPE);
    let job = cluster.submit(&format!("{NO_IMAGES} ./dynamic mark"), &[]);
    job.await_output("ready");
    rustix::fs::setxattr(&marked, "user.anothers", b"1", rustix::fs::XattrFlags::empty()).unwrap();
    kill_when_ready(&job);
    assert_eq!(finish(&job), "ready\n");
    assert_eq!(rustix::fs::getxattr(&marked, "user.anothers", &mut [0; 8]), Ok(1));
}

#[test]
fn a_replay_draws_the_same_seeds_from_every_source() {
    let scratch = with_solitary_linked_both_ways();
    let cluster = Cluster::start(&scratch, SHAPE);
    let jobs = ["dynamic", "static"]
        .map(|program| cluster.submit(&format!("{NO_IMAGES} ./{program} seeds"), &[]));
    let seeds = jobs.each_ref().map(|job| {
        job.await_output("ready");
        let seeds = job.logs().stdout.replace("ready\n", "");
        job.kill_rank(0);
        seeds
    });
    scratch.go();
    for (job, seeds) in jobs.iter().zip(&seeds) {
        assert_eq!(job.output(), format!("{seeds}ready\n{seeds}"));
    }
    // Seeds are logged, and not fixed: no two jobs share one.
    assert!(seeds[0].split(',').zip(seeds[1].split(',')).all(|(one, other)| one != other));
}

#[test]
fn io_uring_is_absent_since_its_writes_cannot_be_followed() {
    assert_eq!(with_solitary().run("run -n 1 ./dynamic io_uring").output(), "ENOSYS\n");
}

#[test]
fn signals_and_images_interrupt_no_call_on_a_file() {
    let scratch = with_solitary_linked_both_ways();
    let cluster = Cluster::start(&scratch, SHAPE);
    for program in ["dynamic", "static"] {
        let job = cluster.submit(&format!("--checkpoint-every 20ms ./{program} interrupted"), &[]);
        wait_until("it writes", || {
            scratch.path("count").exists() || job.status().state.has_ended()
        });
        job.await_images(0, 8);
        scratch.go();
        let count = job.output();
        let lines = numbers(count.trim().parse().unwrap());
        assert!(scratch.read("held") == lines && scratch.read("reopened") == lines, "{program}");
        assert_eq!((scratch.read("count"), job.status().restarts), (count, 0));
        ["go", "held", "reopened", "count"].iter().for_each(|name| remove(&scratch, name));
    }
}

#[test]
fn a_debugger_attaches_to_a_rank() {
    let scratch = Scratch::with_program(PATTERNS);
    let cluster = Cluster::start(&scratch, SHAPE);
    let job = cluster.submit(&format!("{NO_IMAGES} ./patterns append plain"), &[]);
    job.await_output("ready");
    let pid = Pid::from_raw(job.await_running().ranks[0].pid.unwrap() as i32);
    ptrace::seize(pid, ptrace::Options::empty()).unwrap();
    ptrace::interrupt(pid).unwrap();
    let stop = waitpid(pid, Some(WaitPidFlag::__WALL)).unwrap();
    assert!(matches!(stop, WaitStatus::PtraceEvent(..)), "{stop:?}");
    assert_ne!(ptrace::getregs(pid).unwrap().rip, 0);
    ptrace::detach(pid, None).unwrap();
    assert_eq!((&finish(&job)[..], job.status().restarts), ("ready\n", 0));
    assert_table_is_whole(&scratch, "plain", 1);
}

#[test]
fn the_usual_ways_with_files_cost_only_the_lost_rank() {
    let scratch = Scratch::with_program(PATTERNS);
    scratch.write("input", "7\n");
    let cluster = Cluster::start(&scratch, SHAPE);
    let submit = |options: &str, directory: &str| {
        std::fs::create_dir(scratch.path(directory)).unwrap();
        cluster.submit(&format!("-n 3 {options} ./patterns usual {directory}"), &[])
    };
    let calm = finish(&submit("--no-journal", "calm"));
    for interval in ["1h", "50ms"] {
        // The first of these kills comes before the ranks wait, and the second after.
        let kills = "--chaos kill:rank=1@message=10,kill:rank=0@message=60";
        let job = submit(&format!("--checkpoint-every {interval} {kills}"), interval);
        job.await_output("ready");
        for rank in [0, 2] {
            job.await_images(rank, u64::from(interval != "1h"));
            assert_eq!(job.kill_rank(rank).image.is_some(), interval != "1h");
        }
        assert_eq!(finish(&job), calm);
        let status = job.status();
        assert_eq!((status.attempt, status.restarts), (1, 4), "{:#?}", status.events);
        assert_eq!(scratch.contents(interval), scratch.contents("calm"));
    }
}

#[test]
fn renaming_or_removing_a_large_file_does_not_copy_it() {
    const SIZE: u64 = 8 << 20;
    let scratch = with_solitary();
    let inodes = ["moved", "replaced", "deleted"].map(|name| {
        scratch.write(name, name[..1].repeat(SIZE as usize));
        scratch.path(name).metadata().unwrap().ino()
    });
    let cluster = Cluster::start(&scratch, SHAPE);
    let job = cluster.submit(&format!("{NO_IMAGES} --journal journal ./dynamic shuffle"), &[]);
    job.await_output("ready");
    let entries = walkdir::WalkDir::new(scratch.path("journal")).into_iter();
    let files = entries.filter_map(|entry| entry.ok()?.metadata().ok());
    let copied: u64 =
        files.filter(|file| !inodes.contains(&file.ino())).map(|file| 512 * file.blocks()).sum();
    assert!(0 < copied && copied < SIZE / 2, "the journal has {copied} bytes of its own");
    // The replay checks that it finds all three files again.
    job.kill_rank(0);
    finish(&job);
    assert!(scratch.read("replaced") == "m".repeat(SIZE as usize));
    assert!(["moved", "between", "deleted"].iter().all(|name| !scratch.path(name).exists()));
}

#[test]
fn a_job_waits_while_the_journals_disk_is_full() {
    const SIZE: usize = 1 << 20;
    let scratch = with_solitary();
    scratch.write("blocks", "0".repeat(SIZE));
    let host = Namespace::new(&scratch, "--mount", None);
    host.run("mkdir disk; mount -t tmpfs -o size=16m none disk");
    let cluster = Cluster::within(&host, SHAPE);
    let job = cluster.submit(&format!("{NO_IMAGES} --journal disk ./dynamic update"), &[]);
    job.await_output("begun");
    assert!(!host.succeeds("cat /dev/zero > disk/filler"));
    scratch.write("full", "");
    let says_why = |job: &JobStatus| {
        let events = job.events.iter().map(|event| &event.message);
        events.chain(&job.warnings).any(|text| text.contains("No space left"))
    };
    job.until("it says why it waits, or goes on", |status| {
        says_why(status) || job.logs().stdout.contains("ready")
    });
    assert!(scratch.read("blocks") != "1".repeat(SIZE), "it wrote what it cannot take back");
    host.run("rm disk/filler");
    kill_when_ready(&job);
    assert_eq!(finish(&job), "begun\nready\n");
    assert!(scratch.read("blocks") == "1".repeat(SIZE));
}

#[test]
fn a_script_that_cannot_be_saved_runs_no_finished_step_again() {
    for background in ["tail -f log", "./dynamic socket"] {
        let scratch = with_solitary();
        scratch.write("log", "a line\n");
        let cluster = Cluster::start(&scratch, SHAPE);
        let code = format!(
            r#"{background} > seen &
            until [ -s seen ]; do sleep 0.02; done
            step() {{ srun sh -c "echo step $1 | tee -a ledger"; }}
            step 1; step 2; [ -e late ]; echo ready
            until [ -e go ]; do sleep 0.02; done
            step 3; kill $!"#
        );
        let script = cluster.submit("--wrap", &[&code]);
        script.await_output("ready");
        // No step has depended on it.
        scratch.write("late", "");
        kill_when_ready(&script);
        assert_eq!(finish(&script), "step 1\nstep 2\nready\nstep 3\n");
        assert_eq!(scratch.read("ledger"), "step 1\nstep 2\nstep 3\n", "{background}");
        let jobs = cluster.status("").jobs;
        let steps = jobs.iter().filter(|job| job.step_of.is_some());
        let runs = Vec::from_iter(steps.map(|step| (step.attempt, step.restarts)));
        assert_eq!(runs, [(1, 0); 3], "{background}");
    }
}

#[test]
fn a_script_that_cannot_be_saved_fails_if_what_it_read_before_a_step_has_changed() {
    let scratch = with_solitary();
    scratch.write("input", "one\n");
    let cluster = Cluster::start(&scratch, SHAPE);
    let code = "./dynamic socket > seen &
        until [ -s seen ]; do sleep 0.02; done
        cat input; srun true; echo ready; wait";
    let script = cluster.submit("--wrap", &[code]);
    script.await_output("ready");
    scratch.write("input", "another\n");
    kill_when_ready(&script);
    script.wait().assert_failed(125, "/input again, which has changed since");
}

#[test]
fn watched_calls_on_pipes_and_devices_behave_as_they_do_unwatched() {
    let scratch = Scratch::new();
    let code = r#"$| = 1; $SIG{ALRM} = sub {};
        use POSIX; mkfifo "named", 0600;
        alarm 1; print "open: $!\n" unless sysopen F, "named", O_RDONLY;
        pipe R, W; syswrite W, "x" x 65536;
        alarm 1; print "write: $!\n" unless defined syswrite W, "x";
        open D, "</dev/urandom"; open E, "<&D"; print "sought\n" if sysseek E, 8, 0"#;
    scratch.write("script", code);
    let printed = scratch.run("run -n 1 --checkpoint-every 100ms perl script").output();
    assert_eq!(printed, "open: Interrupted system call\nwrite: Interrupted system call\nsought\n");
}

#[test]
fn a_run_leaves_no_journal() {
    let scratch = Scratch::new();
    for _ in 0..5 {
        scratch.run("run -n 1 --journal . touch file").output();
        assert!(!scratch.path(".cmde-journal").exists());
    }
}
