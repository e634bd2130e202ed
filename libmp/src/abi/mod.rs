//! The C faces. `glibc` stands in for some functions of libc, and `tasks` is behind `cmde.h`.
//!
//! `table` lists every MPI function, and says in a line what it comes to. Its `arguments` are checked
//! and converted, and its `results` stored, by their types. `values`, `errors` and `callbacks` convert
//! the rest. These modules use only the standard's names, and take what they stand for from `face`.
//! Another binary interface is another module with the items of [`mpich`], chosen here as `face`.

#[macro_use]
mod table;

mod arguments;
mod callbacks;
mod errors;
mod glibc;
pub mod mpich;
mod results;
mod tasks;
mod values;

use mpich as face;
