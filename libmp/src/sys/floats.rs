//! C's `long double` and Fortran's `REAL*16`, which Rust lacks, computed as those languages would.

use std::arch::asm;
use std::arch::x86_64::__m128i;
use std::cmp::Ordering;
use std::ops::{Add, Mul, Sub};

use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct LongDouble([u8; 16]);

macro_rules! arithmetic {
    ($($name:ident $method:ident $instruction:literal,)*) => {$(
        impl $name for LongDouble {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                let mut result = Self::zeroed();
                // SAFETY: it touches ten bytes of each value, and leaves the x87 stack empty.
                unsafe {
                    asm!(
                        "fld tbyte ptr [{}]", "fld tbyte ptr [{}]", $instruction, "fstp tbyte ptr [{}]",
                        in(reg) &self, in(reg) &other, in(reg) &mut result,
                        clobber_abi("C"), options(nostack),
                    );
                }
                result
            }
        }
    )*};
}

arithmetic! {
    Add add "faddp st(1), st",
    Sub sub "fsubp st(1), st",
    Mul mul "fmulp st(1), st",
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let (unordered, above, below): (u8, u8, u8);
        // SAFETY: it reads ten bytes of each value, and leaves the x87 stack empty.
        unsafe {
            asm!(
                "fld tbyte ptr [{}]", "fld tbyte ptr [{}]", "fucomip st, st(1)", "fstp st(0)",
                "setp al", "seta cl", "setb dl",
                in(reg) other, in(reg) self, lateout("al") unordered, lateout("cl") above, lateout("dl") below,
                clobber_abi("C"), options(nostack),
            );
        }
        (unordered == 0).then(|| above.cmp(&below))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Quadruple([u8; 16]);

// The compiler's run-time library has these. Rust cannot spell their arguments.
unsafe extern "C" {
    fn __addtf3();
    fn __subtf3();
    fn __multf3();
    fn __unordtf2();
    fn __letf2();
}

impl Quadruple {
    /// Returns both registers that the result may be in.
    fn call(self, other: Self, function: unsafe extern "C" fn()) -> (Self, i32) {
        let (mut first, second): (__m128i, __m128i) = (bytemuck::cast(self), bytemuck::cast(other));
        let integer;
        // SAFETY: each function above takes two such values in these registers, and no pointer.
        unsafe {
            asm!(
                "call {}", in(reg) function, inout("xmm0") first, in("xmm1") second,
                lateout("eax") integer, clobber_abi("C"),
            );
        }
        (bytemuck::cast(first), integer)
    }
}

macro_rules! by_library {
    ($($name:ident $method:ident $function:ident,)*) => {$(
        impl $name for Quadruple {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.call(other, $function).0
            }
        }
    )*};
}

by_library! {
    Add add __addtf3,
    Sub sub __subtf3,
    Mul mul __multf3,
}

impl PartialEq for Quadruple {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for Quadruple {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self.call(*other, __unordtf2).1 == 0).then(|| self.call(*other, __letf2).1.cmp(&0))
    }
}
