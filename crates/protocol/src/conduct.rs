//! What a launcher's options and its caller's setting say of a job's ranks, beside their programs.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::Rank;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conduct {
    /// The [node](crate::nodes) of each rank. With none, local ids go by the real hosts.
    pub nodes: Vec<u32>,
    /// What begins each line of standard output and of standard error, where `%r` is the rank, and `%R` the same padded.
    pub labels: [String; 2],
    /// Files that each rank has in place of its three streams, as patterns of [`crate::template::output_name`].
    pub streams: [Option<OsString>; 3],
    /// Those files, and the files of `-o` and `-e`, keep what they hold.
    pub appends: bool,
    pub merges_errors: bool,
    pub readers: Readers,
    /// The failure of a rank that has not begun MPI leaves the others running, as under `srun`.
    pub outlives_failures: bool,
    /// How long ranks may run on after the first has exited.
    pub wait_ms: Option<u64>,
    /// A step's ranks take none of its script's slots.
    pub overlaps: bool,
    /// Counts the steps of a script from 0.
    pub step: u32,
    pub inheritance: Option<Inheritance>,
}

/// The ranks that get standard input.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Readers {
    One(Rank),
    All,
    None,
}

impl Default for Readers {
    fn default() -> Self {
        Self::One(Rank(0))
    }
}

impl Readers {
    pub fn include(self, rank: Rank) -> bool {
        self == Self::All || self == Self::One(rank)
    }
}

/// What a process would have inherited from the job's submitter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inheritance {
    pub umask: u32,
    /// The soft limit of each resource, by Linux's number for it.
    pub limits: Vec<(u32, u64)>,
}

/// A signal for a job's ranks. A job keeps all that it has been sent, and an image knows how many of them it has had.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signal {
    pub number: i32,
    pub reach: Reach,
    /// The job is cancelled, and is killed when its grace is over.
    pub is_last: bool,
    /// The same ticket again sends nothing.
    pub ticket: u64,
}

/// Whom a signal reaches in a script. In any other job it reaches every process of every rank.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reach {
    Steps,
    /// The script's first process alone.
    Shell,
    All,
}

impl Signal {
    pub const KILL: i32 = 9;
    pub const TERM: i32 = 15;
    /// A launcher passes these on to its ranks: SIGUSR1, SIGUSR2 and SIGALRM.
    pub const PASSED_ON: [i32; 3] = [10, 12, 14];

    pub fn last(number: i32) -> Self {
        Self { number, reach: Reach::All, is_last: true, ticket: number as u64 }
    }
}
