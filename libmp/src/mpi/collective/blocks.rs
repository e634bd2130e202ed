//! A buffer that has a block for each of several ranks.

use crate::mpi::datatype::layout::within_reach;
use crate::mpi::datatype::named::Named;
use crate::mpi::error::{count, with_room};
use crate::mpi::{Buffer, Datatype, Given, Id, Ids, Mpi, Numbers, Result};
use crate::sys::memory::Address;

/// The buffer as a call names it, before anything is checked.
#[derive(Clone, Copy)]
pub enum Blocks<'a> {
    Even(Given),
    /// Counts, and displacements in extents.
    Varying(Address, Numbers, Numbers, Id<Datatype>),
    /// Counts, and displacements in bytes.
    Mixed(Address, Numbers, Numbers, &'a dyn Ids<Datatype>),
}

impl Blocks<'_> {
    pub fn is_in_place(&self) -> bool {
        let (Self::Even(Given(base, ..)) | Self::Varying(base, ..) | Self::Mixed(base, ..)) = self;
        base.is_in_place()
    }

    pub fn is_even(&self) -> bool {
        matches!(self, Self::Even(_))
    }

    pub fn check(self, mpi: Mpi, ranks: usize) -> Result<Vec<Buffer>> {
        let block = |rank: usize| {
            let (base, length, datatype, distance) = match self {
                Self::Even(Given(base, length, datatype)) => {
                    (base, length, datatype, Ok(rank as i128 * i128::from(length)))
                }
                Self::Varying(base, counts, at, datatype) => {
                    (base, counts.get(rank)?, datatype, Ok(at.get(rank)?.into()))
                }
                Self::Mixed(base, counts, at, types) => {
                    (base, counts.get(rank)?, types.id(rank)?, Err(at.get(rank)?))
                }
            };
            // Programs leave the datatype of an empty block unset.
            let datatype = match distance {
                _ if length == 0 && (distance.is_err() || datatype.is_null()) => {
                    mpi.datatypes.predefined(Named::Byte.id())
                }
                _ => mpi.get(datatype)?,
            };
            let extent = i128::from(datatype.layout.extent());
            let bytes = match distance {
                Ok(extents) => within_reach(i128::from(within_reach(extents)?) * extent)?,
                Err(bytes) => bytes,
            };
            let start = if base.is_in_place() { base } else { base.offset(bytes) };
            Buffer::new(start, count(length)?, datatype)
        };
        (0..ranks).map(block).collect()
    }
}

pub fn pack_all(blocks: &[Buffer]) -> Result<Vec<u8>> {
    let mut packed = with_room(blocks.iter().map(Buffer::bytes).fold(0, usize::saturating_add))?;
    blocks.iter().for_each(|block| block.pack_onto(0..block.bytes(), &mut packed));
    Ok(packed)
}

pub fn unpack_all(blocks: &[Buffer], mut packed: &[u8]) {
    for block in blocks {
        let own;
        (own, packed) = packed.split_at(block.bytes());
        block.unpack(0, own);
    }
}
