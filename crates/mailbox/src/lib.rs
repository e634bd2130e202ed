//! The shared memory between ranks and their executor.
//!
//! Each incarnation has a *rank segment* of its own, with an outbox and an inbox. The ranks of one job on
//! one executor share a *node segment*, and a *queue segment* with a shared-memory queue for each pair of them. No lock is
//! held in any, so a process may be killed at any instruction.

#![allow(unsafe_code)]

mod doorbell;
mod executor_side;
mod flag;
mod mapping;
mod node_segment;
mod outbox;
mod rank_segment;
mod rank_side;
mod ring_buffer;
mod shm_queues;
mod singleton;
mod socket;
mod spin;
mod sys;
#[cfg(test)]
mod tests;
mod unwatched;

use std::os::fd::RawFd;

pub use doorbell::FOR_THE_OUTBOX;
pub use executor_side::{Exchange, ExecutorSide, Gate, Mailbox, Settings};
pub use node_segment::{Bell, NodeSegment};
pub use rank_segment::Phase;
pub use rank_side::{Outside, Presence, RankMailbox, RankSide};
pub use ring_buffer::Corrupt;
pub use singleton::{become_singleton, rank_around};
pub use socket::{Socket, Wire};
pub use spin::Spin;
pub use unwatched::write_unwatched;

/// The descriptors that a rank inherits: high enough that programs leave them alone, and below the
/// usual limit of 1024.
pub const RANK_SEGMENT_FD: RawFd = 1000;
pub const NODE_SEGMENT_FD: RawFd = 1001;
pub const QUEUE_SEGMENT_FD: RawFd = 996;
/// The memory of the shared windows on one executor. Each rank has an area in it.
pub const WINDOW_SEGMENT_FD: RawFd = 993;
/// A pipe that wakes the executor.
pub const DOORBELL_FD: RawFd = 1002;
/// A socket on which the executor hands over direct paths, and wakes a rank that sleeps on those.
pub const COURIER_FD: RawFd = 994;
/// A file of the determinants to replay.
pub const REPLAY_FD: RawFd = 1003;
