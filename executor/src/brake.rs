//! Holding a rank's process still. Its own thread stops it, and the event loop lets it go.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::process::{Pid, Signal, kill_process_group, pidfd_send_signal};

/// Signals are sent under its lock, so that a stop never comes after the release.
#[derive(Clone, Default)]
pub struct Brake(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    is_set: bool,
    /// The process group that has been stopped.
    stopped: Option<Pid>,
}

impl Brake {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set(&self) {
        self.state().is_set = true;
    }

    /// Stops the process and its children, if the brake is set. The caller has not reaped it.
    pub fn apply(&self, pid: u32) {
        let mut state = self.state();
        if let Some(group) = Pid::from_raw(pid as i32).filter(|_| state.is_set) {
            state.stopped = kill_process_group(group, Signal::STOP).ok().map(|()| group);
        }
    }

    pub fn release(&self, pidfd: &OwnedFd) {
        let mut state = self.state();
        state.is_set = false;
        // The group's number is the process's for as long as that can be signalled.
        if let Some(group) = state.stopped.take()
            && pidfd_send_signal(pidfd, Signal::CONT).is_ok()
        {
            let _ = kill_process_group(group, Signal::CONT);
        }
    }
}
