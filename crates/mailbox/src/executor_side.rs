//! An executor's end of one rank's mailbox. Nothing that the rank wrote is trusted.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use cmde_protocol::channel::Cut;
use cmde_protocol::fragment::Mark;
use cmde_protocol::limits::RANKS;
use cmde_protocol::outbound::Outbound;
use cmde_protocol::path::Grant;
use cmde_protocol::pmi::{self, World};
use cmde_protocol::{Incarnation, IncarnationNumber, Rank};

use crate::mapping::Mapping;
use crate::node_segment::{Layout, NodeSegment, seat_to_word};
use crate::rank_segment::{self, ByRank, MAGIC, Phase, RankSegment};
use crate::ring_buffer::{Corrupt, Reader, Writer};
use crate::spin::Spin;
use crate::sys::{self, AtomicU32};
use crate::{
    COURIER_FD, NODE_SEGMENT_FD, QUEUE_SEGMENT_FD, RANK_SEGMENT_FD, flag, outbox, shm_queues,
    socket,
};

pub struct Settings {
    pub incarnation: Incarnation,
    pub use_shm_queues: bool,
    pub hard_clocks: bool,
    pub ignores_divergence: bool,
    pub never_replays: bool,
    pub unexpected_budget_bytes: u64,
    pub ranks: u32,
    pub world: World,
}

/// What an executor does with a running rank's mailbox. The simulator has a model behind it.
pub trait ExecutorSide {
    /// Lends out all that the rank has written to its outbox, in order.
    fn drain<T>(
        &mut self,
        consume: impl FnOnce(&mut dyn Iterator<Item = Outbound<'_>>) -> T,
    ) -> Result<T, Corrupt>;
    /// Puts encoded fragments in the inbox until one does not fit, and returns how many bytes were
    /// taken. The rank rings the doorbell when it has made room.
    fn deliver<'a>(&mut self, fragments: impl Iterator<Item = &'a [u8]>) -> usize;
    fn set_stable_determinants(&mut self, count: u64);
    fn halt_after(&mut self, messages: Option<u64>);
    fn halted_after(&self) -> u64;
    fn set_full(&mut self, peer: Rank, full: bool);
    /// Has the rank look again at its waiting sends, and repeat requests that may have been lost.
    fn nudge(&mut self);
    fn reply(&mut self, serial: u32, reply: pmi::Reply);
    fn polls(&self) -> u64;
    fn is_replaying(&self) -> bool;
    fn phase(&self) -> Phase;
    fn carried(&self) -> [u32; 5];
    /// What the rank has consumed from each peer that sent it anything. The hashes are to be
    /// trusted only while the rank is stopped outside its shared memory, or has exited.
    fn consumed(&self) -> Vec<(Rank, Mark)>;
    /// How many fragments the rank has sent to each peer that this incarnation has sent any.
    fn sent(&self) -> Vec<(Rank, u64)>;
    /// Lets the rank's messages to a neighbour go unlogged, from this fragment on.
    fn unlog(&mut self, peer: Rank, from: u64);
    /// Ends the round in which the ranks of its job here make determinants, and returns its number.
    fn end_round(&mut self) -> u64;
    fn set_stable_round(&mut self, round: u64);
    /// The unlogged fragments in the queues of a rank that is stopped, end to end.
    fn unread(&self) -> io::Result<Vec<u8>>;
    fn set_clock(&mut self, now_ms: u64);
    /// Names the direct path to a peer that the rank may use, or with zero withdraws it.
    fn set_path(&mut self, peer: Rank, serial: u32);
    /// Tells the rank that a path should have brought the fragments before `end`.
    fn set_passed(&mut self, peer: Rank, end: u64);
    fn exchange_with(&self, peer: Rank) -> Exchange;
    /// Whether the rank waits in a call, and will write the fragments that it holds when they are released.
    fn awaits_release(&self) -> bool;
}

/// Counts of the fragments between a rank and one peer.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Exchange {
    /// Zero until this incarnation has sent any.
    pub sent: u64,
    pub acknowledged: u64,
    pub consumed: u64,
}

pub struct Mailbox {
    gate: Gate,
    rank: Rank,
    incarnation: IncarnationNumber,
    ranks: u32,
    outbox: Reader,
    inbox: Writer,
    queue_segment: Arc<File>,
}

