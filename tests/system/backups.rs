//! The dispatcher's state: copied while it runs, damaged, and brought back.

use cmde_protocol::Role;
use cmde_protocol::status::JobState;

use crate::support::ring::{SCENES, await_more_steps, is_ring_output};
use crate::support::{Cluster, Running, Scratch, kill, wait_until};

fn kill_dispatcher(cluster: &Cluster) {
    let pid = cluster.up().iter().find(|one| one.role == Role::Dispatcher).unwrap().pid;
    kill(pid);
    wait_until("it has gone", || !cluster.scratch.processes().contains(&pid));
}

fn start_dispatcher(cluster: &Cluster, state: &str) -> Running {
    let mut dispatcher = cluster.scratch.start(&format!("dispatcher --state {state} --timeout 3s"));
    wait_until("it answers", || {
        assert!(dispatcher.child.try_wait().unwrap().is_none(), "{}", dispatcher.stderr());
        cluster.run("status").status == Some(0)
    });
    dispatcher
}

#[test]
fn a_backup_goes_on_in_another_directory_with_its_members_and_runs_no_ended_job_again() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::open(&scratch, "");
    let (executor, user) = (cluster.join("executor --slots 3 --share ."), cluster.user(""));
    let ended = cluster.submit("seq 200000", &[]);
    let printed = ended.output();
    assert_eq!(scratch.path("cluster/state.db-output").read_dir().unwrap().count(), 1);
    let ring = cluster.submit("-n 2 --savepoint-every 300ms ./scenes ring", &[]);
    let once =
        cluster.submit("sh -c", &["until [ -e now ]; do sleep 0.02; done; echo once >> ledger"]);
    once.await_running();
    ring.until("it has a savepoint", |job| job.savepoints > 0);
    scratch
        .run("backup backup --state cluster/nowhere")
        .assert_failed(2, "no dispatcher's directory");
    scratch.run("backup backup --state cluster").output();
    let saved = ring.status().savepoints;
    scratch.write("now", "");
    once.output();
    ring.until("the backup's savepoints are freed", |job| job.savepoints > saved + 2);
    kill_dispatcher(&cluster);

    scratch.run("restore backup --state elsewhere").output();
    let _dispatcher = start_dispatcher(&cluster, "elsewhere");
    ring.until("it runs again", |job| job.state == JobState::Running && job.ranks[0].pid.is_some());
    await_more_steps(&scratch, 0);
    scratch.go();
    assert_eq!(ring.wait().status, Some(0));
    assert!(is_ring_output(&ring.logs().stdout));
    assert_eq!((ended.logs().stdout, once.status().state), (printed, JobState::Suspended));
    assert_eq!(user.run("submit --follow echo after").output(), "after\n");
    assert!(cluster.up().iter().any(|one| one.key == executor.status.key));
    assert_eq!(scratch.read("ledger"), "once\n");
}

#[test]
fn a_damaged_state_is_refused_and_kept_while_ranks_run_on_and_a_backup_mends_it() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::open(&scratch, "--executors 2");
    let job = cluster.submit("-n 2 ./scenes ring", &[]);
    job.await_running();
    scratch.run("backup backup --state cluster").output();
    kill_dispatcher(&cluster);
    let _ = std::fs::remove_file(scratch.path("cluster/state.db-wal"));
    let backup = std::fs::read(scratch.path("backup")).unwrap();
    let garbled = [&backup[..4_096], &vec![0x5a; backup.len() - 4_096]].concat();
    for damaged in [
        &b"not a database, but long enough to be looked at"[..],
        &backup[..backup.len() / 2],
        &garbled,
    ] {
        scratch.write("cluster/state.db", damaged);
        scratch.run("dispatcher --state cluster").assert_failed(125, "cmde restore BACKUP");
        assert_eq!(scratch.run("backup backup --state cluster").status, Some(125));
        scratch.write("bad", damaged);
        scratch.run("restore bad --state cluster").assert_failed(2, "cannot restore bad");
        assert!(std::fs::read(scratch.path("backup")).unwrap() == backup);
    }
    await_more_steps(&scratch, 0);
    let restored = scratch.run("restore backup --state cluster");
    assert!(restored.stderr.contains("is kept as"), "{restored:?}");
    let _dispatcher = start_dispatcher(&cluster, "cluster");
    scratch.run("restore backup --state cluster").assert_failed(125, "another process is using");
    job.until("it runs again", |job| job.attempt == 2 && job.ranks[0].pid.is_some());
    scratch.go();
    assert_eq!(job.wait().status, Some(0));
    assert!(is_ring_output(&job.logs().stdout));
}

#[test]
fn after_a_restore_a_script_waits_for_its_user_and_a_forgotten_job_leaves_no_journal() {
    let scratch = Scratch::new();
    let cluster = Cluster::open(&scratch, "--executors 1 --slots 4");
    let wait = |name| format!("until [ -e {name} ]; do sleep 0.02; done");
    let script = cluster.submit(
        "--wrap",
        &[&format!("{}; srun sh -c 'echo once >> ledger'; {}", wait("now"), wait("go"))],
    );
    script.await_running();
    scratch.run("backup backup --state cluster").output();
    scratch.write("now", "");
    cluster.submit("--journal later sh -c", &[&format!("echo line >> notes; {}", wait("go"))]);
    wait_until("both have written", || {
        ["ledger", "notes"].iter().all(|name| scratch.path(name).exists())
    });
    assert!(scratch.path("later/.cmde-journal").exists());
    kill_dispatcher(&cluster);
    scratch.run("restore backup --state cluster").output();
    let _dispatcher = start_dispatcher(&cluster, "cluster");
    wait_until("the journal has gone", || !scratch.path("later/.cmde-journal").exists());
    cluster.submit("true", &[]).output();
    let held = script.status();
    assert!(held.state == JobState::Suspended && held.reason.unwrap().contains("does again"));
    assert_eq!(scratch.read("ledger"), "once\n");
}

#[test]
fn the_loss_of_stored_output_concerns_only_its_readers() {
    let scratch = Scratch::new();
    let cluster = Cluster::open(&scratch, "--executors 1");
    let job = cluster.submit("seq 200000", &[]);
    job.output();
    kill_dispatcher(&cluster);
    std::fs::remove_dir_all(scratch.path("cluster/state.db-output")).unwrap();
    let _dispatcher = start_dispatcher(&cluster, "cluster");
    job.logs().assert_failed(125, "has lost some of the output");
    assert_eq!(cluster.submit("seq 200000", &[]).output().lines().count(), 200_000);
}
