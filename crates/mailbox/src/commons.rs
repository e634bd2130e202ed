//! The memory that the ranks of one job share on one executor: who sits where, their bells, and a
//! lane from each to each. Lanes are never reset. Each record names the incarnation it is for.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cmde_protocol::limits::{KIB, MIB};
use cmde_protocol::{Incarnation, Rank};

use crate::mapping::{Line, Mapping};
use crate::ring::{Cursors, Ring};
use crate::sys::{AtomicU32, AtomicU64};

/// Only so many places have lanes, whose memory grows as the square. Ranks in later places use
/// their outbox and inbox alone.
const PLACES_WITH_LANES: u32 = 64;
const PAGE_BYTES: usize = 4096;
const DIRECTORY: usize = 128;

#[derive(Clone)]
pub(crate) struct Layout {
    pub mapping: Arc<Mapping>,
    offsets: Offsets,
}

#[derive(Clone, Copy)]
struct Offsets {
    laned: usize,
    lane_bytes: usize,
    bells: usize,
    cursors: usize,
    lanes: usize,
    end: usize,
}

impl Offsets {
    fn new(ranks: u32, places: u32) -> Self {
        let laned = places.min(PLACES_WITH_LANES) as usize;
        let lane_bytes = if laned <= 8 { MIB } else { 256 * KIB };
        let bells = (DIRECTORY + ranks as usize * size_of::<u64>()).next_multiple_of(PAGE_BYTES);
        let cursors = bells + places as usize * size_of::<Line<AtomicU32>>();
        let lanes = (cursors + laned * laned * size_of::<Cursors>()).next_multiple_of(PAGE_BYTES);
        Self { laned, lane_bytes, bells, cursors, lanes, end: lanes + laned * laned * lane_bytes }
    }
}

impl Layout {
    pub fn of(mapping: Mapping) -> Self {
        let [ranks, places] =
            mapping.view::<[AtomicU32; 2]>(0).each_ref().map(|word| word.load(Ordering::Relaxed));
        Self { mapping: Arc::new(mapping), offsets: Offsets::new(ranks, places) }
    }

    pub fn places_with_lanes(&self) -> u32 {
        self.offsets.laned as u32
    }

    #[inline]
    fn entry(&self, rank: Rank) -> &AtomicU64 {
        self.mapping.view(DIRECTORY + rank.index() * size_of::<u64>())
    }

    /// The place and incarnation of a rank that is here.
    #[inline]
    pub fn find(&self, rank: Rank) -> Option<(u32, Incarnation)> {
        let entry = self.entry(rank).load(Ordering::Acquire);
        (entry != 0).then_some(((entry >> 32) as u32, Incarnation(entry as u32)))
    }

    pub fn set(&self, rank: Rank, seated: Option<(u32, Incarnation)>) {
        let entry = seated
            .map_or(0, |(place, incarnation)| u64::from(place) << 32 | u64::from(incarnation.0));
        self.entry(rank).store(entry, Ordering::Release);
    }

    #[inline]
    pub fn bell(&self, place: u32) -> &AtomicU32 {
        let offset = self.offsets.bells + place as usize * size_of::<Line<AtomicU32>>();
        &self.mapping.view::<Line<AtomicU32>>(offset).0
    }

    pub fn lane(&self, from: u32, to: u32) -> Ring {
        let Offsets { laned, lane_bytes, cursors, lanes, .. } = self.offsets;
        let index = to as usize * laned + from as usize;
        Ring::new(
            self.mapping.clone(),
            cursors + index * size_of::<Cursors>(),
            lanes + index * lane_bytes,
            lane_bytes,
        )
        .spaced()
    }
}

/// The executor's hold on a commons.
pub struct Commons {
    pub(crate) layout: Layout,
    pub(crate) file: File,
    pub(crate) ranks: u32,
    /// A place is free when this list is the only owner of its `Arc`.
    places: Vec<Arc<u32>>,
}

impl Commons {
    pub fn new(ranks: u32, places: u32) -> io::Result<Self> {
        let (mapping, file) = Mapping::create("cmde-commons", Offsets::new(ranks, places).end)?;
        for (word, value) in mapping.view::<[AtomicU32; 2]>(0).iter().zip([ranks, places]) {
            word.store(value, Ordering::Relaxed);
        }
        Ok(Self {
            layout: Layout::of(mapping),
            file,
            ranks,
            places: (0..places).map(Arc::new).collect(),
        })
    }

    /// The place stays taken until the result is dropped, which must wait for its rank's death.
    pub(crate) fn take_place(&self) -> Option<Arc<u32>> {
        self.places.iter().find(|place| Arc::strong_count(place) == 1).cloned()
    }
}
