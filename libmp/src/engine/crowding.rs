//! An unlogged message cannot be parked, so a rank that holds too many is *crowded*. It then leaves in
//! their queues the messages of senders that it wants nothing of. The members of its group also wait
//! for their receives, as senders do for a channel that is over its quota.

use cmde_protocol::Rank;
use cmde_protocol::limits::MIN_LOG_QUOTA_BYTES;

use super::{ArrivalId, Engine, Pattern, Question, RequestId, Sink, State, Target};

#[derive(Clone, Default)]
pub(super) struct Crowding {
    /// The room that has been made beyond the budget.
    extra_bytes: u64,
    /// The stamp of the last arrival at the last review, and whether one as old has met its receive since.
    reviewed: u64,
    has_eased: bool,
    /// What a probe has looked for, since a message was last received.
    sought: Option<Pattern>,
}

impl<S: Sink> Engine<S> {
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.unexpected_bytes > self.budget_bytes + self.crowding.extra_bytes
    }

    #[inline(always)]
    pub fn seek(&mut self, question: Question<'_>) {
        if let Question::Probe(pattern) = question {
            self.crowding.sought = Some(pattern);
        }
    }

    pub(super) fn note_unexpected_received(&mut self, id: ArrivalId) {
        self.crowding.has_eased |= self.arrivals[id.0].stamp <= self.crowding.reviewed;
        self.crowding.sought = None;
    }

    /// Whether the rank may be waiting for the next fragment of `source`, or for anything behind it.
    #[cold]
    pub(super) fn wants_more_of(&self, source: Rank) -> bool {
        let peer = &self.peers[source.index()];
        let could_match = |pattern: Pattern| pattern.source.is_none_or(|named| named == source);
        let is_posted_for_it = |id: RequestId| matches!(self.requests[id.0].state, State::Posted { pattern, .. } if could_match(pattern));
        peer.arriving.is_some_and(|id| matches!(self.arrivals[id.0].target, Target::Request(_)))
            || !peer.waiting.is_empty()
            || self.crowding.sought.is_some_and(could_match)
            || self.posted.any(is_posted_for_it)
    }

    /// To be called now and then. A rank that receives none of what it holds is waiting for something
    /// that its senders have yet to send, so it makes room for more.
    pub fn review_crowding(&mut self) {
        let has_eased = std::mem::take(&mut self.crowding.has_eased);
        self.crowding.reviewed = self.arrivals_seen;
        if self.unexpected_bytes <= self.budget_bytes {
            self.crowding.extra_bytes = 0;
        } else if !has_eased && self.may_make_room() {
            self.crowding.extra_bytes =
                self.quota_bytes().min(2 * self.unexpected_bytes) - self.budget_bytes;
        }
    }

    pub(super) fn may_make_room(&self) -> bool {
        self.is_crowded() && self.budget_bytes + self.crowding.extra_bytes < self.quota_bytes()
    }

    /// How much buffering a program may rely on.
    fn quota_bytes(&self) -> u64 {
        MIN_LOG_QUOTA_BYTES.max(16 * self.budget_bytes)
    }
}
