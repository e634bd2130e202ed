//! A rank's state machine: calls and fragments go in, and [`Effect`]s come out.
//!
//! A send is numbered here. `arrivals` puts
//! fragments in order, `matching` pairs messages with receives, `sends` holds those that must wait,
//! `polls` answers tests and probes, and `determinant_log` logs or replays every outcome that could differ.
//! `steps` gives background work its place, and `stalls` tells what a blocked rank waits for.
//! `crowding` bounds the unlogged messages that no receive has asked for.

mod arrivals;
mod crowding;
mod determinant_log;
mod matching;
mod polls;
mod queue;
mod sends;
mod stalls;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use cmde_protocol::Rank;
use cmde_protocol::clause::Clause;
use cmde_protocol::determinant::{Determinant, MessageId};
use cmde_protocol::fragment::{Envelope, Header, Mark};
use cmde_protocol::path::HAS_PARKED;
use rustc_hash::FxHashMap;
use slab::Slab;

use cmde_protocol::limits::RANKS;
pub use determinant_log::{CLOCKS, DeterminantLog};
pub use polls::{Polled, Question};
use queue::Queue;
pub use stalls::Watch;
pub use steps::{TaskId, Turn};

/// What the engine needs done, in order, before anything else is sent.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Observe(Determinant),
    /// This many polls have been made, the last ones in vain and not yet logged.
    Polls(u64),
    /// An unnumbered fragment, to be released like a message.
    Note {
        header: Header,
        needs: u64,
    },
    /// The same, when it has found no shared-memory queue.
    LoggedNote {
        header: Header,
        needs: u64,
    },
    Parked(Rank, Range<u64>),
    Unparked(Rank, Range<u64>),
    Fetch(Rank, Range<u64>),
    /// The replay cannot go on.
    Diverged(String),
    /// The replay differs, and goes on because the job ignores that.
    Strayed(String),
    /// The rank has heard of spawned ranks, and now knows of so many.
    KnownRanks(u32),
}

/// Where a receive puts its message.
pub trait Sink {
    fn capacity(&self) -> usize;
    /// Never called for bytes past the capacity.
    fn write(&mut self, offset: usize, bytes: &[u8]);
}

impl Sink for Vec<u8> {
    fn capacity(&self) -> usize {
        self.len()
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self[offset..offset + bytes.len()].copy_from_slice(bytes);
    }
}

/// Which messages a receive or probe takes. `None` is a wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    pub context: u64,
    pub source: Option<Rank>,
    pub tag: Option<i32>,
}

impl Pattern {
    /// The narrowest that takes this message.
    fn of(envelope: &Envelope) -> Self {
        let Envelope { context, source, tag, .. } = *envelope;
        Self { context, source: Some(Rank(source)), tag: Some(tag) }
    }

    fn takes(&self, message: &Pattern) -> bool {
        self.context == message.context
            && (self.source.is_none() || self.source == message.source)
            && (self.tag.is_none() || self.tag == message.tag)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub usize);

/// A message that has begun to arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArrivalId(usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Completion {
    /// A send, or work of this rank's own.
    Sent,
    /// `bytes` is less than the envelope's size if the message was cut short.
    Received {
        envelope: Envelope,
        bytes: u64,
    },
    Cancelled,
    /// A receive from `MPI_PROC_NULL`.
    NoPeer,
}

#[derive(Clone)]
struct Request<S> {
    /// Counts the program's requests, and so is the same in a replay.
    number: u64,
    state: State,
    sink: Option<S>,
    bytes_written: u64,
    /// A send with fragments that have found no room yet.
    is_unsent: bool,
    /// Nobody will ask for the completion.
    abandoned: bool,
    wakes: Option<TaskId>,
}

#[derive(Clone)]
enum State {
    Posted {
        pattern: Pattern,
        wildcard: bool,
        is_cancellable: bool,
    },
    /// Out of matching, because the log says that it will be cancelled.
    Doomed,
    Receiving,
    Sending {
        destination: Rank,
        seq: u64,
        synchronous: bool,
    },
    /// A send that waits for nothing but room for its last fragments.
    Deferred(Rank),
    /// Completed by [`Engine::complete_own`].
    Own,
    Done(Completion),
}

