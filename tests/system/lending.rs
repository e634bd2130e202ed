//! What a machine's owner is spared: confinement, limits, and jobs that leave.

use std::time::Instant;

use cmde_protocol::status::{EventKind, JobState};

use crate::support::ring::{SCENES, await_more_steps, end_ring};
use crate::support::{Cluster, Running, Scratch, wait_until};

const ALLOWED: &str = "writes its own\nreads the system\nreads the shared\n";

#[test]
fn a_job_is_confined_when_it_starts_and_when_it_is_restored() {
    let scratch = Scratch::with_program("tests/programs/trespass.c").for_ordinary_user();
    let cluster = Cluster::open(&scratch, "");
    for (name, options) in [
        ("first", "--share-read-only data"),
        ("second", "--share-read-only data --namespaces off"),
        ("third", "--unconfined --namespaces off"),
    ] {
        scratch.write("data/table", "");
        scratch.write("diary", "dear diary");
        ["data/table", "diary"].into_iter().for_each(|name| scratch.hand_over(name));
        let token = cluster.invite("executor").text;
        let mut process = scratch
            .start(&format!("executor --state {name} --label {name} {options} --join {token}"));
        let executor = cluster.await_member(&mut process);
        let paths = ["diary", &format!("{name}/credentials/executor.json"), "data"]
            .map(|name| scratch.path(name).display().to_string());
        let trespass = format!("./trespass {} {}", paths.join(" "), executor.pid);
        let script = format!(
            "{trespass}; echo; until [ -e {}/{name} ]; do sleep 0.02; done; {trespass}",
            paths[2]
        );
        let options = "--files private --scratch /tmp --inputs trespass --checkpoint-every 100ms";
        let job = cluster.submit(&format!("-p {name} {options} sh -c"), &[&script]);
        job.await_output("\n\n");
        job.await_images(0, 2);
        assert!(job.kill_rank(0).image.is_some());
        scratch.write(&format!("data/{name}"), "");
        let printed = job.output();
        if executor.shared.is_some() {
            assert_eq!(printed, format!("{ALLOWED}\n{ALLOWED}"));
        } else {
            // Only the gain of privileges fails, which following files without namespaces rules out.
            assert_eq!(
                printed.lines().count(),
                25,
                "each try works where nothing stops it: {printed}"
            );
        }
    }
}

#[test]
fn a_job_cannot_have_the_executor_read_or_write_for_it() {
    let scratch = Scratch::new();
    let cluster = Cluster::open(&scratch, "");
    let executor = cluster.join("executor --share .");
    let home = executor.machine.home.path().display();
    let diary = executor.machine.home.path().join("diary");
    std::fs::write(&diary, "dear diary").unwrap();
    let private = "--files private --scratch /tmp";
    for (words, script) in [
        (format!("{private} --outputs leak"), format!("ln -s {home}/diary leak")),
        (format!("{private} --outputs leak/diary"), format!("ln -s {home} leak")),
        (format!("--output {home}/diary"), "echo overwritten".into()),
        (format!("--journal {home}/journal"), "echo noted > file".into()),
        (format!("--files private --scratch {home}"), "echo made > file".into()),
    ] {
        let job = cluster.submit(&format!("{words} sh -c"), &[&script]);
        job.wait();
        cluster.run(&format!("fetch {} --to fetched", job.id));
    }
    assert_eq!(std::fs::read_to_string(diary).unwrap(), "dear diary");
    assert_eq!(
        executor.machine.home.path().read_dir().unwrap().count(),
        2,
        "the diary and the state"
    );
    assert!(
        scratch
            .contents("")
            .values()
            .all(|bytes| memchr::memmem::find(bytes, b"dear diary").is_none())
    );
    let token = cluster.invite("executor").text;
    cluster
        .machine()
        .run(&format!("executor --share / --join {token}"))
        .assert_failed(2, "jobs could read");
}

#[test]
fn without_landlock_an_executor_needs_a_flag() {
    let scratch = Scratch::with_program("tests/programs/without.c");
    let cluster = Cluster::open(&scratch, "");
    let token = cluster.invite("executor").text;
    let start = |more: &[&str]| {
        let words = ["landlock", env!("CARGO_BIN_EXE_cmde"), "executor", "--join", &token];
        Running::start(scratch.command("./without", &words).args(more))
    };
    start(&[]).end().assert_failed(2, "--unconfined goes on without");
    assert_eq!(cluster.await_member(&mut start(&["--unconfined"])).shared, None);
}

