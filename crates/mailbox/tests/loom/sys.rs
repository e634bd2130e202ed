//! Loom's atomics, and a futex with no timeout: a lost wake-up is a deadlock, which loom reports.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::sync::{Condvar, Mutex};

loom::lazy_static! {
    pub static ref SLEEPERS: (Mutex<()>, Condvar) = Default::default();
    /// Whether the doorbell's pipe holds a byte.
    pub static ref DOORBELL: (Mutex<bool>, Condvar) = Default::default();
}

pub fn wait(word: &AtomicU32, expected: u32, _: Duration) {
    let lock = SLEEPERS.0.lock().unwrap();
    if word.load(Relaxed) == expected {
        drop(SLEEPERS.1.wait(lock));
    }
}

/// Only one rank sleeps in any model, so the word need not be compared.
pub fn wake(_: &AtomicU32) {
    let _lock = SLEEPERS.0.lock().unwrap();
    SLEEPERS.1.notify_all();
}

/// Stands for the write to the doorbell.
pub fn write_unwatched<F>(_: F, bytes: &[u8], _: Option<u64>) -> std::io::Result<usize> {
    *DOORBELL.0.lock().unwrap() = true;
    DOORBELL.1.notify_all();
    Ok(bytes.len())
}

pub fn wait_for_doorbell() {
    let mut has_rung = DOORBELL.0.lock().unwrap();
    while !std::mem::take(&mut *has_rung) {
        has_rung = DOORBELL.1.wait(has_rung).unwrap();
    }
}
