//! A channel memory: it holds each rank's channel, and copies it to the next server on the ring.
//!
//! `log` is one copy of a channel, `primary` orders and acknowledges its entries, `reader` feeds
//! its rank, `feed` and `mirror` are the two ends of its copying, and [`ChannelMemory`] holds them
//! all. None of them does I/O; `shell` does.

mod feed;
mod log;
mod machine;
mod mirror;
mod primary;
mod reader;
mod shell;
mod spill;
#[cfg(test)]
mod tests;

pub use machine::{Action, ChannelMemory, Footprint};
pub use shell::serve;
pub use spill::{Spill, Spilled};
