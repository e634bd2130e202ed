//! Holding a rank's processes still. Their own thread stops them, and the event loop lets them go.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::process::{Signal, pidfd_send_signal};

/// Signals are sent under its lock, so that a stop never comes after the release.
#[derive(Clone, Default)]
pub struct Brake(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    is_set: bool,
    stopped: Vec<OwnedFd>,
}

impl Brake {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set(&self) {
        self.state().is_set = true;
    }

    /// Stops the processes with these pidfds, if the brake is set.
    pub fn apply(&self, pidfds: Vec<OwnedFd>) {
        let mut state = self.state();
        if state.is_set {
            let stop = |pidfd: &OwnedFd| pidfd_send_signal(pidfd, Signal::STOP).is_ok();
            state.stopped.extend(pidfds.into_iter().filter(stop));
        }
    }

    pub fn release(&self) {
        let mut state = self.state();
        state.is_set = false;
        // Children first, so that a parent seldom finds one stopped.
        state.stopped.drain(..).rev().for_each(|pidfd| _ = pidfd_send_signal(pidfd, Signal::CONT));
    }
}
