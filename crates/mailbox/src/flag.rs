//! The protocol by which one side sleeps and the other wakes it. The sleeper raises a flag and then
//! looks for news. The waker publishes its news and then takes the flag. A fence between each
//! side's two steps makes at least one of them see the other's first.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::sys::{self, AtomicU32, fence};

/// What a bell holds while its rank sleeps on it, and while that sleeps on its sockets instead.
pub const UP: u32 = 1;
pub const ON_SOCKETS: u32 = 2;

/// The caller must look for news once more before it sleeps.
pub fn raise(flag: &AtomicU32) {
    raise_to(flag, UP);
}

pub fn raise_to(flag: &AtomicU32, value: u32) {
    flag.store(value, Relaxed);
    fence(SeqCst);
}

/// Lowers the flag, and says whether it was up.
#[inline]
pub fn take(flag: &AtomicU32) -> bool {
    fence(SeqCst);
    flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0
}

/// Wakes the rank that sleeps on `bell`, if it does. Returns whether it sleeps on its sockets instead,
/// where only its executor can wake it.
#[inline]
#[must_use]
pub fn ring(bell: &AtomicU32) -> bool {
    fence(SeqCst);
    let sleeper = if bell.load(Relaxed) == 0 { 0 } else { bell.swap(0, Relaxed) };
    if sleeper == UP {
        sys::wake(bell);
    }
    sleeper == ON_SOCKETS
}
