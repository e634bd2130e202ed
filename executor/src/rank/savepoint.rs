//! A rank's part in a savepoint: it stands still from its image until every rank has one, and then
//! stores the messages that were on their way to it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::channel::{Cut, ImageRecord, RequestBody};
use cmde_protocol::control::RankReport;
use cmde_protocol::limits::RUN_BYTES;
use cmde_protocol::piece::{self, Mark};
use cmde_protocol::savepoint::{Progress, SavedRank, Step};
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{Rank, SavepointId};
use rangemap::RangeSet;

use super::{Deed, RankMachine, Stage};

/// The longest that a rank stands still for the others, should the dispatcher fall silent.
const STANDSTILL_MS: u64 = 5_000;

pub(super) struct Savepoint {
    pub id: SavepointId,
    phase: Phase,
    /// Set when the image has committed, and so all that the rank had sent is stable.
    image: Option<ImageRecord>,
}

enum Phase {
    Preparing,
    Prepared,
    Cutting,
    Cut { until_ms: u64 },
    Told { arriving: Vec<(Rank, Mark)>, stay: bool },
    Packing(Box<Packing>),
    Stored { stay: bool },
}

struct Packing {
    saved: SavedRank,
    stay: bool,
    unread: VecDeque<(Rank, Range<u64>)>,
    /// How far each sender's pieces are known to follow from what the rank had consumed.
    checked: BTreeMap<Rank, Mark>,
    unstored: Vec<u8>,
    is_storing: bool,
    is_sealed: bool,
}

impl Savepoint {
    pub fn holds_the_rank(&self) -> bool {
        match &self.phase {
            Phase::Preparing | Phase::Prepared => false,
            Phase::Cutting | Phase::Cut { .. } => true,
            Phase::Told { stay, .. } | Phase::Stored { stay } => *stay,
            Phase::Packing(packing) => packing.stay,
        }
    }

    pub fn is_cutting(&self) -> bool {
        matches!(self.phase, Phase::Cutting)
    }
}

impl Packing {
    fn new(image: ImageRecord, arriving: Vec<(Rank, Mark)>, stay: bool) -> Self {
        let checked: BTreeMap<Rank, Mark> = image.cut.consumed.iter().copied().collect();
        let mut parked: BTreeMap<Rank, RangeSet<u64>> = BTreeMap::new();
        for (sender, pieces) in image.cut.parked.iter().filter(|(_, pieces)| !pieces.is_empty()) {
            parked.entry(*sender).or_default().insert(pieces.clone());
        }
        let mut unread = VecDeque::new();
        for &(sender, sent) in &arriving {
            let mut wanted = parked.remove(&sender).unwrap_or_default();
            wanted.insert(checked.get(&sender).map_or(0, |mark| mark.next)..u64::MAX);
            wanted.remove(sent.next..u64::MAX);
            unread.extend(wanted.into_iter().map(|pieces| (sender, pieces)));
        }
        let saved = SavedRank { image, arriving, in_flight: Vec::new() };
        Self {
            saved,
            stay,
            unread,
            checked,
            unstored: Vec::new(),
            is_storing: false,
            is_sealed: false,
        }
    }

    /// Takes the pieces that were asked for. `None` if they are others: the answer to a request
    /// that was sent twice. Otherwise, whether they follow from what was consumed.
    fn take(&mut self, excerpt: &[u8]) -> Option<bool> {
        let (sender, wanted) = self.unread.front_mut().filter(|_| !self.is_storing)?;
        let first = piece::pieces(excerpt).next()?.header;
        if (first.envelope.source, first.seq) != (sender.0, wanted.start) {
            return None;
        }
        let (checked, mut agrees) = (self.checked.entry(*sender).or_default(), true);
        for header in piece::pieces(excerpt).map(|piece| piece.header) {
            wanted.start += 1;
            if header.seq >= checked.next {
                agrees &= std::mem::replace(checked, header.end()) == header.start();
            }
        }
        if wanted.is_empty() {
            self.unread.pop_front();
        }
        self.unstored.extend_from_slice(excerpt);
        Some(agrees)
    }

    fn ends_agree(&self) -> bool {
        let agrees = |(sender, sent): &(Rank, Mark)| self.checked.get(sender) == Some(sent);
        self.saved.arriving.iter().all(agrees)
    }
}

impl RankMachine {
    pub fn handle_savepoint(&mut self, id: SavepointId, step: Step, now_ms: u64) {
        if let Step::Prepare { kept } = &step {
            self.kept_savepoints = Some([&kept[..], &[id]].concat());
            self.abandon_savepoint();
            self.savepoint = Some(Savepoint { id, phase: Phase::Preparing, image: None });
        }
        let Some(savepoint) = self.savepoint.as_mut().filter(|savepoint| savepoint.id == id) else {
            return;
        };
        match (step, &savepoint.phase) {
            (Step::Cut, Phase::Prepared) => {
                savepoint.phase = Phase::Cutting;
                self.take_image(now_ms);
            }
            (Step::Store { arriving, stay }, Phase::Cut { .. }) => {
                savepoint.phase = Phase::Told { arriving, stay };
                self.release_if_free();
            }
            (Step::Abandon, _) => self.abandon_savepoint(),
            _ => {}
        }
        self.advance_savepoint(now_ms);
    }

