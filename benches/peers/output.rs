//! How fast a job's output reaches a file.

use crate::contest::{alternate, heading};
use crate::launch::{Bench, finish};

/// More than the dispatcher stores of a job.
const BYTES: u64 = 1_600 << 20;

pub fn throughput(bench: &Bench) {
    let print = format!("sh -c 'yes {} | head -c {BYTES}'", "x".repeat(1_023));
    let cmde = env!("CARGO_BIN_EXE_cmde");
    let ways = [
        ("`submit -o FILE`", format!("{cmde} submit --wait -o out {print}")),
        ("`run > FILE`", format!("{cmde} run -n 1 {print} > out")),
        ("Without cmde", format!("{print} > out")),
    ];
    let rates = alternate(3, ways.each_ref(), |(_, code)| {
        let (_, seconds) = finish(bench.scratch.command("sh", &["-c", code]));
        assert_eq!(bench.scratch.path("out").metadata().unwrap().len(), BYTES);
        std::fs::remove_file(bench.scratch.path("out")).unwrap();
        BYTES as f64 / 1e6 / seconds
    });
    heading("1,600 MiB of output | MB/s");
    ways.iter().zip(rates).for_each(|((way, _), rate)| println!("| {way} | {rate} |"));
}
