//! Inside PBS, for which a script stands in. `tests/outside` has the real Slurm.

use cmde_protocol::Role;
use cmde_protocol::access::Standing;
use nix::sys::signal::Signal;

use crate::support::ring::{SCENES, await_more_steps, end_ring, is_ring_output};
use crate::support::{Cluster, Running, Scratch, kill, send_signal, source, wait_for, wait_until};

fn with_pbs() -> Scratch {
    let mut scratch = Scratch::with_program(SCENES);
    std::fs::create_dir(scratch.path("bin")).unwrap();
    for name in ["qsub", "qstat", "qdel", "pbsdsh"] {
        std::os::unix::fs::symlink(source("tests/programs/pbs.sh"), scratch.path("bin").join(name))
            .unwrap();
    }
    let path = format!("{}:{}", scratch.path("bin").display(), std::env::var("PATH").unwrap());
    scratch.variables.push(("PATH", path.into()));
    scratch
}

#[test]
fn allocations_come_while_work_waits_keep_to_their_cap_and_go_when_idle() {
    let scratch = with_pbs();
    let cluster = Cluster::open(&scratch, "");
    let job = cluster.submit("-n 2 --checkpoint-every 1h ./scenes ring", &[]);
    let words = "allocate pbs --max 2 --time 2h --idle 1s --poll 200ms -- -q short";
    scratch.write("refuse", "");
    cluster.run(words).assert_failed(2, "Unknown queue");
    std::fs::remove_file(scratch.path("refuse")).unwrap();
    let others = cluster.submit("--array 1-5 true", &[]);
    let allocator = Running::start(&mut cluster.command(words, &[]));
    await_more_steps(&scratch, 0);
    let before = job.await_running().ranks.remove(0);
    let submitted = scratch.read("submitted");
    assert_eq!(
        submitted,
        "-r n -j oe -N cmde-executor -l select=1:ncpus=1 -l walltime=02:00:00 -q short\n".repeat(2)
    );

    send_signal(cluster.pid_of(before.executor.as_ref().unwrap()), Signal::SIGTERM);
    assert!(job.await_recovery(&before).image.is_some());
    end_ring(&job);
    assert_eq!((job.history()[0].restarts, others.wait().status), (0, Some(0)));
    wait_until("all are let go, and their keys revoked", || {
        cluster.up().iter().all(|one| one.role != Role::Executor)
            && cluster.members().iter().all(|one| one.state == Standing::Revoked)
    });
    send_signal(allocator.child.id(), Signal::SIGINT);
    allocator.end().output();
}

#[test]
fn an_allocator_names_a_job_that_is_too_large_and_outlives_its_dispatcher() {
    let scratch = with_pbs();
    let cluster = Cluster::open(&scratch, "");
    cluster.submit("-n 3 true", &[]);
    let words = "allocate pbs --max 2 --time 2h --poll 200ms";
    let allocator = Running::start(&mut cluster.command(words, &[]));
    wait_until("it says so", || allocator.stderr().contains("job 1 would not fit"));
    assert!(!scratch.path("submitted").exists());

    let dispatcher = cluster.pid_of("dp-1");
    kill(dispatcher);
    cluster.replace(&[dispatcher]);
    assert_eq!(cluster.submit("-n 1 echo runs", &[]).output(), "runs\n");
    send_signal(allocator.child.id(), Signal::SIGINT);
    allocator.end().output();
}

#[test]
fn a_job_is_carried_over_the_end_of_an_allocation() {
    let scratch = with_pbs();
    let cluster = Cluster::open(&scratch, "");
    let job = cluster.submit("-n 2 --checkpoint-every 1h ./scenes ring", &[]);
    let words = "allocate torque --max 1 --slots 2 --time 12s --poll 200ms";
    let allocator = Running::start(&mut cluster.command(words, &[]));
    let before = job.await_running().ranks.remove(0);
    assert!(job.await_recovery(&before).image.is_some());
    end_ring(&job);
    assert_eq!(job.history()[0].restarts, 0);
    assert!(scratch.read("submitted").contains("-l nodes=1:ppn=2 -l walltime=00:00:12"));
    send_signal(allocator.child.id(), Signal::SIGINT);
    allocator.end().output();
}

#[test]
fn a_run_spreads_over_the_nodes_and_replaces_an_executor_that_is_killed() {
    let mut scratch = with_pbs();
    scratch.write("nodes", "127.0.0.1\n127.0.0.1\n127.0.0.2\n");
    scratch.variables.push(("PBS_NODEFILE", "nodes".into()));
    let run = scratch.start("run -n 3 --checkpoint-every 100ms ./scenes ring");
    await_more_steps(&scratch, 0);
    let is_first = |pid: &u32| {
        std::fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|words| memchr::memmem::find(&words, b"--slots\x002").is_some())
    };
    kill(wait_for("its executor", || scratch.processes().into_iter().find(is_first)));
    wait_until("it is replaced", || scratch.read("nodes-used").lines().count() == 3);
    await_more_steps(&scratch, 0);
    scratch.go();
    assert!(is_ring_output(&run.end().output()));
    let mut used = Vec::from_iter(scratch.read("nodes-used").lines().map(String::from));
    used.sort();
    assert_eq!(used, ["0", "0", "2"]);
    wait_until("nothing is left", || scratch.processes().is_empty());
    assert!(
        scratch.contents("").keys().all(|name| !name.to_string_lossy().starts_with(".cmde-token"))
    );
}
