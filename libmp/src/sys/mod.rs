//! Safe wrappers of what Linux, libc and the processor offer.

pub mod arena;
pub mod board;
pub mod container;
pub mod floats;
pub mod memory;
pub mod system;
