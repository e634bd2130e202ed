//! How an incarnation begins: fence, bring a savepoint back if there is one, read the past, launch.

use bytes::Bytes;
use cmde_protocol::channel::{Entry, ImageRecord, Past, RequestBody, Source};
use cmde_protocol::clause::Clause;
use cmde_protocol::control::{RankReport, Report};
use cmde_protocol::observation::Observation;
use cmde_protocol::piece::{self, Run};
use cmde_protocol::{ImageId, Owner, codec};

use super::{Action, Deed, RankMachine, Stage, input, outbox, output};

const RETRY_MS: u64 = 100;

pub(super) enum Launch {
    /// Waiting for this entry, with its payload, to be stable.
    Logging(Entry, Bytes),
    /// Fetching the next chunk of what was in flight at the savepoint.
    Downloading,
    /// Fetching the observations that lie before the fence.
    Reading {
        image: Option<Box<ImageRecord>>,
        next: u64,
        replay: Vec<u8>,
    },
    Starting {
        image: Option<Box<ImageRecord>>,
        replay: Bytes,
    },
}

/// What is known while an incarnation begins.
#[derive(Default)]
pub(super) struct Beginning {
    /// Without the image that is being tried.
    past: Past,
    chunks_restored: usize,
    retry_at_ms: Option<u64>,
}

impl RankMachine {
    pub(super) fn log_for_launch(&mut self, entry: Entry, payload: Bytes) {
        self.stage = Stage::Launch(Launch::Logging(entry, payload));
        self.repeat_launch_entry();
    }

    pub(super) fn repeat_launch_entry(&mut self) {
        if let Stage::Launch(Launch::Logging(entry, payload)) = &self.stage {
            let (own, body) = (Owner::Rank(self.life().rank), RequestBody::Log(entry.clone()));
            self.actions.push(Action::Channel(own, body, payload.clone()));
        }
    }

    pub(super) fn handle_fenced(&mut self, past: Past) {
        let Stage::Launch(Launch::Logging(entry, _)) = &self.stage else { return };
        // An earlier request may have been sent, and answered, twice.
        match entry {
            Entry::Fence if self.start.saved.is_some() && !past.is_resumed => self.resume(),
            Entry::Fence => self.read_from_newest_image(past),
            Entry::Resume { .. } if past.is_resumed => self.read_from_newest_image(past),
            Entry::DropImage(id)
                if (past.is_resumed || self.start.saved.is_none())
                    && past.images.iter().all(|image| image.id < *id) =>
            {
                self.read_from_newest_image(past)
            }
            _ => {}
        }
    }

    /// Puts the savepoint's messages in the channel a chunk at a time, and then its image.
    fn resume(&mut self) {
        let Some(saved) = &self.start.saved else { return };
        if let Some(&chunk) = saved.in_flight.get(self.beginning.chunks_restored) {
            self.stage = Stage::Launch(Launch::Downloading);
            return self.ask(Deed::FetchChunk(chunk));
        }
        let mut image = Box::new(ImageRecord { id: ImageId::SAVED, ..saved.image.clone() });
        image.cut.observations = 0;
        self.log_for_launch(Entry::Resume { ends: saved.arriving.clone(), image }, Bytes::new());
    }

    pub fn handle_chunk(&mut self, pieces: Bytes) {
        if matches!(self.stage, Stage::Launch(Launch::Downloading)) {
            self.log_for_launch(Entry::Saved, pieces);
        }
    }

    pub(super) fn handle_saved(&mut self, last_hash: u64) {
        if let Stage::Launch(Launch::Logging(Entry::Saved, pieces)) = &self.stage
            && piece::pieces(pieces).last().is_some_and(|last| last.header.hash == last_hash)
        {
            self.beginning.chunks_restored += 1;
            self.resume();
        }
    }

    fn read_from_newest_image(&mut self, mut past: Past) {
        let (image, observations) = (past.images.pop().map(Box::new), past.observations);
        if image.is_none() && past.trimmed {
            let cause = format!(
                "rank {} has no usable image, and its log no longer reaches back to its start",
                self.life().rank
            );
            return self.give_up(Some(Report::Unrecoverable(self.life().attempt, cause)));
        }
        self.beginning.past = past;
        let from = image.as_ref().map_or(0, |image| image.cut.observations);
        self.observations = outbox::Observations::after(observations);
        let own = Owner::Rank(self.life().rank);
        self.outgoing.handle_stable(own, observations.next, &mut self.actions);
        self.stage = Stage::Launch(Launch::Reading { image, next: from, replay: Vec::new() });
        if from < observations.next {
            self.fetch(Source::Observations, from..observations.next);
        }
        self.read_past(None);
    }

