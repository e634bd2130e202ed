//! What stands at a path, and how a file is known under any name and on any host.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::system;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileId(pub(crate) u64);

impl FileId {
    /// The low bits of a token, which say nothing of the file.
    pub(crate) const SPARE_BITS: u64 = (1 << 20) - 1;

    /// Of the regular file at this path, if there is one.
    pub(crate) fn at(path: &Path) -> io::Result<Option<Self>> {
        Ok(Found::at(path)?.and_then(|found| found.id()))
    }

    /// Stands for the file in libmp. It is neither zero, nor negative as a call's result.
    pub(crate) fn token(self) -> u64 {
        (self.0 >> 1 | 1 << 62) & !Self::SPARE_BITS
    }
}

impl std::fmt::Display for FileId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    File(FileId),
    Directory,
    Link,
    Pipe,
    /// A device or a socket.
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub kind: Kind,
    pub len: u64,
    pub mode: u32,
    /// The user and the group.
    pub owners: (u32, u32),
    pub links: u32,
}

/// The way to open again what a descriptor leads to.
pub(crate) fn place_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// By `O_PATH`, and never through a symbolic link at its end. `None` if nothing can be reached there.
pub(crate) fn reach(path: &Path) -> io::Result<Option<File>> {
    match rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Ok(file) => Ok(Some(file.into())),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP | Errno::NAMETOOLONG) => {
            Ok(None)
        }
        Err(errno) => Err(errno.into()),
    }
}

/// Tells what is at a path from all else that has been there. For a regular file it is its id.
pub(crate) fn of(path: &Path) -> io::Result<Option<u64>> {
    let Some(file) = reach(path)? else { return Ok(None) };
    let inode = rustix::fs::statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::INO)?.stx_ino;
    Ok(Some(identity(&file, inode)))
}

fn identity(file: impl AsFd, inode: u64) -> u64 {
    system::handle(&file).unwrap_or_else(|| xxh3_64(&inode.to_le_bytes()))
}

impl Found {
    /// It does not ask for times, for which NFS would first flush the file.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let wanted = StatxFlags::TYPE | StatxFlags::MODE | StatxFlags::NLINK | StatxFlags::SIZE;
        let wanted = wanted | StatxFlags::INO | StatxFlags::UID | StatxFlags::GID;
        let status = rustix::fs::statx(&file, "", AtFlags::EMPTY_PATH, wanted)?;
        let kind = match FileType::from_raw_mode(status.stx_mode.into()) {
            FileType::RegularFile => Kind::File(FileId(identity(&file, status.stx_ino))),
            FileType::Directory => Kind::Directory,
            FileType::Symlink => Kind::Link,
            FileType::Fifo => Kind::Pipe,
            _ => Kind::Other,
        };
        let mode = u32::from(status.stx_mode) & 0o7777;
        let owners = (status.stx_uid, status.stx_gid);
        Ok(Self { kind, len: status.stx_size, mode, owners, links: status.stx_nlink })
    }

    pub fn at(path: &Path) -> io::Result<Option<Self>> {
        reach(path)?.map(Self::of).transpose()
    }

    /// For a path from a record: nothing is there if a symbolic link has taken a directory's place.
    pub(crate) fn in_place(path: &Path) -> io::Result<Option<Self>> {
        if path.ancestors().skip(1).any(Path::is_symlink) { Ok(None) } else { Self::at(path) }
    }

    pub fn id(&self) -> Option<FileId> {
        if let Kind::File(id) = self.kind { Some(id) } else { None }
    }
}
