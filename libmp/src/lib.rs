//! MPI inside a rank, in four layers. Each imports only those before it.
//!
//! 1. [`engine`] decides, with no I/O: it numbers, matches, logs and replays.
//! 2. `sys` wraps what Linux, libc and the processor offer.
//! 3. `mpi` has the chapters of the standard, in types of its own.
//! 4. [`abi`] has the faces that programs call, which convert to and from those types.
//!
//! The `cmde` binary builds this crate a second time, with `--cfg cmde_exports`, to make
//! `libmpi.so.12`. Other builds export nothing, so each export has `#[allow(dead_code)]`. That makes it
//! a root for the lint, which then reports whatever no export reaches.
//!
//! This crate is internal to cmde. Rust programs use `cmde-mpi`.

pub mod engine;

#[macro_use]
mod mpi;

#[allow(unsafe_code)]
mod sys;

#[allow(unsafe_code)]
pub mod abi;

pub use abi::mpich::header;
pub use mpi::endpoint::{Asking, Endpoint};
