//! Making and reading a status.

use cmde_protocol::Rank;
use cmde_protocol::piece::Envelope;

use crate::abi::mpich::*;
use crate::engine::Completion;
use crate::mpi::communicator::Communicator;
use crate::mpi::datatype::Datatype;
use crate::mpi::error::{Error, Result, count};

#[inline]
pub fn of_message(envelope: &Envelope, bytes: u64, communicator: &Communicator) -> Status {
    let source = communicator.peers().rank_of(Rank(envelope.source));
    Status::new(source.map_or(MPI_UNDEFINED, |source| source as i32), envelope.tag, bytes, false)
}

pub fn of_no_peer() -> Status {
    Status::new(MPI_PROC_NULL, MPI_ANY_TAG, 0, false)
}

/// A message that was cut short has both a status and an error.
#[inline]
pub fn of(completion: Completion, communicator: &Communicator) -> (Status, Result) {
    match completion {
        Completion::Sent => (Status::empty(), Ok(())),
        Completion::Cancelled => (Status::empty().with_count(0, true), Ok(())),
        Completion::NoPeer => (of_no_peer(), Ok(())),
        Completion::Received { envelope, bytes } => {
            let is_whole = bytes == envelope.message_bytes;
            let result = if is_whole {
                Ok(())
            } else {
                Err(Error::truncated(envelope.message_bytes, bytes))
            };
            (of_message(&envelope, bytes, communicator), result)
        }
    }
}

/// `None` if the message does not end where an item does.
pub fn items(status: Status, datatype: &Datatype) -> Option<usize> {
    let (bytes, size) = (status.bytes() as usize, datatype.layout.size);
    bytes.is_multiple_of(size).then(|| bytes / size.max(1))
}

pub fn with_elements(status: Status, datatype: &Datatype, elements: i64) -> Result<Status> {
    let Some(bytes) = datatype.layout.bytes_of(count(elements)?).filter(|bytes| bytes >> 63 == 0)
    else {
        fail!(MPI_ERR_COUNT, "no message of this datatype has {elements} elements")
    };
    Ok(status.with_count(bytes as u64, status.is_cancelled()))
}
