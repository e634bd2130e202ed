//! How memory is cut into chunks. An image stores only the pages that have changed since the one
//! before, and names that one's chunks for the rest.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::pool::Buffer;
use cmde_protocol::store::ChunkHash;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::description::PAGE_BYTES;
use crate::{Error, unsupported};

pub const CHUNK_BYTES: usize = 1 << 20;
pub(crate) const PAGE: usize = PAGE_BYTES as usize;
const PAGES_PER_CHUNK: usize = CHUNK_BYTES / PAGE;

/// A window is stored afresh when it has this many layers, or they hold twice what it needs.
const LAYERS_IN_WINDOW: usize = 24;
/// A list of so many chunks fits in a frame.
const LAYERS_IN_IMAGE: usize = 400_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Space {
    Process(usize),
    Blob(usize),
    /// Its part of the memory that it has in common with other process trees.
    Common,
}

/// Up to a chunk's worth of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Window {
    pub space: Space,
    pub start: u64,
}

/// Some of a window's pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pages([u64; PAGES_PER_CHUNK / 64]);

impl Pages {
    fn has(&self, page: usize) -> bool {
        self.0[page / 64] >> (page % 64) & 1 == 1
    }

    fn iter(self) -> impl Iterator<Item = usize> {
        (0..PAGES_PER_CHUNK).filter(move |&page| self.has(page))
    }

    fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// The stretches of adjacent pages, in bytes from the window's start.
    pub fn stretches(self) -> Vec<Range<usize>> {
        let mut stretches: Vec<Range<usize>> = Vec::new();
        for offset in self.iter().map(|page| page * PAGE) {
            match stretches.last_mut() {
                Some(last) if last.end == offset => last.end += PAGE,
                _ => stretches.push(offset..offset + PAGE),
            }
        }
        stretches
    }
}

impl FromIterator<usize> for Pages {
    fn from_iter<I: IntoIterator<Item = usize>>(all: I) -> Self {
        let mut pages = Self::default();
        all.into_iter().for_each(|page| pages.0[page / 64] |= 1 << (page % 64));
        pages
    }
}

/// A chunk, and where it belongs. No page is current in two layers, and zero pages are in none.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub chunk: ChunkHash,
    pub(crate) window: Window,
    /// The pages that the chunk holds, end to end, and those of them that this image uses.
    held: Pages,
    current: Pages,
}

impl Layer {
    /// How much of the image's memory it gives.
    pub fn bytes(&self) -> u64 {
        (self.current.count() * PAGE) as u64
    }

    pub fn is_common(&self) -> bool {
        self.window.space == Space::Common
    }

    pub fn chunk_bytes(&self) -> u64 {
        (self.held.count() * PAGE) as u64
    }

    /// The addresses that it gives.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let start = self.window.start;
        let stretches = self.current.stretches().into_iter();
        stretches.map(move |stretch| start + stretch.start as u64..start + stretch.end as u64)
    }

    /// Each stretch of current pages: its address, and its bytes in `chunk`.
    pub(crate) fn parts<'a>(&self, chunk: &'a [u8]) -> Result<Vec<(u64, &'a [u8])>, Error> {
        if chunk.len() as u64 != self.chunk_bytes()
            || self.current.iter().any(|page| !self.held.has(page))
        {
            return unsupported("a chunk has the wrong size");
        }
        let part = |stretch: Range<usize>| {
            let before = self.held.iter().take_while(|page| page * PAGE < stretch.start).count();
            (self.window.start + stretch.start as u64, &chunk[before * PAGE..][..stretch.len()])
        };
        Ok(self.current.stretches().into_iter().map(part).collect())
    }
}

/// A file, and when it last changed.
pub(crate) type Version = (crate::process_tree::FileId, [i64; 2]);
/// A part of a file that is mapped as code: its offset and length.
pub(crate) type Code = (Version, u64, u64);

struct Stored {
    /// Of each page. Zero stands for a page of zeros.
    hashes: Vec<u128>,
    layers: Vec<Layer>,
    code: Option<Code>,
}

/// What the last image held. It takes a 256th of that image's size.
#[derive(Default)]
pub struct History {
    earlier: HashMap<Window, Stored>,
    now: HashMap<Window, Stored>,
    layers_in_window: usize,
}

