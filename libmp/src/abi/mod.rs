//! The C faces. `table` lists every MPI function, and says in a line what it comes to. Its `arguments`
//! are checked and turned into safe values, and its `results` stored, by their types. `glibc` stands in
//! for some functions of libc, and `tasks` is behind `cmde.h`.

pub(crate) mod arguments;
pub(crate) mod callbacks;
mod glibc;
pub mod mpich;
mod results;
mod table;
mod tasks;
