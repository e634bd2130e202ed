//! Numbering what is sent, and the sends that wait for their receives: synchronous ones, and any
//! to a rank whose channel is over its quota.
//!
//! A waiting sender *asks*, and the receiver *grants*. Neither is numbered, so the moment at which
//! a message arrives never changes a numbered stream. A lost one is asked again.

use cmde_protocol::Rank;
use cmde_protocol::determinant::{MessageId, Outcome};
use cmde_protocol::fragment::{self, Envelope, Header};

use super::{Completion, Effect, Engine, RequestId, Sink, State};

impl<S: Sink> Engine<S> {
    /// Numbers a message's next fragment. Returns it with the determinants that it must wait for,
    /// which are among the effects.
    #[inline(always)]
    pub fn number(&mut self, envelope: Envelope, index: u32, payload: &[u8]) -> (Header, u64) {
        let header =
            self.peers[envelope.destination as usize].sent.extend(envelope, index, payload);
        let needs = self.determinant_log.needed_by_send();
        (header, needs.max(self.determinant_log.needed_for_the_group()))
    }

    /// As [`Self::number`], for a fragment that stays in the group. It waits for nothing, but what
    /// follows from it outside the group does.
    #[inline(always)]
    pub fn number_unlogged(
        &mut self,
        envelope: Envelope,
        index: u32,
        bytes: usize,
    ) -> (Header, u64) {
        let header = self.peers[envelope.destination as usize].sent.skip(envelope, index, bytes);
        let leaves = envelope.destination != self.rank.0;
        (header, if leaves { self.determinant_log.needed_by_send() } else { 0 })
    }

    /// Whether this fragment to `destination` goes unlogged. That begins only with a message, since
    /// its receiver may park one whose first fragment is logged.
    #[inline(always)]
    pub fn is_unlogged(
        &mut self,
        destination: Rank,
        index: u32,
        may_begin: impl FnOnce(u64) -> bool,
    ) -> bool {
        let peer = &mut self.peers[destination.index()];
        if !peer.is_unlogged {
            peer.is_unlogged =
                destination == self.rank || (index == 0 && may_begin(peer.sent.next));
        }
        peer.is_unlogged
    }

    /// Whether fragments to `destination` wait for room, so that later ones have to wait too.
    #[inline]
    pub fn has_deferred(&self, destination: Rank) -> bool {
        self.peers[destination.index()].deferred > 0
    }

    /// The last so many fragments of this send are numbered later.
    pub fn defer(&mut self, id: RequestId, destination: Rank, fragments: u64) {
        self.peers[destination.index()].deferred += fragments;
        let request = &mut self.requests[id.0];
        request.is_unsent = true;
        if let State::Done(_) = request.state {
            request.state = State::Deferred(destination);
        }
    }

    /// One such fragment has been numbered.
    pub fn note_numbered(&mut self, destination: Rank) {
        self.peers[destination.index()].deferred -= 1;
    }

    /// All fragments of a send that was deferred have left, so it may be complete.
    pub fn note_sent(&mut self, id: RequestId) {
        self.requests[id.0].is_unsent = false;
        if let State::Deferred(_) = self.requests[id.0].state {
            self.complete(id, Completion::Sent);
        }
    }

    /// The request of the next message to `destination`, whose channel may be `full`. It comes before
    /// the fragments, so that the receiver can answer while it is still in its receive.
    #[inline(always)]
    pub fn open_send(&mut self, destination: Rank, synchronous: bool, full: bool) -> RequestId {
        // Its own number is the next.
        let is_acknowledged =
            synchronous && self.determinant_log.fate(self.requests_made + 1).acknowledged;
        if is_acknowledged {
            self.peers[destination.index()].acknowledged += 1;
        }
        if is_acknowledged || !(synchronous || full) {
            return self.completed_request(Completion::Sent);
        }
        let peer = &self.peers[destination.index()];
        let seq = peer.sent.next + peer.deferred;
        let request = self.add_request(State::Sending { destination, seq, synchronous }, None);
        self.peers[destination.index()].waiting.insert(seq, request);
        self.waiting_sends += 1;
        if !synchronous {
            self.send_note(fragment::ASK, destination, seq);
        }
        request
    }

