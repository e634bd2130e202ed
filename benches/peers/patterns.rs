//! Single patterns of calls, which time themselves.

use crate::contest::{Figures, alternate, heading, peers_heading, peers_row};
use crate::launch::{ALL, BY_CHANNEL, Bench, CMDE, Mpi, printed};
use crate::plot::Plot;

const MIB: u32 = 1 << 20;

fn megabytes_a_second(bench: &Bench, mpi: Mpi, bytes: u32, seconds: f64) -> f64 {
    f64::from(bytes) / bench.pattern(mpi, 2, &format!("ping-pong {bytes} {seconds}"))
}

pub fn messages(bench: &Bench) {
    peers_heading();
    for (work, words) in
        [("8 B ping-pong (µs)", "ping-pong 8 1"), ("8 B allreduce (µs)", "allreduce 8 1")]
    {
        let [cmde, mpich, open] = alternate(11, ALL, |&mpi| bench.pattern(mpi, 2, words));
        peers_row(work, &cmde, &mpich, Some(&open));
    }
    let [cmde, mpich] =
        alternate(5, [CMDE, Mpi::MpichOnTcp], |&mpi| megabytes_a_second(bench, mpi, MIB, 6.0));
    peers_row("1 MiB ping-pong for 6 s; MPICH on TCP (MB/s)", &cmde, &mpich, None);
    let [cmde, mpich] =
        alternate(11, [BY_CHANNEL, Mpi::MpichOnTcp], |&mpi| bench.pattern(mpi, 2, "ping-pong 8 1"));
    peers_row("8 B ping-pong, `--route channel`; MPICH on TCP (µs)", &cmde, &mpich, None);
}

pub fn races_and_clocks(bench: &Bench) {
    peers_heading();
    for (work, words) in [
        ("Master and worker, empty tasks (µs)", "master 0"),
        ("The same, tasks of 500,000 steps (µs)", "master 500000"),
        ("`MPI_Wtime` in an empty loop (µs)", "clock 0"),
        ("The same, after each 1,000 steps (µs)", "clock 1000"),
        ("`MPI_Fetch_and_op` and a flush (µs)", "fetch-and-op 0"),
    ] {
        let [cmde, mpich, open] =
            alternate(5, ALL, |&mpi| bench.pattern(mpi, 2, &format!("{words} 0.7")));
        peers_row(work, &cmde, &mpich, Some(&open));
    }
}

pub fn queues(bench: &Bench) {
    peers_heading();
    for (work, words) in [
        ("20,000 posted receives, matched last first (ms)", "./scale posted 20000"),
        ("20,000 unexpected messages, likewise (ms)", "./scale unexpected 20000"),
    ] {
        let [cmde, mpich, open] =
            alternate(3, ALL, |&mpi| 1e3 * printed(bench.command(mpi, 2, words)));
        peers_row(work, &cmde, &mpich, Some(&open));
    }
}

pub fn sizes(bench: &Bench) {
    let names = ["cmde", "MPICH", "Open MPI", "cmde, --route channel", "MPICH on TCP"];
    let mut plot =
        Plot::new("bandwidth", ["Message size (bytes)", "Ping-pong bandwidth (MB/s)"], &names);
    heading(&format!("Bytes | {}", names.join(" | ")));
    for bytes in [3, 6, 9, 12, 14, 16, 18, 20, 23].map(|power| 1u32 << power) {
        let entrants = [CMDE, Mpi::Mpich, Mpi::Open, BY_CHANNEL, Mpi::MpichOnTcp];
        // cmde's logs take a moment to reach their size.
        let seconds = |mpi| if matches!(mpi, Mpi::Cmde(_)) { 1.2 } else { 0.2 };
        let figures =
            alternate(3, entrants, |&mpi| megabytes_a_second(bench, mpi, bytes, seconds(mpi)));
        println!("| {bytes} | {} |", figures.each_ref().map(Figures::to_string).join(" | "));
        plot.add(bytes.into(), figures.each_ref().map(|figures| Some(figures.median())));
    }
    plot.draw();
}

/// MPICH's ranks never give up their cores, so beyond two it measures Linux's time slices.
pub fn collectives(bench: &Bench) {
    const RANKS: [u32; 4] = [2, 4, 16, 64];
    heading("µs: cmde / MPICH / Open MPI | 2 ranks | 4 | 16 | 64");
    for words in
        ["barrier 0", "allreduce 8", "allreduce 65536", "bcast 1024", "allgather 64", "alltoall 64"]
    {
        let cells = RANKS.map(|ranks| {
            let measure = |&mpi: &Mpi| bench.pattern(mpi, ranks, &format!("{words} 0.3"));
            let figures = alternate(if ranks > 16 { 1 } else { 3 }, ALL, measure);
            figures.map(|figures| figures.to_string()).join(" / ")
        });
        println!("| {words} B | {} |", cells.join(" | "));
    }
}
