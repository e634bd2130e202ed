//! Outcomes that a program and its messages do not fix, as a rank logs them.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Rank;
use crate::group::Closure;

/// A message, by its sender and the number of its first fragment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MessageId {
    pub source: Rank,
    pub seq: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Determinant {
    /// What follows was seen by the rank's nth program: `exec` starts another.
    Program(u32),
    /// How the rank's nth request turned out.
    Request {
        number: u64,
        outcome: Outcome,
    },
    /// The rank's nth poll succeeded. Earlier polls with no entry of their own failed.
    Poll {
        number: u64,
        answer: Answer,
    },
    /// Polls before this one with no entry of their own failed.
    PollsUntil(u64),
    /// The name of the rank's host. In the first release's library, random bytes too.
    Random(Vec<u8>),
    Clock {
        clock: u8,
        nanoseconds: i64,
    },
    /// A part of what an MPI-IO call found. One that starts at 0 replaces any that was left unfinished.
    File {
        start: u64,
        total: u64,
        bytes: Bytes,
    },
    /// The executor's own record, for a rank in a group. A replay passes over it.
    Closure(Closure),
    /// Never logged: the executor takes it from the journal, and puts it after a replay's log.
    Begun(FileChanges),
    /// What the dispatcher replied to the request with this hash.
    Reply {
        request: u64,
        reply: crate::pmi::Reply,
    },
}

/// How many changes a rank has begun through MPI-IO, and a hash of them all. The journal has this
/// before each is made, since its outcome may be lost with the rank while the change stays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileChanges {
    pub count: u64,
    pub hash: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// A receive from any source took this message.
    Matched(MessageId),
    Cancelled,
    /// A receive had its message before it could be cancelled.
    NotCancelled,
    /// A synchronous send met its receive.
    Acknowledged,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// A probe found this message.
    Found(MessageId),
    /// Of the requests asked about, those at these places were complete.
    Complete(Vec<u32>),
    AllComplete,
    /// This message, a one-sided operation, was served.
    Served(MessageId),
    /// The work behind the rank's nth request took a step.
    Resumed(u64),
    /// Of the requests of which any would do, the one at this place was taken.
    Chosen(u32),
}
