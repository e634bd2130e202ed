//! Algorithms that combine packed bytes, always with the lower rank's on the left.

use std::ops::Range;

use cmde_protocol::Rank;

use super::movement::doublings;
use super::team::Team;
use crate::mpi::endpoint::{Destination, Part};
use crate::mpi::error::zeroed;
use crate::mpi::operation::Reduction;
use crate::mpi::operation::kernels::Predefined;
use crate::mpi::{Buffer, Result};

/// Sets these bytes of `output` to `lower` combined with those of `source`, which may be the same buffer.
fn combine_after(
    lower: &[u8],
    [source, output]: [&Buffer; 2],
    bytes: Range<usize>,
    operation: Predefined,
) {
    if source.base != output.base {
        output.unpack(bytes.start, source.plain(bytes.clone()));
    }
    output.change(bytes, |higher| operation.combine(lower, higher));
}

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

    /// Beyond a power of two, so many of the first ranks pair up, and the even one of each pair sits out.
    #[inline]
    fn pairs(&self) -> usize {
        self.size() - (1 << self.size().ilog2())
    }

    #[inline]
    fn mate(&self) -> Option<Rank> {
        (self.rank < 2 * self.pairs()).then(|| self.member(self.rank ^ 1))
    }

    /// For a rank that does not sit out: with whom it exchanges in each round, nearest first.
    #[inline]
    fn partners(&self) -> impl Iterator<Item = usize> + use<> {
        let pairs = self.pairs();
        let place = if self.rank < 2 * pairs { self.rank / 2 } else { self.rank - pairs };
        let rank_at = move |place| if place < pairs { 2 * place + 1 } else { place + pairs };
        doublings(self.size() - pairs).map(move |distance| rank_at(place ^ distance))
    }

    /// Rabenseifner's algorithm, for long arrays that lie as they travel: each round halves the part that a
    /// rank works on, and the results are then gathered. Each element is the same expression as in
    /// [`Self::all_reduce`], so its bits do not depend on the length.
    pub async fn all_reduce_in_halves(
        &self,
        [input, output]: [&Buffer; 2],
        unit: usize,
        operation: Predefined,
    ) -> Result {
        let whole = 0..output.bytes();
        let (mate, mut source, mut scratch) = (self.mate(), input, Vec::new());
        if let Some(mate) = mate.filter(|_| self.rank.is_multiple_of(2)) {
            self.send(mate, input).await?;
            return self.receive_into(mate, output).await;
        } else if let Some(mate) = mate {
            scratch = self.receive(mate, whole.len()).await?;
            combine_after(&scratch, [input, output], whole.clone(), operation);
            source = output;
        }
        let (mut kept, mut given) = (whole, Vec::new());
        for partner in self.partners() {
            let middle = kept.start + kept.len() / unit / 2 * unit;
            let (is_lower, peer) = (self.rank < partner, self.member(partner));
            let halves = [kept.start..middle, middle..kept.end];
            let [own, theirs] =
                if is_lower { halves } else { [halves[1].clone(), halves[0].clone()] };
            let (mut round, is_output_free) = (self.round(), source.base != output.base);
            if is_lower && is_output_free {
                round.receive_part(peer, Part(output.clone(), own.clone()));
            } else {
                scratch.resize(own.len(), 0);
                round.receive(peer, Destination::Own(std::mem::take(&mut scratch)));
            }
            round.send(peer, &Part(source.clone(), theirs.clone()));
            scratch = round.finish().await?;
            if !is_lower {
                combine_after(&scratch, [source, output], own.clone(), operation);
            } else if is_output_free {
                output.change(own.clone(), |higher| {
                    operation.combine(source.plain(own.clone()), higher)
                });
            } else {
                operation.combine(output.plain(own.clone()), &mut scratch);
                output.unpack(own.start, &scratch);
            }
            given.push((peer, own.clone(), theirs));
            (kept, source) = (own, output);
        }
        for (peer, own, theirs) in given.into_iter().rev() {
            let mut round = self.round();
            round.receive_part(peer, Part(output.clone(), theirs));
            round.send(peer, &Part(output.clone(), own));
            round.finish().await?;
        }
        match mate {
            Some(mate) => self.send(mate, output).await,
            None => Ok(()),
        }
    }

    /// Recursive doubling. Partners compute the same expression, so all ranks get the same bits.
    pub async fn all_reduce(&self, mut own: Vec<u8>, reduction: &Reduction) -> Result<Vec<u8>> {
        let mate = self.mate();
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
        for partner in self.partners() {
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
