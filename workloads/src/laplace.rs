//! Laplace's equation in a square whose top wall is at 1000 V. Each rank has a strip of rows, and
//! every point is computed by the same expression, so the field is the same for any number of ranks.

use std::fmt;

use clap::{Args, value_parser};
use cmde_mpi::{Communicator, Result};
use serde::Serialize;

const TOP_VOLTS: f64 = 1000.0;
/// By symmetry: four such chambers, one turned to each wall, add up to 1000 V everywhere.
const CENTRE_LIMIT_VOLTS: f64 = TOP_VOLTS / 4.0;

#[derive(Args)]
pub struct Options {
    /// Inner points along each side
    #[arg(long, default_value_t = 51, value_parser = value_parser!(u32).range(1..=40_000))]
    size: u32,
    #[arg(long, default_value_t = 6000)]
    sweeps: u64,
}

#[derive(Serialize)]
pub struct Outcome {
    size: u32,
    sweeps: u64,
    centre_volts: f64,
    limit_volts: f64,
    /// BLAKE3 of the inner points, row by row, as little-endian doubles.
    field_hash: String,
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { size, sweeps, centre_volts, limit_volts, field_hash } = self;
        writeln!(formatter, "laplace: {size} x {size} points, {sweeps} sweeps")?;
        writeln!(formatter, "centre: {centre_volts:.10} V (the limit is {limit_volts} V)")?;
        write!(formatter, "field: {field_hash}")
    }
}

pub fn run(world: &Communicator, &Options { size, sweeps }: &Options) -> Result<Option<Outcome>> {
    let (n, rank) = (size as usize, world.rank());
    // Ranks beyond the number of rows have none, and take no part until the end.
    let busy = world.size().min(n);
    let rows = if rank < busy { n / busy + usize::from(rank < n % busy) } else { 0 };
    let (above, below) = (rank.checked_sub(1), Some(rank + 1).filter(|&next| next < busy));
    let width = n + 2;
    let mut field = vec![0.0; (rows + 2) * width];
    if rank == 0 {
        field[..width].fill(TOP_VOLTS);
    }
    let mut next = field.clone();
    for _ in 0..if rows > 0 { sweeps } else { 0 } {
        let (top_halo, rest) = field.split_at_mut(width);
        let (own, bottom_halo) = rest.split_at_mut(rows * width);
        world.shift(0, above, &own[..width], below, bottom_halo)?;
        world.shift(1, below, &own[(rows - 1) * width..], above, top_halo)?;
        sweep(&field, &mut next, width);
        std::mem::swap(&mut field, &mut next);
    }
    let inner: Vec<f64> =
        field.chunks(width).skip(1).take(rows).flat_map(|row| &row[1..=n]).copied().collect();
    Ok(world.gather(0, &inner)?.map(|all| Outcome {
        size,
        sweeps,
        centre_volts: all[n / 2 * n + n / 2],
        limit_volts: CENTRE_LIMIT_VOLTS,
        field_hash: blake3::hash(bytemuck::cast_slice(&all)).to_string(),
    }))
}

fn sweep(field: &[f64], next: &mut [f64], width: usize) {
    for (rows, out) in
        field.windows(3 * width).step_by(width).zip(next[width..].chunks_exact_mut(width))
    {
        let (up, row, down) = (&rows[1..width], &rows[width..2 * width], &rows[2 * width + 1..]);
        for ((((out, up), down), left), right) in
            out[1..].iter_mut().zip(up).zip(down).zip(row).zip(&row[2..])
        {
            *out = 0.25 * (up + down + left + right);
        }
    }
}
