//! The predefined datatypes: how each lies in the program's memory, and how it travels.

use std::ops::Range;

use crate::abi::{DATATYPES, MPI_ERR_TYPE};
use crate::error::{Error, Result};

/// The bytes of a `long double` that hold its value. The other six are whatever was there before.
const LONG_DOUBLE_BYTES: usize = 10;

/// What one element is. Numbers are sizes in bytes; a complex number's is that of one part.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    Signed(usize),
    Unsigned(usize),
    Real(usize),
    Complex(usize),
    Logical(usize),
    Byte,
    /// No operation applies.
    Opaque(usize),
    /// A value and its index.
    Pair(&'static Element, &'static Element),
}

/// Indexed by [`slot`], which no two handles share.
static BY_SLOT: [Option<(&str, i32, Element)>; 256] = {
    let mut table = [None; 256];
    let mut index = DATATYPES.len();
    // Backwards, so that a type with two names keeps the first.
    while index > 0 {
        index -= 1;
        table[slot(DATATYPES[index].1)] = Some(DATATYPES[index]);
    }
    table
};

const fn slot(handle: i32) -> usize {
    (handle & 0x7f) as usize + if handle < 0 { 0x80 } else { 0 }
}

/// A predefined datatype's name and element.
#[inline]
pub fn look_up(handle: i32) -> Result<(&'static str, Element)> {
    match BY_SLOT[slot(handle)] {
        Some((name, known, element)) if known == handle => Ok((name, element)),
        _ => Err(Error::new(MPI_ERR_TYPE, format!("{handle:#x} is not a datatype"))),
    }
}

impl Element {
    /// Its size in a message.
    #[inline]
    pub fn size(self) -> usize {
        use Element::*;
        match self {
            Signed(size) | Unsigned(size) | Real(size) | Logical(size) | Opaque(size) => size,
            Complex(part) => 2 * part,
            Byte => 1,
            Pair(value, index) => value.size() + index.size(),
        }
    }

    /// The distance from one to the next in an array.
    #[inline]
    pub fn extent(self) -> usize {
        match self {
            Element::Pair(value, index) => 2 * value.size().max(index.size()),
            _ => self.size(),
        }
    }

    /// The distance from its first byte to the end of its last field.
    pub fn true_extent(self) -> usize {
        match self {
            Element::Pair(_, index) => self.extent() / 2 + index.size(),
            _ => self.size(),
        }
    }

    /// Whether an array of these travels as it lies. Padding must not travel: it can differ in a replay.
    #[inline]
    pub fn is_plain(self) -> bool {
        !matches!(self, Element::Real(16) | Element::Complex(16)) && self.size() == self.extent()
    }

    /// Each stretch of an element in a message, and its offset in the element in memory.
    fn fields(self) -> [(Range<usize>, usize); 2] {
        let used = |size| if size == 16 { LONG_DOUBLE_BYTES } else { size };
        match self {
            Element::Pair(value, _) => {
                [(0..used(value.size()), 0), (value.size()..self.size(), self.extent() / 2)]
            }
            Element::Complex(part) => [(0..used(part), 0), (part..part + used(part), part)],
            Element::Real(size) => [(0..used(size), 0), (0..0, 0)],
            _ => [(0..self.size(), 0), (0..0, 0)],
        }
    }

    /// The memory that `count` of these span.
    #[inline]
    pub fn span(self, count: usize) -> usize {
        if count == 0 { 0 } else { (count - 1) * self.extent() + self.true_extent() }
    }

    pub fn pack(self, memory: &[u8], count: usize) -> Vec<u8> {
        let mut packed = vec![0; count * self.size()];
        for (to, from) in packed.chunks_exact_mut(self.size()).zip(memory.chunks(self.extent())) {
            for (field, offset) in self.fields() {
                to[field.clone()].copy_from_slice(&from[offset..offset + field.len()]);
            }
        }
        packed
    }

    /// Puts `bytes`, which begin `offset` bytes into a message, in their places in `memory`.
    pub fn unpack(self, memory: &mut [u8], offset: usize, bytes: &[u8]) {
        let (size, end) = (self.size(), offset + bytes.len());
        for element in offset / size..end.div_ceil(size) {
            for (field, place) in self.fields() {
                let start = element * size + field.start;
                let present = start.max(offset)..(start + field.len()).min(end);
                if !present.is_empty() {
                    let to = element * self.extent() + place + present.start - start;
                    memory[to..to + present.len()]
                        .copy_from_slice(&bytes[present.start - offset..present.end - offset]);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_handle_is_found() {
        for &(_, handle, element) in DATATYPES {
            assert_eq!(look_up(handle).unwrap().1, element);
        }
        assert_eq!(look_up(crate::abi::MPI_DATATYPE_NULL).unwrap_err().class, MPI_ERR_TYPE);
    }

    #[test]
    fn padding_never_travels_and_pieces_may_end_anywhere() {
        for &(name, _, element) in DATATYPES.iter().filter(|(.., element)| !element.is_plain()) {
            let memory: Vec<u8> = (1..=element.span(3) as u8).collect();
            let packed = element.pack(&memory, 3);
            for cut in 0..packed.len() {
                let mut other = vec![0xee; memory.len()];
                element.unpack(&mut other, cut, &packed[cut..]);
                element.unpack(&mut other, 0, &packed[..cut]);
                assert_ne!(other, memory, "{name} has padding");
                assert_eq!(element.pack(&other, 3), packed, "{name} cut at {cut}");
            }
        }
    }
}
