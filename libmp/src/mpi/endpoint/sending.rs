//! Cutting messages into fragments, and sending each by its way.
//!
//! A logged fragment always finds room, since the executor makes it. An unlogged one needs room in its
//! receiver's queue. A send that may not wait for that leaves the rest in the *backlog*, which every
//! later call works on. The receiver empties the queue in any call that waits or tests. In a job that keeps
//! no log, a fragment needs room on its direct path in the same way, and a send lasts until its last is whole there.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use cmde_mailbox::RankSide;
use cmde_protocol::Rank;
use cmde_protocol::fragment::{self, Envelope, Fragment, Header};
use cmde_protocol::limits::{BUNDLED_BYTES, FRAGMENT_BYTES};

use super::{Destination, Endpoint, Interrupted, Payload, paths};
use crate::engine::{Completion, RequestId, Sink};
use crate::mpi::Buffer;

const FRAGMENTS_IN_A_TURN: u32 = 16;

/// Where a message goes, and how its receiver will know it.
#[derive(Clone, Copy)]
pub struct Route {
    pub destination: Rank,
    pub context: u64,
    pub tag: i32,
}

#[derive(Clone)]
struct Deferred<S> {
    request: RequestId,
    envelope: Envelope,
    next: u32,
    message: S,
    /// Set if `message` is a copy, which lacks so many bytes at its start.
    copied_from: Option<usize>,
}

#[derive(Clone)]
pub(super) struct Backlog<S> {
    sends: BTreeMap<Rank, VecDeque<Deferred<S>>>,
    copied_bytes: usize,
}

impl<S> Default for Backlog<S> {
    fn default() -> Self {
        Self { sends: BTreeMap::new(), copied_bytes: 0 }
    }
}

impl<S> Backlog<S> {
    pub(super) fn is_empty(&self) -> bool {
        self.sends.is_empty()
    }
}

fn footprint(copy: &impl Payload) -> usize {
    size_of::<Deferred<Destination>>() + copy.bytes()
}

/// The bytes of its message that a fragment carries.
#[inline]
fn range_of(envelope: &Envelope, index: u32) -> Range<usize> {
    let place = |index: usize| (envelope.message_bytes as usize).min(index * FRAGMENT_BYTES);
    place(index as usize)..place(index as usize + 1)
}

impl<S: Sink + Payload, M: RankSide> Endpoint<S, M> {
    #[inline(always)]
    fn is_unlogged(&mut self, to: Rank, index: u32) -> bool {
        self.engine.is_unlogged(to, index, |seq| self.mailbox.is_unlogged(to, seq))
    }

    #[inline(always)]
    fn has_room(&mut self, envelope: &Envelope, index: u32) -> bool {
        // A note that is due would take room in the same queue.
        self.flush();
        let to = Rank(envelope.destination);
        match self.is_unlogged(to, index) {
            true => self.mailbox.has_room(to, range_of(envelope, index).len()),
            false => self.path_has_room(to),
        }
    }

    /// Whether this fragment can be sent now, ahead of no other.
    #[inline(always)]
    pub fn may_send(&mut self, envelope: &Envelope, index: u32) -> bool {
        !self.engine.has_deferred(Rank(envelope.destination)) && self.has_room(envelope, index)
    }

    /// For a fragment that has just been found to have room.
    #[inline(always)]
    pub fn send_fragment(&mut self, envelope: Envelope, index: u32, payload: &[u8]) {
        // The way that has been found to have room stands, whatever the executor has allowed since.
        if !self.engine.is_unlogged(Rank(envelope.destination), index, |_| false) {
            return self.send_logged(envelope, index, payload);
        }
        let (header, needs) = self.engine.number_unlogged(envelope, index, payload.len());
        self.flush();
        if envelope.destination == envelope.source {
            self.engine.accept_unlogged(Fragment { header, payload }, 0);
        } else {
            let cause = self.cause(needs);
            assert!(self.mailbox.send_unlogged(&header, payload, cause), "the queue had room");
        }
    }

    #[inline(always)]
    fn send_logged(&mut self, envelope: Envelope, index: u32, payload: &[u8]) {
        // Programs do send a flag that a signal handler sets, and the hash must be of what is logged.
        let is_small = payload.len() <= BUNDLED_BYTES;
        if is_small {
            self.steady[..payload.len()].copy_from_slice(payload);
        }
        let hashed = if is_small { &self.steady[..payload.len()] } else { payload };
        let (header, needs) = self.engine.number(envelope, index, hashed);
        self.flush();
        let hashed = if is_small { &self.steady[..payload.len()] } else { payload };
        paths::hand_over((&mut self.mailbox, &mut self.paths), &header, hashed, needs);
    }

