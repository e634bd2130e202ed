//! Atomics, and sleeping on a word of shared memory. `tests/loom/` puts models in their place.

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

/// Returns when woken, at the timeout, on a signal, or at once if `word` is not `expected`.
pub fn wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    let timeout =
        libc::timespec { tv_sec: timeout.as_secs() as i64, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: both pointers are valid for the length of the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, &timeout) };
}

pub fn wake(word: &AtomicU32) {
    // SAFETY: the kernel uses the address only as a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
