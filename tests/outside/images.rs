//! Images of threaded programs and containers, and in the hands of the real CRIU.

use serde_json::Value;

use crate::support::namespace::Namespace;
use crate::support::ring::{SCENES, end_ring, starts};
use crate::support::{Cluster, Job, Running, Scratch, source};
use crate::{Peer, installed, python};

const PRODUCTS: &str = "ready\n806981 2\n";

fn run(scratch: &Scratch, program: &str, words: &[&str]) -> String {
    Running::start(&mut scratch.command(program, words)).end().output()
}

fn restore_thrice(job: &Job) {
    for round in 0..3 {
        job.await_images(0, 2);
        let recovery = if round == 1 { job.kill_executor_of(0) } else { job.kill_rank(0) };
        assert!(recovery.image.is_some(), "{:#?}", job.status().events);
    }
}

fn products<'a>(cluster: &'a Cluster) -> Job<'a> {
    let words = ["OPENBLAS_NUM_THREADS=2", &python(), &source("tests/outside/inputs/products.py")];
    // A BLAS starts no more threads than the cores that it is pinned to.
    let job =
        cluster.submit("-c 2 -n 1 --checkpoint-every 100ms --cpu-level x86-64-v2 env", &words);
    job.await_output("ready");
    job
}

#[test]
fn openmp_blas_and_fortran_units_survive_with_namespaces_and_without() {
    for namespaces in ["auto", "off"] {
        let mut scratch = Scratch::new();
        scratch.variables.extend([
            ("CMDE_NAMESPACES", namespaces.into()),
            ("OMP_WAIT_POLICY", "passive".into()),
        ]);
        run(
            &scratch,
            "gfortran",
            &["-O2", "-fopenmp", "-o", "units", &source("tests/programs/units.f90")],
        );
        std::fs::create_dir(scratch.path("out")).unwrap();
        let cluster = Cluster::start(&scratch, "--executors 2 --slots 3");
        let (fortran, blas) =
            (cluster.submit("-n 1 --checkpoint-every 100ms ./units", &[]), products(&cluster));
        restore_thrice(&fortran);
        restore_thrice(&blas);
        scratch.go();
        assert_eq!(blas.output(), PRODUCTS);
        let calm = Scratch::new();
        std::fs::create_dir(calm.path("out")).unwrap();
        run(&calm, scratch.path("units").to_str().unwrap(), &[fortran.output().trim()]);
        assert!(scratch.contents("out") == calm.contents("out"));
    }
}

#[test]
fn an_ordinary_user_gets_namespaces_and_does_without_where_they_are_denied() {
    assert!(Scratch::new().for_ordinary_user().has_namespaces());
    let deny = "for kind in user pid; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done; exec \"$@\"";
    let denied = |words: &[&str]| {
        run(
            &Scratch::new(),
            "unshare",
            &[&["-Ur", "sh", "-c", deny, "sh", env!("CARGO_BIN_EXE_cmde")], words].concat(),
        )
    };
    let report = denied(&["doctor"]);
    assert!(
        report.contains("ranks run without") && report.contains("dumped, killed and restored"),
        "{report}"
    );
    assert_eq!(denied(&["run", "-n", "1", "echo", "runs"]), "runs\n");
}

#[test]
fn a_program_in_apptainer_is_restored_in_a_new_container() {
    for namespaces in ["auto", "off"] {
        let mut scratch = Scratch::with_program(SCENES);
        let path = format!("{}:{}", installed("apptainer/bin"), std::env::var("PATH").unwrap());
        scratch.variables.extend([("CMDE_NAMESPACES", namespaces.into()), ("PATH", path.into())]);
        // A container that has this host's programs.
        run(
            &scratch,
            "sh",
            &[
                "-c",
                "mkdir -p box/usr box/etc box/tmp box/proc box/dev box/sys && ln -s usr/bin usr/lib usr/lib64 box",
            ],
        );
        let cluster = Cluster::start(&scratch, "--executors 2");
        let script = "apptainer --silent exec --userns -B /usr box sh -c 'echo in >> log-$CMDE_RANK; ./scenes ring' && echo after >> log-$CMDE_RANK";
        let job = cluster.submit("-n 2 --checkpoint-every 100ms sh -c", &[script]);
        job.await_output("step 10\n");
        restore_thrice(&job);
        end_ring(&job);
        assert_eq!(std::fs::read_to_string(scratch.path("log-0")).unwrap(), "in\nafter\n");
        assert_eq!(starts(&scratch), 1);
    }
}

