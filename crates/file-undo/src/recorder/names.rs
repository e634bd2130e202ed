//! The calls that make, remove or move a name.

use std::fs;
use std::path::{Path, PathBuf};

use super::{ABSENT, Recorder, Target, Verdict, occupied};
use crate::claim::Use;
use crate::claims::Key;
use crate::record::Record;
use crate::{Aspect, Found, Halt, Kind};

impl Recorder {
    /// Returns what is under the name.
    pub(super) fn change_name(&mut self, path: &Path) -> Result<Option<Found>, Halt> {
        // Another job's undo may have removed what this one's had to leave.
        if self.leftovers.is_absent(&self.uses.claims, path)? && Found::at(path)?.is_some() {
            return Err(occupied(path));
        }
        let (changes, log, uses) = self.parts();
        let found = changes.name(log, uses, path)?;
        self.note_change(path)?;
        self.owed.remove(path.as_os_str());
        self.unsynced.extend(path.parent().map(PathBuf::from));
        found
            .and_then(|found| found.id())
            .map_or(Ok(()), |id| self.leftovers.give_up_appends(&self.uses.claims, id))?;
        Ok(found)
    }

    /// For a call that fails if the name is taken.
    pub fn make(&mut self, path: &Path, is_directory: bool) -> Result<Verdict, Halt> {
        match (self.look_up(path)?, Found::at(path)?) {
            (false, Some(found)) if is_directory && found.kind == Kind::Directory => {
                self.adopt(path).map(|()| Verdict::Done)
            }
            (true, Some(_)) => Ok(Verdict::Proceed),
            _ => {
                self.change_name(path)?;
                self.trace_name(path, None, true).map(|()| Verdict::Proceed)
            }
        }
    }

    pub fn remove(&mut self, path: &Path) -> Result<Verdict, Halt> {
        if !self.look_up(path)? {
            return Ok(ABSENT);
        }
        Found::at(path)?.map_or(Ok(()), |_| self.unlink(path)).map(|()| Verdict::Proceed)
    }

    fn unlink(&mut self, path: &Path) -> Result<(), Halt> {
        let Some(found) = self.change_name(path)? else { return Ok(()) };
        if found.kind == Kind::Directory {
            // Whether it can go depends on what is in it.
            self.uses.hold(&mut self.log, Key::listing(path), Use::Read, path)?;
        }
        self.trace_name(path, None, false)?;
        let (changes, log, _) = self.parts();
        changes.unlink(log, path, found)
    }

    /// `flags` are those of `renameat2`.
    pub fn rename(&mut self, old: &Path, new: &Path, flags: u32) -> Result<Verdict, Halt> {
        if !self.look_up(old)? {
            return Ok(ABSENT);
        }
        let occupant = if self.look_up(new)? { Found::at(new)? } else { None };
        let Some(moved) = Found::at(old)? else { return Ok(Verdict::Proceed) };
        let is_refused = occupant.is_some_and(|occupant| {
            let is_unlike = (occupant.kind == Kind::Directory) != (moved.kind == Kind::Directory);
            flags & libc::RENAME_NOREPLACE != 0 || (is_unlike && flags & libc::RENAME_EXCHANGE == 0)
        });
        if is_refused || new.starts_with(old) {
            return Ok(Verdict::Proceed);
        }
        match flags & libc::RENAME_EXCHANGE {
            0 => self.unlink(new)?,
            _ => self.carry(new, old)?,
        }
        self.carry(old, new).map(|()| Verdict::Proceed)
    }

    /// What is at `old`, and all below it, is about to be at `new`.
    fn carry(&mut self, old: &Path, new: &Path) -> Result<(), Halt> {
        let Some(found) = self.change_name(old)? else { return Ok(()) };
        self.change_name(new)?;
        self.trace_name(old, None, false)?;
        self.trace_name(new, Some(old), false)?;
        let (changes, _, uses) = self.parts();
        changes.carry(uses, found, new)?;
        if found.kind != Kind::Directory {
            return Ok(());
        }
        self.uses.hold(&mut self.log, Key::listing(old), Use::Read, old)?;
        match fs::read_dir(old).and_then(|entries| entries.collect::<Result<Vec<_>, _>>()) {
            Ok(entries) => entries
                .iter()
                .try_for_each(|entry| self.carry(&entry.path(), &new.join(entry.file_name()))),
            Err(error) => self.note_unfollowed(format!(
                "it has moved {}, which it cannot list: {error}",
                old.display()
            )),
        }
    }

    pub fn link(&mut self, old: &Path, new: &Path) -> Result<Verdict, Halt> {
        if !self.look_up(old)? {
            return Ok(ABSENT);
        }
        let is_taken = self.look_up(new)? && Found::at(new)?.is_some();
        if !is_taken && Found::at(old)?.is_some_and(|found| found.kind != Kind::Directory) {
            self.carry(old, new)?;
        }
        Ok(Verdict::Proceed)
    }

    /// Before a file that has never had a name gets one. All that is in it is the rank's.
    pub fn link_unnamed(&mut self, target: &Target, new: &Path) -> Result<Verdict, Halt> {
        let verdict = self.make(new, false)?;
        self.log.add(Record::Overwrites(target.id))?;
        self.log.add(Record::Wrote(target.id, 0..target.len))?;
        Ok(verdict)
    }

    pub fn change_attributes(&mut self, path: &Path, aspect: Aspect) -> Result<Verdict, Halt> {
        if !self.look_up(path)? {
            return Ok(ABSENT);
        }
        if Found::at(path)?.is_some() {
            let (changes, log, uses) = self.parts();
            changes.name(log, uses, path)?;
            changes.attribute(log, uses, path, aspect)?;
            self.note_change(path)?;
        }
        Ok(Verdict::Proceed)
    }
}
