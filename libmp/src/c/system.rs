//! What libc can tell or do, and Rust's library cannot.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::abi::MPI_MAX_PROCESSOR_NAME;

pub fn host_name() -> [u8; MPI_MAX_PROCESSOR_NAME as usize] {
    let mut host = [0u8; _];
    // SAFETY: the buffer has that many bytes.
    unsafe { libc::gethostname(host.as_mut_ptr().cast(), host.len()) };
    host
}

/// Whether this is the process that the executor started. A child inherits neither of these marks.
pub fn is_first_of_its_family() -> bool {
    let mut signal = 0;
    // SAFETY: the first call writes one integer, and the others take no pointers.
    unsafe {
        libc::prctl(libc::PR_GET_PDEATHSIG, &mut signal);
        // A restore between the readings changes both ids.
        signal == libc::SIGKILL
            && (0..2).any(|_| libc::syscall(libc::SYS_getsid, 0) == real_pid().into())
    }
}

/// Which life of its rank this process belongs to, if its files are followed.
pub fn stamp() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_LOCKS, &mut limit) };
    Some(limit.rlim_cur).filter(|&stamp| stamp != libc::RLIM_INFINITY)
}

/// `getpid` gives the one that the process began with.
pub fn real_pid() -> i32 {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_getpid) as i32 }
}

/// Does `work` with a copy of the table of descriptors, so that closing a file drops none of this
/// process's locks on it. This thread stands still meanwhile, and must have its signals blocked.
pub fn with_own_descriptors(mut work: &mut dyn FnMut()) {
    const STACK_BYTES: usize = 256 * 1024;
    extern "C" fn begin(work: *mut libc::c_void) -> i32 {
        // SAFETY: it is the closure below, whose thread is waiting.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        0
    }
    let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>());
    // SAFETY: the child has a stack of its own, and has ended when `clone` returns. With no exit signal,
    // the program never hears of it.
    unsafe {
        let (top, flags) = (
            stack.as_mut_ptr().byte_add(STACK_BYTES),
            libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FS,
        );
        match libc::clone(begin, top.cast(), flags, (&raw mut work).cast()) {
            ..0 => work(),
            child => _ = libc::syscall(libc::SYS_wait4, child, 0, libc::__WCLONE, 0),
        }
    }
}

/// As if from outside.
pub fn kill_this_process() -> ! {
    loop {
        // SAFETY: the calls take no pointers.
        unsafe { libc::syscall(libc::SYS_kill, real_pid(), libc::SIGKILL) };
    }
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

/// A descriptor of the program's that leads to a scratch file. A replay is given one in place of a
/// file that it would empty, so that what it writes again covers nothing that came later.
pub struct Decoy {
    descriptor: i32,
    inode: [u64; 2],
    path: PathBuf,
}

fn inode_of(descriptor: i32) -> Option<[u64; 2]> {
    std::fs::metadata(format!("/proc/self/fd/{descriptor}"))
        .ok()
        .map(|file| [file.dev(), file.ino()])
}

impl Decoy {
    pub fn new(descriptor: i32, path: PathBuf) -> Option<Self> {
        Some(Self { descriptor, inode: inode_of(descriptor)?, path })
    }

    pub fn is_open(&self) -> bool {
        inode_of(self.descriptor) == Some(self.inode)
    }

    /// Has the descriptor lead to the real file, at the same offset. If that cannot be opened, it
    /// has been removed or renamed since, and nothing more is written to this name.
    pub fn retire(self) {
        let Ok(real) = File::options().read(true).write(true).open(&self.path) else { return };
        // SAFETY: the calls take no pointers, and the descriptor stays the program's.
        unsafe {
            let (status, flags) = (
                libc::fcntl(self.descriptor, libc::F_GETFL),
                libc::fcntl(self.descriptor, libc::F_GETFD),
            );
            libc::lseek(
                real.as_raw_fd(),
                libc::lseek(self.descriptor, 0, libc::SEEK_CUR),
                libc::SEEK_SET,
            );
            libc::dup2(real.as_raw_fd(), self.descriptor);
            libc::fcntl(self.descriptor, libc::F_SETFL, status);
            libc::fcntl(self.descriptor, libc::F_SETFD, flags);
        }
    }
}
