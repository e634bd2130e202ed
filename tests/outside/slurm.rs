//! Inside a real Slurm, which needs root.

use cmde_protocol::status::EventKind;

use crate::support::namespace::Namespace;
use crate::support::ring::{
    SCENES, await_more_steps, end_ring, is_ring_output, starts, steps_taken,
};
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

/// Slurm's shortest limit is a minute, and with what is set aside for the savepoint the ring runs for half of that.
#[test]
fn a_kept_run_saves_before_each_time_limit_and_ends_in_its_third_allocation() {
    let scratch = scratch();
    let host = start_slurm(&scratch);
    let run = "run --state kept --requeue --grace 30s -n 2 ./scenes ring";
    let script = format!(
        r#"echo x >> allocations; [ \$(wc -l < allocations) = 3 ] && touch go; $0 {run}; echo \$? > status"#
    );
    host.run(&format!(r#"sbatch --nodes=2 --time=1 -o out -e err --wrap "{script}""#));
    for count in [2, 3] {
        wait_until("it has another allocation", || {
            std::fs::read(scratch.path("allocations")).is_ok_and(|text| text.len() == 2 * count)
        });
    }
    wait_until("it has ended", || host.run("squeue --noheader").is_empty());
    let output = scratch.read("out");
    assert!(scratch.read("status") == "0\n" && is_ring_output(&output), "{}", scratch.read("err"));
    assert_eq!((starts(&scratch), steps_taken(&scratch, 1)), (1, output.lines().count()));
}

#[test]
fn a_kept_run_outlives_the_first_node_of_its_allocation() {
    let scratch = scratch();
    let host = start_slurm(&scratch);
    let run = "run --state kept --savepoint-every 200ms -n 2 ./scenes ring";
    let script = format!(r#"echo \$SLURMD_NODENAME >> nodes; $0 {run}; echo \$? > status"#);
    host.run(&format!(r#"sbatch --nodes=2 --requeue -o out -e err --wrap "{script}""#));
    await_more_steps(&scratch, 0);
    wait_until("it has a savepoint", || {
        host.succeeds(r#""$0" status --cluster kept/cluster --json 1 | grep '"savepoints": [1-9]'"#)
    });
    // All that the node has run: its daemon, whatever has its name from that, and their parents. A
    // slurmstepd that lived on would report the script's end, and Slurm would not requeue it.
    host.run(
        r"named=$(grep -lzx SLURMD_NODENAME=node1 /proc/[0-9]*/environ 2>/dev/null | sed s/environ/status/)
        all=$(cat slurm/node1.pid; sed -nE 's/^P?Pid://p' $named || :)
        kill -STOP $all || :; kill -KILL $all || :; scontrol update nodename=node1 state=down reason=dead",
    );
    wait_until("it runs elsewhere", || scratch.read("nodes") == "node1\nnode2\n");
    await_more_steps(&scratch, 0);
    scratch.go();
    wait_until("it has ended", || host.run("squeue --noheader").is_empty());
    assert!(
        scratch.read("status") == "0\n" && is_ring_output(&scratch.read("out")),
        "{}",
        scratch.read("err")
    );
    assert_eq!(starts(&scratch), 1);
}

/// Each is run with `-N 2 -o %u-%x.out`, in a directory of its own.
const SCRIPTS: [&str; 7] = [
    "echo $SLURM_NNODES $SLURM_TASKS_PER_NODE $SLURM_JOB_CPUS_PER_NODE; scontrol show hostnames | wc -l; scontrol show hostnames 'a[08-10],b'
    srun -W 60 -l sh -c 'echo $SLURM_NODEID $SLURM_LOCALID $SLURM_STEP_NUM_TASKS' | sort; srun -N1 -n1 -r1 printenv SLURM_PROCID",
    "ulimit -S -s 20000; umask 077; export OMP_NUM_THREADS=3 A=1; srun -N1 -n1 sh -c 'ulimit -s; umask; echo $OMP_NUM_THREADS'
    srun -N1 -n1 --export=B=2 /bin/sh -c 'echo $A-$B'; [ -d \"$TMPDIR\" ] && echo has one",
    "echo 42 | srun cat; seq 1500000 > deck; srun -i deck wc -l; rm deck; srun -o own.%t printenv SLURM_PROCID; srun -o step.%s echo both
    srun -o step.3 --open-mode=append -N1 -n1 echo more",
    "srun sh -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 1; echo lives' 2>/dev/null; echo $?",
    "echo old > log; a=$(sbatch --parsable -H -J next -o log --open-mode=append --wrap 'echo new'); squeue -h -j $a -o '%j %t %.3D'
    scontrol release $a; sbatch -W -J next -d singleton -o last --wrap 'cat log; exit 4' > /dev/null; echo $?",
    "trap 'echo warned' USR1; sleep 60 & scancel -b -s USR1 $SLURM_JOB_ID; sleep 1; kill $!",
    "trap 'echo saved > saved; exit' TERM; exec 2>/dev/null > /dev/null; scancel $SLURM_JOB_ID; sleep 60 & wait",
];

#[test]
fn scripts_print_and_leave_the_same_under_slurm_and_cmde() {
    let scratch = scratch();
    let host = start_slurm(&scratch);
    let _cluster = Cluster::within(&host, "--executors 3");
    for (number, script) in SCRIPTS.iter().enumerate() {
        let submitters = [("slurm", "sbatch"), ("cmde", r#""$0" submit --cluster ../../cluster"#)];
        let [theirs, ours] = submitters.map(|(name, submit)| {
            let directory = format!("left-{name}/{number}");
            scratch.write(&format!("{directory}/job.sh"), format!("#!/bin/bash\n#SBATCH -N 2 -o %u-%x.out -e /dev/null\n{script}\n"));
            host.run(&format!("cd {directory}; {submit} --parsable job.sh > ../id"));
            let is_over = format!(r#"[ -z "$(squeue -h)" ] && {{ [ {name} = slurm ] || "$0" wait --cluster cluster $(cat left-cmde/id) || :; }}"#);
            wait_until("it has ended", || host.succeeds(&is_over));
            Vec::from_iter(scratch.contents(&directory).into_iter().map(|(name, bytes)| (name, String::from_utf8(bytes).unwrap())))
        });
        assert_eq!(ours, theirs, "{script}");
        assert!(ours.iter().filter(|(_, text)| !text.is_empty()).count() > 1, "{script}");
    }
}
