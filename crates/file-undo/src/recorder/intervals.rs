//! A recorder's intervals: the first, a new one at each image, and the end of the last.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use cmde_protocol::SavepointId;

use super::{Answers, Leftovers, Recorder, Settings, Target, Uses};
use crate::behind::Behind;
use crate::claim::{Use, User};
use crate::claims::{Claims, Key};
use crate::identity::reach;
use crate::log::{Durability, Log};
use crate::record::{Append, Header, Left, OpenFile, Record};
use crate::steps::Steps;
use crate::{Begun, FileId, Found, Halt, Place, Point, compaction, system, unwatched};

/// What an incarnation finds when its files have been taken back.
#[derive(Default)]
pub struct Beginning {
    pub point: Point,
    /// Of its first log.
    pub number: u64,
    pub open: Vec<OpenFile>,
    pub left: Left,
    pub answers: Answers,
    pub owed: BTreeSet<OsString>,
    pub steps: Steps,
    pub progress: u64,
    pub replays_to: Option<u64>,
    /// Those that the last incarnation did not release.
    pub holds: Vec<(Key, User, Use)>,
}

impl Recorder {
    pub(crate) fn begin(
        place: &Place,
        stamp: u64,
        settings: Settings,
        claims: Claims,
        fence: File,
        Beginning { point, number, open, left, answers, owed, steps, progress, replays_to, holds }: Beginning,
    ) -> Result<Self, Halt> {
        let durability = match settings.is_durable {
            _ if system::is_remote(&fence) => Durability::UndoAndUses,
            true => Durability::Undo,
            false => Durability::Nothing,
        };
        let (answered, absent) = (answers.counts.clone(), left.names.clone());
        let header = Header {
            answered,
            absent,
            owed: owed.clone(),
            progress,
            replays_to,
            running_steps: steps.running(),
            ..header(point, stamp, open)
        };
        let mut recorder = Self {
            log: Log::begin(place, number, durability, &header)?,
            settings,
            stamp,
            fence,
            point,
            stored: [None, Some(point)],
            uses: Uses::new(claims),
            changes: Default::default(),
            leftovers: Leftovers::new(left, place.rank),
            answers,
            owed,
            steps,
            unsynced: BTreeSet::new(),
            remarks: Vec::new(),
            traces: Default::default(),
            write_behind: Default::default(),
            disturbed_since: None,
            mapped: BTreeSet::new(),
            unwatched: unwatched::create(place, stamp)?,
            announced: Vec::new(),
            progress: (progress, false),
            replays_to,
        };
        let begun = recorder.carry_over(&header.open);
        recorder.uses.release(holds);
        begun.map(|()| recorder)
    }

    /// Records in a new log all that goes on from before it.
    fn carry_over(&mut self, open: &[OpenFile]) -> Result<(), Halt> {
        self.uses.waits = false;
        let outcome = self.record(false, |recorder| {
            recorder.answers.begin_log(&mut recorder.log)?;
            recorder.carry_leftovers_over()?;
            let installed = Path::new("installed software");
            recorder.uses.note(&mut recorder.log, Key::INSTALLED, Use::Look, installed)?;
            open.iter().try_for_each(|file| recorder.note_open(file))
        });
        self.uses.waits = true;
        outcome
    }

    fn carry_leftovers_over(&mut self) -> Result<(), Halt> {
        for (id, path, appends, blanks) in self.leftovers.files() {
            let Some(file) =
                File::open(path).ok().filter(|_| !appends.is_empty() || !blanks.is_empty())
            else {
                continue;
            };
            let first_append = appends.front().map(|first| first.range.start);
            let own = blanks.iter().map(|blank| blank.start).chain(first_append);
            let len = file.metadata()?.len();
            let order = self.uses.claims.get(Key::contents(id))?.version();
            let path = Some(path.into());
            self.log.add(Record::File { id, path, order, len, modified: None })?;
            self.log.add(Record::LeftFrom(id, own.min().unwrap_or(len)))?;
            for pending in appends {
                let append = Append::at(&file, pending.range.clone(), pending.seen)?;
                self.log.add(Record::Appended(id, append))?;
            }
            blanks.iter().try_for_each(|blank| self.log.add(Record::Wrote(id, blank.clone())))?;
        }
        Ok(())
    }

    /// A restore opens it again by its path.
    fn note_open(&mut self, OpenFile { path, reads, mapped }: &OpenFile) -> Result<(), Halt> {
        let path = Path::new(path);
        if !self.settings.is_used_by_all(path) {
            self.uses.note(&mut self.log, Key::name(path), Use::Look, path)?;
            reads.then(|| self.note_seen(path)).transpose()?;
        }
        let Some(file) = reach(path)? else { return Ok(()) };
        let found = Found::of(&file)?;
        let Some(id) = found.id() else { return Ok(()) };
        reads.then(|| self.note_read(path, Some(id), found.len, false)).transpose()?;
        if !self.settings.is_installed(path) {
            match reads {
                true => self.uses.hold(&mut self.log, Key::contents(id), Use::Read, path)?,
                false => _ = self.uses.note(&mut self.log, Key::contents(id), Use::Look, path)?,
            }
        }
        let target = Target { file: &file, id, len: found.len, path: Some(path) };
        mapped.clone().map_or(Ok(()), |bytes| self.map(&target, bytes))
    }

    /// Whether another rank, or MPI-IO, has ever changed this file too.
    pub fn is_shared(&self, path: &Path) -> Result<bool, Halt> {
        let Some(id) = FileId::at(path)? else { return Ok(false) };
        let claim = self.uses.claims.get(Key::contents(id))?;
        Ok(claim.has_had_two_changers()
            || claim.last_changer().is_some_and(|last| last != self.log.place.rank))
    }

