//! The representation that all MPIs share: big-endian, IEEE, with fixed sizes.

use super::element::{Element, Precision};
use super::layout::Layout;
use crate::mpi::Result;
use crate::mpi::error::with_room;

pub const NAME: &[u8] = b"external32";

pub fn size_of(element: Element) -> usize {
    match element {
        Element::Long | Element::UnsignedLong => 4,
        Element::WideCharacter => 2,
        _ => element.size(),
    }
}

/// The size, in this representation, of what is `native_bytes` of an array's message.
pub fn converted_bytes(layout: &Layout, native_bytes: usize) -> usize {
    let sum = |bytes| {
        let mut sum = 0;
        layout
            .typed_runs(0..bytes, |element, len, _| sum += len / element.size() * size_of(element));
        sum
    };
    match layout.size {
        0 => 0,
        size => native_bytes / size * sum(size) + sum(native_bytes % size),
    }
}

/// The x87's format spells out the leading 1 that IEEE's quadruple one implies.
const FRACTION_BITS: u32 = 63;
const ADDED_BITS: u32 = 49;

fn widen(extended: u128) -> u128 {
    let fraction = extended & ((1 << FRACTION_BITS) - 1);
    (extended >> 64 & 0xffff) << 112 | fraction << ADDED_BITS
}

fn narrow(quadruple: u128) -> u128 {
    let is_finite = quadruple >> 112 & 0x7fff != 0x7fff;
    let is_nan = !is_finite && quadruple << 16 != 0;
    // To the nearest, and on a tie to the even one. A carry runs into the exponent, as it should.
    let half = (1 << (ADDED_BITS - 1)) - 1 + (quadruple >> ADDED_BITS & 1);
    let short = (quadruple + if is_finite { half } else { 0 }) >> ADDED_BITS;
    let (head, fraction) = (short >> FRACTION_BITS, short & ((1 << FRACTION_BITS) - 1));
    let quiet = u128::from(is_nan && fraction == 0) << (FRACTION_BITS - 1);
    head << 64 | u128::from(head & 0x7fff != 0) << FRACTION_BITS | fraction | quiet
}

/// Converts an array's message.
pub fn encode(layout: &Layout, mut native: &[u8]) -> Result<Vec<u8>> {
    let (mut external, mut fits) = (with_room(native.len())?, true);
    layout.typed_runs(0..native.len(), |element, len, _| {
        let scalar = element.scalar();
        for bytes in native[..len].chunks_exact(scalar.size()) {
            let mut value = bytes.iter().rfold(0, |value, &byte| value << 8 | u128::from(byte));
            match scalar {
                Element::Real(Precision::Extended) => value = widen(value),
                Element::Long => fits &= i32::try_from(value as i64).is_ok(),
                Element::UnsignedLong | Element::WideCharacter => {
                    fits &= value >> (8 * size_of(scalar)) == 0
                }
                _ => {}
            }
            external.extend_from_slice(&value.to_be_bytes()[16 - size_of(scalar)..]);
        }
        native = &native[len..];
    });
    ensure!(
        fits,
        Conversion,
        "a value is too large for external32, where a long has 4 bytes and a wchar_t 2: use MPI_INT64_T"
    );
    Ok(external)
}

/// Converts as many elements as `external` holds whole, up to `native_bytes`.
pub fn decode(layout: &Layout, mut external: &[u8], native_bytes: usize) -> Result<Vec<u8>> {
    let mut native = with_room(native_bytes)?;
    layout.typed_runs(0..native_bytes, |element, len, _| {
        let scalar = element.scalar();
        let wanted = len / element.size() * size_of(element);
        let (run, rest) = external.split_at(wanted.min(external.len()));
        for bytes in run[..run.len() - run.len() % size_of(element)].chunks_exact(size_of(scalar)) {
            let value = bytes.iter().fold(0, |value, &byte| value << 8 | u128::from(byte));
            let value = match scalar {
                Element::Real(Precision::Extended) => narrow(value),
                Element::Long => value as i32 as u128,
                _ => value,
            };
            native.extend_from_slice(&value.to_le_bytes()[..scalar.size()]);
        }
        external = rest;
    });
    Ok(native)
}
