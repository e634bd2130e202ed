//! The lock that keeps a state directory to one process, and tells which process that is.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// Only the owner may enter, since state holds keys, jobs' environments and ranks' memory.
pub fn create_private_directory(directory: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    created.with_context(|| format!("cannot make the directory {}", directory.display()))
}

pub fn temporary_directory(prefix: &str) -> Result<tempfile::TempDir> {
    let made = tempfile::Builder::new()
        .prefix(prefix)
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir();
    made.context("cannot make a directory for the cluster: set TMPDIR to one that is writable")
}

pub fn open(path: &Path) -> Result<File> {
    let file = OpenOptions::new().create(true).truncate(false).read(true).write(true).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// The directory is this process's until the result is dropped.
pub fn acquire(directory: &Path) -> Result<File> {
    create_private_directory(directory)?;
    let mut file = open(&directory.join("lock"))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!(
            "another process is using {}: stop it, or choose another --state",
            directory.display()
        ),
        locked => locked?,
    }
    file.set_len(0)?;
    file.write_all(format!("{}\n", std::process::id()).as_bytes())?;
    Ok(file)
}

pub fn is_held(directory: &Path) -> bool {
    File::open(directory.join("lock"))
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// The id of the process that holds the lock, on its own host. The pid that a dead process left is never returned.
pub fn holder(directory: &Path) -> Option<nix::unistd::Pid> {
    let text =
        is_held(directory).then(|| std::fs::read_to_string(directory.join("lock")).ok())??;
    text.strip_suffix('\n')?.parse().ok().filter(|&pid| pid > 0).map(nix::unistd::Pid::from_raw)
}

/// A process of this host that has been seen to hold a lock. Its signals reach no later owner of its id.
pub struct Holder {
    pub pid: u32,
    process: OwnedFd,
}

impl Holder {
    /// `None` if the lock is free, or its holder is on another host or in another pid namespace.
    pub fn of(directory: &Path) -> Option<Self> {
        let pid = holder(directory)?.as_raw();
        let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let lock = identity(&directory.join("lock"))?;
        let mut open = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        open.any(|file| identity(&file.path()) == Some(lock))
            .then_some(Self { pid: pid as u32, process })
    }

    /// The process may have ended meanwhile. A stopped process needs SIGCONT in order to end.
    pub fn end(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.process, signal)
            .and_then(|()| pidfd_send_signal(&self.process, Signal::CONT));
    }
}
