//! The binary interface of Open MPI 4.1 and 5.0 in C. No other module knows its numbers, its handles or its
//! status, but for `fortran`, which shares them.

// MPICH's face has made the entry points.
macro_rules! export {
    ($($definition:tt)*) => { define_in_c!($($definition)*) };
}

macro_rules! export_undeclared {
    ($($definition:tt)*) => { define_undeclared!($($definition)*) };
}

/// Open MPI lacks these forms, but a program that looks for them finds their entry points.
macro_rules! if_large_counts {
    ($form:expr) => {
        $form
    };
}

#[macro_use]
mod objects;

#[path = "../shared/arguments.rs"]
mod arguments;
#[path = "../shared/callbacks.rs"]
mod callbacks;
#[path = "../shared/conversions.rs"]
mod conversions;
#[path = "../shared/errors.rs"]
pub(super) mod errors;
#[path = "../shared/results.rs"]
mod results;
#[path = "../shared/table/mod.rs"]
mod table;
#[path = "../shared/tools.rs"]
mod tools;
#[path = "../shared/values.rs"]
pub(super) mod values;

pub(super) mod constants;
mod extensions;
mod handle;
pub(super) mod numbers;
pub(super) mod status;
mod user_functions;
// The root of `libmpi.so.40`, which is built apart. It is here for the lints.
#[cfg(not(cmde_exports))]
mod stub;

use constants::*;
pub(super) use extensions::standard_name;
use handle::{Handle, from_fortran, to_fortran};
use numbers::{Encoding, key, key_form, key_number};
use status::Status;
use user_functions::{UserHandler, UserKey, UserOperation, UserRequest};

use super::listing::{Listing, Prototype, Search};
use super::open_mpi as face;
use crate::sys::loaded;
use crate::sys::memory::Address;

const IS_FORTRAN: bool = false;

#[inline]
fn address(pointer: Address) -> Address {
    if pointer.value() == IN_PLACE as i64 { Address::IN_PLACE } else { pointer }
}

#[inline]
fn ignores_status(pointer: usize) -> bool {
    pointer == STATUS_IGNORE
}

fn is_no_arguments(pointer: usize) -> bool {
    pointer == 0
}

fn ignores_codes(pointer: usize) -> bool {
    pointer == 0
}

fn is_unweighted(pointer: usize) -> bool {
    pointer == UNWEIGHTED
}

/// Gives C the addresses by which Fortran ignores statuses.
pub(super) fn tell_fortran_of_marks() {
    let [one, many] =
        [c"mpi_fortran_status_ignore_", c"mpi_fortran_statuses_ignore_"].map(loaded::address_of);
    for (variable, mark) in [
        (c"MPI_F_STATUS_IGNORE", one),
        (c"MPI_F08_STATUS_IGNORE", one),
        (c"MPI_F_STATUSES_IGNORE", many),
        (c"MPI_F08_STATUSES_IGNORE", many),
    ] {
        // SAFETY: the standard declares each as a pointer.
        unsafe { loaded::set_pointer(variable, mark) };
    }
}

fn list(all: &mut impl Listing) {
    table::list(all);
    conversions::list(all);
    tools::list(all);
    extensions::list(all);
}

pub(super) fn search(search: &mut Search) {
    handle::locate_objects();
    search.name = standard_name(search.name);
    list(search);
}

/// What this face takes for granted, for tests to compare with Open MPI's headers and libraries.
pub struct Facts {
    /// The name of each constant in C, and its value as an expression.
    pub constants: Vec<(&'static str, String)>,
    /// The name of each predefined object, its symbol, and its number in Fortran.
    pub objects: Vec<(&'static str, &'static str, i32)>,
    /// Expressions in C for the sizes and offsets of types, and their values.
    pub layouts: Vec<(&'static str, usize)>,
    pub declarations: Vec<String>,
}

pub fn facts() -> Facts {
    let classes = ERROR_CLASSES.iter().map(|&(name, value, _)| (name, value));
    let numbers = CONSTANTS.iter().map(|&(name, _, value)| (name, value)).chain(classes);
    let marks = [
        ("MPI_IN_PLACE", IN_PLACE),
        ("MPI_UNWEIGHTED", UNWEIGHTED),
        ("MPI_STATUS_IGNORE", STATUS_IGNORE),
        ("MPI_STATUSES_IGNORE", STATUS_IGNORE),
        ("MPI_BOTTOM", 0),
    ];
    let numbers = numbers.chain(marks.map(|(name, value)| (name, value as i32)));
    let mut prototypes = Vec::new();
    list(&mut prototypes);
    let mut layouts = Vec::from(Status::LAYOUT);
    layouts.extend([
        ("sizeof(MPI_Comm)", size_of::<Handle<crate::mpi::Communicator>>()),
        ("sizeof(MPI_Aint)", size_of::<arguments::Aint>()),
        ("sizeof(MPI_Count)", size_of::<arguments::Count>()),
        ("sizeof(MPI_Offset)", size_of::<arguments::Offset>()),
        ("sizeof(MPI_Fint)", size_of::<arguments::Fint>()),
    ]);
    Facts {
        constants: numbers.map(|(name, value)| (name, value.to_string())).collect(),
        objects: numbers::all_objects()
            .map(|(_, one)| (one.name, one.symbol(), one.number))
            .collect(),
        layouts,
        declarations: prototypes.iter().map(Prototype::declarations).collect(),
    }
}
