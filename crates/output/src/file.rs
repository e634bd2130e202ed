//! A file that other programs may append to as well.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cmde_protocol::output::FileVersion;
use rustix::fs::{Timespec, Timestamps, UTIME_NOW};

pub trait AppendFile: Send {
    fn version(&self) -> io::Result<FileVersion>;
    fn read(&self, offsets: Range<u64>) -> io::Result<Vec<u8>>;
    /// Writes some of `text` at the end in one piece, and returns where that landed.
    fn append(&mut self, text: &[u8]) -> io::Result<Range<u64>>;
    fn truncate(&mut self, length: u64) -> io::Result<()>;
    /// Gives the file a new version, with the same contents.
    fn touch(&mut self) -> io::Result<()>;
}

/// A shell opens its redirections for writing only, so the file is read through a second descriptor.
pub struct DiskFile {
    pub writer: File,
    pub reader: File,
}

impl AppendFile for DiskFile {
    fn version(&self) -> io::Result<FileVersion> {
        let metadata = self.writer.metadata()?;
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Ok(FileVersion { length: metadata.len(), modified })
    }

    fn read(&self, offsets: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (offsets.end - offsets.start) as usize];
        self.reader.read_exact_at(&mut bytes, offsets.start)?;
        Ok(bytes)
    }

    fn append(&mut self, text: &[u8]) -> io::Result<Range<u64>> {
        // After `>`, the descriptor's offset does not follow what `>>` adds by another descriptor.
        let before = self.writer.seek(SeekFrom::End(0))?;
        let written = match self.writer.write(text)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => written,
        };
        let after = self.writer.stream_position()?;
        let mut start = after.saturating_sub(written as u64);
        if start > before {
            // Someone else wrote meanwhile, and may have moved an offset that is shared with us.
            let found = memchr::memmem::rfind(&self.read(before..after)?, &text[..written]);
            start = found.map_or(start, |place| before + place as u64);
        }
        Ok(start..start + written as u64)
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.writer.set_len(length)?;
        self.writer.seek(SeekFrom::End(0)).map(drop)
    }

    fn touch(&mut self) -> io::Result<()> {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let times = Timestamps { last_access: now, last_modification: now };
        Ok(rustix::fs::futimens(&self.writer, &times)?)
    }
}

/// For tests and the simulator. Its clones are the same file.
#[derive(Clone, Default)]
pub struct MemoryFile(Arc<Mutex<(Vec<u8>, i64)>>);

impl MemoryFile {
    /// The contents, and how often they have been modified.
    fn state(&self) -> MutexGuard<'_, (Vec<u8>, i64)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn modify<T>(&self, change: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let mut state = self.state();
        state.1 += 1;
        change(&mut state.0)
    }

    pub fn contents(&self) -> Vec<u8> {
        self.state().0.clone()
    }

    pub fn push(&self, text: &[u8]) -> Range<u64> {
        self.modify(|bytes| {
            bytes.extend_from_slice(text);
            (bytes.len() - text.len()) as u64..bytes.len() as u64
        })
    }
}

impl AppendFile for MemoryFile {
    fn version(&self) -> io::Result<FileVersion> {
        let state = self.state();
        Ok(FileVersion { length: state.0.len() as u64, modified: (state.1, 0) })
    }

    fn read(&self, offsets: Range<u64>) -> io::Result<Vec<u8>> {
        let state = self.state();
        let bytes = state.0.get(offsets.start as usize..offsets.end as usize);
        bytes.map(Vec::from).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    fn append(&mut self, text: &[u8]) -> io::Result<Range<u64>> {
        Ok(self.push(text))
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.modify(|bytes| bytes.truncate(length as usize));
        Ok(())
    }

    fn touch(&mut self) -> io::Result<()> {
        self.modify(|_| Ok(()))
    }
}
