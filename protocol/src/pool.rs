//! Recycled buffers. A log takes and frees memory at the rate of the job's traffic, and fresh
//! pages cost more than the copy into them.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use crate::limits::{KIB, MIB};

/// The allocator recycles anything smaller well enough.
const SMALLEST_BYTES: usize = 16 * KIB;
/// With less, trimmed logs go back to the allocator, whose heap then grows by fragments.
const KEPT_BYTES: usize = 256 * MIB;

struct Pool {
    by_size: BTreeMap<usize, Vec<Vec<u8>>>,
    bytes: usize,
    used_since_sweep: bool,
}

fn pool() -> MutexGuard<'static, Pool> {
    static POOL: Mutex<Pool> =
        Mutex::new(Pool { by_size: BTreeMap::new(), bytes: 0, used_since_sweep: false });
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Bytes to be overwritten, which go back to the pool when their last user drops them.
pub struct Buffer {
    storage: Vec<u8>,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Self {
        if len < SMALLEST_BYTES {
            return Self { storage: vec![0; len], len };
        }
        // Two sizes to each doubling: few enough to be reused, and at most a third wasted.
        let size = len.next_multiple_of(len.next_power_of_two() / 4);
        let mut pool = pool();
        pool.used_since_sweep = true;
        let recycled = pool.by_size.get_mut(&size).and_then(Vec::pop);
        pool.bytes -= recycled.as_ref().map_or(0, Vec::len);
        Self { storage: recycled.unwrap_or_else(|| vec![0; size]), len }
    }

    pub fn freeze(mut self) -> Bytes {
        if self.len < SMALLEST_BYTES {
            return std::mem::take(&mut self.storage).into();
        }
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.storage[..self.len]
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.storage[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let size = self.storage.len();
        if size < SMALLEST_BYTES {
            return;
        }
        let mut pool = pool();
        if pool.bytes + size <= KEPT_BYTES {
            pool.bytes += size;
            pool.by_size.entry(size).or_default().push(std::mem::take(&mut self.storage));
        }
    }
}

/// Gives the pool's memory back if nothing was taken from it since the previous sweep.
pub fn sweep() {
    let mut pool = pool();
    if !std::mem::take(&mut pool.used_since_sweep) {
        pool.by_size.clear();
        pool.bytes = 0;
    }
}
