//! Keeps a replay from destroying a file that MPI-IO has written. A program removes, renames or
//! empties such files through libc, and a replay would do that again, to data that no one will write again.
//!
//! Such a call is marked in the log before it is made, and again after. Marks are no observations that
//! a replay must ask for, since programs first look whether the file is there.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::c::system::Decoy;
use crate::engine::{FILE_MARK, Journal};
use crate::state::Mpi;

#[derive(Default)]
pub struct Guard {
    /// The files that this rank has opened for writing, or deleted, through MPI-IO, and what it has
    /// renamed them to.
    guarded: RefCell<FxHashSet<u64>>,
    decoys: RefCell<Vec<Decoy>>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Mark {
    call: u64,
    /// The requests that the rank had made, by which a replay knows that it has passed the mark.
    place: u64,
    files: [u64; 2],
    /// Whether the first of the files was there.
    existed: i32,
    /// [`INTENT`] before the call.
    errno: i32,
}

const INTENT: i32 = -1;

/// How the log names the file at this absolute path.
pub fn name_in_log(path: &Path) -> u64 {
    xxh3_64(path.as_os_str().as_encoded_bytes())
}

impl Guard {
    pub(super) fn add(&self, file: u64) -> u64 {
        self.guarded.borrow_mut().insert(file);
        file
    }

    pub fn hold(&self, decoy: Decoy, journal: &Journal) {
        self.decoys.borrow_mut().push(decoy);
        self.retire_decoys(journal);
    }

    /// What is written from here on may not have been written before, so it must reach the real file.
    pub(super) fn retire_decoys(&self, journal: &Journal) {
        let mut decoys = self.decoys.borrow_mut();
        decoys.retain(Decoy::is_open);
        if !decoys.is_empty() && journal.file_outcomes().all(|(file, _)| file == FILE_MARK) {
            decoys.drain(..).for_each(Decoy::retire);
        }
    }
}

fn leading_marks(journal: &Journal) -> impl Iterator<Item = Mark> {
    let marks = journal.file_outcomes().take_while(|(file, _)| *file == FILE_MARK);
    marks.map(|(_, bytes)| bytemuck::pod_read_unaligned(bytes))
}

fn names_any(journal: &Journal, files: &[u64]) -> bool {
    journal.file_outcomes().any(|(file, bytes)| match file {
        FILE_MARK => bytemuck::pod_read_unaligned::<Mark>(bytes)
            .files
            .iter()
            .any(|file| files.contains(file)),
        file => files.contains(&file),
    })
}

pub enum Guarded<T> {
    /// MPI-IO has nothing to do with it.
    No,
    /// With the number of its error, or zero.
    DoneBefore(i32),
    Done(T, i32),
}

/// Does `destroy`, which is libc's `function` and gives the number of its error too, if the one or
/// two files at these absolute `paths` need guarding.
pub fn destroy_once<T>(
    mpi: Mpi,
    function: &str,
    paths: &[PathBuf],
    destroy: impl FnOnce() -> (T, i32),
) -> Guarded<T> {
    let (Some(first), Some(last)) = (paths.first(), paths.last()) else { return Guarded::No };
    let files = [first, last].map(|path| name_in_log(path));
    let call = xxh3_64(&[function.as_bytes(), bytemuck::bytes_of(&files)].concat());
    let is_guarded = files.iter().any(|file| mpi.guard.guarded.borrow().contains(file));
    let mut session = mpi.session();
    let (place, life) = (session.engine.requests_made(), session.lives);
    let journal = &mut session.engine.journal;
    journal
        .skip_file_outcomes(leading_marks(journal).take_while(|mark| mark.place < place).count());
    if is_guarded {
        mpi.guard.guarded.borrow_mut().extend(files);
    }

    let is_this = |mark: &Mark| (mark.call, mark.place) == (call, place);
    let logged =
        leading_marks(journal).enumerate().find(|(_, mark)| is_this(mark) && mark.errno == INTENT);
    let intent = match logged {
        Some((ahead, intent)) => {
            journal.skip_file_outcomes(ahead + 1);
            intent
        }
        // The log goes on, so an earlier life came past here, before it knew the file for one to guard.
        None if journal.file_outcomes().next().is_some()
            && (is_guarded || names_any(journal, &files)) =>
        {
            return Guarded::DoneBefore(0);
        }
        None if !is_guarded => return Guarded::No,
        None => {
            let intent = Mark {
                call,
                place,
                files,
                existed: first.symlink_metadata().is_ok().into(),
                errno: INTENT,
            };
            journal.log_file([FILE_MARK, 0], bytemuck::bytes_of(&intent), true);
            intent
        }
    };
    loop {
        let journal = &mut session.engine.journal;
        let next = leading_marks(journal).next();
        if let Some(outcome) = next.filter(|mark| is_this(mark) && mark.errno != INTENT) {
            journal.skip_file_outcomes(1);
            return Guarded::DoneBefore(outcome.errno);
        }
        let life = session.lives;
        session.await_causes();
        if session.lives == life {
            break;
        }
    }
    let (result, errno) = destroy();
    // An earlier life may have died between the call and its mark.
    let was_done = (logged.is_some() || session.lives != life)
        && errno == if intent.existed != 0 { libc::ENOENT } else { libc::EEXIST };
    let outcome = Mark { errno: if was_done { 0 } else { errno }, ..intent };
    session.engine.journal.log_file([FILE_MARK, 0], bytemuck::bytes_of(&outcome), true);
    if was_done { Guarded::DoneBefore(0) } else { Guarded::Done(result, errno) }
}
