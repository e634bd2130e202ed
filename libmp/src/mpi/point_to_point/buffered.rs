//! The buffer for buffered sends. A send hands its message over at once or copies it, so the buffer is never
//! used, and always free. Its size is checked, so that a program which runs here runs elsewhere.

use std::cell::Cell;

use crate::mpi::error::count;
use crate::mpi::progress;
use crate::mpi::{Communicator, Mpi, Result};
use crate::sys::memory::Address;

#[derive(Default)]
pub struct Attachment(Cell<Option<(Address, usize)>>);

impl Attachment {
    pub fn attach(&self, base: Address, size: i64) -> Result {
        ensure!(self.0.get().is_none(), Buffer, "a buffer is attached already: detach it first");
        self.0.set(Some((base, if base == Address::AUTOMATIC { 0 } else { count(size)? })));
        Ok(())
    }

    pub fn detach(&self, mpi: Mpi) -> (Address, usize) {
        flush(mpi);
        self.0.take().unwrap_or((Address::NULL, 0))
    }
}

pub fn flush(mpi: Mpi) {
    progress::await_copies_within(mpi, 0);
}

/// The size of the buffer, which must hold so many `bytes`.
pub fn room(mpi: Mpi, comm: &Communicator, bytes: usize) -> Result<usize> {
    let attached = comm.send_buffer.0.get().or(mpi.send_buffer.0.get());
    let room =
        attached.map(|(base, size)| if base == Address::AUTOMATIC { usize::MAX } else { size });
    let Some(room) = room.filter(|&room| bytes <= room) else {
        fail!(
            Buffer,
            "a buffered send of {bytes} bytes needs MPI_Buffer_attach with that much, and MPI_BSEND_OVERHEAD"
        )
    };
    Ok(room)
}
