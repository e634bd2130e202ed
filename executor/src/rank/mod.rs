//! One incarnation of a rank, as its executor sees it.
//!
//! `launch` brings it to life. `outgoing` holds what it has produced until that is released and
//! stable, `incoming` what is on its way in, `output` and `input` its terminal, `images` and
//! `savepoint` its checkpoints, and `ending` its exit.

mod chaos;
mod ending;
mod images;
mod incoming;
mod input;
mod launch;
mod outbox;
mod outgoing;
mod output;
mod savepoint;
mod schedule;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use bytes::Bytes;
use cmde_protocol::channel::{Cut, Entry, ImageRecord, ReplyBody, RequestBody, Source};
use cmde_protocol::control::{RankReport, Report, Start};
use cmde_protocol::job::{OnDivergence, Usage};
use cmde_protocol::piece::Mark;
use cmde_protocol::step::{Answer, Question, Ticket};
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{ImageId, Life, Owner, Rank, SavepointId};
use rangemap::RangeSet;

pub use ending::Death;
pub use images::{ImageFailure, Pause, StoredImage};

/// How often a rank repeats requests that may have been lost.
const NUDGE_EVERY_MS: u64 = 250;

#[derive(Debug, PartialEq)]
pub enum Action {
    Channel(Owner, RequestBody, Bytes),
    Report(Report),
    Process(Deed),
}

/// What is to be done to the rank's process, its mailbox, or its images.
#[derive(Debug, PartialEq)]
pub enum Deed {
    /// Start the process, from an image or afresh, with these observations to repeat.
    Launch {
        image: Option<Box<ImageRecord>>,
        replay: Bytes,
    },
    /// Answered by `handle_chunk`, or as a launch that fails.
    FetchChunk(ChunkHash),
    /// With `then_stop`, the process stays as the image has it, until `Continue`.
    TakeImage {
        id: ImageId,
        savepoint: Option<SavepointId>,
        then_stop: bool,
    },
    /// Add to the savepoint's image, and with the last, commit all of it under the savepoint's name.
    StoreInFlight {
        chunk: Option<(ChunkHash, Bytes)>,
        is_last: bool,
    },
    EndSavepoint,
    Stop,
    Continue,
    Kill,
    /// Call `subscribe`, with what the rank has consumed by now.
    Subscribe,
    /// Something has come for the inbox.
    Deliver,
    /// The first so many observations of this incarnation are stable.
    StableObservations(u64),
    Full(Rank, bool),
    Nudge,
    /// Have the rank stand still when it has sent so many messages.
    HaltAfter(Option<u64>),
    Harvest,
    Answer(Box<Answer>),
}

enum Stage {
    Launch(launch::Launch),
    Running,
    Ending(ending::Ending),
    Over,
}

pub struct RankMachine {
    pub start: Start,
    stage: Stage,
    beginning: launch::Beginning,
    /// The image that this incarnation began from, and where its streams stood in it.
    origin: (Option<ImageId>, Cut),
    outgoing: outgoing::Outgoing,
    incoming: incoming::Incoming,
    output: output::Output,
    input: Option<input::Input>,
    images: images::Images,
    savepoint: Option<savepoint::Savepoint>,
    /// Those that the job may yet go back to, once that is known.
    pub kept_savepoints: Option<Vec<SavepointId>>,
    sent: BTreeMap<Rank, Mark>,
    parked: BTreeMap<Rank, RangeSet<u64>>,
    observations: outbox::Observations,
    /// The process that has been launched but not yet reported.
    unreported_pid: Option<u32>,
    /// The latest report on the rank's state, repeated to a dispatcher that has been away.
    standing: Option<Report>,
    /// Repeated likewise.
    stalled: Option<Report>,
    /// The first questions of steps, each waiting for the image with this number.
    questions: BTreeMap<Ticket, (u32, Question)>,
    /// What the process had used by its end.
    pub usage: Usage,
    pub chaos: chaos::Chaos,
    /// Set if it began with messages to replay: whether it has told of their end.
    has_replayed: Option<bool>,
    stop_ordered: bool,
    is_leaving: bool,
    is_cut_off: bool,
    /// The process is stopped, or will be at its image.
    is_held: bool,
    terminal_is_full: bool,
    nudge_at_ms: u64,
    actions: Vec<Action>,
}

