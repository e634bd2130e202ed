//! Sparing the executor a long series of small accesses, as HDF5 makes them. Each watched call costs
//! many times the access itself. So libmp announces that it reads the file, or which blocks it
//! overwrites, and then makes calls that the filter lets pass. An announcement holds until the next image.
//! The very bytes are listed for the journal, since the rest of a block may be another program's.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;

use crate::sys::system;

/// So many calls since the last image are watched one by one.
const WATCHED_CALLS: u32 = 64;
const BLOCK_BYTES: u64 = 32 << 10;
/// At this many, blocks are announced anew.
const BLOCKS: usize = 1 << 16;
/// A rank that has been replaced learns so only from a watched call, so one must come this often.
const LEASE_NS: u64 = 10_000_000;

#[derive(Default)]
pub struct Pass {
    calls: u32,
    reads: bool,
    /// By each block's start, where its announced bytes end.
    blocks: FxHashMap<u64, u64>,
    lease_end_ns: u64,
    ticket: u64,
}

impl Pass {
    /// Counts a call, and returns whether enough have been watched.
    pub fn admits(&mut self) -> bool {
        self.calls = self.calls.saturating_add(1);
        self.calls > WATCHED_CALLS
    }

    /// Announces, once, that a file which has been opened unwatched is read.
    pub fn may_read(&mut self, file: &File) -> bool {
        self.reads = self.reads || system::announce(file, 0..0).is_some();
        self.reads
    }

    /// Writes to a local file of `len` bytes. Nothing beyond those is announced, where others may append.
    pub fn write(&mut self, file: &File, len: u64, bytes: &[u8], start: u64) -> io::Result<()> {
        let (block, end) = (start - start % BLOCK_BYTES, start + bytes.len() as u64);
        let block = block..len.min(block + BLOCK_BYTES);
        if !self.admits() || end > block.end {
            return file.write_all_at(bytes, start);
        }
        if self.blocks.len() == BLOCKS {
            self.blocks.clear();
        }
        let (announced, now_ns) =
            (self.blocks.entry(block.start).or_default(), system::real_time_ns());
        if *announced < end || now_ns > self.lease_end_ns {
            let Some(ticket) = system::announce(file, block.clone()) else {
                return file.write_all_at(bytes, start);
            };
            (*announced, self.lease_end_ns, self.ticket) = (block.end, now_ns + LEASE_NS, ticket);
        }
        if self.ticket != 0 && !system::list_unwatched(self.ticket, start..end) {
            return file.write_all_at(bytes, start);
        }
        // A watched write does the rest, or finds the error.
        let written = cmde_mailbox::write_unwatched(file, bytes, Some(start)).unwrap_or(0);
        file.write_all_at(&bytes[written..], start + written as u64)
    }
}
