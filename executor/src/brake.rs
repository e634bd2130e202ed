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
    before_release: Vec<Box<dyn FnOnce() + Send>>,
}

impl Brake {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set(&self) {
        self.state().is_set = true;
    }

    /// Stops the processes with these pidfds, if the brake is set. `before_they_run` is done just
    /// before they next do.
    pub fn apply(&self, pidfds: Vec<OwnedFd>, before_they_run: impl FnOnce() + Send + 'static) {
        let mut state = self.state();
        if !state.is_set {
            return before_they_run();
        }
        state.stopped.extend(
            pidfds.into_iter().filter(|pidfd| pidfd_send_signal(pidfd, Signal::STOP).is_ok()),
        );
        state.before_release.push(Box::new(before_they_run));
    }

    pub fn release(&self) {
        let mut state = self.state();
        state.is_set = false;
        state.before_release.drain(..).for_each(|work| work());
        // Children first, so that a parent seldom finds one stopped.
        state.stopped.drain(..).rev().for_each(|pidfd| _ = pidfd_send_signal(pidfd, Signal::CONT));
    }
}
