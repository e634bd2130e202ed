//! Fragments in, messages out: only the next number is taken, duplicates are dropped, gaps are fetched.

use cmde_protocol::Rank;
use cmde_protocol::fragment::{self, Fragment, Header};
use cmde_protocol::limits::FRAGMENT_BYTES;

use super::{ArrivalId, Completion, Effect, Engine, RequestId, Sink, Target};

impl<S: Sink> Engine<S> {
    /// Takes a fragment that the channel has, or will have.
    #[inline(never)]
    pub fn accept(&mut self, fragment: Fragment<'_>) {
        self.take(fragment, true)
    }

    /// Takes a fragment that nobody else has, with the round of its last cause. False if an earlier
    /// one has yet to come, or the rank is crowded. A cut looks for this one in its queue then, so it is not kept here.
    #[inline(always)]
    pub fn accept_unlogged(&mut self, fragment: Fragment<'_>, cause: u64) -> bool {
        let Header { envelope, seq, .. } = fragment.header;
        if envelope.source >= self.ranks() {
            self.meet(Rank(envelope.source));
        }
        let peer = self.peers.get(envelope.source as usize);
        if envelope.is_numbered() && peer.is_some_and(|peer| seq > peer.consumed.next) {
            return false;
        }
        if envelope.source != self.rank.0 && peer.is_some() {
            if envelope.is_numbered()
                && self.is_crowded()
                && !self.wants_more_of(Rank(envelope.source))
            {
                return false;
            }
            self.determinant_log.inherit(cause);
        }
        self.take(fragment, false);
        true
    }

    #[inline(always)]
    fn take(&mut self, fragment: Fragment<'_>, is_logged: bool) {
        let header = &fragment.header;
        let source = Rank(header.envelope.source);
        if source.0 >= self.ranks() && !self.meet(source) {
            return;
        }
        let peer = &self.peers[source.index()];
        match header.envelope.kind {
            fragment::ASK => self.answer_ask(source, header.seq),
            fragment::GRANT => self.take_grant(source, header.seq),
            _ if header.seq < peer.consumed.next => self.accept_again(source, fragment),
            _ if header.seq > peer.consumed.next => self.keep_ahead(source, fragment),
            _ => {
                self.accept_next(source, header, fragment.payload, is_logged);
                self.catch_up(source);
            }
        }
    }

    #[inline(always)]
    fn accept_next(&mut self, source: Rank, header: &Header, payload: &[u8], is_logged: bool) {
        let peer = &mut self.peers[source.index()];
        let fits = peer.arriving.map_or(header.index == 0, |id| {
            let arrival = &self.arrivals[id.0];
            (arrival.envelope, arrival.fragments_seen) == (header.envelope, header.index.into())
        });
        if !fits {
            return self.determinant_log.diverge_for_good(changed(header));
        }
        if header.previous_hash != peer.consumed.hash
            && !self.determinant_log.diverge(changed(header))
        {
            return;
        }
        peer.consumed = header.end();
        let id = match peer.arriving {
            Some(id) => id,
            None => match self.begin_arrival(header, payload, is_logged) {
                Some(id) => id,
                None => return,
            },
        };
        let arrival = &mut self.arrivals[id.0];
        arrival.fragments_seen += 1;
        self.peers[source.index()].arriving =
            (arrival.fragments_seen < arrival.envelope.fragments()).then_some(id);
        match &mut arrival.target {
            Target::Buffered(bytes) => bytes.extend_from_slice(payload),
            Target::Parked => arrival.missing.end += 1,
            &mut Target::Request(request) => {
                self.write(request, header.index as usize * FRAGMENT_BYTES, payload);
                self.finish_if_whole(id, request);
            }
        }
    }

    #[inline(always)]
    fn catch_up(&mut self, source: Rank) {
        if !self.peers[source.index()].ahead.is_empty() {
            self.take_from_ahead(source);
        }
        self.fetch_dropped(source);
        if source != self.rank && self.consumed_from.last() != Some(&source) {
            self.consumed_from.push(source);
        }
    }

    #[inline(never)]
    fn take_from_ahead(&mut self, source: Rank) {
        loop {
            let peer = &mut self.peers[source.index()];
            let next = peer.consumed.next;
            let Some(entry) = peer.ahead.first_entry().filter(|entry| *entry.key() <= next) else {
                break;
            };
            let (header, payload) = entry.remove();
            self.ahead_bytes -= footprint(payload.len() as u64);
            if header.seq == next {
                self.accept_next(source, &header, &payload, true);
            }
        }
    }

