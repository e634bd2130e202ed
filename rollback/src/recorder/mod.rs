//! One incarnation's use of files. Each method stands for a call that is about to be made, and may be
//! tried again after a [`Halt`]. Paths are absolute, with no symbolic link among their directories.

mod answers;
mod changes;
mod intervals;
mod leftovers;
mod strangers;
mod uses;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cmde_protocol::codec;
use rustix::fs::{MemfdFlags, Mode, OFlags};

pub(crate) use self::answers::Answers;
pub use self::answers::Listed;
use self::changes::Changes;
pub(crate) use self::intervals::Beginning;
use self::leftovers::Leftovers;
use self::uses::Uses;
use crate::claim::{MPI_IO, Use};
use crate::claims::Key;
use crate::identity::{place_of, reach};
use crate::log::Log;
use crate::record::{Digest, Glance, Record};
use crate::traces::Traces;
use crate::{FileId, Found, Halt, Kind, Point, system};

/// Where software is installed. Most of a program's start is spent looking there.
const INSTALLED: [&str; 9] =
    ["/usr", "/lib", "/lib32", "/lib64", "/bin", "/sbin", "/etc", "/nix/store", "/cvmfs"];
/// Kinds of [`Key`] for answers.
const STATUS: u64 = 3;
const READING: u64 = 4;
const ABSENT: Verdict = Verdict::Refused(libc::ENOENT);

#[derive(Clone, Default)]
pub struct Settings {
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
    /// By ticket, whether this incarnation has asked for each step.
    steps: BTreeMap<u64, bool>,
    /// The files and directories that have changed since the last image.
    unsynced: BTreeSet<PathBuf>,
    /// The kinds of remark that this interval's log has.
    remarks: Vec<std::mem::Discriminant<Record>>,
    /// As in [`crate::record::Header`], and whether this interval's log has the first.
    progress: (u64, bool),
    replays_to: Option<u64>,
    traces: Traces,
    /// The latest of the [`Record::Disturbed`] in this interval's log.
    disturbed_since: Option<u64>,
    /// What is written to these is not seen.
    mapped: BTreeSet<FileId>,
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
        if self.settings.ranks > 1 && self.progress != (requests, true) {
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
        if !self.steps.contains_key(&ticket) && self.steps.values().any(|is_asked| !is_asked) {
            let cause = "its replay asks for another `srun` than the one that has run, which cannot be undone";
            return Err(Halt::Unsure(cause.into()));
        } else if self.steps.get(&ticket) != Some(&true) {
            self.log.add(Record::Stepped(ticket))?;
            self.steps.insert(ticket, true);
        }
        Ok(())
    }

    /// A processor time or the like: `live`, unless an earlier incarnation has had its own.
    pub fn reading(&mut self, kind: &[u8], live: &[u8]) -> Result<Vec<u8>, Halt> {
        let key = Key::of(READING, kind);
        match self.answers.recall(key) {
            Some(logged) => Ok(logged.to_vec()),
            None => Ok(self.answers.add(&mut self.log, key, live).map(|_| live.into())?),
        }
    }

    /// The directories and symbolic links on the way to a name.
    pub fn pass(&mut self, through: &[PathBuf]) -> Result<(), Halt> {
        let mut own = through.iter().filter(|path| !self.settings.is_used_by_all(path));
        own.try_for_each(|path| self.uses.hold(&mut self.log, Key::name(path), Use::Read, path))
    }

    /// Returns false if the name is to be taken for absent.
    fn look_up(&mut self, path: &Path) -> Result<bool, Halt> {
        if self.settings.is_used_by_all(path) {
            return Ok(!self.leftovers.is_absent(&self.uses.claims, path)?);
        }
        let is_first = self.uses.note(&mut self.log, Key::name(path), Use::Look, path)?.is_first;
        let is_absent = self.leftovers.is_absent(&self.uses.claims, path)?;
        if is_first && self.settings.is_script {
            let glance = if is_absent { Glance::ABSENT } else { Glance::at(path) };
            self.log.add(Record::Seen(path.into(), glance))?;
        }
        Ok(!is_absent)
    }

    pub fn look(&mut self, path: &Path) -> Result<Verdict, Halt> {
        Ok(if self.look_up(path)? { Verdict::Proceed } else { ABSENT })
    }

