//! Algorithms that move packed bytes and leave them as they are.
//!
//! `bounds` has one more entry than there are ranks: rank r's block is `bounds[r]..bounds[r + 1]`.

use bytemuck::{Pod, bytes_of, cast_slice, pod_collect_to_vec};
use cmde_protocol::Rank;

use super::team::{Team, check_size};
use crate::mpi::endpoint::{Destination, Part, Payload};
use crate::mpi::error::zeroed;
use crate::mpi::{Buffer, Result};

/// The bounds of blocks of these sizes, end to end.
pub fn bounds(sizes: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let ends = sizes.into_iter().scan(0usize, |end, size| {
        *end = end.saturating_add(size);
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

/// 1, 2, 4 and so on, below `limit`.
pub(super) fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().trailing_zeros()).map(|power| 1 << power)
}

/// A rank's place in a binomial tree, counted from the root. Its subtree is `place..end`.
struct Tree {
    place: usize,
    end: usize,
    /// The distance back to its parent. Its children are at each smaller power of two ahead.
    reach: usize,
}

impl Tree {
    /// Each child's distance, and that to its subtree's end, nearest first.
    fn children(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + use<> {
        let size = self.end - self.place;
        doublings(size).map(move |distance| (distance, size.min(2 * distance)))
    }
}

impl Team {
    fn tree(&self, root: usize) -> Tree {
        let place = (self.rank + self.size() - root) % self.size();
        let reach = if place == 0 { self.size() } else { 1 << place.trailing_zeros() };
        Tree { place, end: self.size().min(place + reach), reach }
    }

    /// The bounds of `count` blocks, starting at this rank's and going round.
    fn bounds_from_here(&self, all: &[usize], count: usize) -> Vec<usize> {
        let ranks = (0..count).map(|distance| (self.rank + distance) % self.size());
        bounds(ranks.map(|rank| all[rank + 1] - all[rank]))
    }

    pub async fn barrier(&self) -> Result {
        for distance in doublings(self.size()) {
            self.exchange(self.after(distance), &[], self.before(distance), Vec::new()).await?;
        }
        Ok(())
    }

    /// From whom this rank gets what `root` broadcasts.
    pub fn parent(&self, root: usize) -> Option<Rank> {
        (self.rank != root).then(|| self.before(self.tree(root).reach))
    }

    /// The rest of a broadcast, for a rank that has the message.
    pub async fn pass_down(&self, root: usize, message: &(impl Payload + ?Sized)) -> Result {
        let mut round = self.round();
        for (distance, _) in self.tree(root).children().rev() {
            round.send(self.after(distance), message);
        }
        round.finish().await.map(drop)
    }

    /// `bytes` counts at the root, and elsewhere only its length does.
    pub async fn broadcast(&self, root: usize, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        if let Some(parent) = self.parent(root) {
            bytes = self.receive(parent, bytes.len()).await?;
        }
        self.pass_down(root, &bytes[..]).await?;
        Ok(bytes)
    }

    /// The root alone knows the true size, and so chooses whether the message goes `in_shares`. An empty message
    /// down the tree is followed by that choice.
    pub async fn broadcast_as_root_chooses(
        &self,
        root: usize,
        buffer: &Buffer,
        mut in_shares: bool,
    ) -> Result {
        if let Some(parent) = self.parent(root) {
            let sent = self.receive_any_size(parent, Destination::Program(buffer.clone())).await;
            in_shares =
                sent == 0 && self.receive_any_size(parent, Destination::Own(vec![0])).await > 0;
            self.defer(if in_shares { Ok(()) } else { check_size(sent, buffer.bytes()) })?;
        }
        if !in_shares && !self.has_failed() && buffer.bytes() > 0 {
            return self.pass_down(root, buffer).await;
        }
        for bytes in [0, usize::from(in_shares)] {
            self.pass_down(root, &[0][..bytes]).await?;
        }
        if in_shares { self.broadcast_in_shares(root, buffer).await } else { Ok(()) }
    }

    /// The root gives each rank a share of the message, and the shares go round the ring.
    async fn broadcast_in_shares(&self, root: usize, buffer: &Buffer) -> Result {
        let (size, tree) = (self.size(), self.tree(root));
        let bound = |place: usize| (buffer.bytes() as u128 * place as u128 / size as u128) as usize;
        let shares = |from: usize, to: usize| Part(buffer.clone(), bound(from)..bound(to));
        if let Some(parent) = self.parent(root) {
            let mut round = self.round();
            round.receive_part(parent, shares(tree.place, tree.end));
            round.finish().await?;
        }
        let mut round = self.round();
        for (distance, end) in tree.children().rev() {
            round.send(self.after(distance), &shares(tree.place + distance, tree.place + end));
        }
        round.finish().await?;
        let share = |back: usize| {
            let place = (tree.place + size - back) % size;
            shares(place, place + 1)
        };
        // The root has it all, and its buffer may be read-only.
        for turn in 0..size - 1 {
            let mut round = self.round();
            if tree.place > 0 {
                round.receive_part(self.before(1), share(turn + 1));
            }
            if tree.place + 1 < size {
                round.send(self.after(1), &share(turn));
            }
            round.finish().await?;
        }
        Ok(())
    }

    /// Returns all the blocks at the root. Each is as long as `own`.
    pub async fn gather(&self, root: usize, own: Vec<u8>) -> Result<Option<Vec<u8>>> {
        let (tree, block, mut blocks) = (self.tree(root), own.len(), own);
        for (distance, end) in tree.children() {
            blocks.extend(self.receive(self.after(distance), (end - distance) * block).await?);
        }
        if let Some(parent) = self.parent(root) {
            return self.send(parent, &blocks[..]).await.map(|()| None);
        }
        blocks.rotate_right(root * block);
        Ok(Some(blocks))
    }

    /// Returns this rank's block. `blocks` counts only at the root.
    pub async fn scatter(
        &self,
        root: usize,
        mut blocks: Vec<u8>,
        all: &[usize],
    ) -> Result<Vec<u8>> {
        let tree = self.tree(root);
        let bounds = self.bounds_from_here(all, tree.end - tree.place);
        match self.parent(root) {
            Some(parent) => blocks = self.receive(parent, bounds[tree.end - tree.place]).await?,
            None => blocks.rotate_left(all[root]),
        }
        let mut round = self.round();
        for (distance, end) in tree.children().rev() {
            round.send(self.after(distance), &blocks[bounds[distance]..bounds[end]]);
        }
        round.finish().await?;
        blocks.truncate(bounds[1]);
        Ok(blocks)
    }

    /// Returns all the blocks. Each round doubles what a rank holds.
    pub async fn all_gather(&self, own: Vec<u8>, all: &[usize]) -> Result<Vec<u8>> {
        let (bounds, mut held) = (self.bounds_from_here(all, self.size()), own);

        for distance in doublings(self.size()) {
            let count = distance.min(self.size() - distance);
            let room = zeroed(bounds[distance + count] - bounds[distance])?;
            let (to, from) = (self.before(distance), self.after(distance));
            held.extend(self.exchange(to, &held[..bounds[count]], from, room).await?);
        }
        held.rotate_right(all[self.rank]);
        Ok(held)
    }

    /// Exchanges small blocks of one size. The block at place n has n ranks to go, and moves by each power
    /// of two in n.
    pub async fn all_to_all(&self, mut moving: Vec<u8>) -> Result<Vec<u8>> {
        let block = moving.len() / self.size();
        moving.rotate_left(self.rank * block);
        for distance in doublings(self.size()) {
            let due = moving.chunks(block).enumerate().filter(|(place, _)| place & distance != 0);
            let outgoing: Vec<u8> = due.flat_map(|(_, bytes)| bytes).copied().collect();
            let room = vec![0; outgoing.len()];
            let incoming =
                self.exchange(self.after(distance), &outgoing, self.before(distance), room).await?;
            let due =
                moving.chunks_mut(block).enumerate().filter(|(place, _)| place & distance != 0);
            due.zip(incoming.chunks(block))
                .for_each(|((_, bytes), new)| bytes.copy_from_slice(new));
        }
        let come_from = |source: usize| {
            &moving[(self.rank + self.size() - source) % self.size() * block..][..block]
        };
        Ok((0..self.size()).flat_map(come_from).copied().collect())
    }

    // The rest are for what the library itself has to agree on.

    pub async fn share_value<T: Pod>(&self, root: usize, value: T) -> Result<T> {
        Ok(bytemuck::pod_read_unaligned(&self.broadcast(root, bytes_of(&value).to_vec()).await?))
    }

    pub async fn share_list<T: Pod>(&self, root: usize, mut list: Vec<T>) -> Result<Vec<T>> {
        list.resize(self.share_value(root, list.len()).await?, T::zeroed());
        Ok(pod_collect_to_vec(&self.broadcast(root, cast_slice(&list).to_vec()).await?))
    }

    pub async fn gather_values<T: Pod>(&self, own: T) -> Result<Vec<T>> {
        let all = bounds(std::iter::repeat_n(size_of::<T>(), self.size()));
        Ok(pod_collect_to_vec(&self.all_gather(bytes_of(&own).to_vec(), &all).await?))
    }

    pub async fn swap_values<T: Pod>(
        &self,
        other: Rank,
        own: &[T],
        expected: usize,
    ) -> Result<Vec<T>> {
        let room = zeroed(expected.saturating_mul(size_of::<T>()))?;
        Ok(pod_collect_to_vec(&self.exchange(other, cast_slice(own), other, room).await?))
    }
}
