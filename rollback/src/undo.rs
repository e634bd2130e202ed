//! Deciding what may be undone, for one rank or for all, and doing that.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::claim;
use crate::custodian::{Custodian, Origin, Refusal, locked};
use crate::log::{Fact, Log};
use crate::place::{Place, Point, attempt_of, lock_within, marker_of, open_or_create};
use crate::plan::{Plan, Undo, join};
use crate::state::{Glance, State};

/// How many polls the killed processes of an earlier life are given to go.
const DYING_POLLS: u32 = 500;

impl Custodian {
    /// The first life of an attempt takes all ranks back.
    pub(crate) fn begin_attempt(&mut self, origin: Origin) -> Result<(), Refusal> {
        let (marker, attempt) = (marker_of(&self.place.job), attempt_of(self.stamp));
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
    pub(crate) fn undo(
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
