//! What is stored of images, where they may run, and the commands that show them.

use cmde_executor::Manifest;
use cmde_protocol::codec::{self, Format};
use cmde_protocol::cpu::Features;
use serde_json::Value;

use crate::support::faults::files;
use crate::support::ring::{SCENES, end_ring};
use crate::support::{Cluster, Running, Scratch, kill};

fn json(cluster: &Cluster, words: &str) -> Value {
    serde_json::from_str(&cluster.run(&format!("{words} --json")).output()).unwrap()
}

#[test]
fn the_doctor_dumps_and_restores_and_names_what_is_denied() {
    let scratch = Scratch::new().for_ordinary_user();
    let report = scratch.run("doctor").output();
    assert!(report.contains("was dumped, killed and restored"), "{report}");
    let cmde = scratch.cmde("", &[]);
    let script = ["-c", "ulimit -n 500; exec \"$0\" doctor", cmde.get_program().to_str().unwrap()];
    let ended = Running::start(&mut scratch.command("sh", &script)).end();
    assert!(ended.status == Some(1) && ended.stdout.contains("raise `ulimit -Hn`"), "{ended:?}");
}

#[test]
fn images_are_listed_and_hold_zeros_libraries_and_unchanged_pages_once() {
    const MIB: u64 = 1 << 20;
    let scratch = Scratch::with_program("benches/resident.c");
    let cluster = Cluster::start(&scratch, "--executors 2 --checkpoint-servers 1");
    let job = cluster.submit("-n 2 --checkpoint-every 1h ./resident 16", &[]);
    job.await_output("ready\nready\n");
    cluster.run("image inspect 1").assert_failed(2, "has no image");
    let stored = || {
        files(&scratch, 1, "chunks")
            .iter()
            .filter_map(|chunk| chunk.metadata().ok())
            .map(|chunk| chunk.len())
            .sum::<u64>()
    };
    cluster.run("suspend 1").output();

    let listed = json(&cluster, "image list 1")["images"].as_array().unwrap().clone();
    assert_eq!(
        listed
            .iter()
            .map(|image| (image["rank"].as_u64(), image["image"].as_str()))
            .collect::<Vec<_>>(),
        [0, 1].map(|rank| (Some(rank), Some("savepoint-1")))
    );
    let image = json(&cluster, "image inspect 1 --rank 1");
    let (bytes, process) = (image["bytes"].as_u64().unwrap(), &image["processes"][0]);
    assert!(
        process["executable"].as_str().unwrap().ends_with("/resident")
            && process["mapped_bytes"].as_u64().unwrap() > 32 * MIB
    );
    assert_eq!(image["cpu_features"], Value::from(Features::of_this_host().names()));
    // Each has 16 MiB of its own, as many of zeros, and over 3 MiB of libraries.
    assert!(
        (19 * MIB..30 * MIB).contains(&bytes) && stored() < bytes + 17 * MIB,
        "{bytes} of {}",
        stored()
    );
    assert!(
        cluster.run("image list").output().contains("savepoint-1")
            && cluster.run("image inspect 1").output().contains("/resident")
    );

    cluster.run("image export 1 --format criu .").assert_failed(2, "is not empty");
    cluster.run("image export 1 --rank 1 --format criu exported").output();
    assert!(scratch.path("exported/pages-1.img").metadata().unwrap().len() >= bytes);
    cluster.run("image list 9").assert_failed(2, "there is no job 9");
}

#[test]
fn a_truncated_or_altered_image_is_refused_before_any_of_it_runs() {
    let harms: [fn(&mut Vec<u8>); 2] =
        [|bytes| bytes.truncate(bytes.len() / 2), |bytes| *bytes.last_mut().unwrap() ^= 1];
    for harm in harms {
        let scratch = Scratch::with_program(SCENES);
        let cluster = Cluster::start(&scratch, "--executors 1 --checkpoint-servers 1");
        let job = cluster.submit("-n 1 --checkpoint-every 1h ./scenes ring", &[]);
        job.await_output("step 10\n");
        cluster.run("suspend 1").output();
        let chunk = files(&scratch, 1, "chunks")
            .into_iter()
            .max_by_key(|chunk| chunk.metadata().unwrap().len())
            .unwrap();
        let mut bytes = std::fs::read(&chunk).unwrap();
        harm(&mut bytes);
        std::fs::write(chunk, bytes).unwrap();
        cluster
            .run("image export 1 --format criu exported")
            .assert_failed(125, "missing or damaged");
        assert_eq!(scratch.path("exported").read_dir().unwrap().count(), 0);
        cluster.run("resume 1").output();
        let status = job.until("it begins again", |job| job.attempt == 3);
        assert!(
            status.events.iter().any(|event| event.message.contains("missing or damaged")),
            "{status:#?}"
        );
        scratch.go();
        assert!(job.wait().status == Some(0) && job.logs().stdout.starts_with("step 0\n"));
    }
}

#[test]
fn an_image_of_a_newer_release_is_refused_by_name() {
    let newer =
        codec::seal(Format { version: Manifest::FORMAT.version + 1, ..Manifest::FORMAT }, &(), &[]);
    assert!(
        Manifest::open(&newer)
            .err()
            .unwrap()
            .to_string()
            .starts_with("the image has version 3, and this cmde reads")
    );
}

#[test]
fn an_image_goes_only_where_its_processor_features_are() {
    let scratch = Scratch::with_program(SCENES);
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 1");
    let job = cluster.submit("-n 1 --checkpoint-every 50ms ./scenes ring", &[]);
    job.await_images(0, 1);
    let _weak = Running::start(
        &mut cluster.command("executor --state weak --slots 1 --cpu-level x86-64", &[]),
    );
    let before = job.await_running().ranks.remove(0);
    kill(cluster.pid_of("ex-1"));
    job.until("it waits", |job| {
        job.ranks[0]
            .reason
            .as_ref()
            .is_some_and(|reason| reason.contains("needs a processor with sse3"))
    });
    let strong = cluster.add("executor");
    assert_eq!(job.await_recovery(&before).executor.as_ref(), Some(&strong));
    end_ring(&job);
    std::fs::remove_file(scratch.path("go")).unwrap();

    // One that starts on this mixed cluster can go anywhere.
    let script = "echo $GLIBC_TUNABLES; exec ./scenes idle";
    let job = cluster.submit("-n 1 --checkpoint-every 50ms sh -c", &[script]);
    job.await_output("idle");
    job.await_images(0, 2);
    assert_eq!(json(&cluster, "image inspect 2")["cpu_level"], "x86-64");
    let before = job.await_running().ranks.remove(0);
    kill(cluster.pid_of(before.executor.as_ref().unwrap()));
    assert!(job.await_recovery(&before).image.is_some());
    scratch.go();
    assert!(job.output().starts_with("glibc.cpu.hwcaps=-SSSE3,"));
}
