//! Where a write will land, and checksums of its bytes, which are still in the caller's memory.

use std::io;
use std::ops::Range;

use cmde_file_undo::{Digest, FileId, PageChecksums};
use cmde_syscalls::Caller;

/// The caller's memory is read in blocks that stay in the processor's cache.
const BLOCK_BYTES: u64 = 256 * 1024;
/// So many threads' writes at one position are taken to be under way at once.
const UNLANDED: usize = 32;

/// The address and length of each part of a write.
type Parts = [[u64; 2]];

#[derive(Default)]
pub struct Writes {
    /// Each thread's last write at a descriptor's position. Until it lands, that position is too low.
    unlanded: Vec<(Caller, FileId, u64)>,
    block: Vec<u8>,
}

impl Writes {
    /// The bytes that a write may reach, at `offset` or else at the descriptor's `position`.
    pub fn reach(
        &mut self,
        caller: Caller,
        file: FileId,
        position: u64,
        offset: Option<u64>,
        len: u64,
    ) -> Range<u64> {
        if let Some(offset) = offset {
            return offset..offset.saturating_add(len);
        }
        self.unlanded
            .retain(|&(other, id, _)| other != caller && (id != file || other.may_be_writing()));
        self.unlanded.drain(..self.unlanded.len().saturating_sub(UNLANDED));
        self.unlanded.push((caller, file, len));
        let own = self.unlanded.iter().filter(|(_, id, _)| *id == file);
        position..own.fold(position, |end, (.., len)| end.saturating_add(*len))
    }

    pub fn digest(&mut self, caller: Caller, parts: &Parts) -> io::Result<Digest> {
        let mut digest = Digest::default();
        self.read(caller, parts, |bytes| digest.add(bytes)).map(|()| digest)
    }

    /// There are none if some of the bytes cannot be read, since the write then stops short.
    pub fn page_checksums(&mut self, caller: Caller, parts: &Parts, offset: u64) -> PageChecksums {
        let mut checksums = PageChecksums::from_offset(offset);
        self.read(caller, parts, |bytes| checksums.add(bytes))
            .map(|()| checksums)
            .unwrap_or_default()
    }

    fn read(
        &mut self,
        caller: Caller,
        parts: &Parts,
        mut take: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        for &[address, len] in parts {
            for start in (0..len).step_by(BLOCK_BYTES as usize) {
                self.block.resize(BLOCK_BYTES.min(len - start) as usize, 0);
                caller.read_into(address + start, &mut self.block)?;
                take(&self.block);
            }
        }
        Ok(())
    }
}
