//! When a rank checkpoints, and the order in which an image commits: durable on its servers, all
//! that came before it stable, and only then its record in the channel.

use cmde_protocol::channel::{Cut, Entry, ImageRecord, RequestBody};
use cmde_protocol::chaos::Cue;
use cmde_protocol::clause::Clause;
use cmde_protocol::control::RankReport;
use cmde_protocol::piece::Mark;
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{ImageId, Rank};

use super::outgoing::Frontier;
use super::schedule::Schedule;
use super::{Deed, RankMachine, Stage};

const FIRST_RETRY_MS: u64 = 10;
const SLOWEST_RETRY_MS: u64 = 5_000;
/// Even a socket is often gone in a moment, so failures count once tries are this far apart.
const PATIENCE_MS: u64 = 64 * FIRST_RETRY_MS;
const SLOWEST_LAST_RETRY_MS: u64 = 250;

/// What only the stopped rank's mailbox and pipes can tell.
pub struct Pause {
    pub consumed: Vec<(Rank, Mark)>,
    pub carried: [u32; 5],
    /// The process has taken in outcomes that it has yet to repeat.
    pub is_replaying: bool,
    pub unread_input: usize,
}

pub struct StoredImage {
    pub manifest: Vec<ChunkHash>,
    pub bytes: u64,
}

#[derive(Debug)]
pub struct ImageFailure {
    pub cause: String,
    /// Whether it is likely to pass by itself.
    pub passing: bool,
}

#[derive(Default)]
enum Progress {
    #[default]
    Idle,
    Pausing,
    Uploading(Cut, Frontier),
    Durable(ImageRecord, Frontier),
    Recording(ImageRecord),
}

pub struct Images {
    pub schedule: Schedule,
    /// As of the last tick.
    pub has_store: bool,
    progress: Progress,
    number: u32,
    committed_number: u32,
    began_ms: u64,
    retry_at_ms: u64,
    /// Images that the channel has asked for, beyond the schedule.
    owed: u8,
    /// Zero after a success.
    retry_ms: u64,
    has_warned: bool,
    /// Whether the newest image was begun for a hand-over, and until when one is tried for.
    is_the_last: bool,
    last_until_ms: u64,
}

impl Images {
    pub fn new(schedule: Schedule) -> Self {
        Self {
            schedule,
            has_store: false,
            progress: Progress::Idle,
            number: 0,
            committed_number: 0,
            began_ms: 0,
            retry_at_ms: 0,
            owed: 0,
            retry_ms: 0,
            has_warned: false,
            is_the_last: false,
            last_until_ms: 0,
        }
    }

    /// One that is under way may have been cut before the log grew, but the channel counts it.
    pub fn want(&mut self, count: u8) {
        self.owed = self.owed.max(count);
    }

    /// Asks for an image that begins after now, and returns the lowest number that it can have.
    pub fn want_a_fresh_one(&mut self) -> u32 {
        self.want(if self.is_idle() { 1 } else { 2 });
        self.retry_at_ms = 0;
        self.number + 1
    }

    /// Whether that image or a later one is committed, or none is to be had.
    pub fn is_past_waiting_for(&self, number: u32) -> bool {
        let keeps_failing = self.number >= number && self.is_idle() && self.retry_ms >= PATIENCE_MS;
        self.committed_number >= number || !self.has_store || keeps_failing
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.progress, Progress::Idle)
    }

    pub fn is_the_last_under_way(&self) -> bool {
        self.is_the_last && !self.is_idle()
    }

    pub fn uncommitted_record(&self) -> Option<RequestBody> {
        let Progress::Recording(record) = &self.progress else { return None };
        Some(RequestBody::Log(Entry::Image(Box::new(record.clone()))))
    }
}

impl RankMachine {
    pub fn want_image(&mut self) {
        self.images.want(1);
    }

    pub fn want_a_fresh_image(&mut self) {
        self.images.want_a_fresh_one();
    }

    pub fn set_mean_life(&mut self, ms: u64) {
        self.images.schedule.mean_life_ms = ms;
    }

    pub fn set_ranks_to_a_core(&mut self, ranks: u64) {
        self.images.schedule.ranks_to_a_core = ranks.max(1);
    }

    /// By the next tick, a stream of large messages could have made the log spill.
    pub(super) fn hurry_to_trim(&mut self, images: u8, now_ms: u64) {
        self.images.want(images);
        if matches!(self.stage, Stage::Running) && self.images.has_store && !self.is_leaving {
            self.take_image_if_due(now_ms);
        }
    }

    pub(super) fn take_image_if_due(&mut self, now_ms: u64) {
        let (images, has_store) = (&self.images, self.images.has_store);
        let is_paused = self.is_cut_off || self.chaos.paused_until_ms.is_some();
        if !images.is_idle() || self.savepoint.is_some() || is_paused {
            return;
        }
        let is_wanted = images.owed > 0 || self.is_leaving;
        let is_due = match images.retry_ms {
            0 => is_wanted || now_ms >= images.schedule.due_ms(),
            _ => now_ms >= images.retry_at_ms,
        };
        if self.is_leaving && (!has_store || (images.is_the_last && now_ms >= images.last_until_ms))
        {
            self.ask(Deed::Kill);
        } else if is_due && has_store && (!self.terminal_is_full || self.is_leaving) {
            self.take_image(now_ms);
        }
    }

