//! The ways in which a file may be opened.

use Flag::*;

use crate::mpi::Result;

/// Ranks send one another their modes as bits in this order, so it is part of the wire format.
#[derive(Clone, Copy)]
pub enum Flag {
    Create,
    ReadOnly,
    WriteOnly,
    ReadWrite,
    DeleteOnClose,
    UniqueOpen,
    Exclusive,
    Append,
    Sequential,
}

#[derive(Clone, Copy)]
pub struct Mode(u16);

impl Mode {
    pub fn of(flags: impl Iterator<Item = Flag>) -> Self {
        Self(flags.fold(0, |bits, flag| bits | 1 << flag as u16))
    }

    pub fn has(self, flag: Flag) -> bool {
        self.0 >> flag as u16 & 1 == 1
    }

    pub(super) fn bits(self) -> i64 {
        self.0.into()
    }

    /// `mode` is `None` if the program gave a flag that does not exist.
    pub(super) fn check(mode: Option<Self>) -> Result<Self> {
        let is_valid = |mode: &Self| match [ReadOnly, WriteOnly, ReadWrite].map(|way| mode.has(way))
        {
            [true, false, false] => !mode.has(Create) && !mode.has(Exclusive),
            [false, true, false] => true,
            [false, false, true] => !mode.has(Sequential),
            _ => false,
        };
        let Some(mode) = mode.filter(is_valid) else {
            fail!(
                AccessMode,
                "the mode needs one of RDONLY, WRONLY and RDWR; RDONLY cannot create, and RDWR cannot be SEQUENTIAL"
            )
        };
        Ok(mode)
    }
}
