//! MPICH's binary interface. No other module knows its numbers, its handles or its status.

mod bindings;
mod callbacks;
mod constants;
mod handle;
mod header;
mod status;

pub(super) use bindings::{UNWEIGHTED, list, tell_fortran_of_weights};
pub(super) use callbacks::{UserHandler, UserKey, UserOperation, UserRequest};
pub use constants::*;
pub(super) use handle::{Encoding, Handle, key, key_form, key_number};
pub use header::header;
pub use status::Status;

use crate::mpi::Result;

pub(super) const LIBRARY_VERSION: &str =
    concat!("cmde ", env!("CARGO_PKG_VERSION"), ", with the binary interface of MPICH");

/// Fails if the process has loaded the library of another MPI.
pub(super) fn refuse_other_interfaces() -> Result {
    let marks = [
        ("/libopen-pal.so", "Open MPI"),
        ("/libmpi.so.40", "Open MPI"),
        ("/libmpi_abi.so", "the MPI 5 standard ABI"),
    ];
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let Some((_, other)) = marks.into_iter().find(|(file, _)| maps.contains(file)) else {
        return Ok(());
    };
    fail!(
        Other,
        "this program is built for {other}, which cmde cannot stand in for: rebuild it with `cmde cc`, or install its build for MPICH"
    )
}

// The pointers that are marks, and no addresses.
pub(super) const IN_PLACE: i64 = -1;
pub(super) const BUFFER_AUTOMATIC: i64 = -2;
pub(super) const STATUS_IGNORE: usize = 1;

/// Classes that only the header of MPICH 5 has, or that are MPICH's own. None is ever raised here.
pub(super) const UNUSED_CLASSES: [std::ops::RangeInclusive<i32>; 3] = [54..=54, 59..=81, 101..=107];
