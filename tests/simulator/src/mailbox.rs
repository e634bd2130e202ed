//! A model of a rank's mailbox and pipes, which are no part of an image. This is the rank's side of it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::ops::Range;
use std::rc::Rc;

use cmde_mailbox::{Corrupt, Presence, RankSide};
use cmde_protocol::channel::Cut;
use cmde_protocol::control::Start;
use cmde_protocol::fragment::{self, Fragment, Header, Mark};
use cmde_protocol::job::{OnDivergence, Recovery};
use cmde_protocol::outbound::Outbound;
use cmde_protocol::path::Grant;
use cmde_protocol::pmi;
use cmde_protocol::step::{Answer, Question, Ticket};
use cmde_protocol::{IncarnationNumber, Rank};

use crate::paths::Wire;

/// An [`Outbound`] that owns its bytes.
#[derive(Clone)]
pub enum Record {
    Fragment { needs: u64, bytes: Vec<u8> },
    Delivered { to: IncarnationNumber, bytes: Vec<u8> },
    Direct { to: IncarnationNumber, needs: u64, bytes: Vec<u8> },
    Overdue(Rank),
    PathClosed { serial: u32, reach: u64 },
    Attached(u32),
    Determinant { round: u64, bytes: Vec<u8> },
    Parked(Rank, Range<u64>),
    Unparked(Rank, Range<u64>),
    Fetch(Rank, Range<u64>),
    Diverged(Vec<u8>),
    Strayed(Vec<u8>),
    Stalled(Vec<u8>),
    Request(Vec<u8>),
}

impl Record {
    fn of(outbound: &Outbound) -> Self {
        match outbound.clone() {
            Outbound::Fragment { needs, bytes } => Self::Fragment { needs, bytes: bytes.into() },
            Outbound::Delivered { to, bytes } => Self::Delivered { to, bytes: bytes.into() },
            Outbound::Direct { to, needs, bytes } => {
                Self::Direct { to, needs, bytes: bytes.into() }
            }
            Outbound::Overdue(peer) => Self::Overdue(peer),
            Outbound::PathClosed { serial, reach } => Self::PathClosed { serial, reach },
            Outbound::Attached(program) => Self::Attached(program),
            Outbound::Determinant { round, bytes } => {
                Self::Determinant { round, bytes: bytes.into() }
            }
            Outbound::TakesNoPaths => unreachable!("all simulated processors are alike"),
            Outbound::AwaitsStability => unreachable!("drawn programs use no MPI-IO"),
            Outbound::Parked(rank, fragments) => Self::Parked(rank, fragments),
            Outbound::Unparked(rank, fragments) => Self::Unparked(rank, fragments),
            Outbound::Fetch(rank, fragments) => Self::Fetch(rank, fragments),
            Outbound::Diverged(how) => Self::Diverged(how.into()),
            Outbound::Strayed(how) => Self::Strayed(how.into()),
            Outbound::Stalled(bytes) => Self::Stalled(bytes.into()),
            Outbound::Request(bytes) => Self::Request(bytes.into()),
            Outbound::RacingThreads => unreachable!("drawn programs have one thread"),
        }
    }

    pub fn outbound(&self) -> Outbound<'_> {
        match self {
            Self::Fragment { needs, bytes } => Outbound::Fragment { needs: *needs, bytes },
            Self::Delivered { to, bytes } => Outbound::Delivered { to: *to, bytes },
            Self::Direct { to, needs, bytes } => Outbound::Direct { to: *to, needs: *needs, bytes },
            Self::Overdue(peer) => Outbound::Overdue(*peer),
            &Self::PathClosed { serial, reach } => Outbound::PathClosed { serial, reach },
            Self::Attached(program) => Outbound::Attached(*program),
            Self::Determinant { round, bytes } => Outbound::Determinant { round: *round, bytes },
            Self::Parked(rank, fragments) => Outbound::Parked(*rank, fragments.clone()),
            Self::Unparked(rank, fragments) => Outbound::Unparked(*rank, fragments.clone()),
            Self::Fetch(rank, fragments) => Outbound::Fetch(*rank, fragments.clone()),
            Self::Diverged(how) => Outbound::Diverged(how),
            Self::Strayed(how) => Outbound::Strayed(how),
            Self::Stalled(bytes) => Outbound::Stalled(bytes),
            Self::Request(bytes) => Outbound::Request(bytes),
        }
    }
}

