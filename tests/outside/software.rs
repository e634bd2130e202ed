//! Python's environments on confined executors, which see nothing of the submitter's files.

use crate::support::{Cluster, Job, Running, Scratch, source};
use crate::{installed, succeeds};

fn submit<'a>(cluster: &'a Cluster, environment: &str, words: &str) -> Job<'a> {
    let path = format!("{environment}/bin:/usr/bin:/bin");
    cluster.job(
        Running::start(
            cluster.command(&format!("submit --scratch /tmp {words}"), &[]).env("PATH", path),
        )
        .end()
        .output(),
    )
}

fn bytes_under(scratch: &Scratch, directory: &str) -> u64 {
    let entries = walkdir::WalkDir::new(scratch.path(directory)).into_iter().flatten();
    entries.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
}

#[test]
fn a_venv_of_40_000_files_travels_once_and_nothing_of_it_comes_back() {
    let (scratch, elsewhere) = (Scratch::new(), Scratch::new());
    let make = r#""$0" -m venv --without-pip venv; cd venv/lib/*/site-packages; cp -r "${0%/bin/*}"/lib/*/site-packages/{numpy,numpy.libs,mpi4py} .
mkdir many; cd many; seq -f 'm%g.py' 40000 | xargs touch"#;
    succeeds(&elsewhere, "bash", &["-ec", make, &crate::python()]);
    let program = "import multiprocessing, numpy, many.m40000\nwith multiprocessing.Pool(2) as pool: part = sum(pool.map(abs, range(-4, 0)))\n\
        from mpi4py import MPI\nimport helper\nall = MPI.COMM_WORLD.allreduce(numpy.int64(part))\nif MPI.COMM_WORLD.rank == 0: print(all, file=open('sum', 'w'))";
    scratch.write("job.py", program);
    scratch.write("helper.py", "");
    let cluster = Cluster::open(&scratch, "");
    let _executor = cluster.join("executor --slots 2");
    let run = || {
        submit(
            &cluster,
            elsewhere.path("venv").to_str().unwrap(),
            "-n 2 --checkpoint-every 1h --savepoint-every 1h --inputs helper.py python job.py",
        )
        .output();
        bytes_under(&scratch, "cluster")
    };
    let (first, second) = (run(), run());
    assert!(first > 50 << 20 && second < first + (8 << 20), "{first} {second}");
    let mut names = Vec::from_iter(
        scratch.path("").read_dir().unwrap().map(|entry| entry.unwrap().file_name()),
    );
    names.sort();
    assert_eq!(names, ["cluster", "helper.py", "job.py", "sum"]);
    assert_eq!(scratch.read("sum"), "20\n");
}

#[test]
fn parallel_hdf5_from_two_confined_executors_comes_back_as_one_file_through_kills() {
    let (scratch, python) = (Scratch::new(), installed("openmpi5/bin/python"));
    // HDF5 writes these slabs a number at a time, and each write is a round trip.
    let program = std::fs::read_to_string(source("tests/outside/inputs/slabs.py")).unwrap();
    scratch.write("slabs.py", program.replace("150, 96", "12, 32"));
    let expected =
        Running::start(&mut scratch.cmde("run -n 2", &[&python, "slabs.py"])).end().output();
    std::fs::remove_file(scratch.path("slabs.h5")).unwrap();
    let cluster = Cluster::open(&scratch, "--allow-chaos");
    let _executors = [(); 2].map(|()| cluster.join("executor --slots 1"));
    let job = submit(
        &cluster,
        &installed("openmpi5"),
        "-n 2 --checkpoint-every 500ms --chaos kill:rank=0@message=3000,kill:rank=1@message=4000 python slabs.py",
    );
    job.wait().output();
    assert_eq!((job.logs().stdout, job.status().restarts), (expected.clone(), 2));
    let digest = "import h5py, hashlib; f = h5py.File('slabs.h5'); print(hashlib.sha256(b''.join(f[n][:].tobytes() for n in ['total'] + [f'steps/{s}' for s in range(12)])).hexdigest())";
    let read =
        Running::start(&mut scratch.cmde("run -n 1", &[&python, "-c", digest])).end().output();
    assert!(expected.ends_with(&format!(" {read}")), "{expected} {read}");
}
