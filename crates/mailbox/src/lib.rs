//! The shared memory between ranks and their executor.
//!
//! Each incarnation has a *seat* of its own, with an outbox and an inbox. The ranks of one job on
//! one executor share a *commons*, with a lane for each pair of them. No lock is held in either, so
//! a process may be killed at any instruction.

#![allow(unsafe_code)]

mod commons;
mod executor_side;
mod flag;
mod mapping;
mod outbox;
mod rank_side;
mod ring;
mod seat;
mod spin;
mod sys;
#[cfg(test)]
mod tests;
mod unwatched;

use std::os::fd::RawFd;

pub use commons::Commons;
pub use executor_side::{ExecutorSide, Gate, Mailbox, Settings};
pub use rank_side::{Presence, RankMailbox};
pub use ring::Corrupt;
pub use seat::Phase;
pub use spin::Spin;
pub use unwatched::write_unwatched;

/// The descriptors that a rank inherits: high enough that programs leave them alone, and below the
/// usual limit of 1024.
pub const SEAT_FD: RawFd = 1000;
pub const COMMONS_FD: RawFd = 1001;
/// A pipe that wakes the executor.
pub const DOORBELL_FD: RawFd = 1002;
/// A file of the observations to replay.
pub const REPLAY_FD: RawFd = 1003;
