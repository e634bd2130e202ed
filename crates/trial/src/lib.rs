//! Runs a program with no fault, then under seeded faults, and finds what has differed. [`probes`] try
//! the machine itself.

mod bench;
mod comparison;
pub mod demo;
pub mod probes;

use std::path::PathBuf;

use anyhow::{Result, bail};
use bench::{Bench, Run};
use clap::{Args, value_parser};
use cmde_batch::job::JobOptions;
use cmde_batch::job::faults::scenario;
use cmde_client::outcome::{failure, usage};
use cmde_client::progress;
use cmde_protocol::Role;
use cmde_protocol::array::task_seed;
use cmde_protocol::chaos::{Fault, FaultKind, Target};
use cmde_protocol::job::{JobSpec, exit_status};
use cmde_web::view::timeline::Cost;
use comparison::Comparison;
use serde::Serialize;

/// With the default faults, a short run has so many images, so that there are some to go back to.
const IMAGES: u64 = 10;
const SHORTEST_INTERVAL_MS: u64 = 100;

#[derive(Args)]
pub struct Arguments {
    /// How many runs have faults; each has the next --chaos-seed
    #[arg(long, value_name = "K", default_value_t = 5, value_parser = value_parser!(u32).range(1..=10_000))]
    runs: u32,
    /// Spread the ranks over this many executors
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..=256))]
    executors: u32,
    /// Leave lines with this text out of the comparison, in output and files; may be repeated
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    ignore_lines: Vec<String>,
    /// Count it as a difference if several ranks' lines come in another order
    #[arg(long)]
    same_order: bool,
    /// Print the table's figures as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub job: JobOptions,
}

/// Scripts depend on these field names, and on those of the next.
#[derive(Serialize)]
pub struct Findings {
    pub same: bool,
    pub fault_free_ms: u64,
    pub files_compared: usize,
    pub runs: Vec<Finding>,
    /// If a run differs, the directory with both results.
    #[serde(skip)]
    pub kept: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Finding {
    pub seed: u64,
    pub same: bool,
    /// The result is the same but for the order of its lines.
    pub reordered: bool,
    pub difference: Option<String>,
    pub run_ms: u64,
    pub slowdown: f64,
    pub faults: Vec<Cost>,
}

/// `spec` is the job of the `arguments`. If `interruption` completes, that is the status of the error.
pub async fn run(
    arguments: &Arguments,
    spec: &JobSpec,
    interruption: impl Future<Output = i32> + 'static,
) -> Result<Findings> {
    let comparison = Comparison::new(spec, arguments.ignore_lines.clone(), arguments.same_order)?;
    let mut bench = Bench::new(&arguments.job, spec, arguments.executors, interruption)?;
    let findings = investigate(arguments, spec, &comparison, &mut bench).await;
    progress::clear();
    let findings = findings.map_err(|error| arguments.job.scenario.locate(error))?;
    if findings.same && findings.runs.iter().all(|run| run.faults.is_empty()) {
        bail!(
            "no fault has struck, so nothing is shown: make the run longer, or choose other faults"
        );
    }
    Ok(Findings { kept: (!findings.same).then(|| bench.keep()), ..findings })
}

async fn investigate(
    arguments: &Arguments,
    spec: &JobSpec,
    comparison: &Comparison,
    bench: &mut Bench,
) -> Result<Findings> {
    progress::show("the run with no fault");
    let calm_spec = JobSpec { chaos: Vec::new(), ..spec.clone() };
    let calm = bench.run(calm_spec, &spec.chaos, "fault-free".into()).await?;
    if let Some(cause) = calm.failure() {
        return Err(failure(exit_status::GAVE_UP, format!("with no fault, {cause}")));
    }
    for pattern in &spec.outputs {
        let patterns = cmde_staging::Patterns::new(std::slice::from_ref(pattern))?;
        if patterns.find(&calm.directory.join(bench::FILES))?.is_empty() {
            let cause = format!("the run has made no file that matches {pattern}: mend --outputs");
            return Err(usage(cause));
        }
    }
    let files_compared = comparison.count_files(&calm)?;
    let (mut runs, mut all_same) = (Vec::new(), true);
    for number in 0..arguments.runs {
        let bar = cmde_client::summary::bar(number.into(), arguments.runs.into());
        progress::show(&format!("{bar} run {} of {}", number + 1, arguments.runs));
        let seed = spec.chaos_seed.wrapping_add(number.into());
        let mut spec = JobSpec { chaos_seed: seed, ..spec.clone() };
        if spec.chaos.is_empty() && !arguments.job.scenario.is_given() {
            spec.chaos = usual_faults(seed, calm.run_ms, spec.channel_copies);
            spec.checkpoint_every_ms
                .get_or_insert((calm.run_ms / IMAGES).max(SHORTEST_INTERVAL_MS));
        }
        let every = spec
            .checkpoint_every_ms
            .map_or(String::new(), |ms| format!(" --checkpoint-every {ms}ms"));
        let remark =
            format!("# cmde run -n {} --executors {}{every}\n", spec.ranks, arguments.executors);
        let run = bench.run(spec, &[], format!("seed-{seed}")).await?;
        let difference = run
            .failure()
            .map_or_else(|| comparison.difference(&calm, &run), |cause| Ok(Some(cause)))?;
        let same = difference.is_none();
        let reordered = same && !comparison.is_in_order(&calm, &run);
        let Run { run_ms, faults, directory, .. } = run;
        // The first run that differs is enough to look at.
        if !same && std::mem::take(&mut all_same) {
            let text = remark + &scenario(faults.iter().map(|cost| &cost.fault));
            std::fs::write(directory.join("faults.scenario"), text)?;
        } else {
            let _ = std::fs::remove_dir_all(directory);
        }
        let slowdown = run_ms as f64 / calm.run_ms.max(1) as f64;
        runs.push(Finding { seed, same, reordered, difference, run_ms, slowdown, faults });
    }
    Ok(Findings { same: all_same, fault_free_ms: calm.run_ms, files_compared, runs, kept: None })
}

/// Each fault strikes at a time of its own in the first three quarters of the run.
fn usual_faults(seed: u64, run_ms: u64, channel_copies: u32) -> Vec<Fault> {
    let servers = (channel_copies > 1).then_some(Target::Any(Role::ChannelMemory));
    let targets = [Target::Rank(None), Target::Any(Role::Executor)].into_iter().chain(servers);
    let at_ms = |number| run_ms * (100 + u64::from(task_seed(seed, number)) % 650) / 1_000;
    let kill = |(number, target)| Fault::at(at_ms(number), FaultKind::Kill, vec![target]);
    (0..).zip(targets).map(kill).collect()
}
