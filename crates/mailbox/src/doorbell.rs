//! The pipe by which a rank wakes its executor. Each byte says why.

use std::os::fd::BorrowedFd;

use crate::DOORBELL_FD;

pub const FOR_THE_OUTBOX: u8 = 0;
/// A neighbour sleeps on its sockets, and has news in shared memory.
pub const FOR_A_NEIGHBOUR: u8 = 1;

pub fn ring(cause: u8) {
    // SAFETY: a program must leave the descriptor open.
    let doorbell = unsafe { BorrowedFd::borrow_raw(DOORBELL_FD) };
    // A full pipe has rung already.
    let _ = crate::write_unwatched(doorbell, &[cause], None);
}
