//! An executor's end of one rank's mailbox. Nothing that the rank wrote is trusted.

use std::fs::File;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use cmde_protocol::channel::Cut;
use cmde_protocol::outbound::Outbound;
use cmde_protocol::piece::Mark;
use cmde_protocol::{Incarnation, Life, Rank};

use crate::commons::{Commons, Layout};
use crate::mapping::Mapping;
use crate::ring::{Corrupt, Reader, Writer};
use crate::seat::{MAGIC, Phase, Seat};
use crate::spin::Spin;
use crate::sys::{self, AtomicU32};
use crate::{COMMONS_FD, SEAT_FD, flag, outbox};

pub struct Settings {
    pub life: Life,
    pub use_lanes: bool,
    pub hard_clocks: bool,
    pub ignores_divergence: bool,
    pub unexpected_budget_bytes: u64,
}

/// What an executor does with a running rank's mailbox. The simulator has a model behind it.
pub trait ExecutorSide {
    /// Lends out all that the rank has written to its outbox, in order.
    fn drain<T>(
        &mut self,
        consume: impl FnOnce(&mut dyn Iterator<Item = Outbound<'_>>) -> T,
    ) -> Result<T, Corrupt>;
    /// Puts encoded pieces in the inbox until one does not fit, and returns how many bytes were
    /// taken. The rank rings the doorbell when it has made room.
    fn deliver<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>) -> usize;
    fn set_stable_observations(&mut self, count: u64);
    fn halt_after(&mut self, messages: Option<u64>);
    fn halted_after(&self) -> u64;
    fn set_full(&mut self, peer: Rank, full: bool);
    /// Has the rank look again at its waiting sends, and repeat requests that may have been lost.
    fn nudge(&mut self);
    fn polls(&self) -> u64;
    fn is_replaying(&self) -> bool;
    fn phase(&self) -> Phase;
    fn carried(&self) -> [u32; 5];
    /// What the rank has consumed from each peer that sent it anything. The hashes are to be
    /// trusted only while the rank is stopped outside its shared memory, or has exited.
    fn consumed(&self) -> Vec<(Rank, Mark)>;
}

pub struct Mailbox {
    gate: Gate,
    rank: Rank,
    incarnation: Incarnation,
    ranks: u32,
    outbox: Reader,
    inbox: Writer,
}

/// Holds a rank outside its shared memory. Whoever has the rank's process must keep this until the
/// process is gone, for it also keeps the rank's lanes from being given to another.
#[derive(Clone)]
pub struct Gate {
    seat: Seat,
    commons: Layout,
    place: Arc<u32>,
}

impl Gate {
    pub fn close(&self) {
        self.seat.by_executor().gate.store(1, SeqCst);
        self.wake_rank();
    }

    pub fn open(&self) {
        self.seat.by_executor().pauses.fetch_add(1, SeqCst);
        self.seat.by_executor().gate.store(0, SeqCst);
        sys::wake(&self.seat.by_executor().gate);
    }

    /// The answer can change unless the rank's threads are stopped.
    pub fn rank_is_inside(&self) -> bool {
        self.seat.by_rank().busy.load(SeqCst) != 0
    }

    pub fn requests(&self) -> u64 {
        self.seat.by_rank().requests.load(Acquire)
    }

    /// The thread whose system calls are MPI-IO's just now, by the id that it sees.
    pub fn file_thread(&self) -> Option<u32> {
        Some(self.seat.by_rank().file_thread.load(Acquire)).filter(|&id| id != 0)
    }

    fn wake_rank(&self) {
        flag::ring(self.commons.bell(*self.place));
    }
}

impl Mailbox {
    /// Seats a rank as it was at `cut`, and returns the files that it must inherit. `None` if every
    /// place is still held by a process that is dying.
    #[allow(clippy::type_complexity)]
    pub fn new(
        commons: &Commons,
        settings: &Settings,
        cut: &Cut,
    ) -> io::Result<Option<(Self, Vec<(RawFd, OwnedFd)>)>> {
        let Some(place) = commons.take_place() else { return Ok(None) };
        let (mapping, file): (Mapping, File) =
            Mapping::create("cmde-seat", Seat::bytes(commons.ranks))?;
        let files = vec![(SEAT_FD, file.into()), (COMMONS_FD, commons.file.try_clone()?.into())];
        let seat = Seat(Arc::new(mapping));
        let header = seat.header();
        header.magic.store(MAGIC, Relaxed);
        header.attempt.store(settings.life.attempt.0, Relaxed);
        header.unexpected_budget_bytes.store(settings.unexpected_budget_bytes, Relaxed);
        for (word, value) in [
            (&header.rank, settings.life.rank.0),
            (&header.ranks, commons.ranks),
            (&header.incarnation, settings.life.incarnation.0),
            (&header.place, *place),
            (&header.use_lanes, settings.use_lanes.into()),
            (&header.hard_clocks, settings.hard_clocks.into()),
            (&header.ignores_divergence, settings.ignores_divergence.into()),
            (&seat.flags().executor_listens, 1),
        ] {
            word.store(value, Relaxed);
        }
        for (word, value) in carried(&seat).into_iter().zip(cut.carried) {
            word.store(value, Relaxed);
        }
        for (peer, mark) in cut.consumed.iter().filter(|(peer, _)| peer.0 < commons.ranks) {
            let [next, hash] = &seat.peer(*peer).consumed;
            next.store(mark.next, Relaxed);
            hash.store(mark.hash, Relaxed);
        }
        let mailbox = Self {
            rank: settings.life.rank,
            incarnation: settings.life.incarnation,
            ranks: commons.ranks,
            outbox: Reader::new(seat.outbox()),
            inbox: Writer::new(seat.inbox()),
            gate: Gate { seat, commons: commons.layout.clone(), place },
        };
        Ok(Some((mailbox, files)))
    }

