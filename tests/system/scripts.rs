//! Scripts that were written for Slurm and PBS.

use cmde_protocol::status::JobStatus;

use crate::support::{Cluster, Job, Scratch, kill, wait_for};

#[test]
fn a_slurm_script_runs_as_it_is() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 4 --label short");
    let script = "\u{feff}#!/bin/bash
#SBATCH -J scan --partition short   # as on the old cluster
#SBATCH --ntasks=2 -c2 --mem-per-cpu=100M -t 1-0
#SBATCH --array=3,5 -o logs/%x-%A_%a.out -e logs/%j.err
#SBATCH --mail-type=END
##SBATCH --hold
echo $1 $SLURM_JOB_NAME $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_NTASKS $OMP_NUM_THREADS $SLURM_MEM_PER_NODE
#SBATCH --time=1
cd $SLURM_SUBMIT_DIR
srun printenv SLURM_PROCID | sort
echo fed | mpirun -np 1 cat
srun -n 3 true 2>/dev/null || echo $SLURM_JOB_ID has no room >&2
mpiexec -n 1 sh -c 'exit 7' 2>/dev/null
";
    scratch.write("job.sh", script.replace('\n', "\r\n"));
    let ended = cluster.run("submit --wait --parsable --job-name other job.sh first");
    ended.assert_failed(7, "line 5: cmde cannot honour --mail-type=END");
    ended.assert_failed(7, "line 8: `#SBATCH --time=1` is ignored");
    assert_eq!(ended.stdout, "1\n");
    assert_eq!(scratch.read("logs/other-1_5.out"), "first other 1 5 2 2 400\n0\n1\nfed\n");
    assert_eq!(scratch.read("logs/10000003.err"), "10000003 has no room\n");
}

#[test]
fn a_pbs_script_runs_as_it_is_with_no_cluster() {
    let scratch = Scratch::new();
    let script = "#PBS -N old -q batch -j oe -m abe
#PBS -l nodes=1:ppn=3,walltime=600,mem=1gb
#PBS -v COLOUR=red
cd $PBS_O_WORKDIR
echo $PBS_JOBNAME $PBS_JOBID $COLOUR $(wc -l < $PBS_NODEFILE) >&2
mpirun -machinefile $PBS_NODEFILE echo rank
";
    scratch.write("job.pbs", script);
    scratch.run("submit --wait job.pbs").assert_failed(0, "cannot honour -m abe");
    assert_eq!(scratch.read("old.o1"), "old 1 red 3\nrank\nrank\nrank\n");
    assert_eq!(scratch.private_clusters().len(), 0);
}

#[test]
fn a_run_outlives_its_ranks_its_script_and_their_executors() {
    let scratch = Scratch::with_program("tests/programs/tally.c");
    let cluster = Cluster::start(&scratch, "--executors 2");
    let code =
        "echo before; rm -rf results; mkdir results; srun ./tally go > log; echo after $?; cat log";
    let script = cluster.submit("-n 2 --checkpoint-every 100ms --wrap", &[code]);
    let step = step_of(&cluster, "tally");
    step.await_output("halfway");
    step.await_images(1, 2);
    assert!(step.kill_rank(1).image.is_some());
    assert!(script.kill_rank(0).image.is_some());
    script.kill_executor_of(0);
    step.await_running();
    kill(cluster.up().iter().find(|one| one.role == cmde_protocol::Role::Dispatcher).unwrap().pid);
    crate::support::wait_until("the dispatcher has gone", || {
        cluster.run("status").status != Some(0)
    });
    cluster.run("local start cluster").output();
    scratch.go();
    assert_eq!(script.output(), "before\nafter 0\nhalfway\ndone\n");
    assert_eq!(scratch.read("slurm-1.out"), script.logs().stdout);
    for rank in 0..2 {
        assert_eq!(
            scratch.read(&format!("results/tally-{rank}.txt")),
            String::from_iter((0..100).map(|step| format!("{}\n", 2 * step)))
        );
    }
    assert_eq!(cluster.status("").jobs.len(), 2);
}

