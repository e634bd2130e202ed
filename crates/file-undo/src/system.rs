//! What the kernel can tell of a file, and Rust's library cannot.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::LazyLock;

use nix::errno::Errno;
use rustix::fs::SeekFrom;
use xxhash_rust::xxh3::xxh3_64;

const BLOCK_BYTES: u64 = 1 << 20;
const F_SETSIG: i32 = 10;
const AT_HANDLE_FID: i32 = 0x200;
/// SMB twice, Lustre, GPFS, Ceph, BeeGFS and FUSE, as `statfs` names them.
const REMOTE_SYSTEMS: [u32; 7] =
    [0xff53_4d42, 0xfe53_4d42, 0x0bd0_0bd0, 0x4750_4653, 0x00c3_6400, 0x1983_0326, 0x6573_5546];

/// The kind of file system that a file is on.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Local,
    /// Local, and two files of one mount may have one inode number.
    Layered,
    Nfs,
    OtherRemote,
}

impl Storage {
    pub fn of(file: impl AsFd) -> Self {
        match rustix::fs::fstatfs(file).map(|system| system.f_type) {
            Ok(libc::BTRFS_SUPER_MAGIC | libc::OVERLAYFS_SUPER_MAGIC) | Err(_) => Self::Layered,
            Ok(libc::NFS_SUPER_MAGIC) => Self::Nfs,
            Ok(magic) if REMOTE_SYSTEMS.contains(&(magic as u32)) => Self::OtherRemote,
            Ok(_) => Self::Local,
        }
    }

    pub fn is_remote(self) -> bool {
        matches!(self, Self::Nfs | Self::OtherRemote)
    }

    /// If not, a file may get another id at any time, or on each host.
    pub fn has_lasting_ids(self) -> bool {
        self != Self::OtherRemote
    }
}

pub fn is_remote(file: impl AsFd) -> bool {
    Storage::of(file).is_remote()
}

/// The same until this machine's page cache is lost.
pub fn boot() -> u64 {
    static BOOT: LazyLock<u64> =
        LazyLock::new(|| xxh3_64(&fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()));
    *BOOT
}

pub fn now_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

/// A hash of the file's handle, which unlike its inode number is never given to another.
pub fn handle(file: impl AsFd) -> Option<u64> {
    const HANDLE_BYTES: usize = libc::MAX_HANDLE_SZ as usize;
    let ask = |flags: i32| {
        // A `file_handle`: its length, its type and its bytes.
        let (mut words, mut mount) = ([0u32; 2 + HANDLE_BYTES / 4], 0i32);
        words[0] = HANDLE_BYTES as u32;
        // SAFETY: the handle has the room that it says, and the path ends in zero.
        let outcome = unsafe {
            let (file, flags) = (file.as_fd().as_raw_fd(), flags | libc::AT_EMPTY_PATH);
            let call = libc::SYS_name_to_handle_at;
            libc::syscall(call, file, c"".as_ptr(), words.as_mut_ptr(), &mut mount, flags)
        };
        (outcome == 0).then(|| xxh3_64(bytemuck::bytes_of(&words)))
    };
    ask(0).or_else(|| ask(AT_HANDLE_FID))
}

/// While this lives, whoever opens the file in a way that conflicts has to wait.
pub struct Lease<'a>(&'a File);

impl<'a> Lease<'a> {
    /// `EAGAIN` says that another has the file open: at all, or if not `is_exclusive`, for writing.
    pub fn take(file: &'a File, is_exclusive: bool) -> Result<Self, Errno> {
        let kind = if is_exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
        // SAFETY: the calls take no pointers. The usual signal for a broken lease would end us.
        unsafe {
            Errno::result(libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG))?;
            Errno::result(libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind)).map(|_| Self(file))
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::fcntl(self.0.as_raw_fd(), libc::F_SETLEASE, libc::F_UNLCK) };
    }
}

/// NFS remembers which names were absent, until their directory is opened.
pub fn forget_names_in(directory: &Path) {
    let _ = File::open(directory);
}

/// With zeros for what lies past the end.
pub fn read(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; (range.end - range.start) as usize], 0);
    while filled < bytes.len() {
        match file.read_at(&mut bytes[filled..], range.start + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    Ok(bytes)
}

/// In parts that are small enough to read at once.
pub fn blocks(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let starts = range.clone().step_by(BLOCK_BYTES as usize);
    starts.map(move |start| start..range.end.min(start + BLOCK_BYTES))
}

/// As [`blocks`], without those that lie in a hole.
pub fn data_blocks(file: &File, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    blocks(range).filter(move |block| match rustix::fs::seek(file, SeekFrom::Data(block.start)) {
        Ok(next) => next < block.end,
        Err(errno) => errno != rustix::io::Errno::NXIO,
    })
}

/// Into a part of `to` that is blank, so that holes stay holes.
pub fn copy(from: &File, range: Range<u64>, to: &File, offset: u64) -> io::Result<()> {
    data_blocks(from, range.clone()).try_for_each(|block| {
        to.write_all_at(&read(from, block.clone())?, offset + (block.start - range.start))
    })
}

pub fn checksum(file: &File, range: Range<u64>) -> io::Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    for block in blocks(range) {
        hasher.update(&read(file, block)?);
    }
    Ok(hasher.finalize())
}

/// Has the disk begin to take these bytes, and does not wait for that.
pub fn begin_flush(file: &File, range: Range<u64>) {
    let (start, len) = (range.start as i64, (range.end - range.start) as i64);
    // SAFETY: the call takes no pointers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Makes what has been written to a file or a directory durable, if the cluster `is_durable` or
/// another host may need it. One that has gone since needs nothing.
pub fn sync_file(path: &Path, is_durable: bool) -> io::Result<()> {
    // To open a named pipe would wake a process that waits for its other end.
    if !path.symlink_metadata().is_ok_and(|found| found.is_file() || found.is_dir()) {
        return Ok(());
    }
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
    match File::options().read(true).custom_flags(flags).open(path) {
        Ok(file) if is_durable || is_remote(&file) => match file.sync_data() {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            outcome => outcome,
        },
        _ => Ok(()),
    }
}
