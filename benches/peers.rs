//! `cargo bench`: the same binaries under cmde and under MPICH, in turn. Words after `--` choose
//! among `laplace`, `latency`, `scale` and `memory`. `tests/outside/install` installs MPICH.

#[path = "../tests/support/mod.rs"]
mod support;

use std::process::Command;
use std::time::{Duration, Instant};

use support::{Cluster, Scratch, memory, source};

const ROUNDS: usize = 7;
const MIB: f64 = (1 << 20) as f64;

fn main() {
    let chosen: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let is_chosen = |name: &str| chosen.is_empty() || chosen.iter().any(|word| word == name);
    let scratch = Scratch::new();
    for (name, path) in [
        ("laplace", "examples/laplace.c"),
        ("ping_pong", "benches/ping_pong.c"),
        ("scale", "tests/programs/scale.c"),
    ] {
        output(scratch.command("mpicc.mpich", &["-O3", "-w", "-o", name, &source(path)]));
    }
    if is_chosen("laplace") {
        compare(
            &scratch,
            "Laplace, N = 801, 40,000 sweeps (s)",
            &["./laplace", "801", "40000"],
            |seconds, _| seconds,
        );
    }
    if is_chosen("latency") {
        for (title, bytes) in [("8 B, one way (µs)", "8"), ("1 MiB, one way (µs)", "1048576")] {
            compare(&scratch, title, &["./ping_pong", bytes, "3"], |_, printed| {
                printed.trim().parse().unwrap()
            });
        }
    }
    if is_chosen("scale") {
        for (title, case, amount) in [
            ("20,000 posted receives (ms)", "posted", "20000"),
            ("20,000 unexpected messages (ms)", "unexpected", "20000"),
            ("1,000 one-sided additions, each flushed (ms)", "counter", "1000"),
        ] {
            compare(&scratch, title, &["./scale", case, amount], |_, printed| {
                1e3 * printed.trim().parse::<f64>().unwrap()
            });
        }
        // MPICH is too slow at these to be run seven times.
        for words in [
            "-n 2 ./scale posted 100000",
            "-n 2 ./scale unexpected 100000",
            "-n 64 ./scale crowd 200",
        ] {
            let seconds = (0..ROUNDS).map(|_| {
                output(scratch.cmde(&format!("run {words}"), &[])).trim().parse().unwrap()
            });
            println!("{words} (s): cmde {:.2}", median(seconds.collect()));
        }
    }
    if is_chosen("memory") {
        watch_memory(&scratch);
    }
}

fn output(mut command: Command) -> String {
    let ended = command.output().unwrap_or_else(|error| {
        panic!("cannot run {command:?}: {error}; run tests/outside/install")
    });
    assert!(ended.status.success(), "{command:?}: {ended:?}");
    String::from_utf8(ended.stdout).unwrap()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// `figure` makes the measure from a run's seconds, start and end included, and its output.
fn compare(scratch: &Scratch, title: &str, program: &[&str], figure: fn(f64, &str) -> f64) {
    let measure = |command| {
        let began = Instant::now();
        let printed = output(command);
        figure(began.elapsed().as_secs_f64(), &printed)
    };
    let round = |_| {
        let mpich = measure(scratch.command("mpiexec.mpich", &[&["-n", "2"], program].concat()));
        (mpich, measure(scratch.cmde("run -n 2", program)))
    };
    let (mpich, cmde): (Vec<f64>, Vec<f64>) = (0..ROUNDS).map(round).unzip();
    let mut ratios: Vec<f64> = cmde.iter().zip(&mpich).map(|(cmde, mpich)| cmde / mpich).collect();
    ratios.sort_by(f64::total_cmp);
    let (lowest, highest) = (ratios[0], ratios[ROUNDS - 1]);
    println!(
        "{title}: MPICH {:.2}, cmde {:.2}, ratio {:.2} ({lowest:.2} to {highest:.2})",
        median(mpich),
        median(cmde),
        median(ratios)
    );
}

/// The resident memory of every component and rank together.
fn watch_memory(scratch: &Scratch) {
    let cluster = Cluster::start(scratch, "--executors 1 --slots 2");
    let job = cluster.submit("-n 2 ./ping_pong 1048576 62", &[]);
    let ranks = job.await_running().ranks.into_iter().filter_map(|rank| rank.pid);
    let pids: Vec<u32> = cluster.up().iter().map(|component| component.pid).chain(ranks).collect();
    let peak_of_ten_seconds = |_| {
        let sample = |_| {
            std::thread::sleep(Duration::from_millis(250));
            pids.iter().map(|&pid| memory(pid, "VmRSS")).sum::<u64>()
        };
        format!("{:.0}", (0..40).map(sample).max().unwrap_or(0) as f64 / MIB)
    };
    let peaks: Vec<String> = (0..6).map(peak_of_ten_seconds).collect();
    let microseconds: f64 = job.output().trim().parse().unwrap();
    println!(
        "A minute of 1 MiB messages ({:.0} GiB), peak MiB in each 10 s: {}",
        60e6 / microseconds / 1024.0,
        peaks.join(" ")
    );
}
