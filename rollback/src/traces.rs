//! What a rank has last left in a file or under a name. Anything else there is another program's, which
//! an undo must not take back. A call may fail, so what was there before it is allowed too.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{FileId, identity, system};

/// A write is known by its bytes in its first page, which a kill cannot leave half written.
pub const SAMPLE_BYTES: u64 = 4096;
/// Of samples, and of names. At this many they are forgotten.
const MOST: usize = 200_000;
/// So many of the rank's own files may be racing for one name.
const RIVALS: usize = 8;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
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

    pub fn is_overwritten_in(&self, file: &File, start: u64) -> io::Result<bool> {
        let range = self.range(start);
        Ok(file.metadata()?.len() >= range.end && self.is_overwritten(&system::read(file, range)?))
    }
}

/// What may be under a name, each by its [`identity::of`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Occupants {
    pub known: Vec<u64>,
    /// The rank has made something there, which had no identity yet.
    pub is_open: bool,
}

impl Occupants {
    pub fn has_a_stranger(&self, path: &Path) -> io::Result<bool> {
        Ok(!self.is_open && identity::of(path)?.is_some_and(|now| !self.known.contains(&now)))
    }
}

/// Each with the number of the interval in which it was left.
#[derive(Default)]
pub struct Traces {
    samples: BTreeMap<(FileId, u64), (Sample, u64)>,
    names: BTreeMap<PathBuf, (Occupants, u64)>,
}

impl Traces {
    /// The samples that lie in these bytes, each with its start and its interval.
    pub fn samples(&self, id: FileId, bytes: &Range<u64>) -> Vec<(u64, Sample, u64)> {
        let starts = (id, bytes.start - bytes.start % SAMPLE_BYTES)..(id, bytes.end);
        let near = (!bytes.is_empty()).then(|| self.samples.range(starts)).into_iter().flatten();
        near.map(|(&(_, start), &(sample, interval))| (start, sample, interval))
            .filter(|(start, sample, _)| sample.range(*start).end > bytes.start)
            .collect()
    }

    pub fn put(&mut self, id: FileId, bytes: &Range<u64>, sample: Option<Sample>, interval: u64) {
        for (start, ..) in self.samples(id, bytes) {
            self.samples.remove(&(id, start));
        }
        if self.samples.len() >= MOST {
            self.samples.clear();
        }
        self.samples.extend(sample.map(|sample| ((id, bytes.start), (sample, interval))));
    }

    pub fn name(&self, path: &Path) -> Option<&(Occupants, u64)> {
        self.names.get(path)
    }

    /// What may be under the name after a call that puts `new` there, or removes it.
    pub fn after(&self, path: &Path, new: Option<u64>, is_open: bool) -> io::Result<Occupants> {
        let earlier = self.names.get(path).into_iter().flat_map(|(occupants, _)| &occupants.known);
        let known = new.into_iter().chain(identity::of(path)?).chain(earlier.copied());
        Ok(Occupants { known: known.take(RIVALS).collect(), is_open })
    }

    pub fn leave(&mut self, path: &Path, occupants: Occupants, interval: u64) {
        if self.names.len() >= MOST {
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