/// Holds a rank outside its shared memory. Whoever has the rank's process must keep this until the
/// process is gone, for it also keeps the rank's shared-memory queues from being given to another.
#[derive(Clone)]
pub struct Gate {
    rank_segment: RankSegment,
    node_segment: Layout,
    place: Arc<u32>,
    /// A rank that can have no direct path has none.
    courier: Option<Arc<OwnedFd>>,
}

impl Gate {
    pub fn close(&self) {
        self.rank_segment.by_executor().gate.store(1, SeqCst);
        self.wake_rank();
    }

    pub fn open(&self) {
        self.rank_segment.by_executor().pauses.fetch_add(1, SeqCst);
        self.rank_segment.by_executor().gate.store(0, SeqCst);
        sys::wake(&self.rank_segment.by_executor().gate);
    }

    /// The answer can change unless the rank's threads are stopped.
    pub fn is_running_mpi(&self) -> bool {
        self.rank_segment.phase() == Phase::Initialized
    }

    pub fn rank_is_inside(&self) -> bool {
        self.rank_segment.by_rank().busy.load(SeqCst) != 0
    }

    /// For a rank that is about to start: it has something to repeat, until its library says otherwise.
    pub fn note_replay(&self) {
        self.rank_segment.by_rank().replaying.store(1, Release);
    }

    pub fn requests(&self) -> u64 {
        self.rank_segment.by_rank().requests.load(Acquire)
    }

    /// The thread whose system calls are MPI-IO's just now, by the id that it sees.
    pub fn file_thread(&self) -> Option<u32> {
        Some(self.rank_segment.by_rank().file_thread.load(Acquire)).filter(|&id| id != 0)
    }

    fn wake_rank(&self) {
        if flag::ring(self.node_segment.bell(*self.place)) {
            self.wake_from_sockets();
        }
    }

    fn wake_from_sockets(&self) {
        self.courier.iter().for_each(|courier| socket::wake(courier));
    }
}

impl Mailbox {
    /// Seats a rank as it was at `cut`, and returns the files that it must inherit. `None` if every
    /// place is still held by a process that is dying.
    #[allow(clippy::type_complexity)]
    pub fn new(
        node_segment: &mut NodeSegment,
        settings: &Settings,
        cut: &Cut,
    ) -> io::Result<Option<(Self, Vec<(RawFd, OwnedFd)>)>> {
        let Some(place) = node_segment.take_place()? else { return Ok(None) };
        let (mapping, file): (Mapping, File) =
            Mapping::create("cmde-rank-segment", rank_segment::BYTES)?;
        let shared = node_segment.file.try_clone()?;
        let mut files = vec![
            (RANK_SEGMENT_FD, file.into()),
            (NODE_SEGMENT_FD, shared.into()),
            (QUEUE_SEGMENT_FD, node_segment.queues.try_clone()?.into()),
        ];
        let mut courier = None;
        if settings.use_shm_queues {
            let (ours, theirs) = socket::courier()?;
            files.push((COURIER_FD, theirs));
            courier = Some(Arc::new(ours));
        }
        let rank_segment = RankSegment(Arc::new(mapping));
        let header = rank_segment.header();
        header.magic.store(MAGIC, Relaxed);
        header.attempt.store(settings.incarnation.attempt.0, Relaxed);
        header.unexpected_budget_bytes.store(settings.unexpected_budget_bytes, Relaxed);
        for (word, value) in [
            (&header.rank, settings.incarnation.rank.0),
            (&header.ranks, settings.ranks),
            (&header.incarnation, settings.incarnation.number.0),
            (&header.place, *place),
            (&header.use_shm_queues, settings.use_shm_queues.into()),
            (&header.hard_clocks, settings.hard_clocks.into()),
            (&header.ignores_divergence, settings.ignores_divergence.into()),
            (&header.never_replays, settings.never_replays.into()),
            (&rank_segment.flags().executor_listens, 1),
            (&node_segment.layout.receiver(*place).is_crowded, 0),
        ] {
            word.store(value, Relaxed);
        }
        let World { first, ranks, application, universe_size, parent } = settings.world;
        let world =
            [first.0, ranks, application, universe_size, parent.map_or(0, |rank| rank.0 + 1)];
        header.world.iter().zip(world).for_each(|(word, value)| word.store(value, Relaxed));
        for (word, value) in carried(&rank_segment).into_iter().zip(cut.carried) {
            word.store(value, Relaxed);
        }
        for (peer, mark) in cut.consumed.iter().filter(|(peer, _)| peer.0 < settings.ranks) {
            let [next, hash] = &rank_segment.peer(*peer).consumed;
            next.store(mark.next, Relaxed);
            hash.store(mark.hash, Relaxed);
        }
        let mailbox = Self {
            rank: settings.incarnation.rank,
            incarnation: settings.incarnation.number,
            ranks: settings.ranks,
            outbox: Reader::new(rank_segment.outbox()),
            inbox: Writer::new(rank_segment.inbox()).allowing(inbox_allowance(settings)),
            queue_segment: node_segment.queues.clone(),
            gate: Gate { rank_segment, node_segment: node_segment.layout.clone(), place, courier },
        };
        Ok(Some((mailbox, files)))
    }

