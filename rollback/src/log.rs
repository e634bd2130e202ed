//! The log of one interval: a header that says where it ends, and entries with their bytes. The end
//! moves only over a whole entry, so a writer may be killed at any moment.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use cmde_protocol::codec;
use serde::{Deserialize, Serialize};

use crate::place::lock_within;
use crate::state::{self, Glance, State};

/// The last byte is the format's version.
const MAGIC: [u8; 8] = *b"CMDEUND\x01";
const HEADER_BYTES: u64 = 16;
/// An entry has two paths at most.
const ENTRY_BYTES: u32 = 16 * 1024;
/// Marks a log that lacks an entry. Unlike a write, that can be done on a full disk.
const INCOMPLETE: u32 = libc::S_IXUSR;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub path: OsString,
    /// From the path's claim.
    pub sequence: u64,
    pub fact: Fact,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fact {
    /// Before a change. A process in a container also gives the inode of the directory, since the
    /// path may lead elsewhere outside.
    Was { state: State, directory: Option<u64> },
    /// These bytes of the file, which follow the entry.
    Held(Range<u64>),
    /// It has been emptied, cut, removed or replaced, and a replay would do that again.
    Destroyed,
    /// The file, when this rank read it or found it missing.
    Seen(Glance),
}

pub struct Log {
    pub file: File,
    end: u64,
}

fn damaged() -> io::Error {
    io::Error::other("it is damaged, or of a newer release")
}

impl Log {
    /// Makes it, or empties it.
    pub fn create(path: &Path) -> io::Result<()> {
        let draft = path.with_file_name("draft");
        fs::write(&draft, [MAGIC, HEADER_BYTES.to_le_bytes()].concat())?;
        fs::rename(draft, path)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        Self::with(File::open(path)?)
    }

    pub fn open_to_add(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        lock_within(&file, u32::MAX);
        Self::with(file)
    }

    fn with(file: File) -> io::Result<Self> {
        let mut header = [[0; 8]; 2];
        file.read_exact_at(header.as_flattened_mut(), 0).map_err(|_| damaged())?;
        let end = u64::from_le_bytes(header[1]);
        if header[0] != MAGIC || end > file.metadata()?.len() {
            return Err(damaged());
        }
        Ok(Self { file, end })
    }

    pub fn bytes(&self) -> u64 {
        self.end - HEADER_BYTES
    }

    pub fn mark_incomplete(path: &Path) -> io::Result<()> {
        fs::set_permissions(path, Permissions::from_mode(fs::metadata(path)?.mode() | INCOMPLETE))
    }

    pub fn is_incomplete(&self) -> io::Result<bool> {
        // Some file systems show every file as executable by all.
        Ok(self.file.metadata()?.mode() & 0o111 == INCOMPLETE)
    }

    /// For [`Fact::Held`], `source` is a file and where in it the bytes begin.
    pub fn add(&mut self, entry: &Entry, source: Option<(&File, u64)>) -> io::Result<()> {
        let encoded = codec::encode(entry);
        let mut end = self.end + 4 + encoded.len() as u64;
        // A killed writer may have left something there.
        self.file.set_len(self.end)?;
        self.file.write_all_at(
            &[&(encoded.len() as u32).to_le_bytes()[..], &encoded].concat(),
            self.end,
        )?;
        if let (Fact::Held(range), Some((file, start))) = (&entry.fact, source) {
            let len = range.end - range.start;
            state::copy(file, start..start + len, &self.file, end, true)?;
            end += len;
            self.file.set_len(end)?;
        }
        self.file.write_all_at(&end.to_le_bytes(), MAGIC.len() as u64)?;
        self.end = end;
        Ok(())
    }

    /// Each with the offset of its bytes.
    pub fn entries(&self) -> io::Result<Vec<(Entry, u64)>> {
        let (mut entries, mut offset) = (Vec::new(), HEADER_BYTES);
        while offset < self.end {
            let mut len = [0; 4];
            self.file.read_exact_at(&mut len, offset)?;
            let len = u64::from(u32::from_le_bytes(len).min(ENTRY_BYTES));
            let entry: Entry =
                codec::decode(&state::read(&self.file, offset + 4..offset + 4 + len)?)
                    .map_err(|_| damaged())?;
            offset += 4 + len;
            let held = if let Fact::Held(range) = &entry.fact {
                range.end.checked_sub(range.start)
            } else {
                Some(0)
            };
            entries.push((entry, offset));
            offset = held
                .and_then(|held| offset.checked_add(held))
                .filter(|&end| end <= self.end)
                .ok_or_else(damaged)?;
        }
        Ok(entries)
    }
}
