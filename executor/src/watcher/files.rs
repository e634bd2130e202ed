//! Turns a call that uses a file into what the journal records.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use cmde_file_undo::{Aspect, Found, Halt, PageChecksums, Recorder, Target, Verdict};
use cmde_mailbox::Gate;
use cmde_syscalls::{Call, Caller, Data, MOST_BYTES, Name, Opening, Reply, Route};
use nix::libc;
use rustix::fs::{Mode, OFlags};

use super::descriptors::{Descriptors, Written};
use super::reply::reply;
use super::usage::Reading;
use super::writes::Writes;
use crate::journal::Journal;

const RWF_NOAPPEND: i32 = 0x20;
/// A larger write at a file's end counts as an append only with `O_APPEND`.
const EXTENDING_BYTES: u64 = 64 * 1024;

pub struct FileCalls {
    journal: Journal,
    pub(super) gate: Gate,
    /// The image holds the first release's library, which does not say when it is in MPI-IO.
    has_first_library: bool,
    pub(super) descriptors: Descriptors,
    writes: Writes,
    /// The id by which a caller knows itself.
    known_id: Option<(Caller, u32)>,
    /// Whether a call of this incarnation has come that changes a file.
    has_changed: bool,
    last_path: PathBuf,
}

/// Why a call gets no verdict.
enum Unrecorded {
    /// It concerns no file that is followed, or the kernel will refuse it.
    Irrelevant,
    /// Its process cannot be looked into.
    Hidden,
    Halt(Halt),
}

impl From<io::Error> for Unrecorded {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) => Self::Hidden,
            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => Self::Halt(error.into()),
            _ => Self::Irrelevant,
        }
    }
}

impl From<Halt> for Unrecorded {
    fn from(halt: Halt) -> Self {
        Self::Halt(halt)
    }
}

type Outcome<T = Verdict> = Result<T, Unrecorded>;

