//! Determinants: logged the first time, and repeated in a replay.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use cmde_protocol::clause::Clause;
use cmde_protocol::determinant::{Answer, Determinant, FileChanges, MessageId, Outcome};
use cmde_protocol::pmi::Reply;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Effect;

/// Each clock is a stream of its own, so that a stray reading of one does not shift another.
pub const CLOCKS: usize = 13;

/// For this many sends after a race, clock readings count as hard. Such a rank waits for the
/// channel anyway, and it is the kind that decides by the clock.
const SENDS_WITH_HARD_CLOCKS: u32 = 256;

/// Well within what one determinant may hold.
const FILE_PART_BYTES: usize = 60_000;

/// A hash of a file's name, and of what was done to it.
pub type FileCall = u64;

fn call_of(outcome: &[u8]) -> FileCall {
    bytemuck::pod_read_unaligned(&outcome[outcome.len() - size_of::<FileCall>()..])
}

/// What the log says of one request.
#[derive(Clone, Copy, Default)]
pub(super) struct Fate {
    pub matched: Option<MessageId>,
    pub cancelled: Option<bool>,
    pub acknowledged: bool,
}

pub(super) enum NextPoll<'a> {
    Live,
    Failed,
    Answered(&'a Answer),
}

#[derive(Clone, Default)]
pub struct DeterminantLog {
    pub(super) effects: VecDeque<Effect>,
    /// Determinants of this incarnation, and how many of them a message must wait for.
    made: u64,
    required: u64,
    polls_made: u64,
    /// The log accounts for polls before this one.
    polls_logged: u64,
    pub hard_clocks: bool,
    pub ignores_divergence: bool,
    /// The rank is never restored without all others, so nothing is logged.
    pub never_replays: bool,
    /// The last round in which another member of the group made a hard determinant that this rank
    /// depends on, and the last round that is stable.
    inherited_round: u64,
    pub stable_round: u64,
    /// Whether an unlogged message has come since a file was last changed.
    has_inherited: bool,
    has_strayed: bool,
    racing_sends: u32,
    fates: FxHashMap<u64, Fate>,
    last_request_logged: u64,
    answers: VecDeque<(u64, Answer)>,
    random: VecDeque<Vec<u8>>,
    /// The dispatcher's, each with the hash of its request.
    replies: VecDeque<(u64, Reply)>,
    /// Each ends in its [`FileCall`].
    file_outcomes: VecDeque<Vec<u8>>,
    file_changes: FileChanges,
    /// Where `file_changes` stood when each forerunner ended, if that is still ahead.
    changes_owed: BTreeSet<FileChanges>,
    /// How many determinants must be stable before a file is changed.
    causes: u64,
    clocks: [VecDeque<i64>; CLOCKS],
}

