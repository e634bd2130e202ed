//! An array in the program's memory, and the message that it makes.

use std::ops::Range;

use super::Datatype;
use super::layout::{Layout, within_reach};
use crate::mpi::datatype::named::Named;
use crate::mpi::endpoint::Payload;
use crate::mpi::error::{count, with_room};
use crate::mpi::{Id, Mpi, Result, Shared};
use crate::sys::memory::Address;

/// A buffer as a call names it, before anything is checked: it may not count at this rank.
#[derive(Clone, Copy)]
pub struct Given(pub Address, pub i64, pub Id<Datatype>);

impl Given {
    #[inline(always)]
    pub fn check(self, mpi: Mpi) -> Result<Buffer> {
        // MPICH asks no datatype of an empty buffer.
        let datatype = if self.1 == 0 && self.2.is_null() { Named::Byte.id() } else { self.2 };
        Buffer::new(self.0, count(self.1)?, mpi.get(datatype)?)
    }
}

/// A checked buffer. The program keeps it valid until the operation on it is complete.
#[derive(Clone)]
pub struct Buffer {
    pub base: Address,
    pub count: usize,
    pub datatype: Shared<Datatype>,
}

impl Buffer {
    #[inline(always)]
    pub fn new(base: Address, count: usize, datatype: Shared<Datatype>) -> Result<Self> {
        let layout = datatype.committed()?;
        within_reach(count as i128 * i128::from(layout.extent().abs().max(layout.size as i64)))?;
        ensure!(
            count * layout.size == 0
                || (!base.is_in_place() && !base.offset(layout.true_bounds.start).is_near_null()),
            Buffer,
            "the buffer is null, or MPI_IN_PLACE where that is not allowed"
        );
        Ok(Self { base, count, datatype })
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.datatype.layout
    }

    /// Its size in a message.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.layout().size
    }

    /// Where its message lies as it is, if it does.
    #[inline]
    fn plain_start(&self) -> Option<Address> {
        let layout = self.layout();
        layout.is_contiguous(self.count).then(|| self.base.offset(layout.true_bounds.start))
    }

    /// Whether its message lies in memory just as it travels.
    pub fn is_plain(&self) -> bool {
        self.plain_start().is_some() && !self.layout().has_padding
    }

    fn plain_address(&self, range: &Range<usize>) -> Address {
        assert!(range.end <= self.bytes());
        self.plain_start().expect("the buffer is plain").offset(range.start as i64)
    }

    /// These bytes of a plain buffer.
    pub fn plain(&self, range: Range<usize>) -> &[u8] {
        self.plain_address(&range).bytes(range.len())
    }

    /// Works on these bytes of a plain buffer where they lie.
    pub fn change(&self, range: Range<usize>, work: impl FnOnce(&mut [u8])) {
        self.plain_address(&range).change(range.len(), work)
    }

    /// Adds these bytes of its message to `packed`.
    pub fn pack_onto(&self, range: Range<usize>, packed: &mut Vec<u8>) {
        let start = packed.len();
        self.layout().runs(range.clone(), |at, len| {
            packed.extend_from_slice(self.base.offset(at).bytes(len))
        });
        self.layout().clear_padding(range.start, &mut packed[start..]);
    }

    #[inline]
    pub fn packed(&self) -> Result<Vec<u8>> {
        let mut packed = with_room(self.bytes())?;
        match self.plain_start().filter(|_| !self.layout().has_padding) {
            Some(start) => packed.extend_from_slice(start.bytes(self.bytes())),
            None => self.pack_onto(0..self.bytes(), &mut packed),
        }
        Ok(packed)
    }

    /// Puts `bytes`, which begin `offset` bytes into its message and fit, in their places.
    #[inline(always)]
    pub fn unpack(&self, offset: usize, mut bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.bytes());
        if let Some(start) = self.plain_start() {
            return start.offset(offset as i64).write(bytes);
        }
        self.layout().runs(offset..offset + bytes.len(), |at, len| {
            self.base.offset(at).write(&bytes[..len]);
            bytes = &bytes[len..];
        });
    }

    /// Refuses the commonest case of what the standard forbids: one array both sent and received.
    pub fn check_apart(&self, other: &Self) -> Result {
        let (Some(ours), Some(theirs)) = (self.plain_start(), other.plain_start()) else {
            return Ok(());
        };
        let are_apart = ours != theirs || self.bytes() == 0 || other.bytes() == 0;
        ensure!(are_apart, Buffer, "the send and receive buffers overlap: use MPI_IN_PLACE");
        Ok(())
    }
}

impl Payload for Buffer {
    #[inline]
    fn bytes(&self) -> usize {
        self.bytes()
    }

    #[inline(always)]
    fn part<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        match self.plain_start().filter(|_| !self.layout().has_padding) {
            Some(start) => start.offset(range.start as i64).bytes(range.len()),
            None => {
                scratch.clear();
                self.pack_onto(range, scratch);
                scratch
            }
        }
    }
}
