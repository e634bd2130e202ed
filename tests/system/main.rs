//! The whole system, with real processes and real kills. Needs only a C compiler.

mod bad_input;
mod bounds;
mod commands;
mod drains;
mod files;
mod images;
mod lifecycle;
mod programs;
mod recovery;
mod restores;
mod savepoints;
mod servers;
#[path = "../support/mod.rs"]
mod support;
mod surface;
