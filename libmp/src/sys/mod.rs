//! Safe wrappers of what Linux, libc and the processor offer.

pub mod arena;
pub mod container;
pub mod control_page;
pub mod floats;
pub mod launchers;
pub mod loaded;
pub mod memory;
pub mod system;
pub mod threads;
pub mod window_segment;
