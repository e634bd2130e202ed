//! A shared mapping, and typed views of it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, AtomicU64};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

/// A type that may live in memory which another process writes.
///
/// # Safety
/// The type must consist of atomics alone, so that any bytes are a valid value at any moment.
pub unsafe trait Shared {}

// SAFETY: an atomic.
unsafe impl Shared for AtomicU32 {}
// SAFETY: an atomic.
unsafe impl Shared for AtomicU64 {}
// SAFETY: an array has nothing but its elements.
unsafe impl<T: Shared, const N: usize> Shared for [T; N] {}

/// Gives a value a cache line to itself, so that its writer disturbs nobody else.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Line<T>(pub T);

// SAFETY: the padding is never read.
unsafe impl<T: Shared> Shared for Line<T> {}

pub struct Mapping {
    base: *mut u8,
    len: usize,
    /// Whether a drop unmaps the memory. A rank's mappings last as long as its process, and a
    /// restore replaces them in place.
    owned: bool,
}

// SAFETY: the memory is reached only through atomics, or through a ring, which orders its users.
unsafe impl Send for Mapping {}
// SAFETY: the reason for `Send` holds for shared references too.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn create(name: &str, len: usize) -> io::Result<(Self, File)> {
        let file = sealed_file(name, len)?;
        Ok((Self::part(file.as_raw_fd(), 0..len, None)?, file))
    }

    /// Maps a whole inherited file at `address`, which is set aside for it.
    pub fn inherit(fd: RawFd, address: usize) -> io::Result<Self> {
        Self::part(fd, 0..sealed_size(fd)?, Some(address))
    }

    /// Maps these bytes of a file made by [`sealed_file`]. An `address` must be set aside for them.
    pub fn part(fd: RawFd, bytes: Range<usize>, address: Option<usize>) -> io::Result<Self> {
        let (len, offset) = (bytes.len(), bytes.start as i64);
        let flags = libc::MAP_SHARED | address.map_or(0, |_| libc::MAP_FIXED);
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address, or it is one that holds only this file's forerunner.
        let base = unsafe {
            libc::mmap(address.unwrap_or(0) as *mut _, len, protection, flags, fd, offset)
        };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { base: base.cast(), len, owned: address.is_none() })
    }

    /// The address of `len` bytes at `offset`.
    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "outside the mailbox");
        self.base.wrapping_add(offset)
    }

    #[inline]
    pub fn view<T: Shared>(&self, offset: usize) -> &T {
        let pointer = self.bytes(offset, size_of::<T>()).cast::<T>();
        assert!(pointer.is_aligned());
        // SAFETY: in bounds and aligned, and `Shared` allows any contents and concurrent writers.
        unsafe { &*pointer }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: every view borrows `self`, and every ring holds a share of it.
            unsafe { libc::munmap(self.base.cast(), self.len) };
        }
    }
}

/// Makes zeroed memory that cannot shrink, so that no peer can pull it from under a reader. Only
/// the pages that are used take room.
pub fn sealed_file(name: &str, len: usize) -> io::Result<File> {
    let file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
    file.set_len(len as u64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    Ok(file)
}

pub fn grow(file: &File, len: usize) -> io::Result<()> {
    file.set_len(len as u64)
}

/// The size of a file made by [`sealed_file`]. Any other descriptor is refused.
fn sealed_size(fd: RawFd) -> io::Result<usize> {
    // SAFETY: both calls only read about the descriptor, and `stat` is plain data.
    unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        let seals = libc::fcntl(fd, libc::F_GET_SEALS);
        if seals < 0 || seals & libc::F_SEAL_SHRINK == 0 || libc::fstat(fd, &mut stat) < 0 {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(stat.st_size as usize)
    }
}
