//! Countable resources. The GPUs are only names, which is all that cmde knows of them.

use crate::support::{Cluster, Running, Scratch};

#[test]
fn a_job_gets_gpus_of_its_own_or_waits() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 4 --gres gpu:3");
    let show = "echo $CUDA_VISIBLE_DEVICES";
    let first = cluster
        .submit("--gres gpu:2 sh -c", &[&format!("{show}; until [ -e go ]; do sleep 0.02; done")]);
    first.await_output("0,1");
    let steps = cluster.submit(
        "-n 2 --gpus 2 --wrap",
        &["srun --gpus-per-task 1 printenv CUDA_VISIBLE_DEVICES | sort"],
    );
    assert_eq!(cluster.submit("--gpus 1 sh -c", &[show]).output(), "2\n");
    assert!(steps.status().reason.unwrap().contains("gpu:2"));
    first.kill_rank(0);
    scratch.go();
    assert_eq!((first.output(), steps.output()), ("0,1\n".into(), "0\n1\n".into()));
}

#[test]
fn a_private_cluster_offers_what_its_host_has() {
    let scratch = Scratch::new();
    let run =
        |words| Running::start(scratch.cmde(words, &[]).env("CUDA_VISIBLE_DEVICES", "4,6")).end();
    assert_eq!(run("run -n 1 --gres gpu:1 printenv CUDA_VISIBLE_DEVICES").output(), "4\n");
    run("run -n 3 --gpus-per-task 1 true").assert_failed(2, "offers 2 GPUs");
}
