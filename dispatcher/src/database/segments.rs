//! The files beside the database that hold floods of output. SQLite would write each byte twice, and
//! never give the room back.
//!
//! A *segment* is a file of one job's texts. Bytes are durable before a row names them, and a segment
//! is removed only after its last row.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use cmde_protocol::JobId;
use cmde_protocol::limits::MIB;

/// After the name of the database, that of the directory of its segments.
pub const SUFFIX: &str = "-output";
const SEGMENT_BYTES: u64 = 64 * MIB as u64;

/// Where a text is.
#[derive(Clone, Copy)]
pub struct Extent {
    pub segment: u64,
    pub start: u64,
    pub len: usize,
    pub checksum: u32,
}

/// Output is missing from its segment or its row. The rest of the state can still be used.
#[derive(Debug, thiserror::Error)]
#[error("the dispatcher has lost some of the output: {}: {cause}", path.display())]
pub struct LostOutput {
    pub(super) path: PathBuf,
    pub(super) cause: io::Error,
}

impl From<rusqlite::Error> for LostOutput {
    fn from(error: rusqlite::Error) -> Self {
        let cause = match error.sqlite_error_code() {
            // With no code, a column has something of another type.
            Some(rusqlite::ErrorCode::DatabaseCorrupt) | None => {
                io::Error::new(InvalidData, format!("it is damaged ({error})"))
            }
            Some(_) => io::Error::other(error),
        };
        Self { path: super::FILE_NAME.into(), cause }
    }
}

pub fn check(text: Vec<u8>, checksum: u32) -> io::Result<Bytes> {
    match crc32fast::hash(&text) == checksum {
        true => Ok(text.into()),
        false => Err(io::Error::new(InvalidData, "it is damaged (its checksum is wrong)")),
    }
}

impl LostOutput {
    pub(super) fn of_rows() -> Self {
        let cause = io::Error::new(InvalidData, "it is damaged (rows are missing)");
        Self { path: super::FILE_NAME.into(), cause }
    }
    /// If not, the cause may pass, as a lack of descriptors does.
    pub fn is_for_good(&self) -> bool {
        matches!(self.cause.kind(), NotFound | UnexpectedEof | InvalidData)
    }
}

pub struct Segments {
    directory: PathBuf,
    sync: bool,
    /// For each job, the segment that is being filled and the length of what is stored in it.
    open: BTreeMap<JobId, (u64, u64)>,
}

impl Segments {
    pub fn beside(database: &Path, sync: bool) -> Self {
        let mut directory = database.as_os_str().to_owned();
        directory.push(SUFFIX);
        Self { directory: directory.into(), sync, open: BTreeMap::new() }
    }

    fn path(&self, segment: u64) -> PathBuf {
        self.directory.join(format!("{segment:x}"))
    }

    fn make_directory(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)
    }

    /// For a new database: those that are there belong to one that its user has moved away.
    pub fn set_aside(&self) -> io::Result<()> {
        let aside = self.directory.with_extension(format!("db{SUFFIX}.{:x}", fresh_number()));
        if self.directory.exists() { fs::rename(&self.directory, aside) } else { Ok(()) }
    }

    /// Until [`Self::note_stored`], the next call writes in the same place.
    pub fn write(&mut self, job: JobId, texts: &[&Bytes]) -> io::Result<Vec<Extent>> {
        let place = self.open.entry(job).or_insert_with(|| (fresh_number(), 0));
        let (segment, mut start) = *place;
        if start == 0 {
            self.make_directory()?;
        }
        let file =
            File::options().write(true).create(true).truncate(false).open(self.path(segment))?;
        if start == 0 && self.sync {
            let mut directories = self.directory.ancestors().take(2);
            directories.try_for_each(|directory| File::open(directory.join("."))?.sync_all())?;
        }
        let mut extents = Vec::new();
        for text in texts {
            file.write_all_at(text, start)?;
            let checksum = crc32fast::hash(text);
            extents.push(Extent { segment, start, len: text.len(), checksum });
            start += text.len() as u64;
        }
        self.sync.then(|| file.sync_data()).transpose()?;
        Ok(extents)
    }

    /// The rows of the job's texts up to this one have been committed.
    pub fn note_stored(&mut self, job: JobId, last: Extent) {
        match last.start + last.len as u64 {
            SEGMENT_BYTES.. => self.open.remove(&job),
            end => self.open.insert(job, (last.segment, end)),
        };
    }

    pub fn close(&mut self, job: JobId) {
        self.open.remove(&job);
    }

    pub fn read(&self, extent: Extent) -> Result<Bytes, LostOutput> {
        let (path, mut text) = (self.path(extent.segment), vec![0; extent.len]);
        let read = File::open(&path).and_then(|file| file.read_exact_at(&mut text, extent.start));
        read.and_then(|()| check(text, extent.checksum)).map_err(|cause| LostOutput { path, cause })
    }

    /// No segment is removed while the file that this returns is open.
    pub fn pin(&self) -> io::Result<Option<File>> {
        let pin = self.directory.exists().then(|| File::open(&self.directory)).transpose()?;
        pin.iter().try_for_each(File::lock_shared).map(|()| pin)
    }

    /// Fails while they are pinned.
    pub fn remove_all_but(&mut self, used: &HashSet<u64>) -> io::Result<()> {
        self.make_directory()?;
        let turn = File::open(&self.directory)?;
        turn.try_lock()?;
        self.open.retain(|_, (segment, _)| used.contains(segment));
        for entry in fs::read_dir(&self.directory)? {
            let name = entry?.file_name();
            let number = name.to_str().and_then(|name| u64::from_str_radix(name, 16).ok());
            if let Some(unused) = number.filter(|number| !used.contains(number)) {
                fs::remove_file(self.path(unused))?;
            }
        }
        Ok(())
    }
}

/// SQLite's integers have a sign.
fn fresh_number() -> u64 {
    cmde_transport::random() >> 1
}
