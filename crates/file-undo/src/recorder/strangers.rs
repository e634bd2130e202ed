//! Noticing that another program has come between two of the rank's changes, and recording what the
//! rank leaves, so that an undo notices one that has come after the last.

use std::fs::File;
use std::iter::repeat;
use std::ops::Range;
use std::path::Path;

use super::{Recorder, Target};
use crate::claims::Key;
use crate::identity::{self, place_of};
use crate::record::Record;
use crate::{Halt, PageChecksums, system};

impl Recorder {
    /// Other ranks' changes are in their own logs.
    fn note_stranger(&mut self, key: Key, path: &Path, since: u64) -> Result<(), Halt> {
        let is_noted = self.disturbed_since.is_some_and(|noted| noted >= since);
        if !is_noted && !self.uses.claims.get(key)?.has_had_two_changers() {
            self.log.add(Record::Disturbed { path: path.into(), since })?;
            self.disturbed_since = Some(since);
        }
        Ok(())
    }

    /// Before these bytes change.
    pub(super) fn trace_bytes(
        &mut self,
        target: &Target,
        bytes: Range<u64>,
        after: &PageChecksums,
    ) -> Result<(), Halt> {
        self.traces.limit_samples();
        let (id, earlier) = (target.id, self.traces.samples(target.id, &bytes));
        let is_seen = !self.log.is_of_mpi_io && !self.mapped.contains(&id);
        let after = if is_seen { &after.checksums[..] } else { &[] };
        let reads = !earlier.is_empty() || (!after.is_empty() && bytes.start < target.len);
        let file = reads.then(|| File::open(place_of(target.file)).ok()).flatten();
        let mut spared = Vec::new();
        if let (Some(file), Some(path)) = (&file, target.path) {
            for (start, sample, since) in &earlier {
                let (range, now) =
                    (sample.range(*start), system::read(file, sample.range(*start))?);
                if sample.is_overwritten(&now) {
                    self.note_stranger(Key::contents(id), path, *since)?;
                } else if is_seen && crc32fast::hash(&now) == sample.checksums[1] {
                    // The earlier write has landed, and those of its bytes that this one spares stay sampled.
                    let parts = [range.start..bytes.start, bytes.end..range.end];
                    for part in parts.into_iter().filter(|part| !part.is_empty()) {
                        let within = (part.start - start) as usize..(part.end - start) as usize;
                        spared.push((part, vec![[crc32fast::hash(&now[within]); 2]], *since));
                    }
                }
            }
        }
        let before = file
            .filter(|_| !after.is_empty())
            .map(|file| PageChecksums::of_file(&file, bytes.clone(), bytes.start));
        let before = before.transpose()?.unwrap_or_default().checksums.into_iter().chain(repeat(0));
        let checksums = Vec::from_iter(before.zip(after).map(|(before, &after)| [before, after]));
        let written = (bytes, checksums, self.log.number);
        for (bytes, checksums, since) in [written].into_iter().chain(spared) {
            self.traces.put(id, &bytes, &checksums, since);
            self.log.defer(Record::Put(id, bytes, checksums));
        }
        Ok(())
    }

    /// Before the name is given to what is at `source`, or else to something new, or is removed.
    pub(super) fn trace_name(
        &mut self,
        path: &Path,
        source: Option<&Path>,
        makes: bool,
    ) -> Result<(), Halt> {
        if let Some((occupants, since)) = self.traces.name(path)
            && occupants.has_a_stranger(path)?
        {
            self.note_stranger(Key::name(path), path, *since)?;
        }
        let new = source.map(identity::of).transpose()?.flatten();
        let occupants = self.traces.after(path, new, makes)?;
        self.log.add(Record::Leaves(path.into(), occupants.clone()))?;
        self.steps.note_change(&mut self.log, occupants.is_taken)?;
        self.traces.leave(path, occupants, self.log.number);
        Ok(())
    }
}
