//! When a rank checkpoints, and the order in which an image commits: durable on its servers, all
//! that came before it stable, and only then its record in the channel.

use cmde_protocol::channel::{Cut, Entry, ImageRecord, RequestBody};
use cmde_protocol::clause::Clause;
use cmde_protocol::control::RankReport;
use cmde_protocol::fragment::Mark;
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{ImageId, Incarnation, IncarnationNumber, Owner, Rank};

use super::ProcessCommand;
use super::actions::Actions;
use super::outgoing::{Frontier, Outgoing};
use super::schedule::Schedule;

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
    /// A member's image waits for its cut to commit, since its record has the log trimmed.
    Held(ImageRecord),
    Recording(ImageRecord),
}

#[derive(Default)]
pub struct Images {
    rank: Rank,
    incarnation: IncarnationNumber,
    schedule: Schedule,
    /// Whether there was a checkpoint server at the last tick.
    has_store: bool,
    progress: Progress,
    number: u32,
    committed_number: u32,
    began_ms: u64,
    retry_at_ms: u64,
    /// Images that the channel has asked for, beyond the schedule.
    owed: u8,
    /// The wait before the next try. Zero after a success.
    retry_ms: u64,
    /// The cause of the failure that the user has been warned of.
    warning: Option<String>,
    /// Whether the newest image was begun for a hand-over, and until when one is tried for.
    is_the_last: bool,
    last_until_ms: u64,
    /// Whether it was begun for a cut of the rank's group.
    is_of_a_cut: bool,
}

impl Images {
    pub fn new(Incarnation { rank, number, .. }: Incarnation, schedule: Schedule) -> Self {
        Self { rank, incarnation: number, schedule, ..Self::default() }
    }

    pub fn check_invariants(&self, outgoing: &Outgoing) {
        assert!(self.committed_number + u32::from(!self.is_idle()) <= self.number);
        if let Progress::Recording(ImageRecord { cut, .. }) = &self.progress {
            let sent = cut.sent.iter().map(|(peer, mark)| (*peer, mark.next));
            let mut ends = sent.chain([(self.rank, cut.determinants)]);
            let is_stable =
                ends.all(|(rank, next)| outgoing.is_stable_before(Owner::Rank(rank), next));
            let is_early = !is_stable && Clause::ImageAfterStable.holds();
            assert!(!is_early, "an image is recorded too early");
        }
    }

    pub fn schedule(&mut self) -> &mut Schedule {
        &mut self.schedule
    }

    pub fn set_has_store(&mut self, has_store: bool) {
        self.has_store = has_store;
    }

    /// An image that is under way counts, as it does for the channel, though it may be too old.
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

    /// Whether there is a server for them, and no lasting failure.
    pub fn are_to_be_had(&self) -> bool {
        self.has_store && self.retry_ms < PATIENCE_MS
    }

    pub fn lasting_failure(&self) -> Option<String> {
        self.warning.as_ref().filter(|_| self.retry_ms >= PATIENCE_MS).cloned()
    }

    pub fn is_of_a_cut(&self) -> bool {
        self.is_of_a_cut
    }