impl History {
    pub(crate) fn begin_image(&mut self) {
        // An image that was given up before it read anything changes nothing.
        if !self.now.is_empty() {
            self.earlier = std::mem::take(&mut self.now);
        }
        self.layers_in_window = (LAYERS_IN_IMAGE / self.earlier.len().max(1)).min(LAYERS_IN_WINDOW);
    }

    /// The layers of a window that need not be read again.
    pub(crate) fn recall(&mut self, window: Window, code: Code) -> Option<Vec<Layer>> {
        self.earlier.get(&window).filter(|stored| stored.code == Some(code))?;
        let stored = self.earlier.remove(&window)?;
        Some(self.now.entry(window).or_insert(stored).layers.clone())
    }

    /// Takes a window whose `read` pages are in `buffer`, each at its own place. Returns its layers,
    /// with the chunk of the one that is new.
    pub(crate) fn store(
        &mut self,
        window: Window,
        code: Option<Code>,
        read: Pages,
        mut buffer: Buffer,
    ) -> Vec<(Layer, Option<Bytes>)> {
        let bytes = buffer.as_mut();
        let hash = |(page, bytes): (usize, &[u8])| match read.has(page) && bytes != [0; PAGE] {
            true => xxh3_128(bytes) | 1,
            false => 0,
        };
        let hashes: Vec<u128> = bytes.chunks(PAGE).enumerate().map(hash).collect();
        let live: Pages = (0..hashes.len()).filter(|&page| hashes[page] != 0).collect();

        let (mut layers, mut fresh) = (Vec::new(), live);
        if let Some(Stored { hashes: old, layers: mut kept, .. }) = self.earlier.remove(&window) {
            let is_same = |page: &usize| old.get(*page) == hashes.get(*page);
            for layer in &mut kept {
                layer.current = layer.current.iter().filter(is_same).collect();
            }
            kept.retain(|layer| layer.bytes() > 0);
            let changed: Pages = live.iter().filter(|page| !is_same(page)).collect();
            let held = changed.count() + kept.iter().map(|layer| layer.held.count()).sum::<usize>();
            let count = kept.len() + usize::from(changed.count() > 0);
            if count <= self.layers_in_window && held <= 2 * live.count() {
                (layers, fresh) = (kept, changed);
            }
        }
        let mut parts: Vec<_> = layers.iter().map(|&layer| (layer, None)).collect();
        let mut filled = 0;
        for stretch in fresh.stretches() {
            if stretch.start != filled {
                bytes.copy_within(stretch.clone(), filled);
            }
            filled += stretch.len();
        }
        if filled > 0 {
            let chunk = buffer.freeze().slice(..filled);
            let layer =
                Layer { chunk: blake3::hash(&chunk).into(), window, held: fresh, current: fresh };
            layers.push(layer);
            parts.push((layer, Some(chunk)));
        }
        if !layers.is_empty() {
            self.now.insert(window, Stored { hashes, layers, code });
        }
        parts
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const WINDOW: Window = Window { space: Space::Process(0), start: 0 };
    const PAGES: usize = 40;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: proptest::test_runner::RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn each_image_gives_back_its_memory_and_holds_at_most_twice_that(
            images in prop::collection::vec(prop::collection::vec((0..PAGES, 0..4u8), 0..12), 1..60),
        ) {
            let (mut history, mut chunks) = (History::default(), HashMap::new());
            let mut memory = vec![0u8; PAGES * PAGE];
            for changes in images {
                changes.into_iter().for_each(|(page, value)| memory[page * PAGE + page] = value);
                let mut buffer = Buffer::new(memory.len());
                buffer.as_mut().copy_from_slice(&memory);
                history.begin_image();
                let (mut restored, mut held, mut used) = (vec![0; memory.len()], 0, 0);
                for (layer, chunk) in history.store(WINDOW, None, (0..PAGES).collect(), buffer) {
                    chunks.extend(chunk.map(|chunk| (layer.chunk, chunk)));
                    (held, used) = (held + layer.chunk_bytes(), used + layer.bytes());
                    for (address, bytes) in layer.parts(&chunks[&layer.chunk]).unwrap() {
                        restored[address as usize..][..bytes.len()].copy_from_slice(bytes);
                    }
                }
                let live = memory.chunks(PAGE).filter(|page| *page != [0; PAGE]).count();
                prop_assert!(restored == memory && used == (live * PAGE) as u64 && held <= 2 * used);
            }
        }
    }
}
