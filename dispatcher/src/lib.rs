//! The dispatcher: membership, the queue, placement, recovery decisions and jobs' output.
//!
//! [`machine`] decides, with no I/O. `database` stores what it decides, and `shell` sends nothing
//! before that is stored.

mod backup;
mod database;
pub mod machine;
pub mod records;
mod registry;
mod requests;
mod shell;

pub use backup::{back_up, restore};
pub use machine::Settings;
pub use shell::{Config, serve};
