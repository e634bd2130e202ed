//! The newest bytes of a stream, in a circular temporary file.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use anyhow::{Context, Result};
use cmde_protocol::limits::MIB;
use tempfile::SpooledTempFile;

/// Up to this size, a spool needs no file.
const IN_MEMORY_BYTES: usize = 16 * MIB;

pub struct Spool {
    file: SpooledTempFile,
    capacity: u64,
    /// The furthest that the stream has ever been written.
    end: u64,
}

fn explain<T>(outcome: io::Result<T>) -> Result<T> {
    outcome.with_context(|| {
        let directory = std::env::temp_dir();
        format!("cannot keep the job's output in {}: set TMPDIR to a place with room, or send the output to a file", directory.display())
    })
}

impl Spool {
    pub fn new(capacity: u64) -> Self {
        Self { file: SpooledTempFile::new(IN_MEMORY_BYTES), capacity, end: 0 }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The position of the oldest byte that has not been overwritten.
    pub fn oldest(&self) -> u64 {
        self.end.saturating_sub(self.capacity)
    }

    /// Seeks to a position, and returns how many of `bytes` fit before the file wraps around.
    fn seek(&mut self, position: u64, bytes: usize) -> Result<usize> {
        let place = explain(self.file.seek(SeekFrom::Start(position % self.capacity)))?;
        Ok(bytes.min((self.capacity - place) as usize))
    }

    pub fn write(&mut self, mut position: u64, mut text: &[u8]) -> Result<()> {
        self.end = self.end.max(position + text.len() as u64);
        while !text.is_empty() {
            let (part, rest) = text.split_at(self.seek(position, text.len())?);
            explain(self.file.write_all(part))?;
            (position, text) = (position + part.len() as u64, rest);
        }
        Ok(())
    }

    pub fn read(&mut self, positions: Range<u64>) -> Result<Vec<u8>> {
        let (mut text, mut done) = (vec![0; (positions.end - positions.start) as usize], 0);
        while done < text.len() {
            let part = self.seek(positions.start + done as u64, text.len() - done)?;
            explain(self.file.read_exact(&mut text[done..done + part]))?;
            done += part;
        }
        Ok(text)
    }
}
