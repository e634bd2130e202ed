//! Watches the system calls by which a process tree reaches files and chance, without privilege.
//!
//! The tree's first process installs a seccomp [`Filter`], which every thread, child and static
//! program inherits. Each watched [`Call`] then waits until the [`Listener`] lets it continue or
//! answers it. This is bookkeeping and no security boundary: a thread can change a call's arguments
//! after they have been read.

#![allow(unsafe_code)]

mod caller;
mod filter;
mod listener;
mod resolve;
mod restart;
mod status;
mod table;

pub use caller::{Caller, MOST_BYTES, Opening, OpeningSource, range_of};
pub use filter::Filter;
pub use listener::{Listener, Notification, Reply, fill_every_read};
pub use resolve::Route;
pub use restart::RESTORER_BYTES;
pub use status::StatusBuffer;
pub use table::{Call, Data, LOADERS_FLAGS, Name, STAND_INS, Scope};
