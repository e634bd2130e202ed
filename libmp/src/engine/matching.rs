//! Which receive takes which message.

use cmde_protocol::Rank;
use cmde_protocol::observation::{MessageId, Outcome};
use cmde_protocol::piece::{self, Envelope, Header};

use super::arrivals::footprint;
use super::{
    Arrival, ArrivalId, Completion, Effect, Engine, Pattern, RequestId, Sink, State, Target,
};

impl<S: Sink> Engine<S> {
    /// Posts a receive. Without a `sink`, the caller lends one to each call until it is complete.
    #[inline]
    pub fn post(&mut self, pattern: Pattern, sink: Option<S>, lent: &mut dyn Sink) -> RequestId {
        let wildcard = pattern.source.is_none();
        let request = self.add_request(State::Posted { pattern, wildcard }, sink);
        if wildcard {
            self.journal.note_race();
        }
        let Some(pattern) = self.apply_log(request) else { return request };
        match self.find(&pattern) {
            Some(id) => {
                self.remove_unexpected(id);
                self.note_match(request, id);
                self.receive_into(request, id, lent);
            }
            None => self.posted.push_back(request),
        }
        request
    }

    /// Narrows a posted receive to what the log says that it took, and returns what it may match.
    #[inline]
    fn apply_log(&mut self, id: RequestId) -> Option<Pattern> {
        let request = &mut self.requests[id.0];
        let fate = self.journal.fate(request.number);
        let State::Posted { pattern, wildcard } = &mut request.state else { return None };
        match fate.matched {
            _ if fate.cancelled == Some(true) => {
                request.state = State::Doomed;
                return None;
            }
            Some(message) if *wildcard => pattern.source = Some(message.source),
            Some(MessageId { source, seq }) => {
                self.journal.diverge(format!(
                    "it named the source of a receive, where a wildcard had taken message {seq} from rank {source}"
                ));
            }
            None => {}
        }
        Some(*pattern)
    }

    pub(super) fn apply_log_to_posted(&mut self) {
        let mut posted = std::mem::take(&mut self.posted);
        posted.retain(|&request| self.apply_log(request).is_some());
        self.posted = posted;
    }

    /// The earliest unexpected message that `pattern` takes.
    #[inline]
    pub fn find(&self, pattern: &Pattern) -> Option<ArrivalId> {
        let peers = match pattern.source {
            Some(source) => self.peers.get(source.index()..=source.index())?,
            None => &self.peers[..],
        };
        let firsts = peers.iter().filter_map(|peer| {
            peer.unexpected.iter().find(|id| pattern.takes(&self.arrivals[id.0].envelope))
        });
        firsts.min_by_key(|id| self.arrivals[id.0].stamp).copied()
    }

    pub fn envelope(&self, id: ArrivalId) -> Envelope {
        self.arrivals[id.0].envelope
    }

    pub(super) fn message_id(&self, id: ArrivalId) -> MessageId {
        let arrival = &self.arrivals[id.0];
        MessageId { source: Rank(arrival.envelope.source), seq: arrival.seq }
    }

    /// Where a message lies among its sender's unexpected ones.
    pub(super) fn unexpected_place(&self, message: MessageId) -> Option<usize> {
        let unexpected = &self.peers[message.source.index()].unexpected;
        unexpected.binary_search_by_key(&message.seq, |id| self.arrivals[id.0].seq).ok()
    }

    fn remove_unexpected(&mut self, id: ArrivalId) {
        let message = self.message_id(id);
        if let Some(place) = self.unexpected_place(message) {
            self.peers[message.source.index()].unexpected.remove(place);
        }
    }

    /// Takes a probed message out of matching, for [`Engine::post_probed`].
    pub fn set_aside(&mut self, id: ArrivalId) {
        self.remove_unexpected(id);
        self.peers[self.arrivals[id.0].envelope.source as usize].probed.push(id);
    }

    pub fn post_probed(&mut self, id: ArrivalId, sink: S) -> RequestId {
        self.peers[self.arrivals[id.0].envelope.source as usize]
            .probed
            .retain(|&other| other != id);
        let request = self.add_request(State::Receiving, Some(sink));
        self.receive_into(request, id, &mut super::NoSink);
        request
    }

