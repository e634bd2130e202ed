//! Packing into the program's own bytes, and unpacking from them.

use super::buffer::Buffer;
use super::layout::within_reach;
use super::{Datatype, external32};
use crate::mpi::Result;
use crate::mpi::error::count;
use crate::sys::memory::Address;

/// Bytes of the program's, and how far into them it has come.
pub struct Packing {
    pub base: Address,
    pub size: i64,
    pub position: i64,
}

impl Packing {
    /// Where the next `bytes` lie, and the position after them.
    fn take(&self, bytes: usize) -> Result<(Address, i64)> {
        let Self { base, size, position } = *self;
        let is_inside = (0..=size).contains(&position);
        ensure!(is_inside, Argument, "position {position} is outside {size} bytes");
        ensure!(
            bytes as i64 <= size - position,
            Truncate,
            "{bytes} bytes do not fit at position {position} of {size}: MPI_Pack_size tells what is needed"
        );
        ensure!(bytes == 0 || !base.is_near_null(), Buffer, "the packed buffer is null");
        Ok((base.offset(position), position + bytes as i64))
    }
}

fn check_name(representation: &[u8]) -> Result {
    let is_known = representation == external32::NAME;
    ensure!(is_known, UnsupportedRepresentation, "the representation must be external32");
    Ok(())
}

/// This and the next three return the new position.
pub fn pack(from: &Buffer, to: Packing) -> Result<i64> {
    let (place, position) = to.take(from.bytes())?;
    place.write(&from.packed()?);
    Ok(position)
}

pub fn unpack(from: Packing, to: &Buffer) -> Result<i64> {
    let (place, position) = from.take(to.bytes())?;
    to.unpack(0, place.bytes(to.bytes()));
    Ok(position)
}

pub fn pack_external(representation: &[u8], from: &Buffer, to: Packing) -> Result<i64> {
    check_name(representation)?;
    let (place, position) = to.take(external32::converted_bytes(from.layout(), from.bytes()))?;
    place.write(&external32::encode(from.layout(), &from.packed()?)?);
    Ok(position)
}

pub fn unpack_external(representation: &[u8], from: Packing, to: &Buffer) -> Result<i64> {
    check_name(representation)?;
    let bytes = external32::converted_bytes(to.layout(), to.bytes());
    let (place, position) = from.take(bytes)?;
    to.unpack(0, &external32::decode(to.layout(), place.bytes(bytes), to.bytes())?);
    Ok(position)
}

pub fn size(length: i64, datatype: &Datatype) -> Result<usize> {
    Ok(within_reach(count(length)? as i128 * datatype.layout.size as i128)? as usize)
}

pub fn external_size(representation: &[u8], length: i64, datatype: &Datatype) -> Result<usize> {
    check_name(representation)?;
    Ok(external32::converted_bytes(&datatype.layout, size(length, datatype)?))
}
