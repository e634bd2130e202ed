//! The C face. `table` lists every function, and says in a line what it comes to. Its `arguments`
//! are checked and turned into safe values, and its `results` stored, by their types.

mod arena;
pub mod arguments;
mod board;
pub mod callbacks;
mod clocks;
mod container;
pub mod floats;
pub mod header;
mod ids;
mod interpose;
pub mod memory;
mod results;
pub mod runtime;
pub mod system;
mod table;
mod tasks;
