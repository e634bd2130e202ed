//! A rank's write that does not go to its executor's watcher.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd};

use cmde_protocol::UNWATCHED;
use nix::errno::Errno;

/// With no offset, at the descriptor's position.
pub fn write_unwatched(file: impl AsFd, bytes: &[u8], offset: Option<u64>) -> io::Result<usize> {
    let (file, parts) = (file.as_fd().as_raw_fd(), [IoSlice::new(bytes)]);
    let offset = offset.unwrap_or(u64::MAX);
    // SAFETY: there is one part, which has the layout of an `iovec`. A 64-bit kernel ignores the
    // argument for the offset's high half.
    let written = unsafe {
        libc::syscall(libc::SYS_pwritev2, file, parts.as_ptr(), 1u64, offset, UNWATCHED, 0u64)
    };
    Ok(Errno::result(written)? as usize)
}
