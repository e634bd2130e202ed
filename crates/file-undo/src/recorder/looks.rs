//! The calls that look at a name, a file's status or a directory.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cmde_protocol::codec;

use super::{ABSENT, Recorder, STATUS, Verdict};
use crate::claim::{MPI_IO, Use};
use crate::claims::Key;
use crate::identity::reach;
use crate::record::{Glance, Read};
use crate::{FileId, Found, Halt, Kind};

impl Recorder {
    /// The directories and symbolic links on the way to a name.
    pub fn pass(&mut self, through: &[PathBuf]) -> Result<(), Halt> {
        for path in through {
            if !self.settings.is_used_by_all(path) {
                self.uses.hold(&mut self.log, Key::name(path), Use::Read, path)?;
                self.note_seen(path)?;
            }
        }
        Ok(())
    }

    /// Returns false if the name is to be taken for absent.
    pub(super) fn look_up(&mut self, path: &Path) -> Result<bool, Halt> {
        if !self.settings.is_used_by_all(path) {
            self.uses.note(&mut self.log, Key::name(path), Use::Look, path)?;
            self.note_seen(path)?;
        }
        Ok(!self.leftovers.is_absent(&self.uses.claims, path)?)
    }

    /// Records what a script finds under a name, unless that is its own work.
    pub(super) fn note_seen(&mut self, path: &Path) -> Result<(), Halt> {
        if self.settings.is_script && !self.unsynced.contains(path) {
            let is_absent = self.leftovers.is_absent(&self.uses.claims, path)?;
            let found = if is_absent { Glance::ABSENT } else { Glance::at(path) };
            self.steps.note_seen(&mut self.log, path, found)?;
        }
        Ok(())
    }

    /// The arguments are the fields of a [`Read`], with the file's true length.
    pub(super) fn note_read(
        &mut self,
        path: &Path,
        id: Option<FileId>,
        len: u64,
        hides_appends: bool,
    ) -> Result<(), Halt> {
        if self.settings.is_script && !self.settings.is_installed(path) {
            let hidden_len = id.filter(|_| hides_appends).and_then(|id| self.leftovers.length(id));
            let len = hidden_len.unwrap_or(len);
            let read = Read { path: path.into(), id, len, hides_appends };
            self.steps.note_read(&mut self.log, read)?;
        }
        Ok(())
    }

    pub fn look(&mut self, path: &Path) -> Result<Verdict, Halt> {
        Ok(if self.look_up(path)? { Verdict::Proceed } else { ABSENT })
    }

    pub fn status(&mut self, path: &Path) -> Result<Verdict, Halt> {
        if !self.look_up(path)? {
            return Ok(ABSENT);
        }
        let Some(file) = reach(path)? else { return Ok(Verdict::Proceed) };
        let (found, key) =
            (Found::of(&file)?, Key::of(STATUS, path.as_os_str().as_encoded_bytes()));
        if let Some(len) = found.id().and_then(|id| self.leftovers.length(id)) {
            return Ok(Verdict::Status { file, len, modified: None });
        } else if self.settings.is_installed(path) || self.log.is_of_mpi_io {
            return Ok(Verdict::Proceed);
        }
        // Python lists a directory again when its time has changed, and HDF5 looks at its own file.
        let is_logged = match found.kind {
            Kind::File(id) => {
                self.uses.claims.get(Key::contents(id))?.last_changer() == Some(MPI_IO)
            }
            kind => kind == Kind::Directory,
        };
        let logged = match self.answers.recall(key) {
            Some(logged) => codec::decode(&logged).ok(),
            None if is_logged => {
                let now = file.metadata()?;
                let live = (now.len(), (now.mtime(), now.mtime_nsec()));
                self.answers.add(&mut self.log, key, &codec::encode(&live))?.then_some(live)
            }
            None => None,
        };
        if let Some((len, modified)) = logged {
            return Ok(Verdict::Status { file, len, modified: Some(modified) });
        } else if let Some(id) = found.id() {
            self.uses.note(&mut self.log, Key::contents(id), Use::Look, path)?;
            self.parts().0.note_length(id, found.len);
            self.note_read(path, Some(id), found.len, true)?;
        }
        Ok(Verdict::Proceed)
    }

    /// If it `begins`, the read is from the directory's first entry.
    pub fn list(&mut self, directory: &Path, begins: bool) -> Result<Verdict, Halt> {
        let key = Key::listing(directory);
        if self.settings.is_installed(directory) {
            return Ok(Verdict::Proceed);
        }
        let is_continued = !begins && self.uses.has(&self.log, key, Use::Look);
        let noted = self.uses.note(&mut self.log, key, Use::Look, directory)?;
        if noted.is_first && self.settings.is_script {
            let is_hidden = |path: &Path| self.leftovers.absent.contains_key(path.as_os_str());
            let found = Glance::of_listing(directory, is_hidden);
            self.steps.note_listed(&mut self.log, directory, found)?;
        }
        let hidden = self.leftovers.absent_in(&self.uses.claims, directory)?;
        let (log, claim) = (&mut self.log, &noted.before);
        if !(is_continued
            || (begins && self.answers.begin_listing(log, directory, claim, &hidden)?))
        {
            self.uses.hold(&mut self.log, key, Use::Read, directory)?;
        }
        Ok(self.answers.listing(directory).map_or(Verdict::Proceed, Verdict::Listing))
    }
}
