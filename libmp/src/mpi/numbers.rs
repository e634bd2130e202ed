//! Arrays of integers in the program's memory.

use crate::mpi::error::with_room;
use crate::mpi::{Error, Result};
use crate::sys::memory::Address;

/// An array of whichever width this form of the call has. It is checked when it is used, since an
/// empty one may be null.
#[derive(Clone, Copy)]
pub struct Numbers {
    pub base: Address,
    /// The bytes of each number: 4 or 8.
    pub width: usize,
}

impl Numbers {
    fn at(self, index: usize) -> Result<Address> {
        if self.base.is_near_null() {
            return Err(Error::null_pointer());
        }
        Ok(self.base.offset((index * self.width) as i64))
    }

    pub fn get(self, index: usize) -> Result<i64> {
        let at = self.at(index)?;
        Ok(match self.width {
            8 => bytemuck::pod_read_unaligned(at.bytes(8)),
            _ => bytemuck::pod_read_unaligned::<i32>(at.bytes(4)).into(),
        })
    }

    pub fn read(self, len: usize) -> Result<Vec<i64>> {
        let mut numbers = with_room(len)?;
        (0..len).try_for_each(|index| self.get(index).map(|number| numbers.push(number)))?;
        Ok(numbers)
    }

    pub fn write(self, numbers: impl IntoIterator<Item = i64>) -> Result {
        numbers.into_iter().enumerate().try_for_each(|(index, number)| {
            self.at(index).map(|at| at.write(&number.to_le_bytes()[..self.width]))
        })
    }
}
