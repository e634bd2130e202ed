//! Installed applications give MPICH's results, with no fault and with two kills.

use crate::support::{Cluster, Running, Scratch, source};
use crate::{installed, under_mpich};

/// Of a relative difference. The order of a reduction may differ from MPICH's.
const TOLERANCE: f64 = 1e-9;

fn input(name: &str) -> String {
    source(&format!("tests/outside/inputs/{name}"))
}

fn agree(ours: &str, theirs: &str) -> bool {
    let (ours, theirs): (Vec<_>, Vec<_>) =
        (ours.split_whitespace().collect(), theirs.split_whitespace().collect());
    let is_close =
        |(ours, theirs): (&&str, &&str)| match (ours.parse::<f64>(), theirs.parse::<f64>()) {
            (Ok(ours), Ok(theirs)) => (ours - theirs).abs() <= TOLERANCE * theirs.abs(),
            _ => ours == theirs,
        };
    ours.len() == theirs.len() && ours.iter().zip(&theirs).all(is_close)
}

struct Application<'a> {
    command: &'a [&'a str],
    /// Puts its input in a fresh directory.
    prepare: fn(&Scratch),
    /// Picks the results out of a line of its output.
    result: fn(&str) -> Option<String>,
    /// How many images a rank takes, at ten a second, before each kill. It runs for far longer.
    images: u64,
}

impl Application<'_> {
    fn results(&self, run: impl FnOnce(&Scratch) -> String) -> String {
        let scratch = Scratch::new();
        (self.prepare)(&scratch);
        let output = run(&scratch);
        let results: Vec<String> = output.lines().filter_map(self.result).collect();
        assert!(!results.is_empty(), "{output}");
        results.join("\n")
    }

    /// Returns those results.
    fn gives_mpichs_results(&self, launcher: &str) -> String {
        let theirs = self.results(|scratch| under_mpich(scratch, launcher, "2", self.command));
        let calm = self.results(|scratch| {
            Running::start(&mut scratch.cmde("run -n 2", self.command)).end().output()
        });
        assert!(agree(&calm, &theirs), "{calm}\nwhere MPICH gives\n{theirs}");
        let killed = self.results(|scratch| {
            let cluster = Cluster::start(scratch, "");
            let job = cluster.submit("-n 2 --checkpoint-every 100ms", self.command);
            job.await_images(1, self.images);
            let from_an_image = job.kill_rank(1).image.is_some();
            job.await_images(0, self.images);
            assert!(job.kill_executor_of(0).image.is_some() && from_an_image);
            job.output()
        });
        assert!(agree(&killed, &calm), "{killed}\nwhere no fault gives\n{calm}");
        theirs
    }
}

fn marked(line: &str) -> Option<String> {
    line.starts_with("result").then(|| line.into())
}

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
        result: |line| {
            let words: Vec<&str> = line.split_whitespace().collect();
            (words.len() == 5 && words.iter().all(|word| word.parse::<f64>().is_ok()))
                .then(|| line.into())
        },
        images: 4,
    };
    application.gives_mpichs_results("mpiexec.mpich");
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
    };
    let results = application.gives_mpichs_results("mpiexec.mpich");
    assert!(results.contains("12 tests completed and passed residual checks"), "{results}");
}

fn python_from_conda(script: &str) {
    let command = [&installed("conda/bin/python")[..], &input(script)];
    let application =
        Application { command: &command, prepare: |_| {}, result: marked, images: 10 };
    application.gives_mpichs_results(&installed("conda/bin/mpiexec"));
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
    };
    let theirs = application.gives_mpichs_results("mpiexec.mpich");
    // By then the ranks have agreed on the disk's free space.
    let words =
        "run -n 2 --checkpoint-every 1h --on-divergence fail --chaos kill:rank=1@message=2000";
    let replayed = application.results(|scratch| {
        let ended = Running::start(&mut scratch.cmde(words, application.command)).end();
        assert!(ended.stderr.contains("rank 1 began again"), "{ended:?}");
        ended.output()
    });
    assert!(agree(&replayed, &theirs), "{replayed}\nwhere MPICH gives\n{theirs}");
}