#[derive(Clone)]
struct Arrival {
    envelope: Envelope,
    seq: u64,
    /// Orders messages of different senders.
    stamp: u64,
    /// Fragments that have come in order, whether or not they were kept.
    fragments_seen: u64,
    /// Fragments that were dropped while it was parked, and have to come again.
    missing: Range<u64>,
    was_parked: bool,
    /// Its sender waits to hear that it has met its receive.
    asked: bool,
    target: Target,
}

#[derive(Clone)]
enum Target {
    Buffered(Vec<u8>),
    Parked,
    Request(RequestId),
}

#[derive(Clone, Default)]
struct Peer {
    sent: Mark,
    /// Fragments after `sent` that belong to messages which have been begun.
    deferred: u64,
    /// This incarnation's messages to the peer are no longer logged.
    is_unlogged: bool,
    consumed: Mark,
    /// The message whose fragments are coming in.
    arriving: Option<ArrivalId>,
    /// The first fragments of the messages that depend on the channel's copy.
    parked: BTreeSet<u64>,
    /// Once-parked messages, by the fragment that each needs next.
    refetching: BTreeMap<u64, ArrivalId>,
    /// Fragments that overtook an earlier one by taking the other route.
    ahead: BTreeMap<u64, (Header, Vec<u8>)>,
    /// Fragments before this were seen, and some dropped for lack of room.
    dropped_end: u64,
    fetched_end: u64,
    /// Messages that were asked about before they came.
    asked_early: BTreeSet<u64>,
    /// Sends that wait for their receives, by their first fragment.
    waiting: BTreeMap<u64, RequestId>,
    /// Synchronous sends: the peer's that have met their receives, and this rank's that are complete.
    granted: u64,
    acknowledged: u64,
}

/// `S` is what a receive writes to.
#[derive(Clone)]
pub struct Engine<S> {
    rank: Rank,
    peers: Vec<Peer>,
    consumed_from: Vec<Rank>,
    requests: Slab<Request<S>>,
    arrivals: Slab<Arrival>,
    posted: Queue<RequestId, false>,
    unexpected: Queue<ArrivalId, true>,
    /// The unexpected messages, and those that a matched probe has set aside.
    unmatched: FxHashMap<MessageId, ArrivalId>,
    background: steps::Background,
    requests_made: u64,
    arrivals_seen: u64,
    completions: u64,
    cancellations: u64,
    waiting_sends: usize,
    unexpected_bytes: u64,
    ahead_bytes: u64,
    /// Applies to each of the two counts above.
    budget_bytes: u64,
    crowding: crowding::Crowding,
    pub determinant_log: DeterminantLog,
}

impl<S: Sink> Engine<S> {
    pub fn new(rank: Rank, ranks: u32, budget_bytes: u64) -> Self {
        Self {
            rank,
            peers: (0..ranks).map(|_| Peer::default()).collect(),
            consumed_from: Vec::new(),
            requests: Slab::new(),
            arrivals: Slab::new(),
            posted: Queue::new(),
            unexpected: Queue::new(),
            unmatched: FxHashMap::default(),
            background: steps::Background::default(),
            requests_made: 0,
            arrivals_seen: 0,
            completions: 0,
            cancellations: 0,
            waiting_sends: 0,
            unexpected_bytes: 0,
            ahead_bytes: 0,
            budget_bytes,
            crowding: Default::default(),
            determinant_log: DeterminantLog::default(),
        }
    }

    pub fn rank(&self) -> Rank {
        self.rank
    }

    pub fn ranks(&self) -> u32 {
        self.peers.len() as u32
    }

    /// Makes room for a rank that may have been spawned since this one began. False if no job has such a rank.
    pub fn meet(&mut self, rank: Rank) -> bool {
        if (self.ranks()..RANKS).contains(&rank.0) {
            self.peers.resize_with(rank.index() + 1, Peer::default);
            self.emit(Effect::KnownRanks(self.ranks()));
        }
        rank.0 < RANKS
    }

    /// Goes up whenever a wait may have ended.
    pub fn changes(&self) -> u64 {
        self.requests_made + self.arrivals_seen + self.completions
    }

    pub fn requests_made(&self) -> u64 {
        self.requests_made
    }

