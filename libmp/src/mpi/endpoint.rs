//! The engine joined to the mailbox: calls that block, and the safe points inside them.

use std::ops::Range;

use cmde_mailbox::{Presence, RankMailbox, RankSide};
use cmde_protocol::determinant::{Answer, Determinant};
use cmde_protocol::fragment::{self, Envelope, Fragment, Header};
use cmde_protocol::limits::{BUNDLED_BYTES, FRAGMENT_BYTES};
use cmde_protocol::outbound::Outbound;
use cmde_protocol::{Rank, codec};

use crate::engine::{
    ArrivalId, Completion, Effect, Engine, Pattern, Polled, Question, RequestId, Sink, Turn, Watch,
};
use crate::mpi::Buffer;

/// Where a receive puts its message.
pub enum Destination {
    Program(Buffer),
    Own(Vec<u8>),
}

impl Sink for Destination {
    #[inline]
    fn capacity(&self) -> usize {
        match self {
            Self::Program(buffer) => buffer.bytes(),
            Self::Own(bytes) => bytes.len(),
        }
    }

    #[inline]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        match self {
            Self::Program(buffer) => buffer.unpack(offset, bytes),
            Self::Own(own) => Sink::write(own, offset, bytes),
        }
    }
}

/// What a send takes its message from.
pub trait Payload {
    fn bytes(&self) -> usize;
    /// These bytes of the message: where they lie, or else put together in `scratch`.
    fn part<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8];
}

impl Payload for [u8] {
    fn bytes(&self) -> usize {
        self.len()
    }

    fn part<'a>(&'a self, range: Range<usize>, _: &'a mut Vec<u8>) -> &'a [u8] {
        &self[range]
    }
}

/// The simulator runs the methods that do not block, on its model of the mailbox.
#[derive(Clone)]
pub struct Endpoint<S = Destination, M = RankMailbox> {
    pub engine: Engine<S>,
    pub mailbox: M,
    has_attached: bool,
    watch: Watch,
    was_nudged: bool,
    is_replaying: bool,
    /// How many incarnations this process's memory has been through.
    pub incarnations: u64,
    messages_sent: u64,
    scratch: Vec<u8>,
    /// The small message that is being sent.
    steady: [u8; BUNDLED_BYTES],
}

/// A later program of the same rank has the mailbox now.
pub struct Displaced;

/// Where a message goes, and how its receiver will know it.
#[derive(Clone, Copy)]
pub struct Route {
    pub destination: Rank,
    pub context: u64,
    pub tag: i32,
}

impl<S: Sink, M: RankSide> Endpoint<S, M> {
    pub fn new(mut mailbox: M) -> Self {
        mailbox.claim();
        let engine =
            Engine::new(mailbox.rank(), mailbox.ranks(), mailbox.unexpected_budget_bytes());
        Self {
            engine,
            mailbox,
            has_attached: false,
            watch: Watch::default(),
            was_nudged: false,
            is_replaying: false,
            incarnations: 0,
            messages_sent: 0,
            scratch: Vec::new(),
            steady: [0; BUNDLED_BYTES],
        }
    }

    /// Begins a stretch in which no image is taken.
    #[inline(always)]
    pub fn enter(&mut self) -> Result<(), Displaced> {
        match self.mailbox.enter().expect("the mailbox's descriptors stay open") {
            Presence::Same => {}
            Presence::NewIncarnation => self.reincarnate(),
            Presence::Displaced => return Err(Displaced),
        }
        Ok(())
    }

    #[inline]
    pub fn leave(&mut self) {
        self.flush();
        if self.is_replaying {
            self.is_replaying = self.engine.is_replaying();
            self.mailbox.set_replaying(self.is_replaying);
        }
        self.mailbox.set_requests(self.engine.requests_made());
        self.mailbox.leave();
    }

    #[cold]
    fn reincarnate(&mut self) {
        let log = self.mailbox.replay_log().expect("the mailbox's descriptors stay open");
        let program = self.mailbox.program();
        self.incarnations += 1;
        // The log of a restored program begins in the middle of that program's own part.
        let mut is_mine = std::mem::replace(&mut self.has_attached, true);
        let mut rest = &log[..];
        let determinants = std::iter::from_fn(|| {
            (!rest.is_empty())
                .then(|| codec::decode_next(&mut rest).expect("the executor checked the log"))
        });
        // A savepoint's image may be from an attempt with other settings.
        self.engine.determinant_log.hard_clocks = self.mailbox.hard_clocks();
        self.engine.determinant_log.ignores_divergence = self.mailbox.ignores_divergence();
        (self.watch, self.is_replaying) = (Watch::default(), true);
        self.engine.reincarnate(determinants.filter(|determinant| {
            if let Determinant::Program(number) = determinant {
                is_mine = *number == program;
            }
            is_mine
        }));
        post(&mut self.mailbox, &Outbound::Attached(program));
        self.flush();
    }

