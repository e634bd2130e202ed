//! Finding the file behind a descriptor that is written to. Writes come in runs, and to open entries of
//! `/proc` for each would cost more than all else, so those stay open while a run lasts.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use cmde_file_undo::{FileId, Found, Storage, Target};
use cmde_syscalls::{Caller, Opening, OpeningSource};
use nix::libc;
use rustix::fs::{AtFlags, StatxFlags};

use crate::journal::Journal;

/// At this many descriptors, they are forgotten.
const MOST: usize = 16;

/// A regular file that a call is about to change.
#[derive(Clone)]
pub struct Written {
    pub file: Arc<File>,
    pub id: FileId,
    pub len: u64,
    /// `None` if the file has lost the name that it was opened by.
    pub path: Option<Arc<Path>>,
}

/// What a descriptor's number has stood for.
struct Known {
    /// While this is open, its inode's number goes to no other file.
    _file: Arc<File>,
    /// `None` for a pipe, a socket, a device, or a file that the journal does not follow.
    followed: Option<Written>,
    source: OpeningSource,
    mark: Mark,
    is_a_pipe: bool,
}

/// How to see that the number stands for the same file still.
enum Mark {
    /// As in [`Opening`], which has to be read anyway.
    Listed([u64; 2]),
    /// By the device and the inode, where that is ambiguous or Linux is older than 5.14.
    Inode([u64; 2]),
}

#[derive(Default)]
pub struct Descriptors {
    known: HashMap<(Caller, i32), Known>,
    /// The journal's interval in which their paths were read.
    interval: u64,
    /// By mount, since to ask a remote one takes long.
    storages: HashMap<u64, Storage>,
}

fn inode(status: Metadata) -> [u64; 2] {
    [status.dev(), status.ino()]
}

impl Written {
    pub fn target(&self) -> Target<'_> {
        Target { file: &self.file, id: self.id, len: self.len, path: self.path.as_deref() }
    }
}

impl Known {
    /// `None` if the number stands for something else now, or its thread has ended.
    fn opening(&self, caller: Caller, descriptor: i32) -> Option<Opening> {
        self.source.read().ok().filter(|opening| match self.mark {
            Mark::Listed(listed) => opening.inode == Some(listed),
            Mark::Inode(known) => {
                let place = caller.path(format_args!("fd/{descriptor}"));
                place.metadata().is_ok_and(|status| inode(status) == known)
            }
        })
    }

    /// With the file's present length, if it has a name and is open for writing.
    fn written(&self, opening: Opening) -> io::Result<Option<(Written, Opening)>> {
        let access = opening.flags & (libc::O_ACCMODE | libc::O_PATH);
        let (Some(written), libc::O_WRONLY | libc::O_RDWR) = (&self.followed, access) else {
            return Ok(None);
        };
        let wanted = StatxFlags::NLINK | StatxFlags::SIZE;
        let status = rustix::fs::statx(&written.file, "", AtFlags::EMPTY_PATH, wanted)?;
        let written = Written { len: status.stx_size, ..written.clone() };
        Ok((status.stx_nlink > 0).then_some((written, opening)))
    }
}

impl Descriptors {
    /// A run of writes to pipes needs no end, and so no timer.
    pub fn has_a_run(&self) -> bool {
        self.known.values().any(|known| !known.is_a_pipe)
    }

    /// A file that is removed meanwhile keeps its room until then.
    pub fn end_run(&mut self) {
        self.known.clear();
    }

    /// `None` unless the descriptor is open for writing a file that the journal follows.
    pub fn written(
        &mut self,
        caller: Caller,
        descriptor: i32,
        journal: &Journal,
    ) -> io::Result<Option<(Written, Opening)>> {
        if std::mem::replace(&mut self.interval, journal.interval()) != self.interval {
            self.end_run();
        }
        if let Some(known) = self.known.get(&(caller, descriptor))
            && let Some(opening) = known.opening(caller, descriptor)
        {
            return known.written(opening);
        }
        self.known.remove(&(caller, descriptor));
        if self.known.len() == MOST {
            self.end_run();
        }
        let (file, source) = (caller.file(descriptor)?, caller.opening_source(descriptor)?);
        let (file, opening) = (Arc::new(file), source.read()?);
        let storage = match opening.inode {
            Some([mount, _]) => *self.storages.entry(mount).or_insert_with(|| Storage::of(&file)),
            None => Storage::of(&file),
        };
        let status = file.metadata()?;
        let is_a_pipe = status.file_type().is_fifo();
        let mark = match opening.inode.filter(|_| storage != Storage::Layered) {
            Some(listed) => Mark::Listed(listed),
            None => Mark::Inode(inode(status)),
        };
        let followed = followed(caller, descriptor, &file, journal)?;
        let known = Known { _file: file, followed, source, mark, is_a_pipe };
        let written = known.written(opening);
        // NFS renames a file that is removed while it is open, and its directory then stays.
        if !storage.is_remote() {
            self.known.insert((caller, descriptor), known);
        }
        written
    }
}

fn followed(
    caller: Caller,
    descriptor: i32,
    file: &Arc<File>,
    journal: &Journal,
) -> io::Result<Option<Written>> {
    let found = Found::of(file)?;
    let Some(id) = found.id() else { return Ok(None) };
    let inside = fs::read_link(caller.path(format_args!("fd/{descriptor}")))?;
    Ok(caller.outside(&inside).filter(|path| journal.follows(path)).map(|path| {
        let path = (!cmde_snapshot::is_removed(path.as_ref())).then(|| path.into());
        Written { file: file.clone(), id, len: found.len, path }
    }))
}