impl DeterminantLog {
    /// An image taken during a replay has the rest of its log in it, and `log` continues that.
    pub(super) fn load(&mut self, log: impl IntoIterator<Item = Determinant>) {
        // An image commits only when all that came before it is stable.
        (self.made, self.required, self.causes) = (0, 0, 0);
        (self.inherited_round, self.stable_round, self.has_inherited) = (0, 0, false);
        self.changes_owed.clear();
        let mut file_outcome = Vec::new();
        for determinant in log {
            match determinant {
                Determinant::Program(_) | Determinant::Closure(_) => {}
                Determinant::Request { number, outcome } => {
                    self.last_request_logged = self.last_request_logged.max(number);
                    let fate = self.fates.entry(number).or_default();
                    match outcome {
                        Outcome::Matched(message) => fate.matched = Some(message),
                        Outcome::Cancelled => fate.cancelled = Some(true),
                        Outcome::NotCancelled => fate.cancelled = Some(false),
                        Outcome::Acknowledged => fate.acknowledged = true,
                    }
                }
                Determinant::Poll { number, answer } => {
                    self.answers.push_back((number, answer));
                    self.polls_logged = self.polls_logged.max(number + 1);
                }
                Determinant::PollsUntil(number) => {
                    self.polls_logged = self.polls_logged.max(number)
                }
                Determinant::File { start, total, bytes } => {
                    file_outcome.truncate(start as usize);
                    file_outcome.extend_from_slice(&bytes);
                    if file_outcome.len() as u64 == total {
                        self.file_outcomes.push_back(std::mem::take(&mut file_outcome));
                    }
                }
                Determinant::Begun(changes) => self
                    .changes_owed
                    .extend((changes.count > self.file_changes.count).then_some(changes)),
                Determinant::Random(bytes) => self.random.push_back(bytes),
                Determinant::Reply { request, reply } => self.replies.push_back((request, reply)),
                Determinant::Clock { clock, nanoseconds } => {
                    if let Some(readings) = self.clocks.get_mut(usize::from(clock)) {
                        readings.push_back(nanoseconds);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn observe(&mut self, determinant: Determinant, hard: bool) {
        if self.never_replays {
            return;
        }
        self.effects.push_back(Effect::Observe(determinant));
        self.made += 1;
        self.causes = self.made;
        if hard {
            self.required = self.made;
        }
    }

    /// What the program does next may depend on how often it has polled.
    #[inline]
    fn close_failed_polls(&mut self) {
        if self.polls_made > self.polls_logged {
            self.polls_logged = self.polls_made;
            self.observe(Determinant::PollsUntil(self.polls_made), true);
        }
    }

    /// How many determinants must be stable before what is sent now may be released.
    #[inline]
    pub(super) fn needed_by_send(&mut self) -> u64 {
        self.close_failed_polls();
        self.racing_sends = self.racing_sends.saturating_sub(1);
        self.required
    }

    /// An unlogged fragment has come, whose hard causes were made by this round.
    #[inline]
    pub(super) fn inherit(&mut self, round: u64) {
        (self.inherited_round, self.has_inherited) = (self.inherited_round.max(round), true);
    }

    #[inline]
    pub fn inherited_round(&self) -> u64 {
        self.inherited_round
    }

    /// For what is about to leave the group: how many determinants cover the other members' too.
    #[inline]
    pub fn needed_for_the_group(&mut self) -> u64 {
        if self.inherited_round <= self.stable_round {
            return 0;
        }
        self.stand_for_inherited();
        self.required
    }

    /// A group's determinants become stable only with their causes, so one that says nothing new
    /// stands for all that the rank has inherited.
    #[cold]
    fn stand_for_inherited(&mut self) {
        if Clause::ReleaseAfterGroup.holds() {
            self.inherited_round = 0;
            self.observe(Determinant::PollsUntil(self.polls_logged.min(self.polls_made)), true);
        }
    }

    pub(super) fn note_race(&mut self) {
        self.racing_sends = SENDS_WITH_HARD_CLOCKS;
    }

    /// Returns whether the rank goes on all the same.
    pub fn diverge(&mut self, how: String) -> bool {
        if !self.ignores_divergence {
            self.diverge_for_good(how);
        } else if !std::mem::replace(&mut self.has_strayed, true) {
            self.effects.push_back(Effect::Strayed(how));
        }
        self.ignores_divergence
    }

    pub(super) fn diverge_for_good(&mut self, how: String) {
        self.effects.push_back(Effect::Diverged(how));
    }

    /// For a replay that has strayed: polls are live from here on.
    pub(super) fn drop_logged_polls(&mut self) {
        self.answers.clear();
        self.polls_logged = self.polls_made;
    }

    /// Nothing else would tell that a file has writes which this run has not made.
    pub fn note_finalize(&mut self) {
        if self.has_file_calls_to_repeat() {
            self.diverge("it ended short of the MPI-IO operations that it had made".into());
        }
    }

    pub(super) fn has_more_to_repeat(&self, requests_made: u64) -> bool {
        self.polls_made < self.polls_logged
            || requests_made < self.last_request_logged
            || !self.replies.is_empty()
            || self.has_file_calls_to_repeat()
    }

    fn has_file_calls_to_repeat(&self) -> bool {
        !self.file_outcomes.is_empty() || !self.changes_owed.is_empty()
    }

    #[inline]
    pub(super) fn fate(&self, request: u64) -> Fate {
        if self.fates.is_empty() {
            Fate::default()
        } else {
            self.fates.get(&request).copied().unwrap_or_default()
        }
    }

    /// Frees the log's entry for a request that can be asked about no more.
    #[inline]
    pub(super) fn forget(&mut self, request: u64) {
        if !self.fates.is_empty() {
            self.fates.remove(&request);
        }
    }

    #[inline(always)]
    pub(super) fn log_outcome(&mut self, number: u64, outcome: Outcome) {
        self.close_failed_polls();
        self.observe(Determinant::Request { number, outcome }, true);
    }

    #[inline(always)]
    pub(super) fn next_poll(&self) -> NextPoll<'_> {
        match self.answers.front() {
            Some((number, answer)) if *number == self.polls_made => NextPoll::Answered(answer),
            _ if self.polls_made < self.polls_logged => NextPoll::Failed,
            _ => NextPoll::Live,
        }
    }

    /// Counts a poll, and logs it unless it came from the log.
    #[inline(always)]
    pub(super) fn finish_poll(&mut self, answer: Option<&Answer>) {
        let number = self.polls_made;
        self.polls_made += 1;
        self.note_race();
        if number < self.polls_logged {
            if answer.is_some() {
                self.answers.pop_front();
            }
        } else if let Some(answer) = answer {
            self.polls_logged = self.polls_made;
            self.observe(Determinant::Poll { number, answer: answer.clone() }, true);
        } else if !self.never_replays {
            self.effects.push_back(Effect::Polls(self.polls_made));
        }
    }

    /// The reading that the program gets, when the clock shows `live`.
    pub fn read_clock(&mut self, clock: usize, live: i64) -> i64 {
        let hard = self.hard_clocks || self.racing_sends > 0;
        self.clocks[clock].pop_front().unwrap_or_else(|| {
            self.observe(Determinant::Clock { clock: clock as u8, nanoseconds: live }, hard);
            live
        })
    }

    /// What the dispatcher replied to the request with this hash, if it has been made before.
    pub fn recall_reply(&mut self, request: u64) -> Option<Reply> {
        self.close_failed_polls();
        let (logged, reply) = self.replies.pop_front()?;
        if logged != request {
            self.diverge_for_good("it spawns or shares otherwise than it had before".into());
        }
        Some(reply)
    }

    pub fn log_reply(&mut self, request: u64, reply: Reply) {
        self.observe(Determinant::Reply { request, reply }, true);
    }

    /// What the file operation that `call` stands for found, if it has been done before.
    pub fn recall_file(&mut self, call: FileCall) -> Option<Vec<u8>> {
        let mut outcome = self.file_outcomes.pop_front()?;
        if call_of(&outcome) == call {
            outcome.truncate(outcome.len() - size_of_val(&call));
            return Some(outcome);
        }
        self.file_outcomes.clear();
        self.changes_owed.clear();
        self.diverge("it made another MPI-IO call than it had made before".into());
        None
    }

    /// Counts a change to a file, made now or recalled. Returns what the journal must have before it is made.
    pub fn count_file_change(&mut self, call: FileCall) -> Option<FileChanges> {
        let FileChanges { count, hash } = self.file_changes;
        let now =
            FileChanges { count: count + 1, hash: xxh3_64_with_seed(&call.to_ne_bytes(), hash) };
        self.file_changes = now;
        while self.changes_owed.first().is_some_and(|owed| owed.count == now.count) {
            if self.changes_owed.pop_first() != Some(now) {
                self.diverge("it changed a file through MPI-IO in another way than before".into());
            }
        }
        (!self.never_replays).then_some(now)
    }

    /// An outcome that `is_news` may decide what is written next. That a write succeeded is none:
    /// a replay that lacks it writes the same again.
    pub fn log_file(&mut self, call: FileCall, outcome: &[u8], is_news: bool) {
        if self.never_replays {
            return;
        }
        self.close_failed_polls();
        let causes = self.causes;
        let whole = Bytes::from([outcome, bytemuck::bytes_of(&call)].concat());
        let total = whole.len() as u64;
        for start in (0..whole.len()).step_by(FILE_PART_BYTES) {
            let bytes = whole.slice(start..whole.len().min(start + FILE_PART_BYTES));
            self.observe(Determinant::File { start: start as u64, total, bytes }, true);
        }
        if !is_news {
            self.causes = causes;
        }
    }

    /// How many determinants must be stable before a file is changed. As with output, soft ones count.
    pub fn needed_by_write(&mut self) -> u64 {
        self.close_failed_polls();
        if std::mem::take(&mut self.has_inherited) {
            self.stand_for_inherited();
        }
        self.causes
    }

    /// Logs fresh random `bytes`, or replaces them with those from the log.
    pub fn draw_random(&mut self, bytes: &mut [u8]) {
        match self.random.pop_front() {
            Some(logged) if logged.len() == bytes.len() => bytes.copy_from_slice(&logged),
            Some(logged) => {
                self.diverge(format!(
                    "it asked for {} random bytes, where it had asked for {}",
                    bytes.len(),
                    logged.len()
                ));
            }
            None => {
                self.close_failed_polls();
                self.observe(Determinant::Random(bytes.to_vec()), true);
            }
        }
    }
}
