//! Taking one file's contents back, around what other programs have written to it.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use nix::errno::Errno;
use rangemap::RangeSet;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT};

use super::{failed, unsure};
use crate::plan::{Contents, Piece};
use crate::record::{LeftFile, Pending};
use crate::system::{self, Lease};
use crate::traces::Sample;
use crate::{Halt, Place};

/// What is to be done to a file's contents.
pub struct Judged<'a> {
    place: &'a Place,
    contents: &'a Contents,
    /// The job has made it since the image.
    is_new: bool,
    /// Its length at the image, and when it was judged.
    first_len: u64,
    len: u64,
    pieces: Vec<Piece>,
    /// The job's own bytes that are not appends.
    wrote: RangeSet<u64>,
    /// In the order of the file, each with its rank.
    appends: Vec<(u32, Pending)>,
    /// Where the last of other programs' bytes end.
    foreign_end: Option<u64>,
}

#[derive(Default)]
pub struct Undone {
    /// Others have written to it, or may be about to.
    pub stays: bool,
    /// It is a log that the job has made, and has been cut to nothing.
    pub is_emptied: bool,
    /// By rank.
    pub left: BTreeMap<u32, LeftFile>,
}

/// The job may have taken its own right to the file away.
fn open(path: &Path, writes: bool) -> io::Result<File> {
    let open = || File::options().read(true).write(writes).open(path);
    open().or_else(|error| {
        let permissions = fs::metadata(path)?.permissions();
        fs::set_permissions(path, Permissions::from_mode(0o600)).map_err(|_| error)?;
        let opened = open();
        fs::set_permissions(path, permissions).and(opened)
    })
}

/// Another job may have begun to append to an emptied log. Returns false if so.
pub fn remove_if_unused(path: &Path, is_in_use: bool) -> io::Result<bool> {
    let file = open(path, false)?;
    let lease = Lease::take(&file, false);
    let has_writers =
        !is_in_use && matches!(lease, Err(Errno::EAGAIN)) && !system::is_remote(&file);
    let is_unused = !has_writers && file.metadata()?.len() == 0;
    is_unused.then(|| fs::remove_file(path)).transpose().map(|_| is_unused)
}

fn common(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}

impl<'a> Judged<'a> {
    /// The file is at `path` now, and users know it as `label`.
    pub fn of(
        place: &'a Place,
        contents: &'a Contents,
        path: &Path,
        label: &Path,
        is_new: bool,
        samples: &[(u64, Sample)],
    ) -> Result<Self, Halt> {
        let mut judged = Self {
            place,
            contents,
            is_new,
            first_len: if is_new { 0 } else { contents.first_len() },
            len: 0,
            pieces: if is_new { Vec::new() } else { contents.pieces() },
            wrote: contents.wrote.values().flat_map(|own| own.iter().cloned()).collect(),
            appends: Vec::new(),
            foreign_end: None,
        };
        if !judged.is_untouched() {
            let file = open(path, false).map_err(failed(label))?;
            judged.examine(&file).map_err(failed(label))?;
            if judged.is_overwritten(&file, samples).map_err(failed(label))? {
                let what = "has been overwritten by another program since the job wrote it";
                return Err(unsure(label, what));
            }
        }
        let cut = judged.cut();
        if judged.foreign_end.is_some() && !cut.is_empty() {
            let what = "has been written by another program since the job emptied it";
            return Err(unsure(label, what));
        } else if !judged.wrote.is_empty() && judged.len < cut.start {
            return Err(unsure(label, "is no longer the file that it was writing"));
        }
        Ok(judged)
    }

    /// Only its name has changed.
    fn is_untouched(&self) -> bool {
        !self.is_new && self.contents.first.is_none()
    }

    /// The bytes that the file had, and that the job has cut off.
    fn cut(&self) -> Range<u64> {
        self.contents.truncated().unwrap_or(u64::MAX).min(self.first_len)..self.first_len
    }

    pub fn is_new_and_foreign(&self) -> bool {
        self.is_new && self.foreign_end.is_some()
    }

    /// By a copy, which those who have it open would not write to.
    pub fn may_be_replaced(&self) -> bool {
        !self.is_new && !self.wrote.is_empty() && self.foreign_end.is_none()
    }

    fn examine(&mut self, file: &File) -> io::Result<()> {
        self.len = file.metadata()?.len();
        let mut own = RangeSet::new();
        let places = self.contents.find_appends(file, true)?;
        let partial_cut = self.contents.cuts.range((1, 0)..).next();
        for (place, (rank, _, append)) in places.into_iter().zip(&self.contents.appends) {
            let range = append.range();
            let is_spoilt =
                self.wrote.overlaps(&range) || partial_cut.is_some_and(|&(len, _)| len < range.end);
            match place {
                Some(range) => self.appends.push((*rank, Pending { range, seen: append.seen })),
                None if is_spoilt && !range.is_empty() => own.insert(range),
                None => {}
            }
        }
        self.wrote.extend(own);
        self.appends.sort_by_key(|(_, pending)| pending.range.start);
        let mut own = self.wrote.clone();
        own.extend(self.appends.iter().map(|(_, pending)| pending.range.clone()));
        let unknown = self.cut().start..self.len;
        let gaps =
            Vec::from_iter((!unknown.is_empty()).then(|| own.gaps(&unknown)).into_iter().flatten());
        for block in gaps.into_iter().flat_map(|gap| system::data_blocks(file, gap)) {
            // Zeros are nobody's, and nor is what was there before: the job's change may not have been made.
            let (now, before) = (system::read(file, block.clone())?, self.before(&block)?);
            let last = now.iter().zip(before).rposition(|(&now, before)| now != 0 && now != before);
            self.foreign_end = last.map(|last| block.start + last as u64 + 1).or(self.foreign_end);
        }
        Ok(())
    }

