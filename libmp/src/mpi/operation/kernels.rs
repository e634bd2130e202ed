//! The predefined reduction operations, on elements as they travel.

use std::cmp::Ordering;
use std::ops::{Add, Mul, Sub};

use bytemuck::Pod;
use half::{bf16, f16};

use crate::mpi::datatype::element::{Element, Precision};
use crate::mpi::operation::Operator;
use crate::sys::floats::{LongDouble, Quadruple};

type Kernel = fn(&[u8], &mut [u8]);

/// A predefined operation that has been found to apply to an element.
#[derive(Clone, Copy)]
pub enum Predefined {
    Elementwise(Kernel),
    /// Keeps the pair whose value compares as `wanted`, and of equal ones the lower index.
    Location {
        value: Element,
        index: Element,
        wanted: Ordering,
    },
}

impl Predefined {
    pub fn new(operation: Operator, element: Element) -> Option<Self> {
        match (element, operation) {
            // Complex numbers have no order.
            (Element::Pair(Element::Complex(_), _), _) => None,
            (Element::Pair(&value, &index), Operator::MinLocation) => {
                Some(Self::Location { value, index, wanted: Ordering::Less })
            }
            (Element::Pair(&value, &index), Operator::MaxLocation) => {
                Some(Self::Location { value, index, wanted: Ordering::Greater })
            }
            _ => kernel(operation, element).map(Self::Elementwise),
        }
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
        Element::Long => as_type::<i64>(first, second),
        Element::Real(Precision::Single) => as_type::<f32>(first, second),
        Element::Real(Precision::Double) => as_type::<f64>(first, second),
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
            Operator::Max => kernel!($integer, Ord::max),
            Operator::Min => kernel!($integer, Ord::min),
            Operator::Sum => kernel!($integer, <$integer>::wrapping_add),
            Operator::Product => kernel!($integer, <$integer>::wrapping_mul),
            Operator::And => kernel!($integer, |a, b| (a != 0 && b != 0).into()),
            Operator::Or => kernel!($integer, |a, b| (a != 0 || b != 0).into()),
            Operator::Xor => kernel!($integer, |a, b| ((a != 0) != (b != 0)).into()),
            Operator::BitAnd => kernel!($integer, |a, b| a & b),
            Operator::BitOr => kernel!($integer, |a, b| a | b),
            Operator::BitXor => kernel!($integer, |a, b| a ^ b),
            _ => None,
        }
    };
}

trait Real: Pod + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    const BITS_OF_ONE: u128;

    fn is_true(self) -> bool {
        self != Self::zeroed()
    }

    fn of_truth(truth: bool) -> Self {
        let bits = Self::BITS_OF_ONE * u128::from(truth);
        bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<Self>()])
    }
}

macro_rules! reals {
    ($($real:ty = $one:expr;)*) => {$(
        impl Real for $real {
            const BITS_OF_ONE: u128 = $one;
        }
    )*};
}

reals! {
    f16 = 0x3c00;
    bf16 = 0x3f80;
    f32 = 0x3f80 << 16;
    f64 = 0x3ff0 << 48;
    LongDouble = 0x3fff_8000 << 48;
    Quadruple = 0x3fff << 112;
}

fn floating_kernel<T: Real>(operation: Operator, is_complex: bool) -> Option<Kernel> {
    match (operation, is_complex) {
        (Operator::Max, false) => kernel!(T, |a, b| if a > b { a } else { b }),
        (Operator::Min, false) => kernel!(T, |a, b| if a < b { a } else { b }),
        // The standard has these for integers alone, and MPICH for reals too.
        (Operator::And, false) => kernel!(T, |a, b| T::of_truth(a.is_true() && b.is_true())),
        (Operator::Or, false) => kernel!(T, |a, b| T::of_truth(a.is_true() || b.is_true())),
        (Operator::Xor, false) => kernel!(T, |a, b| T::of_truth(a.is_true() != b.is_true())),
        (Operator::Sum, _) => kernel!(T, |a, b| a + b),
        (Operator::Product, false) => kernel!(T, |a, b| a * b),
        (Operator::Product, true) => {
            kernel!([T; 2], |[a, b], [c, d]| [a * c - b * d, a * d + b * c])
        }
        _ => None,
    }
}

fn kernel(operation: Operator, element: Element) -> Option<Kernel> {
    use Element::*;
    match element {
        Signed(1) => integer_kernel!(i8, operation),
        Signed(2) => integer_kernel!(i16, operation),
        Signed(4) => integer_kernel!(i32, operation),
        Signed(8) | Long => integer_kernel!(i64, operation),
        Signed(_) => integer_kernel!(i128, operation),
        Unsigned(1) => integer_kernel!(u8, operation),
        Unsigned(2) => integer_kernel!(u16, operation),
        Unsigned(4) => integer_kernel!(u32, operation),
        Unsigned(_) | UnsignedLong => integer_kernel!(u64, operation),
        Real(precision) | Complex(precision) => {
            let choose = match precision {
                Precision::Half => floating_kernel::<f16>,
                Precision::Brain => floating_kernel::<bf16>,
                Precision::Single => floating_kernel::<f32>,
                Precision::Double => floating_kernel::<f64>,
                Precision::Extended => floating_kernel::<LongDouble>,
                Precision::Quadruple => floating_kernel::<Quadruple>,
            };
            choose(operation, matches!(element, Complex(_)))
        }
        Logical(size) if matches!(operation, Operator::And | Operator::Or | Operator::Xor) => {
            kernel(operation, Signed(size))
        }
        Byte if matches!(operation, Operator::BitAnd | Operator::BitOr | Operator::BitXor) => {
            kernel(operation, Unsigned(1))
        }
        Logical(_) | Byte | Packed | WideCharacter | Pair(..) => None,
    }
}
