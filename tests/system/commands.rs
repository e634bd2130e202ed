//! The queue and the commands around it.

use cmde_protocol::status::JobState;
use serde_json::{Value, json};

use crate::support::{Cluster, Running, Scratch, wait_until};

const UNTIL_GO: &str = "echo began; until [ -e go ]; do sleep 0.02; done; echo ended >&2; exit 3";

#[test]
fn jobs_run_in_order_and_can_be_followed_and_cancelled() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let first = cluster.submit("-n 1 sh -c", &[UNTIL_GO]);
    let [wide, narrow] = ["-n 2 true", "-n 1 true"].map(|words| cluster.submit(words, &[]));
    let follower = Running::start(&mut cluster.command("logs -f", &[&first.id]));
    wait_until("output is followed", || follower.stdout() == "began\n");
    assert_eq!(wide.status().reason.unwrap(), "it needs 2 free slots");
    assert_eq!(narrow.status().state, JobState::Pending, "a slot is free, but it is not its turn");

    cluster.run(&format!("cancel {}", wide.id)).output();
    wide.wait().assert_failed(143, "cancelled");
    narrow.output();
    scratch.go();
    first.wait().assert_failed(3, "rank 0 exited with status 3");
    let followed = follower.end();
    assert_eq!(
        (followed.status, &followed.stdout[..], &followed.stderr[..]),
        (Some(0), "began\n", "ended\n")
    );
    cluster.run("wait 99").assert_failed(2, "there is no job 99");
}

#[test]
fn status_has_the_fields_that_scripts_read() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let pid = cluster.submit("-n 1 sleep 1000", &[]).await_running().ranks[0].pid;
    let status: Value = serde_json::from_str(&cluster.run("status --json").output()).unwrap();
    let has = |object: &Value, fields: Value| {
        fields.as_object().unwrap().iter().all(|(name, value)| object.get(name) == Some(value))
    };
    assert!(has(
        &status["components"][0],
        json!({"id": "dp-1", "role": "dispatcher", "state": "up", "pid": cluster.pid_of("dp-1")})
    ));
    let job = &status["jobs"][0];
    assert!(
        has(
            job,
            json!({"id": "1", "name": "sleep", "state": "RUNNING", "attempt": 1, "savepoints": 0, "exit_code": null})
        ),
        "{job}"
    );
    let rank = json!({"rank": 0, "executor": "ex-1", "pid": pid, "incarnation": 1, "channel": ["cm-2", "cm-1"]});
    assert!(
        has(&job["ranks"][0], rank)
            && job["ranks"][0]["checkpoints"].is_u64()
            && status["components"][0]["host"].is_string()
    );
}

#[test]
fn a_rank_has_the_callers_directory_environment_and_words() {
    let scratch = Scratch::new();
    let script = r#"echo "$CMDE_JOB_ID.$CMDE_RANK $GREETING $(cat here) $1 $2""#;
    std::fs::write(scratch.path("here"), "here").unwrap();
    let output = Running::start(
        scratch
            .cmde("run -n 2 sh -c", &[script, "sh", "-np", "$(two words)"])
            .env("GREETING", "hello"),
    )
    .end()
    .output();
    let mut lines: Vec<&str> = output.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["1.0 hello here -np $(two words)", "1.1 hello here -np $(two words)"]);
}

#[test]
fn a_stopped_cluster_starts_again_with_its_jobs_and_output() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let (done, queued) =
        (cluster.submit("-n 1 echo kept", &[]), cluster.submit("-n 2 echo late", &[]));
    done.output();
    scratch.run("local stop cluster").output();
    cluster.run("status").assert_failed(125, "cannot reach the dispatcher");
    scratch.run("local start cluster --executors 2").output();
    assert_eq!(cluster.up().len(), 7, "the old processes are no longer counted");
    let state = std::fs::metadata(scratch.path("cluster/state.db")).unwrap();
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&state) & 0o077, 0, "it holds environments");
    assert_eq!((done.output(), queued.output()), ("kept\n".into(), "late\nlate\n".into()));
}

#[test]
fn components_join_in_any_order() {
    let scratch = Scratch::new();
    let member = |role: &str| scratch.start(&format!("{role} --cluster cluster --state {role}"));
    let _early = [member("executor"), member("checkpoint-server")];
    wait_until("they have started", || {
        scratch.path("executor/lock").exists() && scratch.path("checkpoint-server/lock").exists()
    });
    let _dispatcher = scratch.start("dispatcher --state cluster --listen 127.0.0.1:0");
    wait_until("the dispatcher answers", || {
        scratch.run("status --cluster cluster").status == Some(0)
    });
    scratch.run("dispatcher --state cluster").assert_failed(125, "another process is using");
    scratch
        .run("run --cluster cluster -n 1 --chaos kill:rank@1s true")
        .assert_failed(2, "--allow-chaos");
    scratch
        .run("status --cluster cluster/credentials/executor.json")
        .assert_failed(2, "use client.json");

    let run = scratch.start("run --cluster cluster/credentials/client.json -n 1 echo at last");
    wait_until("it says why it waits", || run.stderr().contains("no channel memory has joined"));
    let _late = member("channel-memory");
    let ended = run.end();
    assert!(ended.stderr.contains("each channel has one copy"), "{ended:?}");
    assert_eq!(ended.output(), "at last\n");
}

#[test]
fn the_compiler_wrappers_show_and_build() {
    let scratch = Scratch::new();
    std::fs::write(
        scratch.path("a b.c"),
        "#include <mpi.h>\nint main(void) { MPI_Init(NULL, NULL); return MPI_Finalize(); }",
    )
    .unwrap();
    assert!(!scratch.run("cc -c a.c -show").output().contains("-lmpi"));
    let shown = Running::start(&mut scratch.cmde("cc -show", &["a b.c"])).end().output();
    Running::start(&mut scratch.command("sh", &["-c", &shown])).end().output();
    scratch.run("run -n 2 ./a.out").output();
    assert!(scratch.run("c++ -show a.cpp").output().starts_with("c++ -I"));
}

#[test]
fn ranks_get_the_variables_of_both_launchers_and_keep_them_when_they_move() {
    let scratch = Scratch::new();
    let script = "echo $PMI_RANK $PMI_SIZE $MPI_LOCALRANKID $MPI_LOCALNRANKS $OMPI_COMM_WORLD_RANK $OMPI_COMM_WORLD_SIZE \
        $OMPI_COMM_WORLD_LOCAL_RANK $OMPI_COMM_WORLD_LOCAL_SIZE >>seen-$CMDE_RANK; until [ -e go ]; do sleep 0.01; done";
    let cluster = Cluster::start(&scratch, "");
    let job = cluster.submit("-n 3 --no-journal --checkpoint-every 1h sh -c", &[script]);
    let lines =
        || std::fs::read_to_string(scratch.path("seen-1")).unwrap_or_default().lines().count();
    wait_until("the first incarnation", || lines() == 1);
    job.await_running();
    job.kill_executor_of(1);
    wait_until("the second incarnation", || lines() == 2);
    scratch.go();
    job.output();
    assert_eq!(scratch.read("seen-1"), "1 3 1 3 1 3 1 3\n".repeat(2));
    assert_eq!(scratch.read("seen-2"), "2 3 2 3 2 3 2 3\n");
}
