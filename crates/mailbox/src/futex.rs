//! Sleeping on a word of shared memory.

use std::sync::atomic::{AtomicU32, Ordering, fence};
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

/// Clears a flag that the other side raised before its last look, and says whether it was up.
/// The fence puts what the caller has published before this look at the flag.
#[inline]
pub fn take_flag(flag: &AtomicU32) -> bool {
    fence(Ordering::SeqCst);
    flag.load(Ordering::Relaxed) != 0 && flag.swap(0, Ordering::Relaxed) != 0
}

/// The other half of [`take_flag`]. The caller must look again afterwards.
pub fn raise_flag(flag: &AtomicU32) {
    flag.store(1, Ordering::Relaxed);
    fence(Ordering::SeqCst);
}

/// Wakes the rank that sleeps on `bell`, if it does.
#[inline]
pub fn ring(bell: &AtomicU32) {
    if take_flag(bell) {
        wake(bell);
    }
}
