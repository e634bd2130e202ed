//! What several logs come to for each path, and doing that. The oldest word on anything holds.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rangemap::RangeSet;

use crate::log::{Entry, Fact, Log};
use crate::state::{self, Glance, State};

/// Bytes of a file, and where a log has them.
struct Piece {
    range: Range<u64>,
    log: Rc<PathBuf>,
    offset: u64,
}

#[derive(Default)]
pub struct Undo {
    /// `None` for a file that was only read.
    pub was: Option<State>,
    directory: Option<u64>,
    pieces: Vec<Piece>,
    covered: RangeSet<u64>,
    pub is_destroyed: bool,
    pub seen: Vec<Glance>,
}

#[derive(Default)]
pub struct Plan {
    /// A directory comes before what is in it.
    pub paths: BTreeMap<PathBuf, Undo>,
    pub is_incomplete: bool,
}

impl Plan {
    /// Each rank's logs come oldest first.
    pub fn of(logs: &[PathBuf], are_of_several_ranks: bool) -> io::Result<Self> {
        let (mut plan, mut entries) = (Self::default(), Vec::new());
        for path in logs {
            let (log, path) = (Log::open(path)?, Rc::new(path.clone()));
            plan.is_incomplete |= log.is_incomplete()?;
            entries.extend(
                log.entries()?.into_iter().map(|(entry, offset)| (entry, path.clone(), offset)),
            );
        }
        if are_of_several_ranks {
            entries.sort_by_key(|(entry, ..)| entry.sequence);
        }
        entries.into_iter().for_each(|(entry, log, offset)| drop(plan.add(&entry, &log, offset)));
        Ok(plan)
    }

    /// Returns what of the entry is news, each with the offset of its bytes.
    pub fn add(&mut self, entry: &Entry, log: &Rc<PathBuf>, offset: u64) -> Vec<(Fact, u64)> {
        let undo = self.paths.entry(entry.path.clone().into()).or_default();
        let is_news = match (&entry.fact, &undo.was) {
            (Fact::Was { state, directory }, None) => {
                (undo.was, undo.directory) = (Some(state.clone()), *directory);
                true
            }
            (Fact::Held(range), Some(State::File { len, .. })) if range.start < *len => {
                let gaps: Vec<_> = undo.covered.gaps(&(range.start..range.end.min(*len))).collect();
                let mut news = Vec::new();
                for gap in gaps {
                    let offset = offset + (gap.start - range.start);
                    undo.covered.insert(gap.clone());
                    undo.pieces.push(Piece { range: gap.clone(), log: log.clone(), offset });
                    news.push((Fact::Held(gap), offset));
                }
                return news;
            }
            (Fact::Destroyed, _) => !std::mem::replace(&mut undo.is_destroyed, true),
            // Two that differ are enough to tell that a replay would not see the same.
            (Fact::Seen(state), _) if undo.seen.len() < 2 && !undo.seen.contains(state) => {
                undo.seen.push(state.clone());
                true
            }
            _ => false,
        };
        Vec::from_iter(is_news.then(|| (entry.fact.clone(), offset)))
    }
}

impl Undo {
    /// False if the path was a container's, and is another's out here.
    pub fn is_in_sight(&self, path: &Path) -> bool {
        let directory = path.ancestors().skip(1).find_map(|directory| fs::metadata(directory).ok());
        self.directory.is_none_or(|inode| directory.is_some_and(|found| found.ino() == inode))
    }

    pub fn may_have_changed(&self, now: &State) -> bool {
        !self.pieces.is_empty() || self.was.as_ref().is_some_and(|was| !was.looks_like(now))
    }

    fn has_all_from(&self, start: u64, len: u64) -> bool {
        start >= len || self.covered.gaps(&(start..len)).next().is_none()
    }

