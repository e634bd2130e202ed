//! Counting hits in chunks of trials. A chunk's numbers depend on the seed and its own number
//! alone, so the count is the same for any number of ranks.

use clap::{Args, value_parser};
use cmde_mpi::{Communicator, Operation, Result};
use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;
use serde::Serialize;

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
    /// Returns the count at rank 0.
    pub fn count(
        &self,
        world: &Communicator,
        is_hit: impl Fn(&mut Pcg64Mcg) -> bool,
    ) -> Result<Option<Count>> {
        let mut hits = 0;
        for chunk in (0..u64::from(self.chunks)).skip(world.rank()).step_by(world.size()) {
            let key = blake3::hash(bytemuck::cast_slice(&[self.seed, chunk]));
            let mut random =
                Pcg64Mcg::from_seed(std::array::from_fn(|index| key.as_bytes()[index]));
            hits += (0..self.chunk_size).filter(|_| is_hit(&mut random)).count() as u64;
        }
        let trials = u64::from(self.chunks) * u64::from(self.chunk_size);
        Ok(world.reduce(0, &[hits], Operation::Sum)?.map(|total| Count { hits: total[0], trials }))
    }
}
