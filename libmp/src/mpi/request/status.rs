//! Making and reading a status.

use cmde_protocol::Rank;
use cmde_protocol::fragment::Envelope;

use crate::engine::Completion;
use crate::mpi::error::{Code, count};
use crate::mpi::point_to_point::Source;
use crate::mpi::{Blame, Communicator, Datatype, Error, Result, Shared};

#[derive(Clone, Copy)]
pub struct Status {
    /// `None` if the sender is not among the communicator's peers.
    pub source: Option<Source>,
    /// `None` stands for any tag.
    pub tag: Option<i32>,
    pub bytes: u64,
    pub is_cancelled: bool,
}

impl Status {
    /// The status of an operation that took no message.
    pub const EMPTY: Self =
        Self { source: Some(Source::Any), tag: None, bytes: 0, is_cancelled: false };
    pub const NO_PEER: Self = Self { source: Some(Source::Nobody), ..Self::EMPTY };
}

/// The program's status or array of statuses, written through its face. It may be one to ignore.
pub trait StatusOut: Copy {
    /// Fails if nothing can be written, so that no message is taken by a call that cannot tell of it.
    fn check(self) -> Result;
    /// Leaves the error field alone, as the standard asks of calls that succeed.
    fn set(self, index: usize, status: Status) -> Result;
    /// `None` stands for success.
    fn set_error(self, index: usize, code: Option<Code>) -> Result;

    #[inline]
    fn report(self, (status, result): (Status, Result)) -> Result {
        self.set(0, status).and(result)
    }
}

#[inline(always)]
pub fn of_message(envelope: &Envelope, bytes: u64, comm: &Communicator) -> Status {
    let rank = comm.peers().rank_of(Rank(envelope.source));
    let source = rank.map(|rank| Source::Rank(rank as i32));
    Status { source, tag: Some(envelope.tag), bytes, is_cancelled: false }
}

/// A message that was cut short has both a status and an error.
#[inline(always)]
pub fn of(completion: Completion, comm: &Shared<Communicator>) -> (Status, Result) {
    match completion {
        Completion::Sent => (Status::EMPTY, Ok(())),
        Completion::Cancelled => (Status { is_cancelled: true, ..Status::EMPTY }, Ok(())),
        Completion::NoPeer => (Status::NO_PEER, Ok(())),
        Completion::Received { envelope, bytes } => {
            let result = match envelope.message_bytes {
                sent if sent == bytes => Ok(()),
                sent => Err(Error::truncated(sent, bytes).blaming(Blame::of(comm))),
            };
            (of_message(&envelope, bytes, comm), result)
        }
    }
}

/// How many items a message of `bytes` holds. `None` if it does not end where an item does.
pub fn items(bytes: u64, datatype: &Datatype) -> Option<usize> {
    let (bytes, size) = (bytes as usize, datatype.layout.size);
    bytes.is_multiple_of(size).then(|| bytes / size.max(1))
}

/// The size of a message of so many elements.
pub fn bytes_of(datatype: &Datatype, elements: i64) -> Result<u64> {
    let bytes = datatype.layout.bytes_of(count(elements)?).filter(|bytes| bytes >> 63 == 0);
    let missing = || error!(Count, "no message of this datatype has {elements} elements");
    Ok(bytes.ok_or_else(missing)? as u64)
}
