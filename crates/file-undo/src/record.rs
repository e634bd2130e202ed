//! What an undo log holds. Each record is written before what it tells of, which may then fail or
//! never happen. Paths are absolute, with no symbolic link among their directories.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::attributes::{Aspect, Attributes};
use crate::claim::Use;
use crate::claims::Key;
use crate::traces::Occupants;
use crate::{FileId, Found, Kind, Point, identity, system};

/// So much of an append is kept, to search for it by.
const HEAD_BYTES: usize = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// A lone replay does not repeat these, so they are undone only when all ranks go back.
    pub is_of_mpi_io: bool,
    pub record: Record,
}

/// An `order` is a version from the object's claim. Of several ranks' records, the lowest is the oldest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    /// What was under a name, before the first change to it. If it `is_carried`, another rank's undo
    /// needs that file.
    Name {
        path: OsString,
        order: u64,
        was: Was,
        is_carried: bool,
    },
    /// This of a file or a directory is about to change.
    Attribute {
        id: FileId,
        order: u64,
        aspect: Aspect,
        before: Attributes,
    },
    /// The file is about to lose a name, and has been put among those that are kept.
    Kept(FileId),
    /// The file that is kept has other names too.
    Linked(FileId),
    /// The file has lost its last name. This alone is written afterwards.
    Removed(FileId),
    /// The file before the first change to its contents. It may have no name.
    File {
        id: FileId,
        path: Option<OsString>,
        order: u64,
        len: u64,
        modified: Option<(i64, i64)>,
    },
    /// These bytes of the file are at `offset` among those held in the interval numbered `interval`.
    Held {
        id: FileId,
        order: u64,
        range: Range<u64>,
        interval: u64,
        offset: u64,
    },
    /// Records of [`Record::Wrote`] follow, which may be lost with the machine. MPI-IO's may also be
    /// in [`crate::unwatched`].
    Overwrites(FileId),
    Wrote(FileId, Range<u64>),
    Mapped(FileId),
    /// An undo has left bytes of the rank's in the file from here on, which it has yet to write again.
    LeftFrom(FileId, u64),
    Truncated(FileId, u64),
    Appended(FileId, Append),
    /// For each page of these bytes, its checksums before and after a write. None if they are not known.
    Put(FileId, Range<u64>, Vec<[u32; 2]>),
    /// What the rank leaves under this name.
    Leaves(OsString, Occupants),
    /// Another program has changed what the rank had left there in the interval numbered `since`.
    Disturbed {
        path: OsString,
        since: u64,
    },
    /// Why something that the rank has done cannot be undone.
    Unfollowed(String),

    Used {
        key: Key,
        usage: Use,
        version: u64,
        path: OsString,
    },
    /// How many MPI requests the rank had made by one of its calls.
    Progress(u64),
    /// The holds of this interval have been given up.
    Released,
    /// Why the rank cannot go back alone.
    NotAlone(String),
    /// The answer to the nth call of a kind, for a replay to get too.
    Answer {
        key: Key,
        number: u64,
        bytes: Vec<u8>,
    },
    /// What a script found under a name.
    Seen(OsString, Glance),
    Read(Read),
    /// What a script found in a directory.
    Listed(OsString, Glance),
    /// The script has asked for the step with this ticket.
    Stepped(u64),
    /// The script changes a file while a step runs, which may act on that.
    ChangedBesideStep,
    /// Every record of this interval has reached the file system.
    Sealed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Was {
    Absent,
    File {
        id: FileId,
        attributes: Attributes,
    },
    /// With what [`identity::of`] says of it.
    Directory(FileId, Attributes),
    Link(OsString),
    Pipe {
        mode: u32,
    },
    /// A device or a socket, which is not made again.
    Other,
}

impl Was {
    pub fn of(path: &Path, found: Option<Found>) -> io::Result<Self> {
        let Some(found @ Found { kind, mode, .. }) = found else { return Ok(Self::Absent) };
        Ok(match kind {
            Kind::File(id) => Self::File { id, attributes: Attributes::of(path, found) },
            Kind::Directory => {
                let id = FileId(identity::of(path)?.unwrap_or(0));
                Self::Directory(id, Attributes::of(path, found))
            }
            Kind::Link => Self::Link(fs::read_link(path)?.into()),
            Kind::Pipe => Self::Pipe { mode },
            Kind::Other => Self::Other,
        })
    }

    pub fn id(&self) -> Option<FileId> {
        if let Self::File { id, .. } = *self { Some(id) } else { None }
    }
}

/// Enough to tell whether what is under a name has changed: a file's length and time, or a link's target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Glance(Option<(u64, i64, i64)>);

