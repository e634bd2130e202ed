//! The undo records of one interval: each name and each byte is recorded before its first change.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rangemap::RangeSet;

use super::Target;
use super::uses::{Uses, user};
use crate::attributes::Attributes;
use crate::claim::Use;
use crate::claims::{CARRIED, Key};
use crate::identity::{self, place_of};
use crate::log::{Durability, Log};
use crate::record::{Append, Digest, Record, Was};
use crate::{Aspect, FileId, Found, Halt, system};

/// Bytes are held in blocks, so that small writes make few records. Larger ones save syncs.
const BLOCK_BYTES: u64 = 4096;
const DURABLE_BLOCK_BYTES: u64 = 256 * 1024;
const PIECE_BYTES: u64 = 64 << 20;
/// A link of ours would show in the count of a file that lives on, and `gzip` minds that. So one of up
/// to this size is copied.
const COPIED_BYTES: u64 = 16 << 20;

#[derive(Default)]
struct Contents {
    /// Those of the file's first bytes that are not in the log.
    unheld: RangeSet<u64>,
    /// `None` until the log says that the file is overwritten.
    wrote: Option<RangeSet<u64>>,
}

#[derive(Default)]
pub struct Changes {
    names: HashSet<PathBuf>,
    /// The files that an undo would give a name back to, and that the journal does not keep yet.
    displaced: HashSet<FileId>,
    /// The names that each file has been given.
    links: HashMap<FileId, Vec<PathBuf>>,
    files: HashMap<FileId, Contents>,
    aspects: HashSet<(FileId, Aspect)>,
    /// The first length that the rank has seen of a file since it last appended to it.
    seen: HashMap<FileId, u64>,
    /// Made by an open, and not yet appended to.
    created: HashSet<PathBuf>,
    /// Opened as they were, and written since at their end alone, as Fortran appends.
    pub extended: HashSet<PathBuf>,
    /// The file whose last name the rank has last tried to remove.
    doomed: Option<(FileId, PathBuf)>,
}

fn label<'a>(target: &Target<'a>) -> &'a Path {
    target.path.unwrap_or("a file that has been removed".as_ref())
}

impl Changes {
    /// Before the name is made, removed or given to another file. Returns what is under it.
    pub fn name(
        &mut self,
        log: &mut Log,
        uses: &mut Uses,
        path: &Path,
    ) -> Result<Option<Found>, Halt> {
        self.confirm_removal(log)?;
        let noted = uses.note(log, Key::name(path), Use::Change, path)?;
        let directory = path.parent().unwrap_or(path);
        uses.note(log, Key::listing(directory), Use::Add, directory)?;
        let found = Found::at(path)?;
        let is_anothers = noted.before.last_changer().is_some_and(|last| last != user(log));
        if is_anothers || !self.names.contains(path) {
            let was = Was::of(path, found)?;
            let is_carried = is_anothers && noted.before.flags & CARRIED != 0;
            let id = was.id();
            log.add(Record::Name { path: path.into(), order: noted.version, was, is_carried })?;
            self.displaced.extend(id);
            self.names.insert(path.into());
        }
        self.extended.remove(path);
        if noted.before.flags & CARRIED != 0 {
            flag(uses, path, false)?;
        }
        Ok(found)
    }

    /// Before this of a file changes, whose name [`Self::name`] has been told of.
    pub fn attribute(
        &mut self,
        log: &mut Log,
        uses: &mut Uses,
        path: &Path,
        aspect: Aspect,
    ) -> Result<(), Halt> {
        let Some((id, found)) = identity::of(path)?.map(FileId).zip(Found::at(path)?) else {
            return Ok(());
        };
        if !self.aspects.contains(&(id, aspect.clone())) {
            let before = Attributes::of(path, found);
            let order = uses.note(log, Key::attributes(id), Use::Change, path)?.version;
            log.add(Record::Attribute { id, order, aspect: aspect.clone(), before })?;
            self.aspects.insert((id, aspect));
        }
        Ok(())
    }

    /// Records that the last removal has succeeded, if it has, so that compaction can forget the file.
    pub fn confirm_removal(&mut self, log: &mut Log) -> io::Result<()> {
        match self.doomed.take() {
            Some((id, path)) if FileId::at(&path)? != Some(id) => log.add(Record::Removed(id)),
            _ => Ok(()),
        }
    }

