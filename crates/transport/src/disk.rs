//! A server's disk is often the dispatcher's too, and only the dispatcher can end the job that fills it.

use std::io;
use std::os::fd::AsFd;

use cmde_protocol::limits::MIB;

/// Or a tenth of the disk, if that is less.
const LEFT_FREE_BYTES: u64 = 64 * MIB as u64;

/// Fails as a full disk would, if so many more `bytes` in `file` would leave too little for others.
pub fn check_room(file: impl AsFd, bytes: usize) -> io::Result<()> {
    let disk = nix::sys::statvfs::fstatvfs(file)?;
    let [size, free] =
        [disk.blocks(), disk.blocks_available()].map(|blocks| blocks * disk.fragment_size());
    // A file system with no limit tells a size of zero.
    match size > 0 && free < bytes as u64 + LEFT_FREE_BYTES.min(size / 10) {
        true => Err(nix::errno::Errno::ENOSPC.into()),
        false => Ok(()),
    }
}
