//! One incarnation's use of files. Each method stands for a call that is about to be made, and may be
//! tried again after a [`Halt`]. Paths are absolute, with no symbolic link among their directories.

mod answers;
mod changes;
mod contents;
mod intervals;
mod leftovers;
mod looks;
mod names;
mod opens;
mod strangers;
mod tokens;
mod uses;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use self::answers::Answers;
pub use self::answers::Listed;
use self::changes::Changes;
pub(crate) use self::intervals::Beginning;
use self::leftovers::Leftovers;
use self::uses::Uses;
use crate::claim::Use;
use crate::claims::Key;
use crate::log::Log;
use crate::record::Record;
use crate::steps::Steps;
use crate::traces::Traces;
use crate::write_behind::WriteBehind;
use crate::{FileId, Halt, Point};

/// Where software is installed. Most of a program's start is spent looking there.
const INSTALLED: [&str; 9] =
    ["/usr", "/lib", "/lib32", "/lib64", "/bin", "/sbin", "/etc", "/nix/store", "/cvmfs"];
/// Kinds of [`Key`] for answers.
const STATUS: u64 = 3;
const READING: u64 = 4;
const ABSENT: Verdict = Verdict::Refused(libc::ENOENT);

#[derive(Clone, Default)]
pub struct Settings {
    /// How many the job has when the incarnation begins.
    pub ranks: u32,
    /// The job's own.
    pub directory: PathBuf,
    pub is_script: bool,
    /// Whether the cluster goes on after a loss of power.
    pub is_durable: bool,
    /// Whether an earlier incarnation is known to have changed files.
    pub has_changed_files: bool,
}

impl Settings {
    /// Looks at such a path are not recorded. In return, a change there concerns every rank.
    pub fn is_installed(&self, path: &Path) -> bool {
        let is_system = |path: &Path| INSTALLED.iter().any(|top| path.starts_with(top));
        let bytes = path.as_os_str().as_encoded_bytes();
        (is_system(path) && !(is_system(&self.directory) && path.starts_with(&self.directory)))
            || memchr::memmem::find(bytes, b"/lib/python3").is_some()
    }

    fn is_used_by_all(&self, path: &Path) -> bool {
        self.directory.starts_with(path) || self.is_installed(path)
    }
}

/// A regular file whose contents are about to change.
pub struct Target<'a> {
    /// Opened by `O_PATH` or otherwise.
    pub file: &'a File,
    pub id: FileId,
    pub len: u64,
    pub path: Option<&'a Path>,
}

/// What is to become of a call.
pub enum Verdict {
    Proceed,
    /// It fails with this error.
    Refused(i32),
    /// It succeeds without being made.
    Done,
    /// It is a word from libmp, and returns this.
    Ticket(u64),
    /// It opens this.
    Instead(File),
    /// Its bytes are in the file already, and end there.
    PassedOver {
        len: u64,
        end: u64,
    },
    /// It gets this file's status, with another length and time of change.
    Status {
        file: File,
        len: u64,
        modified: Option<(i64, i64)>,
    },
    /// It reads from these entries.
    Listing(Arc<[Listed]>),
}

pub struct Recorder {
    settings: Settings,
    stamp: u64,
    /// Not empty once a later incarnation has taken over.
    fence: File,
    log: Log,
    point: Point,
    /// The points of the last two images that were stored.
    stored: [Option<Point>; 2],
    uses: Uses,
    /// The program's own, and those through MPI-IO.
    changes: [Changes; 2],
    leftovers: Leftovers,
    answers: Answers,
    /// As in [`crate::record::Header`].
    owed: BTreeSet<OsString>,
    steps: Steps,
    /// The files and directories that have changed since the last image.
    unsynced: BTreeSet<PathBuf>,
    /// The kinds of remark that this interval's log has.
    remarks: Vec<std::mem::Discriminant<Record>>,
    /// As in [`crate::record::Header`], and whether this interval's log has the first.
    progress: (u64, bool),
    replays_to: Option<u64>,
    traces: Traces,
    write_behind: WriteBehind,
    /// The latest of the [`Record::Disturbed`] in this interval's log.
    disturbed_since: Option<u64>,
    /// What is written to these is not seen.
    mapped: BTreeSet<FileId>,
    /// As in [`crate::unwatched`], and the files that may be in it in this interval.
    unwatched: File,
    announced: Vec<FileId>,
}

