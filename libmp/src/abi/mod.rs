//! What programs call. `glibc` stands in for some functions of libc, and `tasks` is behind `cmde.h`.
//!
//! MPI has three faces: [`mpich`] and [`open_mpi`] for C, and `fortran` for Open MPI's Fortran. MPICH's own
//! Fortran library runs on its C face. Each name is exported once, as an entry point that `binding`
//! points at the face which `choice` finds the process to be built for.
//!
//! The files in `shared` are compiled once in each face. They use only the standard's names, and take
//! what those stand for from `face`. `table` lists every MPI function, and says in a line what it comes to.
//! Its `arguments` are checked and converted, and its `results` stored, by their types. `values`, `errors`
//! and `callbacks` convert the rest.

#![allow(clippy::duplicate_mod)]

#[macro_use]
mod binding;
#[macro_use]
mod listing;

mod choice;
mod fortran;
mod function;
mod glibc;
mod mpi4py;
pub mod mpich;
pub mod open_mpi;
mod tasks;
