//! A channel memory: it holds each rank's channel, and copies it to the next server on the ring.
//!
//! `log` is one copy of a channel, `primary` orders and acknowledges its entries, `reader` feeds
//! its rank, and [`ChannelMemory`] holds them all. None of them does I/O; `shell` does.

mod log;
mod machine;
mod primary;
mod reader;
mod shell;
mod spill;
#[cfg(test)]
mod tests;

pub use machine::{Action, ChannelMemory};
pub use shell::serve;
pub use spill::{Spill, Spilled};
