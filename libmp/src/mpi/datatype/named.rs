//! The predefined datatypes.

use super::Datatype;
use super::element::Element::{self, *};
use super::element::Precision::*;
use crate::mpi::{Entry, Id};

macro_rules! named {
    ($($variant:ident = $name:literal $element:expr,)*) => {
        #[derive(Clone, Copy)]
        pub enum Named {
            $($variant,)*
        }

        /// The name and element of each [`Named`]. One-sided commands give an element by its index
        /// here, so the order is part of the wire format: add only at the end.
        pub const NAMED: &[(&str, Element)] = &[$(($name, $element),)*];
    };
}

named! {
    Char = "MPI_CHAR" Signed(1),
    SignedChar = "MPI_SIGNED_CHAR" Signed(1),
    UnsignedChar = "MPI_UNSIGNED_CHAR" Unsigned(1),
    Byte = "MPI_BYTE" Byte,
    Wchar = "MPI_WCHAR" WideCharacter,
    Short = "MPI_SHORT" Signed(2),
    UnsignedShort = "MPI_UNSIGNED_SHORT" Unsigned(2),
    Int = "MPI_INT" Signed(4),
    Unsigned = "MPI_UNSIGNED" Unsigned(4),
    Long = "MPI_LONG" Long,
    UnsignedLong = "MPI_UNSIGNED_LONG" UnsignedLong,
    LongLongInt = "MPI_LONG_LONG_INT" Signed(8),
    LongLong = "MPI_LONG_LONG" Signed(8),
    UnsignedLongLong = "MPI_UNSIGNED_LONG_LONG" Unsigned(8),
    Float = "MPI_FLOAT" Real(Single),
    Double = "MPI_DOUBLE" Real(Double),
    LongDouble = "MPI_LONG_DOUBLE" Real(Extended),
    Packed = "MPI_PACKED" Packed,
    Int8 = "MPI_INT8_T" Signed(1),
    Int16 = "MPI_INT16_T" Signed(2),
    Int32 = "MPI_INT32_T" Signed(4),
    Int64 = "MPI_INT64_T" Signed(8),
    Uint8 = "MPI_UINT8_T" Unsigned(1),
    Uint16 = "MPI_UINT16_T" Unsigned(2),
    Uint32 = "MPI_UINT32_T" Unsigned(4),
    Uint64 = "MPI_UINT64_T" Unsigned(8),
    CBool = "MPI_C_BOOL" Logical(1),
    CFloatComplex = "MPI_C_FLOAT_COMPLEX" Complex(Single),
    CComplex = "MPI_C_COMPLEX" Complex(Single),
    CDoubleComplex = "MPI_C_DOUBLE_COMPLEX" Complex(Double),
    CLongDoubleComplex = "MPI_C_LONG_DOUBLE_COMPLEX" Complex(Extended),
    Aint = "MPI_AINT" Signed(8),
    Offset = "MPI_OFFSET" Signed(8),
    Count = "MPI_COUNT" Signed(8),
    CxxBool = "MPI_CXX_BOOL" Logical(1),
    CxxFloatComplex = "MPI_CXX_FLOAT_COMPLEX" Complex(Single),
    CxxDoubleComplex = "MPI_CXX_DOUBLE_COMPLEX" Complex(Double),
    CxxLongDoubleComplex = "MPI_CXX_LONG_DOUBLE_COMPLEX" Complex(Extended),
    FloatInt = "MPI_FLOAT_INT" Pair(&Real(Single), &Signed(4)),
    DoubleInt = "MPI_DOUBLE_INT" Pair(&Real(Double), &Signed(4)),
    LongInt = "MPI_LONG_INT" Pair(&Long, &Signed(4)),
    ShortInt = "MPI_SHORT_INT" Pair(&Signed(2), &Signed(4)),
    TwoInt = "MPI_2INT" Pair(&Signed(4), &Signed(4)),
    LongDoubleInt = "MPI_LONG_DOUBLE_INT" Pair(&Real(Extended), &Signed(4)),
    Character = "MPI_CHARACTER" Signed(1),
    Integer = "MPI_INTEGER" Signed(4),
    Real = "MPI_REAL" Real(Single),
    Logical = "MPI_LOGICAL" Logical(4),
    Complex = "MPI_COMPLEX" Complex(Single),
    DoublePrecision = "MPI_DOUBLE_PRECISION" Real(Double),
    DoubleComplex = "MPI_DOUBLE_COMPLEX" Complex(Double),
    TwoInteger = "MPI_2INTEGER" Pair(&Signed(4), &Signed(4)),
    TwoReal = "MPI_2REAL" Pair(&Real(Single), &Real(Single)),
    TwoDoublePrecision = "MPI_2DOUBLE_PRECISION" Pair(&Real(Double), &Real(Double)),
    Real4 = "MPI_REAL4" Real(Single),
    Real8 = "MPI_REAL8" Real(Double),
    Real16 = "MPI_REAL16" Real(Quadruple),
    Complex8 = "MPI_COMPLEX8" Complex(Single),
    Complex16 = "MPI_COMPLEX16" Complex(Double),
    Complex32 = "MPI_COMPLEX32" Complex(Quadruple),
    Integer1 = "MPI_INTEGER1" Signed(1),
    Integer2 = "MPI_INTEGER2" Signed(2),
    Integer4 = "MPI_INTEGER4" Signed(4),
    Integer8 = "MPI_INTEGER8" Signed(8),
    CFloat16 = "MPIX_C_FLOAT16" Real(Half),
    Integer16 = "MPI_INTEGER16" Signed(16),
    Real2 = "MPI_REAL2" Real(Half),
    Complex4 = "MPI_COMPLEX4" Complex(Half),
    Logical1 = "MPI_LOGICAL1" Logical(1),
    Logical2 = "MPI_LOGICAL2" Logical(2),
    Logical4 = "MPI_LOGICAL4" Logical(4),
    Logical8 = "MPI_LOGICAL8" Logical(8),
    Logical16 = "MPI_LOGICAL16" Logical(16),
    Bfloat16 = "MPIX_BFLOAT16" Real(Brain),
    TwoComplex = "MPI_2COMPLEX" Pair(&Complex(Single), &Complex(Single)),
    TwoDoubleComplex = "MPI_2DOUBLE_COMPLEX" Pair(&Complex(Double), &Complex(Double)),
}

