//! Writes a job's output where its user wants it, and keeps that right when a rollback withdraws some.
//!
//! `appends` is the rule for a file, which can be cut back, and `passage` the rule for a pipe or a
//! terminal, which cannot. A [`Printer`] applies them for a command that follows a job, and
//! [`pages`] for an executor that writes the files of `-o` and `-e`.

mod appends;
mod file;
pub mod pages;
mod passage;
mod printer;
mod spool;

pub use file::{AppendFile, DiskFile, MemoryFile};
pub use printer::{Printer, Sink, Writer};
