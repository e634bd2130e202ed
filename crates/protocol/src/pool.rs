//! Recycled buffers. A log takes and frees memory at the rate of the job's traffic, and fresh
//! pages cost more than the copy into them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use bytes::Bytes;
use memmap2::{MmapMut, MmapOptions};

use crate::limits::{BODY_BYTES, KIB, MIB};

/// The allocator recycles anything smaller well enough.
const SMALLEST_BYTES: usize = 64 * KIB;
/// Enough for what several logs free when they are trimmed at once.
const KEPT_BYTES: usize = 256 * MIB;

struct Pool {
    by_size: BTreeMap<usize, Vec<MmapMut>>,
    bytes: usize,
    used_since_sweep: bool,
    was_busy: bool,
}

/// Whether any buffer, however small, has been made since the last sweep.
static IS_BUSY: AtomicBool = AtomicBool::new(false);

fn pool() -> MutexGuard<'static, Pool> {
    static POOL: Mutex<Pool> = Mutex::new(Pool {
        by_size: BTreeMap::new(),
        bytes: 0,
        used_since_sweep: false,
        was_busy: false,
    });
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    /// One that is at most half as large again.
    fn take(&mut self, size: usize) -> Option<MmapMut> {
        self.used_since_sweep = true;
        let pages =
            self.by_size.range_mut(size..=size + size / 2).find_map(|(_, free)| free.pop())?;
        self.bytes -= pages.len();
        Some(pages)
    }
}

/// Bytes to be overwritten, which go back to the pool when their last user drops them.
pub struct Buffer {
    /// If there are none, `heap` has the bytes.
    pages: Option<MmapMut>,
    heap: Vec<u8>,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Self {
        if len > 0 {
            IS_BUSY.store(true, Relaxed);
        }
        // Populating costs half as much as a fault for each page.
        let fresh = |size| MmapOptions::new().len(size).populate().map_anon().ok();
        let pages = (len >= SMALLEST_BYTES).then(|| {
            // Four sizes to each doubling: few enough to be reused.
            let size = len.next_multiple_of(len.next_power_of_two() / 8);
            let recycled = pool().take(size);
            recycled.or_else(|| fresh(size))
        });
        let pages = pages.flatten();
        Self { heap: vec![0; if pages.is_some() { 0 } else { len }], pages, len }
    }

    pub fn freeze(mut self) -> Bytes {
        match self.pages {
            None => std::mem::take(&mut self.heap).into(),
            Some(_) => Bytes::from_owner(self),
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.pages.as_deref().unwrap_or(&self.heap)[..self.len]
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.pages.as_deref_mut().unwrap_or(&mut self.heap)[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(pages) = self.pages.take() else { return };
        let mut pool = pool();
        if pool.bytes + pages.len() <= KEPT_BYTES {
            pool.bytes += pages.len();
            pool.by_size.entry(pages.len()).or_default().push(pages);
        }
    }
}

/// Has the allocator keep large blocks too, such as encoded frames, until a [`sweep`].
fn keep_freed_memory() {
    // SAFETY: the calls have no conditions.
    #[allow(unsafe_code)]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, BODY_BYTES as i32);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 * BODY_BYTES as i32);
    }
}

/// Gives memory back to the system if it has not been wanted since the previous sweep.
pub fn sweep() {
    static FIRST: Once = Once::new();
    FIRST.call_once(keep_freed_memory);
    let mut pool = pool();
    if !std::mem::take(&mut pool.used_since_sweep) {
        pool.by_size.clear();
        pool.bytes = 0;
    }
    let is_busy = IS_BUSY.swap(false, Relaxed);
    if std::mem::replace(&mut pool.was_busy, is_busy) && !is_busy {
        // SAFETY: it has no conditions. By itself, glibc frees only what lies above all live blocks.
        #[allow(unsafe_code)]
        unsafe {
            libc::malloc_trim(0)
        };
    }
}
