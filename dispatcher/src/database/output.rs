//! Jobs' output: a row for each text, which holds the text or says where it is in a segment.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use bytes::Bytes;
use cmde_protocol::JobId;
use cmde_protocol::limits::KIB;
use cmde_protocol::terminal::Stream;
use rusqlite::{Connection, Row, params};

use super::recent::Recent;
use super::segments::{Extent, LostOutput, Segments, check};
use super::{FILE_NAME, id_of, key, keys_with_tasks};
use crate::machine::Change;

/// What version 2 of the state has added to the table.
pub const EXTENTS: &str = "
    ALTER TABLE output ADD COLUMN segment INTEGER;
    ALTER TABLE output ADD COLUMN start INTEGER;
    ALTER TABLE output ADD COLUMN len INTEGER;
    ALTER TABLE output ADD COLUMN checksum INTEGER;
    CREATE INDEX output_in_segments ON output (segment) WHERE segment IS NOT NULL;
";

/// So much of one job's output in one transaction goes to a segment.
const FLOOD_BYTES: usize = 32 * KIB;

/// By job and offset, where the texts of a transaction have been written.
pub type Extents = BTreeMap<(JobId, u64), Extent>;

pub struct OutputStore {
    segments: Segments,
    recent: Recent,
    may_have_unused_segments: bool,
}

impl OutputStore {
    pub fn new(segments: Segments) -> Self {
        Self { segments, recent: Recent::default(), may_have_unused_segments: true }
    }

    /// Before the transaction of these changes. What cannot be written to a segment stays in its row.
    pub fn write_floods(&mut self, changes: &[Change]) -> Extents {
        let mut by_job = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for change in changes {
            if let Change::Output { job, offset, text, .. } = change {
                by_job.entry(*job).or_default().extend([((*job, *offset), text)]);
            }
        }
        let mut extents = Extents::new();
        for (job, (keys, texts)) in by_job {
            if texts.iter().map(|text| text.len()).sum::<usize>() >= FLOOD_BYTES {
                let written = self.segments.write(job, &texts).unwrap_or_default();
                extents.extend(keys.into_iter().zip(written));
            }
        }
        extents
    }

    /// After the transaction of these changes.
    pub fn note_stored(&mut self, changes: &[Change], extents: Extents) {
        extents.into_iter().for_each(|((job, _), extent)| self.segments.note_stored(job, extent));
        for change in changes {
            self.recent.note(change);
            match change {
                Change::DropOutput { .. } | Change::Purge(_) => {
                    self.may_have_unused_segments = true
                }
                Change::Job(record) if record.has_ended() => self.segments.close(record.id),
                _ => {}
            }
        }
    }

    /// Frees memory and segments. What cannot be freed now is tried again the next time.
    pub fn sweep(&mut self, connection: &Connection) {
        self.recent.sweep();
        let mut free = || -> Result<()> {
            let query = "SELECT DISTINCT segment FROM output WHERE segment IS NOT NULL";
            let mut statement = connection.prepare_cached(query)?;
            let used = statement.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
            Ok(self.segments.remove_all_but(&used)?)
        };
        self.may_have_unused_segments = self.may_have_unused_segments && free().is_err();
    }

    /// The first of the output at `offsets` that is not `hidden`, and the offset after it.
    pub fn read(
        &self,
        connection: &Connection,
        job: JobId,
        offsets: Range<u64>,
        hidden: Range<u64>,
        enough_bytes: usize,
    ) -> Result<(Vec<(Stream, Bytes)>, u64), LostOutput> {
        let (mut output, mut bytes) = (Vec::new(), 0);
        if offsets.is_empty() {
            return Ok((output, offsets.end));
        } else if hidden.is_empty()
            && let Some(recent) = self.recent.output(job, &offsets, enough_bytes)
        {
            return Ok(recent);
        }
        let mut statement = connection.prepare_cached(
            "SELECT * FROM output WHERE job = ? AND end > ? AND end <= ? AND NOT (end > ? AND end <= ?) ORDER BY end",
        )?;
        let bounds = params![key(job), offsets.start, offsets.end, hidden.start, hidden.end];
        let mut rows = statement.query(bounds)?;
        while let Some(row) = rows.next()? {
            let is_stdout = row.get::<_, u8>("stream")? == Stream::Stdout as u8;
            let text = match extent_of(row)? {
                Some(extent) => self.segments.read(extent)?,
                // A row of release 0.1.0 has no checksum.
                None => match (row.get::<_, Vec<u8>>("text")?, row.get("checksum")?) {
                    (text, None) => text.into(),
                    (text, Some(checksum)) => check(text, checksum)
                        .map_err(|cause| LostOutput { path: FILE_NAME.into(), cause })?,
                },
            };
            bytes += text.len();
            output.push((if is_stdout { Stream::Stdout } else { Stream::Stderr }, text));
            if bytes >= enough_bytes {
                return Ok((output, row.get("end")?));
            }
        }
        Ok((output, offsets.end))
    }
}

