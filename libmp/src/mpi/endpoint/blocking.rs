//! Calls that block, and the safe points inside them. None takes a background step.

use cmde_mailbox::{Bell, Outside, RankSide, Socket};
use cmde_protocol::determinant::Answer;
use cmde_protocol::outbound::Outbound;

use super::paths::Paths;
use super::{Destination, Endpoint, post};
use crate::engine::{ArrivalId, Completion, Engine, Pattern, Polled, Question, RequestId, Turn};
use crate::mpi::lock;

/// Another thread wants the lock. The caller must give way, and then try again.
pub struct Interrupted;

/// What a blocked call is woken by, beside its mailbox.
struct PathsAndThreads<'a>(&'a mut Paths<Socket>);

impl Outside for PathsAndThreads<'_> {
    #[inline(always)]
    fn look(&mut self, stable_determinants: u64) -> bool {
        self.0.look(stable_determinants)
    }

    #[inline(always)]
    fn holds_fragments(&self) -> bool {
        self.0.holds_fragments()
    }

    #[inline(always)]
    fn sockets(&self) -> impl Iterator<Item = (Socket, bool)> {
        self.0.sockets()
    }

    #[inline(always)]
    fn is_interrupted(&self) -> bool {
        lock::is_wanted()
    }

    fn lend_bell(&self, bell: Option<Bell>) {
        lock::lend_bell(bell);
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

    /// `advance` does what can be done meanwhile, and returns whether that was anything.
    #[inline(always)]
    pub(super) fn block<T>(
        &mut self,
        mut ready: impl FnMut(&mut Self) -> Option<T>,
        mut advance: impl FnMut(&mut Self) -> bool,
    ) -> Result<T, Interrupted> {
        // Each thread has one look at the mailbox, or threads that only gave way to one another would see nothing.
        let mut has_looked = false;
        loop {
            if let Some(result) = ready(self) {
                return Ok(result);
            } else if std::mem::replace(&mut has_looked, true) && lock::is_wanted() {
                return Err(Interrupted);
            }
            // A replay that has diverged says so before it waits.
            self.flush();
            if self.mailbox.is_asked_to_pause() {
                self.safe_point();
            } else if !advance(self) {
                self.mailbox.wait_for_news(&mut PathsAndThreads(&mut self.paths));
                self.take_in();
            }
        }
    }

    #[inline(always)]
    fn block_until<T>(
        &mut self,
        awaited: Question<'_>,
        mut ready: impl FnMut(&mut Engine<Destination>) -> Option<T>,
    ) -> Result<T, Interrupted> {
        self.block(
            #[inline(always)]
            |endpoint| ready(&mut endpoint.engine),
            #[inline(always)]
            |endpoint| endpoint.advance(awaited),
        )
    }

    #[inline(always)]
    pub fn wait(&mut self, request: RequestId) -> Result<Completion, Interrupted> {
        self.block_until(Question::All(&[Some(request)]), |engine| engine.completion(request))
    }

    /// Waits for a request that needs no other thread, lets none in meanwhile, and releases it.
    #[inline(always)]
    pub fn finish(&mut self, request: RequestId) -> (Completion, Option<Destination>) {
        loop {
            if let Ok(completion) = self.wait(request) {
                return (completion, self.engine.release(request));
            }
            std::thread::yield_now();
        }
    }

    /// Blocks until there is a turn, and so never returns [`Turn::Wait`].
    pub fn next_turn(&mut self, awaited: Option<Question<'_>>) -> Result<Turn, Interrupted> {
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
    pub fn poll(
        &mut self,
        question: Question<'_>,
        blocking: bool,
    ) -> Result<Option<Answer>, Interrupted> {
        self.engine.seek(question);
        self.take_in();
        let answer =
            self.block_until(question, |engine| match engine.poll(question, blocking) {
                Polled::Yes(answer) => Some(Some(answer)),
                Polled::No => Some(None),
                Polled::Wait => None,
            })?;
        self.flush();
        if answer.is_none() {
            self.note_failed_poll(&|engine| engine.describe(question));
            self.mailbox.note_idle_poll();
        }
        Ok(answer)
    }

    #[inline(always)]
    pub fn note_failed_poll(&mut self, awaited: &dyn Fn(&Engine<Destination>) -> String) {
        if self.was_nudged {
            self.tell_of_stall(true, awaited);
        }
    }

    pub fn probe(
        &mut self,
        pattern: Pattern,
        blocking: bool,
    ) -> Result<Option<ArrivalId>, Interrupted> {
        if blocking && pattern.source.is_some() {
            return self
                .block_until(Question::Probe(pattern), |engine| engine.find(&pattern))
                .map(Some);
        }
        let answer = self.poll(Question::Probe(pattern), blocking)?;
        Ok(answer.and_then(|answer| self.engine.found(&answer)))
    }
}