    pub fn abandon_savepoint(&mut self) {
        if self.savepoint.take().is_some() {
            self.ask(Deed::EndSavepoint);
            self.release_if_free();
        }
    }

    pub(super) fn fail_savepoint(&mut self, cause: &str) {
        let rank = self.life().rank;
        self.tell_progress(Progress::Failed(format!("rank {rank} {cause}")));
        self.abandon_savepoint();
    }

    fn tell_progress(&mut self, progress: Progress) {
        if let Some(savepoint) = &self.savepoint {
            self.tell(RankReport::Savepoint(savepoint.id, progress));
        }
    }

    pub(super) fn note_cut(&mut self, cut: &Cut, now_ms: u64) {
        if let Some(savepoint) = self.savepoint.as_mut().filter(|savepoint| savepoint.is_cutting())
        {
            savepoint.phase = Phase::Cut { until_ms: now_ms + STANDSTILL_MS };
            let (sent, consumed) = (cut.sent.clone(), cut.consumed.clone());
            self.tell_progress(Progress::Cut { sent, consumed, output: cut.output });
        }
    }

    pub(super) fn note_image(&mut self, image: Result<ImageRecord, &str>) {
        let Some(savepoint) = &mut self.savepoint else { return };
        match (&savepoint.phase, image) {
            (Phase::Preparing, _) => {}
            (_, Ok(image)) => savepoint.image = Some(image),
            (_, Err(cause)) => self.fail_savepoint(&format!("cannot be checkpointed: {cause}")),
        }
    }

    pub(super) fn advance_savepoint(&mut self, now_ms: u64) {
        let Some(savepoint) = &mut self.savepoint else { return };
        match &mut savepoint.phase {
            _ if !matches!(self.stage, Stage::Running) => self.fail_savepoint("has no process"),
            _ if self.is_leaving => self.fail_savepoint("is being handed over"),
            Phase::Preparing if self.images.is_idle() => {
                savepoint.phase = Phase::Prepared;
                self.tell_progress(Progress::Prepared);
            }
            Phase::Cut { until_ms } if *until_ms <= now_ms => {
                self.fail_savepoint("has waited too long for the others")
            }
            Phase::Told { arriving, stay } => {
                let Some(image) = savepoint.image.take() else { return };
                let packing = Packing::new(image, std::mem::take(arriving), *stay);
                savepoint.phase = Phase::Packing(Box::new(packing));
                self.pack();
            }
            _ => {}
        }
    }

    /// Stores a chunk if there is one, and otherwise reads on.
    pub(super) fn pack(&mut self) {
        let is_strict = !self.ignores_divergence();
        let Some(Savepoint { phase: Phase::Packing(packing), .. }) = &mut self.savepoint else {
            return;
        };
        match packing.unread.front().cloned() {
            _ if packing.is_storing => {}
            Some((sender, pieces)) if packing.unstored.len() < RUN_BYTES => {
                self.request(RequestBody::Read(sender, pieces))
            }
            None if is_strict && !packing.ends_agree() => self.fail_savepoint(OTHER_MESSAGES),
            more => {
                let pieces = Bytes::from(std::mem::take(&mut packing.unstored));
                let chunk = (!pieces.is_empty()).then(|| (blake3::hash(&pieces).into(), pieces));
                packing
                    .saved
                    .in_flight
                    .extend(chunk.iter().map(|(hash, _): &(ChunkHash, _)| *hash));
                (packing.is_storing, packing.is_sealed) = (true, more.is_none());
                self.ask(Deed::StoreInFlight { chunk, is_last: more.is_none() });
            }
        }
    }

    pub(super) fn handle_excerpt(&mut self, excerpt: &[u8]) {
        let is_strict = !self.ignores_divergence();
        let Some(Savepoint { phase: Phase::Packing(packing), .. }) = &mut self.savepoint else {
            return;
        };
        match packing.take(excerpt) {
            None if excerpt.is_empty() => {
                self.fail_savepoint("finds that its log has been trimmed")
            }
            None => {}
            Some(false) if is_strict => self.fail_savepoint(OTHER_MESSAGES),
            Some(_) => self.pack(),
        }
    }

    pub fn handle_in_flight_stored(&mut self, id: SavepointId, outcome: Result<(), String>) {
        let Some(savepoint) = self.savepoint.as_mut().filter(|savepoint| savepoint.id == id) else {
            return;
        };
        let Phase::Packing(packing) = &mut savepoint.phase else { return };
        match outcome {
            Err(cause) => self.fail_savepoint(&format!("cannot store its messages: {cause}")),
            Ok(()) if packing.is_sealed => {
                let (saved, stay) = (Box::new(packing.saved.clone()), packing.stay);
                savepoint.phase = Phase::Stored { stay };
                self.tell_progress(Progress::Stored(saved));
                if !stay {
                    self.abandon_savepoint();
                }
            }
            Ok(()) => {
                packing.is_storing = false;
                self.pack();
            }
        }
    }
}

const OTHER_MESSAGES: &str = "has other messages in its channel than were sent to it";
