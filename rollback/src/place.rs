//! Where things are in a journal.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cmde_protocol::{Life, SavepointId};
use serde::{Deserialize, Serialize};

const INCARNATION_BITS: u32 = 24;
pub(crate) const POLL: Duration = Duration::from_millis(2);
/// Counted in polls, because a rank's readings of a clock are logged.
pub(crate) const PATIENCE: u32 = 5_000;

/// A number that is greater for each later life of a rank.
pub fn stamp(life: Life) -> u64 {
    life.attempt.0 << INCARNATION_BITS | u64::from(life.incarnation.0)
}

pub(crate) fn attempt_of(stamp: u64) -> u64 {
    stamp >> INCARNATION_BITS
}

/// The file that names a job's newest attempt, from its start until its end.
pub(crate) fn marker_of(job: &Path) -> PathBuf {
    job.join("attempt")
}

/// The moment of an image. The default is the job's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Point {
    pub(crate) number: u64,
    pub(crate) stamp: u64,
    pub(crate) savepoint: Option<SavepointId>,
}

impl Point {
    pub(crate) fn name(self) -> String {
        let savepoint = self.savepoint.map_or(String::new(), |id| format!("-{}", id.0));
        format!("{}-{}{savepoint}", self.number, self.stamp)
    }

    fn parse(name: &str) -> Option<Self> {
        let mut numbers = name.split('-').map(|part| part.parse().ok());
        Some(Self {
            number: numbers.next()??,
            stamp: numbers.next()??,
            savepoint: numbers.next().flatten().map(SavepointId),
        })
    }
}

/// One rank's part of a job's journal.
#[derive(Clone, Debug)]
pub struct Place {
    pub(crate) job: PathBuf,
    pub(crate) rank: u32,
}

impl Place {
    pub fn new(job: &Path, rank: u32) -> Self {
        Self { job: job.into(), rank }
    }

    /// The reverse of [`Self::directory`].
    pub fn at(directory: &Path) -> Option<Self> {
        Some(Self::new(directory.parent()?, directory.file_name()?.to_str()?.parse().ok()?))
    }

    pub fn directory(&self) -> PathBuf {
        self.job.join(self.rank.to_string())
    }

    /// The rank's replay has made again all that other ranks may have heard of.
    pub fn note_caught_up(&self) {
        let _ = fs::remove_file(self.behind());
    }

    pub(crate) fn behind(&self) -> PathBuf {
        self.directory().join("behind")
    }

    pub(crate) fn log(&self, point: Point) -> PathBuf {
        self.directory().join(point.name())
    }

    pub(crate) fn stamped(&self, kind: &str, stamp: u64) -> PathBuf {
        self.directory().join(format!("{kind}-{stamp}"))
    }

    pub(crate) fn conflict(&self, stamp: u64) -> PathBuf {
        self.job.join(format!("conflict-{}", attempt_of(stamp)))
    }

    /// Oldest first.
    pub(crate) fn points(&self) -> io::Result<Vec<Point>> {
        listed(&self.directory(), Point::parse)
    }

    pub(crate) fn stamps(&self, kind: &str) -> io::Result<Vec<u64>> {
        listed(&self.directory(), |name| name.strip_prefix(kind)?.strip_prefix('-')?.parse().ok())
    }

    pub(crate) fn all_ranks(&self) -> io::Result<Vec<Self>> {
        Ok(listed(&self.job, |name| name.parse().ok())?
            .into_iter()
            .map(|rank| Self::new(&self.job, rank))
            .collect())
    }
}

fn listed<T: Ord>(directory: &Path, parse: impl Fn(&str) -> Option<T>) -> io::Result<Vec<T>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        found.extend(entry?.file_name().to_str().and_then(&parse));
    }
    found.sort();
    Ok(found)
}

/// Returns false if another has held it for so many polls, which may be one that has been stopped
/// for good. A file system without locks lets everyone in.
pub(crate) fn lock_within(file: &File, polls: u32) -> bool {
    (0..polls).any(|_| {
        let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        if is_held {
            std::thread::sleep(POLL);
        }
        !is_held
    })
}

pub(crate) fn open_or_create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}