    /// Before a name that an undo could not remove is taken as newly made.
    pub fn adopt(&mut self, log: &mut Log, uses: &mut Uses, path: &Path) -> Result<(), Halt> {
        let order = uses.note(log, Key::name(path), Use::Change, path)?.version;
        log.add(Record::Name { path: path.into(), order, was: Was::Absent, is_carried: false })?;
        self.names.insert(path.into());
        Ok(())
    }

    /// Before a file gets the name `new`, which [`Self::name`] has been told of. An undo finds it there.
    pub fn carry(&mut self, uses: &mut Uses, found: Found, new: &Path) -> Result<(), Halt> {
        found.id().inspect(|&id| self.links.entry(id).or_default().push(new.into()));
        let is_needed = found.id().is_some_and(|id| self.displaced.contains(&id));
        if is_needed { flag(uses, new, true) } else { Ok(()) }
    }

    /// Before the file at `path`, which [`Self::name`] has been told of, loses that name.
    pub fn unlink(&mut self, log: &mut Log, path: &Path, found: Found) -> Result<(), Halt> {
        let Some(id) = found.id() else { return Ok(()) };
        let is_at = |other: &PathBuf| {
            other != path && FileId::at(other).is_ok_and(|there| there == Some(id))
        };
        if self.displaced.contains(&id)
            && !(found.links > 1
                && self.links.get(&id).is_some_and(|names| names.iter().rev().any(is_at)))
        {
            match keep(log, path, id, found.links == 1 || found.len > COPIED_BYTES) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    log.add(unreadable(path))?
                }
                kept => kept.and_then(|()| log.add(Record::Kept(id)))?,
            }
            (found.links > 1).then(|| log.add(Record::Linked(id))).transpose()?;
            self.displaced.remove(&id);
        }
        if found.links == 1 {
            self.doomed = Some((id, path.into()));
            self.files.remove(&id);
            self.links.remove(&id);
            self.seen.remove(&id);
        }
        Ok(())
    }

    /// Before any change to the file's contents, of which these bytes may be overwritten or cut off.
    fn hold(
        &mut self,
        log: &mut Log,
        uses: &mut Uses,
        target: &Target,
        bytes: Range<u64>,
    ) -> Result<&mut Contents, Halt> {
        let (id, key) = (target.id, Key::contents(target.id));
        uses.hold(log, key, Use::Write, label(target))?;
        if !self.files.contains_key(&id) {
            // What is read before its version is drawn has no change in it that has a later one.
            let status = target.file.metadata()?;
            let (len, modified) = (status.len(), Some((status.mtime(), status.mtime_nsec())));
            let order = uses.note(log, key, Use::Change, label(target))?.version;
            log.add(Record::File { id, path: target.path.map(Into::into), order, len, modified })?;
            self.files.entry(id).or_default().unheld.extend((len > 0).then_some(0..len));
        }
        let contents = self.files.entry(id).or_default();
        let block =
            if log.durability > Durability::Nothing { DURABLE_BLOCK_BYTES } else { BLOCK_BYTES };
        let blocks = bytes.start - bytes.start % block
            ..bytes.end.checked_next_multiple_of(block).unwrap_or(u64::MAX);
        while let Some(unheld) =
            contents.unheld.overlapping(&blocks).next().filter(|_| !bytes.is_empty())
        {
            let start = unheld.start.max(blocks.start);
            let range = start..unheld.end.min(blocks.end).min(start.saturating_add(PIECE_BYTES));
            match File::open(place_of(target.file)) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    log.add(unreadable(label(target)))?;
                    contents.unheld.clear();
                }
                source => {
                    let (offset, interval) = (log.hold(&source?, range.clone())?, log.number);
                    let order = uses.note(log, key, Use::Change, label(target))?.version;
                    log.add(Record::Held { id, order, range: range.clone(), interval, offset })?;
                    contents.unheld.remove(range);
                }
            }
        }
        Ok(contents)
    }

    /// Before any of these bytes may be overwritten. [`Self::note_written`] tells which are.
    pub fn announce(
        &mut self,
        log: &mut Log,
        uses: &mut Uses,
        target: &Target,
        bytes: Range<u64>,
    ) -> Result<(), Halt> {
        target.path.filter(|_| !bytes.is_empty()).inspect(|&path| _ = self.extended.remove(path));
        let contents = self.hold(log, uses, target, bytes.clone())?;
        if !bytes.is_empty() && contents.wrote.is_none() {
            log.add(Record::Overwrites(target.id))?;
            contents.wrote = Some(RangeSet::new());
        }
        Ok(())
    }

    pub fn note_written(&mut self, log: &mut Log, id: FileId, bytes: Range<u64>) {
        let wrote = self.files.get_mut(&id).and_then(|contents| contents.wrote.as_mut());
        let is_known = wrote.as_ref().is_some_and(|wrote| wrote.gaps(&bytes).next().is_none());
        if !bytes.is_empty() && !is_known {
            log.defer(Record::Wrote(id, bytes.clone()));
            wrote.into_iter().for_each(|wrote| wrote.insert(bytes.clone()));
        }
    }

    pub fn truncate(
        &mut self,
        log: &mut Log,
        uses: &mut Uses,
        target: &Target,
        len: u64,
    ) -> Result<(), Halt> {
        self.hold(log, uses, target, len..if len < target.len { u64::MAX } else { len })?;
        self.seen.remove(&target.id);
        if len < target.len { Ok(log.add(Record::Truncated(target.id, len))?) } else { Ok(()) }
    }

    pub fn append(
        &mut self,
        log: &mut Log,
        uses: &mut Uses,
        target: &Target,
        digest: &Digest,
    ) -> Result<(), Halt> {
        let is_created = target.path.is_some_and(|path| self.created.contains(path));
        let seen = self.seen.get(&target.id).copied().or(is_created.then_some(0));
        let append = Append::of(digest, target.len, seen.unwrap_or(target.len));
        self.add_append(log, uses, target, append)
    }

    pub fn add_append(
        &mut self,
        log: &mut Log,
        uses: &mut Uses,
        target: &Target,
        append: Append,
    ) -> Result<(), Halt> {
        self.hold(log, uses, target, 0..0)?;
        log.add(Record::Appended(target.id, append))?;
        self.seen.remove(&target.id);
        target.path.inspect(|&path| _ = self.created.remove(path));
        Ok(())
    }

    pub fn note_length(&mut self, id: FileId, len: u64) {
        self.seen.entry(id).or_insert(len);
    }

    pub fn note_created(&mut self, path: &Path) {
        self.created.insert(path.into());
    }
}

