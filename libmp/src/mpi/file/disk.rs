//! What MPI-IO does to the file system. Other ranks go on while one replays, so to read again would
//! find their later writes, and to write again would undo them. So each operation is a determinant,
//! which a replay recalls and does not repeat; and one that changes a file first waits until its
//! causes are stable. The executor is told which system calls these are, and undoes them only when all
//! ranks go back.
//!
//! No descriptor stays open between operations, so an image does not depend on the file.

use std::cell::{Cell, RefCell};
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::knowledge::{Description, Knowledge, Stamp};
use super::storage::{Run, Storage, error_of};
use crate::mpi::error::zeroed;
use crate::mpi::{Mpi, Result};
use crate::sys::system;

/// Among the numbers of errors: the name no longer leads to the file that was opened.
const REPLACED: u8 = u8::MAX;

pub struct Disk {
    mpi: Mpi,
    path: PathBuf,
    is_open: Cell<bool>,
    known: RefCell<Knowledge>,
}

#[derive(Clone, Copy, PartialEq)]
enum FileCall {
    Exists,
    Create,
    Open,
    Size,
    Read,
    Write,
    Resize,
    Sync,
    Delete,
}

impl Disk {
    pub fn new(mpi: Mpi, path: PathBuf, may_change: bool) -> Self {
        Self { mpi, path, is_open: false.into(), known: Knowledge::new(may_change).into() }
    }

    /// Returns what `act` did, now or in an earlier incarnation, and whether it was now.
    fn observe(
        &self,
        file_call: FileCall,
        runs: &[Run],
        act: impl FnOnce() -> io::Result<Vec<u8>>,
    ) -> Result<(Vec<u8>, bool)> {
        self.observe_with(&[], file_call, runs, act)
    }

    /// A replay leaves a write out, so it must be seen to have the same `data`.
    fn observe_with(
        &self,
        data: &[u8],
        file_call: FileCall,
        runs: &[Run],
        act: impl FnOnce() -> io::Result<Vec<u8>>,
    ) -> Result<(Vec<u8>, bool)> {
        let places: Vec<[u64; 2]> = runs.iter().map(|&(start, len)| [start, len as u64]).collect();
        let file = xxh3_64_with_seed(self.path.as_os_str().as_bytes(), file_call as u64);
        let call = xxh3_64_with_seed(data, xxh3_64_with_seed(bytemuck::cast_slice(&places), file));
        let changes = matches!(
            file_call,
            FileCall::Create | FileCall::Write | FileCall::Resize | FileCall::Delete
        );
        let mut endpoint = self.mpi.endpoint();
        let recalled = loop {
            let (recalled, incarnation) =
                (endpoint.engine.determinant_log.recall_file(call), endpoint.incarnations);
            endpoint.flush();
            if recalled.is_none() && changes {
                endpoint.await_causes();
            }
            // A rank that was restored while it waited has a longer log now.
            if endpoint.incarnations == incarnation {
                break recalled;
            }
        };
        let begun =
            changes.then(|| endpoint.engine.determinant_log.count_file_change(call)).flatten();
        // A replay that has diverged ends here.
        endpoint.flush();
        let (attempt, pauses) = (endpoint.mailbox.attempt(), endpoint.mailbox.pauses());
        let now = Stamp { attempt, incarnation: endpoint.incarnations, pauses };
        self.known.borrow_mut().advance(now);
        let is_live = recalled.is_none();
        let mut outcome = recalled.unwrap_or_else(|| {
            endpoint.mailbox.set_file_thread(system::real_thread_id());
            begun.into_iter().for_each(system::note_begun);
            let outcome = act();
            endpoint.mailbox.set_file_thread(0);
            let (mut outcome, number) = match outcome {
                Ok(outcome) => (outcome, 0),
                Err(error) => (Vec::new(), error.raw_os_error().unwrap_or(libc::EIO)),
            };
            outcome.push(number as u8);
            let is_news = file_call != FileCall::Write || number != 0;
            endpoint.engine.determinant_log.log_file(call, &outcome, is_news);
            outcome
        });
        endpoint.flush();
        endpoint.safe_point();
        drop(endpoint);
        match outcome.pop() {
            Some(REPLACED) => {
                let path = self.path.display();
                fail!(Io, "{path} has been removed or renamed while it is open: close it first")
            }
            Some(number @ 1..) => Err(error_of(&self.path, number.into())),
            _ => Ok((outcome, is_live)),
        }
    }

    /// NFS remembers that a name was absent until its directory is opened, though another host has made it.
    fn forget_absence(&self) {
        let _ = self.path.parent().map(File::open);
    }

    /// Returns whether no earlier incarnation can have acted on the answer.
    fn check_exists(&self, wanted: bool) -> Result<impl Fn() -> bool> {
        let incarnation = self.mpi.endpoint().incarnations;
        let (exists, is_live) = self.observe(FileCall::Exists, &[], || {
            self.forget_absence();
            Ok(vec![fs::symlink_metadata(&self.path).is_ok().into()])
        })?;
        if exists != [u8::from(wanted)] {
            return Err(error_of(&self.path, if wanted { libc::ENOENT } else { libc::EEXIST }));
        }
        Ok(move || is_live && self.mpi.endpoint().incarnations == incarnation)
    }

    /// As [`Self::open`], for one read or write.
    fn open_for_access(&self, writes: bool) -> io::Result<(File, u64)> {
        let unwatched = self.known.borrow_mut().open_unwatched(&self.path, writes);
        unwatched.map_or_else(|| self.open(!writes, writes), Ok)
    }