    /// Whether another rank may be writing this file now.
    pub fn has_another_writer(&self, path: &Path) -> Result<bool, Halt> {
        let Some(id) = FileId::at(path)? else { return Ok(false) };
        let key = Key::contents(id);
        let is_writer = self.uses.has(&self.log, key, Use::Write);
        Ok(self.uses.claims.get(key)?.has_another_writer(self.log.place.rank, is_writer))
    }

    /// Begins a new interval, while no process of the rank runs. Also returns the files and directories
    /// that must be durable before the image counts.
    pub fn cut(
        &mut self,
        savepoint: Option<SavepointId>,
        open: Vec<OpenFile>,
        requests: u64,
    ) -> Result<(Point, BTreeSet<PathBuf>), Halt> {
        self.record(false, |recorder| Ok(recorder.changes[0].confirm_removal(&mut recorder.log)?))?;
        self.log_unwatched()?;
        self.log.confirm()?;
        self.progress = (requests.max(self.progress.0), false);
        let (place, number) = (self.log.place.clone(), self.log.number + 1);
        let point = Point { number, stamp: self.stamp, savepoint };
        Begun::note_image(&place, point)?;
        let header = Header {
            answered: self.answers.counts.clone(),
            absent: self.leftovers.absent.clone(),
            owed: self.owed.clone(),
            progress: self.progress.0,
            replays_to: self.replays_to,
            running_steps: self.steps.running(),
            ..header(point, self.stamp, open)
        };
        let log = Log::create(&place, number, self.log.durability, &header, &[])?;
        let mut earlier = std::mem::replace(&mut self.log, log);
        let (used, changes) = (self.uses.end_interval(), std::mem::take(&mut self.changes));
        let (remarks, unsynced) =
            (std::mem::take(&mut self.remarks), std::mem::take(&mut self.unsynced));
        self.steps.begin_interval();
        let syncs = earlier.durability > Durability::Nothing && !unsynced.is_empty();
        let begun = self
            .carry_over(&header.open)
            .and_then(|()| Ok(syncs.then(|| self.uses.claims.sync()).transpose()?))
            .and_then(|_| Ok(earlier.seal()?));
        if let Err(halt) = begun {
            // The interval goes on, since the new one lacks records.
            let abandoned = self.uses.resume(used);
            (self.log, self.changes, self.remarks, self.unsynced) =
                (earlier, changes, remarks, unsynced);
            let _ = ["log", "held"].map(|kind| std::fs::remove_file(place.numbered(kind, number)));
            // Only now: a successor that found the log would release these a second time.
            self.uses.release(abandoned);
            return Err(halt);
        }
        self.uses.release(used);
        self.announced.clear();
        (self.point, self.disturbed_since) = (point, None);
        Ok((point, unsynced))
    }

    /// The image of the last cut has been committed, and another is about to be taken. `savepoints`
    /// are those that are kept, if that is known.
    pub fn note_stored(
        &mut self,
        savepoints: Option<Vec<SavepointId>>,
    ) -> impl FnOnce() -> Result<(), Halt> + use<> {
        self.stored = [self.stored[1], Some(self.point)];
        let (place, stamp, oldest, durability) =
            (self.log.place.clone(), self.stamp, self.stored[0], self.log.durability);
        move || {
            oldest.map_or(Ok(()), |oldest| {
                compaction::compact(&place, stamp, oldest, savepoints.as_deref(), durability)
            })
        }
    }

    /// Lets other ranks go on and returns true, if with so many requests made the rank is past every
    /// call of its earlier incarnations. Reads are no such calls, so what it was reading stays guarded
    /// until it `is_past_its_messages`: all that others have heard from it has been sent again.
    pub fn catch_up(&mut self, requests: u64, is_past_its_messages: bool) -> Result<bool, Halt> {
        if self.replays_to.is_some_and(|last| requests <= last) {
            return Ok(false);
        }
        if let Some(path) = self.owed.first() {
            let (rank, path) = (self.log.place.rank, path.display());
            return Err(Halt::Conflict(format!(
                "rank {rank} has not made or removed {path} again, and another has listed its directory"
            )));
        }
        self.answers.stop_recalling_listings();
        self.replays_to = None;
        let let_go = if is_past_its_messages { Behind::withdraw } else { Behind::narrow };
        Ok(let_go(&self.log.place, self.stamp).map(|()| true)?)
    }

    /// The rank has come to its end, by itself.
    pub fn finish(&mut self) -> Result<BTreeSet<PathBuf>, Halt> {
        self.record(false, |recorder| {
            recorder.leftovers.finish(&recorder.uses.claims)?;
            recorder.catch_up(u64::MAX, true)
        })?;
        // Without that record, the holds stay until the next attempt.
        if self.log.add(Record::Released).is_ok() {
            let used = self.uses.end_interval();
            self.uses.release(used);
        }
        Ok(std::mem::take(&mut self.unsynced))
    }

    /// No process of the rank is left. If this fails, an undo on another host trusts the log less.
    pub fn close(&mut self, requests: u64) {
        // Its last messages may have told others that it had read what it had open.
        let _ = self.note_progress(requests.saturating_sub(1));
        let _ = self.log_unwatched().and_then(|()| self.log.seal());
    }
}

fn header(point: Point, stamp: u64, open: Vec<OpenFile>) -> Header {
    let (boot, at_ms) = (system::boot(), system::now_ms());
    Header { point, stamp, open, boot, at_ms, ..Header::default() }
}
