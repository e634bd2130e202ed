//! Takes the files that a job has changed back to how they were at an image.
//!
//! Before each call of a rank that uses a file, its [`Recorder`] writes *records* to the undo log of
//! the current *interval*, which began at the last image. *Claims* say which other ranks use the same
//! names and files. [`Recorder::take_over`] undoes all since an image, if the rank may go back alone.
//!
//! ```text
//! BASE/mapped/FILE-JOB          that job has had the file mapped for writing
//! BASE/JOB/attempt              the newest attempt, for which all ranks have been taken back
//! BASE/JOB/left                 what that undo had to leave in place
//! BASE/JOB/claims               who has used each name, listing and file
//! BASE/JOB/behind/RANK-STAMP    what a replay has yet to make again, or may read again
//! BASE/JOB/RANK/log-NUMBER      the records of one interval, or of several that were merged
//! BASE/JOB/RANK/held-NUMBER     the bytes that were overwritten in it
//! BASE/JOB/RANK/kept-FILE       a file that has been removed: a hard link, or else a copy
//! BASE/JOB/RANK/aliases         the files that an undo has replaced by copies
//! BASE/JOB/RANK/begun-STAMP    the changes that that incarnation has begun through MPI-IO
//! BASE/JOB/RANK/alive-STAMP     locked while a process of that incarnation is left; not empty once it is fenced
//! ```

mod attributes;
mod begun;
mod behind;
pub mod claim;
mod claims;
mod compaction;
mod identity;
mod log;
mod place;
mod plan;
mod record;
mod recorder;
mod steps;
mod system;
mod take_over;
mod traces;
mod undo;
mod unwatched;
mod version_1;
mod write_behind;

use std::io;

pub use attributes::Aspect;
pub use begun::Begun;
pub use identity::{FileId, Found, Kind};
pub use place::{Place, Point, discard, stamp};
pub use record::{Digest, OpenFile};
pub use recorder::{Listed, Recorder, Settings, Target, Verdict};
pub use system::{Lease, Storage, forget_names_in, is_remote, sync_file};
pub use take_over::Origin;
pub use traces::PageChecksums;

/// Why a call cannot be made now, or an incarnation cannot begin.
#[derive(Debug)]
pub enum Halt {
    /// A later incarnation has the rank's files, or another executor is at work on them.
    Fenced,
    /// Another rank's replay has yet to get past this. It is worth waiting for so many milliseconds.
    Behind { cause: String, patience_ms: u64 },
    /// The files can go back only together with those of all other ranks.
    Conflict(String),
    /// The files would not be those of any run with no fault. An older image may do.
    Unsure(String),
    /// A script's step has acted on what a replay would not repeat. No older image would do.
    Irrevocable(String),
    /// The journal cannot be written or read.
    Journal(io::Error),
}

impl From<io::Error> for Halt {
    fn from(error: io::Error) -> Self {
        Self::Journal(error)
    }
}