    /// Lets peers use the rank's shared-memory queues. What they put there is never sent again to this incarnation,
    /// so call this only when the launch has succeeded, and the mailbox will not be replaced.
    pub fn announce(&self) {
        let Gate { node_segment, place, .. } = &self.gate;
        if **place < node_segment.places_with_shm_queues() {
            node_segment.set(self.rank, Some((**place, self.incarnation)));
        }
    }

    fn is_announced(&self) -> bool {
        self.gate.node_segment.find(self.rank).is_some_and(|(_, number)| number == self.incarnation)
    }

    pub fn gate(&self) -> Gate {
        self.gate.clone()
    }

    fn peers(&self) -> impl Iterator<Item = Rank> {
        (0..self.rank_segment().by_rank().known_ranks.load(Acquire).clamp(self.ranks, RANKS))
            .map(Rank)
    }

    fn rank_segment(&self) -> &RankSegment {
        &self.gate.rank_segment
    }

    /// Gives the rank its end of a path, which [`ExecutorSide::set_path`] must have named.
    pub fn hand_over(&self, grant: &Grant, path: &OwnedFd) -> io::Result<()> {
        let courier = self.gate.courier.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        socket::hand_over(courier, grant, path).map(|()| self.tell_of_paths())
    }

    fn tell_of_paths(&self) {
        self.rank_segment().by_executor().path_news.fetch_add(1, Release);
        self.gate.wake_rank();
    }

    /// To be called after any rank of the executor has rung its doorbell.
    pub fn wake_if_called(&self) {
        let is_called = &self.gate.node_segment.receiver(*self.gate.place).is_called;
        if is_called.load(Relaxed) != 0 && flag::take(is_called) {
            self.gate.wake_from_sockets();
        }
    }

    pub fn set_spin(&self, spin: Spin) {
        self.rank_segment().by_executor().spin.store(spin.to_word(), Relaxed);
    }
}

impl ExecutorSide for Mailbox {
    fn drain<T>(
        &mut self,
        consume: impl FnOnce(&mut dyn Iterator<Item = Outbound<'_>>) -> T,
    ) -> Result<T, Corrupt> {
        flag::raise(&self.rank_segment().flags().executor_listens);
        let result = self.outbox.read(|batch| {
            consume(&mut std::iter::from_fn(|| {
                let outbound = outbox::parse(batch.next()?);
                if outbound.is_none() {
                    batch.reject();
                }
                outbound
            }))
        });
        if flag::take(&self.rank_segment().flags().outbox_was_full) {
            self.gate.wake_rank();
        }
        result
    }

    fn deliver<'a>(&mut self, fragments: impl Iterator<Item = &'a [u8]>) -> usize {
        let mut taken = 0;
        for fragment in fragments {
            if !self.inbox.push(0, 0, [fragment, &[]]) {
                flag::raise(&self.gate.rank_segment.flags().inbox_was_full);
                if !self.inbox.push(0, 0, [fragment, &[]]) {
                    break;
                }
            }
            taken += fragment.len();
        }
        if taken > 0 {
            self.gate.wake_rank();
        }
        taken
    }

    fn set_stable_determinants(&mut self, count: u64) {
        self.rank_segment().by_executor().stable_determinants.store(count, Release);
        if flag::take(&self.rank_segment().flags().awaits_stability) {
            self.gate.wake_rank();
        }
    }

    fn halt_after(&mut self, messages: Option<u64>) {
        self.rank_segment().by_executor().last_message.store(messages.unwrap_or(0), Release);
    }

    fn halted_after(&self) -> u64 {
        self.rank_segment().by_rank().halted_after.load(Acquire)
    }

    fn set_full(&mut self, peer: Rank, full: bool) {
        if peer.0 < RANKS
            && self.rank_segment().peer(peer).full.swap(full.into(), Relaxed) != 0
            && !full
        {
            self.nudge();
        }
    }

