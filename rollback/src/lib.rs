//! Takes the files that a rank has changed back to how they were at one of its images.
//!
//! Before a process of the rank changes a file, its [`Recorder`] notes how to undo that in the log of
//! the current *interval*. The executor's [`Custodian`] begins a new interval at each image, and
//! before a restore undoes all since the image. *Claims* tell which files other ranks use too.
//!
//! ```text
//! BASE/claims/HASH               who uses the file at a path, for all jobs
//! BASE/JOB/attempt               the newest attempt, for which all ranks have been taken back
//! BASE/JOB/conflict-ATTEMPT      why that attempt cannot go on
//! BASE/JOB/RANK/POINT            the log of the interval that begins at a point
//! BASE/JOB/RANK/now-STAMP        leads to the current log, while that life is the rank's
//! BASE/JOB/RANK/fenced-STAMP     what that becomes afterwards
//! BASE/JOB/RANK/began-STAMP      that life has used this journal
//! BASE/JOB/RANK/alive-STAMP      locked while a process of that life is left
//! BASE/JOB/RANK/behind           there until a replay has made again what was undone
//! ```

mod claim;
mod custodian;
mod log;
mod place;
mod plan;
mod recorder;
mod state;
mod undo;

pub use custodian::{Custodian, Origin, Refusal, discard};
pub use place::{Place, Point, stamp};
pub use recorder::{Recorder, Stop};

/// Names a rank's directory to its processes.
pub const VARIABLE: &str = "CMDE_JOURNAL";
