//! The time that programs take to finish while their ranks are killed.

use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::contest::{Short, alternate, heading};
use crate::launch::{ALONE, Bench, CMDE, Mpi, Timer, finish};
use crate::plot::Plot;
use crate::support::source;

/// A run that has not finished by then is given up.
const PATIENCE: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(5);

/// A command that takes about so long on this machine, with no fault.
fn laplace_for(bench: &Bench, mpi: Mpi, seconds: f64) -> String {
    const TRIAL: f64 = 10_000.0;
    let [trial] =
        alternate(3, [()], |()| finish(bench.command(mpi, 2, &format!("./laplace 801 {TRIAL}"))).1);
    format!("./laplace 801 {:.0}", TRIAL * seconds / trial.median())
}

pub fn steady_kills(bench: &Bench) {
    const TRIAL: u32 = 400;
    // The difference leaves the job's start out.
    let [short, long] =
        alternate(3, [TRIAL / 8, TRIAL], |&steps| bench.lammps("./lmp", CMDE, steps).1);
    let steps = (0.875 * f64::from(TRIAL) * 30.0 / (long.median() - short.median())) as u32;
    heading("Work | With kills | With none | Ratio");
    let (mut timer, entrants) = (Timer::default(), [Mpi::Cmde("--chaos kill:rank/every=3s"), CMDE]);
    let [killed, calm] =
        alternate(3, entrants, |&mpi| timer.check(bench.lammps("./lmp", mpi, steps)));
    println!(
        "| LAMMPS, a rank killed every 3 s (s) | {killed} | {calm} | {} |",
        killed.over(&calm)
    );
}

pub fn lone_kills(bench: &Bench) {
    let (words, mut timer) = (laplace_for(bench, ALONE, 30.0), Timer::default());
    let entrants = [Mpi::Cmde("--recovery rank --chaos kill:rank/every=3s"), ALONE];
    let [killed, calm] = alternate(3, entrants, |&mpi| timer.time(bench.command(mpi, 2, &words)));
    heading("Work | With kills | With none | Ratio");
    let work = "Laplace under `--recovery rank`, a rank killed every 3 s (s)";
    println!("| {work} | {killed} | {calm} | {} |", killed.over(&calm));
}

/// A program that does not repeat itself, so that all its ranks go back at each kill.
pub fn hybrid_kills(bench: &Bench) {
    const TRIAL: usize = 400;
    let path = source("benches/peers/hybrid.c");
    finish(bench.scratch.cmde("cc -O2 -fopenmp -o hybrid", &[&path, "-lm"]));
    let time = |mpi, steps: usize| {
        let mut command = bench.command(mpi, 2, &format!("./hybrid {steps}"));
        command.env("OMP_WAIT_POLICY", "passive");
        let (output, seconds) = finish(command);
        let numbers = output.lines().map(|line| line.split(' ').nth(1)?.parse().ok());
        assert!(numbers.eq((0..steps).map(Some)), "{output}");
        seconds
    };
    // The difference leaves the job's start out.
    let [short, long] = alternate(3, [TRIAL / 4, TRIAL], |&steps| time(CMDE, steps));
    let steps = (0.75 * TRIAL as f64 * 30.0 / (long.median() - short.median())) as usize;
    let entrants = [Mpi::Cmde("--chaos kill:rank/every=3s"), CMDE];
    let [killed, calm] = alternate(3, entrants, |&mpi| time(mpi, steps));
    heading("Work | With kills | With none | Ratio");
    println!(
        "| OpenMP sums, a rank killed every 3 s (s) | {killed} | {calm} | {} |",
        killed.over(&calm)
    );
}

/// Kills a rank at random times, and starts the job again whenever it fails. A kill that finds no
/// rank running is lost. Returns `None` after [`PATIENCE`].
fn survive(
    bench: &Bench,
    mpi: Mpi,
    words: &str,
    mean_gap: f64,
    seed: u64,
) -> Option<(String, f64)> {
    let (mut random, mut victims) =
        (rand_pcg::Pcg64::seed_from_u64(seed), rand_pcg::Pcg64::seed_from_u64(!seed));
    let mut gap = || -mean_gap * (1.0 - random.random::<f64>()).ln();
    let (began, mut due) = (Instant::now(), gap());
    while began.elapsed() < PATIENCE {
        let mut command = bench.command(mpi, 2, words);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        while child.try_wait().unwrap().is_none() {
            std::thread::sleep(POLL);
            if began.elapsed().as_secs_f64() >= due {
                due += gap();
                let is_a_rank = |pid: &u32| {
                    std::fs::read_to_string(format!("/proc/{pid}/comm"))
                        .is_ok_and(|name| name == "laplace\n")
                };
                let ranks: Vec<u32> =
                    bench.scratch.processes().into_iter().filter(is_a_rank).collect();
                // It may have ended by now.
                ranks
                    .choose(&mut victims)
                    .inspect(|&&pid| _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL));
            }
        }
        let ended = child.wait_with_output().unwrap();
        if ended.status.success() {
            return Some((String::from_utf8(ended.stdout).unwrap(), began.elapsed().as_secs_f64()));
        }
        assert!(matches!(mpi, Mpi::Mpich), "cmde has failed: {ended:?}");
    }
    None
}

pub fn rates(bench: &Bench) {
    const SEEDS: u64 = 5;
    let (words, mut timer) = (laplace_for(bench, Mpi::Mpich, 3.0), Timer::default());
    let axes = ["Faults a minute", "Time to finish (s)"];
    let mut plot = Plot::new("faults", axes, &["cmde", "MPICH, started again from the top"]);
    heading("Faults a minute | cmde (s) | MPICH, started again (s)");
    for rate in [1.0, 10.0, 20.0, 40.0, 120.0] {
        let mut runs = (0..2 * SEEDS).map(|run| run / 2);
        let seconds = alternate(SEEDS as usize, [CMDE, Mpi::Mpich], |&mpi| {
            let ended = survive(bench, mpi, &words, 60.0 / rate, runs.next().unwrap());
            ended.map_or(f64::INFINITY, |ended| timer.check(ended))
        });
        let medians =
            seconds.map(|seconds| Some(seconds.median()).filter(|median| median.is_finite()));
        let over = format!("over {}", PATIENCE.as_secs());
        let [cmde, mpich] =
            medians.map(|median| median.map_or(over.clone(), |median| Short(median).to_string()));
        println!("| {rate} | {cmde} | {mpich} |");
        plot.add(rate, medians);
    }
    plot.draw();
}
