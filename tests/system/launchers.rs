//! What `srun`, `mpiexec` and Slurm's other commands do inside a script. `tests/outside` compares with the real Slurm.

use crate::support::{Cluster, Running, Scratch, source, wait_until};

/// Runs the script, and returns its standard output.
fn printed(cluster: &Cluster, script: &str) -> String {
    cluster.scratch.write("job.sh", script);
    let job = cluster.submit("job.sh", &[]);
    let (ended, logs) = (job.wait(), job.logs());
    assert_eq!(ended.status, Some(0), "{ended:?} {logs:?}");
    logs.stdout
}

#[test]
fn nodes_and_their_files_lists_and_local_ids_agree() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2 --slots 3");
    let script = r#"#!/bin/bash
#SBATCH -n 4 --ntasks-per-node=2 --mem=200M
places() { "$@" sh -c 'echo $PMI_RANK:$SLURM_NODEID:$MPI_LOCALRANKID' | sort | xargs; }
scontrol show hostnames > hosts
echo $SLURM_NNODES $SLURM_TASKS_PER_NODE $SLURM_MEM_PER_NODE $(wc -l < hosts) $(wc -l < $PBS_NODEFILE)
places srun -W 60
places srun -m cyclic
places mpiexec -f hosts
places mpirun --map-by ppr:1:node
srun -N 3 true 2>&1 | grep -c 'larger --nodes'
srun --task-prolog x true 2>&1 | grep -c 'cannot honour'
"#;
    assert_eq!(
        printed(&cluster, script),
        "2 2(x2) 200 2 4\n0:0:0 1:0:1 2:1:0 3:1:1\n0:0:0 1:1:0 2:0:1 3:1:1\n0:0:0 1:1:0\n0:0:0 1:1:0\n1\n1\n"
    );
    assert_eq!(
        printed(
            &cluster,
            "#SBATCH -N 2 --exclusive\necho $SLURM_CPUS_ON_NODE; mpirun echo x | wc -l; srun echo x | wc -l"
        ),
        "3\n6\n2\n"
    );
}

#[test]
fn a_step_has_its_scripts_setting_and_slurms_streams() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 4");
    let script = r#"#!/bin/bash
#SBATCH -n 2 -c 2
ulimit -S -s 30000; umask 027; export OMP_NUM_THREADS=2 HIDDEN=1
srun -n 1 -c 4 --export=SHOWN=1 sh -c 'echo $(ulimit -s) $(umask) $OMP_NUM_THREADS $SHOWN-$HIDDEN'
seq 2500000 | srun -l wc -l | sort
srun -o 'own.%t' printenv SLURM_PROCID; srun -o 'all.%s' echo both; cat own.0 own.1 all.3
srun sh -c '[ $SLURM_PROCID = 0 ] && { : > failed; exit 3; }; until [ -e failed ]; do sleep 0.02; done; sleep 0.5; echo lives'; echo $?
mpirun -n 1 --tag-output echo tagged
"#;
    assert_eq!(
        printed(&cluster, script),
        "30000 0027 2 1-\n0: 2500000\n1: 2500000\n0\n1\nboth\nboth\nlives\n3\n[1,0]<stdout>:tagged\n"
    );
    assert_eq!(printed(&cluster, "#SBATCH -n 4\nsrun -n 1 -c 3 printenv OMP_NUM_THREADS"), "3\n");
}

