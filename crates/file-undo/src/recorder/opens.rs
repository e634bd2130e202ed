//! Opening a file, which may look at it, make it, empty it or hold it.

use std::fs::File;
use std::path::Path;

use rustix::fs::{MemfdFlags, Mode, OFlags};

use super::{ABSENT, Recorder, Target, Verdict, occupied};
use crate::claim::Use;
use crate::claims::Key;
use crate::identity::{place_of, reach};
use crate::{FileId, Found, Halt, system};

impl Recorder {
    /// `flags` are those of `open`.
    pub fn open(&mut self, path: &Path, flags: i32) -> Result<Verdict, Halt> {
        let verdict = self.open_or_create(path, flags)?;
        let keeps_contents = flags & (libc::O_TRUNC | libc::O_EXCL | libc::O_APPEND) == 0;
        if keeps_contents && flags & libc::O_ACCMODE != libc::O_RDONLY && !self.log.is_of_mpi_io {
            self.parts().0.extended.insert(path.into());
        }
        Ok(verdict)
    }

    /// MPI-IO may read the file at any moment until the next image.
    pub fn read_unseen(&mut self, id: FileId, path: &Path) -> Result<Verdict, Halt> {
        let key = Key::contents(id);
        if !self.settings.is_installed(path) && !self.uses.has(&self.log, key, Use::Read) {
            self.uses.note(&mut self.log, key, Use::Read, path)?;
        }
        Ok(Verdict::Proceed)
    }

    /// Whether a write at this position of a descriptor without `O_APPEND` is to count as an append.
    pub fn is_extending(&mut self, target: &Target, position: u64) -> bool {
        position == self.leftovers.length(target.id).unwrap_or(target.len)
            && target.path.is_some_and(|path| self.parts().0.extended.contains(path))
    }

    fn open_or_create(&mut self, path: &Path, flags: i32) -> Result<Verdict, Halt> {
        let (access, creates) = (flags & libc::O_ACCMODE, flags & libc::O_CREAT != 0);
        let is_there = self.look_up(path)?;
        let Some(file) = reach(path)? else {
            if creates {
                self.create(path, flags)?;
            }
            return Ok(Verdict::Proceed);
        };
        let found = Found::of(&file)?;
        let Some(id) = found.id().filter(|_| is_there) else {
            return match is_there {
                true => Ok(Verdict::Proceed),
                false if creates => self.adopt_file(path, &file, flags),
                false => Ok(ABSENT),
            };
        };
        if creates && flags & libc::O_EXCL != 0 {
            return Ok(Verdict::Proceed);
        }
        let key = Key::contents(id);
        if access != libc::O_WRONLY && !self.settings.is_installed(path) {
            self.uses.hold(&mut self.log, key, Use::Read, path)?;
        }
        if access != libc::O_WRONLY || flags & libc::O_TRUNC == 0 {
            let len = if flags & libc::O_TRUNC == 0 { found.len } else { 0 };
            self.note_read(path, Some(id), len, access != libc::O_RDWR)?;
        }
        if flags & libc::O_TRUNC != 0 {
            self.truncate(&Target { file: &file, id, len: found.len, path: Some(path) }, 0)?;
        } else if access == libc::O_RDONLY {
            return self.hide_appends(path, &file, id);
        } else if self.log.is_of_mpi_io {
            self.uses.hold(&mut self.log, key, Use::Write, path)?;
        } else {
            // The program may ask the length of what it has open, unseen.
            self.uses.note(&mut self.log, key, Use::Look, path)?;
            self.parts().0.note_length(id, found.len);
        }
        Ok(Verdict::Proceed)
    }

    fn create(&mut self, path: &Path, flags: i32) -> Result<(), Halt> {
        self.change_name(path)?;
        self.trace_name(path, None, true)?;
        self.parts().0.note_created(path);
        // The file has no id yet by which to hold it for reading, so its name is held in its place.
        let reads = flags & libc::O_ACCMODE != libc::O_WRONLY && !self.log.is_of_mpi_io;
        if reads {
            self.note_read(path, None, 0, false)?;
            self.uses.hold(&mut self.log, Key::name(path), Use::Write, path)?;
        }
        Ok(())
    }

    pub(super) fn adopt(&mut self, path: &Path) -> Result<(), Halt> {
        let (changes, log, uses) = self.parts();
        changes.adopt(log, uses, path)?;
        self.trace_name(path, None, false)?;
        self.note_change(path)
    }

    /// Others' bytes are in the file, so it is not emptied.
    fn adopt_file(&mut self, path: &Path, file: &File, flags: i32) -> Result<Verdict, Halt> {
        let making = libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC | libc::O_NOFOLLOW;
        let flags = OFlags::from_bits_retain((flags & !making) as u32) | OFlags::CLOEXEC;
        let opened =
            rustix::fs::open(place_of(file), flags, Mode::empty()).map_err(|_| occupied(path))?;
        self.adopt(path).map(|()| Verdict::Instead(opened.into()))
    }

    /// A reader gets the file as it was before the appends that a replay has yet to make.
    fn hide_appends(&mut self, path: &Path, file: &File, id: FileId) -> Result<Verdict, Halt> {
        let length = self.leftovers.length(id);
        let is_shared = self.may_have_peers() && !self.settings.is_installed(path);
        if is_shared && self.uses.claims.get(Key::contents(id))?.appenders > length.is_some().into()
        {
            return Err(Halt::Unsure(format!(
                "it reads {}, in which other programs' bytes follow those that a rank has yet to append again",
                path.display()
            )));
        }
        let Some(len) = length else { return Ok(Verdict::Proceed) };
        let copy = rustix::fs::memfd_create("earlier", MemfdFlags::CLOEXEC)
            .map_err(std::io::Error::from)?;
        let copy = File::from(copy);
        system::copy(&File::open(place_of(file))?, 0..len, &copy, 0)?;
        copy.set_len(len)?;
        Ok(Verdict::Instead(copy))
    }
}
