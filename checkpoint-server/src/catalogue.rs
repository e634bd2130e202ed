//! Who needs which chunk. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use cmde_protocol::control::Report;
use cmde_protocol::store::{ChunkHash, ImageKey, LiveImages};

pub type Chunks = BTreeSet<ChunkHash>;

#[derive(Default)]
pub struct Catalogue {
    /// How many uploads and images hold each chunk.
    holders: HashMap<ChunkHash, u32>,
    images: BTreeMap<ImageKey, Chunks>,
    /// Held, but no longer on disk.
    missing: Chunks,
    /// The images that the dispatcher knows to be whole here.
    told: BTreeSet<ImageKey>,
    has_changed: bool,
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
                self.missing.remove(&hash);
                free.push(hash);
            }
        }
        free
    }

    /// Has an image hold the leased chunks, which are all stored.
    pub fn commit(&mut self, key: ImageKey, lease: &Chunks) {
        let mut image = self.images.remove(&key).unwrap_or_default();
        lease.iter().for_each(|&hash| self.lease(&mut image, hash));
        self.images.insert(key, image);
        self.missing.retain(|hash| !lease.contains(hash));
        self.has_changed = true;
    }

    /// A chunk has turned out to be damaged or gone.
    pub fn lose(&mut self, hash: ChunkHash) {
        self.has_changed |= self.is_held(&hash) && self.missing.insert(hash);
    }

    /// Notes the held chunks that are not stored.
    pub fn check(&mut self, is_stored: impl Fn(&ChunkHash) -> bool) {
        self.missing = self.holders.keys().filter(|hash| !is_stored(hash)).copied().collect();
    }

    pub fn listing(&self, key: ImageKey) -> Option<&Chunks> {
        self.images.get(&key)
    }

    pub fn is_empty(&self) -> bool {
        self.holders.is_empty()
    }

    /// A dispatcher has come that may have missed any news, and so believe the opposite of each image.
    pub fn tell_afresh(&mut self) {
        let broken = self.images.iter().filter(|(_, chunks)| !chunks.is_disjoint(&self.missing));
        (self.told, self.has_changed) = (broken.map(|(key, _)| *key).collect(), true);
    }

    /// Which images have become whole since the last call, and which are whole no longer.
    pub fn take_news(&mut self) -> Vec<Report> {
        if !std::mem::take(&mut self.has_changed) {
            return Vec::new();
        }
        let whole = self.images.iter().filter(|(_, chunks)| chunks.is_disjoint(&self.missing));
        let whole: BTreeSet<ImageKey> = whole.map(|(key, _)| *key).collect();
        let news = [(&whole - &self.told, true), (&self.told - &whole, false)];
        self.told = whole;
        let news = news.into_iter().filter(|(images, _)| !images.is_empty());
        let report =
            |(images, are_whole)| Report::Holding { images: Vec::from_iter(images), are_whole };
        news.map(report).collect()
    }

    pub fn is_held(&self, hash: &ChunkHash) -> bool {
        self.holders.contains_key(hash)
    }

    /// Drops the images that are not live, and returns them with the chunks that this frees.
    pub fn collect(&mut self, live: &LiveImages) -> (Vec<ImageKey>, Vec<ChunkHash>) {
        let dead: Vec<ImageKey> =
            self.images.keys().copied().filter(|&key| !live.contains(key)).collect();
        self.has_changed |= !dead.is_empty();
        let leases: Vec<Chunks> = dead.iter().filter_map(|key| self.images.remove(key)).collect();
        (dead, leases.into_iter().flat_map(|lease| self.release(lease)).collect())
    }
}

#[cfg(test)]
mod tests {
    use cmde_protocol::{AttemptId, ImageId, IncarnationNumber, Rank};

    use super::*;

    fn key(attempt: u64, number: u32) -> ImageKey {
        ImageKey::Image {
            attempt: AttemptId(attempt),
            rank: Rank(0),
            id: ImageId { incarnation: IncarnationNumber(1), number },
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
        catalogue.commit(key(1, 1), &old);
        catalogue.release(old);
        let upload = leased(&mut catalogue, &[2]);
        let nothing_live = LiveImages { next_attempt: AttemptId(2), ..LiveImages::default() };
        assert_eq!(catalogue.collect(&nothing_live), (vec![key(1, 1)], vec![[1; 32]]));
        assert_eq!(catalogue.release(upload), [[2; 32]]);
    }

    #[test]
    fn a_new_dispatcher_hears_of_an_image_that_broke_while_it_was_away() {
        let mut catalogue = Catalogue::default();
        for chunk in [1, 2] {
            let lease = leased(&mut catalogue, &[chunk]);
            catalogue.commit(key(1, chunk.into()), &lease);
        }
        catalogue.lose([2; 32]);
        catalogue.take_news();
        catalogue.tell_afresh();
        let holding =
            |number, are_whole| Report::Holding { images: vec![key(1, number)], are_whole };
        assert_eq!(catalogue.take_news(), [holding(1, true), holding(2, false)]);
    }

    #[test]
    fn images_that_the_dispatcher_cannot_know_of_yet_are_kept() {
        let mut catalogue = Catalogue::default();
        for (chunk, key) in (0..).zip([key(1, 1), key(1, 2), key(1, 3), key(1, 4), key(2, 1)]) {
            let lease = leased(&mut catalogue, &[chunk]);
            catalogue.commit(key, &lease);
            catalogue.release(lease);
        }
        let attempts = [(
            AttemptId(1),
            vec![
                [2, 3].map(|number| ImageId { incarnation: IncarnationNumber(1), number }).to_vec(),
            ],
        )]
        .into();
        let live = LiveImages { next_attempt: AttemptId(2), attempts, ..LiveImages::default() };
        assert_eq!(catalogue.collect(&live), (vec![key(1, 1)], vec![[0; 32]]));
    }
}
