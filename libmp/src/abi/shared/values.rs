//! The standard's constants and marks, converted to and from the chapters' types. A chapter is given
//! `None` for a number that means nothing if the error must wait for other checks, or for other ranks.

use super::face::*;
use crate::mpi::Communicator;
use crate::mpi::collective::Root;
use crate::mpi::communicator::group::Likeness;
use crate::mpi::datatype::recipe::Combiner;
use crate::mpi::environment::ThreadLevel;
use crate::mpi::one_sided::Flavor;
use crate::mpi::point_to_point::Source;

/// `None` if `number` is `mark`, such as a wildcard.
#[inline]
pub fn unless(number: i32, mark: i32) -> Option<i32> {
    (number != mark).then_some(number)
}

#[inline]
pub fn source(number: i32) -> Source {
    match number {
        MPI_ANY_SOURCE => Source::Any,
        MPI_PROC_NULL => Source::Nobody,
        rank => Source::Rank(rank),
    }
}

#[inline]
pub fn source_number(source: Source) -> i32 {
    match source {
        Source::Any => MPI_ANY_SOURCE,
        Source::Nobody => MPI_PROC_NULL,
        Source::Rank(rank) => rank,
    }
}

pub fn peer_number(rank: Option<usize>) -> i64 {
    rank.map_or(MPI_PROC_NULL.into(), |rank| rank as i64)
}

#[inline]
pub fn root_in(comm: &Communicator, number: i32) -> Root {
    match number {
        MPI_ROOT if comm.remote.is_some() => Root::ThisRank,
        MPI_PROC_NULL if comm.remote.is_some() => Root::InThisGroup,
        rank => Root::Rank(rank),
    }
}

/// An enum whose variants the program is told by their constants.
pub trait Numbered {
    fn number(self) -> i32;
}

macro_rules! numbered {
    ($($type:ident { $($variant:ident = $name:ident,)* })*) => {$(
        impl Numbered for $type {
            fn number(self) -> i32 {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    )*};
}

numbered! {
    Likeness {
        Identical = MPI_IDENT, Congruent = MPI_CONGRUENT, Similar = MPI_SIMILAR, Unequal = MPI_UNEQUAL,
    }
    ThreadLevel {
        Single = MPI_THREAD_SINGLE, Funneled = MPI_THREAD_FUNNELED, Serialized = MPI_THREAD_SERIALIZED, Multiple = MPI_THREAD_MULTIPLE,
    }
    Flavor {
        Create = MPI_WIN_FLAVOR_CREATE, Allocate = MPI_WIN_FLAVOR_ALLOCATE,
        Dynamic = MPI_WIN_FLAVOR_DYNAMIC, Shared = MPI_WIN_FLAVOR_SHARED,
    }
    Combiner {
        Named = MPI_COMBINER_NAMED, Dup = MPI_COMBINER_DUP,
        Contiguous = MPI_COMBINER_CONTIGUOUS, Vector = MPI_COMBINER_VECTOR,
        Hvector = MPI_COMBINER_HVECTOR, Indexed = MPI_COMBINER_INDEXED,
        Hindexed = MPI_COMBINER_HINDEXED, IndexedBlock = MPI_COMBINER_INDEXED_BLOCK,
        HindexedBlock = MPI_COMBINER_HINDEXED_BLOCK, Struct = MPI_COMBINER_STRUCT,
        Subarray = MPI_COMBINER_SUBARRAY, Darray = MPI_COMBINER_DARRAY,
        F90Real = MPI_COMBINER_F90_REAL, F90Complex = MPI_COMBINER_F90_COMPLEX,
        F90Integer = MPI_COMBINER_F90_INTEGER, Resized = MPI_COMBINER_RESIZED,
    }
}
