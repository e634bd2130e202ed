//! What stands at a path.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const SAMPLE_BYTES: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    Absent,
    Directory {
        mode: u32,
    },
    Link(OsString),
    File {
        len: u64,
        mode: u32,
        inode: u64,
        sample: u64,
    },
    /// A device, a named pipe, a socket, or a file that may not be read. It is left alone.
    Other,
}

/// Enough to tell whether a file has been written since: its length and the time of that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Glance(Option<(u64, i64, i64)>);

impl Glance {
    pub fn at(path: &Path) -> Self {
        Self(fs::metadata(path).ok().map(|file| (file.len(), file.mtime(), file.mtime_nsec())))
    }
}

/// Whether a link has taken the place of one of its directories.
pub fn is_diverted(path: &Path) -> bool {
    path.ancestors().skip(1).any(Path::is_symlink)
}

impl State {
    /// Never what a link among its directories leads to.
    pub fn in_place(path: &Path) -> io::Result<Self> {
        if is_diverted(path) { Ok(Self::Absent) } else { Self::of(path) }
    }

    pub fn of(path: &Path) -> io::Result<Self> {
        let metadata = match fs::symlink_metadata(path) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                return Ok(Self::Absent);
            }
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EACCES | libc::ENAMETOOLONG | libc::ELOOP)
                ) =>
            {
                return Ok(Self::Other);
            }
            metadata => metadata?,
        };
        let (len, mode) = (metadata.len(), metadata.mode() & 0o7777);
        Ok(match metadata.file_type() {
            kind if kind.is_dir() => Self::Directory { mode },
            kind if kind.is_symlink() => Self::Link(fs::read_link(path)?.into()),
            kind if kind.is_file() => match File::open(path) {
                Ok(file) => Self::File {
                    len,
                    mode,
                    inode: metadata.ino(),
                    sample: sample(len, |range| read(&file, range))?,
                },
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Self::Other,
                Err(error) => return Err(error),
            },
            _ => Self::Other,
        })
    }

    /// As far as can be told without reading all of a file.
    pub fn looks_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { sample, .. }, Self::File { sample: other, .. }) => sample == other,
            _ => self == other,
        }
    }
}

/// A hash of a file's length and its two ends.
pub fn sample(
    len: u64,
    mut read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
) -> io::Result<u64> {
    let ends = [read(0..len.min(SAMPLE_BYTES))?, read(len.saturating_sub(SAMPLE_BYTES)..len)?];
    Ok(xxh3_64_with_seed(&ends.concat(), len))
}

/// With zeros for what lies past the end.
pub fn read(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; (range.end - range.start) as usize], 0);
    while filled < bytes.len() {
        match file.read_at(&mut bytes[filled..], range.start + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    Ok(bytes)
}

/// Blocks of zeros are skipped if `to` is known to be blank there, so that a sparse file stays so.
pub fn copy(
    from: &File,
    range: Range<u64>,
    to: &File,
    offset: u64,
    is_blank: bool,
) -> io::Result<()> {
    const BLOCK_BYTES: u64 = 1 << 20;
    for start in range.clone().step_by(BLOCK_BYTES as usize) {
        let block = read(from, start..range.end.min(start + BLOCK_BYTES))?;
        if !is_blank || block.iter().any(|&byte| byte != 0) {
            to.write_all_at(&block, offset + (start - range.start))?;
        }
    }
    Ok(())
}