    #[inline]
    pub fn flush(&mut self) {
        flush(&mut self.engine, &mut self.mailbox, &mut self.scratch);
    }

    /// Takes in what has arrived, and returns whether there was anything.
    #[inline]
    pub fn take_in(&mut self) -> bool {
        let Self { engine, mailbox, .. } = self;
        let arrived = mailbox
            .receive(|fragment| engine.accept(fragment))
            .expect("the program leaves the mailbox alone");
        engine.take_consumed(|peer, mark| mailbox.set_consumed(peer, mark));
        let nudged = mailbox.take_nudge();
        if nudged {
            engine.review_waiting_sends(|peer| mailbox.is_full(peer));
            self.was_nudged = true;
        }
        self.flush();
        arrived || nudged
    }

    /// Does what a blocked call can do meanwhile. False if that is nothing, so that it has to wait for news.
    #[inline(always)]
    pub fn advance(&mut self, awaited: Question<'_>) -> bool {
        self.was_nudged.then(|| self.tell_of_stall(awaited)).is_some() || self.take_in()
    }

    #[cold]
    fn tell_of_stall(&mut self, awaited: Question<'_>) {
        self.was_nudged = false;
        if let Some(stall) = self.watch.look(&self.engine, awaited) {
            // The count is not raised, since a file call just after this wait has the same one.
            self.mailbox.set_requests(self.engine.requests_made());
            self.scratch.clear();
            codec::encode_into(&stall, &mut self.scratch);
            post(&mut self.mailbox, &Outbound::Stalled(&self.scratch));
        }
    }

    #[inline(always)]
    pub fn send_fragment(&mut self, envelope: Envelope, index: u32, payload: &[u8]) {
        // Programs do send a flag that a signal handler sets, and the hash must be of what is logged.
        let payload = if payload.len() <= BUNDLED_BYTES {
            self.steady[..payload.len()].copy_from_slice(payload);
            &self.steady[..payload.len()]
        } else {
            payload
        };
        let (header, needs) = self.engine.number(envelope, index, payload);
        flush(&mut self.engine, &mut self.mailbox, &mut self.scratch);
        if envelope.destination == envelope.source {
            self.engine.accept(Fragment { header, payload });
        } else {
            hand_over(&mut self.mailbox, &header, payload, needs);
        }
    }
}

impl Endpoint {
    /// The place where an image may be taken inside a call.
    #[inline]
    pub fn safe_point(&mut self) {
        if self.mailbox.is_asked_to_pause() {
            self.leave();
            assert!(self.enter().is_ok(), "no program claims the mailbox after MPI_Init");
        }
    }

    #[inline(always)]
    fn block_until<T>(
        &mut self,
        awaited: Question<'_>,
        mut ready: impl FnMut(&mut Engine<Destination>) -> Option<T>,
    ) -> T {
        loop {
            if let Some(result) = ready(&mut self.engine) {
                return result;
            }
            // A replay that has diverged says so before it waits.
            self.flush();
            if self.mailbox.is_asked_to_pause() {
                self.safe_point();
            } else if !self.advance(awaited) {
                self.mailbox.wait_for_news();
                self.take_in();
            }
        }
    }

    /// Hands the whole message over, so that `message` is free on return.
    #[inline]
    pub fn start_send(
        &mut self,
        route: Route,
        message: &(impl Payload + ?Sized),
        synchronous: bool,
    ) -> RequestId {
        let full = self.mailbox.is_full(route.destination);
        let request = self.engine.open_send(route.destination, synchronous, full);
        let kind = if synchronous { fragment::SYNCHRONOUS } else { fragment::DATA };
        self.send_fragments(route, message, kind);
        request
    }

    /// As [`Self::start_send`], for a caller that would only wait. `None` if it need not.
    #[inline]
    pub fn send(&mut self, route: Route, message: &(impl Payload + ?Sized)) -> Option<RequestId> {
        if self.mailbox.is_full(route.destination) || self.engine.has_background() {
            return Some(self.start_send(route, message, false));
        }
        self.engine.count_request();
        self.send_fragments(route, message, fragment::DATA);
        None
    }

