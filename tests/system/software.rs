//! Libraries and steps on confined executors, which see nothing of the submitter's files.

use crate::support::{Cluster, Running, Scratch};

#[test]
fn a_program_takes_its_libraries_along_or_is_refused() {
    let scratch = Scratch::new();
    scratch.write("inner.c", "int inner(void) { return 42; }");
    scratch.write("outer.c", "int inner(void); int outer(void) { return inner(); }");
    scratch.write(
        "main.c",
        "#include <stdio.h>\nint outer(void); int main(void) { printf(\"%d\\n\", outer()); }",
    );
    let build = "mkdir lib; cc -shared -fPIC inner.c -o lib/libinner.so && cc -shared -fPIC outer.c -o lib/libouter.so -Llib -linner -Wl,-rpath,$PWD/lib && cc main.c -o main -Llib -louter -Wl,-rpath,$PWD/lib";
    Running::start(&mut scratch.command("sh", &["-c", build])).end().output();
    let cluster = Cluster::open(&scratch, "");
    let _executor = cluster.join("executor --slots 2");
    assert_eq!(cluster.submit("--scratch /tmp ./main", &[]).output(), "42\n");
    assert_eq!(cluster.submit("--scratch /tmp -n 2 --wrap", &["srun ./main"]).output(), "42\n42\n");
    std::fs::remove_file(scratch.path("lib/libinner.so")).unwrap();
    cluster.run("submit --scratch /tmp ./main").assert_failed(2, "needs libinner.so");
}

#[test]
fn a_confined_script_shares_its_directory_with_its_steps_through_kills() {
    let scratch = Scratch::new();
    scratch.write("named", "named\n");
    scratch.write("more/data", "more\n");
    let cluster = Cluster::open(&scratch, "");
    let _executors = [(); 2].map(|()| cluster.join("executor --slots 1"));
    let code = r#"echo x > /dev/shm/own; rm /dev/shm/own; mkdir out; echo own > in
srun sh -c 'cat in named m*/* > out/$SLURM_PROCID; rm in'; ls; cat out/* > all; echo stepped; sleep 2"#;
    let script = cluster.submit("--scratch /tmp -n 2 --inputs more --wrap", &[code]);
    script.await_output("stepped");
    script.kill_rank(0);
    assert_eq!(script.output(), "more\nnamed\nout\nstepped\n");
    assert_eq!(scratch.read("all"), "own\nnamed\nmore\n".repeat(2));
    assert_eq!(cluster.status("").jobs.len(), 2);
}

#[test]
fn a_steps_files_come_back_in_place_and_a_conflict_fails_the_job() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let code = r#"exec 3>> log; srun sh -c 'echo step >> log'; echo script >&3
srun sh -c "echo step > both; echo begun; until [ -e $1 ]; do sleep 0.02; done" | { read begun; echo script > both; : > $1; }"#;
    scratch.write("job.sh", code);
    let script = cluster.submit("--files private job.sh", &[scratch.path("go").to_str().unwrap()]);
    script.wait().assert_failed(125, "has changed both in one private directory");
    cluster.run(&format!("fetch --partial {}", script.id)).output();
    assert_eq!(
        ["log", "both", "both.3"].map(|name| scratch.read(name)),
        ["step\nscript\n", "script\n", "step\n"]
    );
}

#[test]
fn ranks_of_a_step_may_differ_only_in_their_temporary_files() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let code = "srun sh -c 'echo $SLURM_PROCID > $TMPDIR/own; echo alike > same'; cat same; srun sh -c 'echo $SLURM_PROCID >> all'; echo on";
    let script = cluster.submit("--files private -n 2 --wrap", &[code]);
    script.wait().assert_failed(125, "has changed all in one private directory");
    assert_eq!(script.logs().stdout, "alike\n");
    cluster.run(&format!("fetch --partial {}", script.id)).output();
    assert_eq!(["all", "all.3.1"].map(|name| scratch.read(name)), ["0\n", "1\n"]);
}

#[test]
fn mpi_io_reads_what_the_first_rank_has_written_and_refuses_what_another_has() {
    let scratch = Scratch::with_program("tests/programs/rewritten.c");
    let cluster = Cluster::start(&scratch, "--executors 2");
    scratch.write("data", "old");
    cluster.run("run --files private -n 2 ./rewritten data 1").assert_failed(125, "does not see");
    scratch.write("data", "old");
    assert_eq!(cluster.run("run --files private -n 2 ./rewritten data 0").output(), "new\nnew\n");
}
