//! MPI inside a rank.
//!
//! [`engine`] decides, with no I/O: it numbers, matches, logs and replays. `session` joins it to the
//! mailbox and blocks, and `progress` runs background work meanwhile. The chapters of the standard
//! are written on those, each in a module, all in safe Rust. `c` is the face that programs call, with
//! MPICH's binary interface. The `cmde` binary builds this crate a second time, with
//! `--cfg cmde_exports`, to make `libmpi.so.12`.
//!
//! This crate is internal to cmde. Rust programs use `cmde-mpi`.

// Nothing calls the C face unless it is exported.
#![cfg_attr(not(cmde_exports), allow(dead_code))]

#[macro_use]
mod error;

pub mod abi;
mod attribute;
#[allow(unsafe_code)]
mod c;
mod collective;
mod communicator;
mod datatype;
pub mod engine;
mod environment;
mod file;
mod handle;
mod info;
mod one_sided;
mod operation;
mod point_to_point;
mod progress;
mod request;
mod session;
mod state;
mod topology;

pub use c::header::header;
