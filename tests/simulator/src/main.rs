//! Runs seeds of the simulator, and prints those that fail.

use std::cell::Cell;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use clap::Parser;
use cmde_simulator::{Marks, Options, Recovery, Trace};

/// Runs cmde's state machines under seeded faults, in virtual time
#[derive(Parser)]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// The job's ranks [default: 2 to 6, by the seed]
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..=4096))]
    ranks: Option<u32>,
    /// auto, rank, executor or job [default: by the seed]
    #[arg(long, value_parser = recovery)]
    recovery: Option<Recovery>,
    /// Whether ranks get direct paths [default: by the seed]
    #[arg(long, value_name = "true|false")]
    paths: Option<bool>,
    /// [default: one for each core]
    #[arg(long)]
    threads: Option<std::num::NonZero<usize>>,
    /// Print every frame and fault
    #[arg(long)]
    trace: bool,
}

fn recovery(word: &str) -> Result<Recovery, &'static str> {
    let settings = [Recovery::Auto, Recovery::Rank, Recovery::Executor, Recovery::Job];
    let is_named = |setting: &Recovery| format!("{setting:?}").eq_ignore_ascii_case(word);
    settings.into_iter().find(is_named).ok_or("choose auto, rank, executor or job")
}

thread_local! {
    /// The one that this thread runs, which an invariant's panic does not know.
    static SEED: Cell<u64> = const { Cell::new(0) };
}

fn main() -> ExitCode {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("seed {} fails with a panic", SEED.get());
        report(panic);
    }));
    let Arguments { seed, count, ranks, recovery, paths, threads, trace } = Arguments::parse();
    let threads = threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
    let (taken, failures, all_marks) =
        (AtomicU64::new(0), AtomicU64::new(0), Mutex::new(Marks::new()));
    let all_hashes = AtomicU64::new(0);
    let work = || {
        while let Some(offset) = Some(taken.fetch_add(1, Relaxed)).filter(|offset| *offset < count)
        {
            let seed = seed.wrapping_add(offset);
            let options =
                Options { ranks, recovery, has_paths: paths, trace, ..Options::default() };
            SEED.set(seed);
            match cmde_simulator::run(seed, options) {
                Ok(Trace { marks, hash }) => {
                    all_hashes.fetch_add(hash, Relaxed);
                    let mut all = all_marks.lock().expect("no holder panics");
                    marks
                        .into_iter()
                        .for_each(|(mark, times)| *all.entry(mark).or_default() += times);
                }
                Err(failure) => {
                    failures.fetch_add(1, Relaxed);
                    println!("{failure}");
                }
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    for (mark, times) in all_marks.into_inner().expect("no holder panics") {
        println!("{times:>10}  {mark}");
    }
    let failures = failures.into_inner();
    println!(
        "{failures} of {count} seeds failed; the traces of the others hash to {:016x}",
        all_hashes.into_inner()
    );
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