    /// The last round with a hard determinant that the rank depends on, when it `needs` so many of its own.
    #[inline(always)]
    fn cause(&mut self, needs: u64) -> u64 {
        if needs > self.own_cause.0 {
            self.own_cause = (needs, self.mailbox.round(true));
        }
        self.own_cause.1.max(self.engine.determinant_log.inherited_round())
    }

    pub(super) fn send_note(&mut self, header: &Header, needs: u64) {
        // A note's own determinants came before it among the effects.
        let cause = self.cause(needs);
        if !self.mailbox.send_unlogged(header, &[], cause) {
            self.engine.log_note(*header, needs);
        }
    }

    /// Leaves the fragments from `next` on in the backlog. `request` is complete only when they are sent.
    pub fn defer(
        &mut self,
        request: RequestId,
        (envelope, next): (Envelope, u32),
        message: S,
        copied_from: Option<usize>,
    ) {
        let to = Rank(envelope.destination);
        self.engine.defer(request, to, envelope.fragments() - u64::from(next));
        self.backlog.copied_bytes += copied_from.map_or(0, |_| footprint(&message));
        let deferred = Deferred { request, envelope, next, message, copied_from };
        self.backlog.sends.entry(to).or_default().push_back(deferred);
    }

    /// Returns whether anything was sent.
    #[inline]
    pub(super) fn send_backlog(&mut self) -> bool {
        !self.backlog.sends.is_empty() && self.send_what_fits()
    }

    #[inline(never)]
    fn send_what_fits(&mut self) -> bool {
        let (mut all, mut has_sent, mut scratch) =
            (std::mem::take(&mut self.backlog.sends), false, Vec::new());
        all.retain(|&to, sends| {
            while let Some(send) = sends.front_mut() {
                let fragments = send.envelope.fragments() as u32;
                if send.next == fragments && self.path_has_room(to) {
                    self.engine.note_sent(send.request);
                    self.backlog.copied_bytes -=
                        send.copied_from.map_or(0, |_| footprint(&send.message));
                    has_sent = sends.pop_front().is_some();
                    continue;
                } else if send.next == fragments || !self.has_room(&send.envelope, send.next) {
                    break;
                }
                let (range, start) =
                    (range_of(&send.envelope, send.next), send.copied_from.unwrap_or(0));
                let payload =
                    send.message.part(range.start - start..range.end - start, &mut scratch);
                self.send_fragment(send.envelope, send.next, payload);
                (send.next, has_sent) = (send.next + 1, true);
                self.engine.note_numbered(to);
                // A long message must not keep the rank from receiving, or from pausing for an image.
                if send.next < fragments && send.next.is_multiple_of(FRAGMENTS_IN_A_TURN) {
                    break;
                }
            }
            !sends.is_empty()
        });
        self.backlog.sends = all;
        has_sent
    }
}

impl Endpoint {
    /// Numbers the send's request.
    #[inline(always)]
    fn open(&mut self, route: Route, bytes: usize, synchronous: bool) -> (Envelope, RequestId) {
        let full = self.mailbox.is_full(route.destination);
        let request = self.engine.open_send(route.destination, synchronous, full);
        let kind = if synchronous { fragment::SYNCHRONOUS } else { fragment::DATA };
        (self.envelope(route, bytes, kind), request)
    }

    #[inline(always)]
    fn envelope(
        &self,
        Route { destination, context, tag }: Route,
        bytes: usize,
        kind: u32,
    ) -> Envelope {
        let (source, destination) = (self.engine.rank().0, destination.0);
        Envelope { context, tag, message_bytes: bytes as u64, source, destination, kind }
    }

    /// Sends the fragments from `first` on. Returns the first that finds no room, or the number after
    /// the last if that is not yet whole on its path.
    #[inline(always)]
    fn send_fragments(
        &mut self,
        envelope: Envelope,
        first: u32,
        message: &(impl Payload + ?Sized),
    ) -> Option<u32> {
        // Should the rank die in this call, its replay must get here before others may use its files.
        self.mailbox.set_requests(self.engine.requests_made());
        let mut scratch = Vec::new();
        for index in first..envelope.fragments() as u32 {
            if index > first {
                // Keeps the shared-memory queues clear for a peer that is sending at the same time.
                self.take_in();
                self.safe_point();
            }
            if !self.may_send(&envelope, index) {
                return Some(index);
            }
            self.send_fragment(
                envelope,
                index,
                message.part(range_of(&envelope, index), &mut scratch),
            );
        }
        (!self.path_has_room(Rank(envelope.destination))).then_some(envelope.fragments() as u32)
    }

    /// Waits for room, and takes in what comes meanwhile.
    #[inline(never)]
    fn await_room(
        &mut self,
        mut has_room: impl FnMut(&mut Self) -> bool,
    ) -> Result<(), Interrupted> {
        self.block(|endpoint| has_room(endpoint).then_some(()), Self::take_in)
    }

