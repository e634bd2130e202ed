//! Stopping every thread of a process, and letting them go as if nothing had happened.

use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

use crate::tracee::{self, Tracee};
use crate::{Context, Error, Process, procfs};

/// A process whose threads are all stopped, until this is dropped.
pub struct Frozen<'a> {
    pub(crate) process: &'a mut Process,
    /// The leader first.
    pub(crate) threads: Vec<Stopped>,
}

pub(crate) struct Stopped {
    pub tid: Pid,
    /// Registers and signal mask, once they have been changed for injected calls.
    pub saved: Option<(user_regs_struct, u64)>,
}

impl Process {
    /// Calls `work` while every thread is stopped and no write to a given pipe is half done. A
    /// SIGSTOP from there cuts none short.
    pub fn at_rest(&mut self, work: impl FnOnce()) -> Result<(), Error> {
        let mut frozen = self.freeze()?;
        frozen.finish_writes().map(|()| work())
    }

    pub(crate) fn freeze(&mut self) -> Result<Frozen<'_>, Error> {
        if self.has_ended() {
            return Err(Error::Ended);
        }
        let pid = self.pid;
        let mut frozen = Frozen { process: self, threads: Vec::new() };
        frozen.seize(pid)?;
        // A thread that is not yet stopped can start another.
        let mut seen = vec![pid.as_raw()];
        loop {
            let mut fresh = procfs::numbers(pid, "task")?;
            fresh.retain(|tid| !seen.contains(tid));
            if fresh.is_empty() {
                return Ok(frozen);
            }
            for &tid in &fresh {
                match frozen.seize(Pid::from_raw(tid)) {
                    // An exiting thread may still be about to wake the one that joins it.
                    Err(Error::Ended) => return Err(Error::NotNow("one of its threads is ending")),
                    outcome => outcome?,
                }
            }
            seen.extend(fresh);
        }
    }
}

impl Frozen<'_> {
    fn seize(&mut self, tid: Pid) -> Result<(), Error> {
        match ptrace::seize(tid, tracee::OPTIONS) {
            Err(Errno::EPERM) if is_ending(tid) => return Err(Error::Ended),
            outcome => {
                outcome.doing("tracing it (is a debugger attached, or ptrace forbidden?)")?
            }
        }
        self.threads.push(Stopped { tid, saved: None });
        let _ = ptrace::interrupt(tid);
        let stop = await_trap(self.process, tid);
        if stop.is_err() {
            self.threads.pop();
        }
        match stop? {
            libc::SIGTRAP => Ok(()),
            _ => Err(Error::NotNow("it has been stopped by a signal")),
        }
    }
}

fn is_ending(tid: Pid) -> bool {
    let state =
        |stat: String| stat.rsplit(") ").next().is_some_and(|rest| rest.starts_with(['Z', 'X']));
    procfs::text(tid, "stat").map_or(true, state)
}

/// Waits for the stop that `ptrace::interrupt` asked for, passing on signals that come first.
fn await_trap(process: &mut Process, tid: Pid) -> Result<i32, Error> {
    loop {
        let status = process.next_stop(tid)?;
        if status >> 16 == libc::PTRACE_EVENT_STOP {
            return Ok(libc::WSTOPSIG(status));
        }
        // Any stop uses up the request. If these fail the thread is dying, which the wait will tell.
        let _ = ptrace::interrupt(tid);
        // SAFETY: the request takes no pointers. nix cannot name real-time signals.
        unsafe {
            libc::ptrace(libc::PTRACE_CONT, tid.as_raw(), 0, libc::WSTOPSIG(status) as libc::c_long)
        };
    }
}

impl Stopped {
    /// Readies the thread for injected calls, and returns the state that it will go on with.
    pub fn take_over(&mut self) -> Result<&mut (user_regs_struct, u64), Error> {
        let tracee = Tracee { tid: self.tid, gadget: 0 };
        let state = match self.saved {
            Some(state) => state,
            None => (tracee.registers()?, tracee.blocked_signals()?),
        };
        let state = self.saved.insert(state);
        tracee.set_blocked_signals(u64::MAX)?;
        Ok(state)
    }

    fn thaw(&self, process: &mut Process) -> Result<(), Error> {
        if let Some((registers, blocked_signals)) = self.saved {
            let tracee = Tracee { tid: self.tid, gadget: 0 };
            tracee.set_registers(registers)?;
            // Back to the kind of stop that it was in, from which the kernel restarts an
            // interrupted system call.
            ptrace::interrupt(self.tid)
                .and_then(|()| ptrace::cont(self.tid, None))
                .doing("resuming")?;
            if await_trap(process, self.tid).is_err() {
                return Ok(());
            }
            tracee.set_blocked_signals(blocked_signals)?;
        }
        ptrace::detach(self.tid, None).doing("letting a thread go")
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let mut all_thawed = true;
        for thread in &self.threads {
            all_thawed &= thread.thaw(self.process).is_ok();
        }
        // It is dying, or cannot go on. Its traced threads must be reaped before its end can show.
        if !all_thawed {
            self.process.end();
        }
    }
}
