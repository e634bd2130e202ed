//! Borrows SIGINT and SIGTERM from the calling program. Tokio's handlers would stay for good, and
//! Ctrl-C would never end that program again.

#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use cmde_protocol::job::exit_status;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};

const POLL: Duration = Duration::from_millis(50);

/// The signal that has come, or zero.
static CAUGHT: AtomicI32 = AtomicI32::new(0);

extern "C" fn note(signal: i32) {
    CAUGHT.store(signal, Ordering::Relaxed);
}

/// Holds the program's own actions. Dropping it puts them back, and passes on a signal that has come.
pub struct Interruption(Vec<(Signal, SigAction)>);

impl Interruption {
    pub fn catch() -> io::Result<Self> {
        let action =
            SigAction::new(SigHandler::Handler(note), SaFlags::SA_RESTART, SigSet::empty());
        let mut own = Self(Vec::new());
        for signal in [Signal::SIGINT, Signal::SIGTERM] {
            // SAFETY: the handler only stores to an atomic.
            own.0.push((signal, unsafe { sigaction(signal, &action) }?));
        }
        Ok(own)
    }

    /// Completes this long after a signal, with the exit status for it.
    pub async fn after(&self, delay: Duration) -> i32 {
        while CAUGHT.load(Ordering::Relaxed) == 0 {
            tokio::time::sleep(POLL).await;
        }
        tokio::time::sleep(delay).await;
        exit_status::SIGNAL + CAUGHT.load(Ordering::Relaxed)
    }
}

impl Drop for Interruption {
    fn drop(&mut self) {
        for (signal, action) in &self.0 {
            // SAFETY: the program had installed this very action.
            let _ = unsafe { sigaction(*signal, action) };
        }
        let _ = Signal::try_from(CAUGHT.swap(0, Ordering::Relaxed)).and_then(raise);
    }
}
