//! What a rank writes to the job's terminal channel, and how that reaches a file.

use std::ffi::OsString;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::job::Usage;
use crate::piece::Mark;
use crate::{JobId, Rank};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout = 0,
    Stderr = 1,
}

impl Stream {
    pub const BOTH: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
}

/// A place in a rank's output. A replayed line may have another length, so lines are counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub line: u64,
    pub column: u64,
}

impl Position {
    pub fn after(self, text: &[u8]) -> Self {
        match text.iter().rposition(|&byte| byte == b'\n') {
            None => Self { line: self.line, column: self.column + text.len() as u64 },
            Some(last) => Self {
                line: self.line + text.iter().filter(|&&byte| byte == b'\n').count() as u64,
                column: (text.len() - last - 1) as u64,
            },
        }
    }
}

/// How much of standard input a rank has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputPosition {
    pub piece: u64,
    pub offset: u32,
}

/// The payload of one piece of an output stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    Text {
        stream: Stream,
        at: Position,
        text: Bytes,
    },
    /// The replay has diverged, in a job that ignores that. It goes this way so that the job cannot
    /// complete before it is known.
    Strayed(String),
    /// Part of what the rank sent and consumed in its whole life. Comes before `Exit`.
    Tally {
        sent: Vec<(Rank, Mark)>,
        consumed: Vec<(Rank, Mark)>,
    },
    /// `finalized` says that the other ranks are past their last communication too.
    Exit {
        exit: Exit,
        finalized: bool,
        usage: Usage,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// `MPI_Abort`, or an MPI error under the default handler.
    Aborted(i32),
    /// Status 0, between `MPI_Init` and `MPI_Finalize`.
    Unfinalized,
    /// Ended on the dispatcher's order.
    Stopped,
}

/// How much of a job's stored output is in its files, and how long that has made each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bookmark {
    pub offset: u64,
    pub lengths: [u64; 2],
}

/// Output for an executor to write to the job's files. To write it twice does no harm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page {
    pub job: JobId,
    pub serial: u64,
    pub paths: [OsString; 2],
    pub lengths: [u64; 2],
    pub output: Vec<(Stream, Bytes)>,
    pub next_offset: u64,
    /// The files end with it.
    pub is_last: bool,
}
