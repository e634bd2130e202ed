//! `cargo test --test histories -- --seeds 0..2000`: generated programs of file operations, under
//! real kills. Each must leave the files and the output that it leaves with no fault.

mod faults;
mod outcome;
mod program;
#[path = "../support/mod.rs"]
mod support;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use clap::Parser;
use cmde_protocol::status::{EventKind, JobStatus};
use faults::Faults;
use outcome::Outcome;
use program::{OUTSIDE_LOG, Program};
use rand::SeedableRng;
use rand_pcg::Pcg64;
use support::appender::Appender;
use support::{Cluster, Ended, Running, Scratch};

/// A run takes about a second. This only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

/// Each has a rare turn, such as a hard link or an open MPI file that loses its name.
const HARD_SEEDS: [u64; 7] = [119, 160, 309, 420, 528, 561, 672];

#[derive(Parser)]
struct Arguments {
    /// A seed fixes the program and the kills, though not the moments at which images are taken
    #[arg(long, value_name = "A..B", value_parser = range)]
    seeds: Option<Range<u64>>,
    #[arg(long, value_name = "N", conflicts_with = "seeds")]
    seed: Option<u64>,
    /// Leave the seed's directory behind, with both runs' files
    #[arg(long, requires = "seed")]
    keep: bool,
    /// How many seeds run at once
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
    jobs: u32,
    /// Give one line for each failure, and not its program
    #[arg(long)]
    brief: bool,
    /// Inject nothing, to check that the programs are determinate and that watching changes nothing
    #[arg(long)]
    no_faults: bool,
}

fn range(text: &str) -> Result<Range<u64>, &'static str> {
    let ends = text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    ends.filter(|seeds| !seeds.is_empty()).ok_or("write the seeds as in 0..2000")
}

/// What the seeds that passed have gone through.
#[derive(Default)]
struct Tally {
    kills: usize,
    restores_from_images: usize,
    new_attempts: u32,
    rightly_refused: usize,
    failed: Vec<u64>,
}

struct Bench<'a> {
    arguments: &'a Arguments,
    interpreter: String,
    /// Runs the programs with no fault, which saves starting a cluster for each.
    calm_cluster: String,
    tally: Mutex<Tally>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let chosen = arguments.seed.map(|seed| seed..seed + 1).or(arguments.seeds.clone());
    let seeds = chosen.map_or_else(|| (0..64).chain(HARD_SEEDS).collect(), Vec::from_iter);
    let home = Scratch::with_program("tests/histories/interpreter.c");
    let shape = format!("--executors 1 --slots {} --page off", 4 * arguments.jobs);
    let _cluster = Cluster::start(&home, &shape);
    let bench = Bench {
        arguments: &arguments,
        interpreter: home.path("interpreter").display().to_string(),
        calm_cluster: home.path("cluster").display().to_string(),
        tally: Mutex::default(),
    };
    let (began, waiting) = (Instant::now(), Mutex::new(seeds.iter().copied()));
    let next = || waiting.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..arguments.jobs {
            scope.spawn(|| std::iter::from_fn(next).for_each(|seed| bench.try_seed(seed)));
        }
    });

    let mut tally = bench.tally.into_inner().unwrap();
    tally.failed.sort();
    println!(
        "{} seeds in {} s. Those that passed had {} kills, {} restores from an image and {} \
         new attempts, and {} rightly ended with 125.",
        seeds.len(),
        began.elapsed().as_secs(),
        tally.kills,
        tally.restores_from_images,
        tally.new_attempts,
        tally.rightly_refused,
    );
    if tally.failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("{} failed: {:?}. Try one with --seed N --keep.", tally.failed.len(), tally.failed);
    ExitCode::FAILURE
}

