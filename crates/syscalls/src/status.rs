//! Answering `stat` and `statx` in the kernel's place.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;

use crate::Caller;

/// The address of the structure that a call fills in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StatusBuffer {
    Stat(u64),
    Statx(u64),
}

impl Caller {
    /// Gives the status of `file`, with another length and, in seconds and nanoseconds, another
    /// time of its last change.
    pub fn give_status(
        self,
        into: StatusBuffer,
        file: impl AsFd,
        len: u64,
        modified: Option<(i64, i64)>,
    ) -> io::Result<()> {
        let (mut bytes, file) = ([0u8; size_of::<libc::statx>()], file.as_fd().as_raw_fd());
        let wanted = libc::STATX_BASIC_STATS | libc::STATX_BTIME | libc::STATX_MNT_ID;
        let (buffer, flags) = (bytes.as_mut_ptr(), libc::AT_EMPTY_PATH);
        // SAFETY: the buffer is large enough for either structure, and the kernel needs no alignment.
        let (outcome, address, size, [len_at, modified_at]) = unsafe {
            match into {
                StatusBuffer::Stat(address) => (
                    libc::syscall(libc::SYS_fstat, file, buffer),
                    address,
                    size_of::<libc::stat>(),
                    [offset_of!(libc::stat, st_size), offset_of!(libc::stat, st_mtime)],
                ),
                StatusBuffer::Statx(address) => (
                    libc::syscall(libc::SYS_statx, file, c"".as_ptr(), flags, wanted, buffer),
                    address,
                    size_of::<libc::statx>(),
                    [offset_of!(libc::statx, stx_size), offset_of!(libc::statx, stx_mtime)],
                ),
            }
        };
        Errno::result(outcome)?;
        bytes[len_at..][..8].copy_from_slice(&len.to_ne_bytes());
        if let Some((seconds, nanoseconds)) = modified {
            bytes[modified_at..][..16].copy_from_slice(bytemuck::bytes_of(&[seconds, nanoseconds]));
        }
        self.write(address, &bytes[..size])
    }

    /// The bytes of the kernel's `statfs` for `file`.
    pub fn file_system(file: impl AsFd) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; size_of::<libc::statfs>()];
        // SAFETY: the buffer is as large as the structure, and the kernel needs no alignment.
        let outcome = unsafe {
            libc::syscall(libc::SYS_fstatfs, file.as_fd().as_raw_fd(), bytes.as_mut_ptr())
        };
        Ok(Errno::result(outcome).map(|_| bytes)?)
    }
}
