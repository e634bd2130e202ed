//! What a rank has produced: held until its causes are stable, then kept until it is stable itself.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use cmde_protocol::channel::{Delivered, RequestBody};
use cmde_protocol::clause::Clause;
use cmde_protocol::fragment::{Mark, Run};
use cmde_protocol::limits::{ENVELOPE_BYTES, MIB};
use cmde_protocol::{IncarnationNumber, Owner, Rank};

use super::Action;
use super::actions::Actions;

/// Covers a gigabit link with a round trip of 60 ms. Beyond it, the rank waits.
const UNSTABLE_BYTES: usize = 8 * MIB;

/// How a run gets to its receiver.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Channel,
    Delivered(Delivered),
    /// The rank holds it for a direct path to this incarnation, but may be outside MPI when it is released.
    Promised(IncarnationNumber),
}

pub struct Queued {
    /// With no bytes, it stands for fragments that the channel is to skip.
    pub run: Run,
    pub way: Way,
    /// The run is released when the rank's determinants are stable up to this fragment.
    pub needs: u64,
}

impl Queued {
    pub fn skipping([start, end]: [Mark; 2]) -> Self {
        let run = Run { start, end, messages: 0, bytes: Bytes::new() };
        Self { run, way: Way::Channel, needs: 0 }
    }

    /// Never zero, so that a rank with anything unstable has some bytes. Each message has at least `least`.
    fn bytes(&self, least: usize) -> usize {
        self.run.bytes.len().max(self.run.messages as usize * least).max(1)
    }
}

#[derive(Default)]
struct Stream {
    released: VecDeque<Queued>,
    held: VecDeque<Queued>,
    produced: u64,
    stable: u64,
}

/// The end of each stream at one moment.
pub struct Frontier(Vec<(Owner, u64)>);

/// A stream for each channel. The one to the rank's own channel carries its determinants.
#[derive(Default)]
pub struct Outgoing {
    rank: Rank,
    streams: BTreeMap<Owner, Stream>,
    holding: BTreeSet<Owner>,
    notes: VecDeque<(u64, Owner, Bytes)>,
    bytes: usize,
    /// A message counts for so much that those which are under way when their receiver is found to be
    /// crowded have envelopes of half its quota.
    least_message_bytes: usize,
    /// For a member of a group: the fragment before which its determinants are in rounds that are stable.
    closed: Option<u64>,
    /// A peer's channel has taken a message that it did not have.
    has_sent_news: bool,
}

