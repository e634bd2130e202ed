//! Where a file's bytes are: on a `disk` that all ranks share, or at `home` in one rank's private directory.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cmde_protocol::job::PRIVATE_DIRECTORY_VARIABLE;

use crate::mpi::error::Class;
use crate::mpi::{Error, Result, runtime};

/// ROMIO takes these before a name, to choose its driver.
const DRIVERS: [&str; 6] = ["ufs:", "nfs:", "lustre:", "gpfs:", "xfs:", "panfs:"];

/// A place in the file, and a length.
pub type Run = (u64, usize);

pub trait Storage {
    fn create(&self, is_exclusive: bool) -> Result;
    fn delete(&self) -> Result;
    /// Checks that the file can be used in this way, and returns its size.
    fn begin(&self, reads: bool, writes: bool) -> Result<u64>;
    fn size(&self) -> Result<u64>;
    fn resize(&self, size: u64, may_shrink: bool) -> Result;
    /// Reads the runs, and stops short at the end of the file.
    fn read(&self, runs: &[Run], is_atomic: bool) -> Result<Vec<u8>>;
    fn write(&self, runs: &[Run], data: &[u8], is_atomic: bool) -> Result;
    fn sync(&self) -> Result;
}

pub fn path_of(name: &[u8]) -> Result<PathBuf> {
    let name =
        DRIVERS.iter().find_map(|driver| name.strip_prefix(driver.as_bytes())).unwrap_or(name);
    std::path::absolute(OsStr::from_bytes(name))
        .map_err(|error| error!(BadFile, "\"{}\" names no file: {error}", name.escape_ascii()))
}

/// Whether the file goes back with this process, so that a replay must do to it again all that was done.
pub fn is_private(path: &Path) -> bool {
    let is_in = |private: PathBuf| {
        path.starts_with(&private)
            || private.canonicalize().is_ok_and(|real| path.starts_with(real))
    };
    runtime::is_singleton()
        || std::env::var_os(PRIVATE_DIRECTORY_VARIABLE).map(PathBuf::from).is_some_and(is_in)
}

pub fn error_of(path: &Path, number: i32) -> Error {
    let error = io::Error::from_raw_os_error(number);
    let class = match error.kind() {
        ErrorKind::NotFound => Class::NoSuchFile,
        ErrorKind::AlreadyExists => Class::FileExists,
        ErrorKind::PermissionDenied => Class::Access,
        ErrorKind::ReadOnlyFilesystem => Class::ReadOnly,
        ErrorKind::StorageFull => Class::NoSpace,
        ErrorKind::QuotaExceeded => Class::Quota,
        ErrorKind::ResourceBusy | ErrorKind::ExecutableFileBusy => Class::FileInUse,
        ErrorKind::InvalidFilename | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
            Class::BadFile
        }
        ErrorKind::OutOfMemory => Class::NoMemory,
        _ => Class::Io,
    };
    Error::new(class, format!("{}: {error}", path.display()))
}
