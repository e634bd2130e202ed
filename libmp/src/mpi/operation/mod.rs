//! Reduction operations, predefined and the program's own.

pub mod kernels;

use kernels::Predefined;

use crate::abi::callbacks::UserOperation;
use crate::abi::mpich::*;
use crate::mpi::datatype::Datatype;
use crate::mpi::datatype::buffer::Buffer;
use crate::mpi::error::{Result, zeroed};
use crate::mpi::handle::{Entry, Shared, kind};
use crate::mpi::state::Mpi;

pub enum Operation {
    Predefined(i32),
    User { function: UserOperation, is_commutative: bool },
}

kind!(Operation: i32 = "MPI_Op", MPI_OP_NULL, 0x9800_0000, MPI_ERR_OP, operations);

pub fn predefine(mpi: Mpi) {
    for handle in MPI_MAX..=MPI_NO_OP {
        mpi.operations.predefine(handle, "", Operation::Predefined(handle));
    }
}

impl Operation {
    pub fn user(function: UserOperation, commute: i32) -> Shared<Self> {
        Entry::new(Self::User { function, is_commutative: commute != 0 })
    }

    pub fn is_commutative(&self) -> bool {
        match *self {
            Self::Predefined(handle) => !matches!(handle, MPI_REPLACE | MPI_NO_OP),
            Self::User { is_commutative, .. } => is_commutative,
        }
    }
}

/// An operation that has been found to apply to a datatype. It works on arrays as they travel.
pub enum Reduction {
    Predefined(Predefined),
    User(Mpi, Shared<Operation>, Shared<Datatype>),
    /// The datatype has no bytes.
    Idle,
}

impl Reduction {
    #[inline(always)]
    pub fn new(
        mpi: Mpi,
        operation: Shared<Operation>,
        datatype: &Shared<Datatype>,
    ) -> Result<Self> {
        let layout = &datatype.layout;
        match **operation {
            _ if layout.size == 0 => Ok(Self::Idle),
            Operation::User { .. } => Ok(Self::User(mpi, operation, datatype.clone())),
            Operation::Predefined(handle) => {
                match layout.unit.and_then(|unit| Predefined::new(handle, unit)) {
                    Some(predefined) => Ok(Self::Predefined(predefined)),
                    None => fail!(
                        MPI_ERR_OP,
                        "the operation {handle:#x} is not defined for this datatype"
                    ),
                }
            }
        }
    }

    /// Sets `higher` to `lower` combined with it. The names are those of the ranks they came from.
    #[inline]
    pub fn combine(&self, lower: &mut [u8], higher: &mut [u8]) -> Result {
        match self {
            Self::Predefined(predefined) => predefined.combine(lower, higher),
            Self::User(mpi, operation, datatype) => {
                if let Operation::User { function, .. } = &***operation {
                    combine_by_program(mpi, function, datatype, lower, higher)?;
                }
            }
            Self::Idle => {}
        }
        Ok(())
    }
}

/// The program's function expects both arrays as they lie in memory.
fn combine_by_program(
    mpi: Mpi,
    function: &UserOperation,
    datatype: &Shared<Datatype>,
    lower: &mut [u8],
    higher: &mut [u8],
) -> Result {
    let layout = &datatype.layout;
    let batch_bytes = layout.size.saturating_mul(i32::MAX as usize);
    for (lower, higher) in lower.chunks_mut(batch_bytes).zip(higher.chunks_mut(batch_bytes)) {
        let count = lower.len() / layout.size;
        let call = |lower: &mut [u8], higher: &mut [u8], origin: i64| {
            mpi.datatypes
                .lend(datatype, |handle| function.call(mpi, [lower, higher], origin, count, handle))
        };
        if layout.is_contiguous(2) && layout.true_bounds.start == 0 {
            call(lower, higher, 0)?;
        } else {
            // Whole extents, since C copies a struct with its padding. And aligned as the program's are.
            let (span, slack) = (layout.span(count)?, layout.extent().abs().min(4096));
            let start = (span.start - slack) & !15;
            let spread = |packed: &[u8]| -> Result<Vec<u8>> {
                let (mut memory, mut done) = (zeroed((span.end + slack - start) as usize)?, 0);
                layout.runs(0..packed.len(), |at, len| {
                    memory[(at - start) as usize..][..len]
                        .copy_from_slice(&packed[done..done + len]);
                    done += len;
                });
                Ok(memory)
            };
            let (mut result, mut done) = (spread(higher)?, 0);
            call(&mut spread(lower)?, &mut result, -start)?;
            layout.runs(0..higher.len(), |at, len| {
                higher[done..done + len].copy_from_slice(&result[(at - start) as usize..][..len]);
                done += len;
            });
        }
        layout.clear_padding(0, higher);
    }
    Ok(())
}

pub fn reduce_local(
    mpi: Mpi,
    input: &Buffer,
    output: &Buffer,
    operation: Shared<Operation>,
) -> Result {
    let reduction = Reduction::new(mpi, operation, &output.datatype)?;
    input.check_apart(output)?;
    let mut result = output.packed()?;
    reduction.combine(&mut input.packed()?, &mut result)?;
    output.unpack(0, &result);
    Ok(())
}