    /// A fragment that was seen before: either wanted again for a parked message, or a duplicate.
    #[inline(never)]
    fn accept_again(&mut self, source: Rank, Fragment { header, payload }: Fragment<'_>) {
        let peer = &mut self.peers[source.index()];
        let differs = header.seq + 1 == peer.consumed.next && header.hash != peer.consumed.hash;
        if differs && !self.determinant_log.diverge(changed(&header)) {
            return;
        }
        let Some(id) = peer.refetching.remove(&header.seq) else { return };
        let arrival = &mut self.arrivals[id.0];
        arrival.missing.start += 1;
        if !arrival.missing.is_empty() {
            peer.refetching.insert(arrival.missing.start, id);
        }
        match &mut arrival.target {
            &mut Target::Request(request) => {
                self.write(request, header.index as usize * FRAGMENT_BYTES, payload);
                self.finish_if_whole(id, request);
            }
            Target::Buffered(bytes) => bytes.extend_from_slice(payload),
            Target::Parked => {}
        }
    }

    #[inline(never)]
    fn keep_ahead(&mut self, source: Rank, Fragment { header, payload }: Fragment<'_>) {
        let peer = &mut self.peers[source.index()];
        let bytes = footprint(payload.len() as u64);
        if peer.ahead.contains_key(&header.seq) {
            return;
        }
        if self.ahead_bytes + bytes <= self.budget_bytes {
            self.ahead_bytes += bytes;
            peer.ahead.insert(header.seq, (header, payload.to_vec()));
        } else {
            peer.dropped_end = peer.dropped_end.max(header.seq + 1);
            self.fetch_dropped(source);
        }
    }

    /// Drops what has overtaken. If that was a replaced sender's, it would tell of things that its replay has yet to do.
    pub fn fetch_ahead_again(&mut self, source: Rank) {
        let peer = &mut self.peers[source.index()];
        for (seq, (_, payload)) in std::mem::take(&mut peer.ahead) {
            self.ahead_bytes -= footprint(payload.len() as u64);
            peer.dropped_end = peer.dropped_end.max(seq + 1);
        }
        self.fetch_dropped(source);
    }

    /// The channel does not send by itself what a shared-memory queue has carried. One fetch is out at a time, and
    /// starts at the next number, so that its fragments are never ahead.
    #[inline(always)]
    fn fetch_dropped(&mut self, source: Rank) {
        let peer = &mut self.peers[source.index()];
        let wanted = peer.consumed.next..peer.dropped_end;
        if !wanted.is_empty() && peer.fetched_end <= wanted.start {
            peer.fetched_end = wanted.end;
            self.emit(Effect::Fetch(source, wanted));
        }
    }

    /// The fetches of an earlier incarnation went with its mailbox.
    pub(super) fn repeat_fetches(&mut self) {
        self.ahead_bytes = 0;
        for (source, peer) in (0..).map(Rank).zip(&mut self.peers) {
            // A new incarnation is sent everything after what it had consumed.
            peer.ahead.clear();
            (peer.dropped_end, peer.fetched_end) = (0, 0);
            for id in peer.refetching.values() {
                let missing = self.arrivals[id.0].missing.clone();
                self.determinant_log.effects.push_back(Effect::Fetch(source, missing));
            }
        }
    }

    /// Writes what fits.
    #[inline(always)]
    pub(super) fn write(&mut self, request: RequestId, offset: usize, bytes: &[u8]) {
        let request = &mut self.requests[request.0];
        let Some(sink) = &mut request.sink else { return };
        let fitting = bytes.len().min(sink.capacity().saturating_sub(offset));
        if fitting > 0 {
            sink.write(offset, &bytes[..fitting]);
            request.bytes_written += fitting as u64;
        }
    }

    #[inline]
    pub(super) fn finish_if_whole(&mut self, id: ArrivalId, request: RequestId) {
        let arrival = &self.arrivals[id.0];
        if arrival.fragments_seen < arrival.envelope.fragments() || !arrival.missing.is_empty() {
            return;
        }
        let arrival = self.arrivals.remove(id.0);
        let envelope = arrival.envelope;
        if arrival.was_parked {
            let fragments = arrival.seq..arrival.seq + envelope.fragments();
            self.peers[envelope.source as usize].parked.remove(&arrival.seq);
            self.emit(Effect::Unparked(Rank(envelope.source), fragments));
        }
        let bytes = self.requests[request.0].bytes_written;
        self.complete(request, Completion::Received { envelope, bytes });
    }
}

/// What keeping a payload costs, book-keeping included.
pub(super) fn footprint(payload_bytes: u64) -> u64 {
    payload_bytes + 192
}

#[cold]
fn changed(header: &Header) -> String {
    let (source, last) = (header.envelope.source, header.describe());
    format!("what rank {source} sent it again, up to {last}, is not what it had consumed")
}