    /// Finds a place for a message whose first piece is about to be taken.
    #[inline]
    pub(super) fn begin_arrival(&mut self, header: &Header) -> ArrivalId {
        let (envelope, seq) = (header.envelope, header.seq);
        let source = Rank(envelope.source);
        let asked_early = &mut self.peers[source.index()].asked_early;
        self.arrivals_seen += 1;
        let id = ArrivalId(self.arrivals.insert(Arrival {
            envelope,
            seq,
            stamp: self.arrivals_seen,
            pieces_seen: 0,
            missing: seq..seq,
            was_parked: false,
            asked: (!asked_early.is_empty() && asked_early.remove(&seq))
                || envelope.kind == piece::SYNCHRONOUS,
            target: Target::Parked,
        }));
        let takes = |request: &RequestId| matches!(&self.requests[request.0].state, State::Posted { pattern, .. } if pattern.takes(&envelope));
        if let Some(request) =
            self.posted.iter().position(takes).and_then(|place| self.posted.remove(place))
        {
            self.note_match(request, id);
            self.assign(request, id);
            return id;
        }
        self.peers[source.index()].unexpected.push_back(id);
        let bytes = footprint(envelope.message_bytes);
        // What a rank sends itself is not logged, so it cannot be left in the channel.
        if self.unexpected_bytes + bytes <= self.budget_bytes || source == self.rank {
            self.unexpected_bytes += bytes;
            self.arrivals[id.0].target =
                Target::Buffered(Vec::with_capacity(envelope.message_bytes as usize));
        } else {
            self.arrivals[id.0].was_parked = true;
            self.emit(Effect::Parked(source, seq..seq + envelope.pieces()));
        }
        id
    }

    /// Logs a wildcard's match when it happens, or checks it against the log.
    #[inline]
    fn note_match(&mut self, request: RequestId, id: ArrivalId) {
        let request = &self.requests[request.0];
        if !matches!(request.state, State::Posted { wildcard: true, .. }) {
            return;
        }
        let message = self.message_id(id);
        match self.journal.fate(request.number).matched {
            None => self.journal.log_outcome(request.number, Outcome::Matched(message)),
            Some(logged) if logged == message => {}
            Some(MessageId { source, seq }) => {
                self.journal.diverge(format!(
                    "a receive took message {} from rank {source}, where it had taken {seq}",
                    message.seq
                ));
            }
        }
    }

    /// Sends the rest of a message to `request`, and returns where it had been going.
    #[inline]
    fn assign(&mut self, request: RequestId, id: ArrivalId) -> Target {
        let receive = &mut self.requests[request.0];
        let state = std::mem::replace(&mut receive.state, State::Receiving);
        let could_be_cancelled =
            receive.sink.is_some() && matches!(state, State::Posted { wildcard: false, .. });
        // Its sender is about to learn of the match, so a replay must not cancel it first.
        if could_be_cancelled
            && self.arrivals[id.0].envelope.kind == piece::SYNCHRONOUS
            && self.journal.fate(receive.number).cancelled.is_none()
        {
            self.journal.log_outcome(receive.number, Outcome::NotCancelled);
        }
        let envelope = &self.arrivals[id.0].envelope;
        self.peers[envelope.source as usize].granted +=
            u64::from(envelope.kind == piece::SYNCHRONOUS);
        if self.arrivals[id.0].asked {
            self.grant(self.message_id(id));
        }
        std::mem::replace(&mut self.arrivals[id.0].target, Target::Request(request))
    }

    fn receive_into(&mut self, request: RequestId, id: ArrivalId, lent: &mut dyn Sink) {
        let source = self.message_id(id).source;
        if let Target::Buffered(bytes) = self.assign(request, id) {
            self.unexpected_bytes -= footprint(self.arrivals[id.0].envelope.message_bytes);
            self.write(request, 0, &bytes, lent);
        } else {
            let missing = self.arrivals[id.0].missing.clone();
            self.peers[source.index()].refetching.insert(missing.start, id);
            self.emit(Effect::Fetch(source, missing));
        }
        self.finish_if_whole(id, request);
    }

    /// Cancels a receive that has no message yet. A send has left already, and is never cancelled.
    pub fn cancel(&mut self, id: RequestId) {
        let request = &self.requests[id.0];
        let number = request.number;
        let fate = self.journal.fate(number);
        let cancelled = match request.state {
            State::Sending { .. }
            | State::Done(Completion::Sent | Completion::NoPeer | Completion::Cancelled) => return,
            State::Doomed => true,
            _ if fate.cancelled.is_some() => false,
            // A match that is in the log stands, even if its message has yet to come again.
            State::Posted { .. } if fate.matched.is_none() => {
                self.journal.log_outcome(number, Outcome::Cancelled);
                true
            }
            _ => {
                self.journal.log_outcome(number, Outcome::NotCancelled);
                false
            }
        };
        if cancelled {
            self.posted.retain(|&other| other != id);
            self.complete(id, Completion::Cancelled);
        }
    }
}
