//! Starts a Linux x86-64 program, takes the image of it and all its descendants, and brings that
//! back, without privilege and without their help. Knows nothing of MPI.
//!
//! ptrace ties a tracee to one thread, so a [`ProcessTree`] stays on the thread that made it, and that
//! thread must have no other children.

#![allow(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("cmde runs on Linux x86-64 only");

mod capture;
mod confinement;
mod control_page;
pub mod criu;
mod deadlines;
mod description;
mod endowment;
mod extended_state;
mod freeze;
mod inotify;
mod interrupted;
mod limits;
mod members;
mod meter;
mod pages;
mod process_tree;
mod procfs;
mod reaper;
mod restore;
mod short_writes;
mod signals;
mod sockets;
mod spare;
mod spawn;
mod summary;
mod tracee;
mod vdso;
mod whole;

pub use capture::{Common, UsedFile, Witness, is_removed};
pub use confinement::{Confinement, SHARED_MEMORY};
pub use description::Description;
pub use endowment::Endowment;
pub use pages::{CHUNK_BYTES, History, Layer};
pub use process_tree::{Exit, ProcessTree};
pub use restore::Restoring;
pub use spare::SpareReaper;
pub use spawn::{Given, Journal, Lent, Setting, WATCH_FD};
pub use summary::Summary;
pub use whole::Whole;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the process has ended")]
    Ended,
    /// The process holds something that an image cannot, or the image something that this host lacks.
    #[error("{0}")]
    Unsupported(String),
    /// A later try may well succeed.
    #[error("{0}")]
    NotNow(&'static str),
    #[error("{action}: {cause}")]
    System { action: String, cause: std::io::Error },
}

impl Error {
    /// Whether the host is short of something that may come free.
    pub fn is_shortage(&self) -> bool {
        let code = if let Error::System { cause, .. } = self { cause.raw_os_error() } else { None };
        matches!(code, Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN | libc::EADDRINUSE))
    }
}

fn unsupported<T>(cause: impl Into<String>) -> Result<T, Error> {
    Err(Error::Unsupported(cause.into()))
}

trait Context<T> {
    fn doing(self, action: &str) -> Result<T, Error>;
}

impl<T, E: Into<std::io::Error>> Context<T> for Result<T, E> {
    fn doing(self, action: &str) -> Result<T, Error> {
        self.map_err(|cause| match cause.into() {
            cause if cause.raw_os_error() == Some(libc::ESRCH) => Error::Ended,
            cause => Error::System { action: action.into(), cause },
        })
    }
}