    pub fn status(&mut self, path: &Path) -> Result<Verdict, Halt> {
        if !self.look_up(path)? {
            return Ok(ABSENT);
        }
        let Some(file) = reach(path)? else { return Ok(Verdict::Proceed) };
        let (found, key) =
            (Found::of(&file)?, Key::of(STATUS, path.as_os_str().as_encoded_bytes()));
        if let Some(len) = found.id().and_then(|id| self.leftovers.length(id)) {
            return Ok(Verdict::Status { file, len, modified: None });
        } else if self.settings.is_installed(path) || self.log.is_of_mpi_io {
            return Ok(Verdict::Proceed);
        }
        // Python lists a directory again when its time has changed, and HDF5 looks at its own file.
        let is_logged = match found.kind {
            Kind::File(id) => {
                self.uses.claims.get(Key::contents(id))?.last_changer() == Some(MPI_IO)
            }
            kind => kind == Kind::Directory,
        };
        let logged = match self.answers.recall(key) {
            Some(logged) => codec::decode(&logged).ok(),
            None if is_logged => {
                let now = file.metadata()?;
                let live = (now.len(), (now.mtime(), now.mtime_nsec()));
                self.answers.add(&mut self.log, key, &codec::encode(&live))?.then_some(live)
            }
            None => None,
        };
        if let Some((len, modified)) = logged {
            return Ok(Verdict::Status { file, len, modified: Some(modified) });
        } else if let Some(id) = found.id() {
            self.uses.note(&mut self.log, Key::contents(id), Use::Look, path)?;
            self.parts().0.note_length(id, found.len);
        }
        Ok(Verdict::Proceed)
    }

    /// If it `begins`, the read is from the directory's first entry.
    pub fn list(&mut self, directory: &Path, begins: bool) -> Result<Verdict, Halt> {
        let key = Key::listing(directory);
        if self.settings.is_installed(directory) {
            return Ok(Verdict::Proceed);
        }
        let is_continued = !begins && self.uses.has(&self.log, key, Use::Look);
        let noted = self.uses.note(&mut self.log, key, Use::Look, directory)?;
        if noted.is_first && self.settings.is_script {
            let is_hidden = |path: &Path| self.leftovers.absent.contains_key(path.as_os_str());
            self.log
                .add(Record::Listed(directory.into(), Glance::of_listing(directory, is_hidden)))?;
        }
        let hidden = self.leftovers.absent_in(&self.uses.claims, directory)?;
        let (log, claim) = (&mut self.log, &noted.before);
        if !is_continued
            && !(begins && self.answers.begin_listing(log, directory, claim, &hidden)?)
        {
            self.uses.hold(&mut self.log, key, Use::Read, directory)?;
        }
        Ok(self.answers.listing(directory).map_or(Verdict::Proceed, Verdict::Listing))
    }

    /// `flags` are those of `open`.
    pub fn open(&mut self, path: &Path, flags: i32) -> Result<Verdict, Halt> {
        let verdict = self.open_or_create(path, flags)?;
        let keeps_contents = flags & (libc::O_TRUNC | libc::O_EXCL | libc::O_APPEND) == 0;
        if keeps_contents && flags & libc::O_ACCMODE != libc::O_RDONLY && !self.log.is_of_mpi_io {
            self.parts().0.extended.insert(path.into());
        }
        Ok(verdict)
    }

    /// Whether a write at this position of a descriptor without `O_APPEND` is to count as an append.
    pub fn is_extending(&mut self, target: &Target, position: u64) -> bool {
        position == self.leftovers.length(target.id).unwrap_or(target.len)
            && target.path.is_some_and(|path| self.parts().0.extended.contains(path))
    }

