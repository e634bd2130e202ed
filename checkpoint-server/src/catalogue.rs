//! Who needs which chunk. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use cmde_protocol::store::{ChunkHash, ImageKey, LiveImages};

pub type Chunks = BTreeSet<ChunkHash>;

#[derive(Default)]
pub struct Catalogue {
    /// How many uploads and images hold each chunk.
    holders: HashMap<ChunkHash, u32>,
    images: BTreeMap<ImageKey, Chunks>,
}

impl Catalogue {
    /// Adds a chunk to an upload's lease. One that is stored already needs it just as much.
    pub fn lease(&mut self, lease: &mut Chunks, hash: ChunkHash) {
        if lease.insert(hash) {
            *self.holders.entry(hash).or_default() += 1;
        }
    }

    /// Ends a lease, and returns the chunks that nobody holds now.
    pub fn release(&mut self, lease: Chunks) -> Vec<ChunkHash> {
        let mut free = Vec::new();
        for hash in lease {
            let holders = self.holders.entry(hash).or_insert(1);
            *holders -= 1;
            if *holders == 0 {
                self.holders.remove(&hash);
                free.push(hash);
            }
        }
        free
    }

    /// Turns a lease into an image's hold.
    pub fn commit(&mut self, key: ImageKey, mut lease: Chunks) -> Vec<ChunkHash> {
        match self.images.get_mut(&key) {
            None => drop(self.images.insert(key, std::mem::take(&mut lease))),
            Some(image) => lease.retain(|&hash| !image.insert(hash)),
        }
        self.release(lease)
    }

    pub fn is_held(&self, hash: &ChunkHash) -> bool {
        self.holders.contains_key(hash)
    }

    /// Drops the images that are not live, and returns them with the chunks that this frees.
    pub fn collect(&mut self, live: &LiveImages) -> (Vec<ImageKey>, Vec<ChunkHash>) {
        let dead: Vec<ImageKey> =
            self.images.keys().copied().filter(|&key| !live.contains(key)).collect();
        let leases: Vec<Chunks> = dead.iter().filter_map(|key| self.images.remove(key)).collect();
        (dead, leases.into_iter().flat_map(|lease| self.release(lease)).collect())
    }
}

#[cfg(test)]
mod tests {
    use cmde_protocol::{AttemptId, ImageId, Incarnation, Rank};

    use super::*;

    fn key(attempt: u64, number: u32) -> ImageKey {
        ImageKey {
            attempt: AttemptId(attempt),
            rank: Rank(0),
            id: ImageId { incarnation: Incarnation(1), number },
        }
    }

    fn leased(catalogue: &mut Catalogue, chunks: &[u8]) -> Chunks {
        let mut lease = Chunks::new();
        chunks.iter().for_each(|&byte| catalogue.lease(&mut lease, [byte; 32]));
        lease
    }

    #[test]
    fn an_upload_keeps_a_deduplicated_chunk_whose_image_dies() {
        let mut catalogue = Catalogue::default();
        let old = leased(&mut catalogue, &[1, 2]);
        catalogue.commit(key(1, 1), old);
        let upload = leased(&mut catalogue, &[2]);
        let nothing_live = LiveImages { next_attempt: AttemptId(2), ..LiveImages::default() };
        assert_eq!(catalogue.collect(&nothing_live), (vec![key(1, 1)], vec![[1; 32]]));
        assert_eq!(catalogue.release(upload), [[2; 32]]);
    }

    #[test]
    fn images_that_the_dispatcher_cannot_know_of_yet_are_kept() {
        let mut catalogue = Catalogue::default();
        for (chunk, key) in (0..).zip([key(1, 1), key(1, 2), key(1, 3), key(1, 4), key(2, 1)]) {
            let lease = leased(&mut catalogue, &[chunk]);
            catalogue.commit(key, lease);
        }
        let attempts = [(AttemptId(1), vec![vec![key(1, 2).id, key(1, 3).id]])].into();
        let live = LiveImages { next_attempt: AttemptId(2), attempts };
        assert_eq!(catalogue.collect(&live), (vec![key(1, 1)], vec![[0; 32]]));
    }
}
