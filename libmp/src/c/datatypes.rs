//! Asking about the predefined datatypes.

use super::arguments::{Aint, Count, Datatype, Out, Text};
use crate::abi::{MPI_COMBINER_NAMED, MPI_MAX_OBJECT_NAME};
use crate::datatype::{Element, look_up};
use crate::error::Result;

/// The integer types that a size is given in.
pub trait Size: Copy {
    fn from_bytes(bytes: usize) -> Self;
}

impl Size for i32 {
    fn from_bytes(bytes: usize) -> Self {
        bytes as i32
    }
}

impl Size for Aint {
    fn from_bytes(bytes: usize) -> Self {
        Self(bytes as i64)
    }
}

impl Size for Count {
    fn from_bytes(bytes: usize) -> Self {
        Self(bytes as i64)
    }
}

fn measure<T: Size>(datatype: Datatype, measure: fn(Element) -> usize, result: Out<T>) -> Result {
    result.set(T::from_bytes(measure(look_up(datatype.0)?.1)))
}

pub fn size<T: Size>(datatype: Datatype, size: Out<T>) -> Result {
    measure(datatype, Element::size, size)
}

pub fn extent<T: Size>(datatype: Datatype, lower_bound: Out<T>, extent: Out<T>) -> Result {
    lower_bound.set(T::from_bytes(0))?;
    measure(datatype, Element::extent, extent)
}

pub fn true_extent<T: Size>(datatype: Datatype, lower_bound: Out<T>, extent: Out<T>) -> Result {
    lower_bound.set(T::from_bytes(0))?;
    measure(datatype, Element::true_extent, extent)
}

pub fn envelope(
    datatype: Datatype,
    integers: Out<i32>,
    addresses: Out<i32>,
    datatypes: Out<i32>,
    combiner: Out<i32>,
) -> Result {
    look_up(datatype.0)?;
    [integers, addresses, datatypes].into_iter().try_for_each(|count| count.set(0))?;
    combiner.set(MPI_COMBINER_NAMED)
}

pub fn name(datatype: Datatype, name: Text, length: Out<i32>) -> Result {
    name.set(look_up(datatype.0)?.0.as_bytes(), MPI_MAX_OBJECT_NAME, length)
}