#[test]
fn a_job_has_a_temporary_directory_of_its_own_which_goes_with_it() {
    let scratch = Scratch::new();
    for options in ["", "--no-journal", "--files private"] {
        let mut command = scratch.cmde(
            &format!("submit --follow {options} --wrap"),
            &[r#": > "$TMPDIR/a"; srun sh -c 'ls "$TMPDIR"'; echo "$TMPDIR""#],
        );
        let output = Running::start(command.env_remove("TMPDIR")).end().output();
        let directory = output.strip_prefix("a\n").expect(&output).trim();
        assert!(
            directory.contains("cmde-") && !std::path::Path::new(directory).exists(),
            "{options}: {directory}"
        );
    }
}

#[test]
fn mpi_programs_run_with_no_launcher_and_cmdes_launchers_outlast_a_new_path() {
    let scratch = Scratch::with_program("examples/pi.c");
    std::fs::create_dir(scratch.path("site")).unwrap();
    std::fs::copy("/bin/false", scratch.path("site/mpiexec.hydra")).unwrap();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let script = "#!/bin/bash -l\n#SBATCH -n 2\n./pi; ./pi; srun ./pi; PATH=/bin; $PWD/site/mpiexec.hydra -n 2 ./pi";
    let output = printed(&cluster, script);
    assert_eq!(output.matches("pi is about").count(), 4, "{output}");
}

#[test]
fn a_script_submits_lists_and_cancels_jobs_and_a_replay_submits_nothing_twice() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    scratch.write("log", "old\n");
    let code = r#"a=$(sbatch --parsable -J chain -H -o log --open-mode=append --wrap 'echo first')
printf '#!/bin/sh\necho second' | sbatch -J chain -d singleton -o log --open-mode=append
c=$(sbatch --parsable --begin=now+1hour --wrap true)
echo waits; until [ -e go ]; do sleep 0.02; done
squeue -h -t PD -o '%i %j' | xargs; scancel $c; scontrol release $a; sbatch -W --wrap 'exit 5'; echo $?"#;
    let script = cluster.submit("--checkpoint-every 1h --wrap", &[code]);
    script.await_output("waits");
    script.kill_rank(0);
    scratch.go();
    assert_eq!(
        script.output(),
        "Submitted batch job 3\nwaits\n2 chain 3 chain 4 wrap\nSubmitted batch job 5\n5\n"
    );
    assert_eq!([3, 4].map(|id| cluster.job(id).wait().status), [Some(0), Some(143)]);
    assert_eq!(scratch.read("log"), "old\nfirst\nsecond\n");
    scratch.run("submit --wait --sweep x=1 --hold true").assert_failed(2, "drop --hold");
    Running::start(
        &mut scratch.cmde("submit --wait --wrap", &["sbatch --wrap 'echo later > later'"]),
    )
    .end()
    .output();
    assert_eq!(scratch.read("later"), "later\n");
}

#[test]
fn a_fault_of_a_script_strikes_once_among_its_steps() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let script = cluster.submit(
        "-n 2 --chaos kill:rank=1@100ms --wrap",
        &["for i in 1 2 3; do srun sleep 0.7; done"],
    );
    script.output();
    assert_eq!(
        cluster
            .status("")
            .jobs
            .iter()
            .filter(|job| job.step_of.is_some())
            .map(|job| job.restarts)
            .sum::<u32>(),
        1
    );
}

#[test]
fn an_allocator_follows_its_jobs_on_another_cluster_whatever_squeues_variables() {
    let mut scratch = Scratch::new();
    std::fs::create_dir(scratch.path("bin")).unwrap();
    for name in ["sbatch", "squeue", "scancel"] {
        std::os::unix::fs::symlink(
            source("tests/programs/slurm.sh"),
            scratch.path("bin").join(name),
        )
        .unwrap();
    }
    let path = format!("{}:{}", scratch.path("bin").display(), std::env::var("PATH").unwrap());
    scratch.variables.extend([("PATH", path.into()), ("SQUEUE_STATES", "R".into())]);
    scratch.write("asked", "");
    let cluster = Cluster::open(&scratch, "");
    cluster.submit("true", &[]);
    let allocator = Running::start(
        &mut cluster.command("allocate slurm --max 1 --poll 100ms -- --clusters=far", &[]),
    );
    wait_until("it has asked twice", || scratch.read("asked").matches("squeue").count() > 1);
    crate::support::send_signal(allocator.child.id(), nix::sys::signal::SIGINT);
    let ended = allocator.end();
    assert!(
        !ended.stderr.contains("has ended")
            && scratch.read("asked").ends_with("scancel --clusters=far 7\n"),
        "{ended:?}"
    );
}

#[test]
fn a_script_that_is_lost_while_it_feeds_a_step_loses_no_input() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let code =
        "seq 2000000 | tee copy | srun sh -c 'wc -l > count; until [ -e go ]; do sleep 0.02; done'";
    let script = cluster.submit("--checkpoint-every 1h --savepoint-every 1h --wrap", &[code]);
    wait_until("the step has all", || {
        std::fs::read(scratch.path("count")).is_ok_and(|count| count == b"2000000\n")
    });
    script.kill_rank(0);
    scratch.go();
    script.output();
    assert_eq!(scratch.read("copy").lines().count(), 2_000_000);
}