    /// Takes in logged observations, and launches once it has them all.
    pub(super) fn read_past(&mut self, run: Option<Run>) {
        let Stage::Launch(Launch::Reading { image, next, replay }) = &mut self.stage else {
            return;
        };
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
                    let rank = self.life().rank;
                    let cause = format!("the observations of rank {rank} cannot be read: {error}");
                    return self.give_up(Some(Report::Unrecoverable(self.life().attempt, cause)));
                }
            }
        }
        self.ask(Deed::Launch { image: image.clone(), replay: replay.clone() });
        self.stage = Stage::Launch(Launch::Starting { image, replay });
    }

    pub fn handle_launched(&mut self, pid: u32, now_ms: u64) {
        let Stage::Launch(Launch::Starting { image, .. }) = &mut self.stage else { return };
        let (id, cut) =
            image.take().map_or_else(Default::default, |image| (Some(image.id), image.cut));
        (self.stage, self.beginning) = (Stage::Running, Beginning::default());
        self.unreported_pid = Some(pid);
        self.sent = cut.sent.iter().copied().collect();
        for (sender, pieces) in cut.parked.iter().filter(|(_, pieces)| !pieces.is_empty()) {
            self.parked.entry(*sender).or_default().insert(pieces.clone());
        }
        self.output = output::Output::at(&cut, now_ms);
        self.input = self.takes_input().then(|| input::Input::at(cut.input));
        self.images.schedule.begin(now_ms);
        self.subscribe(&cut.consumed);
        self.origin = (id, cut);
        self.fetch_input();
    }

    /// The rank's files can go back only together with those of all others.
    pub fn handle_file_conflict(&mut self, cause: String) {
        if !matches!(self.stage, Stage::Over) {
            self.give_up(Some(Report::Unrecoverable(self.life().attempt, cause)));
        }
    }

    /// The launch has to wait for something, and will be tried again.
    pub fn handle_launch_delayed(&mut self, reason: String, now_ms: u64) {
        if !matches!(self.stage, Stage::Launch(_)) {
            return;
        }
        self.beginning.retry_at_ms = Some(now_ms + RETRY_MS);
        let report = Report::Rank(self.life(), RankReport::Waiting(reason));
        if self.standing.as_ref() != Some(&report) {
            self.stand_by(report);
        }
    }

    pub(super) fn retry_launch_if_due(&mut self, now_ms: u64) {
        if self.beginning.retry_at_ms.take_if(|at| *at <= now_ms).is_none() {
            return;
        }
        match &self.stage {
            Stage::Launch(Launch::Starting { image, replay }) => {
                self.ask(Deed::Launch { image: image.clone(), replay: replay.clone() })
            }
            Stage::Launch(Launch::Downloading) => self.resume(),
            _ => {}
        }
    }

    /// Falls back to the older image. The newer one's record goes first, and stably: if it stayed,
    /// the next image would have the log trimmed past the only good one.
    pub fn handle_unusable_image(&mut self, cause: &str, is_damaged: bool) {
        let id = match &self.stage {
            Stage::Launch(Launch::Starting { image: Some(image), .. }) => image.id,
            Stage::Launch(Launch::Downloading) => ImageId::SAVED,
            _ => return,
        };
        let rank = self.life().rank;
        if id == ImageId::SAVED {
            let cause = format!("rank {rank} cannot use its part of the savepoint: {cause}");
            return self.give_up(Some(Report::UnusableSavepoint {
                life: self.life(),
                cause,
                is_damaged,
            }));
        }
        self.tell(RankReport::Warning(format!("rank {rank} cannot use its image {id}: {cause}")));
        if !Clause::DropBeforeFallback.holds() {
            return self.read_from_newest_image(self.beginning.past.clone());
        }
        self.log_for_launch(Entry::DropImage(id), Bytes::new());
    }
}
