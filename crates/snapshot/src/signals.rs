//! Signalling a process tree.

use std::io::Write;

use nix::unistd::Pid;

use crate::members::PROCESSES;
use crate::{ProcessTree, procfs};

impl ProcessTree {
    /// Parents come before their children.
    pub(crate) fn descendants(&self) -> Vec<Pid> {
        let (mut all, mut visited) = (vec![self.reaper], 0);
        while let Some(&pid) = all.get(visited).filter(|_| visited < PROCESSES && !self.has_ended())
        {
            all.extend(procfs::children(pid).unwrap_or_default());
            visited += 1;
        }
        all.split_off(1)
    }

    pub fn reaper_id(&self) -> i32 {
        self.reaper.as_raw()
    }

    /// Whether any process handles, ignores or blocks the signal.
    pub fn expects(&self, signal: i32) -> bool {
        let expects = |status: String| {
            let masks = ["SigCgt", "SigIgn", "SigBlk"]
                .into_iter()
                .filter_map(|key| procfs::field(&status, key, 16).ok());
            masks.fold(0, |all, mask| all | mask) >> (signal - 1).clamp(0, 63) & 1 != 0
        };
        self.descendants()
            .into_iter()
            .filter_map(|pid| procfs::text(pid, "status").ok())
            .any(expects)
    }

    pub fn signal(&self, signal: i32, only_first: bool) {
        for pid in self.descendants().into_iter().filter(|&pid| !only_first || pid == self.first) {
            // SAFETY: it takes no pointers.
            unsafe { libc::kill(pid.as_raw(), signal) };
        }
    }

    /// From now on it ends with its last process. A wrapper that dies of a signal then does not cut its program's handler short.
    pub fn linger(&mut self) {
        self.tenancy = None;
        // It fails only if the reaper has gone.
        let _ = (&*self.control).write(&[0]);
    }
}
