//! One incarnation of a rank, as its executor sees it: fence, read the past, launch, run, end.
//!
//! `outgoing` holds what the rank has produced until it is released and stable, `incoming` what is
//! on its way in, `output` and `input` its terminal, `images` its checkpoints, and `ending` its exit.

mod ending;
mod images;
mod incoming;
mod input;
mod outbox;
mod outgoing;
mod output;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use bytes::Bytes;
use cmde_protocol::channel::{
    Cut, Entry, ImageRecord, Past, Reply, ReplyBody, Request, RequestBody, Source,
};
use cmde_protocol::control::{RankReport, Report, Start};
use cmde_protocol::observation::Observation;
use cmde_protocol::piece::{self, Mark, Run};
use cmde_protocol::{ChannelId, ComponentId, ImageId, Life, Owner, Rank, codec};
use rangemap::RangeSet;

pub use ending::Death;
pub use images::{ImageFailure, Pause, StoredImage};

/// How often a rank repeats requests that may have been lost.
const NUDGE_EVERY_MS: u64 = 250;

#[derive(Debug, PartialEq)]
pub enum Action {
    Channel(Request, Bytes),
    Report(Report),
    /// Start the process, from an image or afresh, with these observations to repeat.
    Launch {
        image: Option<ImageRecord>,
        replay: Bytes,
    },
    TakeImage(ImageId),
    Kill,
    /// The first so many observations of this incarnation are stable.
    StableObservations(u64),
    Full(Rank, bool),
    Nudge,
}

enum Stage {
    /// Waiting for this entry, a fence or the removal of an image, to be stable.
    Fencing(Entry),
    /// Fetching the observations that lie before the fence.
    Reading {
        image: Option<ImageRecord>,
        next: u64,
        replay: Vec<u8>,
    },
    Launching {
        image: Option<ImageRecord>,
        replay: Bytes,
        retry_at_ms: Option<u64>,
    },
    Running,
    Ending(ending::Ending),
    Over,
}

pub struct RankMachine {
    pub start: Start,
    stage: Stage,
    /// The image that this incarnation began from, and where its streams stood in it.
    origin: (Option<ImageId>, Cut),
    outgoing: outgoing::Outgoing,
    incoming: incoming::Incoming,
    output: output::Output,
    input: Option<input::Input>,
    images: images::Images,
    sent: BTreeMap<Rank, Mark>,
    parked: BTreeMap<Rank, RangeSet<u64>>,
    observations: outbox::Observations,
    /// The process that has been launched but not yet reported.
    unreported_pid: Option<u32>,
    /// The latest report on the rank's state, repeated to a dispatcher that has been away.
    standing: Option<Report>,
    stop_ordered: bool,
    terminal_is_full: bool,
    nudge_at_ms: u64,
    actions: Vec<Action>,
}

impl RankMachine {
    pub fn new(start: Start) -> Self {
        let mut machine = Self {
            stage: Stage::Fencing(Entry::Fence),
            origin: Default::default(),
            outgoing: outgoing::Outgoing::new(start.life),
            incoming: Default::default(),
            output: Default::default(),
            input: None,
            images: images::Images::new(start.spec.checkpoint_every_ms),
            sent: BTreeMap::new(),
            parked: BTreeMap::new(),
            observations: Default::default(),
            unreported_pid: None,
            standing: None,
            stop_ordered: false,
            terminal_is_full: false,
            nudge_at_ms: 0,
            actions: Vec::new(),
            start,
        };
        machine.request(RequestBody::Log(Entry::Fence));
        machine
    }

