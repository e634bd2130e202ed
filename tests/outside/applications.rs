//! Installed applications give MPICH's results, with no fault and with two kills.

use crate::comparison::{Application, agree, input, lammps_table, marked};
use crate::support::{Running, Scratch};
use crate::{Peer, installed};

#[test]
fn netpipe_finds_every_message_whole() {
    let ended = Scratch::new().run("run -n 2 NPmpich2 -i -u 300000");
    assert!(ended.stderr.matches("Integrity check passed").count() > 25, "{ended:?}");
    assert!(!ended.stderr.contains("failed") && ended.status == Some(0), "{ended:?}");
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn intels_benchmarks_run_through() {
    for (program, least) in [("IMB-MPI1", 17), ("IMB-NBC", 12), ("IMB-RMA", 17)] {
        let words = ["-iter", "5", "-msglog", "0:17"];
        let scratch = Scratch::new();
        let mut command = scratch.cmde("run -n 2", &[&installed(&format!("intel/bin/{program}"))]);
        let output = Running::start(command.args(words)).end().output();
        assert!(output.matches("# Benchmarking").count() >= least, "{output}");
        assert!(output.contains("All processes entering MPI_Finalize"), "{output}");
    }
}

#[test]
fn lammps() {
    // The command that the wheel installs is a Python script, which runs LAMMPS as its child.
    let (launcher, script) = (installed("venv/bin/lmp"), input("melt.lammps"));
    let application = Application {
        command: &[&launcher, "-log", "none", "-in", &script],
        prepare: |_| {},
        result: lammps_table,
        images: 4,
        file: None,
    };
    application.gives_the_results_of(Peer::Mpich);
}

#[test]
fn scalapack() {
    const PROBLEMS: &str = "'LU'\n'cmde'\n'LU.out'\n6\n3\n301 500 640\n301 500 640\n2\n8 32\n1\n3\n1\n3\n2\n1 2\n2 1\n1.0\nF\n";
    let application = Application {
        command: &["/usr/lib/x86_64-linux-gnu/scalapack/mpich-tests/xdlu"],
        prepare: |scratch| std::fs::write(scratch.path("LU.dat"), PROBLEMS).unwrap(),
        // Without the times.
        result: |line| {
            let words: Vec<&str> = line.split_whitespace().collect();
            let verdict = line
                .starts_with("WALL")
                .then(|| format!("{} {}", words[1..8].join(" "), words[words.len() - 1]));
            verdict.or(line.contains("tests completed").then(|| line.into()))
        },
        images: 2,
        file: None,
    };
    let results = application.gives_the_results_of(Peer::Mpich);
    assert!(results.contains("12 tests completed and passed residual checks"), "{results}");
}

fn python_from_conda(script: &str) {
    let command = [&installed("conda/bin/python")[..], &input(script)];
    let application =
        Application { command: &command, prepare: |_| {}, result: marked, images: 10, file: None };
    application.gives_the_results_of(Peer::Mpich5);
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn petsc() {
    python_from_conda("poisson.py");
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn parallel_h5py() {
    python_from_conda("slabs.py");
}

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn nwchem() {
    let application = Application {
        command: &["nwchem.mpich", &input("water.nw")],
        prepare: |_| {},
        result: |line| {
            (line.trim_start().starts_with("Total") && line.contains("energy")).then(|| line.into())
        },
        images: 5,
        file: None,
    };
    let theirs = application.gives_the_results_of(Peer::Mpich);
    // By then the ranks have agreed on the disk's free space. Rank 0 does not repeat one of its early messages, so it must not go back.
    let words = "run -n 2 --recovery rank --checkpoint-every 1h --on-divergence fail --chaos kill:rank=1@message=2000";
    let replayed = application.results(|scratch| {
        let ended = Running::start(&mut scratch.cmde(words, application.command)).end();
        assert!(ended.stderr.contains("rank 1 began again"), "{ended:?}");
        ended.output()
    });
    assert!(agree(&replayed, &theirs), "{replayed}\nwhere MPICH gives\n{theirs}");
}