    /// Whether the image before the one that has just begun has its record in the channel.
    pub fn follows_a_record(&self) -> bool {
        self.committed_number + 1 == self.number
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

    /// Whether a rank that is leaving has no hope left of a last image. A member's may never begin.
    pub fn is_past_the_last(&self, is_member: bool, now_ms: u64) -> bool {
        !self.has_store || ((self.is_the_last || is_member) && now_ms >= self.last_until_ms)
    }

    pub fn is_due(&self, is_leaving: bool, now_ms: u64) -> bool {
        self.has_store
            && match self.retry_ms {
                0 => self.owed > 0 || is_leaving || now_ms >= self.schedule.due_ms(),
                _ => now_ms >= self.retry_at_ms,
            }
    }

    /// Tries for a last image until `until_ms`.
    pub fn hurry(&mut self, until_ms: u64) {
        // One try is enough for a rank that is known to fail.
        let is_hopeless = self.warning.is_some() && self.retry_ms > 0;
        (self.retry_ms, self.last_until_ms) = (0, if is_hopeless { 0 } else { until_ms });
    }

    pub fn newest(&self) -> ImageId {
        ImageId { incarnation: self.incarnation, number: self.number }
    }

    pub fn begin(&mut self, is_the_last: bool, is_of_a_cut: bool, now_ms: u64) -> ImageId {
        self.is_of_a_cut = is_of_a_cut;
        (self.progress, self.began_ms, self.is_the_last) = (Progress::Pausing, now_ms, is_the_last);
        self.number += 1;
        self.newest()
    }

    pub fn is_pausing(&self) -> bool {
        matches!(self.progress, Progress::Pausing)
    }

    pub fn handle_cut(&mut self, cut: Cut, frontier: Frontier) {
        self.progress = Progress::Uploading(cut, frontier);
    }

    pub fn handle_stored(&mut self, StoredImage { manifest, bytes }: StoredImage) {
        if let Progress::Uploading(cut, frontier) = std::mem::take(&mut self.progress) {
            let record = ImageRecord { id: self.newest(), manifest, bytes, cut };
            self.progress = Progress::Durable(record, frontier);
        }
    }

    pub fn abandon(&mut self) {
        self.progress = Progress::Idle;
    }

    pub fn retry(
        &mut self,
        failure: ImageFailure,
        is_leaving: bool,
        now_ms: u64,
        actions: &mut Actions,
    ) {
        self.retry_ms = (2 * self.retry_ms).clamp(FIRST_RETRY_MS, SLOWEST_RETRY_MS);
        self.retry_at_ms =
            now_ms + self.retry_ms.min(if is_leaving { SLOWEST_LAST_RETRY_MS } else { u64::MAX });
        let patience_ms = if failure.passing { SLOWEST_RETRY_MS } else { PATIENCE_MS };
        if self.retry_ms >= patience_ms && self.warning.is_none() {
            let (rank, cause) = (self.rank, self.warning.insert(failure.cause));
            actions.tell(RankReport::Warning(format!(
                "rank {rank} cannot be checkpointed: {cause}; if it dies, it replays from its last image or its start"
            )));
        }
    }

    /// Returns the record of an image that has to wait for its cut from now on.
    pub fn record_if_stable(
        &mut self,
        outgoing: &Outgoing,
        actions: &mut Actions,
    ) -> Option<ImageRecord> {
        let Progress::Durable(record, frontier) = &self.progress else { return None };
        if !outgoing.is_stable_to(frontier) && Clause::ImageAfterStable.holds() {
            return None;
        }
        let record = record.clone();
        self.progress = Progress::Held(record.clone());
        if self.is_of_a_cut && Clause::TrimAfterCommit.holds() {
            return Some(record);
        }
        self.record_held(actions);
        None
    }

    pub fn record_held(&mut self, actions: &mut Actions) {
        if let Progress::Held(record) = &self.progress {
            self.progress = Progress::Recording(record.clone());
            self.uncommitted_record().into_iter().for_each(|request| actions.request(request));
        }
    }

    pub fn abandon_held(&mut self) {
        if matches!(self.progress, Progress::Held(_)) {
            self.abandon();
        }
    }

    /// Returns the record, if it is the one that was awaited. A last image ends its rank.
    pub fn handle_committed(
        &mut self,
        id: ImageId,
        is_of_all_ranks: bool,
        now_ms: u64,
        actions: &mut Actions,
    ) -> Option<ImageRecord> {
        let record = match &self.progress {
            Progress::Recording(record) if record.id == id => record.clone(),
            _ => return None,
        };
        self.schedule.note_image(self.began_ms, now_ms, is_of_all_ranks);
        (self.owed, self.retry_ms) = (self.owed.saturating_sub(1), 0);
        (self.progress, self.committed_number) = (Progress::Idle, id.number);
        if self.is_the_last {
            self.last_until_ms = 0;
            actions.ask(ProcessCommand::Kill);
        }
        Some(record)
    }
}