/// Fails if the rows of a job or its tasks are too damaged to be deleted.
pub fn check_rows(connection: &Connection, job: JobId) -> Result<(), LostOutput> {
    let mut statement = connection.prepare("SELECT text FROM output WHERE job BETWEEN ? AND ?")?;
    let mut rows = statement.query(keys_with_tasks(job))?;
    while rows.next()?.is_some() {}
    Ok(())
}

pub fn insert(
    connection: &Connection,
    (job, offset): (JobId, u64),
    stream: Stream,
    text: &[u8],
    extents: &Extents,
) -> rusqlite::Result<usize> {
    let extent = extents.get(&(job, offset));
    connection.prepare_cached("INSERT INTO output VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?.execute(
        params![
            key(job),
            offset + text.len() as u64,
            stream as u8,
            if extent.is_some() { &[] } else { text },
            extent.map(|extent| extent.segment),
            extent.map(|extent| extent.start),
            extent.map(|extent| extent.len),
            extent.map_or_else(|| crc32fast::hash(text), |extent| extent.checksum),
        ],
    )
}

fn extent_of(row: &Row) -> rusqlite::Result<Option<Extent>> {
    let Some(segment) = row.get("segment")? else { return Ok(None) };
    let (start, len, checksum) = (row.get("start")?, row.get("len")?, row.get("checksum")?);
    Ok(Some(Extent { segment, start, len, checksum }))
}

/// Makes a copy of the database at `original` whole, by moving every text into its row. Returns the jobs
/// that have lost some of their output, as they have in the copy.
pub fn take_in_segments(copy: &mut Connection, original: &Path) -> Result<BTreeSet<JobId>> {
    let (segments, transaction) = (Segments::beside(original, false), copy.transaction()?);
    let rows =
        "SELECT rowid, job, segment, start, len, checksum FROM output WHERE segment IS NOT NULL";
    let row = |row: &Row| Ok((row.get::<_, i64>(0)?, id_of(row.get(1)?), extent_of(row)?));
    let rows = transaction.prepare(rows)?.query_map([], row)?.collect::<Result<Vec<_>, _>>()?;
    let mut damaged = BTreeSet::new();
    for (row, job, extent) in rows {
        let update = "UPDATE output SET text = ?, segment = NULL WHERE rowid = ?";
        match extent.map(|extent| segments.read(extent)).transpose() {
            Ok(text) => {
                _ = transaction.prepare_cached(update)?.execute(params![text.as_deref(), row])?
            }
            Err(error) if error.is_for_good() => _ = damaged.insert(job),
            Err(error) => return Err(error.into()),
        }
    }
    transaction.commit()?;
    Ok(damaged)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::database::Database;

    fn print(job: JobId, number: u64, len: usize) -> Change {
        let (stream, text) = (Stream::BOTH[number as usize % 2], vec![number as u8; len].into());
        Change::Output { job, offset: number * len as u64, stream, text }
    }

    #[test]
    fn recent_output_reads_as_it_does_from_the_disk() {
        for len in [4, FLOOD_BYTES as u64] {
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join("state.db");
            let (mut writer, job) = (Database::open(&path, false).unwrap(), JobId::default());
            (0..8).for_each(|number| writer.apply(&[print(job, number, len as usize)]).unwrap());
            writer.apply(&[Change::DropOutput { job, offsets: 3 * len..5 * len }]).unwrap();
            assert!(writer.output.recent.output(job, &(5 * len..8 * len), 9).is_some());
            let reader = Database::open(&path, false).unwrap();
            for (start, end) in (0..32).flat_map(|start| (start..33).map(move |end| (start, end))) {
                for enough in [len as usize + 1, usize::MAX] {
                    let offsets = start * len / 4..end * len / 4;
                    let [ours, theirs] = [&writer, &reader].map(|database| {
                        database.output(job, offsets.clone(), 0..0, enough).unwrap()
                    });
                    assert!(ours == theirs, "{offsets:?}, {enough}");
                }
            }
        }
    }

    #[test]
    fn a_segment_is_checked_and_goes_after_its_last_row_unless_it_is_pinned() {
        let directory = tempfile::tempdir().unwrap();
        let (path, jobs) = (directory.path().join("state.db"), [1, 2].map(JobId::new));
        let files = || Vec::from_iter(fs::read_dir(path.with_extension("db-output")).unwrap());
        Database::open(&path, true)
            .unwrap()
            .apply(&jobs.map(|job| print(job, 1, FLOOD_BYTES)))
            .unwrap();
        let mut database = Database::open(&path, true).unwrap();
        database.apply(&[Change::Purge(jobs[0])]).unwrap();
        let pin = Segments::beside(&path, false).pin().unwrap();
        database.sweep_output();
        assert_eq!(files().len(), 2);
        drop(pin);
        database.sweep_output();
        let [Ok(left)] = &files()[..] else { panic!("{:?}", files()) };
        let read = || database.output(jobs[1], 0..1 << 20, 0..0, 1);
        assert_eq!(read().unwrap().0[0].1, vec![1; FLOOD_BYTES]);
        fs::write(left.path(), vec![2; FLOOD_BYTES]).unwrap();
        assert!(read().unwrap_err().is_for_good());
    }
}
