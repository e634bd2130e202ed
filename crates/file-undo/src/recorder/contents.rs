//! The calls that change what is in a file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::iter::repeat;
use std::ops::Range;
use std::path::Path;

use rangemap::RangeSet;

use super::{ABSENT, Recorder, Target, Verdict};
use crate::identity::reach;
use crate::record::{Digest, Record};
use crate::{Found, Halt, Kind, PageChecksums, unwatched};

impl Recorder {
    /// `make` decides by a file's time, so that goes back with its contents.
    pub fn change_times(&mut self, path: &Path) -> Result<Verdict, Halt> {
        self.change_named(path, |recorder, target| recorder.write_unseen(target, 0..0))
    }

    fn note_target(&mut self, target: &Target) -> Result<(), Halt> {
        target.path.inspect(|path| self.traces.identify(path, target.id));
        target.path.map_or(Ok(()), |path| self.note_change(path))
    }

    /// What will be in these bytes is not known.
    pub fn write_unseen(&mut self, target: &Target, bytes: Range<u64>) -> Result<(), Halt> {
        self.write(target, bytes, &PageChecksums::default())
    }

    pub fn write(
        &mut self,
        target: &Target,
        bytes: Range<u64>,
        checksums: &PageChecksums,
    ) -> Result<(), Halt> {
        let (changes, log, uses) = self.parts();
        changes.announce(log, uses, target, bytes.clone())?;
        changes.note_written(log, target.id, bytes.clone());
        self.trace_bytes(target, bytes.clone(), checksums)?;
        self.write_behind.note(target, &bytes);
        self.leftovers.note_write(target.id, bytes);
        self.note_target(target)
    }

    /// MPI-IO may overwrite some of these bytes unwatched, and lists which under the ticket.
    pub fn announce(&mut self, target: &Target, bytes: Range<u64>) -> Result<Verdict, Halt> {
        self.log_unwatched()?;
        self.changes[1].announce(&mut self.log, &mut self.uses, target, bytes.clone())?;
        self.trace_bytes(target, bytes, &PageChecksums::default())?;
        self.note_target(target)?;
        if !self.announced.contains(&target.id) {
            self.announced.push(target.id);
        }
        Ok(Verdict::Ticket(target.id.token()))
    }

    /// The list that the rank's processes must be given.
    pub fn unwatched(&self) -> &File {
        &self.unwatched
    }

    /// While the rank does not run MPI-IO.
    pub(super) fn log_unwatched(&mut self) -> io::Result<()> {
        if self.announced.is_empty() {
            return Ok(());
        }
        let mut written = BTreeMap::<_, RangeSet<_>>::new();
        for (id, bytes) in unwatched::read(&self.unwatched, &self.announced)? {
            written.entry(id).or_default().insert(bytes);
        }
        let was_of_mpi_io = std::mem::replace(&mut self.log.is_of_mpi_io, true);
        for (id, bytes) in written.into_iter().flat_map(|(id, all)| repeat(id).zip(all)) {
            self.changes[1].note_written(&mut self.log, id, bytes.clone());
            self.leftovers.note_write(id, bytes);
        }
        self.log.is_of_mpi_io = was_of_mpi_io;
        self.log.commit()?;
        self.unwatched.set_len(0)
    }

    /// Any of these bytes may be written from now on, unseen.
    pub fn map(&mut self, target: &Target, bytes: Range<u64>) -> Result<(), Halt> {
        self.write_unseen(target, bytes)?;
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
        self.trace_bytes(target, len..u64::MAX, &PageChecksums::default())?;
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
        let end = parts.last().map_or(target.len, |part| part.range().end);
        Ok(Verdict::PassedOver { len: digest.len, end })
    }
}
