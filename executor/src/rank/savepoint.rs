//! A rank's part in a cut, of its group or of all ranks: it stands still from its image until each has one, and then
//! stores the messages that were on their way to it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::channel::{Cut, ImageRecord, RequestBody};
use cmde_protocol::control::RankReport;
use cmde_protocol::fragment::{self, Header, Mark};
use cmde_protocol::limits::RUN_BYTES;
use cmde_protocol::savepoint::{Progress, SavedRank, cut_ms};
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{Rank, SavepointId};

use super::ProcessCommand;
use super::actions::Actions;
use super::parked::parked_in;

/// A rank stands still for this much longer than the dispatcher waits, should that fall silent.
const STANDSTILL_MARGIN_MS: u64 = 1_000;
const OTHER_MESSAGES: &str = "has other messages in its channel than were sent to it";

/// A method that returns `Err` has failed the savepoint, and says what is wrong with the rank.
pub struct Savepoint {
    id: SavepointId,
    /// Whether the messages in the channel must be those that their senders tell of.
    is_strict: bool,
    pub is_partial: bool,
    /// The rank is in a group, so it has unlogged messages, and its image counts only if the cut commits.
    is_of_a_member: bool,
    phase: Phase,
    /// Set when the image is durable, and all that the rank had sent is stable.
    image: Option<ImageRecord>,
}

enum Phase {
    Preparing,
    Prepared,
    Cutting,
    Cut {
        until_ms: u64,
    },
    /// `unlogged` is what lay in its queues, once they have been read.
    Told {
        arriving: Vec<(Rank, Mark)>,
        stay: bool,
        unlogged: Option<Bytes>,
    },
    Packing(Box<Packing>),
    Stored {
        stay: bool,
    },
}

struct Packing {
    saved: SavedRank,
    stay: bool,
    unread: VecDeque<(Rank, Range<u64>)>,
    /// These follow each sender's logged fragments.
    unlogged: VecDeque<(Header, Bytes)>,
    /// How far each sender's fragments are known to follow from what the rank had consumed.
    checked: BTreeMap<Rank, Mark>,
    unstored: Vec<u8>,
    is_storing: bool,
    is_sealed: bool,
}

impl Packing {
    fn new(image: ImageRecord, arriving: Vec<(Rank, Mark)>, stay: bool, queued: &Bytes) -> Self {
        let checked: BTreeMap<Rank, Mark> = image.cut.consumed.iter().copied().collect();
        let mut parked = parked_in(&image.cut);
        let (mut unread, ends) = (VecDeque::new(), BTreeMap::from_iter(arriving.iter().copied()));
        // A sender that has been let go has put later fragments there too.
        let is_before_the_cut = |(header, _): &(Header, _)| {
            ends.get(&header.id().source).is_some_and(|end| header.seq < end.next)
        };
        let unlogged =
            fragment::blocks(queued).map(|(header, block)| (header, queued.slice_ref(block)));
        let unlogged = VecDeque::from_iter(unlogged.filter(is_before_the_cut));
        let firsts = BTreeMap::from_iter(
            unlogged.iter().rev().map(|(header, _)| (header.id().source, header.seq)),
        );
        for &(sender, sent) in &arriving {
            let mut wanted = parked.remove(&sender).unwrap_or_default();
            wanted.insert(checked.get(&sender).map_or(0, |mark| mark.next)..u64::MAX);
            wanted.remove(firsts.get(&sender).copied().unwrap_or(sent.next)..u64::MAX);
            unread.extend(wanted.into_iter().map(|fragments| (sender, fragments)));
        }
        let saved = SavedRank { image, arriving, in_flight: Vec::new() };
        Self {
            saved,
            stay,
            unread,
            unlogged,
            checked,
            unstored: Vec::new(),
            is_storing: false,
            is_sealed: false,
        }
    }

    /// Takes the fragments that were asked for. `None` if they are others: the answer to a request
    /// that was sent twice. Otherwise, whether they follow from what was consumed.
    fn take(&mut self, excerpt: &[u8]) -> Option<bool> {
        let (sender, wanted) = self.unread.front_mut().filter(|_| !self.is_storing)?;
        let first = fragment::fragments(excerpt).next()?.header;
        if (first.envelope.source, first.seq) != (sender.0, wanted.start) {
            return None;
        }
        let (checked, mut agrees) = (self.checked.entry(*sender).or_default(), true);
        for header in fragment::fragments(excerpt).map(|fragment| fragment.header) {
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

    /// Fills the chunk with unlogged fragments, and returns whether each follows the one before.
    fn take_unlogged(&mut self) -> bool {
        while self.unread.is_empty()
            && self.unstored.len() < RUN_BYTES
            && let Some((header, block)) = self.unlogged.pop_front()
        {
            let before = self.checked.insert(header.id().source, header.end());
            if before.unwrap_or_default().next != header.seq {
                return false;
            }
            self.unstored.extend_from_slice(&block);
        }
        true
    }

    fn ends_agree(&self, is_strict: bool) -> bool {
        let agrees = |(sender, sent): &(Rank, Mark)| {
            let checked = self.checked.get(sender).copied().unwrap_or_default();
            checked.next == sent.next && (checked.hash == sent.hash || !is_strict)
        };
        self.saved.arriving.iter().all(agrees)
    }
}

impl Savepoint {
    pub fn new(id: SavepointId, is_strict: bool, is_partial: bool, is_of_a_member: bool) -> Self {
        Self { id, is_strict, is_partial, is_of_a_member, phase: Phase::Preparing, image: None }
    }

    pub fn id(&self) -> SavepointId {
        self.id
    }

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

    /// Whether the rank's part is stored, and the rank need not wait.
    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Stored { stay: false }) && !self.is_of_a_member
    }