/// A fragment in a shared-memory queue. One that has a `cause` is unlogged.
#[derive(Clone)]
pub struct Queued {
    pub from: Rank,
    pub bytes: Vec<u8>,
    pub cause: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Mailbox {
    rank: Rank,
    ranks: u32,
    hard_clocks: bool,
    ignores_divergence: bool,
    never_replays: bool,
    budget_bytes: u64,
    replay: Vec<u8>,
    pub has_been_entered: bool,
    /// libmp has diverged, and would never return. So what the process still does is dropped.
    pub awaits_end: bool,
    pub outbox: Vec<Record>,
    pub outbox_bytes: usize,
    pub inbox: VecDeque<Vec<u8>>,
    pub shm_queue: VecDeque<Queued>,
    /// During a step: the ranks that shared-memory queues reach, each with the room in its queue.
    pub neighbours: BTreeMap<Rank, (IncarnationNumber, usize)>,
    /// What the step has put in those queues.
    pub delivered: Vec<(Rank, Queued)>,
    /// The fragment from which messages to each member go unlogged, and the member's incarnation.
    pub links: BTreeMap<Rank, (u64, IncarnationNumber)>,
    /// As of the last step: the members that are still there, each with the room in its queue and whether it is crowded.
    pub members: BTreeMap<Rank, (usize, bool)>,
    pub awaits_room: bool,
    pub is_crowded: bool,
    pub sent: BTreeMap<Rank, u64>,
    pub round: Rc<Cell<u64>>,
    pub stable_round: u64,
    pub consumed: BTreeMap<Rank, Mark>,
    pub polls: u64,
    pub requests: u64,
    pub is_replaying: bool,
    pub stable_determinants: u64,
    pub full: BTreeSet<Rank>,
    pub is_nudged: bool,
    /// As [`pmi::to_word`] makes it.
    pub reply: u64,
    pub has_rung: bool,
    pub output: Vec<u8>,
    pub input: VecDeque<u8>,
    pub clock_ms: u64,
    pub has_path_news: bool,
    pub courier: VecDeque<(Grant, Wire)>,
    /// As [`RankSide::path_to`] gives them.
    pub paths: BTreeMap<Rank, (u32, u64)>,
    pub acknowledged: BTreeMap<Rank, u64>,
    /// A script's step channel.
    pub questions: Vec<Question>,
    pub answers: BTreeMap<Ticket, Answer>,
}

impl Mailbox {
    /// `cut` is that of the image which is to be restored.
    pub fn new(
        start: &Start,
        cut: Option<&Cut>,
        replay: &[u8],
        budget_bytes: u64,
        round: Rc<Cell<u64>>,
    ) -> Self {
        Self {
            round,
            never_replays: start.spec.recovery == Recovery::Job,
            rank: start.incarnation.rank,
            ranks: start.ranks,
            hard_clocks: start.hard_clocks,
            ignores_divergence: start.spec.on_divergence == OnDivergence::Ignore,
            budget_bytes,
            replay: replay.into(),
            consumed: cut.iter().flat_map(|cut| cut.consumed.iter().copied()).collect(),
            ..Self::default()
        }
    }

    fn count(&mut self, header: &Header) {
        if header.envelope.is_numbered() && !self.awaits_end {
            self.sent.insert(Rank(header.envelope.destination), header.seq + 1);
        }
    }
}

impl RankSide for Mailbox {
    type Wire = Wire;

    fn claim(&mut self) {}

    fn program(&self) -> u32 {
        1
    }

    fn rank(&self) -> Rank {
        self.rank
    }

    fn ranks(&self) -> u32 {
        self.ranks
    }

    fn set_known_ranks(&mut self, _: u32) {}

    fn reply(&self) -> (u32, pmi::Reply) {
        pmi::from_word(self.reply)
    }

    fn hard_clocks(&self) -> bool {
        self.hard_clocks
    }

    fn ignores_divergence(&self) -> bool {
        self.ignores_divergence
    }

    fn never_replays(&self) -> bool {
        self.never_replays
    }

    fn unexpected_budget_bytes(&self) -> u64 {
        self.budget_bytes
    }

    fn enter(&mut self) -> io::Result<Presence> {
        let is_same = std::mem::replace(&mut self.has_been_entered, true);
        Ok(if is_same { Presence::Same } else { Presence::NewIncarnation })
    }

    fn leave(&self) {}

    fn replay_log(&self) -> io::Result<Vec<u8>> {
        Ok(self.replay.clone())
    }

    fn set_replaying(&mut self, is_replaying: bool) {
        self.is_replaying = is_replaying;
    }

    fn set_consumed(&mut self, peer: Rank, mark: Mark) {
        self.consumed.insert(peer, mark);
    }

    fn set_polls(&mut self, polls: u64) {
        self.polls = if self.awaits_end { self.polls } else { polls };
    }

    fn set_requests(&mut self, requests: u64) {
        self.requests = if self.awaits_end { self.requests } else { requests };
    }

    fn is_full(&self, peer: Rank) -> bool {
        match self.links.contains_key(&peer) {
            true => self.members.get(&peer).is_some_and(|(_, is_crowded)| *is_crowded),
            false => self.full.contains(&peer),
        }
    }

