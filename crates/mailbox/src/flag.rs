//! The protocol by which one side sleeps and the other wakes it. The sleeper raises a flag and then
//! looks for news. The waker publishes its news and then takes the flag. A fence between each
//! side's two steps makes at least one of them see the other's first.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::sys::{self, AtomicU32, fence};

/// The caller must look for news once more before it sleeps.
pub fn raise(flag: &AtomicU32) {
    flag.store(1, Relaxed);
    fence(SeqCst);
}

/// Lowers the flag, and says whether it was up.
#[inline]
pub fn take(flag: &AtomicU32) -> bool {
    fence(SeqCst);
    flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0
}

/// Wakes the rank that sleeps on `bell`, if it does.
#[inline]
pub fn ring(bell: &AtomicU32) {
    if take(bell) {
        sys::wake(bell);
    }
}