impl Outgoing {
    pub fn new(rank: Rank, quota_bytes: u64) -> Self {
        let least_message_bytes =
            UNSTABLE_BYTES / (quota_bytes / ENVELOPE_BYTES / 2).max(1) as usize;
        Self { rank, least_message_bytes, ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_sent_news(&self) -> bool {
        self.has_sent_news
    }

    pub fn has_room(&self) -> bool {
        self.bytes < UNSTABLE_BYTES
    }

    pub fn has_room_without_held(&self) -> bool {
        let released = self.streams.values().flat_map(|stream| &stream.released);
        released.map(|queued| queued.bytes(self.least_message_bytes)).sum::<usize>()
            < UNSTABLE_BYTES
    }

    pub fn is_holding(&self) -> bool {
        !self.holding.is_empty() || !self.notes.is_empty()
    }

    /// The fragment before which the rank's determinants are certain to be repeated in a replay.
    pub fn stable_causes(&self) -> u64 {
        self.closed.unwrap_or_else(|| self.stable(Owner::Rank(self.rank)))
    }

    pub fn set_closed(&mut self, closed: Option<u64>, actions: &mut Actions) {
        self.closed = closed;
        self.release(actions);
    }

    fn release(&mut self, actions: &mut Actions) {
        for owner in std::mem::take(&mut self.holding) {
            self.release_to(owner, actions);
        }
        self.release_notes(actions);
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn stable(&self, owner: Owner) -> u64 {
        self.streams.get(&owner).map_or(0, |stream| stream.stable)
    }

    pub fn push(&mut self, owner: Owner, queued: Queued, actions: &mut Actions) {
        self.bytes += queued.bytes(self.least_message_bytes);
        let stream = self.streams.entry(owner).or_default();
        stream.produced = queued.run.end.next;
        stream.held.push_back(queued);
        self.release_to(owner, actions);
    }

    pub fn push_determinants(&mut self, run: Run, actions: &mut Actions) {
        self.push(Owner::Rank(self.rank), Queued { run, way: Way::Channel, needs: 0 }, actions);
    }

    pub fn push_note(&mut self, owner: Owner, fragment: Bytes, needs: u64, actions: &mut Actions) {
        self.notes.push_back((needs, owner, fragment));
        self.release_notes(actions);
    }

    fn release_to(&mut self, owner: Owner, actions: &mut Actions) {
        let stable_determinants = self.stable_causes();
        let stream = self.streams.entry(owner).or_default();
        let is_free = owner != Owner::Terminal && !Clause::ReleaseAfterCauses.holds();
        let is_ready = |queued: &Queued| queued.needs <= stable_determinants || is_free;
        while stream.held.front().is_some_and(is_ready) {
            let Some(queued) = stream.held.pop_front() else { break };
            actions.append(owner, &queued);
            stream.released.push_back(queued);
        }
        if !stream.held.is_empty() {
            self.holding.insert(owner);
        }
    }

    fn release_notes(&mut self, actions: &mut Actions) {
        let stable_determinants = self.stable_causes();
        let ready =
            self.notes.iter().take_while(|(needs, ..)| *needs <= stable_determinants).count();
        for (_, owner, fragment) in self.notes.drain(..ready) {
            actions.push(Action::Channel(owner, RequestBody::Notes, fragment));
        }
    }

    pub fn handle_stable(&mut self, owner: Owner, next: u64, actions: &mut Actions) {
        let stream = self.streams.entry(owner).or_default();
        let is_a_peer = matches!(owner, Owner::Rank(rank) if rank != self.rank);
        self.has_sent_news |= is_a_peer && (1..next).contains(&stream.stable);
        stream.stable = stream.stable.max(next);
        let settled =
            stream.released.iter().take_while(|queued| queued.run.end.next <= next).count();
        self.bytes -= stream
            .released
            .drain(..settled)
            .map(|queued| queued.bytes(self.least_message_bytes))
            .sum::<usize>();
        if owner == Owner::Rank(self.rank) {
            self.release(actions);
        }
    }

    pub fn resend(&self, to: impl Fn(Owner) -> bool, actions: &mut Actions) {
        for (&owner, stream) in self.streams.iter().filter(|(owner, _)| to(**owner)) {
            stream.released.iter().for_each(|queued| actions.append(owner, queued));
        }
    }

    pub fn discard(&mut self, to: impl Fn(Owner) -> bool) {
        self.notes.clear();
        self.holding.retain(|owner| !to(*owner));
        for (_, stream) in self.streams.iter_mut().filter(|(owner, _)| to(**owner)) {
            let kept = stream.released.drain(..).chain(stream.held.drain(..));
            self.bytes -= kept.map(|queued| queued.bytes(self.least_message_bytes)).sum::<usize>();
        }
    }

    /// Only to show that it does harm: lets go what a dead rank had not been allowed to send.
    pub fn release_all(&mut self, actions: &mut Actions) {
        for (&owner, stream) in &self.streams {
            stream.held.iter().for_each(|queued| actions.append(owner, queued));
        }
    }

    /// Whether all that this incarnation has produced for `owner` before fragment `next` is stable.
    pub fn is_stable_before(&self, owner: Owner, next: u64) -> bool {
        let Some(Stream { released, held, stable, .. }) = self.streams.get(&owner) else {
            return true;
        };
        let mut runs = released.iter().chain(held).map(|queued| &queued.run);
        runs.all(|run| run.start.next >= next || run.end.next <= *stable)
    }

    pub fn check_invariants(&self) {
        let (stable, mut bytes) = (self.stable_causes(), 0);
        for (owner, Stream { released, held, produced, .. }) in &self.streams {
            let mut next = *produced;
            for queued @ Queued { run, .. } in released.iter().chain(held).rev() {
                assert_eq!(run.end.next, next, "the runs that are kept for {owner} have a gap");
                (next, bytes) = (run.start.next, bytes + queued.bytes(self.least_message_bytes));
            }
            let is_early = released.iter().any(|queued| queued.needs > stable);
            let is_allowed = !is_early || !Clause::ReleaseAfterCauses.holds();
            assert!(is_allowed, "a run left before its causes");
            let waits = |first: &Queued| first.needs > stable && self.holding.contains(owner);
            assert!(held.front().is_none_or(waits), "a run for {owner} would never be released");
        }
        assert!(self.notes.front().is_none_or(|(needs, ..)| *needs > stable));
        assert_eq!(bytes, self.bytes);
    }

    pub fn frontier(&self) -> Frontier {
        Frontier(self.streams.iter().map(|(owner, stream)| (*owner, stream.produced)).collect())
    }

    pub fn is_stable_to(&self, frontier: &Frontier) -> bool {
        let stable = |owner| match owner == Owner::Rank(self.rank) {
            true => self.stable_causes(),
            false => self.stable(owner),
        };
        frontier.0.iter().all(|&(owner, next)| stable(owner) >= next)
    }
}
