//! A job's stored output, as those who read it see it.
//!
//! Each byte has an *offset*, which is never given again. A rollback *withdraws* the output after
//! its savepoint, and so leaves a gap in the offsets. *Lengths* count only the bytes that stand.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::JobId;
use crate::terminal::Stream;

/// If set, output passes to a pipe or a script at once, and does not wait for a savepoint.
pub const UNBUFFERED_VARIABLE: &str = "CMDE_UNBUFFERED";

/// After it has answered a page, an executor is the files' only scribe for this long.
pub const LEASE_MS: u64 = 1_000;

/// Of standard output, and of standard error.
pub type Lengths = [u64; 2];

/// A place in a job's output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputMark {
    pub offset: u64,
    pub lengths: Lengths,
}

impl OutputMark {
    pub fn bytes(&self) -> u64 {
        self.lengths[0] + self.lengths[1]
    }
}

/// What has become of the output that a follower already has. It applies before its update's text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    /// How many rollbacks have withdrawn output.
    pub rollbacks: u64,
    /// Only so much of what the follower has taken still stands.
    pub withdrawn_to: Option<Lengths>,
    /// The update's text begins here, because what came before is no longer stored.
    pub dropped_to: Option<Lengths>,
    /// So much need not be held back any longer.
    pub released: Lengths,
}

/// Where a job's own bytes are, in a file that others may append to as well.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Appended {
    /// How many of them stand, and the extents of the newest of those.
    pub length: u64,
    pub standing: VecDeque<Range<u64>>,
    /// The extents that could not be cut off, and have to be printed again as they are.
    pub withdrawn: VecDeque<Range<u64>>,
    /// The place and the CRC-32 of the job's last few bytes.
    pub seal: Option<(Range<u64>, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileVersion {
    pub length: u64,
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputFile {
    pub appended: Appended,
    /// As the last page left it.
    pub seen: Option<FileVersion>,
}

/// How much of a job's stored output is in the files of `-o` and `-e`, and where.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bookmark {
    /// What the files held before the job has been removed.
    pub is_open: bool,
    pub offset: u64,
    /// As in [`Revision`]: those that the files have followed.
    pub rollbacks: u64,
    pub files: [OutputFile; 2],
    /// The last page has been written.
    pub is_whole: bool,
}

impl Bookmark {
    /// Whether someone else is known to have written to the files.
    pub fn is_shared(&self) -> bool {
        let is_longer = |file: &OutputFile| {
            file.seen.is_some_and(|version| version.length > file.appended.length)
        };
        self.is_open && self.files.iter().any(is_longer)
    }
}

/// One change to a job's files, for an executor to make.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page {
    pub job: JobId,
    pub serial: u64,
    pub paths: [OsString; 2],
    pub bookmark: Bookmark,
    pub task: PageTask,
    /// The files keep what they held before the job.
    pub appends: bool,
    /// What follows the bookmark, and the offset after that.
    pub output: Vec<(Stream, Bytes)>,
    pub next_offset: u64,
    /// When this executor answered the page before, by its own clock.
    pub lease_from_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PageTask {
    /// Make the files, and empty those that have not changed since the last page saw them.
    Open,
    Append {
        is_last: bool,
    },
    /// A page that was to append this output has not been answered: see how far it got.
    Find,
    Withdraw {
        to: OutputMark,
        rollbacks: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PageError {
    /// The file's name and the cause, which may pass.
    Failed(String),
    /// The file with this name has withdrawn output that cannot be cut off.
    Contradicted(String),
}
