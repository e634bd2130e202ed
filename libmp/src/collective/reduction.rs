//! Collectives that combine data, always with the lower rank's on the left.

use super::{Collective, doublings};
use crate::error::Result;
use crate::operation::Reduction;

impl Collective<'_> {
    /// Returns the result at the root. The tree is rank 0's whatever the root, so the order is too.
    pub fn reduce(
        &mut self,
        root: usize,
        mut own: Vec<u8>,
        reduction: Reduction,
    ) -> Result<Option<Vec<u8>>> {
        let mut higher = vec![0; own.len()];
        for distance in doublings(self.size) {
            if self.rank & distance != 0 {
                self.send(self.rank - distance, &own);
                break;
            }
            if self.rank + distance < self.size {
                self.receive(self.rank + distance, &mut higher)?;
                reduction.combine(&own, &mut higher);
                std::mem::swap(&mut own, &mut higher);
            }
        }
        if root != 0 && self.rank == 0 {
            self.send(root, &own);
        } else if root != 0 && self.rank == root {
            self.receive(0, &mut own)?;
        }
        Ok((self.rank == root).then_some(own))
    }

    /// Recursive doubling. Partners compute the same expression, so all ranks get the same bits.
    pub fn all_reduce(&mut self, own: &mut [u8], reduction: Reduction) -> Result {
        let mut other = vec![0; own.len()];
        // Beyond a power of two, the first ranks pair up and the even one of each pair sits out.
        let players = 1 << self.size.ilog2();
        let pairs = self.size - players;
        let is_paired = self.rank < 2 * pairs;
        if is_paired && self.rank.is_multiple_of(2) {
            self.send(self.rank + 1, own);
            return self.receive(self.rank + 1, own);
        }
        if is_paired {
            self.receive(self.rank - 1, &mut other)?;
            reduction.combine(&other, own);
        }
        let place = if is_paired { self.rank / 2 } else { self.rank - pairs };
        for distance in doublings(players) {
            let partner = place ^ distance;
            let partner = if partner < pairs { 2 * partner + 1 } else { partner + pairs };
            self.exchange(partner, own, partner, &mut other)?;
            if partner < self.rank {
                reduction.combine(&other, own);
            } else {
                reduction.combine(own, &mut other);
                own.copy_from_slice(&other);
            }
        }
        if is_paired {
            self.send(self.rank - 1, own);
        }
        Ok(())
    }

    /// Makes `own` the result over ranks up to this one, and returns that over the ranks before it.
    pub fn scan(&mut self, own: &mut [u8], reduction: Reduction) -> Result<Option<Vec<u8>>> {
        let mut exclusive: Option<Vec<u8>> = None;
        let mut lower = vec![0; own.len()];
        for distance in doublings(self.size) {
            let sending = (self.rank + distance < self.size)
                .then(|| self.start_send(self.rank + distance, own));
            let received =
                self.rank.checked_sub(distance).map(|from| self.receive(from, &mut lower));
            if let Some(request) = sending {
                self.session.wait(request);
            }
            if received.transpose()?.is_some() {
                reduction.combine(&lower, own);
                match &mut exclusive {
                    Some(exclusive) => reduction.combine(&lower, exclusive),
                    None => exclusive = Some(lower.clone()),
                }
            }
        }
        Ok(exclusive)
    }

    /// Returns this rank's block of the result.
    pub fn reduce_scatter(
        &mut self,
        own: Vec<u8>,
        bounds: &[usize],
        reduction: Reduction,
    ) -> Result<Vec<u8>> {
        let result = self.reduce(0, own, reduction)?.unwrap_or_default();
        self.scatter(0, &result, bounds)
    }
}
