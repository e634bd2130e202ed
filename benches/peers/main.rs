//! `cargo bench --bench peers [-- PART…]`: the same programs under cmde, MPICH and Open MPI, in turn.
//! It prints the tables of `docs/performance.md`, and says where it has drawn the plots.

mod contest;
mod faults;
mod footprint;
mod hosts;
mod journal;
mod launch;
mod links;
mod open_mpi;
mod output;
mod patterns;
mod plot;
mod programs;
#[path = "../../tests/support/mod.rs"]
mod support;
mod tasks;
mod wide_area;

use launch::Bench;

type Part = (&'static str, fn(&Bench));

const PARTS: [Part; 26] = [
    ("programs", programs::whole_programs),
    ("laplace", programs::laplace_and_start),
    ("messages", patterns::messages),
    ("open-mpi", open_mpi::applications),
    ("open-mpi-calls", open_mpi::calls),
    ("hpcc", open_mpi::hpcc),
    ("hosts", hosts::messages),
    ("hosts-programs", hosts::applications),
    ("wide-area", wide_area::transports),
    ("gigabit", links::gigabit),
    ("kills", faults::steady_kills),
    ("lone-kills", faults::lone_kills),
    ("hybrid", faults::hybrid_kills),
    ("output", output::throughput),
    ("patterns", patterns::races_and_clocks),
    ("queues", patterns::queues),
    ("sizes", patterns::sizes),
    ("transports", links::transports),
    ("collectives", patterns::collectives),
    ("scaling", programs::scaling),
    ("kernels", programs::kernels),
    ("rates", faults::rates),
    ("journal", journal::cost),
    ("tasks", tasks::throughput),
    ("idle", footprint::idle),
    ("growth", footprint::growth),
];

fn main() {
    let (names, chosen) = (PARTS.map(|(name, _)| name), std::env::args().skip(1));
    let chosen: Vec<String> = chosen.filter(|word| !word.starts_with('-')).collect();
    if let Some(unknown) = chosen.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!("there is no part {unknown}: choose among {}", names.join(", "));
        std::process::exit(2);
    }
    let bench = Bench::new();
    for (name, measure) in PARTS {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            println!("\n## {name}\n");
            measure(&bench);
        }
    }
}
