//! The memory that the ranks of one job share on one executor: who sits where, their bells, and a
//! shared-memory queue from each to each. Shared-memory queues are never reset. Each record names the incarnation it is for.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cmde_protocol::limits::{KIB, MIB};
use cmde_protocol::{IncarnationNumber, Rank};

use crate::mapping::{Line, Mapping};
use crate::ring_buffer::{Cursors, RingBuffer};
use crate::sys::{AtomicU32, AtomicU64};

/// Only so many places have shared-memory queues, whose memory grows as the square. Ranks in later places use
/// their outbox and inbox alone.
const PLACES_WITH_SHM_QUEUES: u32 = 64;
const PAGE_BYTES: usize = 4096;
const DIRECTORY: usize = 128;

#[derive(Clone)]
pub(crate) struct Layout {
    pub mapping: Arc<Mapping>,
    offsets: Offsets,
}

#[derive(Clone, Copy)]
struct Offsets {
    shm_queued: usize,
    shm_queue_bytes: usize,
    bells: usize,
    cursors: usize,
    shm_queues: usize,
    end: usize,
}

impl Offsets {
    fn new(ranks: u32, places: u32) -> Self {
        let shm_queued = places.min(PLACES_WITH_SHM_QUEUES) as usize;
        let shm_queue_bytes = if shm_queued <= 8 { MIB } else { 256 * KIB };
        let bells = (DIRECTORY + ranks as usize * size_of::<u64>()).next_multiple_of(PAGE_BYTES);
        let cursors = bells + places as usize * size_of::<Line<AtomicU32>>();
        let shm_queues =
            (cursors + shm_queued * shm_queued * size_of::<Cursors>()).next_multiple_of(PAGE_BYTES);
        let end = shm_queues + shm_queued * shm_queued * shm_queue_bytes;
        Self { shm_queued, shm_queue_bytes, bells, cursors, shm_queues, end }
    }
}

impl Layout {
    pub fn of(mapping: Mapping) -> Self {
        let [ranks, places] =
            mapping.view::<[AtomicU32; 2]>(0).each_ref().map(|word| word.load(Ordering::Relaxed));
        Self { mapping: Arc::new(mapping), offsets: Offsets::new(ranks, places) }
    }

    pub fn places_with_shm_queues(&self) -> u32 {
        self.offsets.shm_queued as u32
    }

    #[inline]
    fn entry(&self, rank: Rank) -> &AtomicU64 {
        self.mapping.view(DIRECTORY + rank.index() * size_of::<u64>())
    }

    /// The place and incarnation of a rank that is here.
    #[inline]
    pub fn find(&self, rank: Rank) -> Option<(u32, IncarnationNumber)> {
        let entry = self.entry(rank).load(Ordering::Acquire);
        (entry != 0).then_some(((entry >> 32) as u32, IncarnationNumber(entry as u32)))
    }

    pub fn set(&self, rank: Rank, seated: Option<(u32, IncarnationNumber)>) {
        let entry = seated
            .map_or(0, |(place, incarnation)| u64::from(place) << 32 | u64::from(incarnation.0));
        self.entry(rank).store(entry, Ordering::Release);
    }

    #[inline]
    pub fn bell(&self, place: u32) -> &AtomicU32 {
        let offset = self.offsets.bells + place as usize * size_of::<Line<AtomicU32>>();
        &self.mapping.view::<Line<AtomicU32>>(offset).0
    }

    pub fn shm_queue(&self, from: u32, to: u32) -> RingBuffer {
        let Offsets { shm_queued, shm_queue_bytes, cursors, shm_queues, .. } = self.offsets;
        let index = to as usize * shm_queued + from as usize;
        let cursors = cursors + index * size_of::<Cursors>();
        let data = shm_queues + index * shm_queue_bytes;
        RingBuffer::new(self.mapping.clone(), cursors, data, shm_queue_bytes).spaced()
    }
}

/// The executor's hold on a node segment.
pub struct NodeSegment {
    pub(crate) layout: Layout,
    pub(crate) file: File,
    pub(crate) ranks: u32,
    /// A place is free when this list is the only owner of its `Arc`.
    places: Vec<Arc<u32>>,
}

impl NodeSegment {
    pub fn new(ranks: u32, places: u32) -> io::Result<Self> {
        let (mapping, file) =
            Mapping::create("cmde-node-segment", Offsets::new(ranks, places).end)?;
        for (word, value) in mapping.view::<[AtomicU32; 2]>(0).iter().zip([ranks, places]) {
            word.store(value, Ordering::Relaxed);
        }
        let places = (0..places).map(Arc::new).collect();
        Ok(Self { layout: Layout::of(mapping), file, ranks, places })
    }

    /// The place stays taken until the result is dropped, which must wait for its rank's death.
    pub(crate) fn take_place(&self) -> Option<Arc<u32>> {
        self.places.iter().find(|place| Arc::strong_count(place) == 1).cloned()
    }
}
