//! A cluster's disk fills up, is damaged, and is given back.

use cmde_protocol::status::JobState;

use crate::support::namespace::Namespace;
use crate::support::ring::SCENES;
use crate::support::{Cluster, Scratch, wait_until};

#[test]
fn the_dispatcher_keeps_room_to_act_on_a_disk_that_logs_and_others_fill() {
    let scratch = Scratch::with_program(SCENES);
    let host = Namespace::new(&scratch, "--mount", None);
    host.run("mkdir cluster; mount -t tmpfs -o size=150m,mode=700 none cluster");
    let cluster = Cluster::within(&host, "--executors 2");
    let old = cluster.submit("echo kept", &[]);
    old.output();
    let job = cluster.submit("-n 2 --log-quota 16M ./scenes flood 2000", &[]);
    job.until("its log has no room", |job| {
        job.warnings.iter().any(|warning| warning.contains("cannot write to its disk"))
    });
    assert!(!host.succeeds("cat /dev/zero > cluster/ballast"));
    assert_eq!((job.status().state, &old.logs().output()[..]), (JobState::Running, "kept\n"));
    cluster.run(&format!("cancel {}", job.id)).output();
    assert_eq!(job.wait().status, Some(143));
    host.run("rm cluster/ballast");
    assert_eq!(cluster.submit("echo again", &[]).output(), "again\n");
}

#[test]
fn damaged_output_fails_only_the_requests_for_it() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let [damaged, whole] = ["damaged", "whole"]
        .map(|word| cluster.submit("sh -c", &[&format!("seq -f {word}-%g 300")]));
    let expected = (damaged.output(), whole.output()).1;
    cluster.run("local stop cluster").output();
    for name in ["cluster/state.db", "cluster/state.db-wal"] {
        let Ok(mut bytes) = std::fs::read(scratch.path(name)) else { continue };
        let places = Vec::from_iter(memchr::memmem::find_iter(&bytes, b"damaged-150\n"));
        places.into_iter().for_each(|place| bytes[place..place + 12].fill(0));
        scratch.write(name, bytes);
    }
    cluster.run("local start cluster").output();
    let before = cluster.up();
    damaged.logs().assert_failed(125, "damaged");
    assert_eq!(whole.logs().output(), expected);
    cluster.run(&format!("purge {}", damaged.id)).output();
    assert_eq!(cluster.up()[0].pid, before[0].pid);
}

#[test]
fn a_purge_gives_the_room_back() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let size = || {
        let files = walkdir::WalkDir::new(scratch.path("cluster")).into_iter().flatten();
        files.filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>()
    };
    cluster.submit("true", &[]).output();
    let before = size();
    // Standard input is in the database, and output in files beside it.
    scratch.write("input", vec![b'x'; 40 << 20]);
    let mut run = cluster.command("run -n 1 cat", &[]);
    run.stdin(std::fs::File::open(scratch.path("input")).unwrap())
        .stdout(std::process::Stdio::null());
    assert!(run.status().unwrap().success() && size() > before + (20 << 20));
    cluster.run("purge 2").output();
    wait_until("the room is back", || size() < before + (5 << 20));
}
