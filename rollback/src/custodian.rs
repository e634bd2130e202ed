//! The executor's side: undoing before a life begins, a new interval at each image, and keeping the
//! journal small.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use cmde_protocol::SavepointId;

use crate::Recorder;
use crate::claim;
use crate::log::{Entry, Fact, Log};
use crate::place::{PATIENCE, Place, Point, attempt_of, lock_within, open_or_create};
use crate::plan::{Plan, Undo};
use crate::state::{Glance, State};

/// How many polls the killed processes of an earlier life are given to go.
const DYING_POLLS: u32 = 500;
/// Logs that are no longer needed apart are joined when there are so many, or they are so large.
const SPARE_LOGS: usize = 8;
const SPARE_BYTES: u64 = 16 << 20;

/// What a life begins from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Start,
    /// `None` if files were not followed when it was taken.
    Image(Option<Point>),
}

#[derive(Debug)]
pub enum Refusal {
    /// The files cannot go back to this image. An older one may do.
    Unusable(String),
    /// They can go back only together with those of all other ranks.
    Conflict(String),
    /// Another executor is at work on them.
    Busy,
    /// There is no place for a journal here.
    NoJournal(io::Error),
}

pub struct Custodian {
    place: Place,
    stamp: u64,
    current: Point,
    /// The points of the last two images that were stored.
    stored: [Option<Point>; 2],
    /// What the user should know of the undo.
    pub warnings: Vec<String>,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Unusable(format!("its files cannot be taken back: {error}"))
    }
}

fn locked(path: PathBuf) -> Result<File, Refusal> {
    let file = open_or_create(&path).map_err(Refusal::NoJournal)?;
    if lock_within(&file, PATIENCE) { Ok(file) } else { Err(Refusal::Busy) }
}

impl Custodian {
    /// Takes the rank's files back, or all ranks' if it is the first of a new attempt. The life's
    /// processes must keep the file that it returns open.
    pub fn take_over(place: Place, stamp: u64, origin: Origin) -> Result<(Self, File), Refusal> {
        // What it keeps of the user's files is for the user alone.
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(place.directory())
            .map_err(Refusal::NoJournal)?;
        let mut custodian = Self {
            place,
            stamp,
            current: Point::default(),
            stored: [None; 2],
            warnings: Vec::new(),
        };
        custodian.begin_attempt(origin)?;
        let place = custodian.place.clone();
        let _turn = locked(place.directory().join("lock"))?;
        if let Ok(cause) = fs::read_to_string(place.conflict(stamp)) {
            return Err(Refusal::Conflict(cause));
        } else if place.stamps("began")?.last() > Some(&stamp) {
            return Err(Refusal::Busy);
        }
        let points = place.points()?;
        custodian.current = match origin {
            Origin::Start => Point::default(),
            Origin::Image(Some(point)) if points.contains(&point) => point,
            Origin::Image(Some(point)) if place.stamped("began", point.stamp).exists() => {
                return Err(Refusal::Unusable(
                    "its files have been taken back to before it".into(),
                ));
            }
            Origin::Image(_) => {
                custodian.warnings.push(format!(
                    "rank {}'s files stay as they are, since {} has no journal of them: share that directory",
                    place.rank,
                    place.job.display()
                ));
                custodian.next_point(None)?
            }
        };
        let is_of_this_attempt = |earlier: &u64| attempt_of(*earlier) == attempt_of(stamp);
        if !points.contains(&custodian.current)
            || place.stamps("began")?.iter().any(is_of_this_attempt)
        {
            custodian.undo(&[(place.clone(), custodian.current)], origin, false)?;
        }
        custodian.stored[1] = Some(custodian.current);
        File::create(place.stamped("began", stamp))?;
        let alive = locked(place.stamped("alive", stamp))?;
        custodian.lead_to(custodian.current)?;
        Ok((custodian, alive))
    }

    fn begin_attempt(&mut self, origin: Origin) -> Result<(), Refusal> {
        let (marker, attempt) = (self.place.job.join("attempt"), attempt_of(self.stamp));
        let known = || fs::read_to_string(&marker).ok().and_then(|text| text.parse::<u64>().ok());
        if known() == Some(attempt) {
            return Ok(());
        }
        let _turn = locked(self.place.job.join("lock"))?;
        match known() {
            Some(newest) if newest > attempt => return Err(Refusal::Busy),
            Some(newest) if newest == attempt => return Ok(()),
            _ => {}
        }
        let mut targets = Vec::new();
        for rank in self.place.all_ranks()? {
            let is_the_origin = |point: &Point| match origin {
                Origin::Start => *point == Point::default(),
                Origin::Image(own) => {
                    point.savepoint.is_some()
                        && own.is_some_and(|own| own.savepoint == point.savepoint)
                }
            };
            // One that has none had ended by the savepoint, or will refuse it by itself.
            targets
                .extend(rank.points()?.into_iter().find(is_the_origin).map(|point| (rank, point)));
        }
        self.undo(&targets, origin, true)?;
        Ok(fs::write(marker, attempt.to_string())?)
    }

