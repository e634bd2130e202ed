//! The calls that change what is in a file.

use std::fs;
use std::ops::Range;
use std::path::Path;

use super::{ABSENT, Recorder, Target, Verdict};
use crate::identity::reach;
use crate::record::{Digest, Record};
use crate::{Found, Halt, Kind};

impl Recorder {
    /// `make` decides by a file's time, so that goes back with its contents.
    pub fn change_times(&mut self, path: &Path) -> Result<Verdict, Halt> {
        self.change_named(path, |recorder, target| recorder.write(target, 0..0, &[]))
    }

    fn note_target(&mut self, target: &Target) -> Result<(), Halt> {
        target.path.inspect(|path| self.traces.identify(path, target.id));
        target.path.map_or(Ok(()), |path| self.note_change(path))
    }

    /// `head` is what will be in those of the bytes that lie in the first page, or else is empty.
    pub fn write(&mut self, target: &Target, bytes: Range<u64>, head: &[u8]) -> Result<(), Halt> {
        let (changes, log, uses) = self.parts();
        changes.write(log, uses, target, bytes.clone())?;
        self.trace_bytes(target, bytes.clone(), head)?;
        self.write_behind.note(target, &bytes);
        self.leftovers.note_write(target.id, bytes);
        self.note_target(target)
    }

    /// Any of these bytes may be written from now on, unseen.
    pub fn map(&mut self, target: &Target, bytes: Range<u64>) -> Result<(), Halt> {
        self.write(target, bytes, &[])?;
        self.mapped.insert(target.id);
        self.log.add(Record::Mapped(target.id))?;
        let place = &self.log.place;
        let job = place.job.file_name().unwrap_or_default().display();
        fs::create_dir_all(place.mapped())?;
        Ok(fs::write(place.mapped().join(format!("{}-{job}", target.id)), [0])?)
    }

    pub fn truncate(&mut self, target: &Target, len: u64) -> Result<(), Halt> {
        self.leftovers.give_up_appends(&self.uses.claims, target.id)?;
        let (changes, log, uses) = self.parts();
        changes.truncate(log, uses, target, len)?;
        self.trace_bytes(target, len..u64::MAX, &[])?;
        self.note_target(target)
    }

    pub fn truncate_named(&mut self, path: &Path, len: u64) -> Result<Verdict, Halt> {
        self.change_named(path, |recorder, target| recorder.truncate(target, len))
    }

    fn change_named(
        &mut self,
        path: &Path,
        change: impl FnOnce(&mut Self, &Target) -> Result<(), Halt>,
    ) -> Result<Verdict, Halt> {
        if !self.look_up(path)? {
            return Ok(ABSENT);
        }
        if let Some(file) = reach(path)?
            && let Found { kind: Kind::File(id), len: now, .. } = Found::of(&file)?
        {
            change(self, &Target { file: &file, id, len: now, path: Some(path) })?;
        }
        Ok(Verdict::Proceed)
    }

    pub fn append(&mut self, target: &Target, digest: &Digest) -> Result<Verdict, Halt> {
        self.note_target(target)?;
        let Some(parts) = self.leftovers.matching(target.id, target.file, digest)? else {
            self.leftovers.give_up_appends(&self.uses.claims, target.id)?;
            let target = Target { len: Found::of(target.file)?.len, ..*target };
            let (changes, log, uses) = self.parts();
            return changes.append(log, uses, &target, digest).map(|()| Verdict::Proceed);
        };
        let (changes, log, uses) = self.parts();
        parts.iter().try_for_each(|part| changes.add_append(log, uses, target, part.clone()))?;
        self.leftovers.pass_over(&self.uses.claims, target.id, &parts)?;
        Ok(Verdict::PassedOver {
            len: digest.len,
            end: parts.last().map_or(target.len, |part| part.range().end),
        })
    }
}
