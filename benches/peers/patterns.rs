//! Single patterns of calls, which time themselves.

use crate::contest::{
    Figures, alternate, channel_row, heading, peers_heading, peers_row, targets_heading,
    targets_row,
};
use crate::launch::{ALL, BY_CHANNEL, Bench, CMDE, Mpi, TARGETS, printed};
use crate::plot::Plot;

fn megabytes_a_second(bench: &Bench, mpi: Mpi, bytes: u32, seconds: f64) -> f64 {
    f64::from(bytes) / bench.pattern(mpi, 2, &format!("ping-pong {bytes} {seconds}"))
}

fn time_each(bench: &Bench, rounds: usize, rows: &[(&str, &str)]) {
    targets_heading();
    for (work, words) in rows {
        let time = |&mpi: &Mpi| bench.pattern(mpi, 2, &format!("{words} 1"));
        targets_row(&format!("{work} (µs)"), &alternate(rounds, TARGETS, time));
    }
}

pub fn messages(bench: &Bench) {
    let rows = [
        ("Ping-pong, 8 B", "ping-pong 8"),
        ("Ping-pong, 1 MiB", "ping-pong 1048576"),
        ("Allreduce, 8 B", "allreduce 8"),
        ("Allreduce, 64 KiB", "allreduce 65536"),
    ];
    time_each(bench, 7, &rows);
    let [cmde, mpich] =
        alternate(7, [BY_CHANNEL, Mpi::MpichOnTcp], |&mpi| bench.pattern(mpi, 2, "ping-pong 8 1"));
    channel_row("Ping-pong, 8 B, `--route channel`; MPICH on TCP (µs)", &cmde, &mpich);
}

pub fn races_and_clocks(bench: &Bench) {
    let rows = [
        ("Ping-pong by `MPI_ANY_SOURCE`", "any-source 8"),
        ("An exchange by `MPI_Waitany`", "waitany 8"),
        ("A polled `MPI_Iallreduce`", "polled 8"),
        ("`MPI_Fetch_and_op` and a flush", "fetch-and-op 0"),
        ("Master and worker, empty tasks", "master 0"),
        ("The same, tasks of 500,000 steps", "master 500000"),
        ("`MPI_Wtime` in an empty loop", "clock 0"),
    ];
    time_each(bench, 5, &rows);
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
