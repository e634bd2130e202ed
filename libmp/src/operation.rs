//! The predefined reduction operations, on elements as they travel.

use std::cmp::Ordering;
use std::ops::{Add, Mul, Sub};

use bytemuck::Pod;

use crate::abi::*;
use crate::c::long_double::LongDouble;
use crate::datatype::Element;
use crate::error::{Error, Result};

type Kernel = fn(&[u8], &mut [u8]);

/// An operation that has been found to apply to an element.
#[derive(Clone, Copy)]
pub enum Reduction {
    Elementwise(Kernel),
    /// Keeps the pair whose value compares as `wanted`, and of equal ones the lower index.
    Location {
        value: Element,
        index: Element,
        wanted: Ordering,
    },
}

impl Reduction {
    pub fn new(operation: i32, element: Element) -> Result<Self> {
        let reduction = match (element, operation) {
            (Element::Pair(&value, &index), MPI_MINLOC) => {
                Some(Self::Location { value, index, wanted: Ordering::Less })
            }
            (Element::Pair(&value, &index), MPI_MAXLOC) => {
                Some(Self::Location { value, index, wanted: Ordering::Greater })
            }
            _ => kernel(operation, element).map(Self::Elementwise),
        };
        reduction.ok_or_else(|| {
            Error::new(
                MPI_ERR_OP,
                format!("the operation {operation:#x} is not defined for this datatype"),
            )
        })
    }

    /// Sets `higher` to `lower` combined with it. The names are those of the ranks they came from.
    #[inline]
    pub fn combine(&self, lower: &[u8], higher: &mut [u8]) {
        match *self {
            Self::Elementwise(kernel) => kernel(lower, higher),
            Self::Location { value, index, wanted } => {
                let size = value.size() + index.size();
                for (lower, higher) in lower.chunks_exact(size).zip(higher.chunks_exact_mut(size)) {
                    let (ours, theirs) =
                        (lower.split_at(value.size()), higher.split_at(value.size()));
                    let keep_lower = match compare(value, ours.0, theirs.0) {
                        Some(Ordering::Equal) => {
                            compare(index, ours.1, theirs.1) == Some(Ordering::Less)
                        }
                        order => order == Some(wanted),
                    };
                    if keep_lower {
                        higher.copy_from_slice(lower);
                    }
                }
            }
        }
    }
}

fn compare(element: Element, first: &[u8], second: &[u8]) -> Option<Ordering> {
    fn as_type<T: Pod + PartialOrd>(first: &[u8], second: &[u8]) -> Option<Ordering> {
        bytemuck::pod_read_unaligned::<T>(first).partial_cmp(&bytemuck::pod_read_unaligned(second))
    }
    match element {
        Element::Signed(2) => as_type::<i16>(first, second),
        Element::Signed(4) => as_type::<i32>(first, second),
        Element::Signed(_) => as_type::<i64>(first, second),
        Element::Real(4) => as_type::<f32>(first, second),
        Element::Real(8) => as_type::<f64>(first, second),
        _ => as_type::<LongDouble>(first, second),
    }
}

#[inline]
fn each<T: Pod>(lower: &[u8], higher: &mut [u8], combine: impl Fn(T, T) -> T) {
    for (lower, higher) in
        lower.chunks_exact(size_of::<T>()).zip(higher.chunks_exact_mut(size_of::<T>()))
    {
        let result =
            combine(bytemuck::pod_read_unaligned(lower), bytemuck::pod_read_unaligned(higher));
        higher.copy_from_slice(bytemuck::bytes_of(&result));
    }
}

macro_rules! kernel {
    ($element:ty, $combine:expr) => {
        Some(|lower: &[u8], higher: &mut [u8]| each::<$element>(lower, higher, $combine))
    };
}

macro_rules! integer_kernel {
    ($integer:ty, $operation:expr) => {
        match $operation {
            MPI_MAX => kernel!($integer, Ord::max),
            MPI_MIN => kernel!($integer, Ord::min),
            MPI_SUM => kernel!($integer, <$integer>::wrapping_add),
            MPI_PROD => kernel!($integer, <$integer>::wrapping_mul),
            MPI_LAND => kernel!($integer, |a, b| (a != 0 && b != 0).into()),
            MPI_LOR => kernel!($integer, |a, b| (a != 0 || b != 0).into()),
            MPI_LXOR => kernel!($integer, |a, b| ((a != 0) != (b != 0)).into()),
            MPI_BAND => kernel!($integer, |a, b| a & b),
            MPI_BOR => kernel!($integer, |a, b| a | b),
            MPI_BXOR => kernel!($integer, |a, b| a ^ b),
            _ => None,
        }
    };
}

trait Real: Pod + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {}
impl Real for f32 {}
impl Real for f64 {}
impl Real for LongDouble {}

fn real_kernel<T: Real>(operation: i32) -> Option<Kernel> {
    match operation {
        MPI_MAX => kernel!(T, |a, b| if a > b { a } else { b }),
        MPI_MIN => kernel!(T, |a, b| if a < b { a } else { b }),
        MPI_SUM => kernel!(T, |a, b| a + b),
        MPI_PROD => kernel!(T, |a, b| a * b),
        _ => None,
    }
}

fn complex_kernel<T: Real>(operation: i32) -> Option<Kernel> {
    match operation {
        MPI_SUM => real_kernel::<T>(MPI_SUM),
        MPI_PROD => kernel!([T; 2], |[a, b], [c, d]| [a * c - b * d, a * d + b * c]),
        _ => None,
    }
}

fn kernel(operation: i32, element: Element) -> Option<Kernel> {
    use Element::*;
    match element {
        Signed(1) => integer_kernel!(i8, operation),
        Signed(2) => integer_kernel!(i16, operation),
        Signed(4) => integer_kernel!(i32, operation),
        Signed(_) => integer_kernel!(i64, operation),
        Unsigned(1) => integer_kernel!(u8, operation),
        Unsigned(2) => integer_kernel!(u16, operation),
        Unsigned(4) => integer_kernel!(u32, operation),
        Unsigned(_) => integer_kernel!(u64, operation),
        Real(4) => real_kernel::<f32>(operation),
        Real(8) => real_kernel::<f64>(operation),
        Real(_) => real_kernel::<LongDouble>(operation),
        Complex(4) => complex_kernel::<f32>(operation),
        Complex(8) => complex_kernel::<f64>(operation),
        Complex(_) => complex_kernel::<LongDouble>(operation),
        Logical(size) if matches!(operation, MPI_LAND | MPI_LOR | MPI_LXOR) => {
            kernel(operation, Unsigned(size))
        }
        Byte if matches!(operation, MPI_BAND | MPI_BOR | MPI_BXOR) => {
            kernel(operation, Unsigned(1))
        }
        Logical(_) | Byte | Opaque(_) | Pair(..) => None,
    }
}
