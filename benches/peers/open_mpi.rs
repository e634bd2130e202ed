//! Binaries that are built for Open MPI, under it and under cmde.

use crate::contest::{Figures, alternate, heading};
use crate::launch::{Bench, CMDE, Mpi, Timer, finish, printed};
use crate::support::source;

const BOTH: [Mpi; 2] = [CMDE, Mpi::Open];

fn row(work: &str, [cmde, open]: &[Figures; 2]) {
    println!("| {work} | {cmde} | {open} | {} |", cmde.over(open));
}

fn prepare(bench: &Bench, script: &str, size: &str) {
    finish(bench.scratch.command(source(&format!("tests/outside/inputs/{script}")), &[size]));
}

/// Returns the command, which leaves its result in `confout.gro`.
pub fn prepare_gromacs(bench: &Bench) -> &'static str {
    prepare(bench, "water.sh", "4");
    "gmx_mpi -nobackup mdrun -s water.tpr -reprod -ntomp 1 -nsteps 2500"
}

pub fn applications(bench: &Bench) {
    heading("Work | cmde | Open MPI | Ratio");
    let words = prepare_gromacs(bench);
    let mut timer = Timer::default();
    let gromacs = alternate(7, BOTH, |&mpi| {
        let (_, seconds) = finish(bench.command(mpi, 2, words));
        timer.check((bench.scratch.read("confout.gro"), seconds))
    });
    row("GROMACS, 6,500 atoms of water with PME, 2,500 steps (s)", &gromacs);
    let mut timer = Timer::default();
    let lammps = alternate(7, BOTH, |&mpi| timer.check(bench.lammps("/usr/bin/lmp", mpi, 750)));
    row("LAMMPS, 32,000 atoms, 750 steps (s)", &lammps);
    let input = std::fs::read_to_string(source("tests/outside/inputs/silicon.pw")).unwrap();
    bench.scratch.write("silicon.pw", input.replace("3 3 3", "6 6 6").replace("= 18", "= 40"));
    let espresso =
        alternate(5, BOTH, |&mpi| finish(bench.command(mpi, 2, "pw.x -in silicon.pw")).1);
    row("Quantum ESPRESSO, two atoms of silicon (s)", &espresso);
}

pub fn calls(bench: &Bench) {
    let time = |mpi, words: &str| printed(bench.command(mpi, 2, words));
    heading("Work | cmde | Open MPI | Ratio");
    for (work, words) in [("Ping-pong, 8 B", "ping-pong 8"), ("Allreduce, 8 B", "allreduce 8")] {
        let figures =
            alternate(15, BOTH, |&mpi| time(mpi, &format!("./patterns.open {words} 0.7")));
        row(&format!("{work} (µs)"), &figures);
    }
    println!();
    heading("Work, under cmde | Built for Open MPI | Built for MPICH | Ratio");
    let faces = alternate(7, ["./patterns.open", "./patterns"], |program| {
        1e3 * time(CMDE, &format!("{program} nobody 8 0.3"))
    });
    row("A send to `MPI_PROC_NULL` (ns)", &faces);
}

pub fn hpcc(bench: &Bench) {
    const FIGURES: [(&str, &str); 8] = [
        ("HPL (Gflop/s)", "HPL_Tflops"),
        ("PTRANS (GB/s)", "PTRANS_GBs"),
        ("RandomAccess (MUP/s)", "MPIRandomAccess_GUPs"),
        ("FFT (Gflop/s)", "MPIFFT_Gflops"),
        ("Ping-pong latency (µs)", "AvgPingPongLatency_usec"),
        ("Ping-pong bandwidth (GB/s)", "AvgPingPongBandwidth_GBytes"),
        ("Random ring latency (µs)", "RandomlyOrderedRingLatency_usec"),
        ("Random ring bandwidth (GB/s)", "RandomlyOrderedRingBandwidth_GBytes"),
    ];
    prepare(bench, "hpcc.sh", "2000");
    let mut reports = [Vec::new(), Vec::new()];
    let whole = alternate(5, [0, 1], |&which| {
        let (_, seconds) = finish(bench.command(BOTH[which], 2, "hpcc"));
        reports[which].push(bench.scratch.read("hpccoutf.txt"));
        std::fs::remove_file(bench.scratch.path("hpccoutf.txt")).unwrap();
        seconds
    });
    heading("`hpcc`, N = 2,000 | cmde | Open MPI | Ratio");
    row("The whole run (s)", &whole);
    for (work, key) in FIGURES {
        let figure = |report: &String| {
            assert!(report.contains("\nSuccess=1"), "{report}");
            let line = report.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
            let is_too_large_a_unit = key.ends_with("Tflops") || key.ends_with("GUPs");
            line.unwrap().parse::<f64>().unwrap() * if is_too_large_a_unit { 1e3 } else { 1.0 }
        };
        row(work, &reports.each_ref().map(|reports| Figures(reports.iter().map(figure).collect())));
    }
}
