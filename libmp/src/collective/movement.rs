//! Collectives that move data and leave it as it is.

use super::{Collective, bounds, check_size, doublings};
use crate::error::Result;

/// Up to this, an all-to-all is better off forwarding blocks than sending each rank a message.
const FORWARDED_BLOCK_BYTES: usize = 256;

/// A rank's place in a binomial tree, counted from the root. Its subtree is `place..end`.
struct Tree {
    place: usize,
    end: usize,
    /// The distance back to its parent. Its children are at each smaller power of two ahead.
    reach: usize,
}

impl Tree {
    /// Each child's distance, and its subtree's end, nearest first.
    fn children(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + use<> {
        let Self { place, end, .. } = *self;
        doublings(end - place).map(move |distance| (distance, end.min(place + 2 * distance)))
    }
}

impl Collective<'_> {
    fn tree(&self, root: usize) -> Tree {
        let place = self.before(root);
        let reach = if place == 0 { self.size } else { 1 << place.trailing_zeros() };
        Tree { place, end: self.size.min(place + reach), reach }
    }

    /// The bounds of `count` blocks, starting at this rank's and going round.
    fn bounds_from_here(&self, all: &[usize], count: usize) -> Vec<usize> {
        bounds(
            (0..count).map(|distance| self.after(distance)).map(|rank| all[rank + 1] - all[rank]),
        )
    }

    pub fn barrier(&mut self) -> Result {
        doublings(self.size).try_for_each(|distance| {
            self.exchange(self.after(distance), &[], self.before(distance), &mut [])
        })
    }

    /// A broadcast, for every rank but the root.
    pub fn broadcast(&mut self, root: usize, bytes: &mut [u8]) -> Result {
        self.receive(self.before(self.tree(root).reach), bytes)?;
        self.pass_down(root, bytes);
        Ok(())
    }

    /// The root's whole part in a broadcast.
    pub fn pass_down(&mut self, root: usize, bytes: &[u8]) {
        for (distance, _) in self.tree(root).children().rev() {
            self.send(self.after(distance), bytes);
        }
    }

    /// Returns all the blocks at the root.
    pub fn gather(&mut self, root: usize, own: &[u8], all: &[usize]) -> Result<Option<Vec<u8>>> {
        let tree = self.tree(root);
        let bounds = self.bounds_from_here(all, tree.end - tree.place);
        check_size(own.len(), bounds[1])?;
        let mut blocks = own.to_vec();
        blocks.resize(bounds[tree.end - tree.place], 0);
        for (distance, end) in tree.children() {
            self.receive(
                self.after(distance),
                &mut blocks[bounds[distance]..bounds[end - tree.place]],
            )?;
        }
        if tree.place > 0 {
            self.send(self.before(tree.reach), &blocks);
            return Ok(None);
        }
        blocks.rotate_right(all[root]);
        Ok(Some(blocks))
    }

    /// Returns this rank's block. `blocks` counts only at the root.
    pub fn scatter(&mut self, root: usize, blocks: &[u8], all: &[usize]) -> Result<Vec<u8>> {
        let tree = self.tree(root);
        let bounds = self.bounds_from_here(all, tree.end - tree.place);
        let mut subtree;
        if tree.place == 0 {
            subtree = [&blocks[all[root]..], &blocks[..all[root]]].concat();
        } else {
            subtree = vec![0; bounds[tree.end - tree.place]];
            self.receive(self.before(tree.reach), &mut subtree)?;
        }
        for (distance, end) in tree.children().rev() {
            self.send(self.after(distance), &subtree[bounds[distance]..bounds[end - tree.place]]);
        }
        subtree.truncate(bounds[1]);
        Ok(subtree)
    }

    /// `blocks` has this rank's own in its place already. Each round doubles what a rank holds.
    pub fn all_gather(&mut self, blocks: &mut [u8], all: &[usize]) -> Result {
        let bounds = self.bounds_from_here(all, self.size);
        blocks.rotate_left(all[self.rank]);
        for distance in doublings(self.size) {
            let count = distance.min(self.size - distance);
            let (held, rest) = blocks.split_at_mut(bounds[distance]);
            let wanted = &mut rest[..bounds[distance + count] - bounds[distance]];
            self.exchange(
                self.before(distance),
                &held[..bounds[count]],
                self.after(distance),
                wanted,
            )?;
        }
        blocks.rotate_right(all[self.rank]);
        Ok(())
    }

    /// For blocks of one size.
    pub fn all_to_all(&mut self, sent: &[u8], received: &mut [u8]) -> Result {
        check_size(sent.len(), received.len())?;
        let block = sent.len() / self.size;
        if block > FORWARDED_BLOCK_BYTES || block == 0 {
            let bounds = bounds(vec![block; self.size]);
            return self.all_to_all_directly(sent, &bounds, received, &bounds);
        }
        // The block at place n has n ranks to go, and moves by each power of two in n.
        let mut moving = sent.to_vec();
        moving.rotate_left(self.rank * block);
        for distance in doublings(self.size) {
            let due = moving.chunks(block).enumerate().filter(|(place, _)| place & distance != 0);
            let outgoing: Vec<u8> = due.flat_map(|(_, bytes)| bytes).copied().collect();
            let mut incoming = vec![0; outgoing.len()];
            self.exchange(self.after(distance), &outgoing, self.before(distance), &mut incoming)?;
            let due =
                moving.chunks_mut(block).enumerate().filter(|(place, _)| place & distance != 0);
            due.zip(incoming.chunks(block))
                .for_each(|((_, bytes), new)| bytes.copy_from_slice(new));
        }
        for (distance, bytes) in moving.chunks(block).enumerate() {
            received[self.before(distance) * block..][..block].copy_from_slice(bytes);
        }
        Ok(())
    }

    /// One round for each other rank, since nobody knows the sizes that others exchange.
    pub fn all_to_all_directly(
        &mut self,
        sent: &[u8],
        sent_bounds: &[usize],
        received: &mut [u8],
        received_bounds: &[usize],
    ) -> Result {
        for distance in 0..self.size {
            let (to, from) = (self.after(distance), self.before(distance));
            let outgoing = &sent[sent_bounds[to]..sent_bounds[to + 1]];
            let incoming = &mut received[received_bounds[from]..received_bounds[from + 1]];
            if distance == 0 {
                check_size(outgoing.len(), incoming.len())?;
                incoming.copy_from_slice(outgoing);
            } else {
                self.exchange(to, outgoing, from, incoming)?;
            }
        }
        Ok(())
    }
}