#[test]
fn runs_share_the_scripts_slots_and_end_with_it() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let code =
        "for i in 1 2 3; do srun -n1 echo $i > out-$i & done; wait; cat out-*; srun sleep 600";
    let script = cluster.submit("-n 2 --wrap", &[code]);
    let later = cluster.submit("true", &[]);
    script.await_output("1\n2\n3\n");
    let last = step_of(&cluster, "sleep");
    last.await_running();
    assert_eq!(later.status().started_ms, None);
    cluster.run("cancel 1").output();
    last.wait().assert_failed(143, "its script has ended");
    later.output();
}

fn step_of<'a>(cluster: &'a Cluster, name: &str) -> Job<'a> {
    let is_it = |job: &JobStatus| job.step_of.is_some() && job.name == name;
    cluster.job(wait_for("the run begins", || cluster.status("").jobs.into_iter().find(is_it)).id)
}

#[test]
fn a_stop_of_the_whole_cluster_repeats_no_step_and_no_line() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let code = "for k in 1 2; do srun -n1 sh -c \"echo $k >> all\"; done
        (until [ -e seen ]; do sleep 0.02; done; srun -n1 true) &
        srun -n1 bash -c 'echo a; until [ -e go ]; do sleep 0.02; done; echo b'; wait";
    let script = cluster.submit("-n 2 --wrap", &[code]);
    script.await_output("a\n");
    // Another step has the script saved with the line, and the run goes back to before it.
    let saved = script.status().savepoints;
    scratch.write("seen", "");
    script.until("it is saved", |job| job.savepoints > saved);
    cluster.run("local stop cluster").output();
    cluster.run("local start cluster").output();
    scratch.go();
    assert_eq!(
        (script.wait().status, script.logs().stdout, scratch.read("all")),
        (Some(0), "a\nb\n".into(), "1\n2\n".into())
    );
}

#[test]
fn a_file_that_a_script_has_begun_follows_the_step_that_goes_on_with_it() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let code = "echo 0 >> log; srun bash -c 'echo 1 >> log; echo written; until [ -e go ]; do sleep 0.02; done'";
    let script = cluster.submit("--checkpoint-every 1h --wrap", &[code]);
    script.await_output("written");
    step_of(&cluster, "bash").kill_rank(0);
    scratch.go();
    script.output();
    assert_eq!(scratch.read("log"), "0\n1\n");
}

#[test]
fn a_step_ends_with_its_srun_and_outlasts_a_slow_reader() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1 --timeout 1s");
    // An srun is taken for gone after twelve timeouts.
    let code = "timeout 1 srun sleep 600; srun yes | head -1; srun sh -c 'seq 200000; sleep 14; echo end' | (sleep 14; tail -1)";
    let script = cluster.submit("--wrap", &[code]);
    step_of(&cluster, "sleep").wait().assert_failed(143, "its srun was told to end");
    cluster.run("purge 2").assert_failed(2, "may need its output again");
    assert_eq!((script.wait().status, script.logs().stdout), (Some(0), "y\nend\n".into()));
}

#[test]
fn a_script_does_not_act_twice_on_a_file_that_a_background_step_changes() {
    // If the script has changed no file, its replay is only a slower script.
    for (look, status) in [("cp restart copy", 125), ("cat restart > /dev/null", 0)] {
        let scratch = Scratch::new();
        let cluster = Cluster::start(&scratch, "--executors 1");
        scratch.write("restart", "old\n");
        let pause = |name| format!("until [ -e {name} ]; do sleep 0.02; done");
        let [begun, turn, go] = ["__pycache__/begun", "turn", "__pycache__/go"].map(pause);
        let code = format!(
            "srun sh -c '{turn}; echo new > restart' & {begun}; {look}; echo looked; wait; {go}"
        );
        let script = cluster.submit("--checkpoint-every 1h --savepoint-every 1h --wrap", &[&code]);
        let step = step_of(&cluster, "sh");
        // The journal does not follow that directory, so the script's pauses are no looks.
        std::fs::create_dir(scratch.path("__pycache__")).unwrap();
        scratch.write("__pycache__/begun", "");
        script.await_output("looked");
        scratch.write("turn", "");
        step.output();
        kill(script.await_running().ranks[0].pid.unwrap());
        script.until("the loss is known", |job| job.restarts > 0);
        scratch.write("__pycache__/go", "");
        script.wait().assert_failed(status, if status == 0 { "" } else { "restart" });
        assert!(status == 0 || scratch.read("copy") == "old\n");
    }
}