    /// Lets peers use the rank's lanes. What they put there is never sent again to this incarnation,
    /// so call this only when the launch has succeeded, and the mailbox will not be replaced.
    pub fn announce(&self) {
        self.gate.commons.set(self.rank, Some((*self.gate.place, self.incarnation)));
    }

    pub fn gate(&self) -> Gate {
        self.gate.clone()
    }

    fn seat(&self) -> &Seat {
        &self.gate.seat
    }

    pub fn set_spin(&self, spin: Spin) {
        self.seat().by_executor().spin.store(spin.to_word(), Relaxed);
    }
}

impl ExecutorSide for Mailbox {
    fn drain<T>(
        &mut self,
        consume: impl FnOnce(&mut dyn Iterator<Item = Outbound<'_>>) -> T,
    ) -> Result<T, Corrupt> {
        flag::raise(&self.seat().flags().executor_listens);
        let result = self.outbox.read(|batch| {
            consume(&mut std::iter::from_fn(|| {
                let outbound = outbox::parse(batch.next()?);
                if outbound.is_none() {
                    batch.reject();
                }
                outbound
            }))
        });
        if flag::take(&self.seat().flags().outbox_was_full) {
            self.gate.wake_rank();
        }
        result
    }

    fn deliver<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>) -> usize {
        let mut taken = 0;
        for piece in pieces {
            if !self.inbox.push(0, 0, [piece, &[]]) {
                flag::raise(&self.gate.seat.flags().inbox_was_full);
                if !self.inbox.push(0, 0, [piece, &[]]) {
                    break;
                }
            }
            taken += piece.len();
        }
        if taken > 0 {
            self.gate.wake_rank();
        }
        taken
    }

    fn set_stable_observations(&mut self, count: u64) {
        self.seat().by_executor().stable_observations.store(count, Release);
        if flag::take(&self.seat().flags().awaits_stability) {
            self.gate.wake_rank();
        }
    }

    fn halt_after(&mut self, messages: Option<u64>) {
        self.seat().by_executor().last_message.store(messages.unwrap_or(0), Release);
    }

    fn halted_after(&self) -> u64 {
        self.seat().by_rank().halted_after.load(Acquire)
    }

    fn set_full(&mut self, peer: Rank, full: bool) {
        if peer.0 < self.ranks
            && self.seat().peer(peer).full.swap(full.into(), Relaxed) != 0
            && !full
        {
            self.nudge();
        }
    }

    fn nudge(&mut self) {
        self.seat().by_executor().nudges.fetch_add(1, Release);
        self.gate.wake_rank();
    }

    fn polls(&self) -> u64 {
        self.seat().by_rank().polls.load(Acquire)
    }

    fn is_replaying(&self) -> bool {
        self.seat().by_rank().replaying.load(Acquire) != 0
    }

    fn phase(&self) -> Phase {
        self.seat().phase()
    }

    fn carried(&self) -> [u32; 5] {
        carried(self.seat()).map(|word| word.load(Acquire))
    }

    fn consumed(&self) -> Vec<(Rank, Mark)> {
        let mark = |rank| {
            let [next, hash] =
                self.seat().peer(rank).consumed.each_ref().map(|word| word.load(Acquire));
            (next > 0).then_some((rank, Mark { next, hash }))
        };
        (0..self.ranks).map(Rank).filter_map(mark).collect()
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        let commons = &self.gate.commons;
        if commons.find(self.rank).is_some_and(|(_, incarnation)| incarnation == self.incarnation) {
            commons.set(self.rank, None);
        }
    }
}

fn carried(seat: &Seat) -> [&AtomicU32; 5] {
    let by_rank = seat.by_rank();
    [
        &by_rank.programs,
        &by_rank.phase,
        &by_rank.abort_code,
        &by_rank.replaying,
        &by_rank.has_killed,
    ]
}
