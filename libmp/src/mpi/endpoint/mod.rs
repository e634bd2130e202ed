//! The engine joined to the mailbox: calls that block, and the safe points inside them.

mod memory;
mod paths;
mod sending;

use cmde_mailbox::{Presence, RankMailbox, RankSide};
use cmde_protocol::codec;
use cmde_protocol::determinant::{Answer, Determinant};
use cmde_protocol::limits::BUNDLED_BYTES;
use cmde_protocol::outbound::Outbound;
pub use memory::{Destination, Part, Payload};
pub use sending::Route;

use crate::engine::{
    ArrivalId, Completion, Effect, Engine, Pattern, Polled, Question, RequestId, Sink, Turn, Watch,
};

/// The simulator runs the methods that do not block, on its model of the mailbox.
#[derive(Clone)]
pub struct Endpoint<S = Destination, M: RankSide = RankMailbox> {
    pub engine: Engine<S>,
    pub mailbox: M,
    has_attached: bool,
    watch: Watch,
    was_nudged: bool,
    is_replaying: bool,
    /// How many incarnations this process's memory has been through.
    pub incarnations: u64,
    is_crowded: bool,
    messages_sent: u64,
    backlog: sending::Backlog<S>,
    paths: paths::Paths<M::Wire>,
    /// How many determinants the last unlogged fragment depended on, and the round that has them.
    own_cause: (u64, u64),
    scratch: Vec<u8>,
    /// The small message that is being sent.
    steady: [u8; BUNDLED_BYTES],
}

/// A later program of the same rank has the mailbox now.
pub struct Displaced;

impl<S: Sink + Payload, M: RankSide> Endpoint<S, M> {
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
            is_crowded: false,
            messages_sent: 0,
            backlog: Default::default(),
            paths: Default::default(),
            own_cause: (0, 0),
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

    #[inline(always)]
    pub fn leave(&mut self) {
        self.flush_paths();
        self.send_backlog();
        self.flush();
        self.tell_of_crowding();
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
        self.paths.forget();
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
        self.engine.determinant_log.never_replays = self.mailbox.never_replays();
        (self.watch, self.is_replaying) = (Watch::default(), true);
        (self.is_crowded, self.own_cause) = (false, (0, 0));
        self.engine.reincarnate(determinants.filter(|determinant| {
            if let Determinant::Program(number) = determinant {
                is_mine = *number == program;
            }
            // Only one program of a rank runs MPI, and those before it are in its replay too.
            is_mine || matches!(determinant, Determinant::Begun(_))
        }));
        post(&mut self.mailbox, &Outbound::Attached(program));
        self.flush();
    }

    #[inline]
    pub fn flush(&mut self) {
        if self.engine.has_effects() {
            self.carry_out_effects();
        }
    }

    #[inline(never)]
    fn carry_out_effects(&mut self) {
        while let Some(effect) = self.engine.next_effect() {
            let Self { mailbox, paths, scratch, .. } = self;
            match effect {
                Effect::Polls(polls) => mailbox.set_polls(polls),
                Effect::Observe(determinant) => {
                    let bytes = codec::encode_in(&determinant, scratch);
                    let round = mailbox.round(false);
                    post(mailbox, &Outbound::Determinant { round, bytes });
                }
                Effect::Note { header, needs } => self.send_note(&header, needs),
                Effect::LoggedNote { header, needs } => {
                    paths::hand_over((mailbox, paths), &header, &[], needs)
                }
                Effect::Parked(peer, fragments) => {
                    post(mailbox, &Outbound::Parked(peer, fragments))
                }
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
    fn tell_of_crowding(&mut self) {
        if self.is_crowded != self.engine.is_crowded() {
            self.is_crowded = !self.is_crowded;
            self.mailbox.set_crowded(self.is_crowded);
        }
    }

    /// Takes in what has arrived, and sends what has found room. Returns whether there was anything.
    #[inline]
    pub fn take_in(&mut self) -> bool {
        let has_path_news = self.mailbox.take_path_news();
        let has_lost_a_path = has_path_news && self.renew_paths();
        let Self { engine, mailbox, .. } = self;
        let arrived = mailbox
            .receive(|fragment, cause| match cause {
                Some(cause) => engine.accept_unlogged(fragment, cause),
                None => {
                    engine.accept(fragment);
                    true
                }
            })
            .expect("the program leaves the mailbox alone");
        // It goes back to zero when groups merge, and so is read after the fragments.
        engine.determinant_log.stable_round = mailbox.stable_round();
        let nudged = mailbox.take_nudge();
        if nudged {
            engine.review_waiting_sends(|peer| mailbox.is_full(peer));
            engine.review_crowding();
            self.was_nudged = true;
        }
        let by_path = !self.paths.are_none() && self.tend_paths(arrived, nudged, has_path_news);
        // The executor must know what is parked before it knows what is consumed.
        self.flush();
        self.engine.take_consumed(|peer, mark| self.mailbox.set_consumed(peer, mark));
        self.tell_of_crowding();
        self.send_backlog() || arrived || nudged || by_path || has_lost_a_path
    }

    /// Does what a blocked call can do meanwhile. False if that is nothing, so that it has to wait for news.
    #[inline(always)]
    pub fn advance(&mut self, awaited: Question<'_>) -> bool {
        self.engine.seek(awaited);
        self.was_nudged.then(|| self.tell_of_stall(awaited)).is_some() || self.take_in()
    }

    #[cold]
    fn tell_of_stall(&mut self, awaited: Question<'_>) {
        self.was_nudged = false;
        if self.backlog.is_empty()
            && let Some(stall) = self.watch.look(&self.engine, awaited)
        {
            // The count is not raised, since a file call just after this wait has the same one.
            self.mailbox.set_requests(self.engine.requests_made());
            let bytes = codec::encode_in(&stall, &mut self.scratch);
            post(&mut self.mailbox, &Outbound::Stalled(bytes));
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
            self.block_once(awaited);
        }
    }

    /// Returns when something may have changed.
    #[inline(always)]
    fn block_once(&mut self, awaited: Question<'_>) {
        // A replay that has diverged says so before it waits.
        self.flush();
        if self.mailbox.is_asked_to_pause() {
            self.safe_point();
        } else if !self.advance(awaited) {
            self.mailbox.wait_for_news(&mut self.paths);
            self.take_in();
        }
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
            post(&mut self.mailbox, &Outbound::AwaitsStability);
            self.mailbox.wait_for_stability(needed);
            self.safe_point();
        }
    }

    /// Answers a test or a wait. `None` only if not `blocking`.
    #[inline(always)]
    pub fn poll(&mut self, question: Question<'_>, blocking: bool) -> Option<Answer> {
        self.engine.seek(question);
        self.take_in();
        let answer = loop {
            match self.engine.poll(question, blocking) {
                Polled::Yes(answer) => break Some(answer),
                Polled::No => break None,
                Polled::Wait => self.block_once(question),
            }
        };
        self.flush();
        if answer.is_none() {
            self.mailbox.note_idle_poll();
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

#[inline(always)]
fn post(mailbox: &mut impl RankSide, outbound: &Outbound) {
    while !mailbox.post(outbound) {
        mailbox.wait_for_room();
    }
}
