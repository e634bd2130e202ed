//! Inside a real Slurm, which needs root.

use cmde_protocol::status::EventKind;

use crate::support::namespace::Namespace;
use crate::support::ring::{SCENES, await_more_steps, end_ring, is_ring_output};
use crate::support::{Cluster, Scratch, source, wait_until};

fn scratch() -> Scratch {
    let mut scratch = Scratch::with_program(SCENES);
    scratch.variables.push(("SLURM_CONF", scratch.path("slurm.conf").into()));
    scratch
}

fn start_slurm(scratch: &Scratch) -> Namespace<'_> {
    let host = Namespace::for_daemons(scratch);
    host.run(&source("tests/outside/inputs/slurm.sh"));
    wait_until("its nodes are up", || host.succeeds(r#"[ "$(sinfo -h -t idle -o %D)" = 3 ]"#));
    host
}

#[test]
fn a_job_outlives_three_cancelled_allocations() {
    let scratch = scratch();
    let host = start_slurm(&scratch);
    let cluster = Cluster::within(&host, "--listen 127.0.0.1:7000 --transport auto");
    let job = cluster.submit("-n 3 --checkpoint-every 1s ./scenes ring", &[]);
    let allocator =
        host.start(r#"exec "$0" allocate slurm --cluster cluster --max 3 --idle 2s --poll 300ms"#);
    for rank in [0, 1, 0] {
        await_more_steps(&scratch, rank);
        let before = job.await_running().ranks.remove(rank);
        let executor = cluster.pid_of(before.executor.as_ref().unwrap());
        host.run(&format!(
            r"scancel $(tr '\0' '\n' < /proc/{executor}/environ | sed -n s/^SLURM_JOB_ID=//p)"
        ));
        job.await_recovery(&before);
    }
    await_more_steps(&scratch, 0);
    end_ring(&job);
    let events = job.status().events;
    assert!(events.iter().all(|event| event.kind != EventKind::ExecutorLost), "{events:#?}");
    assert_eq!(job.history()[0].restarts, 0, "{events:#?}");
    wait_until("the idle are let go", || host.run("squeue --noheader").is_empty());
    assert_eq!(allocator.stderr().matches("has joined").count(), 6, "{}", allocator.stderr());
}

#[test]
fn a_run_spreads_over_the_nodes_of_its_allocation() {
    let scratch = scratch();
    let host = start_slurm(&scratch);
    let run =
        "run -n 3 --checkpoint-every 200ms --chaos kill:rank=1@1s --report report ./scenes ring";
    let batch = host.start(&format!(r#"sbatch --wait --nodes=3 -o out -e err --wrap "$0 {run}""#));
    await_more_steps(&scratch, 0);
    assert_eq!(
        host.run("squeue --steps --noheader -o '%i %N' | grep -v batch | cut -d' ' -f2 | sort"),
        "node1\nnode2\nnode3\n"
    );
    wait_until("the rank is killed", || scratch.read("err").contains("rank 1"));
    await_more_steps(&scratch, 1);
    scratch.go();
    assert_eq!(batch.end().status, Some(0), "{}", scratch.read("err"));
    assert!(is_ring_output(&scratch.read("out")));
}