    /// Whether the image that is under way is this cut's.
    pub fn awaits_image(&self) -> bool {
        !matches!(self.phase, Phase::Preparing | Phase::Prepared)
    }

    pub fn tell(&self, progress: Progress, actions: &mut Actions) {
        actions.tell(RankReport::Savepoint(self.id, progress));
    }

    /// Returns whether the order came in its turn.
    pub fn handle_cut_order(&mut self) -> bool {
        matches!(self.phase, Phase::Prepared).then(|| self.phase = Phase::Cutting).is_some()
    }

    /// Returns whether the order came in its turn.
    pub fn handle_store_order(
        &mut self,
        arriving: Vec<(Rank, Mark)>,
        stay: bool,
        actions: &mut Actions,
    ) -> bool {
        if !matches!(self.phase, Phase::Cut { .. }) {
            return false;
        }
        self.is_of_a_member.then(|| actions.ask(ProcessCommand::ReadQueues));
        self.phase =
            Phase::Told { arriving, stay, unlogged: (!self.is_of_a_member).then(Bytes::new) };
        true
    }

    pub fn handle_unread(&mut self, unread: std::io::Result<Vec<u8>>) -> Result<(), String> {
        if let Phase::Told { unlogged, .. } = &mut self.phase {
            *unlogged =
                Some(unread.map_err(|error| format!("cannot read its queues: {error}"))?.into());
        }
        Ok(())
    }

    pub fn handle_cut(&mut self, cut: &Cut, ranks: u32, now_ms: u64, actions: &mut Actions) {
        if self.is_cutting() {
            self.phase = Phase::Cut { until_ms: now_ms + cut_ms(ranks) + STANDSTILL_MARGIN_MS };
            let (sent, consumed) = (cut.sent.clone(), cut.consumed.clone());
            self.tell(Progress::Cut { sent, consumed, output: cut.output }, actions);
        }
    }

    /// An image that ends during the preparation is not the savepoint's.
    pub fn handle_image(&mut self, image: Result<ImageRecord, &str>) -> Result<(), String> {
        if !matches!(self.phase, Phase::Preparing) {
            self.image = Some(image.map_err(|cause| format!("cannot be checkpointed: {cause}"))?);
        }
        Ok(())
    }

    pub fn advance(
        &mut self,
        images_are_idle: bool,
        now_ms: u64,
        actions: &mut Actions,
    ) -> Result<(), String> {
        match &mut self.phase {
            Phase::Preparing if images_are_idle => {
                self.phase = Phase::Prepared;
                self.tell(Progress::Prepared, actions);
            }
            Phase::Cut { until_ms } if *until_ms <= now_ms => {
                return Err("has waited too long for the others".into());
            }
            Phase::Told { arriving, stay, unlogged: Some(unlogged) } => {
                let Some(image) = self.image.take() else { return Ok(()) };
                let packing = Packing::new(image, std::mem::take(arriving), *stay, unlogged);
                self.phase = Phase::Packing(Box::new(packing));
                return self.pack(actions);
            }
            _ => {}
        }
        Ok(())
    }

    /// Stores a chunk if there is one, and otherwise reads on.
    pub fn pack(&mut self, actions: &mut Actions) -> Result<(), String> {
        let Phase::Packing(packing) = &mut self.phase else { return Ok(()) };
        if packing.is_storing {
            return Ok(());
        } else if !packing.take_unlogged() {
            return Err(OTHER_MESSAGES.into());
        }
        let is_last = packing.unread.is_empty() && packing.unlogged.is_empty();
        match packing.unread.front().cloned() {
            Some((sender, fragments)) if packing.unstored.len() < RUN_BYTES => {
                actions.request(RequestBody::Read(sender, fragments))
            }
            _ if is_last && !packing.ends_agree(self.is_strict) => {
                return Err(OTHER_MESSAGES.into());
            }
            _ => {
                let fragments = Bytes::from(std::mem::take(&mut packing.unstored));
                let chunk =
                    (!fragments.is_empty()).then(|| (blake3::hash(&fragments).into(), fragments));
                let hash = chunk.as_ref().map(|(hash, _): &(ChunkHash, _)| *hash);
                packing.saved.in_flight.extend(hash);
                (packing.is_storing, packing.is_sealed) = (true, is_last);
                actions.ask(ProcessCommand::StoreInFlight { chunk, is_last });
            }
        }
        Ok(())
    }

    pub fn handle_excerpt(&mut self, excerpt: &[u8], actions: &mut Actions) -> Result<(), String> {
        let Phase::Packing(packing) = &mut self.phase else { return Ok(()) };
        match packing.take(excerpt) {
            None if excerpt.is_empty() => Err("finds that its log has been trimmed".into()),
            None => Ok(()),
            Some(false) if self.is_strict => Err(OTHER_MESSAGES.into()),
            Some(_) => self.pack(actions),
        }
    }

    pub fn handle_stored(
        &mut self,
        id: SavepointId,
        outcome: Result<(), String>,
        actions: &mut Actions,
    ) -> Result<(), String> {
        let (Phase::Packing(packing), true) = (&mut self.phase, self.id == id) else {
            return Ok(());
        };
        outcome.map_err(|cause| format!("cannot store its messages: {cause}"))?;
        if !packing.is_sealed {
            packing.is_storing = false;
            return self.pack(actions);
        }
        let saved = Box::new(packing.saved.clone());
        self.phase = Phase::Stored { stay: packing.stay };
        self.tell(Progress::Stored(saved), actions);
        Ok(())
    }
}