    #[inline]
    fn send_fragments(&mut self, route: Route, message: &(impl Payload + ?Sized), kind: u32) {
        let Route { destination, context, tag } = route;
        let (source, bytes, mut scratch) = (self.engine.rank(), message.bytes(), Vec::new());
        let envelope = Envelope {
            context,
            tag,
            message_bytes: bytes as u64,
            source: source.0,
            destination: destination.0,
            kind,
        };
        for index in 0..envelope.fragments() as usize {
            if index > 0 {
                // Keeps the shared-memory queues clear for a peer that is sending at the same time.
                self.take_in();
                self.safe_point();
            }
            let range = index * FRAGMENT_BYTES..bytes.min((index + 1) * FRAGMENT_BYTES);
            self.send_fragment(envelope, index as u32, message.part(range, &mut scratch));
        }
        self.messages_sent += 1;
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

    /// Sends a message whose completion nobody awaits, or whose receive is posted already.
    pub fn send_and_forget(&mut self, route: Route, message: &(impl Payload + ?Sized)) {
        let request = self.start_send(route, message, false);
        self.engine.release(request);
    }

    /// Waits for a request. No method of an endpoint takes a background step.
    #[inline(always)]
    pub fn wait(&mut self, request: RequestId) -> Completion {
        self.block_until(Question::All(&[Some(request)]), |engine| engine.completion(request))
    }

    /// Waits for a request and releases it.
    #[inline(always)]
    pub fn finish(&mut self, request: RequestId) -> (Completion, Option<Destination>) {
        (self.wait(request), self.engine.release(request))
    }

    /// Blocks until there is a turn, and so never returns [`Turn::Wait`].
    pub fn next_turn(&mut self, awaited: Option<Question<'_>>) -> Turn {
        let turn = self.block_until(awaited.unwrap_or(Question::All(&[])), |engine| {
            Some(engine.take_turn(awaited)).filter(|turn| *turn != Turn::Wait)
        });
        self.flush();
        turn
    }

    /// Waits until what has led this rank to change a file is certain to be repeated in a replay.
    pub fn await_causes(&mut self) {
        loop {
            let needed = self.engine.determinant_log.needed_by_write();
            self.flush();
            if self.mailbox.stable_determinants() >= needed {
                return;
            }
            self.mailbox.wait_for_stability(needed);
            self.safe_point();
        }
    }

    /// Answers a test or a wait. `None` only if not `blocking`.
    pub fn poll(&mut self, question: Question<'_>, blocking: bool) -> Option<Answer> {
        self.take_in();
        let answer = self.block_until(question, |engine| match engine.poll(question, blocking) {
            Polled::Yes(answer) => Some(Some(answer)),
            Polled::No => Some(None),
            Polled::Wait => None,
        });
        self.flush();
        if answer.is_none() {
            // A polling loop must not keep the core from the daemon or rank that it waits for.
            std::thread::yield_now();
        }
        answer
    }

    pub fn probe(&mut self, pattern: Pattern, blocking: bool) -> Option<ArrivalId> {
        if blocking && pattern.source.is_some() {
            let found = self.block_until(Question::Probe(pattern), |engine| engine.find(&pattern));
            return Some(found);
        }
        let answer = self.poll(Question::Probe(pattern), blocking)?;
        self.engine.found(&answer)
    }
}

#[inline]
fn flush(engine: &mut Engine<impl Sink>, mailbox: &mut impl RankSide, scratch: &mut Vec<u8>) {
    if engine.has_effects() {
        carry_out_effects(engine, mailbox, scratch);
    }
}

#[inline(never)]
fn carry_out_effects(
    engine: &mut Engine<impl Sink>,
    mailbox: &mut impl RankSide,
    scratch: &mut Vec<u8>,
) {
    while let Some(effect) = engine.next_effect() {
        match effect {
            Effect::Polls(polls) => mailbox.set_polls(polls),
            Effect::Observe(determinant) => {
                scratch.clear();
                codec::encode_into(&determinant, scratch);
                post(mailbox, &Outbound::Determinant(scratch));
            }
            Effect::Note { header, needs } => hand_over(mailbox, &header, &[], needs),
            Effect::Parked(peer, fragments) => post(mailbox, &Outbound::Parked(peer, fragments)),
            Effect::Unparked(peer, fragments) => {
                post(mailbox, &Outbound::Unparked(peer, fragments))
            }
            Effect::Fetch(peer, fragments) => post(mailbox, &Outbound::Fetch(peer, fragments)),
            Effect::Strayed(how) => post(mailbox, &Outbound::Strayed(how.as_bytes())),
            Effect::Diverged(how) => {
                post(mailbox, &Outbound::Diverged(how.as_bytes()));
                return mailbox.await_end();
            }
        }
    }
}

#[inline]
fn hand_over(mailbox: &mut impl RankSide, header: &Header, payload: &[u8], needs: u64) {
    while !mailbox.send(header, payload, needs) {
        mailbox.wait_for_room();
    }
}

fn post(mailbox: &mut impl RankSide, outbound: &Outbound) {
    while !mailbox.post(outbound) {
        mailbox.wait_for_room();
    }
}