impl Named {
    pub const fn id(self) -> Id<Datatype> {
        Id::predefined(self as u32)
    }
}

impl Id<Datatype> {
    pub const LOWER_BOUND: Self = Self::predefined(NAMED.len() as u32);
    pub const UPPER_BOUND: Self = Self::predefined(NAMED.len() as u32 + 1);
}

pub enum TypeClass {
    Integer,
    Real,
    Complex,
}

/// Fortran's type of this class and size in bytes.
pub fn match_size(class: TypeClass, size: i32) -> Option<Named> {
    Some(match (class, size) {
        (TypeClass::Integer, 1) => Named::Integer1,
        (TypeClass::Integer, 2) => Named::Integer2,
        (TypeClass::Integer, 4) => Named::Integer4,
        (TypeClass::Integer, 8) => Named::Integer8,
        (TypeClass::Integer, 16) => Named::Integer16,
        (TypeClass::Real, 4) => Named::Real4,
        (TypeClass::Real, 8) => Named::Real8,
        (TypeClass::Real, 16) => Named::Real16,
        (TypeClass::Complex, 8) => Named::Complex8,
        (TypeClass::Complex, 16) => Named::Complex16,
        (TypeClass::Complex, 32) => Named::Complex32,
        _ => return None,
    })
}

/// The named pair of these two datatypes, or the null id.
pub fn value_index(value: &Entry<Datatype>, index: &Entry<Datatype>) -> Id<Datatype> {
    let pairs = [
        [Named::Float, Named::Int, Named::FloatInt],
        [Named::Double, Named::Int, Named::DoubleInt],
        [Named::LongDouble, Named::Int, Named::LongDoubleInt],
        [Named::Short, Named::Int, Named::ShortInt],
        [Named::Int, Named::Int, Named::TwoInt],
        [Named::Long, Named::Int, Named::LongInt],
        [Named::Integer, Named::Integer, Named::TwoInteger],
        [Named::Real, Named::Real, Named::TwoReal],
        [Named::DoublePrecision, Named::DoublePrecision, Named::TwoDoublePrecision],
    ];
    let given = [value.id.get(), index.id.get()];
    let found = pairs.into_iter().find(|[value, index, _]| [value.id(), index.id()] == given);
    found.map_or(Id::NULL, |[.., pair]| pair.id())
}
