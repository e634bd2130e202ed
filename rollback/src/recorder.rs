//! Notes how to undo a change, before it is made. Paths are absolute, with no link among their
//! directories.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rangemap::RangeSet;

use crate::claim;
use crate::log::{Entry, Fact, Log};
use crate::place::{PATIENCE, POLL, Place};
use crate::state::{Glance, State};

/// Bytes are kept in blocks, so that small writes make few entries.
const BLOCK_BYTES: u64 = 256 * 1024;
const NOTHING: Range<u64> = 0..0;

/// The process must not go on.
#[derive(Debug)]
pub struct Stop;

/// What this recorder has put in the current log about a path.
#[derive(Default)]
struct Noted {
    /// Those of the file's bytes that an undo would need, and that are not in the log.
    unkept: RangeSet<u64>,
    is_destroyed: bool,
}

pub struct Recorder {
    pub(crate) place: Place,
    pub(crate) stamp: u64,
    is_contained: bool,
    /// Runs the work that opens and closes the user's files.
    run: fn(&mut dyn FnMut()),
    noted: BTreeMap<PathBuf, Noted>,
    seen: BTreeSet<PathBuf>,
}

impl Recorder {
    /// For the current interval of the life with this stamp.
    pub fn new(place: Place, stamp: u64, is_contained: bool, run: fn(&mut dyn FnMut())) -> Self {
        Self { place, stamp, is_contained, run, noted: BTreeMap::new(), seen: BTreeSet::new() }
    }

    /// Whether another rank or job writes the file.
    pub fn is_shared(&self, path: &Path) -> bool {
        self.place.peek(path).is_some_and(|claim| {
            claim.writer != self.place.rank || claim.has(claim::SHARED | claim::FOREIGN)
        })
    }

    /// The file may be made or lengthened, and these of its bytes overwritten.
    pub fn before_write(&mut self, path: &Path, bytes: Range<u64>) -> Result<(), Stop> {
        self.note(path, bytes, false, None)
    }

    /// A file, a link or an empty directory.
    pub fn before_remove(&mut self, path: &Path) -> Result<(), Stop> {
        if self.await_writer(path).map(|_| path.symlink_metadata().is_ok())? {
            return self.before_destroy(path, 0);
        }
        // What turns up there is not this rank's, and a replay must not remove it if it is another's.
        self.note_seen(path)
    }

    /// The file will be cut to `len`, replaced or made.
    pub fn before_destroy(&mut self, path: &Path, len: u64) -> Result<(), Stop> {
        self.note(path, len..u64::MAX, true, None)
    }

    pub fn before_rename(&mut self, old: &Path, new: &Path) -> Result<(), Stop> {
        self.before_remove(old)?;
        if old.symlink_metadata().is_err() {
            return Ok(());
        }
        if [old, new]
            .iter()
            .any(|path| self.place.peek(path).is_some_and(|claim| claim.has(claim::EXEMPT)))
        {
            [old, new].iter().for_each(|path| self.exempt(path));
        }
        self.before_destroy(new, 0)?;
        if fs::symlink_metadata(old).is_ok_and(|metadata| metadata.is_dir()) {
            for entry in fs::read_dir(old).into_iter().flatten().flatten() {
                self.before_rename(&entry.path(), &new.join(entry.file_name()))?;
            }
        }
        Ok(())
    }

    /// For what libc has just made under a name of its own choice.
    pub fn after_create(&mut self, path: &Path) -> Result<(), Stop> {
        self.note(path, NOTHING, false, Some(State::Absent))
    }

    /// Whether the directory that is there is one that an earlier life made, and that could not be
    /// taken away. Making it then counts as done.
    pub fn adopts_directory(&mut self, path: &Path) -> Result<bool, Stop> {
        if !self
            .place
            .peek(path)
            .is_some_and(|claim| claim.has(claim::LEFT) && claim.writer == self.place.rank)
        {
            return Ok(false);
        }
        self.after_create(path).map(|()| true)
    }

    /// From now on, the file is never taken back.
    pub fn exempt(&self, path: &Path) {
        self.flag(path, claim::EXEMPT)
    }

    /// Until the rank next opens it.
    pub fn note_left_open(&self, path: &Path) {
        self.flag(path, claim::OPEN)
    }

    fn flag(&self, path: &Path, flag: u32) {
        if let Ok(mut held) = self.place.hold(path) {
            held.claim.flags |= flag;
            let _ = held.save();
        }
    }

    pub fn before_read(&mut self, path: &Path) -> Result<(), Stop> {
        if self.seen.contains(path) || self.noted.contains_key(path) {
            return Ok(());
        }
        if self.await_writer(path)? {
            self.flag(path, claim::READ);
        }
        self.note_seen(path)
    }

    /// Also if nobody writes it yet.
    fn note_seen(&mut self, path: &Path) -> Result<(), Stop> {
        if !self.seen.insert(path.into()) {
            return Ok(());
        }
        self.with_log(|_, log| {
            log.add(
                &Entry { path: path.into(), sequence: 0, fact: Fact::Seen(Glance::at(path)) },
                None,
            )
        })
    }

