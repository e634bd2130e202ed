//! Random numbers four at a time, from four xoshiro256+ generators side by side.

use std::f64::consts::TAU;

use bytemuck::cast;
use wide::{f64x4, u64x4};

pub const LANES: usize = 4;

pub struct Random([u64x4; 4]);

impl Random {
    pub fn new(seed: u64, chunk: u64) -> Self {
        let mut state = [[0; LANES]; 4];
        let mut hasher = blake3::Hasher::new();
        hasher.update(bytemuck::cast_slice(&[seed, chunk]));
        hasher.finalize_xof().fill(bytemuck::cast_slice_mut(&mut state));
        Self(state.map(u64x4::new))
    }

    #[inline]
    fn bits(&mut self) -> u64x4 {
        let [a, b, c, d] = self.0;
        let (with_a, with_b) = (c ^ a, d ^ b);
        self.0 = [a ^ with_b, b ^ with_a, with_a ^ (b << 17), (with_b << 45) | (with_b >> 19)];
        a + d
    }

    /// From 0 to just below 1.
    #[inline]
    pub fn uniform(&mut self) -> f64x4 {
        // The high bits are the best, and make a number from 1 to 2 with no conversion.
        cast::<_, f64x4>((self.bits() >> 12) | cast::<_, u64x4>(f64x4::ONE)) - 1.0
    }

    /// Two independent sets from the standard normal distribution, by Box and Muller's method.
    #[inline]
    pub fn normal(&mut self) -> [f64x4; 2] {
        let radius = (-2.0 * (1.0 - self.uniform()).ln()).sqrt();
        let (sine, cosine) = (TAU * self.uniform()).sin_cos();
        [radius * sine, radius * cosine]
    }
}

#[cfg(test)]
mod tests {
    use rand_xoshiro::Xoshiro256Plus;
    use rand_xoshiro::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn each_lane_is_the_published_generator() {
        let mut random = Random::new(1, 2);
        let seed = |lane| cast(random.0.map(|word| word.to_array()[lane]));
        let mut lanes: [_; LANES] = std::array::from_fn(seed).map(Xoshiro256Plus::from_seed);
        for _ in 0..100 {
            assert_eq!(random.bits().to_array(), lanes.each_mut().map(RngCore::next_u64));
        }
    }
}
