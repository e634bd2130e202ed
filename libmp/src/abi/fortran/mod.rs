//! Open MPI's Fortran: `mpif.h` and the module `mpi`, and the functions that its library for `mpi_f08` calls.
//! Its own library reads the insides of its objects, and so cannot run on the C face.

/// Defines a function as Fortran calls it: its arguments by reference, then a place for its error code,
/// then the lengths of its strings.
macro_rules! define_in_fortran {
    ($all:ident, $name:ident $suffix:literal, $c:literal, ($($parameter:ident: $type:ty),*) -> $result:ty $body:block) => {{
        pastey::paste! {
            #[allow(improper_ctypes_definitions, non_snake_case)]
            unsafe extern "C" fn defined(
                $($parameter: usize,)*
                ierror: <$result as Outcome>::Ierror,
                $([<length_of_ $parameter>]: <$type as Referenced>::Length,)*
            ) -> $result {
                // SAFETY: the caller has kept to the standard.
                $(let $parameter = unsafe { <$type>::at($parameter, [<length_of_ $parameter>]) };)*
                let call = || -> $result { $body };
                call().deliver(ierror)
            }
        }
        $all.add(stringify!($name), || defined as *const () as usize, || None);
    }};
}

macro_rules! export {
    ($all:ident, $name:ident $($rest:tt)*) => {{
        entry_points_in_fortran!($name);
        define_in_fortran!($all, $name $($rest)*)
    }};
}

/// Where the error code goes is not known, so the error is always fatal.
macro_rules! export_undeclared {
    ($all:ident, $name:ident, $answer:expr) => {{
        let _ = $answer;
        entry_points_in_fortran!($name);
        define_undeclared!($all, $name, |name| errors::die(name, &unsupported()))
    }};
}

macro_rules! if_large_counts {
    ($form:expr) => {};
}

// Fortran has no prototypes, and so no use for the spellings of types.
#[allow(dead_code)]
#[path = "../shared/arguments.rs"]
mod arguments;
#[path = "../shared/callbacks.rs"]
mod callbacks;
#[path = "../shared/results.rs"]
mod results;
#[path = "../shared/table/mod.rs"]
mod table;
#[allow(dead_code)]
#[path = "../open_mpi/user_functions.rs"]
mod user_functions;

mod peculiar;
pub(super) mod provider;
mod references;

use std::marker::PhantomData;
use std::sync::LazyLock;

use references::{Outcome, Referenced};
use user_functions::{UserHandler, UserKey, UserOperation, UserRequest};

use super::fortran as face;
use super::listing::Search;
use super::open_mpi::constants::*;
use super::open_mpi::numbers::{self, Encoding, key, key_form, key_number};
use super::open_mpi::status::Status;
use super::open_mpi::{errors, standard_name, tell_fortran_of_marks, values};
use crate::mpi::Id;
use crate::mpi::object::Place;
use crate::sys::loaded;
use crate::sys::memory::Address;

const IS_FORTRAN: bool = true;

#[repr(transparent)]
pub struct Handle<T>(i32, PhantomData<T>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T: Encoding> Handle<T> {
    #[inline]
    fn of(id: Id<T>) -> Self {
        Self(numbers::number::<T>(id.place), PhantomData)
    }

    fn value(place: Place) -> usize {
        numbers::number::<T>(place) as usize
    }

    #[inline(always)]
    fn id(self) -> Id<T> {
        numbers::id(self.0)
    }
}

/// Fortran's marks are the addresses of common blocks, of which the program may have its own.
struct Marks {
    bottom: usize,
    in_place: usize,
    ignored_statuses: [usize; 2],
    unweighted: usize,
    no_arguments: [usize; 2],
    ignored_codes: usize,
}

static MARKS: LazyLock<Marks> = LazyLock::new(|| Marks {
    bottom: loaded::address_of(c"mpi_fortran_bottom_"),
    in_place: loaded::address_of(c"mpi_fortran_in_place_"),
    ignored_statuses: [c"mpi_fortran_status_ignore_", c"mpi_fortran_statuses_ignore_"]
        .map(loaded::address_of),
    unweighted: loaded::address_of(c"mpi_fortran_unweighted_"),
    no_arguments: [c"mpi_fortran_argv_null_", c"mpi_fortran_argvs_null_"].map(loaded::address_of),
    ignored_codes: loaded::address_of(c"mpi_fortran_errcodes_ignore_"),
});

#[inline]
fn address(pointer: Address) -> Address {
    match pointer.value() as usize {
        mark if mark == MARKS.bottom => Address::NULL,
        mark if mark == MARKS.in_place => Address::IN_PLACE,
        _ => pointer,
    }
}

#[inline]
fn ignores_status(pointer: usize) -> bool {
    MARKS.ignored_statuses.contains(&pointer)
}

fn is_no_arguments(pointer: usize) -> bool {
    MARKS.no_arguments.contains(&pointer)
}

fn ignores_codes(pointer: usize) -> bool {
    pointer == MARKS.ignored_codes
}

fn is_unweighted(pointer: usize) -> bool {
    pointer == MARKS.unweighted
}

/// The table's name, in lower case, for a name that `entry_points_in_fortran!` has made. `None` for one of C's.
pub(super) fn name_in_table(name: &str) -> Option<&str> {
    let bare = match name.strip_prefix('o') {
        Some(for_mpi_f08) => for_mpi_f08.strip_suffix("_f")?,
        None => name.strip_suffix('_')?.trim_end_matches('_').trim_start_matches('p'),
    };
    // These take a `C_PTR` where the plain forms take an integer of its size.
    Some(bare.trim_end_matches("_cptr"))
}

pub(super) fn search(search: &mut Search) {
    // A call would hold its lock while it waited for the loader's.
    LazyLock::force(&MARKS);
    search.name = standard_name(search.name);
    peculiar::list(search);
    table::list(search);
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_spelling_leads_to_the_tables_name() {
        for (name, expected) in [
            ("mpi_send_", Some("mpi_send")),
            ("pmpi_send__", Some("mpi_send")),
            ("ompi_send_f", Some("mpi_send")),
            ("ompi_status_f082f_f", Some("mpi_status_f082f")),
            ("mpi_alloc_mem_cptr_", Some("mpi_alloc_mem")),
            ("MPI_Status_c2f", None),
            ("PMPI_Send", None),
            ("ompi_errhandler_create", None),
        ] {
            assert_eq!(super::name_in_table(name), expected, "{name}");
        }
    }
}