    /// As [`Self::await_writer`], for all that is in a directory.
    pub fn await_listing(&self, directory: &Path) -> Result<bool, Stop> {
        self.await_writer(&claim::listing(directory))
    }

    /// If another rank has claimed the path, waits until that one's replay has made it again, and
    /// returns true.
    pub fn await_writer(&self, path: &Path) -> Result<bool, Stop> {
        let is_anothers = |claim: &claim::Claim| {
            (claim.writer != self.place.rank || claim.has(claim::SHARED))
                && !claim.has(claim::EXEMPT | claim::FOREIGN)
        };
        let Some(claim) = self.place.peek(path).filter(is_anothers) else { return Ok(false) };
        let behind = Place::new(&self.place.job, claim.writer).behind();
        let is_missing =
            || claim.has(claim::UNDONE) && claim.writer != self.place.rank && behind.exists();
        if (0..PATIENCE).all(|_| is_missing().then(|| std::thread::sleep(POLL)).is_some()) {
            let cause = format!(
                "rank {} needs {}, which rank {} has yet to write again",
                self.place.rank,
                path.display(),
                claim.writer
            );
            let _ = fs::write(self.place.conflict(self.stamp), cause);
            return Err(Stop);
        }
        Ok(true)
    }

    fn note(
        &mut self,
        path: &Path,
        bytes: Range<u64>,
        destroys: bool,
        was: Option<State>,
    ) -> Result<(), Stop> {
        if path.starts_with(&self.place.job) || path.starts_with(claim::directory(&self.place.job))
        {
            return Ok(());
        }
        let bytes = match bytes.is_empty() {
            true => NOTHING,
            false => {
                bytes.start - bytes.start % BLOCK_BYTES
                    ..bytes.end.checked_next_multiple_of(BLOCK_BYTES).unwrap_or(u64::MAX)
            }
        };
        match self.noted.get(path) {
            Some(noted) if (noted.is_destroyed || !destroys) && !noted.unkept.overlaps(&bytes) => {
                return self.check_fence();
            }
            Some(_) => {}
            None => drop(self.await_writer(path)?),
        }
        self.with_log(|recorder, log| {
            let mut held = recorder.place.hold(path)?;
            let claim = &mut held.claim;
            claim.sequence += 1;
            claim.flags &= !(claim::LEFT | claim::OPEN);
            claim.flags |= if claim.writer == recorder.place.rank { 0 } else { claim::SHARED };
            held.save()?;
            let claim = held.claim;
            let mut add = |fact, source: Option<(&File, u64)>| {
                log.add(&Entry { path: path.into(), sequence: claim.sequence, fact }, source)
            };
            let is_new = !recorder.noted.contains_key(path);
            let noted = recorder.noted.entry(path.into()).or_default();
            if is_new && !claim.has(claim::EXEMPT) {
                let state = was.map_or_else(|| State::of(path), Ok)?;
                if let State::File { len: len @ 1.., .. } = state {
                    noted.unkept.insert(0..len);
                }
                let directory = path
                    .parent()
                    .filter(|_| recorder.is_contained)
                    .and_then(|parent| fs::metadata(parent).ok());
                add(
                    Fact::Was { state, directory: directory.map(|metadata| metadata.ino()) },
                    None,
                )?;
            }
            // Each of a thousand ranks would keep the rest of the one file that they share.
            let is_a_guess = bytes.end == u64::MAX && !destroys;
            if !claim
                .has(claim::FOREIGN | claim::EXEMPT | if is_a_guess { claim::SHARED } else { 0 })
            {
                for range in noted.unkept.overlapping(&bytes) {
                    let range = range.start.max(bytes.start)..range.end.min(bytes.end);
                    match File::open(path) {
                        // Another process of the rank has removed it, and kept its bytes first.
                        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                        file => add(Fact::Held(range.clone()), Some((&file?, range.start)))?,
                    }
                }
            }
            if !bytes.is_empty() {
                noted.unkept.remove(bytes);
            }
            if destroys && !std::mem::replace(&mut noted.is_destroyed, true) {
                add(Fact::Destroyed, None)?;
            }
            Ok(())
        })
    }

    /// The program goes on if the log cannot be written, and the log can then not be undone.
    fn with_log(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Log) -> io::Result<()>,
    ) -> Result<(), Stop> {
        let (now, mut work, mut is_done) =
            (self.place.stamped("now", self.stamp), Some(work), false);
        (self.run)(&mut || {
            is_done = work.take().is_some_and(|work| {
                Log::open_to_add(&now).and_then(|mut log| work(self, &mut log)).is_ok()
            });
        });
        if !is_done {
            self.check_fence()?;
            let _ = Log::mark_incomplete(&now);
        }
        Ok(())
    }

    /// A process outlives its life while its executor is frozen, and its files are then another's.
    fn check_fence(&self) -> Result<(), Stop> {
        if self.place.stamped("fenced", self.stamp).is_symlink() { Err(Stop) } else { Ok(()) }
    }
}
