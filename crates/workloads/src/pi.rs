//! π, from the share of points in the unit square that lie within 1 of its corner.

use std::f64::consts::PI;
use std::fmt;

use clap::Args;
use cmde_mpi::{Communicator, Result};
use serde::Serialize;

use crate::monte_carlo::{Count, Sampling};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    sampling: Sampling,
}

#[derive(Serialize)]
pub struct Outcome {
    #[serde(flatten)]
    count: Count,
    estimate: f64,
    known: f64,
    standard_errors_off: f64,
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count: Count { hits, trials }, estimate, known, standard_errors_off } = self;
        writeln!(formatter, "pi: {hits} hits of {trials}")?;
        write!(
            formatter,
            "estimate: {estimate:.6} (known: {known:.6}, {standard_errors_off:+.2} standard errors)"
        )
    }
}

pub fn run(world: &Communicator, options: &Options) -> Result<Option<Outcome>> {
    let count = options.sampling.count(world, |random| {
        let (x, y) = (random.uniform(), random.uniform());
        (x * x + y * y).simd_lt(1.0)
    })?;
    Ok(count.map(|count| Outcome {
        count,
        estimate: 4.0 * count.share(),
        known: PI,
        standard_errors_off: count.distance_from(PI / 4.0),
    }))
}