    pub(super) fn hurry_images(&mut self, until_ms: u64) {
        // One try is enough for a rank that is known to fail.
        let is_hopeless = self.images.has_warned && self.images.retry_ms > 0;
        (self.images.retry_ms, self.images.last_until_ms) =
            (0, if is_hopeless { 0 } else { until_ms });
    }

    pub(super) fn take_image(&mut self, now_ms: u64) {
        let images = &mut self.images;
        (images.progress, images.began_ms) = (Progress::Pausing, now_ms);
        images.number += 1;
        images.is_the_last = self.is_leaving;
        let id = ImageId { incarnation: self.start.life.incarnation, number: images.number };
        let savepoint = self.savepoint.as_ref().map(|savepoint| savepoint.id);
        let then_stop = savepoint.is_some() || self.is_leaving;
        self.is_held |= then_stop;
        self.ask(Deed::TakeImage { id, savepoint, then_stop });
    }

    pub(super) fn handle_image_committed(&mut self, id: ImageId, now_ms: u64) {
        let images = &mut self.images;
        let record = match std::mem::take(&mut images.progress) {
            Progress::Recording(record) if record.id == id => record,
            other => return images.progress = other,
        };
        images.schedule.note_image(images.began_ms, now_ms, self.savepoint.is_some());
        (images.owed, images.retry_ms) = (images.owed.saturating_sub(1), 0);
        images.committed_number = id.number;
        if images.is_the_last {
            images.last_until_ms = 0;
            self.ask(Deed::Kill);
        }
        self.note_image(Ok(record));
    }

    /// The rank is stopped, and its outbox and pipes are drained. Says whether the moment will do.
    pub fn handle_pause(&mut self, pause: Pause, now_ms: u64) -> bool {
        let observations = self.observations.resume_point(self.origin.1.observations);
        let (Stage::Running, Progress::Pausing, Some(observations)) =
            (&self.stage, &self.images.progress, observations)
        else {
            return false;
        };
        // A savepoint keeps no observations, and one in an image could hold every later attempt to a
        // past that the rank has strayed from.
        let is_cutting = self.savepoint.as_ref().is_some_and(|savepoint| savepoint.is_cutting());
        if is_cutting && (pause.is_replaying || observations < self.observations.end.next) {
            return false;
        }
        let cut = Cut {
            consumed: pause.consumed,
            sent: self.sent.iter().map(|(rank, mark)| (*rank, *mark)).collect(),
            parked: self
                .parked
                .iter()
                .flat_map(|(rank, set)| set.iter().map(|pieces| (*rank, pieces.clone())))
                .collect(),
            observations,
            input: self
                .input
                .as_ref()
                .map(|input| input.position(pause.unread_input))
                .unwrap_or_default(),
            output: self.output.positions,
            unfinished_lines: self.output.unfinished_lines(),
            carried: pause.carried,
        };
        self.note_cut(&cut, now_ms);
        self.images.progress = Progress::Uploading(cut, self.outgoing.frontier());
        if self.chaos.watch.upload {
            self.reach(Cue::Upload);
        }
        true
    }

    pub fn handle_image_stored(&mut self, outcome: Result<StoredImage, ImageFailure>, now_ms: u64) {
        let id = ImageId { incarnation: self.life().incarnation, number: self.images.number };
        match (std::mem::take(&mut self.images.progress), outcome) {
            (Progress::Uploading(cut, frontier), Ok(StoredImage { manifest, bytes })) => {
                self.images.progress =
                    Progress::Durable(ImageRecord { id, manifest, bytes, cut }, frontier);
                self.commit_image_if_stable();
            }
            (_, Err(failure)) if matches!(self.stage, Stage::Running) => {
                self.note_image(Err(&failure.cause));
                self.release_if_free();
                self.retry_image(failure, now_ms)
            }
            _ => {}
        }
    }

    fn retry_image(&mut self, ImageFailure { cause, passing }: ImageFailure, now_ms: u64) {
        let images = &mut self.images;
        images.retry_ms = (2 * images.retry_ms).clamp(FIRST_RETRY_MS, SLOWEST_RETRY_MS);
        images.retry_at_ms = now_ms
            + images.retry_ms.min(if self.is_leaving { SLOWEST_LAST_RETRY_MS } else { u64::MAX });
        let patience_ms = if passing { SLOWEST_RETRY_MS } else { PATIENCE_MS };
        if images.retry_ms >= patience_ms && !std::mem::replace(&mut images.has_warned, true) {
            let rank = self.life().rank;
            self.tell(RankReport::Warning(format!(
                "rank {rank} cannot be checkpointed: {cause}; if it dies, it replays from its last image or its start"
            )));
        }
    }

    pub(super) fn commit_image_if_stable(&mut self) {
        if let (Stage::Running, Progress::Durable(record, frontier)) =
            (&self.stage, &self.images.progress)
            && (self.outgoing.is_stable_to(frontier) || !Clause::ImageAfterStable.holds())
            && !self.chaos.reached.contains(&Cue::Upload)
        {
            self.images.progress = Progress::Recording(record.clone());
            if let Some(request) = self.images.uncommitted_record() {
                self.request(request);
            }
        }
    }
}
