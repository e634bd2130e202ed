//! A limit on the bytes that go one way, over all of a process's links to other hosts.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

/// So much of a quiet time is made up for, so that small messages do not wait on timers.
const BURST: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Throttle {
    bytes_per_second: u64,
    /// When all that has passed is paid for.
    free_at: Arc<Mutex<Instant>>,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second, free_at: Arc::new(Mutex::new(Instant::now())) }
    }

    /// Frames without a payload pass at once, so that heartbeats are never held up.
    pub async fn pass(&self, payload_bytes: usize) {
        let cost = Duration::from_secs_f64(payload_bytes as f64 / self.bytes_per_second as f64);
        let due = {
            let mut free_at = self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
            *free_at = (*free_at).max(Instant::now()) + cost;
            *free_at
        };
        if payload_bytes > 0 && due > Instant::now() + BURST {
            tokio::time::sleep_until(due - BURST).await;
        }
    }
}