    fn nudge(&mut self) {
        self.rank_segment().by_executor().nudges.fetch_add(1, Release);
        self.gate.wake_rank();
    }

    fn reply(&mut self, serial: u32, reply: pmi::Reply) {
        self.rank_segment().by_executor().reply.store(pmi::to_word(serial, reply), Release);
        self.nudge();
    }

    fn polls(&self) -> u64 {
        self.rank_segment().by_rank().polls.load(Acquire)
    }

    fn is_replaying(&self) -> bool {
        self.rank_segment().by_rank().replaying.load(Acquire) != 0
    }

    fn phase(&self) -> Phase {
        self.rank_segment().phase()
    }

    fn carried(&self) -> [u32; 5] {
        carried(self.rank_segment()).map(|word| word.load(Acquire))
    }

    fn consumed(&self) -> Vec<(Rank, Mark)> {
        let mark = |rank| {
            let [next, hash] =
                self.rank_segment().peer(rank).consumed.each_ref().map(|word| word.load(Acquire));
            (next > 0).then_some((rank, Mark { next, hash }))
        };
        self.peers().filter_map(mark).collect()
    }

    fn sent(&self) -> Vec<(Rank, u64)> {
        let count = |peer| (peer, self.rank_segment().link(peer).sent.load(Acquire));
        self.peers().map(count).filter(|(_, count)| *count > 0).collect()
    }

    fn unlog(&mut self, peer: Rank, from: u64) {
        let seat = self.gate.node_segment.find(peer).filter(|_| self.is_announced());
        let link = self.rank_segment().link(peer);
        if seat.is_some() && link.member.load(Relaxed) == 0 {
            link.unlogged_from.store(from, Relaxed);
            link.member.store(seat_to_word(seat), Release);
        }
    }

    fn end_round(&mut self) -> u64 {
        self.gate.node_segment.round().fetch_add(1, SeqCst)
    }

    fn set_stable_round(&mut self, round: u64) {
        self.rank_segment().by_executor().stable_round.store(round, Release);
    }

    fn unread(&self) -> io::Result<Vec<u8>> {
        let (Gate { node_segment, place, .. }, mut unread) = (&self.gate, Vec::new());
        for from in self.is_announced().then(|| node_segment.senders(**place)).into_iter().flatten()
        {
            let ring =
                node_segment.shm_queue(self.queue_segment.as_raw_fd(), (from, **place), None)?;
            for record in Reader::new(ring).peek().map_err(io::Error::other)? {
                let opened = shm_queues::open(record, (self.rank, self.incarnation));
                if let Some((fragment, Some(_))) = opened.map_err(io::Error::other)?
                    && fragment.header.envelope.is_numbered()
                {
                    unread.extend_from_slice(fragment.header.as_bytes());
                    unread.extend_from_slice(fragment.payload);
                }
            }
        }
        Ok(unread)
    }

    fn set_clock(&mut self, now_ms: u64) {
        self.rank_segment().by_executor().clock_ms.store(now_ms, Relaxed);
    }

    fn set_path(&mut self, peer: Rank, serial: u32) {
        self.rank_segment().link(peer).path.store(serial, Release);
        self.tell_of_paths();
    }

    fn set_passed(&mut self, peer: Rank, end: u64) {
        self.rank_segment().link(peer).passed.store(end, Release);
        self.tell_of_paths();
    }

    fn exchange_with(&self, peer: Rank) -> Exchange {
        let link = self.rank_segment().link(peer);
        Exchange {
            sent: link.sent.load(Acquire),
            acknowledged: link.acknowledged.load(Acquire),
            consumed: self.rank_segment().peer(peer).consumed[0].load(Acquire),
        }
    }

    fn awaits_release(&self) -> bool {
        self.rank_segment().flags().awaits_stability.load(Acquire) != 0
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if self.is_announced() {
            self.gate.node_segment.set(self.rank, None);
        }
    }
}

fn carried(rank_segment: &RankSegment) -> [&AtomicU32; 5] {
    let ByRank { programs, phase, abort_code, replaying, has_killed, .. } = rank_segment.by_rank();
    [programs, phase, abort_code, replaying, has_killed]
}

/// What waits in the inbox escapes the count of envelopes, and a bundled message takes only a few bytes there.
fn inbox_allowance(settings: &Settings) -> usize {
    const LEAST_BYTES: usize = 128 << 10;
    LEAST_BYTES.max(settings.unexpected_budget_bytes as usize / 8)
}
