//! Another process's resource limits.

use std::io;

use nix::errno::Errno;
use nix::unistd::Pid;

fn exchange(pid: Pid, resource: u32, new: Option<&libc::rlimit>) -> io::Result<libc::rlimit> {
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    let new = new.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the first pointer is null or readable, and the second writable.
    Errno::result(unsafe { libc::prlimit(pid.as_raw(), resource, new, &mut old) })?;
    Ok(old)
}

/// The soft one and the hard one.
pub fn both(pid: Pid, resource: u32) -> io::Result<[u64; 2]> {
    exchange(pid, resource, None).map(|limit| [limit.rlim_cur, limit.rlim_max])
}

/// As far as the hard limit allows.
pub fn set_soft(pid: Pid, resource: u32, wanted: u64) -> io::Result<()> {
    let rlim_max = exchange(pid, resource, None)?.rlim_max;
    exchange(pid, resource, Some(&libc::rlimit { rlim_cur: wanted.min(rlim_max), rlim_max }))
        .map(drop)
}