impl Recorder {
    /// Runs the methods that stand for one call, and makes their records as durable as they need to be.
    pub fn record<T>(
        &mut self,
        is_of_mpi_io: bool,
        work: impl FnOnce(&mut Self) -> Result<T, Halt>,
    ) -> Result<T, Halt> {
        if self.fence.metadata()?.len() > 0 {
            return Err(Halt::Fenced);
        }
        self.log.is_of_mpi_io = is_of_mpi_io;
        let result = work(self);
        self.log.is_of_mpi_io = false;
        let result = result?;
        self.log.commit()?;
        Ok(result)
    }

    /// The rank has made so many MPI requests by the call that is being recorded. A replay is known by
    /// that to be past the call, whichever of the rank's messages have been lost.
    pub fn note_progress(&mut self, requests: u64) -> Result<(), Halt> {
        let requests = requests.max(self.progress.0);
        if (self.settings.ranks > 1 || requests > 0) && self.progress != (requests, true) {
            self.log.add(Record::Progress(requests))?;
            self.progress = (requests, true);
        }
        Ok(())
    }

    /// Whether a replay has appends to pass over, and so must not see its files' true lengths.
    pub fn hides_lengths(&self) -> bool {
        self.leftovers.has_appends()
    }

    pub fn hidden_length(&self, id: FileId) -> Option<u64> {
        self.leftovers.length(id)
    }

    /// A lone rank that has made an MPI request may have spawned others since.
    fn may_have_peers(&self) -> bool {
        self.settings.ranks > 1 || self.progress.0 > 0
    }

    fn parts(&mut self) -> (&mut Changes, &mut Log, &mut Uses) {
        (&mut self.changes[usize::from(self.log.is_of_mpi_io)], &mut self.log, &mut self.uses)
    }

    /// One of each kind is enough for an interval.
    fn remark(&mut self, record: Record) -> Result<(), Halt> {
        let kind = std::mem::discriminant(&record);
        if !self.remarks.contains(&kind) {
            self.log.add(record)?;
            self.remarks.push(kind);
        }
        Ok(())
    }

    /// The rank may change files in a way that cannot be undone.
    pub fn note_unfollowed(&mut self, cause: String) -> Result<(), Halt> {
        self.remark(Record::Unfollowed(cause))
    }

    pub fn note_not_alone(&mut self, cause: String) -> Result<(), Halt> {
        self.remark(Record::NotAlone(cause))
    }

    /// A script that has gone back must ask for the steps that it has run before it asks for others.
    pub fn note_step(&mut self, ticket: u64) -> Result<(), Halt> {
        self.steps.note_start(&mut self.log, ticket)
    }

    pub fn note_end_of_step(&mut self, ticket: u64) {
        self.steps.note_end(ticket);
    }

    /// Whether the rank has done something since the last call of this that an image should soon cover.
    pub fn take_wish_for_image(&mut self) -> bool {
        self.steps.take_wish_for_image()
    }

    /// A processor time or the like: `live`, unless an earlier incarnation has had its own.
    pub fn reading(&mut self, kind: &[u8], live: &[u8]) -> Result<Vec<u8>, Halt> {
        let key = Key::of(READING, kind);
        match self.answers.recall(key) {
            Some(logged) => Ok(logged.to_vec()),
            None => Ok(self.answers.add(&mut self.log, key, live).map(|_| live.into())?),
        }
    }

    fn note_change(&mut self, path: &Path) -> Result<(), Halt> {
        self.steps.note_change(&mut self.log, false)?;
        if self.unsynced.contains(path) {
            return Ok(());
        }
        if self.may_have_peers() && self.settings.is_used_by_all(path) {
            self.uses.note(&mut self.log, Key::INSTALLED, Use::Change, path)?;
            let cause = format!("it has changed {}, which any rank may use", path.display());
            self.note_not_alone(cause)?;
        }
        self.unsynced.insert(path.into());
        Ok(())
    }
}

fn occupied(path: &Path) -> Halt {
    Halt::Unsure(format!(
        "after a fault it would replace {}, in which another program has put something meanwhile",
        path.display()
    ))
}