    /// Takes each of these ranks back to its point.
    fn undo(
        &mut self,
        targets: &[(Place, Point)],
        origin: Origin,
        is_of_all: bool,
    ) -> Result<(), Refusal> {
        let (mut logs, mut is_in_use) = (Vec::new(), false);
        for (rank, point) in targets {
            is_in_use |= fence(rank)?;
            logs.extend(
                rank.points()?
                    .into_iter()
                    .filter(|later| later >= point)
                    .map(|later| rank.log(later)),
            );
        }
        let mut plan = Plan::of(&logs, is_of_all).or_else(|error| {
            self.fall_short(
                origin,
                format!("the journal in {} cannot be read: {error}", self.place.job.display()),
            )?;
            Ok::<_, Refusal>(Plan::default())
        })?;
        if plan.is_incomplete {
            self.fall_short(
                origin,
                format!(
                    "the journal in {} lacks some changes: is its disk full?",
                    self.place.job.display()
                ),
            )?;
        }
        if !is_of_all && !plan.paths.is_empty() {
            File::create(self.place.behind())?;
        }
        for (path, undo) in std::mem::take(&mut plan.paths) {
            if self.may_undo(&path, &undo, origin, is_of_all)? {
                plan.paths.insert(path, undo);
            }
        }
        for (path, undo) in plan.paths.iter().rev() {
            match undo.clear(path) {
                Ok(true) => {}
                Ok(false) => {
                    let mut held = self.place.hold(path)?;
                    held.claim.flags = held.claim.flags & !claim::UNDONE | claim::LEFT;
                    held.save()?;
                }
                Err(error) => self
                    .fall_short(origin, format!("{} cannot be removed: {error}", path.display()))?,
            }
        }
        for (path, undo) in &plan.paths {
            if let Err(error) = undo.make(path, is_in_use) {
                self.fall_short(
                    origin,
                    format!("{} cannot be taken back: {error}", path.display()),
                )?;
            }
        }
        for (rank, point) in targets {
            // What they say of the files at the point is still so. A restored process goes on writing
            // to those that it has open, and those that were left are yet to go back with all ranks.
            let logs: Vec<PathBuf> = rank
                .points()?
                .into_iter()
                .filter(|later| later >= point)
                .map(|later| rank.log(later))
                .collect();
            let is_kept =
                |fact: &Fact| !is_of_all || matches!(fact, Fact::Was { .. } | Fact::Held(_));
            let draft = rank.stamped("joined", self.stamp);
            Log::create(&draft)?;
            if join(&draft, &logs, is_kept).is_err() {
                Log::mark_incomplete(&draft)?;
            }
            fs::rename(draft, rank.log(*point))?;
            logs.iter().skip(1).try_for_each(fs::remove_file)?;
            if is_of_all {
                rank.note_caught_up();
            }
        }
        Ok(())
    }

    fn may_undo(
        &mut self,
        path: &Path,
        undo: &Undo,
        origin: Origin,
        is_of_all: bool,
    ) -> Result<bool, Refusal> {
        let (rank, name) = (self.place.rank, path.display());
        if undo.was.is_none() && self.place.peek(path).is_none() {
            return Ok(false);
        }
        let mut held = self.place.hold(path)?;
        let (claim, now) = (held.claim, State::in_place(path)?);
        let is_anothers = claim.writer != rank || claim.has(claim::SHARED);
        if claim.has(claim::EXEMPT) {
            return Ok(false);
        } else if !undo.is_in_sight(path) {
            self.warnings.extend(undo.was.as_ref().map(|_| format!("{name} in rank {rank}'s container stays as it is, since it has another name outside")));
            return Ok(false);
        } else if !is_of_all
            && is_anothers
            && undo.seen.iter().any(|seen| *seen != Glance::at(path))
        {
            return Err(Refusal::Conflict(format!(
                "rank {rank} would read {name} again, which another rank has changed since"
            )));
        }
        if undo.was.is_none() {
            return Ok(false);
        }
        let is_a_directory = matches!(now, State::Directory { .. });
        if claim.has(claim::FOREIGN) || (!is_of_all && claim.has(claim::SHARED | claim::READ)) {
            let is_missed =
                !claim.has(claim::SHARED) && !is_a_directory && undo.may_have_changed(&now);
            if !claim.has(claim::FOREIGN) && (undo.is_destroyed || is_missed) {
                return Err(Refusal::Conflict(format!(
                    "rank {rank} would write {name} again, which other ranks use"
                )));
            } else if !is_a_directory {
                let warning = format!(
                    "{name} has other writers, so it stays as it is: rank {rank} may write to it twice"
                );
                self.warnings.extend(undo.may_have_changed(&now).then_some(warning));
                return Ok(false);
            } else if claim.has(claim::SHARED | claim::FOREIGN) {
                return Ok(false);
            }
        }
        if !undo.fits(path, !claim.has(claim::SHARED))? {
            return self
                .fall_short(origin, format!("{name} is no longer the file that it was writing"))
                .map(|()| false);
        }
        held.claim.flags |= if is_of_all { 0 } else { claim::UNDONE };
        held.save()?;
        if let Some(directory) = path.parent().filter(|_| !is_of_all) {
            let mut listing = self.place.hold(&claim::listing(directory))?;
            (listing.claim.writer, listing.claim.flags) = (rank, claim::UNDONE);
            listing.save()?;
        }
        Ok(true)
    }

