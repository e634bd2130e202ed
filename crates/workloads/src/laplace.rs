//! Laplace's equation in a square whose top wall is at 1000 V. Each rank has a strip of rows, and
//! every point is computed by the same expression, so the field is the same for any number of ranks.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, value_parser};
use cmde_mpi::Communicator;
use serde::Serialize;

use crate::picture::Picture;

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
    /// Draw the potential in this PNG file
    #[arg(long, value_name = "FILE")]
    picture: Option<PathBuf>,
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

pub fn run(
    world: &Communicator,
    &Options { size, sweeps, ref picture }: &Options,
) -> Result<Option<Outcome>> {
    let (n, rank) = (size as usize, world.rank());
    let picture = Picture::create(picture.as_deref(), rank)?;
    // Ranks beyond the number of rows have none, and take no part until the end.
    let busy = world.size().min(n);
    let rows = if rank < busy { n / busy + usize::from(rank < n % busy) } else { 0 };
    let (above, below) = (rank.checked_sub(1), Some(rank + 1).filter(|&next| next < busy));
    let width = n + 2;
    let mut field = vec![0.0; (rows + 3) * width];
    let sweeps_made = if rows > 0 { sweeps } else { 0 };
    for done in 0..sweeps_made {
        let strip = strip_after(done, &mut field, width);
        let (top_halo, rest) = strip.split_at_mut(width);
        let (own, bottom_halo) = rest.split_at_mut(rows * width);
        if above.is_none() {
            top_halo[1..=n].fill(TOP_VOLTS);
        }
        if below.is_none() {
            bottom_halo.fill(0.0);
        }
        world.shift(0, above, &own[..width], below, bottom_halo)?;
        world.shift(1, below, &own[(rows - 1) * width..], above, top_halo)?;
        match done % 2 {
            0 => sweep(strip.chunks_exact_mut(width)),
            _ => sweep(strip.chunks_exact_mut(width).rev()),
        }
    }
    let own = strip_after(sweeps_made, &mut field, width).chunks(width).skip(1).take(rows);
    let inner = own.map(|row| &row[1..=n]).collect::<Vec<_>>().concat();
    let Some(all) = world.gather(0, &inner)? else { return Ok(None) };
    picture.map_or(Ok(()), |picture| picture.write(&all, n, TOP_VOLTS))?;
    Ok(Some(Outcome {
        size,
        sweeps,
        centre_volts: all[n / 2 * n + n / 2],
        limit_volts: CENTRE_LIMIT_VOLTS,
        field_hash: blake3::hash(bytemuck::cast_slice(&all)).to_string(),
    }))
}

/// The rank's rows with their halos. Each sweep moves them by a row, up and down in turn.
fn strip_after(sweeps: u64, field: &mut [f64], width: usize) -> &mut [f64] {
    let (start, len) = (if sweeps.is_multiple_of(2) { width } else { 0 }, field.len() - width);
    &mut field[start..start + len]
}

/// Writes each new row over the old row before it, which nothing else needs by then. So the field
/// takes half the cache that two would. Addition commutes, so either direction gives the same bits.
fn sweep<'a>(mut rows: impl Iterator<Item = &'a mut [f64]>) {
    let (Some(mut before), Some(mut row)) = (rows.next(), rows.next()) else { return };
    for after in rows {
        relax(&mut before[1..], row, &after[1..]);
        (before, row) = (row, after);
    }
}

/// Not inlined, since only parameters tell the compiler that the rows do not overlap.
#[inline(never)]
fn relax(before: &mut [f64], row: &[f64], after: &[f64]) {
    for (((point, after), left), right) in before.iter_mut().zip(after).zip(row).zip(&row[2..]) {
        *point = 0.25 * (*point + after + left + right);
    }
}
