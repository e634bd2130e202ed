//! The watches of an inotify instance, as an image describes them.

use std::ffi::OsString;
use std::fs::{DirEntry, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// The most entries of a directory that a stamp covers one by one.
const LISTED_ENTRIES: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InotifyWatch {
    pub number: i32,
    pub mask: u32,
    pub path: OsString,
    /// See [`stamp`]. It is `None` in the images of older releases.
    pub stamp: Option<u64>,
}

/// Whether an instance with these masks gets no event when a directory is listed.
pub fn ignores_readers(mut masks: impl Iterator<Item = u32>) -> bool {
    masks.all(|mask| mask & (libc::IN_OPEN | libc::IN_ACCESS | libc::IN_CLOSE_NOWRITE) == 0)
}

/// A hash of what is watched, by which a restore sees that events have been missed. A directory is
/// known by its entries if it `may_be_listed`, since undoing the rank's own changes alters its time.
pub fn stamp(place: &Path, file: &Metadata, mask: u32, may_be_listed: bool) -> u64 {
    const WRITES: u32 = libc::IN_MODIFY | libc::IN_CLOSE_WRITE;
    const REPLACED: u32 = libc::IN_DELETE_SELF | libc::IN_MOVE_SELF;
    const NAMES: u32 = libc::IN_CREATE | libc::IN_DELETE | libc::IN_MOVE;
    if mask & if file.is_dir() { NAMES | WRITES } else { REPLACED | WRITES } == 0 {
        return 0;
    } else if file.is_dir()
        && may_be_listed
        && let Ok(entries) = place.read_dir()
    {
        let entries = Vec::from_iter(entries.flatten().take(LISTED_ENTRIES + 1));
        let hash = |entry: &DirEntry| {
            let written = (mask & WRITES != 0).then(|| entry.metadata().ok()).flatten();
            xxh3_64_with_seed(
                entry.file_name().as_bytes(),
                written.filter(|it| it.is_file()).map_or(0, |it| version(&it)),
            )
        };
        if entries.len() <= LISTED_ENTRIES {
            // A sum, since the order of entries is not kept.
            return entries.iter().map(hash).fold(0, u64::wrapping_add);
        }
    }
    version(file)
}

fn version(file: &Metadata) -> u64 {
    xxh3_64(bytemuck::bytes_of(&[file.len() as i64, file.mtime(), file.mtime_nsec()]))
}
