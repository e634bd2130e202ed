//! A rank's mappings of its executor's window segment. A restore maps the next executor's in their place.

use std::io;
use std::ops::Range;

use cmde_mailbox::WINDOW_SEGMENT_FD;

use super::memory::Address;

#[derive(Clone)]
pub struct Mapping {
    pub base: Address,
    /// Of the segment.
    pub bytes: Range<u64>,
}

/// False if the executor has a limit on the size of files, or the program has closed the descriptor.
pub fn reaches(end: u64) -> bool {
    // SAFETY: both calls only read about the descriptor, and `stat` is plain data.
    unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        libc::fcntl(WINDOW_SEGMENT_FD, libc::F_GET_SEALS) > 0
            && libc::fstat(WINDOW_SEGMENT_FD, &mut stat) == 0
            && stat.st_size as u64 >= end
    }
}

impl Mapping {
    pub fn new(bytes: Range<u64>) -> io::Result<Self> {
        let (len, protection) =
            ((bytes.end - bytes.start) as usize, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel picks the address.
        let base = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                len,
                protection,
                libc::MAP_SHARED,
                WINDOW_SEGMENT_FD,
                bytes.start as i64,
            )
        };
        match base {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            _ => Ok(Self { base: Address::NULL.offset(base as i64), bytes }),
        }
    }

    /// Pages are copied only when they are written, and images have all of them.
    pub fn make_private(&self) -> io::Result<()> {
        let (base, len) =
            (self.base.value() as *mut libc::c_void, (self.bytes.end - self.bytes.start) as usize);
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: it replaces this mapping by one of the same bytes.
        let outcome = unsafe {
            libc::mmap(
                base,
                len,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                WINDOW_SEGMENT_FD,
                self.bytes.start as i64,
            )
        };
        if outcome == base { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// With `frees`, the memory is given back and reads as zeros, for every rank.
    pub fn unmap(&self, frees: bool) {
        let (base, len) =
            (self.base.value() as *mut libc::c_void, (self.bytes.end - self.bytes.start) as usize);
        // SAFETY: the program has freed the window, and by the standard uses its memory no more.
        unsafe {
            frees.then(|| libc::madvise(base, len, libc::MADV_REMOVE));
            libc::munmap(base, len);
        }
    }
}
