//! Counting hits in chunks of trials. A chunk's numbers depend on the seed and its own number
//! alone, so the count is the same for any number of ranks.

use clap::{Args, value_parser};
use cmde_mpi::{Communicator, Operation, Result};
use serde::Serialize;
use wide::f64x4;

use crate::random::{LANES, Random};

#[derive(Args)]
pub struct Sampling {
    #[arg(long, default_value_t = 20_261_005)]
    seed: u64,
    /// Chunks of trials, dealt to the ranks in turn
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..))]
    chunks: u32,
    /// Trials in each chunk
    #[arg(long, default_value_t = 500_000, value_parser = value_parser!(u32).range(1..))]
    chunk_size: u32,
}

#[derive(Clone, Copy, Serialize)]
pub struct Count {
    pub hits: u64,
    pub trials: u64,
}

impl Count {
    pub fn share(self) -> f64 {
        self.hits as f64 / self.trials as f64
    }

    /// Of the share, if each trial hits with `probability`.
    pub fn standard_error(self, probability: f64) -> f64 {
        (probability * (1.0 - probability) / self.trials as f64).sqrt()
    }

    /// How far the share is from `probability`, in standard errors.
    pub fn distance_from(self, probability: f64) -> f64 {
        (self.share() - probability) / self.standard_error(probability)
    }
}

impl Sampling {
    /// Returns the count at rank 0. `hits_among` makes a trial in each lane, and gives a mask.
    pub fn count(
        &self,
        world: &Communicator,
        hits_among: impl Fn(&mut Random) -> f64x4,
    ) -> Result<Option<Count>> {
        let counts = self.count_cases(world, 1, |random, is_wanted, hits| {
            hits[0] += hits_among(random) & is_wanted
        })?;
        Ok(counts.first().copied())
    }

    /// Counts for several cases that share their random numbers. `add_hits` is given 1 in each lane
    /// that is a trial, and adds that to the cases that hit. Other ranks than 0 get no counts.
    #[inline]
    pub fn count_cases(
        &self,
        world: &Communicator,
        cases: usize,
        add_hits: impl Fn(&mut Random, f64x4, &mut [f64x4]),
    ) -> Result<Vec<Count>> {
        let mut hits = vec![0; cases];
        for chunk in (0..u64::from(self.chunks)).skip(world.rank()).step_by(world.size()) {
            let (mut random, mut counts) =
                (Random::new(self.seed, chunk), vec![f64x4::ZERO; cases]);
            let mut left = f64::from(self.chunk_size) - f64x4::new([0.0, 1.0, 2.0, 3.0]);
            for _ in 0..self.chunk_size.div_ceil(LANES as u32) {
                add_hits(&mut random, left.simd_gt(0.0) & f64x4::ONE, &mut counts);
                left -= f64x4::splat(LANES as f64);
            }
            hits.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count.reduce_add() as u64);
        }
        let trials = u64::from(self.chunks) * u64::from(self.chunk_size);
        let totals = world.reduce(0, &hits, Operation::Sum)?.unwrap_or_default();
        Ok(totals.into_iter().map(|hits| Count { hits, trials }).collect())
    }
}