impl RankMachine {
    pub fn new(start: Start) -> Self {
        let mut machine = Self {
            stage: Stage::Over,
            beginning: Default::default(),
            origin: Default::default(),
            outgoing: outgoing::Outgoing::new(start.life),
            incoming: Default::default(),
            output: Default::default(),
            input: None,
            images: images::Images::new(schedule::Schedule::new(
                start.spec.checkpoint_every_ms,
                start.life.rank,
                start.spec.ranks,
            )),
            savepoint: None,
            kept_savepoints: None,
            sent: BTreeMap::new(),
            parked: BTreeMap::new(),
            observations: Default::default(),
            unreported_pid: None,
            standing: None,
            stalled: None,
            questions: BTreeMap::new(),
            usage: Usage::default(),
            chaos: Default::default(),
            has_replayed: None,
            stop_ordered: false,
            is_leaving: false,
            is_cut_off: false,
            is_held: false,
            terminal_is_full: false,
            nudge_at_ms: 0,
            actions: Vec::new(),
            start,
        };
        machine.log_for_launch(Entry::Fence, Bytes::new());
        machine
    }

    pub fn life(&self) -> Life {
        self.start.life
    }

    pub fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Running)
    }

    pub fn is_stopped(&self) -> bool {
        self.stop_ordered
    }

    pub fn ignores_divergence(&self) -> bool {
        self.start.spec.on_divergence == OnDivergence::Ignore
    }

    /// What it holds of messages and output, on their way in or out.
    pub fn buffered_bytes(&self) -> usize {
        self.outgoing.bytes + self.incoming.queued_bytes
    }

    /// Whether it has done again all that other ranks can have heard of from its earlier lives.
    pub fn has_caught_up(&self) -> bool {
        self.outgoing.has_sent_news || self.stalled.is_some()
    }

    pub fn warn(&mut self, warning: String) {
        self.tell(RankReport::Warning(warning));
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Asks something of the rank's own channel.
    fn request(&mut self, body: RequestBody) {
        self.actions.push(Action::Channel(Owner::Rank(self.life().rank), body, Bytes::new()));
    }

    fn ask(&mut self, deed: Deed) {
        self.actions.push(Action::Process(deed));
    }

    pub fn tell(&mut self, report: RankReport) {
        self.actions.push(Action::Report(Report::Rank(self.life(), report)));
    }

    fn stand_by(&mut self, report: Report) {
        self.actions.push(Action::Report(report.clone()));
        self.standing = Some(report);
    }

    /// Ends the incarnation at once, with a last word for the dispatcher.
    fn give_up(&mut self, report: Option<Report>) {
        self.stage = Stage::Over;
        self.outgoing.discard(|_| true);
        self.ask(Deed::Kill);
        if let Some(report) = report {
            self.stand_by(report);
        }
    }

    /// The rank cannot run, and a new incarnation would do no better.
    pub fn fail(&mut self, status: i32, reason: String) {
        self.give_up(Some(Report::Rank(self.life(), RankReport::Failed { status, reason })));
    }

    /// Takes what the channel of `owner` says to this rank.
    pub fn handle_reply(&mut self, owner: Owner, body: ReplyBody, payload: Bytes, now_ms: u64) {
        match body {
            ReplyBody::Stable { next, full, .. } => self.handle_stable(owner, next, full),
            ReplyBody::Gap(_) => self.outgoing.resend(|to| to == owner, &mut self.actions),
            ReplyBody::Refused(_) => self.give_up(None),
            ReplyBody::Fenced(past) => self.handle_fenced(*past),
            ReplyBody::Saved(last_hash) => self.handle_saved(last_hash),
            ReplyBody::ImageCommitted(id) => self.handle_image_committed(id, now_ms),
            ReplyBody::ImagesWanted(count) => self.hurry_to_trim(count, now_ms),
            ReplyBody::Finished => self.handle_finished(),
            ReplyBody::Excerpt => self.handle_excerpt(&payload),
            ReplyBody::Subscribed { backlog } => {
                if let (Some(pid), Stage::Running) = (self.unreported_pid.take(), &self.stage) {
                    let started =
                        RankReport::Started { pid, image: self.origin.0, replayed: backlog };
                    self.stand_by(Report::Rank(self.life(), started));
                    self.has_replayed = (backlog > 0).then_some(false);
                }
            }
            ReplyBody::Deliver { source, fetched } => {
                self.handle_delivery(source, fetched, payload)
            }
            ReplyBody::Notes => drop(self.offer(&payload)),
        }
        self.advance(now_ms);
    }

    fn handle_stable(&mut self, owner: Owner, next: u64, full: bool) {
        self.outgoing.handle_stable(owner, next, &mut self.actions);
        match owner {
            Owner::Terminal => self.terminal_is_full = full,
            Owner::Rank(rank) if rank == self.life().rank => {
                let count = self.observations.handle_stable(next);
                self.ask(Deed::StableObservations(count));
            }
            Owner::Rank(rank) => self.ask(Deed::Full(rank, full)),
        }
    }

    pub fn subscribe(&mut self, consumed: &[(Rank, Mark)]) {
        if matches!(self.stage, Stage::Running) {
            let consumed = consumed.iter().map(|(rank, mark)| (Source::Rank(*rank), mark.next));
            self.request(RequestBody::Subscribe(consumed.collect()));
        }
    }

    /// These channels have a new primary, or a new link to it. What they were sent may be lost.
    pub fn handle_new_route(&mut self, is_new: impl Fn(Owner) -> bool) {
        // Credit that has not gone out yet was for the old route.
        self.actions.retain(|action| !matches!(action, Action::Channel(owner, RequestBody::Credit(_), _) if is_new(*owner)));
        self.outgoing.resend(&is_new, &mut self.actions);
        // Word that a channel has room again may have been lost. The next append will tell.
        for &rank in self.sent.keys().filter(|&&rank| is_new(Owner::Rank(rank))) {
            self.actions.push(Action::Process(Deed::Full(rank, false)));
        }
        self.terminal_is_full &= !is_new(Owner::Terminal);
        if !is_new(Owner::Rank(self.life().rank)) {
            return;
        }
        self.repeat_launch_entry();
        self.ask(Deed::Subscribe);
        for body in self.incoming.restart().into_iter().chain(self.images.uncommitted_record()) {
            self.request(body);
        }
        self.pack();
        self.repeat_finished();
    }

    /// The dispatcher is back, and may have missed what it was told.
    pub fn handle_welcome(&mut self) {
        self.abandon_savepoint();
        let reports = [&self.standing, &self.stalled];
        self.actions.extend(reports.into_iter().flatten().cloned().map(Action::Report));
        self.has_replayed = self.has_replayed.map(|_| false);
        std::mem::take(&mut self.chaos.reached).into_iter().for_each(|cue| self.reach(cue));
        if let Some(piece) = self.input.as_ref().and_then(input::Input::wanted) {
            self.tell(RankReport::InputWanted(piece));
        }
        if self.input.as_ref().is_some_and(|input| input.is_awaited) {
            self.tell(RankReport::AwaitsInput(true));
        }
    }

    pub fn set_cut_off(&mut self, is_cut_off: bool) {
        let is_cut_off = is_cut_off && matches!(self.stage, Stage::Running);
        match (std::mem::replace(&mut self.is_cut_off, is_cut_off), is_cut_off) {
            (false, true) => {
                self.is_held = true;
                self.ask(Deed::Stop);
            }
            (true, false) => self.release_if_free(),
            _ => {}
        }
    }

    /// Lets the process run on, if there is no reason left to hold it.
    fn release_if_free(&mut self) {
        let is_wanted = self.is_cut_off
            || self.chaos.paused_until_ms.is_some()
            || self.images.is_the_last_under_way()
            || self.savepoint.as_ref().is_some_and(savepoint::Savepoint::holds_the_rank);
        if !is_wanted && std::mem::take(&mut self.is_held) {
            self.ask(Deed::Continue);
        }
    }

    /// `has_store` says whether there is a checkpoint server to hold an image.
    pub fn handle_tick(&mut self, now_ms: u64, has_store: bool) {
        self.retry_launch_if_due(now_ms);
        self.end_pause_if_due(now_ms);
        if matches!(self.stage, Stage::Running) {
            if now_ms >= self.nudge_at_ms {
                self.nudge_at_ms = now_ms + NUDGE_EVERY_MS;
                self.ask(Deed::Nudge);
            }
            let is_held = self.is_held;
            self.flush_output(|since_ms| !is_held && now_ms >= since_ms + output::PARTIAL_LINE_MS);
            self.images.has_store = has_store;
            self.take_image_if_due(now_ms);
            self.pass_questions_on();
        }
        self.advance(now_ms);
    }

    /// Takes the steps that were waiting for something to become stable.
    fn advance(&mut self, now_ms: u64) {
        if self.has_replayed == Some(false) && self.has_caught_up() {
            self.has_replayed = Some(true);
            self.tell(RankReport::CaughtUp);
        }
        self.commit_image_if_stable();
        self.advance_savepoint(now_ms);
        self.advance_ending(now_ms);
    }

    /// Whether the rank's outbox and pipes may be read. If not, the rank blocks when they fill.
    pub fn has_room(&self) -> bool {
        matches!(self.stage, Stage::Running) && self.outgoing.has_room()
    }

    pub fn has_room_for_output(&self) -> bool {
        self.has_room() && !self.terminal_is_full
    }
}