    fn open_or_create(&mut self, path: &Path, flags: i32) -> Result<Verdict, Halt> {
        let (access, creates) = (flags & libc::O_ACCMODE, flags & libc::O_CREAT != 0);
        let is_there = self.look_up(path)?;
        let Some(file) = reach(path)? else {
            return if creates {
                self.create(path, access).map(|()| Verdict::Proceed)
            } else {
                Ok(Verdict::Proceed)
            };
        };
        let found = Found::of(&file)?;
        let Some(id) = found.id().filter(|_| is_there) else {
            return match is_there {
                true => Ok(Verdict::Proceed),
                false if creates => self.adopt_file(path, &file, flags),
                false => Ok(ABSENT),
            };
        };
        if creates && flags & libc::O_EXCL != 0 {
            return Ok(Verdict::Proceed);
        }
        let key = Key::contents(id);
        if access != libc::O_WRONLY && !self.settings.is_installed(path) {
            self.uses.hold(&mut self.log, key, Use::Read, path)?;
        }
        if flags & libc::O_TRUNC != 0 {
            self.truncate(&Target { file: &file, id, len: found.len, path: Some(path) }, 0)?;
        } else if access == libc::O_RDONLY {
            return self.hide_appends(path, &file, id);
        } else if self.log.is_of_mpi_io {
            self.uses.hold(&mut self.log, key, Use::Write, path)?;
        } else {
            // The program may ask the length of what it has open, unseen.
            self.uses.note(&mut self.log, key, Use::Look, path)?;
            self.parts().0.note_length(id, found.len);
        }
        Ok(Verdict::Proceed)
    }

    fn create(&mut self, path: &Path, access: i32) -> Result<(), Halt> {
        self.change_name(path)?;
        self.trace_name(path, None, true)?;
        self.parts().0.note_created(path);
        // The file has no id yet by which to hold it for reading, so its name is held in its place.
        let reads = access != libc::O_WRONLY && !self.log.is_of_mpi_io;
        if reads {
            self.uses.hold(&mut self.log, Key::name(path), Use::Write, path)
        } else {
            Ok(())
        }
    }

    fn adopt(&mut self, path: &Path) -> Result<(), Halt> {
        let (changes, log, uses) = self.parts();
        changes.adopt(log, uses, path)?;
        self.trace_name(path, None, false)?;
        self.note_change(path)
    }

    /// Others' bytes are in the file, so it is not emptied.
    fn adopt_file(&mut self, path: &Path, file: &File, flags: i32) -> Result<Verdict, Halt> {
        let making = libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC | libc::O_NOFOLLOW;
        let flags = OFlags::from_bits_retain((flags & !making) as u32) | OFlags::CLOEXEC;
        let opened =
            rustix::fs::open(place_of(file), flags, Mode::empty()).map_err(|_| occupied(path))?;
        self.adopt(path).map(|()| Verdict::Instead(opened.into()))
    }

    /// A reader gets the file as it was before the appends that a replay has yet to make.
    fn hide_appends(&mut self, path: &Path, file: &File, id: FileId) -> Result<Verdict, Halt> {
        let length = self.leftovers.length(id);
        let is_shared = self.settings.ranks > 1 && !self.settings.is_installed(path);
        if is_shared && self.uses.claims.get(Key::contents(id))?.appenders > length.is_some().into()
        {
            return Err(Halt::Unsure(format!(
                "it reads {}, in which other programs' bytes follow those that a rank has yet to append again",
                path.display()
            )));
        }
        let Some(len) = length else { return Ok(Verdict::Proceed) };
        let copy = rustix::fs::memfd_create("earlier", MemfdFlags::CLOEXEC)
            .map_err(std::io::Error::from)?;
        let copy = File::from(copy);
        system::copy(&File::open(place_of(file))?, 0..len, &copy, 0)?;
        copy.set_len(len)?;
        Ok(Verdict::Instead(copy))
    }

    fn note_change(&mut self, path: &Path) -> Result<(), Halt> {
        if self.unsynced.contains(path) {
            return Ok(());
        }
        if self.settings.ranks > 1 && self.settings.is_used_by_all(path) {
            self.uses.note(&mut self.log, Key::INSTALLED, Use::Change, path)?;
            self.note_not_alone(format!(
                "it has changed {}, which any rank may use",
                path.display()
            ))?;
        }
        self.unsynced.insert(path.into());
        Ok(())
    }

    /// Returns what is under the name.
    fn change_name(&mut self, path: &Path) -> Result<Option<Found>, Halt> {
        if self.leftovers.is_absent(&self.uses.claims, path)? {
            return Err(occupied(path));
        }
        let (changes, log, uses) = self.parts();
        let found = changes.name(log, uses, path)?;
        self.note_change(path)?;
        self.owed.remove(path.as_os_str());
        self.unsynced.extend(path.parent().map(PathBuf::from));
        found
            .and_then(|found| found.id())
            .map_or(Ok(()), |id| self.leftovers.give_up_appends(&self.uses.claims, id))?;
        Ok(found)
    }

