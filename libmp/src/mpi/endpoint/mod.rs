//! The engine joined to the mailbox. `blocking` has the calls that wait.

mod blocking;
mod memory;
mod paths;
mod pmi;
mod sending;

pub use blocking::Interrupted;
use cmde_mailbox::{Presence, RankMailbox, RankSide};
use cmde_protocol::codec;
use cmde_protocol::determinant::Determinant;
use cmde_protocol::limits::BUNDLED_BYTES;
use cmde_protocol::outbound::Outbound;
use cmde_protocol::stall::Manner;
pub use memory::{Destination, Part, Payload};
pub use pmi::Asking;
pub use sending::Route;

use crate::engine::{Effect, Engine, Question, Sink, Watch};
use crate::mpi::lock;
use crate::sys::threads;

/// The simulator runs the methods that do not block, on its model of the mailbox.
#[derive(Clone)]
pub struct Endpoint<S = Destination, M: RankSide = RankMailbox> {
    pub engine: Engine<S>,
    pub mailbox: M,
    has_attached: bool,
    watch: Watch,
    was_nudged: bool,
    /// How often it has been nudged or restored. A request to the dispatcher is repeated each time.
    reminders: u64,
    /// How many requests it has made of the dispatcher.
    pmi_requests: u32,
    /// Whether the level of thread support lets a second thread call while one is blocked.
    pub allows_threads: bool,
    pub is_finalizing: bool,
    /// Whether this incarnation has told of its racing threads, and the engine's changes when they were last stirred.
    has_told_of_threads: bool,
    stirred_at: u64,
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
            reminders: 0,
            pmi_requests: 0,
            allows_threads: false,
            is_finalizing: false,
            has_told_of_threads: false,
            stirred_at: 0,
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
        if lock::have_raced() {
            self.tell_of_threads();
        }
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
        (self.reminders, self.has_told_of_threads) = (self.reminders + 1, false);
        self.mailbox.set_known_ranks(self.engine.ranks());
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
                Effect::KnownRanks(ranks) => mailbox.set_known_ranks(ranks),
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
            engine.expire_timers();
            (self.was_nudged, self.reminders) = (true, self.reminders + 1);
        }
        let by_path = !self.paths.are_none() && self.tend_paths(arrived, nudged, has_path_news);
        // The executor must know what is parked before it knows what is consumed.
        self.flush();
        self.engine.take_consumed(|peer, mark| self.mailbox.set_consumed(peer, mark));
        self.tell_of_crowding();
        let has_sent = self.send_backlog();
        if lock::have_raced() {
            self.stir_threads(nudged);
        }
        has_sent || arrived || nudged || by_path || has_lost_a_path
    }

    #[cold]
    fn stir_threads(&mut self, was_nudged: bool) {
        self.tell_of_threads();
        if std::mem::replace(&mut self.stirred_at, self.engine.changes()) != self.stirred_at
            || was_nudged
        {
            lock::stir();
        }
    }

    /// The log has the order of one thread's calls, so it can neither be repeated by several nor serve them later.
    #[cold]
    fn tell_of_threads(&mut self) {
        if std::mem::replace(&mut self.has_told_of_threads, true) {
            return;
        }
        post(&mut self.mailbox, &Outbound::RacingThreads);
        if self.engine.is_replaying() {
            self.engine.determinant_log.diverge("its threads call MPI at the same time".into());
            self.flush();
        }
    }

    /// Does what a blocked call can do meanwhile. False if that is nothing, so that it has to wait for news.
    #[inline(always)]
    pub fn advance(&mut self, awaited: Question<'_>) -> bool {
        self.engine.seek(awaited);
        self.was_nudged
            .then(|| self.tell_of_stall(false, &|engine| engine.describe(awaited)))
            .is_some()
            || self.take_in()
    }

    #[cold]
    fn tell_of_stall(&mut self, is_polling: bool, awaited: &dyn Fn(&Engine<S>) -> String) {
        self.was_nudged = false;
        let describe = || {
            let manner = match is_polling {
                true => Manner::Polling,
                false if self.allows_threads && !threads::are_all_others_parked() => {
                    Manner::BesideThreads
                }
                false if lock::has_any_given_way() => Manner::BesideThreads,
                false => Manner::Blocked,
            };
            let finalizing = || "the other ranks in MPI_Finalize, having left its program".into();
            (manner, self.is_finalizing.then(finalizing).unwrap_or_else(|| awaited(&self.engine)))
        };
        // A replay's polls fail because the log says so.
        if self.backlog.is_empty()
            && !(is_polling && self.engine.is_replaying())
            && let Some(stall) = self.watch.look(&self.engine, describe)
        {
            // The count is not raised, since a file call just after this wait has the same one.
            self.mailbox.set_requests(self.engine.requests_made());
            let bytes = codec::encode_in(&stall, &mut self.scratch);
            post(&mut self.mailbox, &Outbound::Stalled(bytes));
        }
    }
}

#[inline(always)]
fn post(mailbox: &mut impl RankSide, outbound: &Outbound) {
    while !mailbox.post(outbound) {
        mailbox.wait_for_room();
    }
}