fn flag(uses: &Uses, path: &Path, is_carried: bool) -> Result<(), Halt> {
    uses.claims.update(Key::name(path), |claim| {
        claim.flags = claim.flags & !CARRIED | if is_carried { CARRIED } else { 0 };
        Ok(())
    })
}

fn unreadable(path: &Path) -> Record {
    Record::Unfollowed(format!("it has changed {}, which it may not read", path.display()))
}

/// By a hard link if it may be and the journal is on the same file system, and otherwise by a copy.
fn keep(log: &Log, path: &Path, id: FileId, may_link: bool) -> io::Result<()> {
    let (kept, syncs) = (log.place.kept(id), log.durability > Durability::Nothing);
    // A copy from a removal that failed, or that was undone, may be out of date.
    let is_linked = FileId::at(&kept)? == Some(id);
    if !(is_linked || (may_link && fs::hard_link(path, &kept).is_ok())) {
        let (source, draft) = (File::open(path)?, kept.with_extension("draft"));
        let copy = || {
            let (copy, len) = (File::create(&draft)?, source.metadata()?.len());
            copy.set_permissions(fs::Permissions::from_mode(0o600))?;
            system::copy(&source, 0..len, &copy, 0)?;
            copy.set_len(len)?;
            copy.set_modified(source.metadata()?.modified()?)?;
            syncs.then(|| copy.sync_data()).transpose()?;
            fs::rename(&draft, &kept)
        };
        copy().inspect_err(|_| _ = fs::remove_file(&draft))?;
    }
    if syncs { File::open(log.place.directory())?.sync_all() } else { Ok(()) }
}
