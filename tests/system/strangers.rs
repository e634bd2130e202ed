//! What another program does to a job's files is never taken back, and times go back with contents.

use crate::support::{Cluster, Ended, Scratch, kill, wait_until};

/// The job runs `before`, another program does its deed, and the job runs `after` and is killed.
fn interleave(scratch: &Scratch, before: &str, deed: &str, after: &str) -> Ended {
    let cluster = Cluster::start(scratch, "--executors 1");
    let pause = |name| format!("echo {name}; until [ -e {name} ]; do sleep 0.02; done");
    let code = format!("{before}; {}; {after}; {}", pause("turn"), pause("go"));
    let job = cluster.submit("--checkpoint-every 1h --savepoint-every 1h sh -c", &[&code]);
    job.await_output("turn");
    let mut other = std::process::Command::new("sh");
    assert!(other.args(["-ec", deed]).current_dir(scratch.path("")).status().unwrap().success());
    scratch.write("turn", "");
    job.await_output("go");
    kill(job.await_running().ranks[0].pid.unwrap());
    wait_until("the loss is known", || job.status().restarts > 0);
    scratch.go();
    job.wait()
}

#[test]
fn a_change_in_place_by_another_program_is_not_undone() {
    let update = |text| format!("printf {text} | dd of=counter conv=notrunc 2> /dev/null");
    for (after, expected) in [(":".into(), "2"), (update("3"), "3")] {
        let scratch = Scratch::new();
        scratch.write("counter", "0");
        interleave(&scratch, &update("1"), &update("2"), &after).assert_failed(125, "counter");
        assert_eq!(scratch.read("counter"), expected);
    }
}

#[test]
fn a_change_by_another_program_deep_in_a_large_write_is_not_undone() {
    let fill = |text| {
        format!("yes {text} | dd of=table bs=1M count=1 iflag=fullblock conv=notrunc status=none")
    };
    let other = "printf X | dd of=table bs=1 seek=700000 conv=notrunc status=none";
    // In a file that the job has made, in one that it has overwritten, and under its next write.
    for (is_old, after, byte) in
        [(false, ":".into(), b'X'), (true, ":".into(), b'X'), (true, fill("c"), b'c')]
    {
        let scratch = Scratch::new();
        is_old.then(|| scratch.write("table", "a".repeat(1 << 20)));
        interleave(&scratch, &fill("b"), other, &after).assert_failed(125, "table");
        assert_eq!(scratch.read("table").as_bytes()[700_000], byte);
    }
}

#[test]
fn a_change_by_another_program_is_noticed_however_the_job_wrote_the_file() {
    let patch = "printf X | dd of=table bs=1 seek=2000 conv=notrunc status=none";
    for (work, other) in [
        ("echo running > table", "echo X > table"),
        ("seq 9999 > table; printf H | dd of=table conv=notrunc status=none", patch),
        (
            "{ echo head; seq 9999; } > table",
            "printf X | dd of=table bs=1 seek=20000 conv=notrunc status=none",
        ),
        ("seq 9999 > table; echo end >> table", patch),
        ("cp numbers table", patch),
    ] {
        let scratch = Scratch::new();
        scratch.write("table", "earlier\n");
        scratch.write("numbers", "1\n".repeat(9_999));
        interleave(&scratch, work, other, ":").assert_failed(125, "table");
        assert!(scratch.read("table").contains('X'), "{work}");
    }
}

#[test]
fn a_file_that_another_program_has_replaced_meanwhile_is_not_lost() {
    let scratch = Scratch::new();
    scratch.write("table", "head\n");
    let [first, other, second] =
        ["1", "other", "2"].map(|line| format!("sed -i '$a {line}' table"));
    interleave(&scratch, &first, &other, &second).assert_failed(125, "table");
    assert_eq!(scratch.read("table"), "head\n1\nother\n2\n");
}

#[test]
fn a_lock_that_another_program_has_taken_since_stays() {
    let scratch = Scratch::new();
    interleave(&scratch, "mkdir lock 2> /dev/null && rmdir lock", "mkdir lock", ":").output();
    assert!(scratch.path("lock").is_dir());
}

#[test]
fn appends_by_cat_or_at_the_end_of_a_file_happen_once() {
    // The last is how Fortran appends, with no O_APPEND.
    for append in
        ["cat line >> log", "perl -e 'open F, q(+<log); seek F, 0, 2; print F qq(job\\n)'"]
    {
        let scratch = Scratch::new();
        scratch.write("line", "job\n");
        scratch.write("log", "head\n");
        interleave(&scratch, append, "echo other >> log", append).output();
        assert_eq!(scratch.read("log"), "head\njob\nother\njob\n", "{append}");
    }
}

#[test]
fn work_that_is_skipped_by_a_files_time_is_done_again() {
    for work in ["cat input > stamp", "touch stamp"] {
        let scratch = Scratch::new();
        scratch.write("stamp", "old");
        let stamp = std::fs::File::options().write(true).open(scratch.path("stamp")).unwrap();
        stamp.set_modified(std::time::UNIX_EPOCH).unwrap();
        drop(stamp);
        scratch.write("input", "new");
        let make = format!("if [ input -nt stamp ]; then cp input result; {work}; fi");
        interleave(&scratch, &make, ":", ":").output();
        assert_eq!(scratch.read("result"), "new", "{work}");
    }
}

#[test]
fn a_name_that_had_to_stay_is_not_in_the_replays_listing() {
    let scratch = Scratch::new();
    let next = "run=run$(ls | grep -c ^run); mkdir $run; echo job > $run/result";
    interleave(&scratch, next, "echo other > run0/notes", ":").output();
    assert_eq!(scratch.read("run0/result") + &scratch.read("run0/notes"), "job\nother\n");
    assert!(!scratch.path("run1").exists());
}
