//! The part of a file that a rank sees, as one stream of bytes.

use std::ops::Range;
use std::rc::Rc;

use super::representation::{self, Representation};
use super::storage::Run;
use crate::mpi::datatype::layout::{Layout, within_reach};
use crate::mpi::datatype::named::Named;
use crate::mpi::error::not_negative;
use crate::mpi::{Class, Datatype, Mpi, Result, Shared, datatype};

pub struct View {
    pub displacement: i64,
    /// The elementary type and the file type, as they were given.
    types: [Shared<Datatype>; 2],
    pub representation_name: Vec<u8>,
    pub representation: Representation,
    /// The size of the elementary type, in the file.
    pub unit: usize,
    tile: Rc<Layout>,
}

impl View {
    pub fn of_bytes(mpi: Mpi) -> Result<Self> {
        let byte = mpi.datatypes.predefined(Named::Byte.id());
        Self::new(mpi, 0, [byte.clone(), byte], b"native".into())
    }

    pub fn new(
        mpi: Mpi,
        displacement: i64,
        types: [Shared<Datatype>; 2],
        representation_name: Vec<u8>,
    ) -> Result<Self> {
        not_negative(within_reach(displacement.into())?, Class::Argument, "the displacement")?;
        types[1].committed()?;
        let representation = representation::named(mpi, &representation_name)?;
        let (unit, tile) =
            (representation.layout(&types[0])?.size, representation.layout(&types[1])?);
        let is_whole = unit > 0 && tile.size.is_multiple_of(unit);
        ensure!(is_whole, Datatype, "the file type must consist of whole elementary types");
        ensure!(
            tile.size == 0 || (displacement + tile.true_bounds.start >= 0 && tile.extent() >= 0),
            Datatype,
            "the file type reaches before the start of the file"
        );
        Ok(Self { displacement, types, representation_name, representation, unit, tile })
    }

    pub fn check_order(&self, is_writable: bool) -> Result {
        let ascends = |is_strict| self.tile.last_start_if_ascending(is_strict).is_some();
        ensure!(ascends(false), Datatype, "the displacements of a file type must not decrease");
        ensure!(
            !is_writable || ascends(true),
            Datatype,
            "a file type must not overlap itself, unless the file is open for reading only"
        );
        Ok(())
    }

    pub fn types(&self) -> [Shared<Datatype>; 2] {
        self.types.each_ref().map(datatype::copy)
    }

    /// The bytes of the stream that an access at this offset covers.
    pub fn stretch(&self, offset: i64, bytes: usize) -> Result<Range<usize>> {
        ensure!(offset >= 0, Argument, "the offset is {offset}, and must not be negative");
        let start = within_reach(i128::from(offset) * self.unit as i128)? as usize;
        let has_room = bytes == 0 || self.tile.size > 0;
        ensure!(has_room, Datatype, "this rank's view of the file is empty");
        self.tile.span((start + bytes).div_ceil(self.tile.size.max(1)))?;
        Ok(start..start + bytes)
    }

    pub fn runs(&self, stretch: Range<usize>) -> Vec<Run> {
        let runs = self.tile.joined_runs(self.displacement, stretch).into_iter();
        runs.map(|[start, len]| (start as u64, len as usize)).collect()
    }

    pub fn byte_offset(&self, offset: i64) -> Result<i64> {
        let first = self.runs(self.stretch(offset, self.tile.size.min(1))?).pop();
        Ok(first.map_or(self.displacement, |(start, _)| start as i64))
    }

    /// The first offset that lies at or beyond the end of a file of this size.
    pub fn end(&self, size: u64) -> i64 {
        let (mut low, mut high) = (0, if self.tile.size == 0 { 0 } else { size as i64 });
        while low < high {
            let middle = low + (high - low) / 2;
            match self.byte_offset(middle) {
                Ok(at) if at < size as i64 => low = middle + 1,
                _ => high = middle,
            }
        }
        low
    }
}
