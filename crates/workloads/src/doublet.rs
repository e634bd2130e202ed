//! The share of a 5 MeV electron beam that two thin quadrupoles get through a collimator.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use cmde_mpi::Communicator;
use serde::Serialize;
use wide::f64x4;

use crate::monte_carlo::{Count, Sampling};
use crate::picture::Picture;
use crate::random::Random;

const RIGIDITY_TESLA_M: f64 = 0.0183;
const GRADIENT_TESLA_PER_M_A: f64 = 0.02;
const LENS_LENGTH_M: f64 = 0.1;
/// Before, between and after the lenses.
const DRIFTS_M: [f64; 3] = [0.5, 0.3, 1.5];
const APERTURE_M: f64 = 0.003;
const EMITTANCE_M_RAD: f64 = 1e-6;
const BETA_M: f64 = 2.0;
const ALPHA: f64 = -1.0;
const MOMENTUM_SPREAD: f64 = 0.02;

/// The share in percent, within 0.05, with the first lens at 18 A and the second at 15 A to 23 A.
const KNOWN_PERCENT: [f64; 9] = [73.59, 84.01, 91.74, 94.59, 94.73, 93.72, 89.71, 81.05, 70.19];

/// The most in each lens.
const MAP_AMPERES: [u8; 2] = [22, 24];

#[derive(Args)]
pub struct Options {
    /// Amperes in the first lens, which focuses in x
    #[arg(long, default_value_t = 18.0, value_parser = finite, allow_negative_numbers = true)]
    focus: f64,
    /// Amperes in the second lens, which focuses in y; several may be given, with commas
    #[arg(long, default_value = "19", value_delimiter = ',', value_parser = finite, allow_negative_numbers = true)]
    defocus: Vec<f64>,
    #[command(flatten)]
    sampling: Sampling,
    /// Draw the share in this PNG file, for 0 to 22 A in the first lens, rightwards, and 0 to 24 A in the second, upwards
    #[arg(long, value_name = "FILE")]
    picture: Option<PathBuf>,
}

fn finite(text: &str) -> std::result::Result<f64, &'static str> {
    let amperes = text.parse().ok().filter(|number: &f64| number.is_finite());
    amperes.ok_or("give a number of amperes, such as 18.5")
}

#[derive(Serialize)]
pub struct Outcome {
    focus_amperes: f64,
    points: Vec<Point>,
}

#[derive(Serialize)]
struct Point {
    defocus_amperes: f64,
    #[serde(flatten)]
    count: Count,
    passes_percent: f64,
    standard_error_percent: f64,
    known_percent: Option<f64>,
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "doublet: first lens at {} A", self.focus_amperes)?;
        for Point {
            defocus_amperes, passes_percent, standard_error_percent, known_percent, ..
        } in &self.points
        {
            write!(
                formatter,
                "\nsecond at {defocus_amperes} A: {passes_percent:.2}% ± {standard_error_percent:.2} passes"
            )?;
            known_percent
                .map_or(Ok(()), |known| write!(formatter, " (known: {known:.2}% ± 0.05)"))?;
        }
        Ok(())
    }
}

/// Positions and slopes in one plane.
fn draw(random: &mut Random) -> [f64x4; 2] {
    let [first, second] = random.normal();
    [
        (EMITTANCE_M_RAD * BETA_M).sqrt() * first,
        (EMITTANCE_M_RAD / BETA_M).sqrt() * (second - ALPHA * first),
    ]
}

/// Where particles meet the collimator. `powers` are the lenses' inverse focal lengths in their plane.
fn track([mut position, mut slope]: [f64x4; 2], powers: [f64x4; 2]) -> f64x4 {
    for (drift, power) in DRIFTS_M.into_iter().zip(powers) {
        position += drift * slope;
        slope -= power * position;
    }
    position + DRIFTS_M[2] * slope
}

/// Each setting has the current of each lens.
fn count_passes(
    world: &Communicator,
    sampling: &Sampling,
    settings: &[[f64; 2]],
) -> Result<Vec<Count>> {
    // To draw a particle costs far more than to track it, so each goes through every setting.
    Ok(sampling.count_cases(world, settings.len(), |random, is_wanted, hits| {
        let momentum = 1.0 + MOMENTUM_SPREAD * random.normal()[0];
        let power_per_ampere = GRADIENT_TESLA_PER_M_A * LENS_LENGTH_M / RIGIDITY_TESLA_M / momentum;
        let (in_x, in_y) = (draw(random), draw(random));
        for (hits, setting) in hits.iter_mut().zip(settings) {
            let [first, second] = setting.map(|amperes| amperes * power_per_ampere);
            let (x, y) = (track(in_x, [first, -second]), track(in_y, [-first, second]));
            *hits += (x * x + y * y).simd_lt(APERTURE_M * APERTURE_M) & is_wanted;
        }
    })?)
}

pub fn run(world: &Communicator, options: &Options) -> Result<Option<Outcome>> {
    let Options { focus, defocus: currents, sampling, picture: path } = options;
    let picture = Picture::create(path.as_deref(), world.rank())?;
    let mut settings = Vec::from_iter(currents.iter().map(|&defocus| [*focus, defocus]));
    let map = (0..=MAP_AMPERES[1])
        .rev()
        .flat_map(|second| (0..=MAP_AMPERES[0]).map(move |first| [first, second].map(f64::from)));
    settings.extend(map.filter(|_| path.is_some()));
    let counts = count_passes(world, sampling, &settings)?;
    if let Some(picture) = picture {
        let shares = Vec::from_iter(counts[currents.len()..].iter().map(|count| count.share()));
        picture.write(&shares, usize::from(MAP_AMPERES[0]) + 1, 1.0)?;
    }
    let points = counts.into_iter().zip(currents).map(|(count, &defocus)| {
        let known = (15..)
            .zip(KNOWN_PERCENT)
            .find(|&(amperes, _)| (*focus, defocus) == (18.0, f64::from(amperes)));
        Point {
            defocus_amperes: defocus,
            count,
            passes_percent: 100.0 * count.share(),
            standard_error_percent: 100.0 * count.standard_error(count.share()),
            known_percent: known.map(|(_, percent)| percent),
        }
    });
    Ok((world.rank() == 0).then(|| Outcome { focus_amperes: *focus, points: points.collect() }))
}
