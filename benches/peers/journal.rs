//! What it costs to watch a rank's files, against `--no-journal` in the same run.

use crate::contest::{Figures, alternate, heading};
use crate::launch::{Bench, CMDE, Mpi, finish, installed, printed};

const NO_JOURNAL: Mpi = Mpi::Cmde("--no-journal");

pub fn cost(bench: &Bench) {
    let scratch = &bench.scratch;
    scratch.compile("benches/peers/journal.c", "journal", &[]);
    heading("Work | With the journal | `--no-journal` | Ratio");
    let row = |work: &str, [with, without]: [Figures; 2]| {
        println!("| {work} | {with} | {without} | {} |", with.over(&without));
    };

    let python = installed("venv/bin/python");
    let start = |&mpi: &Mpi| {
        let mut command = bench.command(mpi, 1, "env");
        command.args([&python, "-c", "import numpy"]);
        1e3 * finish(command).1
    };
    row("Starting Python with NumPy (ms)", alternate(21, [CMDE, NO_JOURNAL], start));

    for (way, flush) in [("write", "with"), ("fill", "without")] {
        let write = |&mpi: &Mpi| {
            // A virtual machine's host may have taken free memory back, and its first use then costs ten times the write.
            drop(std::hint::black_box(vec![1u8; 3 << 30]));
            let (_, seconds) = finish(bench.command(mpi, 1, &format!("./journal {way} written")));
            assert_eq!(scratch.path("written").metadata().unwrap().len(), 1 << 30);
            std::fs::remove_file(scratch.path("written")).unwrap();
            seconds
        };
        let work = format!("Writing 1 GiB through stdio, {flush} `fsync` (s)");
        row(&work, alternate(15, [CMDE, NO_JOURNAL], write));
    }

    let [with, without, plain] = alternate(9, [Some(CMDE), Some(NO_JOURNAL), None], |mpi| {
        printed(match *mpi {
            Some(mpi) => bench.command(mpi, 1, "./journal read"),
            None => scratch.command(scratch.path("journal"), &["read"]),
        })
    });
    let added = Figures(with.0.iter().zip(&plain.0).map(|(with, plain)| with - plain).collect());
    println!();
    heading(
        "Call (µs) | With the journal | `--no-journal` | A plain process | Added by the journal",
    );
    println!("| `read` of one byte | {with} | {without} | {plain} | {added} |");
}
