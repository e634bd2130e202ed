//! What release 0.1.0 stored is still read. `tests/samples/make` says how the samples were made.

use cmde_protocol::status::JobState;
use serde_json::Value;

use crate::support::namespace::Namespace;
use crate::support::{Cluster, Scratch, source, wait_until};

const SCAN: &str = "point 0 NaI\npoint 0 CsI\npoint 2.5 NaI\npoint 2.5 CsI\n";

/// A copy of the samples, at the path, host name and port where they were made.
fn samples_host(scratch: &Scratch) -> Namespace<'_> {
    let host = Namespace::new(scratch, "--mount --net --uts", None);
    host.run(&format!(
        "cp -r '{}/.' .; chmod -R go= .; mount --bind . /srv; hostname sample; ip link set lo up",
        source("tests/samples/0.1.0")
    ));
    host
}

/// Each ended job must show every field as it did then. It may have more fields.
fn assert_shown_as_before(cluster: &Cluster, command: &str) {
    let jobs = |text: &str| serde_json::from_str::<Value>(text).unwrap()["jobs"].take();
    let before = jobs(&cluster.scratch.read(&format!("{command}.json")));
    let now = jobs(&cluster.run(&format!("{command} --json")).output());
    assert_eq!(now.as_array().unwrap().len(), 7, "{now:#}");
    for job in 0..4 {
        assert!(includes(&now[job], &before[job]), "{:#}\nwas\n{:#}", now[job], before[job]);
    }
}

fn includes(now: &Value, before: &Value) -> bool {
    match before {
        Value::Object(fields) => fields.iter().all(|(name, old)| includes(&now[name], old)),
        Value::Array(items) => now.as_array().is_some_and(|new| {
            new.len() == items.len() && new.iter().zip(items).all(|(new, old)| includes(new, old))
        }),
        _ => now == before,
    }
}

fn assert_ended_jobs_are_whole(cluster: &Cluster) {
    assert_shown_as_before(cluster, "status");
    assert_shown_as_before(cluster, "history");
    let greeting = cluster.job(1).logs();
    assert_eq!((&greeting.stdout[..], &greeting.stderr[..]), ("hello\n", "aside\n"));
    cluster.job(2).wait().assert_failed(3, "rank 0 exited with status 3");
    assert_eq!(cluster.job(3).logs().output(), SCAN);
    assert_eq!(cluster.job("3_2").logs().output(), "point 2.5 NaI\n");
    assert_eq!(cluster.job(4).logs().output(), cluster.scratch.read("laplace.out"));
    cluster.run("report 4 --output again.scenario").output();
    assert!(cluster.scratch.read("again.scenario").ends_with("kill:rank=1@message=20\n"));
}

fn assert_queued_jobs_run(cluster: &Cluster) {
    cluster.add("executor --label later");
    for job in [6, 7] {
        cluster.job(job).wait().output();
    }
    let mut lines =
        Vec::from_iter(cluster.scratch.read("jobs/queued.out").lines().map(String::from));
    lines.sort();
    assert_eq!(lines, ["rank 0", "rank 1"]);
    assert_eq!(cluster.job(7).logs().output(), "task 0\ntask 1\n");
}

#[test]
fn a_cluster_starts_from_its_configuration_and_goes_on_with_its_jobs() {
    let scratch = Scratch::new();
    let host = samples_host(&scratch);
    // The checkpoint servers of then are waited for twelve times as long as this.
    let cluster = Cluster::within(&host, "--timeout 1s");
    wait_until("the components of then are given up", || cluster.up().len() == 6);
    assert_ended_jobs_are_whole(&cluster);
    let states = [5, 6, 7].map(|job| cluster.job(job).status().state);
    assert_eq!(states, [JobState::Suspended, JobState::Pending, JobState::Pending]);

    // The samples lack the suspended job's images, so that job goes back to its start.
    let suspended = cluster.job(5);
    assert_eq!((suspended.status().savepoints, &suspended.logs().stdout[..]), (1, "before\n"));
    scratch.write("jobs/go", "");
    cluster.run("resume 5").output();
    assert_queued_jobs_run(&cluster);
    suspended.wait().output();
    assert_eq!(suspended.logs().output(), "before\nafter\n");
    assert_eq!(cluster.run("rerun 3 --all").output(), "8\n");
    assert_eq!(cluster.job(8).output(), SCAN);
}

#[test]
fn a_backup_restores_and_its_login_and_token_are_let_in() {
    let scratch = Scratch::new();
    let host = samples_host(&scratch);
    host.run(r#"rm -r cluster/state.db cluster/credentials; "$0" restore backup --state cluster"#);
    let cluster = Cluster::within(&host, "");
    assert_ended_jobs_are_whole(&cluster);
    for job in [6, 7] {
        if cluster.job(job).status().state == JobState::Suspended {
            cluster.run(&format!("resume {job}")).output();
        }
    }
    assert_queued_jobs_run(&cluster);

    let as_user = r#""$0" submit --cluster login/credentials/client.json --wait true"#;
    assert_eq!(cluster.job(host.run(as_user)).status().account, "ada");
    let mut executor =
        host.start(r#"exec "$0" executor --state joined --unconfined --join-file executor.token"#);
    wait_until("the executor has joined", || {
        assert!(executor.child.try_wait().unwrap().is_none(), "{}", executor.stderr());
        cluster.up().iter().any(|one| one.pid == executor.child.id() && one.key.is_some())
    });
}

#[test]
fn job_files_a_script_and_a_scenario_are_submitted() {
    let scratch = Scratch::new();
    let samples = source("tests/samples/0.1.0");
    for file in std::fs::read_dir(format!("{samples}/jobs")).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), scratch.path("").join(file.file_name())).unwrap();
    }
    let cluster = Cluster::start(&scratch, "--executors 2");
    assert_eq!(cluster.submit("scan.toml", &[]).output(), SCAN);
    let faulty = cluster.submit("faulty.toml", &[]);
    assert_eq!(faulty.output(), std::fs::read_to_string(format!("{samples}/laplace.out")).unwrap());
    assert_eq!(faulty.status().restarts, 1);
    cluster.submit("batch.sh", &[]).output();
    assert_eq!(scratch.read("batch.out"), "step\nstep\n");
}
