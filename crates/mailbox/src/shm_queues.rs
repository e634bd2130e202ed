//! A rank's ends of its shared-memory queues. Each is mapped when it is first used, so a rank pays
//! only for the neighbours that it talks to.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use cmde_protocol::fragment::{Fragment, HEADER_BYTES, Header};
use cmde_protocol::limits::MIB;
use cmde_protocol::{IncarnationNumber, Rank};

use crate::QUEUE_SEGMENT_FD;
use crate::node_segment::{Layout, Seat};
use crate::ring_buffer::{Corrupt, Reader, Record, Writer};

/// Each place has a stretch for its queue in and one for its queue out, clear of all else of libmp's.
const ADDRESS: usize = 0x2003_0000_0000;
const STRETCH_BYTES: usize = 2 * MIB;

/// A record's kind is its receiver's incarnation, and a bit for whether it is the only copy. The word
/// of such a record is the round that its causes belong to.
fn kind(to: IncarnationNumber, is_unlogged: bool) -> u32 {
    to.0 << 1 | u32::from(is_unlogged)
}

/// The fragment, with its cause if it is unlogged. `Ok(None)` if it was meant for whoever had the place before.
#[inline(always)]
pub fn open(
    mut record: Record<'_>,
    (rank, incarnation): (Rank, IncarnationNumber),
) -> Result<Option<(Fragment<'_>, Option<u64>)>, Corrupt> {
    let fragment = Fragment::take(&mut record.bytes).ok_or(Corrupt)?;
    let is_own =
        record.kind >> 1 == incarnation.0 && fragment.header.envelope.destination == rank.0;
    Ok(is_own.then_some((fragment, (record.kind & 1 != 0).then_some(record.word))))
}

struct Incoming {
    from: u32,
    reader: Reader,
    /// Its next fragment has to wait for an earlier one that comes through the inbox.
    is_held_up: bool,
}

pub struct ShmQueues {
    pub node_segment: Layout,
    pub place: u32,
    owner: (Rank, IncarnationNumber),
    are_used: bool,
    /// By the receiver's place.
    outgoing: Vec<Option<Writer>>,
    incoming: Vec<Incoming>,
    senders_seen: u32,
    /// The places whose queues had no room for a fragment that has no other way.
    full: Vec<u32>,
}

impl ShmQueues {
    pub fn new(
        node_segment: Layout,
        place: u32,
        owner: (Rank, IncarnationNumber),
        are_used: bool,
    ) -> Self {
        let are_used = are_used && place < node_segment.places_with_shm_queues();
        let (outgoing, incoming, senders_seen, full) = Default::default();
        Self { node_segment, place, owner, are_used, outgoing, incoming, senders_seen, full }
    }

    pub fn are_used(&self) -> bool {
        self.are_used
    }

    #[inline(always)]
    fn writer(&mut self, to: u32) -> Option<&mut Writer> {
        if self.outgoing.get(to as usize).is_none_or(Option::is_none) && self.are_used {
            self.begin_writing(to);
        }
        self.outgoing.get_mut(to as usize)?.as_mut()
    }

    #[cold]
    fn begin_writing(&mut self, to: u32) {
        let address = ADDRESS + (2 * to as usize + 1) * STRETCH_BYTES;
        let ring = self.node_segment.shm_queue(QUEUE_SEGMENT_FD, (self.place, to), Some(address));
        let Ok(ring) = ring else { return };
        self.outgoing.resize_with(self.outgoing.len().max(to as usize + 1), || None);
        self.outgoing[to as usize] = Some(Writer::new(ring));
        self.node_segment.is_in_use(self.place, to).store(1, Release);
        self.node_segment.receiver(to).senders.fetch_add(1, SeqCst);
    }

    #[cold]
    fn begin_reading(&mut self) {
        self.senders_seen = self.node_segment.receiver(self.place).senders.load(Acquire);
        for from in self.node_segment.senders(self.place) {
            let Err(place) = self.incoming.binary_search_by_key(&from, |queue| queue.from) else {
                continue;
            };
            let address = ADDRESS + 2 * from as usize * STRETCH_BYTES;
            let ring =
                self.node_segment.shm_queue(QUEUE_SEGMENT_FD, (from, self.place), Some(address));
            let reader =
                Reader::new(ring.expect("a neighbour's queue fits in the limit of `ulimit -v`"));
            self.incoming.insert(place, Incoming { from, reader, is_held_up: false });
        }
    }

    /// For an unlogged fragment. If there is no room, its coming is news.
    #[inline(always)]
    pub fn has_room(&mut self, to: u32, payload_bytes: usize) -> bool {
        let writer = self.writer(to).expect("a neighbour's queue fits in the limit of `ulimit -v`");
        let has_room = writer.has_room(HEADER_BYTES + payload_bytes);
        if has_room {
            self.forget_full(to);
        } else if !self.full.contains(&to) {
            self.full.push(to);
        }
        has_room
    }

    #[inline]
    pub fn forget_full(&mut self, to: u32) {
        if !self.full.is_empty() {
            self.full.retain(|&place| place != to);
        }
    }

    /// False if there is no room. A fragment with a `cause` is unlogged.
    #[inline(always)]
    pub fn push(
        &mut self,
        (place, to): Seat,
        header: &Header,
        payload: &[u8],
        cause: Option<u64>,
    ) -> bool {
        let Some(writer) = self.writer(place) else { return false };
        if !writer.push(kind(to, cause.is_some()), cause.unwrap_or(0), [header.as_bytes(), payload])
        {
            return false;
        }
        self.node_segment.wake(place);
        self.outgoing[place as usize].iter().for_each(Writer::warm);
        true
    }

    #[inline(always)]
    fn has_new_senders(&self) -> bool {
        self.node_segment.receiver(self.place).senders.load(Relaxed) != self.senders_seen
            && self.are_used()
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        let has_room =
            |&to: &u32| self.outgoing[to as usize].as_ref().is_some_and(Writer::has_been_read);
        self.incoming.iter().any(|queue| !queue.is_held_up && queue.reader.look_out())
            || self.has_new_senders()
            || self.full.iter().any(has_room)
    }

    /// What the held-up queues wait for may have come.
    pub fn retry(&mut self) {
        self.incoming.iter_mut().for_each(|queue| queue.is_held_up = false);
    }

    /// Gives `accept` what has arrived, until it refuses a fragment. Returns whether it took any.
    #[inline(always)]
    pub fn receive(
        &mut self,
        accept: &mut impl FnMut(Fragment<'_>, Option<u64>) -> bool,
    ) -> Result<bool, Corrupt> {
        if self.has_new_senders() {
            self.begin_reading();
        }
        let mut has_taken = false;
        for Incoming { from, reader, is_held_up } in &mut self.incoming {
            if reader.is_empty() {
                continue;
            }
            *is_held_up = false;
            let was_filling = reader.read_each(|record| {
                if let Some((fragment, cause)) = open(record, self.owner)? {
                    *is_held_up = !accept(fragment, cause);
                }
                has_taken |= !*is_held_up;
                Ok(!*is_held_up)
            })?;
            if was_filling {
                self.node_segment.wake(*from);
            }
        }
        Ok(has_taken)
    }
}
