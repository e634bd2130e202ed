//! Which receive takes which message.

use cmde_protocol::Rank;
use cmde_protocol::determinant::{MessageId, Outcome};
use cmde_protocol::fragment::{self, Envelope, Header};

use super::arrivals::footprint;
use super::queue::Queue;
use super::{
    Arrival, ArrivalId, Completion, Effect, Engine, Pattern, RequestId, Sink, State, Target,
};

const FETCHED_AHEAD_BYTES: u64 = 1 << 20;

impl<S: Sink> Engine<S> {
    /// Posts a receive, of which the caller says whether it might be cancelled.
    #[inline(always)]
    pub fn post(&mut self, pattern: Pattern, sink: S, is_cancellable: bool) -> RequestId {
        let wildcard = pattern.source.is_none();
        let request =
            self.add_request(State::Posted { pattern, wildcard, is_cancellable }, Some(sink));
        if wildcard {
            self.determinant_log.note_race();
        }
        let Some(pattern) = self.apply_log(request) else { return request };
        match self.find(&pattern) {
            Some(id) => {
                self.set_aside(id);
                self.note_match(request, self.message_id(id));
                self.receive_into(request, id);
            }
            None => self.posted.push(pattern, self.requests_made, request),
        }
        request
    }

    #[inline(always)]
    fn remove_posted(&mut self, id: RequestId) {
        let request = &self.requests[id.0];
        if let State::Posted { pattern, .. } = request.state {
            self.posted.remove(pattern, request.number);
        }
    }

    /// Narrows a posted receive to what the log says that it took, and returns what it may match.
    #[inline(always)]
    fn apply_log(&mut self, id: RequestId) -> Option<Pattern> {
        let request = &mut self.requests[id.0];
        let fate = self.determinant_log.fate(request.number);
        let State::Posted { pattern, wildcard, .. } = &mut request.state else { return None };
        match fate.matched {
            _ if fate.cancelled == Some(true) => {
                request.state = State::Doomed;
                return None;
            }
            Some(message) if *wildcard => pattern.source = Some(message.source),
            Some(MessageId { source, seq }) => {
                self.determinant_log.diverge(format!(
                    "it named the source of a receive, where a wildcard had taken message {seq} from rank {source}"
                ));
            }
            None => {}
        }
        Some(*pattern)
    }

    pub(super) fn apply_log_to_posted(&mut self) {
        self.posted = Queue::new();
        let all = self.requests.iter().filter(|(_, one)| matches!(one.state, State::Posted { .. }));
        let mut posted = Vec::from_iter(all.map(|(id, _)| RequestId(id)));
        posted.sort_by_key(|id| self.requests[id.0].number);
        for request in posted {
            if let Some(pattern) = self.apply_log(request) {
                self.posted.push(pattern, self.requests[request.0].number, request);
            }
        }
    }

    /// The earliest unexpected message that `pattern` takes.
    #[inline(always)]
    pub fn find(&self, pattern: &Pattern) -> Option<ArrivalId> {
        self.unexpected.first(*pattern)
    }

    pub fn envelope(&self, id: ArrivalId) -> Envelope {
        self.arrivals[id.0].envelope
    }

    pub(super) fn message_id(&self, id: ArrivalId) -> MessageId {
        let arrival = &self.arrivals[id.0];
        MessageId { source: Rank(arrival.envelope.source), seq: arrival.seq }
    }

    /// Takes a probed message out of matching, for [`Engine::post_probed`].
    #[inline]
    pub fn set_aside(&mut self, id: ArrivalId) {
        let arrival = &self.arrivals[id.0];
        self.unexpected.remove(Pattern::of(&arrival.envelope), arrival.stamp);
    }

    pub fn post_probed(&mut self, id: ArrivalId, sink: S) -> RequestId {
        let request = self.add_request(State::Receiving, Some(sink));
        self.receive_into(request, id);
        request
    }

    /// Finds a place for a message whose first fragment is being taken. `None` if that was all of it,
    /// and has completed a receive.
    #[inline(always)]
    pub(super) fn begin_arrival(
        &mut self,
        header: &Header,
        payload: &[u8],
        is_logged: bool,
    ) -> Option<ArrivalId> {
        let (envelope, source) = (header.envelope, Rank(header.envelope.source));
        let posted = self.posted.first(Pattern::of(&envelope));
        let needs_no_answer =
            envelope.kind == fragment::DATA && self.peers[source.index()].asked_early.is_empty();
        if let Some(request) = posted {
            self.remove_posted(request);
            self.note_match(request, MessageId { source, seq: header.seq });
            if needs_no_answer && envelope.message_bytes == payload.len() as u64 {
                self.write(request, 0, payload);
                let bytes = self.requests[request.0].bytes_written;
                self.complete(request, Completion::Received { envelope, bytes });
                return None;
            }
        }
        Some(self.keep_arrival(header, posted, is_logged))
    }

