//! Whole programs, timed from the command's start to its end.

use crate::contest::{Short, alternate, channel_row, heading, targets_heading, targets_row};
use crate::launch::{ALL, ALONE, BY_CHANNEL, Bench, CMDE, Mpi, TARGETS, Timer, finish};

const ROUNDS: usize = 7;

pub fn whole_programs(bench: &Bench) {
    targets_heading();
    let mut timer = Timer::default();
    let lammps = alternate(ROUNDS, TARGETS, |&mpi| timer.check(bench.lammps("./lmp", mpi, 750)));
    targets_row("LAMMPS, 32,000 atoms, 750 steps (s)", &lammps);
    for (work, words) in [
        ("3-D FFT, 128³ points, 60 steps (s)", "./fft 128 60"),
        ("Bucket sort, 2²³ keys, 100 times (s)", "./sort 4194304 100"),
        ("π, 1.5·10⁹ points (s)", "./pi 3000"),
    ] {
        let mut timer = Timer::default();
        targets_row(work, &alternate(5, TARGETS, |&mpi| timer.time(bench.command(mpi, 2, words))));
    }
}

pub fn laplace_and_start(bench: &Bench) {
    targets_heading();
    let mut timer = Timer::default();
    let [by_channel, figures @ ..] = alternate(5, [BY_CHANNEL, CMDE, ALONE, Mpi::Mpich], |&mpi| {
        timer.time(bench.command(mpi, 2, "./laplace 801 30000"))
    });
    targets_row("Laplace, N = 801, 30,000 sweeps (s)", &figures);
    channel_row("The same, `--route channel` (s)", &by_channel, &figures[2]);

    let start = |&mpi: &Mpi| 1e3 * finish(bench.command(mpi, 2, "./patterns")).1;
    targets_row("An empty job (ms)", &alternate(3 * ROUNDS, TARGETS, start));
}

/// A run of one sweep is taken off each time, since the start would be a fifth of it.
pub fn scaling(bench: &Bench) {
    const UPDATES: u32 = 400_000_000;
    heading("N | cmde: S | S/p | Karp–Flatt | MPICH: S | Open MPI: S");
    for size in [101, 201, 401, 801, 1601] {
        let entrants = [0, 1, 2, 3, 4, 5].map(|place| (ALL[place / 2], 1 + place as u32 % 2));
        let seconds = alternate(5, entrants, |&(mpi, ranks)| {
            let time =
                |sweeps| finish(bench.command(mpi, ranks, &format!("./laplace {size} {sweeps}"))).1;
            time(1 + UPDATES / size / size) - time(1)
        });
        let speed_ups =
            [0, 2, 4].map(|place| seconds[place].median() / seconds[place + 1].median());
        let [cmde, mpich, open] = speed_ups.map(Short);
        let (efficiency, serial) = (Short(cmde.0 / 2.0), (1.0 / cmde.0 - 0.5) / 0.5);
        println!("| {size} | {cmde} | {efficiency} | {serial:.2} | {mpich} | {open} |");
    }
}

pub fn kernels(bench: &Bench) {
    heading("Work, one rank under cmde (s) | Built in | C at `-O3` | Ratio");
    for (work, programs) in [
        ("Laplace, N = 201", ["builtin:laplace --size 201 --sweeps 60000", "./laplace 201 60000"]),
        ("Laplace, N = 801", ["builtin:laplace --size 801 --sweeps 4000", "./laplace 801 4000"]),
        ("π", ["builtin:pi --chunks 400", "./pi 400"]),
    ] {
        let [built_in, c] =
            alternate(ROUNDS, programs, |words| finish(bench.command(CMDE, 1, words)).1);
        println!("| {work} | {built_in} | {c} | {} |", built_in.over(&c));
    }
}
