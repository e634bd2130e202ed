//! Where things are in a journal.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cmde_protocol::{Incarnation, SavepointId, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::FileId;

const INCARNATION_BITS: u32 = 24;
const POLLS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(250));

/// A number that is greater for each later incarnation of a rank.
pub fn stamp(incarnation: Incarnation) -> u64 {
    incarnation.attempt.0 << INCARNATION_BITS | u64::from(incarnation.number.0)
}

pub(crate) fn attempt_of(stamp: u64) -> u64 {
    stamp >> INCARNATION_BITS
}

/// The moment of an image. The default is the job's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Point {
    pub(crate) number: u64,
    pub(crate) stamp: u64,
    pub(crate) savepoint: Option<SavepointId>,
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

    pub fn directory(&self) -> PathBuf {
        self.job.join(self.rank.to_string())
    }

    pub(crate) fn numbered(&self, kind: &str, number: u64) -> PathBuf {
        self.directory().join(format!("{kind}-{number}"))
    }

    /// Lowest first.
    pub(crate) fn numbers(&self, kind: &str) -> io::Result<Vec<u64>> {
        listed(&self.directory(), |name| name.strip_prefix(kind)?.strip_prefix('-')?.parse().ok())
    }

    pub(crate) fn kept(&self, id: FileId) -> PathBuf {
        self.numbered("kept", id.0)
    }

    /// The file that names the job's newest attempt, from its start until its end.
    pub(crate) fn marker(&self) -> PathBuf {
        self.job.join("attempt")
    }

    /// The job's marker and the rank's first log are written without waiting for the disk.
    pub(crate) fn sync_beginnings(&self) -> io::Result<()> {
        let paths = [self.marker(), self.job.clone(), self.numbered("log", 1), self.directory()];
        paths
            .iter()
            .try_for_each(|path| present(File::open(path))?.map_or(Ok(()), |file| file.sync_all()))
    }

    pub(crate) fn mapped(&self) -> PathBuf {
        self.job.with_file_name("mapped")
    }

    pub(crate) fn all_ranks(&self) -> io::Result<Vec<Self>> {
        let ranks = listed(&self.job, |name| name.parse().ok())?;
        Ok(ranks.into_iter().map(|rank| Self::new(&self.job, rank)).collect())
    }

    /// Whether a rank of the job keeps a hard link to this file for an undo.
    pub fn keeps(&self, id: FileId) -> bool {
        let keeps = |rank: &Self| rank.kept(id).exists();
        keeps(self) || self.all_ranks().is_ok_and(|ranks| ranks.iter().any(keeps))
    }
}

/// A directory that is missing has nothing in it.
pub(crate) fn listed<T: Ord>(
    directory: &Path,
    parse: impl Fn(&str) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut found = Vec::new();
    let Some(entries) = present(fs::read_dir(directory))? else { return Ok(found) };
    for entry in entries {
        found.extend(entry?.file_name().to_str().and_then(&parse));
    }
    found.sort();
    Ok(found)
}

pub(crate) fn present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Returns false if `is_held` for all that time. The pauses grow, or a thousand ranks that wait for one
/// lock would leave its holder no core.
pub(crate) fn outwait(patience: Duration, mut is_held: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while is_held() {
        if began.elapsed() > patience {
            return false;
        }
        std::thread::sleep((began.elapsed() / 4).clamp(POLLS.0, POLLS.1));
    }
    true
}

/// Returns false if another has held it all that time, which may be one that has been stopped for
/// good. A file system without locks lets everyone in.
pub(crate) fn lock_within(file: &File, patience: Duration) -> bool {
    outwait(patience, || matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
}

pub(crate) fn open_or_create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

const NOTE: codec::Format = codec::Format { name: "journal's note", magic: *b"CMDN", version: 1 };

/// Puts a file in place whole, or not at all.
pub(crate) fn replace(path: &Path, bytes: &[u8], syncs: bool) -> io::Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, bytes)?;
    syncs.then(|| File::open(&draft)?.sync_data()).transpose()?;
    fs::rename(draft, path)?;
    path.parent().filter(|_| syncs).map_or(Ok(()), |directory| File::open(directory)?.sync_all())
}

pub(crate) fn store(path: &Path, note: &impl Serialize, syncs: bool) -> io::Result<()> {
    replace(path, &codec::seal(NOTE, note, &[]), syncs)
}

/// The default if there is none.
pub(crate) fn load<T: DeserializeOwned + Default>(path: &Path) -> io::Result<T> {
    let Some(sealed) = present(fs::read(path))? else { return Ok(T::default()) };
    codec::unseal(NOTE, &sealed).map(|(note, _)| note).map_err(io::Error::other)
}

/// Removes the journal of a job that has ended, and the directory around it if that was the last.
pub fn discard(job: &Path) {
    let place = Place::new(job, 0);
    // Of all the executors that are told, one succeeds.
    let (Some(base), Ok(())) = (job.parent(), fs::remove_file(place.marker())) else { return };
    let _ = fs::remove_dir_all(job);
    let is_a_job = |entry: fs::DirEntry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit();
    if fs::read_dir(base).is_ok_and(|entries| !entries.flatten().any(is_a_job)) {
        // Version 1 kept its claims there.
        for shared in [place.mapped(), base.join("claims")] {
            let _ = fs::remove_dir_all(shared);
        }
        let _ = fs::remove_dir(base);
    }
}