    fn set_crowded(&mut self, is_crowded: bool) {
        self.is_crowded = is_crowded;
    }

    fn round(&self, _: bool) -> u64 {
        self.round.get()
    }

    fn stable_round(&self) -> u64 {
        self.stable_round
    }

    fn is_unlogged(&self, peer: Rank, seq: u64) -> bool {
        self.links.get(&peer).is_some_and(|(from, _)| seq >= *from)
    }

    fn has_room(&mut self, peer: Rank, _: usize) -> bool {
        let has_room = self.members.get(&peer).is_none_or(|(room, _)| *room > 0);
        self.awaits_room |= !has_room;
        has_room
    }

    fn send_unlogged(&mut self, header: &Header, payload: &[u8], cause: u64) -> bool {
        let (to, bytes) =
            (Rank(header.envelope.destination), [header.as_bytes(), payload].concat());
        match self.members.get_mut(&to) {
            _ if self.awaits_end => return true,
            Some((0, _)) => return false,
            None if !header.envelope.is_numbered() => return false,
            None => {}
            Some((room, _)) => {
                *room -= 1;
                self.delivered.push((to, Queued { from: self.rank, bytes, cause: Some(cause) }));
            }
        }
        self.count(header);
        true
    }

    fn take_nudge(&mut self) -> bool {
        std::mem::take(&mut self.is_nudged)
    }

    fn send(&mut self, header: &Header, payload: &[u8], needs: u64) -> bool {
        let (to, bytes) =
            (Rank(header.envelope.destination), [header.as_bytes(), payload].concat());
        self.outbox_bytes += bytes.len();
        self.count(header);
        match self.neighbours.get_mut(&to).filter(|_| needs <= self.stable_determinants) {
            _ if self.awaits_end => {}
            Some((number, room @ 1..)) => {
                *room -= 1;
                let record = Record::Delivered { to: *number, bytes: bytes.clone() };
                self.outbox.extend(header.envelope.is_numbered().then_some(record));
                self.delivered.push((to, Queued { from: self.rank, bytes, cause: None }));
            }
            Some((_, 0)) | None => {
                self.outbox.push(Record::Fragment { needs, bytes });
                self.has_rung = true;
            }
        }
        true
    }

    fn send_direct(
        &mut self,
        header: &Header,
        payload: &[u8],
        to: IncarnationNumber,
        needs: u64,
    ) -> bool {
        let bytes = [header.as_bytes(), payload].concat();
        self.outbox_bytes += bytes.len();
        self.count(header);
        self.has_rung |= needs > 0;
        self.post(&Outbound::Direct { to, needs, bytes: &bytes })
    }

    fn post(&mut self, outbound: &Outbound) -> bool {
        self.has_rung |= outbound.is_urgent();
        self.outbox.extend((!self.awaits_end).then(|| Record::of(outbound)));
        true
    }

    fn receive(
        &mut self,
        mut accept: impl FnMut(Fragment<'_>, Option<u64>) -> bool,
    ) -> Result<bool, Corrupt> {
        let (before, mut held_up) = (self.shm_queue.len() + self.inbox.len(), BTreeSet::new());
        self.shm_queue.retain(|Queued { from, bytes, cause }| {
            let is_taken = !held_up.contains(from)
                && fragment::fragments(bytes).all(|one| accept(one, *cause));
            held_up.extend((!is_taken).then_some(*from));
            !is_taken
        });
        for bytes in self.inbox.drain(..) {
            fragment::fragments(&bytes).for_each(|fragment| assert!(accept(fragment, None)));
        }
        Ok(self.shm_queue.len() < before)
    }

    fn wait_for_room(&mut self) {
        unreachable!("a process whose outbox is full takes no step")
    }

    fn await_end(&mut self) {
        self.awaits_end = true;
    }

    fn stable_determinants(&self) -> u64 {
        self.stable_determinants
    }

    fn clock_ms(&self) -> u64 {
        self.clock_ms
    }

    fn has_path_news(&self) -> bool {
        self.has_path_news
    }

    fn take_path_news(&mut self) -> bool {
        std::mem::take(&mut self.has_path_news)
    }

    fn take_path(&mut self) -> Option<(Grant, Option<Wire>)> {
        self.courier.pop_front().map(|(grant, wire)| (grant, Some(wire)))
    }

    fn path_to(&self, peer: Rank) -> (u32, u64) {
        self.paths.get(&peer).copied().unwrap_or_default()
    }

    fn set_acknowledged(&mut self, peer: Rank, next: u64) {
        self.acknowledged.insert(peer, next);
    }

    fn note_arrival_by_path(&mut self) {}
}
