//! What a cluster takes while it idles, and how time and memory grow with the work.

use std::time::{Duration, Instant};

use crate::contest::{Short, heading};
use crate::launch::{Bench, CMDE, finish};
use crate::support::{Cluster, Scratch, memory};

const MIB: f64 = (1 << 20) as f64;

fn processor_seconds(pid: u32) -> f64 {
    let clock = nix::time::ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(pid as i32));
    Duration::from(clock.and_then(|clock| clock.now()).unwrap()).as_secs_f64()
}

/// After jobs that have filled its buffers with large messages and with small ones.
pub fn idle(bench: &Bench) {
    const SETTLING: Duration = Duration::from_secs(5);
    const WATCHED: Duration = Duration::from_secs(10);
    heading("Idle component | % of a core | MiB");
    for transport in ["unix", "auto"] {
        let scratch = Scratch::new();
        let options =
            format!("--executors 1 --slots 2 --checkpoint-servers 1 --transport {transport}");
        let (cluster, program) =
            (Cluster::start(&scratch, &options), bench.scratch.path("patterns"));
        for (route, bytes) in [("auto", "1048576"), ("channel", "8192")] {
            let words = [route, program.to_str().unwrap(), "ping-pong", bytes, "3"];
            finish(cluster.command("run -n 2 --route", &words));
        }
        let components = cluster.up();
        std::thread::sleep(SETTLING);
        let before: Vec<f64> = components.iter().map(|one| processor_seconds(one.pid)).collect();
        std::thread::sleep(WATCHED);
        for (one, before) in components.iter().zip(before) {
            let percent = 100.0 * (processor_seconds(one.pid) - before) / WATCHED.as_secs_f64();
            let resident = Short(memory(one.pid, "VmRSS") as f64 / MIB);
            println!("| {}, `{transport}` | {percent:.2} | {resident} |", one.role);
        }
    }
}

/// A process's share of all that is resident, or nothing if it has ended.
fn proportional_bytes(pid: u32) -> Option<f64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let line = text.lines().find(|line| line.starts_with("Pss:"))?;
    Some(1024.0 * line.split_whitespace().nth(1)?.parse::<f64>().ok()?)
}

/// The seconds of one run, and the peak MiB of all its processes together.
fn time_and_memory(bench: &Bench, ranks: u32, words: &str) -> [f64; 2] {
    std::thread::scope(|scope| {
        let (run, mut peak) = (scope.spawn(|| finish(bench.command(CMDE, ranks, words)).1), 0.0);
        while !run.is_finished() {
            let began = Instant::now();
            let all = bench.scratch.processes().into_iter().filter_map(proportional_bytes);
            peak = f64::max(peak, all.sum::<f64>() / MIB);
            // Looking takes no more than a twentieth of a core.
            std::thread::sleep(20 * began.elapsed());
        }
        [run.join().unwrap(), peak]
    })
}

pub fn growth(bench: &Bench) {
    heading("Ten times the | From | Seconds | Peak MiB, all processes");
    for (grown, from, runs) in [
        ("ranks", "10, Laplace", [(10, "./laplace 1001 2000"), (100, "./laplace 1001 2000")]),
        ("ranks", "100, Laplace", [(100, "./laplace 1001 50"), (1000, "./laplace 1001 50")]),
        ("messages", "10⁶ of 80 B", [(2, "./laplace 8 500000"), (2, "./laplace 8 5000000")]),
        (
            "unexpected messages",
            "10⁵",
            [(2, "./scale unexpected 100000"), (2, "./scale unexpected 1000000")],
        ),
        (
            "run time",
            "1 MiB ping-pong",
            [(2, "./patterns ping-pong 1048576 4"), (2, "./patterns ping-pong 1048576 40")],
        ),
    ] {
        let [less, more] = runs.map(|(ranks, words)| time_and_memory(bench, ranks, words));
        let [seconds, memory] = [0, 1].map(|which| {
            format!(
                "{} to {}: {:.1}×",
                Short(less[which]),
                Short(more[which]),
                more[which] / less[which]
            )
        });
        println!("| {grown} | {from} | {seconds} | {memory} |");
    }
}
