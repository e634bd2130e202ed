//! What a rank has last left in a file or under a name. Anything else there is another program's, which
//! an undo must not take back. A call may fail, so what was there before it is allowed too.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{FileId, identity, system};

/// A write is sampled page by page, since a kill can cut it short between any two.
pub const PAGE_BYTES: u64 = 4096;
/// A recorder remembers at most this many samples, and a merged log keeps as many: 2 GiB of whole pages.
pub const SAMPLES: usize = 1 << 19;
/// At this many, names are forgotten.
const NAMES: usize = 200_000;
/// So many of the rank's own files may be racing for one name.
const RIVALS: usize = 8;

/// The parts of these bytes that lie in one page each.
pub fn pages(bytes: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
    let Range { start, end } = *bytes;
    let pages = if start < end { start / PAGE_BYTES..end.div_ceil(PAGE_BYTES) } else { 0..0 };
    pages.map(move |page| start.max(page * PAGE_BYTES)..end.min((page + 1) * PAGE_BYTES))
}

/// The checksums of what a write puts in each of its [`pages`]. There are none if that is not known.
#[derive(Default)]
pub struct PageChecksums {
    offset: u64,
    pub(crate) checksums: Vec<u32>,
}

impl PageChecksums {
    pub fn from_offset(offset: u64) -> Self {
        Self { offset, checksums: Vec::new() }
    }

    /// For a write at `offset` of these bytes of `source`, which may be opened by `O_PATH`.
    pub fn of_file(source: &File, bytes: Range<u64>, offset: u64) -> io::Result<Self> {
        let (source, mut checksums) =
            (File::open(identity::place_of(source))?, Self::from_offset(offset));
        for block in system::blocks(bytes) {
            checksums.add(&system::read(&source, block)?);
        }
        Ok(checksums)
    }

    /// Takes the write's next bytes.
    pub fn add(&mut self, mut bytes: &[u8]) {
        for part in pages(&(self.offset..self.offset + bytes.len() as u64)) {
            let begun = self.checksums.pop_if(|_| part.start % PAGE_BYTES != 0);
            let mut hasher = crc32fast::Hasher::new_with_initial(begun.unwrap_or(0));
            hasher.update(bytes.split_off(..(part.end - part.start) as usize).unwrap_or_default());
            self.checksums.push(hasher.finalize());
            self.offset = part.end;
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub len: u16,
    /// Before and after the write.
    pub checksums: [u32; 2],
}

impl Sample {
    /// `now` are the bytes in its place. Zeros are nobody's.
    pub fn is_overwritten(&self, now: &[u8]) -> bool {
        !self.checksums.contains(&crc32fast::hash(now)) && now.iter().any(|&byte| byte != 0)
    }

    pub fn range(&self, start: u64) -> Range<u64> {
        start..start + u64::from(self.len)
    }
}

/// What may be under a name, each by its [`identity::of`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Occupants {
    pub known: Vec<u64>,
    /// Whether the rank's last call was to put something there.
    pub is_taken: bool,
    /// The rank has made something there, which had no identity yet.
    pub is_open: bool,
}

impl Occupants {
    pub fn has_a_stranger(&self, path: &Path) -> io::Result<bool> {
        // A restore binds the rank's socket anew, which gives it another identity.
        let is_rebound = || {
            self.is_taken && path.symlink_metadata().is_ok_and(|now| now.file_type().is_socket())
        };
        Ok(!self.is_open
            && identity::of(path)?.is_some_and(|now| !self.known.contains(&now) && !is_rebound()))
    }
}

/// Each with the number of the interval in which it was left.
#[derive(Default)]
pub struct Traces {
    samples: BTreeMap<(FileId, u64), (Sample, u64)>,
    /// The newest samples, as long as each follows the one before. A growing file then costs no search.
    row: Vec<((FileId, u64), (Sample, u64))>,
    names: BTreeMap<PathBuf, (Occupants, u64)>,
}

impl Traces {
    /// The samples that lie in these bytes, each with its start and its interval.
    pub fn samples(&self, id: FileId, bytes: &Range<u64>) -> Vec<(u64, Sample, u64)> {
        if bytes.is_empty() {
            return Vec::new();
        }
        let starts = (id, bytes.start - bytes.start % PAGE_BYTES)..(id, bytes.end);
        let row = if self.follows_row(id, bytes) { &[] } else { &self.row[..] };
        let row = &row[row.partition_point(|(start, _)| *start < starts.start)..];
        let row = row.iter().take_while(|(start, _)| starts.contains(start));
        let row = row.map(|(start, value)| (start, value));
        let near = self.samples.range(starts.clone()).chain(row);
        let near = near.map(|(&(_, start), &(sample, interval))| (start, sample, interval));
        let overlapping = near.filter(|(start, sample, _)| sample.range(*start).end > bytes.start);
        let mut found = Vec::from_iter(overlapping);
        found.sort_by_key(|(start, ..)| *start);
        found
    }

    fn follows_row(&self, id: FileId, bytes: &Range<u64>) -> bool {
        let end = self.row.last().map(|&((id, start), (last, _))| (id, last.range(start).end));
        end <= Some((id, bytes.start))
    }

    /// `checksums` has those of each of the [`pages`], or none.
    pub fn put(&mut self, id: FileId, bytes: &Range<u64>, checksums: &[[u32; 2]], interval: u64) {
        if !self.follows_row(id, bytes) {
            self.samples.extend(self.row.drain(..));
        }
        for (start, ..) in self.samples(id, bytes) {
            self.samples.remove(&(id, start));
        }
        self.row.extend(pages(bytes).zip(checksums).map(|(page, &checksums)| {
            let sample = Sample { len: (page.end - page.start) as u16, checksums };
            ((id, page.start), (sample, interval))
        }));
    }

    /// For a recorder, whose log keeps them.
    pub fn limit_samples(&mut self) {
        if self.samples.len() + self.row.len() >= SAMPLES {
            (self.samples, self.row) = Default::default();
        }
    }

    pub fn forget_names_and_samples_from(&mut self, interval: u64) {
        self.samples.extend(self.row.drain(..));
        self.samples.retain(|_, (_, since)| *since < interval);
        self.names.clear();
    }

    pub fn name(&self, path: &Path) -> Option<&(Occupants, u64)> {
        self.names.get(path)
    }

    /// What may be under the name after a call that puts `new` there, or removes it.
    pub fn after(&self, path: &Path, new: Option<u64>, is_open: bool) -> io::Result<Occupants> {
        let earlier = self.names.get(path).into_iter().flat_map(|(occupants, _)| &occupants.known);
        let known = new.into_iter().chain(identity::of(path)?).chain(earlier.copied());
        let is_taken = is_open || new.is_some();
        Ok(Occupants { known: known.take(RIVALS).collect(), is_taken, is_open })
    }

    pub fn leave(&mut self, path: &Path, occupants: Occupants, interval: u64) {
        if self.names.len() >= NAMES {
            self.names.clear();
        }
        self.names.insert(path.into(), (occupants, interval));
    }

    /// The rank writes to this file under this name, so that is what it has made.
    pub fn identify(&mut self, path: &Path, id: FileId) {
        if let Some((occupants, _)) = self.names.get_mut(path)
            && occupants.known.first() != Some(&id.0)
            && occupants.is_open
        {
            occupants.known.insert(0, id.0);
            occupants.is_open = false;
        }
    }
}
