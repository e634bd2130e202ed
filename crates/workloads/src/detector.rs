//! The efficiency of a NaI(Tl) cylinder for an isotropic point source on its axis.

use std::fmt;

use clap::Args;
use cmde_mpi::{Communicator, Result};
use serde::Serialize;
use wide::f64x4;

use crate::monte_carlo::{Count, Sampling};

const RADIUS_CM: f64 = 2.54;
const LENGTH_CM: f64 = 5.08;
const DISTANCE_CM: f64 = 10.0;
const ATTENUATION_PER_CM: f64 = 0.29;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    sampling: Sampling,
}

#[derive(Serialize)]
pub struct Outcome {
    #[serde(flatten)]
    count: Count,
    efficiency_percent: f64,
    known_percent: f64,
    standard_errors_off: f64,
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count, efficiency_percent, known_percent, standard_errors_off } = self;
        writeln!(formatter, "detector: {} of {} photons counted", count.hits, count.trials)?;
        write!(
            formatter,
            "efficiency: {efficiency_percent:.5}% (by quadrature: {known_percent:.5}%, {standard_errors_off:+.2} standard errors)"
        )
    }
}

/// The cosine of the angle to the face's rim. Photons further from the axis miss.
fn rim_cosine() -> f64 {
    DISTANCE_CM / DISTANCE_CM.hypot(RADIUS_CM)
}

/// The chance that a photon which enters the face at this angle to the axis is counted.
fn absorption(cosine: f64x4) -> f64x4 {
    let to_back = LENGTH_CM / cosine;
    let to_side = RADIUS_CM / (1.0 - cosine * cosine).sqrt() - DISTANCE_CM / cosine;
    1.0 - (-ATTENUATION_PER_CM * to_back.min(to_side)).exp()
}

/// The midpoint rule over the cosine, which is uniform on -1 to 1.
fn quadrature() -> f64 {
    const STEPS: u32 = 100_000;
    let step = (1.0 - rim_cosine()) / f64::from(STEPS);
    let cosine = |index| f64x4::splat(rim_cosine() + (f64::from(index) + 0.5) * step);
    (0..STEPS).map(|index| absorption(cosine(index)).to_array()[0]).sum::<f64>() * step / 2.0
}

pub fn run(world: &Communicator, options: &Options) -> Result<Option<Outcome>> {
    let rim = rim_cosine();
    let count = options.sampling.count(world, |random| {
        let cosine = 2.0 * random.uniform() - 1.0;
        let enters = cosine.simd_gt(rim);
        if enters.any() { enters & random.uniform().simd_lt(absorption(cosine)) } else { enters }
    })?;
    Ok(count.map(|count| {
        let known = quadrature();
        Outcome {
            count,
            efficiency_percent: 100.0 * count.share(),
            known_percent: 100.0 * known,
            standard_errors_off: count.distance_from(known),
        }
    }))
}