    /// Begins an incarnation, which must repeat `log`. Comes before any fragment of the new mailbox.
    pub fn reincarnate(&mut self, log: impl IntoIterator<Item = Determinant>) {
        self.determinant_log.load(log);
        self.apply_log_to_posted();
        self.repeat_fetches();
        self.peers.iter_mut().for_each(|peer| peer.is_unlogged = false);
        self.review_waiting_sends(|_| false);
    }

    /// Whether the log has matches or polls that have yet to come again.
    pub fn is_replaying(&self) -> bool {
        let is_bound =
            |id: RequestId| self.determinant_log.fate(self.requests[id.0].number).matched.is_some();
        self.determinant_log.has_more_to_repeat(self.requests_made) || self.posted.any(is_bound)
    }

    #[inline]
    pub fn next_effect(&mut self) -> Option<Effect> {
        self.determinant_log.effects.pop_front()
    }

    #[inline]
    pub fn has_effects(&self) -> bool {
        !self.determinant_log.effects.is_empty()
    }

    /// The peers from which more has been consumed since the last call, and how much in all.
    #[inline(always)]
    pub fn take_consumed(&mut self, mut publish: impl FnMut(Rank, Mark)) {
        self.consumed_from
            .drain(..)
            .for_each(|peer| publish(peer, self.peers[peer.index()].consumed));
    }

    pub fn consumed_from(&self, peer: Rank) -> u64 {
        self.peers[peer.index()].consumed.next
    }

    /// The fragment before which the rank has all payloads of the peer's and needs no copy, and whether it has parked that one.
    pub fn acknowledgement_to(&self, peer: Rank) -> u64 {
        let Peer { parked, consumed, .. } = &self.peers[peer.index()];
        let first = parked.first().filter(|_| Clause::LogWhatIsParked.holds());
        first.map_or(consumed.next, |first| first | HAS_PARKED)
    }

    #[inline]
    fn emit(&mut self, effect: Effect) {
        self.determinant_log.effects.push_back(effect);
    }

    #[inline(always)]
    fn add_request(&mut self, state: State, sink: Option<S>) -> RequestId {
        self.requests_made += 1;
        RequestId(self.requests.insert(Request {
            number: self.requests_made,
            state,
            sink,
            bytes_written: 0,
            is_unsent: false,
            abandoned: false,
            wakes: None,
        }))
    }

    /// A request that has nothing to wait for.
    #[inline(always)]
    pub fn completed_request(&mut self, completion: Completion) -> RequestId {
        self.add_request(State::Done(completion), None)
    }

    /// Counts a request that is complete at once, and that nobody will ask about.
    #[inline]
    pub fn count_request(&mut self) {
        self.requests_made += 1;
        self.determinant_log.forget(self.requests_made);
    }

    /// A request for work that the engine knows nothing of.
    pub fn own_request(&mut self) -> RequestId {
        self.add_request(State::Own, None)
    }

    pub fn complete_own(&mut self, id: RequestId) {
        self.complete(id, Completion::Sent);
    }

    #[inline(always)]
    fn complete(&mut self, id: RequestId, completion: Completion) {
        let request = &mut self.requests[id.0];
        request.state = State::Done(completion);
        self.completions += 1;
        if let Some(task) = request.wakes.take() {
            self.background.note_completion(task);
        }
        if request.abandoned {
            self.release_abandoned(id);
        }
    }

    #[inline(never)]
    fn release_abandoned(&mut self, id: RequestId) {
        self.release(id);
    }

    #[inline(always)]
    pub fn completion(&self, id: RequestId) -> Option<Completion> {
        match self.requests[id.0].state {
            State::Done(completion) => Some(completion),
            _ => None,
        }
    }

    /// Releases a request that is complete, and whose sink is of no more use.
    #[inline(always)]
    pub fn conclude(&mut self, id: RequestId) -> Completion {
        let completion = self.completion(id).expect("it has been waited for");
        self.determinant_log.forget(self.requests[id.0].number);
        self.requests.remove(id.0);
        completion
    }

    /// Gives up the id. A complete request returns its sink, and any other goes on by itself.
    #[inline(always)]
    pub fn release(&mut self, id: RequestId) -> Option<S> {
        if self.completion(id).is_none() {
            self.requests[id.0].abandoned = true;
            return None;
        }
        let request = self.requests.remove(id.0);
        self.determinant_log.forget(request.number);
        request.sink
    }
}
