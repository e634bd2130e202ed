//! How fast a job's output reaches a file.

use crate::contest::{alternate, heading};
use crate::launch::{Bench, finish};

/// More than the dispatcher stores of a job.
const BYTES: u64 = 1_600 << 20;

pub fn throughput(bench: &Bench) {
    bench.scratch.compile("benches/peers/output.c", "output", &[]);
    heading("1,600 MiB of output, with | `submit -o FILE` (MB/s) | `run > FILE` | Without cmde");
    row(bench, "stdio's own buffer", 0);
    row(bench, "A buffer of 64 KiB", 64 << 10);
}

fn row(bench: &Bench, label: &str, buffer_bytes: usize) {
    let print = format!("./output {} {buffer_bytes}", BYTES >> 10);
    let cmde = env!("CARGO_BIN_EXE_cmde");
    let ways = [
        format!("{cmde} submit --wait -o out {print}"),
        format!("{cmde} run -n 1 {print} > out"),
        format!("{print} > out"),
    ];
    let [submitted, run, plain] = alternate(3, ways.each_ref(), |code| {
        let (_, seconds) = finish(bench.scratch.command("sh", &["-c", code]));
        assert_eq!(bench.scratch.path("out").metadata().unwrap().len(), BYTES);
        std::fs::remove_file(bench.scratch.path("out")).unwrap();
        BYTES as f64 / 1e6 / seconds
    });
    println!("| {label} | {submitted} | {run} | {plain} |");
}