    /// For a call that fails if the name is taken.
    pub fn make(&mut self, path: &Path, is_directory: bool) -> Result<Verdict, Halt> {
        match (self.look_up(path)?, Found::at(path)?) {
            (false, Some(found)) if is_directory && found.kind == Kind::Directory => {
                self.adopt(path).map(|()| Verdict::Done)
            }
            (true, Some(_)) => Ok(Verdict::Proceed),
            _ => {
                self.change_name(path)?;
                self.trace_name(path, None, true).map(|()| Verdict::Proceed)
            }
        }
    }

    pub fn remove(&mut self, path: &Path) -> Result<Verdict, Halt> {
        if !self.look_up(path)? {
            return Ok(ABSENT);
        }
        Found::at(path)?.map_or(Ok(()), |_| self.unlink(path)).map(|()| Verdict::Proceed)
    }

    fn unlink(&mut self, path: &Path) -> Result<(), Halt> {
        let Some(found) = self.change_name(path)? else { return Ok(()) };
        if found.kind == Kind::Directory {
            // Whether it can go depends on what is in it.
            self.uses.hold(&mut self.log, Key::listing(path), Use::Read, path)?;
        }
        self.trace_name(path, None, false)?;
        let (changes, log, _) = self.parts();
        changes.unlink(log, path, found)
    }

    /// `flags` are those of `renameat2`.
    pub fn rename(&mut self, old: &Path, new: &Path, flags: u32) -> Result<Verdict, Halt> {
        if !self.look_up(old)? {
            return Ok(ABSENT);
        }
        let occupant = if self.look_up(new)? { Found::at(new)? } else { None };
        let Some(moved) = Found::at(old)? else { return Ok(Verdict::Proceed) };
        let is_refused = occupant.is_some_and(|occupant| {
            let is_unlike = (occupant.kind == Kind::Directory) != (moved.kind == Kind::Directory);
            flags & libc::RENAME_NOREPLACE != 0 || (is_unlike && flags & libc::RENAME_EXCHANGE == 0)
        });
        if is_refused || new.starts_with(old) {
            return Ok(Verdict::Proceed);
        }
        match flags & libc::RENAME_EXCHANGE {
            0 => self.unlink(new)?,
            _ => self.carry(new, old)?,
        }
        self.carry(old, new).map(|()| Verdict::Proceed)
    }

    /// What is at `old`, and all below it, is about to be at `new`.
    fn carry(&mut self, old: &Path, new: &Path) -> Result<(), Halt> {
        let Some(found) = self.change_name(old)? else { return Ok(()) };
        self.change_name(new)?;
        self.trace_name(old, None, false)?;
        self.trace_name(new, Some(old), false)?;
        let (changes, _, uses) = self.parts();
        changes.carry(uses, found, new)?;
        if found.kind != Kind::Directory {
            return Ok(());
        }
        self.uses.hold(&mut self.log, Key::listing(old), Use::Read, old)?;
        match fs::read_dir(old).and_then(|entries| entries.collect::<Result<Vec<_>, _>>()) {
            Ok(entries) => entries
                .iter()
                .try_for_each(|entry| self.carry(&entry.path(), &new.join(entry.file_name()))),
            Err(error) => self.note_unfollowed(format!(
                "it has moved {}, which it cannot list: {error}",
                old.display()
            )),
        }
    }

    pub fn link(&mut self, old: &Path, new: &Path) -> Result<Verdict, Halt> {
        if !self.look_up(old)? {
            return Ok(ABSENT);
        }
        let is_taken = self.look_up(new)? && Found::at(new)?.is_some();
        if !is_taken && Found::at(old)?.is_some_and(|found| found.kind != Kind::Directory) {
            self.carry(old, new)?;
        }
        Ok(Verdict::Proceed)
    }