    #[inline(never)]
    fn keep_arrival(
        &mut self,
        header: &Header,
        posted: Option<RequestId>,
        is_logged: bool,
    ) -> ArrivalId {
        let (envelope, seq) = (header.envelope, header.seq);
        let source = Rank(envelope.source);
        let asked_early = &mut self.peers[source.index()].asked_early;
        self.arrivals_seen += 1;
        let id = ArrivalId(self.arrivals.insert(Arrival {
            envelope,
            seq,
            stamp: self.arrivals_seen,
            fragments_seen: 0,
            missing: seq..seq,
            was_parked: false,
            asked: (!asked_early.is_empty() && asked_early.remove(&seq))
                || envelope.kind == fragment::SYNCHRONOUS,
            target: Target::Parked,
        }));
        if let Some(request) = posted {
            self.assign(request, id);
            return id;
        }
        self.unexpected.push(Pattern::of(&envelope), self.arrivals_seen, id);
        self.unmatched.insert(MessageId { source, seq }, id);
        let bytes = footprint(envelope.message_bytes);
        if self.unexpected_bytes + bytes <= self.budget_bytes || !is_logged {
            self.unexpected_bytes += bytes;
            self.arrivals[id.0].target =
                Target::Buffered(Vec::with_capacity(envelope.message_bytes as usize));
        } else {
            self.arrivals[id.0].was_parked = true;
            self.peers[source.index()].parked.insert(seq);
            self.emit(Effect::Parked(source, seq..seq + envelope.fragments()));
        }
        id
    }

    /// Logs a wildcard's match when it happens, or checks it against the log.
    #[inline(always)]
    fn note_match(&mut self, request: RequestId, message: MessageId) {
        let request = &self.requests[request.0];
        if !matches!(request.state, State::Posted { wildcard: true, .. }) {
            return;
        }
        match self.determinant_log.fate(request.number).matched {
            None => self.determinant_log.log_outcome(request.number, Outcome::Matched(message)),
            Some(logged) if logged == message => {}
            Some(MessageId { source, seq }) => {
                self.determinant_log.diverge(format!(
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
            matches!(state, State::Posted { wildcard: false, is_cancellable: true, .. });
        // Its sender is about to learn of the match, so a replay must not cancel it first.
        if could_be_cancelled
            && self.arrivals[id.0].envelope.kind == fragment::SYNCHRONOUS
            && self.determinant_log.fate(receive.number).cancelled.is_none()
        {
            self.determinant_log.log_outcome(receive.number, Outcome::NotCancelled);
        }
        let envelope = &self.arrivals[id.0].envelope;
        self.peers[envelope.source as usize].granted +=
            u64::from(envelope.kind == fragment::SYNCHRONOUS);
        if self.arrivals[id.0].asked {
            self.grant(self.message_id(id));
        }
        std::mem::replace(&mut self.arrivals[id.0].target, Target::Request(request))
    }

    fn receive_into(&mut self, request: RequestId, id: ArrivalId) {
        let message = self.message_id(id);
        let source = message.source;
        self.unmatched.remove(&message);
        if let Target::Buffered(bytes) = self.assign(request, id) {
            self.unexpected_bytes -= footprint(self.arrivals[id.0].envelope.message_bytes);
            self.note_unexpected_received(id);
            self.write(request, 0, &bytes);
        } else {
            let missing = self.arrivals[id.0].missing.clone();
            self.peers[source.index()].refetching.insert(missing.start, id);
            let end = self.make_room_for_next(source, missing.end);
            self.emit(Effect::Fetch(source, missing.start..end));
        }
        self.finish_if_whole(id, request);
    }

    /// Small parked messages from `start` on come back with the one before them, if they fit the
    /// budget by now. Each would otherwise cost a round trip. Returns the number after the last.
    fn make_room_for_next(&mut self, source: Rank, start: u64) -> u64 {
        let (mut seq, limit) =
            (start, self.budget_bytes.min(self.unexpected_bytes + FETCHED_AHEAD_BYTES));
        while let Some(&id) = self.unmatched.get(&MessageId { source, seq }) {
            let arrival = &mut self.arrivals[id.0];
            let bytes = footprint(arrival.envelope.message_bytes);
            let is_small =
                arrival.envelope.fragments() == 1 && self.unexpected_bytes + bytes <= limit;
            if !is_small || !matches!(arrival.target, Target::Parked) {
                break;
            }
            arrival.target = Target::Buffered(Vec::new());
            self.unexpected_bytes += bytes;
            self.peers[source.index()].refetching.insert(seq, id);
            seq += 1;
        }
        seq
    }

    /// Cancels a receive that has no message yet. A send is never cancelled.
    pub fn cancel(&mut self, id: RequestId) {
        let request = &self.requests[id.0];
        let number = request.number;
        let fate = self.determinant_log.fate(number);
        let cancelled = match request.state {
            State::Sending { .. }
            | State::Deferred(_)
            | State::Own
            | State::Done(Completion::Sent | Completion::NoPeer | Completion::Cancelled) => return,
            State::Doomed => true,
            _ if fate.cancelled.is_some() => false,
            // A match that is in the log stands, even if its message has yet to come again.
            State::Posted { .. } if fate.matched.is_none() => {
                self.determinant_log.log_outcome(number, Outcome::Cancelled);
                true
            }
            _ => {
                self.determinant_log.log_outcome(number, Outcome::NotCancelled);
                false
            }
        };
        if cancelled {
            self.cancellations += 1;
            self.remove_posted(id);
            self.complete(id, Completion::Cancelled);
        }
    }
}
