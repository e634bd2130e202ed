//! Messages to and from the *staging store*: the part of the dispatcher's state that holds the files which
//! travel with jobs, as chunks named by their contents.

use std::ffi::OsString;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use crate::limits::{MIB, STAGED_BYTES, STAGED_FILES};
use crate::store::ChunkHash;
use crate::{Incarnation, JobId, Rank};

pub const CHUNK_BYTES: usize = MIB;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    /// From the job's directory.
    pub path: OsString,
    pub is_executable: bool,
    pub bytes: u64,
    pub chunks: Vec<ChunkHash>,
    #[serde(default)]
    pub kind: Kind,
}

/// Only a script and its steps pass one another anything but plain files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    #[default]
    Plain,
    Directory,
    Removed,
}

/// Begins the name of a rank's copy of a file that MPI-IO has since changed at another rank.
pub const STALE: &str = ".cmde-stale-";

/// The time of change, in seconds, that an input has until its rank changes it.
pub const AS_GIVEN_S: u64 = 1_000_000_000;

impl File {
    pub fn without_contents(path: OsString, kind: Kind) -> Self {
        Self { path, is_executable: false, bytes: 0, chunks: Vec::new(), kind }
    }
}

/// Whether it leads to something inside the directory that it is taken from.
pub fn stays_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

pub fn check_size(files: usize, bytes: u64) -> Result<(), String> {
    if files > STAGED_FILES {
        Err(format!("they are over the limit of {STAGED_FILES} files: pack them in an archive"))
    } else if bytes > STAGED_BYTES {
        let most = STAGED_BYTES >> 30;
        Err(format!("they are over the limit of {most} GiB: use a shared directory"))
    } else {
        Ok(())
    }
}

pub fn check(files: &[File]) -> Result<(), String> {
    if let Some(file) = files.iter().find(|file| !stays_inside(file.path.as_ref())) {
        return Err(format!("{} is outside the job's directory", file.path.display()));
    }
    check_size(files.len(), files.iter().fold(0, |sum, file| file.bytes.saturating_add(sum)))
}

/// The outputs of one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub job: JobId,
    pub rank: Rank,
    /// Whether the job has completed. If not, a file may be cut short.
    pub is_whole: bool,
    pub files: Vec<File>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Keep these chunks while this link lasts, and answer with those that are `Missing`.
    Lease(Vec<ChunkHash>),
    /// The payload is a leased chunk.
    Put(ChunkHash),
    Get(ChunkHash),
    /// These are the rank's outputs now, in place of any before. Refused if it has been replaced.
    Deliver(Incarnation, Vec<File>),
    /// The next of a job's outputs, or of its tasks'. None, at their end.
    Deliveries {
        of: JobId,
        after: Option<(JobId, Rank)>,
    },
    /// The files that a job began with.
    Inputs(JobId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Missing(Vec<ChunkHash>),
    Done,
    /// The payload is the chunk.
    Chunk,
    Absent,
    Deliveries(Vec<Delivery>),
    Inputs(Vec<File>),
    Failed(String),
}
