//! What libc can tell or do, and Rust's library cannot.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::abi::MPI_MAX_PROCESSOR_NAME;

pub fn host_name() -> [u8; MPI_MAX_PROCESSOR_NAME as usize] {
    let mut host = [0u8; _];
    // SAFETY: the buffer has that many bytes.
    unsafe { libc::gethostname(host.as_mut_ptr().cast(), host.len()) };
    host
}

/// Sets space aside for the first `size` bytes, where the file system can.
pub fn reserve(file: &File, size: u64) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    let has_failed =
        size > 0 && unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, size as i64) } != 0;
    let error = has_failed.then(io::Error::last_os_error);
    error.filter(|error| error.kind() != io::ErrorKind::Unsupported).map_or(Ok(()), Err)
}

/// Whether the file is on one of the usual local file systems.
pub fn is_on_this_machine(file: &File) -> bool {
    use libc::*;
    const ZFS_SUPER_MAGIC: i64 = 0x2fc1_2fc1;
    let local = [
        BTRFS_SUPER_MAGIC,
        EXT4_SUPER_MAGIC,
        F2FS_SUPER_MAGIC,
        OVERLAYFS_SUPER_MAGIC,
        TMPFS_MAGIC,
        XFS_SUPER_MAGIC,
        ZFS_SUPER_MAGIC,
    ];
    // SAFETY: all zeros are a valid `statfs`, and the call fills it in.
    unsafe {
        let mut facts: statfs = std::mem::zeroed();
        fstatfs(file.as_raw_fd(), &mut facts) == 0 && local.contains(&facts.f_type)
    }
}

/// The other MPI that this process was built for, if its library is loaded.
pub fn foreign_library() -> Option<&'static str> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let marks = [
        ("/libopen-pal.so", "Open MPI"),
        ("/libmpi.so.40", "Open MPI"),
        ("/libmpi_abi.so", "the MPI 5 standard ABI"),
    ];
    marks.into_iter().find(|(file, _)| maps.contains(file)).map(|(_, name)| name)
}