    /// Opens the file, checks that it has not been replaced, and also returns its length.
    fn open(&self, reads: bool, writes: bool) -> io::Result<(File, u64)> {
        let open = || OpenOptions::new().read(reads).write(writes).open(&self.path);
        let opened = open().or_else(|_| {
            self.forget_absence();
            open()
        });
        let found = opened.and_then(|file| Ok((file.metadata()?, file)));
        let number = match found {
            Ok((facts, _)) if facts.is_dir() => libc::EISDIR,
            Ok((facts, file)) if self.known.borrow_mut().recognises(&file, &facts) => {
                return Ok((file, facts.len()));
            }
            Err(error) if !self.is_open.get() || error.kind() != ErrorKind::NotFound => {
                return Err(error);
            }
            _ => REPLACED.into(),
        };
        Err(io::Error::from_raw_os_error(number))
    }
}

impl Storage for Disk {
    /// Looks first, and logs that, so that an incarnation which follows one that died just after creating
    /// the file does not take it for another's.
    fn create(&self, is_exclusive: bool) -> Result {
        let is_first_try = is_exclusive.then(|| self.check_exists(false)).transpose()?;
        if is_exclusive {
            self.mpi.endpoint().await_causes();
        }
        let must_be_new = is_first_try.is_some_and(|is_first_try| is_first_try());
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(false).create_new(must_be_new);
        let create = || options.open(&self.path).map(|_| Vec::new());
        self.observe(FileCall::Create, &[], create).map(drop)
    }

    /// Looks first, and logs that, so that an incarnation which follows one that died just after deleting
    /// the file does not report it missing.
    fn delete(&self) -> Result {
        self.check_exists(true).map(drop)?;
        let delete = || match fs::remove_file(&self.path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(Vec::new()),
        };
        self.observe(FileCall::Delete, &[], delete).map(drop)
    }

    /// Checks that the file can be used in this way, and returns its size.
    fn begin(&self, reads: bool, writes: bool) -> Result<u64> {
        let look = || {
            let (file, _) = self.open(reads, writes)?;
            let description = self.known.borrow_mut().describe(&file, &file.metadata()?);
            Ok(bytemuck::bytes_of(&description).to_vec())
        };
        let (found, is_live) = self.observe(FileCall::Open, &[], look)?;
        let description @ [_, _, size, ..] = bytemuck::pod_read_unaligned::<Description>(&found);
        if !is_live && writes {
            self.known.borrow_mut().recall(description);
        }
        self.is_open.set(true);
        Ok(size)
    }

    fn size(&self) -> Result<u64> {
        let size = || {
            let (_, len) = self.open(true, false).or_else(|_| self.open(false, true))?;
            Ok(len.to_ne_bytes().into())
        };
        Ok(bytemuck::pod_read_unaligned(&self.observe(FileCall::Size, &[], size)?.0))
    }

    fn resize(&self, size: u64, may_shrink: bool) -> Result {
        let resize = || {
            let (file, len) = self.open(false, true)?;
            if may_shrink || len < size {
                file.set_len(size)?;
            }
            if !may_shrink {
                system::reserve(&file, size)?;
            }
            Ok(Vec::new())
        };
        self.observe(FileCall::Resize, &[(size, 0)], resize).map(drop)
    }

    /// Reads the runs, and stops short at the end of the file.
    fn read(&self, runs: &[Run], is_atomic: bool) -> Result<Vec<u8>> {
        let read = || {
            let ((file, _), mut done) = (self.open_for_access(false)?, 0);
            if is_atomic {
                file.lock_shared()?;
            } else if let (Some(first), false) =
                (runs.first(), self.known.borrow_mut().is_local(&file))
            {
                system::lock_byte(&file, first.0, false);
            }
            let mut bytes = zeroed(runs.iter().map(|run| run.1).sum())
                .map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))?;
            'runs: for &(start, len) in runs {
                let (first, end) = (done, done + len);
                while done < end {
                    match file.read_at(&mut bytes[done..end], start + (done - first) as u64) {
                        Ok(0) => break 'runs,
                        Err(error) if error.kind() == ErrorKind::Interrupted => {}
                        more => done += more?,
                    }
                }
            }
            bytes.truncate(done);
            Ok(bytes)
        };
        Ok(self.observe(FileCall::Read, runs, read)?.0)
    }

    fn write(&self, runs: &[Run], data: &[u8], is_atomic: bool) -> Result {
        let mut bytes = data;
        let write = || {
            let (file, file_len) = self.open_for_access(true)?;
            let is_remote = !self.known.borrow_mut().is_local(&file);
            if is_atomic {
                file.lock()?;
            } else if let (Some(first), true) = (runs.first(), is_remote) {
                system::lock_byte(&file, first.0, true);
            }
            for &(start, len) in runs {
                match is_remote {
                    true => file.write_all_at(&bytes[..len], start)?,
                    false => {
                        self.known.borrow_mut().write(&file, file_len, &bytes[..len], start)?
                    }
                }
                bytes = &bytes[len..];
            }
            // A replay does not write the data again, so they must not vanish with this machine's cache.
            if is_remote {
                file.sync_data()?;
            }
            Ok(Vec::new())
        };
        self.observe_with(data, FileCall::Write, runs, write).map(drop)
    }

    fn sync(&self) -> Result {
        let sync = || self.open(false, true)?.0.sync_all().map(|()| Vec::new());
        self.observe(FileCall::Sync, &[], sync).map(drop)
    }
}
