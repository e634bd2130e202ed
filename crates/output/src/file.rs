//! A file that other programs may append to as well.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cmde_file_undo::{Lease, is_remote};
use cmde_protocol::output::FileVersion;
use nix::errno::Errno;
use rustix::fs::{Timespec, Timestamps, UTIME_NOW};

/// A program that appends a line has closed the file by then. One such as `tail -f` never does.
const LEASE_PATIENCE: Duration = Duration::from_millis(250);

pub trait AppendFile: Send {
    fn version(&self) -> io::Result<FileVersion>;
    fn read(&self, offsets: Range<u64>) -> io::Result<Vec<u8>>;
    /// Writes some of `text` at the end in one piece, and returns where that landed.
    fn append(&mut self, text: &[u8]) -> io::Result<Range<u64>>;
    /// Shortens the file if it is still as it was `seen`, and returns whether it was.
    fn cut(&mut self, seen: FileVersion, length: u64) -> io::Result<bool>;
    /// Gives the file a new version, with the same contents.
    fn touch(&mut self) -> io::Result<()>;
}

pub struct DiskFile {
    writer: File,
    reader: File,
    lease_patience: Duration,
}

/// A shell opens its redirections for writing only, so the file is read through a second opening.
fn reopen(writer: &File) -> io::Result<File> {
    File::open(format!("/proc/self/fd/{}", writer.as_raw_fd()))
}

impl DiskFile {
    pub fn new(writer: File) -> io::Result<Self> {
        Ok(Self { reader: reopen(&writer)?, writer, lease_patience: LEASE_PATIENCE })
    }

    fn await_lease(&self) -> Option<Lease<'_>> {
        let began = Instant::now();
        loop {
            match Lease::take(&self.writer, true) {
                Err(Errno::EAGAIN)
                    if began.elapsed() < self.lease_patience && !is_remote(&self.writer) =>
                {
                    std::thread::sleep(Duration::from_millis(1))
                }
                outcome => return outcome.ok(),
            }
        }
    }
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

    fn cut(&mut self, seen: FileVersion, length: u64) -> io::Result<bool> {
        // A lease keeps others out between the look and the cut. Linux gives it only to a file's one opening.
        self.reader = self.writer.try_clone()?;
        let lease = self.await_lease();
        let is_as_seen = self.version()? == seen;
        is_as_seen.then(|| self.writer.set_len(length)).transpose()?;
        drop(lease);
        self.reader = reopen(&self.writer)?;
        self.writer.seek(SeekFrom::End(0)).map(|_| is_as_seen)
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

    pub fn truncate(&self, length: u64) {
        self.modify(|bytes| bytes.truncate(length as usize));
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

    fn cut(&mut self, seen: FileVersion, length: u64) -> io::Result<bool> {
        Ok((self.version()? == seen).then(|| self.truncate(length)).is_some())
    }

    fn touch(&mut self) -> io::Result<()> {
        self.modify(|_| Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_takes_no_line_of_a_program_that_appends_meanwhile() {
        const LINES: usize = 20_000;
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let open = || File::options().append(true).create(true).open(&path).unwrap();
        let mut file = DiskFile { lease_patience: Duration::MAX, ..DiskFile::new(open()).unwrap() };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| (0..LINES).for_each(|_| open().write_all(b"+").unwrap()));
            while !other.is_finished() {
                let (own, seen) = (file.append(b"-").unwrap(), file.version().unwrap());
                (seen.length == own.end).then(|| file.cut(seen, own.start).unwrap());
            }
        });
        let contents = std::fs::read(&path).unwrap();
        assert_eq!(contents.iter().filter(|&&byte| byte == b'+').count(), LINES);
    }
}