fn reach(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn changes(call: Call) -> bool {
    match call {
        Call::Open { flags, .. } => flags & (libc::O_CREAT | libc::O_TRUNC) != 0,
        Call::Execute(_)
        | Call::Look(_)
        | Call::Status { .. }
        | Call::List { .. }
        | Call::Seek(_)
        | Call::Duplicate { .. }
        | Call::SeekFromEnd { .. } => false,
        _ => true,
    }
}

impl FileCalls {
    pub fn new(journal: Journal, gate: Gate, has_first_library: bool) -> Self {
        let (descriptors, writes, known_id, has_changed, last_path) = Default::default();
        Self {
            journal,
            gate,
            has_first_library,
            descriptors,
            writes,
            known_id,
            has_changed,
            last_path,
        }
    }

    /// Of the last call that was recorded, or is waiting to be.
    pub fn last_path(&self) -> &Path {
        &self.last_path
    }

    pub(super) fn read(&mut self, caller: Caller, live: Reading) -> Result<Reply, Halt> {
        let Reading { kind, into, bytes, result } = live;
        let answer = [&result.to_ne_bytes()[..], &bytes].concat();
        let kind = kind.to_ne_bytes();
        let logged = self.journal.record(false, |recorder| recorder.reading(&kind, &answer))?;
        Ok(match logged.as_ref().and_then(|answer| answer.split_first_chunk()) {
            Some((result, bytes)) if caller.write(into, bytes).is_ok() => {
                Reply::Return(i64::from_ne_bytes(*result))
            }
            _ => Reply::Continue,
        })
    }

    /// `random` opens what stands in for the random devices.
    pub(super) fn decide(
        &mut self,
        caller: Caller,
        call: Call,
        random: impl FnOnce() -> io::Result<OwnedFd>,
    ) -> Result<Reply, Halt> {
        if matches!(call, Call::Remove(_) | Call::Rename { .. } | Call::Link { .. }) {
            self.descriptors.end_run();
        }
        let call = match call {
            Call::OpenHow { name, how } => match caller.read::<u64>(how) {
                Ok(flags) => Call::Open { name, flags: flags as i32 },
                Err(_) => Call::Open { name, flags: libc::O_CREAT },
            },
            call => call,
        };
        let verdict = self.verdict(caller, call, random);
        match verdict.and_then(|verdict| Ok(reply(caller, call, verdict)?)) {
            Ok(reply) => Ok(reply),
            Err(Unrecorded::Halt(halt)) => Err(halt),
            Err(Unrecorded::Hidden) if changes(call) => {
                let name = caller.text("comm").unwrap_or_default();
                let cause =
                    format!("it has run {}, whose use of files cannot be followed", name.trim());
                self.unfollowed(cause).map(|()| Reply::Continue)
            }
            Err(_) => Ok(Reply::Continue),
        }
    }

    fn unfollowed(&mut self, cause: String) -> Result<(), Halt> {
        self.note_change();
        self.journal.record(false, |recorder| recorder.note_unfollowed(cause)).map(drop)
    }

    fn note_change(&mut self) {
        if !std::mem::replace(&mut self.has_changed, true) {
            self.journal.tell_of_a_change();
        }
    }

    fn is_in_mpi_io(&mut self, caller: Caller) -> bool {
        let Some(thread) = self.gate.file_thread() else { return false };
        if self.known_id.is_none_or(|(known, _)| known != caller) {
            self.known_id = caller.status(["NSpid"]).ok().map(|[id]| (caller, id as u32));
        }
        self.known_id == Some((caller, thread))
    }

    fn record(
        &mut self,
        caller: Caller,
        changes: bool,
        work: impl FnOnce(&mut Recorder) -> Result<Verdict, Halt> + Send,
    ) -> Outcome {
        if changes {
            self.note_change();
        }
        let (is_of_mpi_io, requests) = (self.is_in_mpi_io(caller), self.gate.requests());
        let may_be_of_mpi_io = changes && self.has_first_library && self.gate.rank_is_inside();
        let verdict = self.journal.record(is_of_mpi_io, |recorder| {
            if may_be_of_mpi_io {
                let cause = "it uses MPI-IO through the library of an earlier release";
                recorder.note_not_alone(cause.into())?;
            }
            // A replay does not repeat what MPI-IO has done, so it need not get past that.
            (!is_of_mpi_io).then(|| recorder.note_progress(requests)).transpose()?;
            work(recorder)
        });
        Ok(verdict?.unwrap_or(Verdict::Proceed))
    }

    /// Where a name leads, if that is followed. What is only looked at in installed software is not.
    fn route(&self, caller: Caller, name: Name, spelling: &Path, changes: bool) -> Outcome<Route> {
        let is_plain = spelling.is_absolute()
            && !spelling.components().any(|part| part == Component::ParentDir);
        if !changes && is_plain && self.journal.is_installed(spelling) {
            return Err(Unrecorded::Irrelevant);
        }
        caller.resolve(name, spelling)?.ok_or(Unrecorded::Irrelevant)
    }

    /// Records `work` on the name, or only a look if a directory on the way to it is missing.
    fn at(
        &mut self,
        caller: Caller,
        route: Route,
        changes: bool,
        work: impl FnOnce(&mut Recorder, &Path) -> Result<Verdict, Halt> + Send,
    ) -> Outcome {
        let Route { mut through, path, is_whole } = route;
        if !self.journal.follows(&path) {
            return Err(Unrecorded::Irrelevant);
        }
        through.retain(|path| self.journal.follows(path));
        self.last_path.clone_from(&path);
        self.record(caller, changes && is_whole, |recorder| {
            recorder.pass(&through)?;
            if is_whole {
                return work(recorder, &path);
            }
            recorder.look(&path)?;
            // A replay may have made it and caught up since the way was found.
            if path.is_dir() {
                let cause = format!("{} comes and goes", path.display());
                return Err(Halt::Behind { cause, patience_ms: u64::MAX });
            }
            Ok(Verdict::Proceed)
        })
    }

    fn named(
        &mut self,
        caller: Caller,
        name: Name,
        changes: bool,
        work: impl FnOnce(&mut Recorder, &Path) -> Result<Verdict, Halt> + Send,
    ) -> Outcome {
        let route = self.route(caller, name, &caller.spelling(name)?, changes)?;
        self.at(caller, route, changes, work)
    }

    fn verdict(
        &mut self,
        caller: Caller,
        call: Call,
        random: impl FnOnce() -> io::Result<OwnedFd>,
    ) -> Outcome {
        match call {
            Call::Open { name, flags } => self.open(caller, name, flags, random),
            Call::Execute(name) => self
                .named(caller, name, false, |recorder, path| recorder.open(path, libc::O_RDONLY)),
            Call::Look(name) => self.named(caller, name, false, Recorder::look),
            Call::Status { name, .. } => match caller.spelling(name)? {
                spelling if spelling.as_os_str().is_empty() && name.directory >= 0 => {
                    self.length(caller, name.directory)
                }
                spelling => {
                    let route = self.route(caller, name, &spelling, false)?;
                    self.at(caller, route, false, Recorder::status)
                }
            },
            Call::SeekFromEnd { descriptor, .. } => self.length(caller, descriptor),
            Call::List { descriptor, into } => {
                let route = self.route(caller, Name::of(descriptor), "".as_ref(), false)?;
                if self.journal.is_installed(&route.path) {
                    return Err(Unrecorded::Irrelevant);
                }
                let begins = into.is_some() && caller.opening(descriptor)?.position == 0;
                self.at(caller, route, false, |recorder, path| recorder.list(path, begins))
            }
            Call::Make(name) => {
                self.named(caller, name, true, |recorder, path| recorder.make(path, false))
            }
            Call::MakeDirectory(name) => {
                self.named(caller, name, true, |recorder, path| recorder.make(path, true))
            }
            Call::Bind { address, len } => {
                let mut bytes = vec![0; size_of::<libc::sockaddr_un>().min(len as u32 as usize)];
                caller.read_into(address, &mut bytes)?;
                let path = bytes.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes());
                let path = path.and_then(|path| path.split(|&byte| byte == 0).next());
                let path = path.filter(|path| !path.is_empty()).ok_or(Unrecorded::Irrelevant)?;
                let name = Name { follows: false, ..Name::of(libc::AT_FDCWD) };
                let route = self.route(caller, name, OsStr::from_bytes(path).as_ref(), true)?;
                self.at(caller, route, true, |recorder, path| recorder.make(path, false))
            }
            Call::Remove(name) => self.named(caller, name, true, Recorder::remove),
            Call::ChangeMode(name) => self.change_attributes(caller, name, Aspect::Mode),
            Call::ChangeOwners(name) => self.change_attributes(caller, name, Aspect::Owners),
            Call::ChangeAttribute(name, address) => {
                let attribute = caller.spelling(Name { address, ..name })?;
                self.change_attributes(caller, name, Aspect::Extended(attribute.into()))
            }
            Call::ChangeTimes(name) => self.named(caller, name, true, Recorder::change_times),
            Call::Rename { old, new, flags } => self.rename(caller, [old, new], Some(flags)),
            Call::Link { old, new } => self.rename(caller, [old, new], None),
            Call::Truncate { name, len } if name.address == 0 => {
                let (written, _) = self.written(caller, name.directory)?;
                self.change(caller, &written, |recorder, target| recorder.truncate(target, len))
            }
            Call::Truncate { name, len } => {
                self.named(caller, name, true, |recorder, path| recorder.truncate_named(path, len))
            }
            Call::Allocate { descriptor, mode, offset, len } => {
                let (written, _) = self.written(caller, descriptor)?;
                let moves = libc::FALLOC_FL_COLLAPSE_RANGE | libc::FALLOC_FL_INSERT_RANGE;
                let end = match mode {
                    _ if mode & moves != 0 => written.len.saturating_add(len),
                    _ if mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) != 0 => {
                        offset.saturating_add(len)
                    }
                    _ => offset,
                };
                self.change(caller, &written, |recorder, target| {
                    recorder.write_unseen(target, offset..end)
                })
            }
            Call::Identify { descriptor, token } => {
                let route = self.route(caller, Name::of(descriptor), "".as_ref(), false)?;
                let file = caller.file(descriptor)?;
                self.at(caller, route, false, |recorder, path| {
                    recorder.identify(&file, path, token)
                })
            }
            Call::Announce { descriptor, len: 0, .. } => {
                let route = self.route(caller, Name::of(descriptor), "".as_ref(), false)?;
                let id = Found::of(caller.file(descriptor)?)?.id().ok_or(Unrecorded::Irrelevant)?;
                self.at(caller, route, false, |recorder, path| recorder.read_unseen(id, path))
            }
            Call::Announce { descriptor, offset, len } => {
                let (written, _) = self.written(caller, descriptor)?;
                let bytes = offset..offset.saturating_add(len);
                self.record(caller, true, |recorder| recorder.announce(&written.target(), bytes))
            }
            Call::Write { descriptor, data, offset, flags } => {
                self.write(caller, descriptor, data, offset, flags)
            }
            Call::Copy { from, to, len } => {
                let (written, opening) = self.written(caller, to.0)?;
                if opening.flags & libc::O_APPEND != 0 {
                    return Err(Unrecorded::Irrelevant);
                }
                let offset = |(_, address): (i32, u64)| {
                    (address != 0).then(|| caller.read::<u64>(address)).transpose()
                };
                // Programs ask for far more than there is.
                let file = caller.file(from.0)?;
                let source = Found::of(&file)?;
                let read = offset(from)?
                    .map_or_else(|| caller.opening(from.0).map(|opening| opening.position), Ok)?;
                let is_regular = source.id().is_some() && source.len > 0;
                let len = if is_regular {
                    len.min(source.len.saturating_sub(read)).min(MOST_BYTES)
                } else {
                    len
                };
                let bytes =
                    self.writes.reach(caller, written.id, opening.position, offset(to)?, len);
                let checksums = (is_regular && bytes.end - bytes.start == len)
                    .then(|| PageChecksums::of_file(&file, read..read + len, bytes.start).ok());
                let checksums = checksums.flatten().unwrap_or_default();
                self.change(caller, &written, |recorder, target| {
                    recorder.write(target, bytes, &checksums)
                })
            }
            Call::MapShared { descriptor, offset, len } => {
                let (written, _) = self.written(caller, descriptor)?;
                self.journal.note_mapping();
                self.change(caller, &written, |recorder, target| {
                    recorder.map(target, pages(offset, len))
                })
            }
            Call::Remap { address, len } if self.journal.has_mappings() => {
                let mapping = caller.shared_mapping(address)?.ok_or(Unrecorded::Irrelevant)?;
                let path = caller.outside(&mapping.path).filter(|path| self.journal.follows(path));
                let path = path.ok_or(Unrecorded::Irrelevant)?;
                let file = reach(&path)?;
                let found = Found::of(&file)?;
                let id = found.id().ok_or(Unrecorded::Irrelevant)?;
                let written =
                    Written { id, len: found.len, file: file.into(), path: Some(path.into()) };
                self.change(caller, &written, |recorder, target| {
                    recorder.map(target, pages(mapping.offset, len))
                })
            }
            Call::Foreign => Err(Unrecorded::Hidden),
            _ => Err(Unrecorded::Irrelevant),
        }
    }

    fn open(
        &mut self,
        caller: Caller,
        name: Name,
        flags: i32,
        random: impl FnOnce() -> io::Result<OwnedFd>,
    ) -> Outcome {
        let changes = flags & (libc::O_CREAT | libc::O_TRUNC) != 0 && flags & libc::O_PATH == 0;
        let is_exclusive = changes && flags & libc::O_EXCL != 0;
        let name = Name { follows: flags & libc::O_NOFOLLOW == 0 && !is_exclusive, ..name };
        let route = self.route(caller, name, &caller.spelling(name)?, changes)?;
        let reads = flags & (libc::O_WRONLY | libc::O_PATH) == 0;
        let devices = ["/dev/urandom", "/dev/random"].map(Path::new);
        if reads && devices.contains(&route.path.as_path()) {
            return Ok(Verdict::Instead(random()?.into()));
        }
        match flags & (libc::O_PATH | libc::O_DIRECTORY) {
            0 => self.at(caller, route, changes, |recorder, path| recorder.open(path, flags)),
            _ => self.at(caller, route, false, Recorder::look),
        }
    }

    fn change_attributes(&mut self, caller: Caller, name: Name, aspect: Aspect) -> Outcome {
        self.named(caller, name, true, |recorder, path| recorder.change_attributes(path, aspect))
    }

    /// With no flags, it is a link.
    fn rename(&mut self, caller: Caller, names: [Name; 2], flags: Option<u32>) -> Outcome {
        let route = |name| Ok::<_, Unrecorded>(caller.resolve(name, &caller.spelling(name)?)?);
        let routes = [route(names[0])?, route(names[1])?];
        let is_cache = routes[0].as_ref().is_some_and(|old| old.path.ends_with("__pycache__"));
        let [old, new] =
            routes.map(|route| route.filter(|route| self.journal.follows(&route.path)));
        let unnamed = flags.is_none().then(|| unnamed(caller, names[0])).flatten();
        match (old, new, unnamed) {
            (_, Some(new), Some(written)) => self.at(caller, new, true, |recorder, new| {
                recorder.link_unnamed(&written.target(), new)
            }),
            (Some(old), Some(new), None) if old.is_whole => {
                let through = old.through.into_iter().chain(new.through).collect();
                self.at(caller, Route { through, ..new }, true, |recorder, new| match flags {
                    Some(flags) => recorder.rename(&old.path, new, flags),
                    None => recorder.link(&old.path, new),
                })
            }
            (Some(old), ..) if flags.is_some() || !old.is_whole => {
                self.at(caller, old, true, Recorder::remove)
            }
            (None, Some(new), None) if is_cache => {
                self.at(caller, new, true, |recorder, new| recorder.make(new, true))
            }
            // Between file systems it fails, and programs copy. That can be followed.
            (None, Some(_), None) => Ok(Verdict::Refused(libc::EXDEV)),
            _ => Err(Unrecorded::Irrelevant),
        }
    }

    /// For a call that asks how long an open file is.
    fn length(&mut self, caller: Caller, descriptor: i32) -> Outcome {
        let file = caller.file(descriptor)?;
        let id = Found::of(&file)?.id().ok_or(Unrecorded::Irrelevant)?;
        let len = self.journal.record(false, |recorder| Ok(recorder.hidden_length(id)))?.flatten();
        Ok(len.map_or(Verdict::Proceed, |len| Verdict::Status { file, len, modified: None }))
    }

    /// The file behind a descriptor, if it is followed and open for writing.
    fn written(&mut self, caller: Caller, descriptor: i32) -> Outcome<(Written, Opening)> {
        self.descriptors.written(caller, descriptor, &self.journal)?.ok_or(Unrecorded::Irrelevant)
    }

    fn change(
        &mut self,
        caller: Caller,
        written: &Written,
        work: impl FnOnce(&mut Recorder, &Target) -> Result<(), Halt> + Send,
    ) -> Outcome {
        written.path.iter().for_each(|path| (**path).clone_into(&mut self.last_path));
        self.record(caller, true, |recorder| {
            work(recorder, &written.target()).map(|()| Verdict::Proceed)
        })
    }

    fn write(
        &mut self,
        caller: Caller,
        descriptor: i32,
        data: Data,
        offset: Option<u64>,
        flags: i32,
    ) -> Outcome {
        let (written, opening) = self.written(caller, descriptor)?;
        let parts = caller.parts(data)?;
        let len = parts.iter().map(|[_, len]| len).sum();
        let appends = flags & libc::RWF_APPEND != 0
            || (opening.flags & libc::O_APPEND != 0 && flags & RWF_NOAPPEND == 0);
        if len == 0 {
            return Err(Unrecorded::Irrelevant);
        }
        written.path.iter().for_each(|path| (**path).clone_into(&mut self.last_path));
        let target = written.target();
        if appends {
            let digest = self.writes.digest(caller, &parts)?;
            return self.record(caller, true, |recorder| recorder.append(&target, &digest));
        }
        let bytes = self.writes.reach(caller, written.id, opening.position, offset, len);
        let is_exact = bytes.end - bytes.start == len;
        let may_extend = offset.is_none() && is_exact && len <= EXTENDING_BYTES;
        let mut writes = std::mem::take(&mut self.writes);
        let verdict = self.record(caller, true, |recorder| {
            let extends = may_extend && recorder.is_extending(&target, bytes.start);
            if let Some(digest) = extends.then(|| writes.digest(caller, &parts).ok()).flatten() {
                return recorder.append(&target, &digest);
            }
            let checksums = match is_exact {
                true => writes.page_checksums(caller, &parts, bytes.start),
                false => PageChecksums::default(),
            };
            recorder.write(&target, bytes, &checksums).map(|()| Verdict::Proceed)
        });
        self.writes = writes;
        verdict
    }
}

/// All of a mapping's last page can be written.
fn pages(offset: u64, len: u64) -> Range<u64> {
    offset..offset.saturating_add(len).checked_next_multiple_of(4096).unwrap_or(u64::MAX)
}

/// The file with no name that a link is to be made to, as `O_TMPFILE` gives.
fn unnamed(caller: Caller, name: Name) -> Option<Written> {
    let spelling = caller.spelling(name).ok()?;
    let descriptor = match spelling.parent() {
        None => name.directory,
        Some(directory) if directory.ends_with("fd") => {
            spelling.file_name()?.to_str()?.parse().ok()?
        }
        Some(_) => return None,
    };
    let file = caller.file(descriptor).ok()?;
    let found = Found::of(&file).ok().filter(|found| found.links == 0)?;
    Some(Written { id: found.id()?, len: found.len, file: file.into(), path: None })
}