    /// Returns the next fragment if another thread interrupts. That one's messages must not come between this one's
    /// fragments, so the rest has to go to the backlog.
    #[inline(always)]
    fn send_whole(&mut self, envelope: Envelope, message: &(impl Payload + ?Sized)) -> Option<u32> {
        let mut first = 0;
        while let Some(index) = self.send_fragments(envelope, first, message) {
            if self.await_room(|endpoint| endpoint.may_send(&envelope, index)).is_err() {
                return Some(index);
            }
            first = index;
        }
        None
    }

    #[inline(never)]
    fn defer_a_copy(
        &mut self,
        request: RequestId,
        (envelope, next): (Envelope, u32),
        message: &(impl Payload + ?Sized),
    ) {
        let start = range_of(&envelope, next).start;
        let copy = message.part(start..message.bytes(), &mut Vec::new()).to_vec();
        self.defer(request, (envelope, next), Destination::Own(copy), Some(start));
    }

    /// For a caller that will wait anyway. `message` is free on return.
    #[inline]
    pub fn send_now(
        &mut self,
        route: Route,
        message: &(impl Payload + ?Sized),
        synchronous: bool,
    ) -> RequestId {
        let (envelope, request) = self.open(route, message.bytes(), synchronous);
        if let Some(next) = self.send_whole(envelope, message) {
            self.defer_a_copy(request, (envelope, next), message);
        }
        self.count_message();
        request
    }

    /// As [`Self::send_now`], for a caller that has no use for the request but to wait. `None` if it need not.
    #[inline(always)]
    pub fn send(&mut self, route: Route, message: &(impl Payload + ?Sized)) -> Option<RequestId> {
        if self.mailbox.is_full(route.destination) || self.engine.has_background() {
            return Some(self.send_now(route, message, false));
        }
        self.engine.count_request();
        let envelope = self.envelope(route, message.bytes(), fragment::DATA);
        let request = self.send_whole(envelope, message).map(|next| {
            let request = self.engine.completed_request(Completion::Sent);
            self.defer_a_copy(request, (envelope, next), message);
            request
        });
        self.count_message();
        request
    }

    /// Never waits for the receiver. The buffer must stay as it is until the request is complete.
    #[inline(always)]
    pub fn start_send(&mut self, route: Route, buffer: &Buffer, synchronous: bool) -> RequestId {
        let (envelope, request) = self.open(route, buffer.bytes(), synchronous);
        if let Some(next) = self.send_fragments(envelope, 0, buffer) {
            self.defer(request, (envelope, next), Destination::Program(buffer.clone()), None);
        }
        self.count_message();
        request
    }

    /// As [`Self::start_send`], but `message` is free on return: what finds no room is copied.
    #[inline]
    pub fn start_copied_send(
        &mut self,
        route: Route,
        message: &(impl Payload + ?Sized),
    ) -> RequestId {
        let (envelope, request) = self.open(route, message.bytes(), false);
        if let Some(next) = self.send_fragments(envelope, 0, message) {
            self.defer_a_copy(request, (envelope, next), message);
        }
        self.count_message();
        request
    }

    /// Sends a message whose completion nobody awaits, or whose receive is posted already.
    pub fn send_and_forget(&mut self, route: Route, message: &(impl Payload + ?Sized)) {
        // Answers are matched in the order of their commands, so no other thread's may come first.
        let _ = self.await_copies_within(self.mailbox.unexpected_budget_bytes() as usize);
        let request = self.start_copied_send(route, message);
        self.engine.release(request);
    }

    #[inline]
    pub fn await_copies_within(&mut self, bytes: usize) -> Result<(), Interrupted> {
        match self.backlog.copied_bytes > bytes {
            true => self.await_room(|endpoint| endpoint.backlog.copied_bytes <= bytes),
            false => Ok(()),
        }
    }

    /// The backlog would end with the process.
    pub fn finish_sends(&mut self) -> Result<(), Interrupted> {
        self.await_room(|endpoint| endpoint.backlog.sends.is_empty())
    }

    #[inline(always)]
    fn count_message(&mut self) {
        self.messages_sent += 1;
        // A rank that only sends would otherwise never hear of its paths.
        if self.mailbox.has_path_news() || self.paths.owe_a_look() {
            self.take_in();
        }
        if self.mailbox.is_to_halt_after(self.messages_sent) {
            self.await_fault();
        }
    }

    #[cold]
    fn await_fault(&mut self) {
        while self.mailbox.is_to_halt_after(self.messages_sent) {
            self.mailbox.halt_after(self.messages_sent);
            self.safe_point();
        }
    }
}