    /// Nothing lies before the start, so from there the job goes on with a warning.
    fn fall_short(&mut self, origin: Origin, cause: String) -> Result<(), Refusal> {
        if origin != Origin::Start {
            return Err(Refusal::Unusable(cause));
        }
        self.warnings.push(format!(
            "rank {} begins again with files that are not as they were: {cause}",
            self.place.rank
        ));
        Ok(())
    }

    fn next_point(&self, savepoint: Option<SavepointId>) -> io::Result<Point> {
        let number = self.place.points()?.last().map_or(1, |last| last.number + 1);
        Ok(Point { number, stamp: self.stamp, savepoint })
    }

    fn lead_to(&self, point: Point) -> io::Result<()> {
        let draft = self.place.stamped("draft", self.stamp);
        let _ = fs::remove_file(&draft);
        let _ = fs::remove_file(self.place.stamped("fenced", self.stamp));
        symlink(point.name(), &draft)?;
        fs::rename(draft, self.place.stamped("now", self.stamp))
    }

    /// For the files that the rank has open, in the current interval.
    pub fn recorder(&self) -> Recorder {
        Recorder::new(self.place.clone(), self.stamp, false, |work| work())
    }

    /// Begins a new interval, while no process of the rank runs.
    pub fn cut(&mut self, savepoint: Option<SavepointId>) -> io::Result<Point> {
        // It is gone if a later life has begun.
        fs::symlink_metadata(self.place.stamped("now", self.stamp))?;
        let point = Point { number: self.current.number + 1, stamp: self.stamp, savepoint };
        Log::create(&self.place.log(point))?;
        self.lead_to(point)?;
        self.current = point;
        Ok(point)
    }

    /// The image of the last cut has been committed, and another is about to be taken. Joins the logs that begin at no image which is
    /// kept. `savepoints` are those that are, if that is known.
    pub fn trim(&mut self, savepoints: Option<&[SavepointId]>) -> io::Result<()> {
        self.stored = [self.stored[1], Some(self.current)];
        let is_kept = |point: &Point| {
            Some(*point) >= self.stored[0]
                || point
                    .savepoint
                    .is_some_and(|id| savepoints.is_none_or(|kept| kept.contains(&id)))
        };
        let _turn =
            locked(self.place.directory().join("lock")).map_err(|_| io::ErrorKind::WouldBlock)?;
        fs::symlink_metadata(self.place.stamped("now", self.stamp))?;
        for group in self.place.points()?.chunk_by(|_, next| !is_kept(next)) {
            let logs: Vec<PathBuf> = group.iter().map(|&point| self.place.log(point)).collect();
            let sizes = logs[1..]
                .iter()
                .map(|path| Ok(Log::open(path)?.bytes()))
                .collect::<io::Result<Vec<_>>>()?;
            if sizes.len() >= SPARE_LOGS || sizes.iter().sum::<u64>() >= SPARE_BYTES {
                join(&logs[0], &logs[1..], |_| true)?;
                logs[1..].iter().try_for_each(fs::remove_file)?;
            }
        }
        Ok(())
    }
}

/// Stops the rank's earlier lives at their next change. Returns whether a process of theirs is left.
fn fence(rank: &Place) -> io::Result<bool> {
    for stamp in rank.stamps("now")? {
        let _ = fs::rename(rank.stamped("now", stamp), rank.stamped("fenced", stamp));
    }
    let mut is_any_left = false;
    for path in rank.stamps("alive")?.into_iter().map(|stamp| rank.stamped("alive", stamp)) {
        is_any_left |= !lock_within(&open_or_create(&path)?, DYING_POLLS);
        let _ = fs::remove_file(path);
    }
    Ok(is_any_left)
}

/// Adds to a log what later ones say that is news.
fn join(kept: &Path, later: &[PathBuf], is_kept: impl Fn(&Fact) -> bool) -> io::Result<()> {
    let (mut plan, mut log) = (Plan::of(&[kept.into()], false)?, Log::open_to_add(kept)?);
    for path in later {
        let (source, name) = (Log::open(path)?, Rc::new(path.clone()));
        if source.is_incomplete()? {
            Log::mark_incomplete(kept)?;
        }
        for (entry, offset) in
            source.entries()?.into_iter().filter(|(entry, _)| is_kept(&entry.fact))
        {
            for (fact, offset) in plan.add(&entry, &name, offset) {
                log.add(&Entry { fact, ..entry.clone() }, Some((&source.file, offset)))?;
            }
        }
    }
    Ok(())
}

/// Removes the journal of a job that has ended, and the directory around it if that was the last.
pub fn discard(job: &Path) {
    let (Some(base), true) = (job.parent(), job.join("attempt").exists()) else { return };
    let _ = fs::remove_dir_all(job);
    let is_the_last = fs::read_dir(base).is_ok_and(|entries| entries.count() <= 1);
    let _ = claim::sweep(job, is_the_last);
    let _ = fs::remove_dir(base);
}