    fn is_overwritten(&self, file: &File, samples: &[(u64, Sample)]) -> io::Result<bool> {
        for (start, sample) in samples {
            // An undo that was cut short may have put the earlier bytes back.
            let now = system::read(file, sample.range(*start))?;
            if sample.is_overwritten(&now) && now != self.before(&sample.range(*start))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &Piece> {
        let first = self.pieces.partition_point(|piece| piece.range.end <= range.start);
        self.pieces[first..].iter().take_while(|piece| piece.range.start < range.end)
    }

    fn held(&self, piece: &Piece, part: &Range<u64>) -> io::Result<Vec<u8>> {
        let held =
            File::open(Place::new(&self.place.job, piece.rank).numbered("held", piece.interval))?;
        let start = piece.offset + (part.start - piece.range.start);
        let range = start..start + (part.end - part.start);
        if held.metadata()?.len() < range.end {
            return Err(io::Error::other("its journal is damaged"));
        }
        system::read(&held, range)
    }

    /// With zeros for what is not held.
    fn before(&self, block: &Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (block.end - block.start) as usize];
        for piece in self.overlapping(block) {
            let part = common(&piece.range, block);
            let held = self.held(piece, &part)?;
            bytes[(part.start - block.start) as usize..][..held.len()].copy_from_slice(&held);
        }
        Ok(bytes)
    }

    /// If the file `must_go_back`, it is not left longer for the sake of writers who have yet to write.
    pub fn undo(&self, path: &Path, is_in_use: bool, must_go_back: bool) -> io::Result<Undone> {
        let has_its_bytes = self.wrote.is_empty()
            && self.contents.truncated().is_none()
            && self.contents.appends.is_empty()
            && self.len == self.first_len;
        let undone = match self.is_untouched() || (has_its_bytes && !self.is_new) {
            true => Undone::default(),
            false => self.undo_bytes(path, is_in_use, must_go_back)?,
        };
        if let Some((tv_sec, tv_nsec)) = self.contents.modified
            && !self.is_new
            && self.foreign_end.is_none()
        {
            let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
            let times = Timestamps { last_access, last_modification: Timespec { tv_sec, tv_nsec } };
            // Only a file's owner may set it.
            let _ = rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW);
        }
        Ok(undone)
    }

    fn undo_bytes(&self, path: &Path, is_in_use: bool, must_go_back: bool) -> io::Result<Undone> {
        let has_writers = !is_in_use && !must_go_back && {
            let file = open(path, false)?;
            !system::is_remote(&file) && matches!(Lease::take(&file, false), Err(Errno::EAGAIN))
        };
        let only_appends = self.wrote.is_empty() && self.contents.truncated().is_none();
        let is_contested = self.foreign_end.is_some() || (has_writers && only_appends);
        // Others may append to a log at any moment, so its name goes only after its bytes.
        let is_a_log =
            self.contents.has_only_appends() && !must_go_back && fs::metadata(path)?.nlink() == 1;
        if self.is_new && !is_contested && !is_a_log {
            return Ok(Undone::default());
        }
        let file = open(path, true)?;
        // Under the lease nobody can append between the look at the length and the cut.
        let lease = Lease::take(&file, true);
        let now = file.metadata()?.len();
        let may_cut = now == self.len && (lease.is_ok() || !is_contested);
        let floor = self.foreign_end.unwrap_or(0).max(self.first_len);
        // A file that somebody else has cut short, as a log is when it is rotated, stays so.
        let len = match may_cut {
            _ if now < self.cut().start => now,
            true => floor,
            // Another job's undo may have taken its bytes away since they were judged.
            false => now.max(self.first_len),
        };
        if len != now {
            file.set_len(len)?;
        }
        let mut damaged = self.wrote.clone();
        damaged.extend(Some(self.cut()).filter(|cut| !cut.is_empty()));
        for piece in &self.pieces {
            let parts = damaged.overlapping(&piece.range).map(|range| common(range, &piece.range));
            for part in parts.flat_map(system::blocks) {
                let held = self.held(piece, &part)?;
                if system::read(&file, part.clone())? != held {
                    file.write_all_at(&held, part.start)?;
                }
            }
        }
        let (stays, is_emptied) = (is_contested || len > self.first_len, self.is_new && len == 0);
        let mut undone = Undone { stays, is_emptied, ..Undone::default() };
        for (rank, wrote) in &self.contents.wrote {
            let blanks = wrote.iter().map(|range| common(range, &(self.first_len..len)));
            for blank in blanks.filter(|blank| !blank.is_empty()) {
                for part in system::data_blocks(&file, blank.clone()) {
                    file.write_all_at(&vec![0; (part.end - part.start) as usize], part.start)?;
                }
                undone.left.entry(*rank).or_default().blanks.push(blank);
            }
        }
        for (rank, pending) in self.appends.iter().filter(|(_, pending)| pending.range.start < len)
        {
            if !self.wrote.overlaps(&pending.range) && pending.range.start >= self.first_len {
                undone.left.entry(*rank).or_default().appends.push(pending.clone());
            }
        }
        drop(lease);
        Ok(undone)
    }
}
