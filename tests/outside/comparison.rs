//! Running an application under a real MPI, and under cmde with no fault and with two kills.

use crate::Peer;
use crate::support::{Cluster, Running, Scratch, source};

/// Of a relative difference. The order of a reduction may differ from the peer's.
const TOLERANCE: f64 = 1e-9;

pub fn input(name: &str) -> String {
    source(&format!("tests/outside/inputs/{name}"))
}

pub fn agree(ours: &str, theirs: &str) -> bool {
    let (ours, theirs): (Vec<_>, Vec<_>) =
        (ours.split_whitespace().collect(), theirs.split_whitespace().collect());
    let is_close =
        |(ours, theirs): (&&str, &&str)| match (ours.parse::<f64>(), theirs.parse::<f64>()) {
            (Ok(ours), Ok(theirs)) => (ours - theirs).abs() <= TOLERANCE * theirs.abs(),
            _ => ours == theirs,
        };
    ours.len() == theirs.len() && ours.iter().zip(&theirs).all(is_close)
}

pub struct Application<'a> {
    pub command: &'a [&'a str],
    /// Puts its input in a fresh directory.
    pub prepare: fn(&Scratch),
    /// Picks the results out of a line of its output.
    pub result: fn(&str) -> Option<String>,
    /// How many images a rank takes, at ten a second, before each kill. It runs for far longer.
    pub images: u64,
    /// A file that it writes, which is read as though it followed its output.
    pub file: Option<&'a str>,
}

impl Application<'_> {
    pub fn results(&self, run: impl FnOnce(&Scratch) -> String) -> String {
        let scratch = Scratch::new();
        (self.prepare)(&scratch);
        let output = run(&scratch) + &self.file.map(|name| scratch.read(name)).unwrap_or_default();
        let results: Vec<String> = output.lines().filter_map(self.result).collect();
        assert!(!results.is_empty(), "{output}");
        results.join("\n")
    }

    /// Returns those results.
    pub fn gives_the_results_of(&self, peer: Peer) -> String {
        let theirs = self.results(|scratch| peer.run(scratch, "2", self.command));
        let calm = self.results(|scratch| {
            Running::start(&mut scratch.cmde("run -n 2", self.command)).end().output()
        });
        assert!(agree(&calm, &theirs), "{calm}\nwhere {peer:?} gives\n{theirs}");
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

pub fn marked(line: &str) -> Option<String> {
    line.starts_with("result").then(|| line.into())
}

pub fn lammps_table(line: &str) -> Option<String> {
    let words: Vec<&str> = line.split_whitespace().collect();
    (words.len() == 5 && words.iter().all(|word| word.parse::<f64>().is_ok())).then(|| line.into())
}
