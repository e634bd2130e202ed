//! Keeps a replay from destroying a file that MPI-IO has written. A program removes, renames or
//! empties such files through libc, and a replay would do that again, to data that no one will write again.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::state::Mpi;

/// The files that this rank has opened for writing, or deleted, through MPI-IO.
#[derive(Default)]
pub struct Used(RefCell<FxHashSet<u64>>);

/// How the log names the file at this absolute path.
pub fn name_in_log(path: &Path) -> u64 {
    xxh3_64(path.as_os_str().as_bytes())
}

pub(super) fn note_use(mpi: Mpi, file: u64) -> u64 {
    mpi.used_files.0.borrow_mut().insert(file);
    file
}

pub enum Guarded<T> {
    /// MPI-IO has nothing to do with it.
    No,
    DoneBefore,
    Done(T),
}

/// Does `destroy`, which is libc's `function`, if the files at `paths` need guarding.
pub fn destroy_once<T>(
    mpi: Mpi,
    function: &str,
    paths: &[&[u8]],
    destroy: impl FnOnce() -> T,
) -> Guarded<T> {
    let absolute =
        paths.iter().filter_map(|path| std::path::absolute(OsStr::from_bytes(path)).ok());
    let files: Vec<u64> = absolute.map(|path| name_in_log(&path)).collect();
    let call = xxh3_64(&[function.as_bytes(), bytemuck::cast_slice(&files)].concat());
    let is_used = files.iter().any(|file| mpi.used_files.0.borrow().contains(file));
    let mut session = mpi.session();
    loop {
        let life = session.lives;
        if session.engine.journal.recall_destruction(call, &files, is_used) {
            return Guarded::DoneBefore;
        }
        if !is_used {
            return Guarded::No;
        }
        session.await_causes();
        if session.lives == life {
            let result = destroy();
            session.engine.journal.log_destruction(call);
            return Guarded::Done(result);
        }
    }
}
