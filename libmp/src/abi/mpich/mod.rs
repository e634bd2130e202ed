//! MPICH's binary interface. No other module knows its numbers, its handles or its status.

/// MPICH has the most functions, so this face makes the entry points that both C faces share.
macro_rules! export {
    ($all:ident, $name:ident $suffix:literal, $($rest:tt)*) => {{
        entry_points_in_c!($name $suffix);
        define_in_c!($all, $name $suffix, $($rest)*)
    }};
}

macro_rules! export_undeclared {
    ($all:ident, $name:ident, $answer:expr) => {{
        entry_points_in_c!($name);
        define_undeclared!($all, $name, $answer)
    }};
}

macro_rules! if_large_counts {
    ($form:expr) => {
        $form
    };
}

#[path = "../shared/arguments.rs"]
mod arguments;
#[path = "../shared/callbacks.rs"]
mod callbacks;
#[path = "../shared/conversions.rs"]
mod conversions;
#[path = "../shared/errors.rs"]
mod errors;
#[path = "../shared/results.rs"]
mod results;
#[path = "../shared/table/mod.rs"]
mod table;
#[path = "../shared/tools.rs"]
mod tools;
#[path = "../shared/values.rs"]
mod values;

mod bindings;
mod constants;
mod handle;
mod header;
mod status;
mod user_functions;

use bindings::{is_unweighted, tell_fortran_of_marks};
pub use constants::*;
use handle::{Encoding, Handle, from_fortran, key, key_form, key_number, to_fortran};
pub use header::header;
pub use status::Status;
use user_functions::{UserHandler, UserKey, UserOperation, UserRequest};

use super::listing::Listing;
use super::mpich as face;
use crate::sys::memory::Address;

const LIBRARY_VERSION: &str =
    concat!("cmde ", env!("CARGO_PKG_VERSION"), ", with the binary interface of MPICH");

const IS_FORTRAN: bool = false;
const IS_LENIENT: bool = false;
const LONGEST_INFO_KEY: usize = MPI_MAX_INFO_KEY as usize;
const LONGEST_INFO_VALUE: usize = MPI_MAX_INFO_VAL as usize;
/// The types of split that ask for ranks with memory in common.
const SPLITS_BY_MEMORY: std::ops::RangeInclusive<i32> = MPI_COMM_TYPE_SHARED..=MPI_COMM_TYPE_SHARED;
/// The world's attributes that are not the standard's.
const OWN_ATTRIBUTES: [(i32, i32); 0] = [];

/// The classes of the tool interface, of MPICH 5's header alone, and MPICH's own. No handler is ever given one.
const UNUSED_CLASSES: [std::ops::RangeInclusive<i32>; 3] = [54..=54, 59..=81, 101..=107];

/// MPICH's marks for `MPI_IN_PLACE` and `MPI_BUFFER_AUTOMATIC` are the chapters' own.
#[inline]
fn address(pointer: Address) -> Address {
    pointer
}

#[inline]
fn ignores_status(pointer: usize) -> bool {
    pointer == 1
}

fn is_no_arguments(pointer: usize) -> bool {
    pointer == 0
}

fn ignores_codes(pointer: usize) -> bool {
    pointer == 0
}

pub(super) fn list(all: &mut impl Listing) {
    table::list(all);
    conversions::list(all);
    tools::list(all);
    bindings::list(all);
}
