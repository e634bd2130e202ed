//! How an incarnation begins: fence, bring a savepoint back if there is one, read the past, launch.

use bytes::Bytes;
use cmde_protocol::channel::{Entry, ImageRecord, Past, RequestBody};
use cmde_protocol::determinant::Determinant;
use cmde_protocol::fragment::{self, Run};
use cmde_protocol::savepoint::SavedRank;
use cmde_protocol::setback::Setback;
use cmde_protocol::{ImageId, Owner, Rank, codec};

use super::actions::Actions;
use super::{Action, ProcessCommand};

const RETRY_MS: u64 = 100;

enum Step {
    /// Waiting for this entry, with its payload, to be stable.
    Logging(Entry, Bytes),
    /// Fetching the next chunk of what was in flight at the savepoint.
    Downloading,
    /// Fetching the determinants that lie before the fence.
    Reading {
        next: u64,
        replay: Vec<u8>,
    },
    Starting {
        replay: Bytes,
    },
}

pub struct Launch {
    rank: Rank,
    /// The rank's part of the savepoint that its attempt begins from.
    saved: Option<SavedRank>,
    step: Step,
    /// The image that is being tried.
    image: Option<Box<ImageRecord>>,
    /// What lies before the fence, without that image.
    past: Past,
    chunks_restored: usize,
    retry_at_ms: Option<u64>,
}

impl Launch {
    pub fn new(rank: Rank, saved: Option<SavedRank>, actions: &mut Actions) -> Self {
        let (image, past, chunks_restored, retry_at_ms) = Default::default();
        let step = Step::Logging(Entry::Fence, Bytes::new());
        let launch = Self { rank, saved, step, image, past, chunks_restored, retry_at_ms };
        launch.repeat_entry(actions);
        launch
    }

    pub fn log(&mut self, entry: Entry, payload: Bytes, actions: &mut Actions) {
        self.step = Step::Logging(entry, payload);
        self.repeat_entry(actions);
    }

    pub fn repeat_entry(&self, actions: &mut Actions) {
        if let Step::Logging(entry, payload) = &self.step {
            let (own, body) = (Owner::Rank(self.rank), RequestBody::Log(entry.clone()));
            actions.push(Action::Channel(own, body, payload.clone()));
        }
    }

    /// Returns whether `past` is the one to begin from. It may answer an earlier request instead,
    /// which was sent twice.
    pub fn handle_fenced(&mut self, past: &Past, actions: &mut Actions) -> bool {
        let lacks_savepoint = self.saved.is_some() && !past.is_resumed;
        match &self.step {
            Step::Logging(Entry::Fence, _) if lacks_savepoint => {
                self.resume(actions);
                false
            }
            Step::Logging(Entry::Fence | Entry::Resume { .. }, _) => !lacks_savepoint,
            Step::Logging(Entry::DropImage(id), _) => {
                !lacks_savepoint && past.images.iter().all(|image| image.id < *id)
            }
            _ => false,
        }
    }

    /// Puts the savepoint's messages in the channel a chunk at a time, and then its image.
    fn resume(&mut self, actions: &mut Actions) {
        let Some(saved) = &self.saved else { return };
        if let Some(&chunk) = saved.in_flight.get(self.chunks_restored) {
            self.step = Step::Downloading;
            return actions.ask(ProcessCommand::FetchChunk(chunk));
        }
        let mut image = Box::new(ImageRecord { id: ImageId::SAVED, ..saved.image.clone() });
        image.cut.determinants = 0;
        self.log(Entry::Resume { ends: saved.arriving.clone(), image }, Bytes::new(), actions);
    }

    pub fn handle_chunk(&mut self, fragments: Bytes, actions: &mut Actions) {
        if matches!(self.step, Step::Downloading) {
            self.log(Entry::Saved, fragments, actions);
        }
    }

    pub fn handle_saved(&mut self, last_hash: u64, actions: &mut Actions) {
        let Step::Logging(Entry::Saved, fragments) = &self.step else { return };
        if fragment::fragments(fragments).last().is_some_and(|last| last.header.hash == last_hash) {
            self.chunks_restored += 1;
            self.resume(actions);
        }
    }

    /// Chooses the newest image. Returns the first fragment of determinants that its replay needs, or
    /// why the rank cannot be recovered.
    pub fn choose_image(&mut self, mut past: Past) -> Result<u64, Setback> {
        self.image = past.images.pop().map(Box::new);
        if self.image.is_none() && past.trimmed {
            return Err(Setback::NoUsableImage(self.rank));
        }
        let next = self.image.as_ref().map_or(0, |image| image.cut.determinants);
        (self.past, self.step) = (past, Step::Reading { next, replay: Vec::new() });
        Ok(next)
    }

    /// Takes in logged determinants, and launches once it has them all. Returns the number of the
    /// last program that has a part in them, which is 0 until then.
    pub fn read_past(&mut self, run: Option<Run>, actions: &mut Actions) -> Result<u32, Setback> {
        let Step::Reading { next, replay } = &mut self.step else { return Ok(0) };
        if let Some(run) = run.filter(|run| run.start.next == *next) {
            fragment::fragments(&run.bytes)
                .for_each(|fragment| replay.extend_from_slice(fragment.payload));
            *next = run.end.next;
        }
        if *next < self.past.determinants.next {
            return Ok(0);
        }
        let (replay, mut last_program) = (Bytes::from(std::mem::take(replay)), 0);
        let (mut rest, rank) = (&replay[..], self.rank);
        let unreadable =
            |error: codec::Error| Setback::UnreadableDeterminants(rank, error.to_string());
        while !rest.is_empty() {
            let determinant = codec::decode_next(&mut rest).map_err(unreadable)?;
            if let Determinant::Program(program) = determinant {
                last_program = program.max(last_program);
            }
        }
        actions.ask(ProcessCommand::Launch { image: self.image.clone(), replay: replay.clone() });
        self.step = Step::Starting { replay };
        Ok(last_program)
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.step, Step::Starting { .. })
    }

    pub fn take_image(&mut self) -> Option<Box<ImageRecord>> {
        self.image.take()
    }

    /// The image that is being restored, or whose messages are being fetched.
    pub fn image_in_use(&self) -> Option<ImageId> {
        match self.step {
            Step::Starting { .. } => self.image.as_ref().map(|image| image.id),
            Step::Downloading => Some(ImageId::SAVED),
            Step::Logging(..) | Step::Reading { .. } => None,
        }
    }

    pub fn older_past(&self) -> Past {
        self.past.clone()
    }

    pub fn delay(&mut self, now_ms: u64) {
        self.retry_at_ms = Some(now_ms + RETRY_MS);
    }

    pub fn retry_if_due(&mut self, now_ms: u64, actions: &mut Actions) {
        if self.retry_at_ms.take_if(|at| *at <= now_ms).is_none() {
            return;
        }
        match &self.step {
            Step::Starting { replay } => actions
                .ask(ProcessCommand::Launch { image: self.image.clone(), replay: replay.clone() }),
            Step::Downloading => self.resume(actions),
            Step::Logging(..) | Step::Reading { .. } => {}
        }
    }
}