    /// Whether the undo would give the file that was there. If not, something else has changed it.
    pub fn fits(&self, path: &Path, checks_contents: bool) -> io::Result<bool> {
        let Some(State::File { len, sample, .. }) = self.was else { return Ok(true) };
        let file = match State::in_place(path)? {
            _ if self.has_all_from(0, len) => return Ok(true),
            State::File { len: now, .. } if self.has_all_from(now, len) => File::open(path)?,
            _ => return Ok(false),
        };
        let as_it_was = |range: Range<u64>| {
            let mut bytes = state::read(&file, range.clone())?;
            for piece in &self.pieces {
                let (start, end) =
                    (piece.range.start.max(range.start), piece.range.end.min(range.end));
                if start < end {
                    let from = piece.offset + (start - piece.range.start);
                    let kept = state::read(&File::open(&*piece.log)?, from..from + (end - start))?;
                    bytes[(start - range.start) as usize..][..kept.len()].copy_from_slice(&kept);
                }
            }
            Ok(bytes)
        };
        Ok(!checks_contents || state::sample(len, as_it_was)? == sample)
    }

    /// Removes what is in the way. Returns false for a directory with others' files in it.
    pub fn clear(&self, path: &Path) -> io::Result<bool> {
        match (&self.was, State::in_place(path)?) {
            (None | Some(State::Other), _) | (_, State::Absent) => {}
            (Some(State::Directory { .. }), State::Directory { .. }) => {}
            (_, State::Directory { .. }) => return Ok(fs::remove_dir(path).is_ok()),
            // A file that has taken the name may have other names too.
            (Some(State::File { len, inode, .. }), State::File { inode: now, .. })
                if *inode == now || !self.has_all_from(0, *len) => {}
            (Some(was), now) if *was == now => {}
            _ => fs::remove_file(path)?,
        }
        Ok(true)
    }

    /// With `is_in_use`, a process of an earlier life may still write to the file, and is left a
    /// copy that has no name.
    pub fn make(&self, path: &Path, is_in_use: bool) -> io::Result<()> {
        let is_absent = fs::symlink_metadata(path).is_err();
        match self.was {
            None | Some(State::Absent | State::Other) => Ok(()),
            _ if state::is_diverted(path) => {
                Err(io::Error::other("one of its directories is a link now"))
            }
            Some(State::Directory { mode }) if is_absent => {
                fs::create_dir_all(path)?;
                fs::set_permissions(path, Permissions::from_mode(mode))
            }
            Some(State::Link(ref target)) if is_absent => symlink(target, path),
            Some(State::File { len, mode, .. }) => {
                if is_in_use && !is_absent {
                    let copy =
                        path.with_file_name(format!(".cmde-copy-{}", fs::metadata(path)?.ino()));
                    fs::copy(path, &copy)?;
                    fs::rename(copy, path)?;
                }
                if !is_absent && self.pieces.is_empty() && fs::metadata(path)?.len() == len {
                    return Ok(());
                }
                let open = || crate::place::open_or_create(path);
                let file = open().or_else(|error| {
                    fs::set_permissions(path, Permissions::from_mode(0o600))
                        .map_err(|_| error)
                        .and_then(|()| open())
                })?;
                file.set_len(len)?;
                for Piece { range, log, offset } in &self.pieces {
                    state::copy(
                        &File::open(&**log)?,
                        *offset..offset + (range.end - range.start),
                        &file,
                        range.start,
                        is_absent,
                    )?;
                }
                match file.metadata()?.mode() & 0o7777 == mode {
                    true => Ok(()),
                    false => file.set_permissions(Permissions::from_mode(mode)),
                }
            }
            _ => Ok(()),
        }
    }
}

/// Adds to a log what later ones say that is news.
pub fn join(kept: &Path, later: &[PathBuf], is_kept: impl Fn(&Fact) -> bool) -> io::Result<()> {
    let (mut plan, mut log) = (Plan::of(&[kept.into()], false)?, Log::open_to_add(kept)?);
    for path in later {
        let (source, name) = (Log::open(path)?, Rc::new(path.clone()));
        if source.is_incomplete()? {
            Log::mark_incomplete(kept)?;
        }
        for (entry, offset) in
            source.entries()?.into_iter().filter(|(entry, _)| is_kept(&entry.fact))
        {
            for (fact, offset) in plan.add(&entry, &name, offset) {
                log.add(&Entry { fact, ..entry.clone() }, Some((&source.file, offset)))?;
            }
        }
    }
    Ok(())
}