impl Bench<'_> {
    fn try_seed(&self, seed: u64) {
        let mut random = Pcg64::seed_from_u64(seed);
        let program = Program::draw(&mut random);
        let faults = Faults::draw(&program, &mut random);
        let scratch = Scratch::new();
        let verdict = catch_unwind(AssertUnwindSafe(|| self.check(&scratch, &program, &faults)));
        let verdict = verdict.unwrap_or(Err("a run hung, or its files cannot be read".into()));
        let story = format!("cmde run -n {} {}\n{program}", program.ranks, faults.options);
        match &verdict {
            Err(cause) if self.arguments.brief => {
                println!("seed {seed} FAILED: {}", cause.lines().next().unwrap_or_default());
            }
            Err(cause) => println!("\nseed {seed}: {story}seed {seed} FAILED: {cause}"),
            Ok(()) if self.arguments.keep => println!("seed {seed}: {story}"),
            Ok(()) => {}
        }
        self.tally.lock().unwrap().failed.extend(verdict.is_err().then_some(seed));
        if self.arguments.keep {
            println!("its files are in {}", scratch.keep().display());
        }
    }

    /// Runs the program in the directory `name`, which has been prepared.
    fn run(&self, scratch: &Scratch, program: &Program, name: &str, options: &str) -> Ended {
        let pace = if name == "calm" { "0" } else { "1" };
        let words = format!("run -n {} {options}", program.ranks);
        let mut command = scratch.cmde(&words, &[&self.interpreter, "script", name, pace]);
        let ended = Running::start(&mut command).end_within(PATIENCE);
        scratch.write(&format!("{name}.out"), &ended.stdout);
        scratch.write(&format!("{name}.err"), &ended.stderr);
        ended
    }

    fn check(&self, scratch: &Scratch, program: &Program, faults: &Faults) -> Result<(), String> {
        scratch.write("script", &program.script);
        for name in ["calm", "killed"] {
            program.prepare(&scratch.path(name));
        }
        let options = format!("--no-journal --cluster {}", self.calm_cluster);
        let calm = self.run(scratch, program, "calm", &options);
        if calm.status != Some(0) || calm.stdout.is_empty() {
            return Err(format!("the run with no fault gave {:?}\n{}", calm.status, calm.stderr));
        }

        let appender = program.outsider.map(|outsider| {
            let (log, delay) = (scratch.path("killed").join(OUTSIDE_LOG), outsider.begins_ms);
            Appender::start(log, Duration::from_millis(delay), outsider.stays_open)
        });
        let options = match faults.options.split_once("--chaos ") {
            Some((saving, _)) if self.arguments.no_faults => saving,
            _ => &faults.options,
        };
        let killed = self.run(scratch, program, "killed", &format!("--report job.json {options}"));
        let mut wrongs = Vec::from_iter(appender.and_then(|appender| appender.stop().err()));

        let is_rightly_refused = program.is_unrepeatable
            && killed.status == Some(125)
            && killed.stderr.contains(OUTSIDE_LOG);
        if killed.status == Some(0) {
            let expected = Outcome::read(&scratch.path("calm"), &calm.stdout);
            let found = Outcome::read(&scratch.path("killed"), &killed.stdout);
            wrongs.extend(found.differences(&expected));
        } else if !is_rightly_refused {
            let last_words = killed.stderr.lines().last().unwrap_or_default();
            wrongs.push(format!("it ended with {:?}: {last_words}", killed.status));
        }
        let job: JobStatus = serde_json::from_str(&scratch.read("job.json"))
            .map_err(|_| format!("{}\nit left no report:\n{}", wrongs.join("\n"), killed.stderr))?;
        let count = |kind| job.events.iter().filter(|event| event.kind == kind).count();
        if !self.arguments.no_faults && (count(EventKind::FaultInjected) == 0 || job.restarts == 0)
        {
            wrongs.push("no kill struck".into());
        }
        let must_stay = faults.kill_only_ranks && program.ranks_are_independent();
        if job.attempt > 1 && (must_stay || self.arguments.no_faults) {
            wrongs.push("all ranks went back, and nothing called for that".into());
        }
        if !wrongs.is_empty() {
            return Err(format!("{}\ncmde said:\n{}", wrongs.join("\n"), killed.stderr));
        }

        let mut tally = self.tally.lock().unwrap();
        tally.kills += count(EventKind::FaultInjected);
        tally.restores_from_images += job.events.iter().filter(|one| one.image.is_some()).count();
        tally.new_attempts += job.attempt - 1;
        tally.rightly_refused += usize::from(is_rightly_refused);
        Ok(())
    }
}
