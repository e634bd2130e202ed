//! `cargo bench --bench faults`: what each fault costs a ring of four ranks, one on each executor.

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use cmde_protocol::Role::{ChannelMemory, CheckpointServer, Dispatcher, Executor};
use rand::SeedableRng;
use support::faults::Fault;
use support::ring::{SCENES, is_ring_output, steps_taken};
use support::{Cluster, Scratch};

const ROUNDS: u64 = 5;

/// Returns the longest time in which no rank took a step, and the steps that were taken twice.
fn measure(fault: Option<Fault>, round: u64) -> (Duration, usize) {
    let scratch = Scratch::with_program(SCENES);
    let cluster =
        Cluster::start(&scratch, "--executors 5 --channel-memories 3 --checkpoint-servers 3");
    let job = cluster.submit("-n 4 --checkpoint-every 1s --savepoint-every 2s ./scenes ring", &[]);
    job.until("it has a savepoint", |job| job.savepoints > 0);
    // Rounds fall at different places between two images.
    std::thread::sleep(Duration::from_millis(round * 1_000 / ROUNDS));
    let steps = || (0..4).map(|rank| steps_taken(&scratch, rank)).sum::<usize>();
    let standstill = std::thread::scope(|scope| {
        let harm = scope.spawn(|| {
            fault.inspect(|fault| {
                assert!(fault.inject(&job, &mut rand_pcg::Pcg64::seed_from_u64(round)))
            });
            let before = job.logs().stdout.lines().count();
            job.await_output(&format!("step {}\n", before + 200));
        });
        let (mut last, mut longest) = ((steps(), Instant::now()), Duration::ZERO);
        while !harm.is_finished() {
            std::thread::sleep(Duration::from_millis(2));
            longest = longest.max(last.1.elapsed());
            if steps() != last.0 {
                last = (steps(), Instant::now());
            }
        }
        longest
    });
    scratch.go();
    job.wait().output();
    let output = job.logs().stdout;
    assert!(is_ring_output(&output));
    (standstill, steps() - 4 * output.lines().count())
}

fn main() {
    println!("| Fault | Standstill (ms) | Steps redone |\n|---|---|---|");
    let faults = [
        Fault::KillRank,
        Fault::Kill(Executor),
        Fault::Kill(ChannelMemory),
        Fault::Kill(CheckpointServer),
        Fault::Kill(Dispatcher),
        Fault::Freeze(Executor),
        Fault::Freeze(ChannelMemory),
        Fault::Terminate(Executor),
        Fault::Terminate(ChannelMemory),
        Fault::FullDisk(CheckpointServer),
        Fault::Suspend,
        Fault::KillAll(Some(ChannelMemory)),
        Fault::KillAll(None),
    ];
    for fault in [None].into_iter().chain(faults.map(Some)) {
        let (mut standstills, mut redone): (Vec<_>, Vec<_>) = (0..ROUNDS)
            .map(|round| measure(fault, round))
            .map(|(time, steps)| (time.as_millis() as usize, steps))
            .unzip();
        let spread = |values: &mut Vec<usize>| {
            values.sort();
            format!("{} ({} to {})", values[values.len() / 2], values[0], values[values.len() - 1])
        };
        let name = fault.map_or("None".into(), |fault| format!("{fault:?}"));
        println!("| {name} | {} | {} |", spread(&mut standstills), spread(&mut redone));
    }
}