#[test]
fn a_job_that_names_an_image_runs_and_is_restored_inside_it() {
    // The image has nothing of Open MPI's.
    let mut scratch = Scratch::new();
    Peer::OpenMpi.compile(&scratch, "mpicc", &["-o", "scenes", &source(SCENES), "-lm"]);
    let path = format!("{}:{}", installed("apptainer/bin"), std::env::var("PATH").unwrap());
    scratch.variables.push(("PATH", path.into()));
    let build = r#"
        mkdir -p box/etc box/tmp box/proc box/dev box/sys
        cp -L --parents /bin/sh $(ldd "$0" /bin/sh | grep -o '/lib[^ ]*') box
        echo inside > box/marker
        apptainer --silent build --mksquashfs-args -noD --build-arg bootstrap=localimage --build-arg base=box --build-arg binary="$0" box.sif cmde.def
        apptainer --silent run --userns --unsquash box.sif --version"#;
    // Where root lacks a capability, Apptainer unpacks a file only in a user namespace.
    let host = Namespace::new(&scratch, "--mount", None);
    scratch.write("cmde.def", std::fs::read(source("deploy/apptainer/cmde.def")).unwrap());
    assert_eq!(host.run(build), scratch.run("--version").output());
    let cluster = Cluster::within(&host, "--executors 2");
    for image in ["box", "box.sif"] {
        let script =
            "./scenes ring && read word < /marker && [ ! -e /usr/bin/env ] && echo $word >&2";
        let job = cluster
            .submit(&format!("-n 2 --checkpoint-every 100ms --container {image} sh -c"), &[script]);
        job.await_output("step 10\n");
        restore_thrice(&job);
        end_ring(&job);
        assert_eq!(job.logs().stderr, "inside\ninside\n");
        std::fs::remove_file(scratch.path("go")).unwrap();
    }
    assert_eq!(starts(&scratch), 2);
    let names = scratch.path("").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().starts_with("rootfs")).count(), 0);
    cluster.run("submit --container missing.sif true").assert_failed(2, "missing.sif");
}

/// Returns what the job prints after its image, when CRIU runs it.
fn finish_under_criu(job: &Job) -> String {
    let (cluster, scratch) = (job.cluster, job.cluster.scratch);
    job.await_images(0, 2);
    cluster.run("image export 1 --rank 0 --format criu exported").output();
    cluster.run("cancel 1").output();
    job.wait();
    let names: Vec<_> = scratch
        .contents("exported")
        .into_keys()
        .filter(|name| name.extension().is_some() && !name.ends_with("pages-1.img"))
        .collect();
    for name in names.iter().map(|name| format!("exported/{}", name.display())) {
        let decoded: Value = serde_json::from_str(&run(
            scratch,
            &installed("criu/bin/crit"),
            &["decode", "-i", &name],
        ))
        .unwrap();
        assert!(decoded["entries"].is_array() && decoded["magic"].is_string(), "{name}");
    }
    scratch.go();
    // Its ids are free in a namespace of its own.
    run(
        scratch,
        "unshare",
        &[
            "--pid",
            "--fork",
            "--mount-proc",
            &installed("criu/bin/criu"),
            "restore",
            "-D",
            "exported",
        ],
    );
    assert_eq!(std::fs::read_to_string(scratch.path("exported/stderr")).unwrap(), "");
    std::fs::read_to_string(scratch.path("exported/stdout")).unwrap()
}

#[test]
fn criu_restores_a_c_task() {
    let scratch = Scratch::with_program("benches/resident.c");
    let cluster = Cluster::start(&scratch, "--executors 1");
    let job = cluster.submit("-n 1 --checkpoint-every 100ms ./resident 8", &[]);
    job.await_output("ready");
    assert_eq!(finish_under_criu(&job), "the sum is right\n");
}

#[test]
fn criu_restores_a_numpy_task() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1 --slots 2");
    assert_eq!(finish_under_criu(&products(&cluster)), PRODUCTS.strip_prefix("ready\n").unwrap());
}
