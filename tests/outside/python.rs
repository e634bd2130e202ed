//! conda-forge's Python, which is built for an old glibc and so makes some system calls itself.

use cmde_protocol::Role;
use rand::SeedableRng;

use crate::installed;
use crate::support::faults::Fault;
use crate::support::{Cluster, Job, Scratch, source};

const SERIES: &str =
    "at gate 20\nat gate 40\nheld.h5 60 rows in order\nreopened.h5 60 rows in order\n";

fn submit<'a>(cluster: &'a Cluster, options: &str, script: &str) -> Job<'a> {
    let script = source(&format!("tests/outside/inputs/{script}"));
    let options = format!("-n 2 --savepoint-every 1h {options}");
    cluster.submit(&options, &[&installed("conda/bin/python"), &script])
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn unseeded_python_is_restored_alone_before_and_after_its_first_image() {
    for (interval, images) in [("1h", 0), ("200ms", 2)] {
        let scratch = Scratch::new();
        let cluster = Cluster::start(&scratch, "--executors 2");
        let job = submit(&cluster, &format!("--checkpoint-every {interval}"), "unseeded.py");
        job.await_output("ready");
        for rank in [1, 0] {
            job.await_images(rank, images);
            assert_eq!(job.kill_rank(rank).image.is_some(), images > 0);
        }
        scratch.go();
        assert_eq!(job.output(), "ready\nthe ranks agree\n");
    }
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn an_hdf5_series_costs_only_the_lost_rank() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = submit(&cluster, "--checkpoint-every 1h", "series.py");
    for (gate, rank) in [(20, 1), (40, 0)] {
        job.await_output(&format!("at gate {gate}"));
        job.kill_rank(rank);
        scratch.write(&format!("gate-{gate}"), "");
    }
    assert_eq!(job.output(), SERIES);
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn an_hdf5_series_goes_back_with_all_ranks() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let job = submit(&cluster, "--checkpoint-every 1h", "series.py");
    let mut random = rand_pcg::Pcg64::seed_from_u64(0);
    job.await_output("at gate 20");
    // The suspension makes the one savepoint.
    assert!(Fault::Suspend.inject(&job, &mut random));
    scratch.write("gate-20", "");
    job.await_output("at gate 40");
    assert!(Fault::KillAll(Some(Role::ChannelMemory)).inject(&job, &mut random));
    job.until("a third attempt", |job| job.attempt == 3);
    scratch.write("gate-40", "");
    job.wait().output();
    assert_eq!(job.logs().output(), SERIES);
}
