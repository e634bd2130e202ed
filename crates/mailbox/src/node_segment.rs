//! The memory that the ranks of one job share on one executor: who sits where, their bells, and a
//! shared-memory queue from each to each. Queues are never reset. Each record names the incarnation it is for.
//!
//! The library of release 0.1.0 knows the directory and the bells, and is given no queues.

use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cmde_protocol::limits::{KIB, MIB, RANKS};
use cmde_protocol::{IncarnationNumber, Rank};

use crate::mapping::{Line, Mapping, Shared, grow, sealed_file};
use crate::ring_buffer::{PAGE_BYTES, RingBuffer};
use crate::sys::{AtomicU32, AtomicU64};
use crate::{doorbell, flag};

/// The queue segment grows as the square of this, though only queues in use take memory. Ranks in
/// later places use their outbox and inbox alone.
const PLACES_WITH_SHM_QUEUES: u32 = 4096;
/// Queues whose readers keep up touch about so much of their rings, all together and each at least.
const TOUCHED_BYTES: usize = 256 * MIB;
const LEAST_TOUCHED_BYTES: usize = 2 * PAGE_BYTES;
const ROUND: usize = 64;
const DIRECTORY: usize = 128;

/// Where a rank sits, and which incarnation it is.
pub(crate) type Seat = (u32, IncarnationNumber);

/// What a place's senders share with whoever sits there.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Receiver {
    /// Goes up when a sender begins to use its queue.
    pub senders: AtomicU32,
    /// Not zero while the rank holds too much that no receive has asked for.
    pub is_crowded: AtomicU32,
    /// Raised by a neighbour that needs the executor to wake the rank.
    pub is_called: AtomicU32,
}

// SAFETY: atomics alone.
unsafe impl Shared for Receiver {}

#[derive(Clone)]
pub(crate) struct Layout {
    pub mapping: Arc<Mapping>,
    offsets: Offsets,
}

#[derive(Clone, Copy)]
struct Offsets {
    shm_queued: usize,
    /// A page of cursors, and the ring.
    shm_queue_bytes: usize,
    touched_bytes: usize,
    bells: usize,
    receivers: usize,
    queues_in_use: usize,
    end: usize,
}

impl Offsets {
    /// Queues are sized for the `first_places`, which the job has begun with. The rest are for spawned ranks.
    fn new(places: u32, first_places: u32) -> Self {
        let shm_queued = places.min(PLACES_WITH_SHM_QUEUES) as usize;
        let shm_queue_bytes = PAGE_BYTES + if first_places <= 8 { MIB } else { 256 * KIB };
        let pairs = (first_places.clamp(1, PLACES_WITH_SHM_QUEUES) as usize).pow(2);
        let touched_bytes = (TOUCHED_BYTES / pairs).max(LEAST_TOUCHED_BYTES);
        let bells = (DIRECTORY + RANKS as usize * size_of::<u64>()).next_multiple_of(PAGE_BYTES);
        let receivers = bells + places as usize * size_of::<Line<AtomicU32>>();
        let queues_in_use = receivers + places as usize * size_of::<Line<Receiver>>();
        let end = queues_in_use + shm_queued * shm_queued * size_of::<u32>();
        Self { shm_queued, shm_queue_bytes, touched_bytes, bells, receivers, queues_in_use, end }
    }
}

/// The pairs among the first n places come before all others, so the segments grow at their ends.
fn pair(from: u32, to: u32) -> usize {
    let (from, to) = (from as usize, to as usize);
    if to >= from { to * to + from } else { from * from + from + 1 + to }
}

/// The size of the directory, the places, the first places, and how many have ever been taken.
fn sizes(mapping: &Mapping) -> &[AtomicU32; 4] {
    mapping.view(0)
}

/// Wakes a rank that sleeps, from another of its threads.
pub struct Bell(pub(crate) Layout, pub(crate) u32);

impl Bell {
    pub fn ring(&self) {
        self.0.wake(self.1);
    }
}

pub(crate) fn seat_from_word(word: u64) -> Option<Seat> {
    (word != 0).then_some(((word >> 32) as u32, IncarnationNumber(word as u32)))
}

pub(crate) fn seat_to_word(seat: Option<Seat>) -> u64 {
    seat.map_or(0, |(place, incarnation)| u64::from(place) << 32 | u64::from(incarnation.0))
}

impl Layout {
    pub fn of(mapping: Mapping) -> Self {
        let [_, places, first_places, _] =
            sizes(&mapping).each_ref().map(|word| word.load(Ordering::Relaxed));
        Self { mapping: Arc::new(mapping), offsets: Offsets::new(places, first_places) }
    }

