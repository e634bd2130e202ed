//! Algorithms that combine packed bytes, always with the lower rank's on the left.

use super::movement::doublings;
use super::team::Team;
use crate::mpi::Result;
use crate::mpi::endpoint::Destination;
use crate::mpi::error::zeroed;
use crate::mpi::operation::Reduction;

impl Team {
    /// Returns the result at rank 0. The tree is the same whatever the root, so the order is too.
    pub async fn reduce(&self, mut own: Vec<u8>, reduction: &Reduction) -> Result<Option<Vec<u8>>> {
        for distance in doublings(self.size()) {
            if self.rank & distance != 0 {
                return self.send(self.member(self.rank - distance), &own[..]).await.map(|()| None);
            }
            if self.rank + distance < self.size() {
                let mut higher = self.receive(self.member(self.rank + distance), own.len()).await?;
                reduction.combine(&mut own, &mut higher)?;
                own = higher;
            }
        }
        Ok(Some(own))
    }

    /// Recursive doubling. Partners compute the same expression, so all ranks get the same bits.
    pub async fn all_reduce(&self, mut own: Vec<u8>, reduction: &Reduction) -> Result<Vec<u8>> {
        // Beyond a power of two, the first ranks pair up and the even one of each pair sits out.
        let players = 1 << self.size().ilog2();
        let pairs = self.size() - players;
        let mate = (self.rank < 2 * pairs).then(|| self.member(self.rank ^ 1));
        let mut other = match mate {
            Some(mate) if self.rank.is_multiple_of(2) => {
                return self.exchange(mate, &own, mate, zeroed(own.len())?).await;
            }
            Some(mate) => {
                let mut lower = self.receive(mate, own.len()).await?;
                reduction.combine(&mut lower, &mut own)?;
                lower
            }
            None => zeroed(own.len())?,
        };
        let place = if mate.is_some() { self.rank / 2 } else { self.rank - pairs };
        for distance in doublings(players) {
            let partner = place ^ distance;
            let partner = if partner < pairs { 2 * partner + 1 } else { partner + pairs };
            other = self.exchange(self.member(partner), &own, self.member(partner), other).await?;
            if partner > self.rank {
                std::mem::swap(&mut own, &mut other);
            }
            reduction.combine(&mut other, &mut own)?;
        }
        if let Some(mate) = mate {
            self.send(mate, &own[..]).await?;
        }
        Ok(own)
    }

    /// Returns the result over the ranks before this one, and this one too if `is_inclusive`.
    pub async fn scan(
        &self,
        mut own: Vec<u8>,
        reduction: &Reduction,
        is_inclusive: bool,
    ) -> Result<Option<Vec<u8>>> {
        let mut exclusive: Option<Vec<u8>> = None;
        for distance in doublings(self.size()) {
            let mut round = self.round();
            if distance <= self.rank {
                round.receive(self.before(distance), Destination::Own(zeroed(own.len())?));
            }
            if self.rank + distance < self.size() {
                round.send(self.after(distance), &own[..]);
            }
            let mut lower = round.finish().await?;
            if distance <= self.rank {
                match &mut exclusive {
                    _ if is_inclusive => {}
                    Some(exclusive) => reduction.combine(&mut lower, exclusive)?,
                    None => exclusive = Some(lower.clone()),
                }
                reduction.combine(&mut lower, &mut own)?;
            }
        }
        Ok(if is_inclusive { Some(own) } else { exclusive })
    }
}