    /// Before a file that has never had a name gets one. All that is in it is the rank's.
    pub fn link_unnamed(&mut self, target: &Target, new: &Path) -> Result<Verdict, Halt> {
        let verdict = self.make(new, false)?;
        self.log.add(Record::Overwrites(target.id))?;
        self.log.add(Record::Wrote(target.id, 0..target.len))?;
        Ok(verdict)
    }

    pub fn change_mode(&mut self, path: &Path) -> Result<Verdict, Halt> {
        if !self.look_up(path)? {
            return Ok(ABSENT);
        }
        if Found::at(path)?.is_some() {
            let (changes, log, uses) = self.parts();
            changes.name(log, uses, path)?;
            self.note_change(path)?;
        }
        Ok(Verdict::Proceed)
    }

    /// `make` decides by a file's time, so that goes back with its contents.
    pub fn change_times(&mut self, path: &Path) -> Result<Verdict, Halt> {
        self.change_named(path, |recorder, target| recorder.write(target, 0..0, &[]))
    }

    fn note_target(&mut self, target: &Target) -> Result<(), Halt> {
        target.path.inspect(|path| self.traces.identify(path, target.id));
        target.path.map_or(Ok(()), |path| self.note_change(path))
    }

    /// `head` is what will be in those of the bytes that lie in the first page, or else is empty.
    pub fn write(&mut self, target: &Target, bytes: Range<u64>, head: &[u8]) -> Result<(), Halt> {
        let (changes, log, uses) = self.parts();
        changes.write(log, uses, target, bytes.clone())?;
        self.trace_bytes(target, bytes.clone(), head)?;
        self.leftovers.note_write(target.id, bytes);
        self.note_target(target)
    }

    /// Any of these bytes may be written from now on, unseen.
    pub fn map(&mut self, target: &Target, bytes: Range<u64>) -> Result<(), Halt> {
        self.write(target, bytes, &[])?;
        self.mapped.insert(target.id);
        self.log.add(Record::Mapped(target.id))?;
        let place = &self.log.place;
        let job = place.job.file_name().unwrap_or_default().display();
        fs::create_dir_all(place.mapped())?;
        Ok(fs::write(place.mapped().join(format!("{}-{job}", target.id)), [0])?)
    }

    pub fn truncate(&mut self, target: &Target, len: u64) -> Result<(), Halt> {
        self.leftovers.give_up_appends(&self.uses.claims, target.id)?;
        let (changes, log, uses) = self.parts();
        changes.truncate(log, uses, target, len)?;
        self.trace_bytes(target, len..u64::MAX, &[])?;
        self.note_target(target)
    }

    pub fn truncate_named(&mut self, path: &Path, len: u64) -> Result<Verdict, Halt> {
        self.change_named(path, |recorder, target| recorder.truncate(target, len))
    }

    fn change_named(
        &mut self,
        path: &Path,
        change: impl FnOnce(&mut Self, &Target) -> Result<(), Halt>,
    ) -> Result<Verdict, Halt> {
        if !self.look_up(path)? {
            return Ok(ABSENT);
        }
        if let Some(file) = reach(path)?
            && let Found { kind: Kind::File(id), len: now, .. } = Found::of(&file)?
        {
            change(self, &Target { file: &file, id, len: now, path: Some(path) })?;
        }
        Ok(Verdict::Proceed)
    }

    pub fn append(&mut self, target: &Target, digest: &Digest) -> Result<Verdict, Halt> {
        self.note_target(target)?;
        let Some(parts) = self.leftovers.matching(target.id, target.file, digest)? else {
            self.leftovers.give_up_appends(&self.uses.claims, target.id)?;
            let target = Target { len: Found::of(target.file)?.len, ..*target };
            let (changes, log, uses) = self.parts();
            return changes.append(log, uses, &target, digest).map(|()| Verdict::Proceed);
        };
        let (changes, log, uses) = self.parts();
        parts.iter().try_for_each(|part| changes.add_append(log, uses, target, part.clone()))?;
        self.leftovers.pass_over(&self.uses.claims, target.id, &parts)?;
        Ok(Verdict::PassedOver {
            len: digest.len,
            end: parts.last().map_or(target.len, |part| part.range().end),
        })
    }
}

fn occupied(path: &Path) -> Halt {
    Halt::Unsure(format!(
        "after a fault it would replace {}, in which another program has put something meanwhile",
        path.display()
    ))
}
