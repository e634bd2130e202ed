//! MPICH's binary interface.

mod constants;
mod header;

pub use constants::*;
pub use header::header;
