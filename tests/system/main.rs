//! The whole system, with real processes and real kills. Needs only a C compiler.

mod allocations;
mod arrays;
mod backups;
mod bad_input;
mod bounds;
mod chaos;
mod commands;
mod drains;
mod files;
mod groups;
mod images;
mod job_files;
mod joining;
mod lending;
mod lifecycle;
mod output;
mod page;
mod paths;
mod patterns;
mod programs;
mod queue;
mod recovery;
mod released;
mod restores;
mod rights;
mod savepoints;
mod scripts;
mod servers;
mod staged_files;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
mod surface;
mod tasks;
mod trials;
mod views;