impl Glance {
    pub fn at(path: &Path) -> Self {
        Self(fs::symlink_metadata(path).ok().map(|found| match found.file_type() {
            kind if kind.is_file() => (found.len(), found.mtime(), found.mtime_nsec()),
            kind if kind.is_symlink() => {
                let target = fs::read_link(path).unwrap_or_default();
                (xxh3_64(target.as_os_str().as_encoded_bytes()), 0, 0)
            }
            _ => Default::default(),
        }))
    }

    pub const ABSENT: Self = Self(None);

    /// Of the names in a directory, but for those that are hidden.
    pub fn of_listing(directory: &Path, is_hidden: impl Fn(&Path) -> bool) -> Self {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let paths = entries.map(|entry| entry.path()).filter(|path| !is_hidden(path));
        let hashes = paths.map(|path| xxh3_64(path.as_os_str().as_encoded_bytes()));
        Self(Some((hashes.fold(0, u64::wrapping_add), 0, 0)))
    }

    /// For a file whose time an undo has changed.
    pub fn has_the_length_of(&self, other: &Self) -> bool {
        self.0.map(|(len, ..)| len) == other.0.map(|(len, ..)| len)
    }
}

/// A script may have read a regular file, or learnt its length.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Read {
    pub path: OsString,
    /// `None` if the call makes the file.
    pub id: Option<FileId>,
    pub len: u64,
    /// Whether appends that a replay has yet to make are hidden from such a call.
    pub hides_appends: bool,
}

/// Another writer's bytes may land first, so an append is known by its contents.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Append {
    /// The file's length just before.
    pub after: u64,
    pub len: u64,
    pub checksum: u32,
    pub head: Vec<u8>,
    /// The length that the program may have seen, and decided by.
    pub seen: u64,
}

/// The bytes of a write, as far as an [`Append`] knows them.
#[derive(Default)]
pub struct Digest {
    pub(crate) len: u64,
    pub(crate) hasher: crc32fast::Hasher,
    head: Vec<u8>,
}

impl Digest {
    pub fn add(&mut self, bytes: &[u8]) {
        self.len += bytes.len() as u64;
        self.hasher.update(bytes);
        self.head.extend(bytes.iter().take(HEAD_BYTES - self.head.len()));
    }
}

impl Append {
    pub fn of(digest: &Digest, after: u64, seen: u64) -> Self {
        let (checksum, head) = (digest.hasher.clone().finalize(), digest.head.clone());
        Self { after, len: digest.len, checksum, head, seen }
    }

    /// For bytes that are in the file.
    pub fn at(file: &File, range: Range<u64>, seen: u64) -> io::Result<Self> {
        let head = system::read(file, range.start..range.end.min(range.start + HEAD_BYTES as u64))?;
        let checksum = system::checksum(file, range.clone())?;
        Ok(Self { after: range.start, len: range.end - range.start, checksum, head, seen })
    }

    /// Where it is if nobody came between.
    pub fn range(&self) -> Range<u64> {
        self.after..self.after + self.len
    }
}

/// An append that is in its file already, and that a replay has yet to make.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pending {
    pub range: Range<u64>,
    pub seen: u64,
}

/// What an undo has left in place, because others' bytes are in it or may be on their way.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Left {
    /// The names that should be absent, each with the version of its claim.
    pub names: BTreeMap<OsString, u64>,
    /// By rank.
    pub files: BTreeMap<(u32, FileId), LeftFile>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LeftFile {
    pub path: OsString,
    pub appends: Vec<Pending>,
    /// What the rank had written at an offset, and which is zeros now.
    pub blanks: Vec<Range<u64>>,
}

/// A file that a rank has open or mapped at an image.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenFile {
    pub path: OsString,
    pub reads: bool,
    /// The part that is mapped for writing.
    pub mapped: Option<Range<u64>>,
}

/// The first thing in a log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Header {
    /// A new image's, or the one that an incarnation begins from.
    pub point: Point,
    pub stamp: u64,
    /// The number of the last log that has been merged into this one.
    pub through: u64,
    pub boot: u64,
    pub at_ms: u64,
    pub open: Vec<OpenFile>,
    /// How many answers of each kind the rank has had.
    pub answered: BTreeMap<Key, u64>,
    /// As in [`Left`].
    pub absent: BTreeMap<OsString, u64>,
    /// The names that the replay must change again, since other ranks have listed them.
    pub owed: BTreeSet<OsString>,
    /// How many MPI requests the rank has made, and how many its replay has to get beyond.
    pub progress: u64,
    pub replays_to: Option<u64>,
    /// The tickets of a script's steps that may be running.
    pub running_steps: BTreeSet<u64>,
}
