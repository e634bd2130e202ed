//! C's `long double`, which Rust lacks, computed by the x87 unit as C would.

use std::arch::asm;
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
