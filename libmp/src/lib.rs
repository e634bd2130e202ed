//! MPI inside a rank.
//!
//! [`engine`] decides, with no I/O: it numbers, matches, logs and replays. `session` joins it to the
//! mailbox and blocks. `collective` is written on the session, and `c` is the face that programs
//! call, with MPICH's binary interface. The `cmde` binary builds this crate a second time, with
//! `--cfg cmde_exports`, to make `libmpi.so.12`.
//!
//! This crate is internal to cmde. Rust programs use `cmde-mpi`.

// Nothing calls the C face unless it is exported.
#![cfg_attr(not(cmde_exports), allow(dead_code))]

pub mod abi;
#[allow(unsafe_code)]
mod c;
mod collective;
mod communicator;
mod datatype;
pub mod engine;
mod error;
mod operation;
mod session;

pub use c::header::header;
