//! Starts a Linux x86-64 process, takes its image, and brings it back, all without privilege and
//! without the process's help. Knows nothing of MPI.
//!
//! ptrace ties a tracee to one thread, so a [`Process`] stays on the thread that made it, and that
//! thread must have no other children.

#![allow(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("cmde runs on Linux x86-64 only");

mod capture;
mod deadlines;
mod description;
mod files;
mod freeze;
mod memory;
mod process;
mod procfs;
mod restore;
mod short_writes;
mod tracee;

pub use capture::Capture;
pub use description::{CHUNK_BYTES, Description, Extent};
pub use process::{Exit, Given, Launch, Process};
pub use restore::Restoring;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the process has ended")]
    Ended,
    /// The process holds something that an image cannot.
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
        matches!(code, Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN))
    }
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