#[test]
fn ranks_move_when_the_owner_comes_back_and_the_executor_returns_when_that_has_gone() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::open(&scratch, "");
    let (desk, token) = (cluster.machine(), cluster.invite("executor").text);
    let mut command =
        desk.command(&format!("executor --slots 2 --share . --only-when-idle 1s --join {token}"));
    command.args(["--idle-command", "test ! -e owner"]);
    let mut desk = desk.start_with(command);
    let job = cluster.submit("-n 2 --checkpoint-every 1h ./scenes ring", &[]);
    await_more_steps(&scratch, 0);
    let (before, _spare) = (job.await_running(), cluster.join("executor --slots 2 --share ."));
    scratch.write("owner", "");
    for rank in &before.ranks {
        assert!(job.await_recovery(rank).image.is_some());
    }
    wait_until("it takes no jobs", || desk.process.stderr().contains("taking no jobs"));
    assert!(job.status().events.iter().any(|event| event.kind == EventKind::RankHandedOver));
    std::fs::remove_file(scratch.path("owner")).unwrap();
    assert_ne!(cluster.await_member(&mut desk.process).id, desk.status.id);
    end_ring(&job);
    assert_eq!(job.history()[0].restarts, 0);

    let today = jiff::Zoned::now().weekday().to_monday_zero_offset() as usize;
    let another_day = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"][(today + 3) % 7];
    let shut = scratch.start(&format!("executor --cluster cluster --hours {another_day}"));
    wait_until("it waits for its hours", || shut.stderr().contains("outside its --hours"));
    assert!(cluster.up().iter().all(|one| one.pid != shut.child.id()));
}

#[test]
fn jobs_keep_to_the_cores_memory_disk_and_bandwidth_that_are_lent() {
    let scratch = Scratch::new();
    let cluster = Cluster::open(&scratch, "");
    let _executor = cluster.join("executor --slots 1 --memory 64M --disk 32M --bandwidth 4M");
    let submit = |options: &str, script: &str| {
        cluster.submit(&format!("--scratch /tmp {options} sh -c"), &[script])
    };
    assert_eq!(submit("", "taskset -c 0-1023 env -u OMP_NUM_THREADS nproc").output(), "1\n");
    assert_eq!(
        submit("", "cat /proc/self/personality").output(),
        "00040000\n",
        "no address randomisation"
    );
    for (script, cause) in [
        ("{ head -c 200M /dev/zero; sleep 600; } | tail -c 200M", "64 MiB of memory"),
        ("for name in a b c; do head -c 12M /dev/zero > $name; done; sleep 600", "of disk"),
    ] {
        let job = submit("--checkpoint-every 1h", script);
        assert_eq!((job.wait().status, job.status().state), (Some(125), JobState::Failed));
        assert!(job.logs().stderr.contains(cause), "{:?}", job.logs());
    }
    let began = Instant::now();
    submit("", "head -c 12M /dev/urandom > large").output();
    // A lower bound, which no slow machine can miss.
    assert!(began.elapsed().as_secs_f64() > 2.0);
}

#[test]
fn a_job_that_comes_before_any_volunteer_runs_on_the_first() {
    let scratch = Scratch::new();
    let cluster = Cluster::open(&scratch, "");
    let job = cluster.job(cluster.user("").run("submit --scratch /tmp echo done").output());
    let _executor = cluster.join("executor");
    assert_eq!(job.output(), "done\n");
}

#[test]
fn a_wrapper_that_has_moved_finds_the_library_of_its_new_host() {
    let scratch = Scratch::with_program("examples/pi.c");
    let cluster = Cluster::open(&scratch, "");
    let join = || {
        let machine = cluster.machine();
        let mut command = machine
            .command(&format!("executor --share . --join {}", cluster.invite("executor").text));
        command.env_remove("XDG_CACHE_HOME");
        machine.start_with(command)
    };
    let first = join();
    let job = cluster.submit(
        "--scratch /tmp --checkpoint-every 100ms sh -c",
        &["until [ -e go ]; do sleep 0.02; done; ./pi"],
    );
    job.await_images(0, 1);
    let (before, _second) = (job.await_running().ranks.remove(0), join());
    cluster.run(&format!("drain {}", first.status.id)).output();
    assert!(job.await_recovery(&before).image.is_some());
    scratch.go();
    assert!(job.output().contains("pi is about"));
    assert_eq!(job.logs().stderr, "");
}
