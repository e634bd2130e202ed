//! libmp's own heap. How much libmp allocates depends on timing, and if that moved the program's
//! heap or mappings, a replay could see other addresses.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dlmalloc::Dlmalloc;

/// The heap lies clear of the mailbox, and of where Linux puts anything by itself.
const ADDRESS: usize = 0x2100_0000_0000;

/// One stretch of memory that grows and shrinks at its end.
pub struct Stretch {
    end: Cell<usize>,
}

// SAFETY: `alloc` returns fresh zeroed memory of the size asked for, and `free_part` unmaps only
// what dlmalloc has given up.
unsafe impl dlmalloc::Allocator for Stretch {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: `MAP_FIXED_NOREPLACE` never touches an existing mapping.
        let base = unsafe { libc::mmap(self.end.get() as *mut _, size, access, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return (std::ptr::null_mut(), 0, 0);
        }
        self.end.set(base as usize + size);
        (base.cast(), size, 0)
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        std::ptr::null_mut()
    }

    fn free_part(&self, base: *mut u8, old_size: usize, new_size: usize) -> bool {
        let is_last = base as usize + old_size == self.end.get();
        // SAFETY: the range is ours, and holds no allocation.
        let freed =
            is_last && unsafe { libc::munmap(base.add(new_size).cast(), old_size - new_size) } == 0;
        if freed {
            self.end.set(base as usize + new_size);
        }
        freed
    }

    fn free(&self, base: *mut u8, size: usize) -> bool {
        self.free_part(base, size, 0)
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        4096
    }
}

/// Small blocks come in multiples of this, up to so many.
const STEP_BYTES: usize = 16;
const SIZES: usize = 16;
const SPARES_OF_A_SIZE: usize = 4;

pub struct Heap {
    blocks: Dlmalloc<Stretch>,
    /// Each call takes and frees a few small blocks. For each size: how many are kept, and where.
    spares: [(usize, [usize; SPARES_OF_A_SIZE]); SIZES],
}

struct Arena(Mutex<Heap>);

#[cfg_attr(cmde_exports, global_allocator)]
static ARENA: Arena = Arena(Mutex::new(Heap {
    blocks: Dlmalloc::new_with_allocator(Stretch { end: Cell::new(ADDRESS) }),
    spares: [(0, [0; SPARES_OF_A_SIZE]); SIZES],
}));

pub type Locked = MutexGuard<'static, Heap>;

#[inline]
pub fn lock() -> Locked {
    ARENA.0.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The index of a layout among the spares, which may be beyond them, and its block's size and alignment.
#[inline]
fn classify(layout: Layout) -> (usize, usize, usize) {
    let (size, alignment) =
        (layout.size().next_multiple_of(STEP_BYTES), layout.align().max(STEP_BYTES));
    (if alignment == STEP_BYTES { size / STEP_BYTES } else { SIZES }, size, alignment)
}

// SAFETY: dlmalloc keeps the contract, the lock keeps it to one thread at a time, and a spare is
// given out only for the very block that it was made as.
unsafe impl GlobalAlloc for Arena {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (mut heap, (place, size, alignment)) = (lock(), classify(layout));
        match heap.spares.get_mut(place) {
            Some((count @ 1.., spares)) => {
                *count -= 1;
                spares[*count] as *mut u8
            }
            // SAFETY: the caller's contract is dlmalloc's.
            _ => unsafe { heap.blocks.malloc(size, alignment) },
        }
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let (mut heap, (place, size, alignment)) = (lock(), classify(layout));
        match heap.spares.get_mut(place) {
            Some((count @ ..SPARES_OF_A_SIZE, spares)) => {
                spares[*count] = pointer as usize;
                *count += 1;
            }
            // SAFETY: the caller's contract is dlmalloc's.
            _ => unsafe { heap.blocks.free(pointer, size, alignment) },
        }
    }
}