    pub fn life(&self) -> Life {
        self.start.life
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Asks something of the rank's own channel.
    fn request(&mut self, body: RequestBody) {
        let life = self.life();
        self.actions.push(Action::Channel(
            Request { channel: life.channel(), incarnation: life.incarnation, body },
            Bytes::new(),
        ));
    }

    fn tell(&mut self, report: RankReport) {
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
        self.actions.push(Action::Kill);
        if let Some(report) = report {
            self.stand_by(report);
        }
    }

    /// The rank cannot run, and a new incarnation would do no better.
    pub fn fail(&mut self, status: i32, reason: String) {
        self.give_up(Some(Report::Rank(self.life(), RankReport::Failed { status, reason })));
    }

    pub fn handle_reply(&mut self, reply: Reply, payload: Bytes, now_ms: u64) {
        match reply.body {
            ReplyBody::Stable { next, full, .. } => {
                self.handle_stable(reply.channel.owner, next, full)
            }
            ReplyBody::Gap(_) => {
                self.outgoing.resend(|owner| owner == reply.channel.owner, &mut self.actions)
            }
            ReplyBody::Refused(_) => self.give_up(None),
            ReplyBody::Fenced(past) => self.handle_fenced(*past),
            ReplyBody::ImageCommitted(id) => self.images.handle_committed(id, now_ms),
            ReplyBody::ImagesWanted => self.images.want_two(),
            ReplyBody::Subscribed { backlog } => {
                if let (Some(pid), Stage::Running) = (self.unreported_pid.take(), &self.stage) {
                    self.stand_by(Report::Rank(
                        self.life(),
                        RankReport::Started { pid, image: self.origin.0, replayed: backlog },
                    ));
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
                self.actions
                    .push(Action::StableObservations(self.observations.handle_stable(next)));
            }
            Owner::Rank(rank) => self.actions.push(Action::Full(rank, full)),
        }
    }

    fn handle_fenced(&mut self, mut past: Past) {
        // The answer to an earlier request, sent twice, still lists the image that is being removed.
        match &self.stage {
            Stage::Fencing(Entry::DropImage(id))
                if past.images.iter().any(|image| image.id == *id) =>
            {
                return;
            }
            Stage::Fencing(_) => {}
            _ => return,
        }
        let image = past.images.pop();
        if image.is_none() && past.trimmed {
            let cause = format!(
                "rank {} has no usable image, and its log no longer reaches back to its start",
                self.life().rank
            );
            return self.give_up(Some(Report::Unrecoverable(self.life().attempt, cause)));
        }
        let from = image.as_ref().map_or(0, |image| image.cut.observations);
        self.observations = outbox::Observations::after(past.observations);
        self.outgoing.handle_stable(
            Owner::Rank(self.life().rank),
            past.observations.next,
            &mut self.actions,
        );
        self.stage = Stage::Reading { image, next: from, replay: Vec::new() };
        if from < past.observations.next {
            self.fetch(Source::Observations, from..past.observations.next);
        }
        self.read_past(None);
    }

    /// Takes in logged observations, and launches once it has them all.
    fn read_past(&mut self, run: Option<Run>) {
        let Stage::Reading { image, next, replay } = &mut self.stage else { return };
        if let Some(run) = run.filter(|run| run.start.next == *next) {
            piece::pieces(&run.bytes).for_each(|piece| replay.extend_from_slice(piece.payload));
            *next = run.end.next;
        }
        if *next < self.observations.end.next {
            return;
        }
        let (image, replay) = (image.take(), Bytes::from(std::mem::take(replay)));
        let mut rest = &replay[..];
        while !rest.is_empty() {
            match codec::decode_next(&mut rest) {
                Ok(Observation::Program(program)) => self.observations.note_logged_program(program),
                Ok(_) => {}
                Err(error) => {
                    let cause = format!(
                        "the observations of rank {} cannot be read: {error}",
                        self.life().rank
                    );
                    return self.give_up(Some(Report::Unrecoverable(self.life().attempt, cause)));
                }
            }
        }
        self.actions.push(Action::Launch { image: image.clone(), replay: replay.clone() });
        self.stage = Stage::Launching { image, replay, retry_at_ms: None };
    }

    pub fn handle_launched(&mut self, pid: u32, now_ms: u64) {
        let Stage::Launching { image, .. } = &mut self.stage else { return };
        let (id, cut) =
            image.take().map_or_else(Default::default, |image| (Some(image.id), image.cut));
        self.stage = Stage::Running;
        self.unreported_pid = Some(pid);
        self.sent = cut.sent.iter().copied().collect();
        for (sender, pieces) in cut.parked.iter().filter(|(_, pieces)| !pieces.is_empty()) {
            self.parked.entry(*sender).or_default().insert(pieces.clone());
        }
        self.output = output::Output::at(&cut, now_ms);
        self.input = self.takes_input().then(|| input::Input::at(cut.input));
        self.images.begin(now_ms, self.life().rank, self.start.plan.ranks);
        self.subscribe(&cut.consumed);
        self.origin = (id, cut);
        self.fetch_input();
    }

    /// The launch has to wait for something, and will be tried again.
    pub fn handle_launch_delayed(&mut self, reason: String, now_ms: u64) {
        let Stage::Launching { retry_at_ms, .. } = &mut self.stage else { return };
        *retry_at_ms = Some(now_ms + 100);
        let report = Report::Rank(self.life(), RankReport::Waiting(reason));
        if self.standing.as_ref() != Some(&report) {
            self.stand_by(report);
        }
    }

    /// Falls back to the older image. The newer one's record goes first, and stably: if it stayed,
    /// the next image would have the log trimmed past the only good one.
    pub fn handle_unusable_image(&mut self, cause: &str) {
        let Stage::Launching { image: Some(image), .. } = &self.stage else { return };
        let id = image.id;
        self.tell(RankReport::Warning(format!(
            "rank {} cannot use its image {id}: {cause}",
            self.life().rank
        )));
        self.stage = Stage::Fencing(Entry::DropImage(id));
        self.request(RequestBody::Log(Entry::DropImage(id)));
    }

    fn subscribe(&mut self, consumed: &[(Rank, Mark)]) {
        self.request(RequestBody::Subscribe(
            consumed.iter().map(|(rank, mark)| (Source::Rank(*rank), mark.next)).collect(),
        ));
    }

    /// The link to a channel memory is up, and whatever was sent on an earlier one may be lost.
    pub fn handle_connected(&mut self, server: ComponentId, consumed: &[(Rank, Mark)]) {
        let plan = self.start.plan.clone();
        let is_there = |owner| plan.primary(owner).id == server;
        self.outgoing.resend(is_there, &mut self.actions);
        // Word that a channel has room again may have been lost. The next append will tell.
        for &rank in self.sent.keys().filter(|&&rank| is_there(Owner::Rank(rank))) {
            self.actions.push(Action::Full(rank, false));
        }
        self.terminal_is_full &= !is_there(Owner::Terminal);
        if !is_there(Owner::Rank(self.life().rank)) {
            return;
        }
        match &self.stage {
            Stage::Fencing(entry) => self.request(RequestBody::Log(entry.clone())),
            Stage::Running => self.subscribe(consumed),
            _ => {}
        }
        for body in self.incoming.restart().into_iter().chain(self.images.uncommitted_record()) {
            self.request(body);
        }
        self.repeat_finished();
    }

    /// The dispatcher is back, and may have missed what it was told.
    pub fn handle_welcome(&mut self) {
        self.actions.extend(self.standing.clone().map(Action::Report));
        if let Some(piece) = self.input.as_ref().and_then(input::Input::wanted) {
            self.tell(RankReport::InputWanted(piece));
        }
    }

    /// `may_take_image` says whether there is a checkpoint server to hold one.
    pub fn handle_tick(&mut self, now_ms: u64, may_take_image: bool) {
        match &mut self.stage {
            Stage::Launching { image, replay, retry_at_ms }
                if retry_at_ms.is_some_and(|at| at <= now_ms) =>
            {
                *retry_at_ms = None;
                self.actions.push(Action::Launch { image: image.clone(), replay: replay.clone() });
            }
            Stage::Running => {
                if now_ms >= self.nudge_at_ms {
                    self.nudge_at_ms = now_ms + NUDGE_EVERY_MS;
                    self.actions.push(Action::Nudge);
                }
                self.flush_output(|since_ms| now_ms >= since_ms + output::PARTIAL_LINE_MS);
                if may_take_image
                    && !self.terminal_is_full
                    && let Some(number) = self.images.start_if_due(now_ms)
                {
                    self.actions.push(Action::TakeImage(ImageId {
                        incarnation: self.life().incarnation,
                        number,
                    }));
                }
            }
            _ => {}
        }
        self.advance(now_ms);
    }

    /// Takes the steps that were waiting for something to become stable.
    fn advance(&mut self, now_ms: u64) {
        self.commit_image_if_stable();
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

/// The rank that a channel memory's reply is for.
pub fn addressee(reply: &Reply) -> Option<Life> {
    let ChannelId { attempt, owner } = reply.channel;
    let written = match reply.body {
        ReplyBody::Stable { source, .. } | ReplyBody::Gap(source) | ReplyBody::Refused(source) => {
            Some(source)
        }
        _ => None,
    };
    let rank = match (written, owner) {
        (Some(Source::Rank(rank) | Source::Output(rank, _)), _) | (_, Owner::Rank(rank)) => rank,
        (_, Owner::Terminal) => return None,
    };
    Some(Life { attempt, rank, incarnation: reply.incarnation })
}
