//! Scripts that were written for Slurm and PBS.

use cmde_protocol::status::JobStatus;

use crate::support::{Cluster, Ended, Job, Scratch, kill, wait_for};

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
srun -n 5 true 2>/dev/null || echo $SLURM_JOB_ID has no room >&2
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
    cluster.run("local stop --grace 0s cluster").output();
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

/// The script does `before`, starts a step, and does `beside` while that runs. The step then does `deed`,
/// and the script is killed when both are over. It has images only if it `is_saved`.
fn kill_after_a_step(
    scratch: &Scratch,
    is_saved: bool,
    [before, beside, deed]: [&str; 3],
) -> Ended {
    let cluster = Cluster::start(scratch, "--executors 1");
    scratch.write("old", "old\n");
    // The journal does not follow this directory, so the pauses are no looks.
    std::fs::create_dir(scratch.path("__pycache__")).unwrap();
    let [begun, turn, go] = ["begun", "turn", "go"]
        .map(|name| format!("until [ -e __pycache__/{name} ]; do sleep 0.02; done"));
    // No image can hold a connected socket.
    let socket = if is_saved { ":" } else { "exec 9<> /dev/udp/127.0.0.1/9" };
    let code = format!(
        "#!/bin/bash\n{before}\nsrun sh -c ': > __pycache__/begun; {turn}; {deed}' &\n{begun}; {socket}; {beside}; echo done; wait; {go}"
    );
    scratch.write("job.sh", code);
    let script = cluster.submit("--checkpoint-every 1h --savepoint-every 1h job.sh", &[]);
    script.await_output("done");
    scratch.write("__pycache__/turn", "");
    step_of(&cluster, "sh").output();
    if is_saved {
        let changed = scratch.path("copy").metadata().unwrap().modified().unwrap();
        let changed_ms = changed.duration_since(std::time::UNIX_EPOCH).unwrap().as_millis() as u64;
        script.until("an image follows the change", |job| job.ranks[0].image_ms > Some(changed_ms));
    }
    kill(script.await_running().ranks[0].pid.unwrap());
    script.until("the loss is known", |job| job.restarts > 0);
    scratch.write("__pycache__/go", "");
    script.wait()
}

#[test]
fn a_script_with_no_image_does_not_act_twice_beside_a_step() {
    for (scenes, name, contents) in [
        (["", "cp old copy", "echo new > old"], "copy", "old\n"),
        (["cp old state", "cp state copy", "echo new > state"], "state", "new\n"),
        (["", "chmod g+w old; cp old copy", "echo new > old"], "copy", "old\n"),
        (
            ["ln -s old latest", "cp latest copy", "echo new > new; ln -sfn new latest"],
            "copy",
            "old\n",
        ),
        (["exec 3< old", "cat <&3 > copy", "echo new > old"], "copy", "old\n"),
        (["", "cp old state; cp state copy", "echo new >> state"], "copy", "old\n"),
        (["", "echo own >> old; cp old copy", "echo new >> old"], "copy", "old\nown\n"),
        (["", ": > state; cat state > copy", "echo new >> state"], "copy", ""),
        (["", "echo a >> old; stat -c %s old > copy", "echo new >> old"], "copy", "6\n"),
        (["", "echo a >> old; cat old > copy; mv old t", "echo new >> t"], "copy", "old\na\n"),
        (["", "exec 3<> state; cat <&3 > copy", "echo new >> state"], "copy", ""),
        (["", "cp old state", "echo new > state"], "state", "new\n"),
        (["", "echo pay > task", "cat task >> ledger; rm task"], "ledger", "pay\n"),
    ] {
        let scratch = Scratch::new();
        kill_after_a_step(&scratch, false, scenes).assert_failed(125, "would be wrong");
        assert_eq!(scratch.read(name), contents, "{scenes:?}");
    }
}

#[test]
fn a_script_goes_on_beside_a_step_that_cannot_tell_its_replay_from_its_first_run() {
    for (is_saved, beside) in [
        (false, "cat old > /dev/null"),
        (false, "mkdir d; echo x > d/f; mv d e; cat e/f > copy"),
        (false, "echo own >> log; cat log > copy; echo more >> log"),
        (false, "truncate -s 1M holes; ls -l holes > copy; truncate -s 2M holes; echo >> copy"),
        (true, "read line < old; echo $line >> copy"),
    ] {
        let scratch = Scratch::new();
        let ended = kill_after_a_step(&scratch, is_saved, ["", beside, "echo new > old"]);
        assert_eq!(ended.status, Some(0), "{beside}: {ended:?}");
        assert!(!is_saved || scratch.read("copy") == "old\n");
    }
}

#[test]
fn a_script_with_no_image_goes_on_after_a_step_has_appended_to_its_log() {
    let (scratch, beside) = (Scratch::new(), "grep -q own old || echo own >> old");
    let ended = kill_after_a_step(&scratch, false, ["", beside, "echo new >> old"]);
    assert_eq!((ended.status, &*scratch.read("old")), (Some(0), "old\nown\nnew\n"), "{ended:?}");
}

#[test]
fn a_script_fails_if_the_output_of_a_step_that_it_needs_again_is_lost() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let code = "srun seq 200000 > out; echo done; until [ -e go ]; do sleep 0.02; done";
    scratch.write("job.sh", format!("#!/bin/bash\nexec 9<> /dev/udp/127.0.0.1/9\n{code}"));
    let script = cluster.submit("job.sh", &[]);
    script.await_output("done");
    cluster.run("local stop --grace 0s cluster").output();
    std::fs::remove_dir_all(scratch.path("cluster/state.db-output")).unwrap();
    scratch.run("backup backup --state cluster").assert_failed(0, "the output of job 2");
    scratch.go();
    cluster.run("local start cluster").output();
    script.wait().assert_failed(125, "has lost some of the output");
}

#[test]
fn a_replayed_script_does_not_cancel_the_job_that_it_has_yet_to_submit_again() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    // With a socket it has no image, and so replays from its start.
    let code = "#!/bin/bash\nexec 9<> /dev/udp/127.0.0.1/9\nscancel -n next; sbatch -H -J next --wrap true > /dev/null; squeue -h -n next -o %j; until [ -e go ]; do sleep 0.02; done";
    scratch.write("job.sh", code);
    let script = cluster.submit("job.sh", &[]);
    script.await_output("next");
    script.kill_rank(0);
    scratch.go();
    assert_eq!(script.output(), "next\n");
    assert_eq!(cluster.job(2).status().exit_code, None);
}
