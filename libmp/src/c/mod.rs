//! The C face. `table` lists every function; the modules named after the standard's chapters check
//! arguments and call the session. Raw pointers are touched only in `arguments` and `interpose`.

mod arena;
mod arguments;
mod attributes;
mod clocks;
mod collectives;
mod communicators;
mod datatypes;
mod environment;
pub mod header;
mod interpose;
pub mod long_double;
mod point_to_point;
mod requests;
mod runtime;
mod table;
mod unsupported;