    /// Completes the sends that need wait no longer, and asks again for the others.
    pub fn review_waiting_sends(&mut self, is_full: impl Fn(Rank) -> bool) {
        if self.waiting_sends == 0 {
            return;
        }
        for rank in (0..self.peers.len() as u32).map(Rank) {
            for request in self.peers[rank.index()].waiting.values().copied().collect::<Vec<_>>() {
                self.review(request, is_full(rank));
            }
        }
    }

    /// For a replay: a send that was complete before must not wait now for a channel that has since
    /// filled.
    pub(super) fn spare_waiting(&mut self, requests: impl IntoIterator<Item = RequestId>) {
        requests.into_iter().for_each(|request| self.review(request, false));
    }

    fn review(&mut self, id: RequestId, full: bool) {
        let request = &self.requests[id.0];
        let State::Sending { destination, seq, synchronous } = request.state else { return };
        let is_acknowledged = || self.determinant_log.fate(request.number).acknowledged;
        let waits = if synchronous { !is_acknowledged() } else { full };
        if waits {
            self.send_note(fragment::ASK, destination, seq);
        } else {
            self.stop_waiting(destination, seq);
        }
    }

    fn stop_waiting(&mut self, destination: Rank, seq: u64) {
        if let Some(request) = self.peers[destination.index()].waiting.remove(&seq) {
            let state = &self.requests[request.0].state;
            self.peers[destination.index()].acknowledged +=
                u64::from(matches!(state, State::Sending { synchronous: true, .. }));
            self.waiting_sends -= 1;
            match self.requests[request.0].is_unsent {
                true => self.requests[request.0].state = State::Deferred(destination),
                false => self.complete(request, Completion::Sent),
            }
        }
    }

    pub(super) fn take_grant(&mut self, destination: Rank, seq: u64) {
        let Some(id) = self.peers[destination.index()].waiting.get(&seq) else { return };
        let request = &self.requests[id.0];
        // Logged, because the receiver may have exited by the time that a replay would ask.
        if matches!(request.state, State::Sending { synchronous: true, .. }) {
            self.determinant_log.log_outcome(request.number, Outcome::Acknowledged);
        }
        self.stop_waiting(destination, seq);
    }

    pub(super) fn answer_ask(&mut self, source: Rank, seq: u64) {
        let message = MessageId { source, seq };
        let peer = &self.peers[source.index()];
        match self.unmatched.get(&message) {
            Some(id) => self.arrivals[id.0].asked = true,
            None if seq < peer.consumed.next => self.grant(message),
            None => drop(self.peers[source.index()].asked_early.insert(seq)),
        }
    }

    pub(super) fn grant(&mut self, message: MessageId) {
        self.send_note(fragment::GRANT, message.source, message.seq);
    }

    /// For a note that has to go through the channel, and so leaves the group.
    pub fn log_note(&mut self, header: Header, needs: u64) {
        let needs = needs.max(self.determinant_log.needed_for_the_group());
        self.emit(Effect::LoggedNote { header, needs });
    }

    fn send_note(&mut self, kind: u32, destination: Rank, seq: u64) {
        match kind {
            fragment::ASK if destination == self.rank => self.answer_ask(destination, seq),
            _ if destination == self.rank => self.take_grant(destination, seq),
            _ => {
                let (source, destination) = (self.rank.0, destination.0);
                let envelope = Envelope { source, destination, kind, ..Envelope::default() };
                let header = Header { envelope, seq, ..Header::default() };
                // A grant tells of a match, so it must not leave before that is certain to be repeated.
                let needs = self.determinant_log.needed_by_send();
                self.emit(Effect::Note { header, needs });
            }
        }
    }
}
