//! Finding the file behind a descriptor that is written to. Writes come in runs, and to open entries of
//! `/proc` for each would cost more than all else, so those stay open while a run lasts.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use cmde_rollback::{FileId, Found};
use cmde_syscalls::{Caller, Opening, OpeningSource};
use nix::libc;
use rustix::fs::{AtFlags, StatxFlags};

/// At this many descriptors, they are forgotten.
const MOST: usize = 16;

/// A regular file that has a name.
pub struct Open {
    pub file: Arc<File>,
    pub id: FileId,
    pub len: u64,
    pub opening: Opening,
}

/// What a descriptor's number has stood for.
struct Known {
    /// While this is open, its inode's number goes to no other file.
    file: Arc<File>,
    /// `None` for a pipe, a socket or a device.
    id: Option<FileId>,
    source: OpeningSource,
    mark: Mark,
}

/// How to see that the number stands for it still.
enum Mark {
    /// As in [`Opening`], which has to be read anyway.
    Listed([u64; 2]),
    /// By the device and the inode, where that is ambiguous or Linux is older than 5.14.
    Inode([u64; 2]),
}

#[derive(Clone, Copy, PartialEq)]
enum System {
    Plain,
    /// Two files of one mount may have one inode number.
    Layered,
    /// NFS renames a file that is removed while it is open, and its directory then stays.
    Remote,
}

#[derive(Default)]
pub struct Run {
    files: HashMap<(Caller, i32), Known>,
    /// By mount, since to ask a remote one takes long.
    systems: HashMap<u64, System>,
}

impl System {
    fn of(file: &File) -> Self {
        match rustix::fs::fstatfs(file).map(|system| system.f_type) {
            Ok(libc::BTRFS_SUPER_MAGIC | libc::OVERLAYFS_SUPER_MAGIC) | Err(_) => Self::Layered,
            _ if cmde_rollback::is_remote(file) => Self::Remote,
            _ => Self::Plain,
        }
    }
}

fn inode(status: Metadata) -> [u64; 2] {
    [status.dev(), status.ino()]
}

impl Open {
    fn of(file: &Arc<File>, id: Option<FileId>, opening: Opening) -> io::Result<Option<Self>> {
        let Some(id) = id else { return Ok(None) };
        let wanted = StatxFlags::NLINK | StatxFlags::SIZE;
        let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, wanted)?;
        let (file, len) = (file.clone(), status.stx_size);
        Ok((status.stx_nlink > 0).then_some(Open { file, id, len, opening }))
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
}

impl Run {
    pub fn is_under_way(&self) -> bool {
        !self.files.is_empty()
    }

    /// A file that is removed meanwhile keeps its room until then.
    pub fn end(&mut self) {
        self.files.clear();
    }

    pub fn file(&mut self, caller: Caller, descriptor: i32) -> io::Result<Option<Open>> {
        if let Some(known) = self.files.get(&(caller, descriptor))
            && let Some(opening) = known.opening(caller, descriptor)
        {
            return Open::of(&known.file, known.id, opening);
        }
        self.files.remove(&(caller, descriptor));
        if self.files.len() == MOST {
            self.end();
        }
        let (file, source) = (caller.file(descriptor)?, caller.opening_source(descriptor)?);
        let (id, opening) = (Found::of(&file)?.id(), source.read()?);
        let mount = opening.inode.map(|[mount, _]| mount);
        let system = match mount.and_then(|mount| self.systems.get(&mount)) {
            Some(&system) => system,
            None => System::of(&file),
        };
        self.systems.extend(mount.map(|mount| (mount, system)));
        let file = Arc::new(file);
        let open = Open::of(&file, id, opening);
        let mark = match (system, opening.inode) {
            (System::Remote, _) => return open,
            (System::Plain, Some(listed)) => Mark::Listed(listed),
            _ => Mark::Inode(inode(file.metadata()?)),
        };
        self.files.insert((caller, descriptor), Known { file, id, source, mark });
        open
    }
}