    #[inline]
    pub fn wake(&self, place: u32) {
        if flag::ring(self.bell(place)) {
            flag::raise(&self.receiver(place).is_called);
            doorbell::ring(doorbell::FOR_A_NEIGHBOUR);
        }
    }

    pub fn places_with_shm_queues(&self) -> u32 {
        self.offsets.shm_queued as u32
    }

    /// The round in which determinants are being made. The executor ends one to make a group's stable.
    #[inline]
    pub fn round(&self) -> &AtomicU64 {
        self.mapping.view(ROUND)
    }

    #[inline]
    fn entry(&self, rank: Rank) -> &AtomicU64 {
        self.mapping.view(DIRECTORY + rank.index() * size_of::<u64>())
    }

    /// The seat of a rank that is here, and reads its queues.
    #[inline]
    pub fn find(&self, rank: Rank) -> Option<Seat> {
        seat_from_word(self.entry(rank).load(Ordering::Acquire))
    }

    pub fn set(&self, rank: Rank, seat: Option<Seat>) {
        self.entry(rank).store(seat_to_word(seat), Ordering::Release);
    }

    #[inline]
    pub fn bell(&self, place: u32) -> &AtomicU32 {
        let offset = self.offsets.bells + place as usize * size_of::<Line<AtomicU32>>();
        &self.mapping.view::<Line<AtomicU32>>(offset).0
    }

    #[inline]
    pub fn receiver(&self, place: u32) -> &Receiver {
        let offset = self.offsets.receivers + place as usize * size_of::<Line<Receiver>>();
        &self.mapping.view::<Line<Receiver>>(offset).0
    }

    /// Not zero once anyone at `from` has used its queue to `to`.
    pub fn is_in_use(&self, from: u32, to: u32) -> &AtomicU32 {
        self.mapping.view(self.offsets.queues_in_use + pair(from, to) * size_of::<u32>())
    }

    /// The places whose queues to this one are in use.
    pub fn senders(&self, to: u32) -> impl Iterator<Item = u32> {
        let all =
            0..self.places_with_shm_queues().min(sizes(&self.mapping)[3].load(Ordering::Acquire));
        all.filter(move |&from| self.is_in_use(from, to).load(Ordering::Acquire) != 0)
    }

    /// Maps one queue of the queue segment `fd`.
    pub fn shm_queue(
        &self,
        fd: RawFd,
        (from, to): (u32, u32),
        address: Option<usize>,
    ) -> io::Result<RingBuffer> {
        let len = self.offsets.shm_queue_bytes;
        let start = pair(from, to) * len;
        let mapping = Arc::new(Mapping::part(fd, start..start + len, address)?);

        Ok(RingBuffer::new(mapping, 0, PAGE_BYTES, len - PAGE_BYTES)
            .spaced()
            .preferring(self.offsets.touched_bytes))
    }
}

/// The executor's hold on a node segment and its queue segment.
pub struct NodeSegment {
    pub(crate) layout: Layout,
    pub(crate) file: File,
    pub(crate) queues: Arc<File>,
    most_places: u32,
    /// A place is free when this list is the only owner of its `Arc`.
    places: Vec<Arc<u32>>,
}

impl NodeSegment {
    pub fn new(first_places: u32, most_places: u32) -> io::Result<Self> {
        let end = Offsets::new(most_places, first_places).end;
        let (mapping, file) = Mapping::create("cmde-node-segment", end)?;
        let queues = Arc::new(sealed_file("cmde-queue-segment", 0)?);
        for (word, value) in sizes(&mapping).iter().zip([RANKS, most_places, first_places]) {
            word.store(value, Ordering::Relaxed);
        }
        let layout = Layout::of(mapping);
        // Round zero stands for no round.
        layout.round().store(1, Ordering::Relaxed);
        Ok(Self { layout, file, queues, most_places, places: Vec::new() })
    }

    /// The place stays taken until the result is dropped, which must wait for its rank's death.
    pub(crate) fn take_place(&mut self) -> io::Result<Option<Arc<u32>>> {
        let free = self.places.iter().find(|place| Arc::strong_count(place) == 1);
        let fresh = self.places.len() as u32;
        if free.is_some() || fresh == self.most_places {
            return Ok(free.cloned());
        }
        let Offsets { shm_queued, shm_queue_bytes, .. } = self.layout.offsets;
        grow(&self.queues, shm_queued.min(fresh as usize + 1).pow(2) * shm_queue_bytes)?;
        sizes(&self.layout.mapping)[3].store(fresh + 1, Ordering::Release);
        self.places.push(fresh.into());
        Ok(self.places.last().cloned())
    }
}
