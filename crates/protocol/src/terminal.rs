//! What a rank writes to the job's terminal channel.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Rank;
use crate::fragment::Mark;
use crate::job::Usage;
use crate::pmi;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout = 0,
    Stderr = 1,
}

impl Stream {
    pub const BOTH: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
}

/// A place in one stream of a rank's output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub line: u64,
    pub column: u64,
    /// The CRC-32 of all that comes before, however that was cut into fragments.
    #[serde(default)]
    pub checksum: u32,
}

impl Position {
    pub fn after(self, text: &[u8]) -> Self {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(text);
        let column = match memchr::memrchr(b'\n', text) {
            None => self.column + text.len() as u64,
            Some(last) => (text.len() - last - 1) as u64,
        };
        let line = self.line + memchr::memchr_iter(b'\n', text).count() as u64;
        Self { line, column, checksum: hasher.finalize() }
    }

    pub fn is_before(self, other: Self) -> bool {
        (self.line, self.column) < (other.line, other.column)
    }
}

/// How much of standard input a rank has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputPosition {
    #[serde(rename = "piece")]
    pub fragment: u64,
    pub offset: u32,
}

/// The payload of one fragment of an output stream. Its text may be borrowed from that fragment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record<Text = Bytes> {
    Text {
        stream: Stream,
        at: Position,
        text: Text,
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
        /// It has failed before it began MPI, in a job whose other ranks then run on.
        is_outlived: bool,
        usage: Usage,
        /// Where its output ends.
        output: [Position; 2],
    },
    /// It goes this way so that it waits for the determinants that led to it, as output does.
    Request(pmi::Request),
    /// Two threads of the rank have been in MPI at one time.
    RacingThreads,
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
    /// Its executor cannot let it count, whatever the program did: the job's status, and why.
    GivenUp(i32, String),
}
