//! Whole programs, timed from the command's start to its end.

use crate::contest::{Short, alternate, heading, peers_heading, peers_row};
use crate::launch::{ALL, BY_CHANNEL, Bench, CMDE, Mpi, Timer, finish, installed};
use crate::support::source;

const ROUNDS: usize = 7;

pub fn whole_programs(bench: &Bench) {
    peers_heading();
    let mut timer = Timer::default();
    let [cmde, mpich, open] =
        alternate(ROUNDS, ALL, |&mpi| timer.time(bench.command(mpi, 2, "./pi 5000")));
    peers_row("π, 2.5·10⁹ points (s)", &cmde, &mpich, Some(&open));

    // The wheel is built for MPICH alone.
    std::fs::copy(source("benches/peers/crystal.lammps"), bench.scratch.path("crystal")).unwrap();
    std::os::unix::fs::symlink(installed("venv/bin/lmp"), bench.scratch.path("lmp")).unwrap();
    let mut timer = Timer::default();
    let lammps = |&mpi: &Mpi| {
        let (output, seconds) = finish(bench.command(mpi, 2, "./lmp -log none -in crystal"));
        timer.check((thermodynamics(&output).to_owned(), seconds))
    };
    let [cmde, mpich] = alternate(ROUNDS, [CMDE, Mpi::Mpich], lammps);
    peers_row("LAMMPS, 32,000 atoms, 750 steps (s)", &cmde, &mpich, None);
}

/// The table in LAMMPS's output. The rest has timings in it.
fn thermodynamics(output: &str) -> &str {
    let table = output.split_once("Step").and_then(|(_, rest)| rest.split_once("Loop time"));
    table.unwrap_or_else(|| panic!("{output}")).0
}

pub fn laplace_and_start(bench: &Bench) {
    peers_heading();
    let mut timer = Timer::default();
    let [cmde, mpich, open, by_channel] =
        alternate(5, [CMDE, Mpi::Mpich, Mpi::Open, BY_CHANNEL], |&mpi| {
            timer.time(bench.command(mpi, 2, "./laplace 801 30000"))
        });
    peers_row("Laplace, N = 801, 30,000 sweeps (s)", &cmde, &mpich, Some(&open));
    peers_row("The same, `--route channel` (s)", &by_channel, &mpich, Some(&open));

    let [cmde, mpich, open] =
        alternate(3 * ROUNDS, ALL, |&mpi| 1e3 * finish(bench.command(mpi, 2, "./patterns")).1);
    peers_row("An empty job (ms)", &cmde, &mpich, Some(&open));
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
