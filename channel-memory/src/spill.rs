//! Where a log puts the runs that do not fit in memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;
use cmde_protocol::limits::MIB;
use cmde_protocol::pool::Buffer;
use xxhash_rust::xxh3::xxh3_64;

/// Space comes free a file at a time.
const SEGMENT_BYTES: u64 = 64 * MIB as u64;

pub trait Spill {
    fn store(&mut self, bytes: &[u8]) -> io::Result<Box<dyn Spilled>>;
}

/// Bytes that are kept until this is dropped.
pub trait Spilled {
    fn load(&self) -> io::Result<Bytes>;
}

/// Files with no names, which end with their last run or with the process.
pub struct Disk {
    directory: PathBuf,
    segment: std::rc::Weak<File>,
    used_bytes: u64,
}

struct Stretch {
    segment: Rc<File>,
    offset: u64,
    len: usize,
    checksum: u64,
}

impl Disk {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, segment: Default::default(), used_bytes: 0 }
    }
}

impl Spill for Disk {
    fn store(&mut self, bytes: &[u8]) -> io::Result<Box<dyn Spilled>> {
        let segment = match self.segment.upgrade().filter(|_| self.used_bytes < SEGMENT_BYTES) {
            Some(segment) => segment,
            None => {
                let segment = Rc::new(tempfile::tempfile_in(&self.directory)?);
                (self.segment, self.used_bytes) = (Rc::downgrade(&segment), 0);
                segment
            }
        };
        let offset = self.used_bytes;
        cmde_transport::check_room(&segment, bytes.len())?;
        segment.write_all_at(bytes, offset)?;
        self.used_bytes += bytes.len() as u64;
        Ok(Box::new(Stretch { segment, offset, len: bytes.len(), checksum: xxh3_64(bytes) }))
    }
}

impl Spilled for Stretch {
    fn load(&self) -> io::Result<Bytes> {
        let mut buffer = Buffer::new(self.len);
        self.segment.read_exact_at(buffer.as_mut(), self.offset)?;
        if xxh3_64(buffer.as_ref()) != self.checksum {
            return Err(io::Error::other("the data on disk is damaged"));
        }
        Ok(buffer.freeze())
    }
}
