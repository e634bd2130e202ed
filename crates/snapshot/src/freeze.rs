//! Stopping every thread of a process tree, and letting them go as if nothing had happened.

use std::os::fd::OwnedFd;

use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

use crate::members::{Member, Role};
use crate::process_tree::pidfd_of;
use crate::tracee::{self, Tracee};
use crate::{Context, Error, ProcessTree, procfs};

/// A process tree whose threads are all stopped, until this is dropped.
pub struct Frozen<'a> {
    pub tree: &'a mut ProcessTree,
    pub members: Vec<Member>,
    /// Each process's threads together, its leader first.
    pub threads: Vec<Stopped>,
}

pub struct Stopped {
    pub process: Pid,
    pub tid: Pid,
    /// Registers and signal mask, once they have been changed for injected calls.
    pub saved: Option<(user_regs_struct, u64)>,
}

impl ProcessTree {
    /// Calls `work` with the processes' pidfds, while every thread is stopped and no write to a pipe
    /// is left half done. A SIGSTOP from there cuts none short.
    pub fn at_rest(&mut self, work: impl FnOnce(Vec<OwnedFd>)) -> Result<(), Error> {
        self.freeze().map(|frozen| work(frozen.pidfds()))
    }

    /// Of the processes that run now, as far as they can be found without stopping them.
    pub fn pidfds(&mut self) -> Vec<OwnedFd> {
        let mut pidfds = Vec::from_iter(self.pidfd());
        let _ = self.walk(|_, pid| {
            pidfds.extend(pidfd_of(pid));
            Ok(())
        });
        pidfds
    }

    pub(crate) fn freeze(&mut self) -> Result<Frozen<'_>, Error> {
        let mut threads = Vec::new();
        let members = self.walk(|tree, pid| tree.seize_process(pid, &mut threads));
        let mut frozen = Frozen { tree: self, members: Vec::new(), threads };
        // Also if some could not be stopped: those that were must not notice.
        let mended = frozen.finish_writes().and(frozen.mend_interrupted_calls());
        frozen.members = members?;
        mended.map(|()| frozen)
    }

    pub(crate) fn seize_process(
        &mut self,
        pid: Pid,
        threads: &mut Vec<Stopped>,
    ) -> Result<(), Error> {
        let first = threads.len();
        // A thread that is not yet stopped can start another.
        loop {
            let tids = procfs::numbers(pid, "task").map_err(|_| Error::Ended)?;
            let mut fresh: Vec<Pid> = tids.into_iter().map(Pid::from_raw).collect();
            fresh.retain(|&tid| threads[first..].iter().all(|known| known.tid != tid));
            fresh.sort_by_key(|&tid| tid != pid);
            if fresh.is_empty() {
                return if threads.len() > first { Ok(()) } else { Err(Error::Ended) };
            }
            // All are traced before any stops. A signal that would be ignored is kept for a traced
            // thread, and if that is stopped, it cuts short the call of another.
            let traced: Vec<_> = fresh.iter().map(|&tid| self.trace(tid)).collect();
            let outcomes: Vec<_> = fresh
                .iter()
                .zip(traced)
                .map(|(&tid, traced)| match traced.and_then(|()| self.stop(pid, tid, threads)) {
                    // An exiting thread may still be about to wake the one that joins it.
                    Err(Error::Ended) if tid != pid => {
                        Err(Error::NotNow("one of its threads is ending"))
                    }
                    outcome => outcome,
                })
                .collect();
            outcomes.into_iter().collect::<Result<(), _>>()?;
        }
    }

    fn trace(&mut self, tid: Pid) -> Result<(), Error> {
        self.tenancy = None;
        self.statuses.remove(&tid);
        match ptrace::seize(tid, ptrace::Options::PTRACE_O_EXITKILL) {
            Err(Errno::EPERM) if procfs::is_ending(tid) => Err(Error::Ended),
            outcome => outcome.doing("tracing it (is a debugger attached, or ptrace forbidden?)"),
        }
    }

    fn stop(&mut self, process: Pid, tid: Pid, threads: &mut Vec<Stopped>) -> Result<(), Error> {
        let _ = ptrace::interrupt(tid);
        let stop = self.await_trap(tid)?;
        threads.push(Stopped { process, tid, saved: None });
        if stop != libc::SIGTRAP {
            return Err(Error::NotNow("it has been stopped by a signal"));
        }
        // Only now, so that a child which it was just making is not traced.
        ptrace::setoptions(tid, tracee::OPTIONS).doing("tracing it")
    }

    /// Waits for the stop that `ptrace::interrupt` asked for, passing on signals that come first.
    pub(crate) fn await_trap(&mut self, tid: Pid) -> Result<i32, Error> {
        loop {
            let status = self.next_stop(tid)?;
            if status >> 16 == libc::PTRACE_EVENT_STOP {
                return Ok(libc::WSTOPSIG(status));
            }
            // Any stop uses up the request. If these fail the thread is dying, which the wait will tell.
            let _ = ptrace::interrupt(tid);
            tracee::resume(tid, status);
        }
    }
}

impl Stopped {
    /// Readies the thread for injected calls, and returns the state that it will go on with.
    pub fn take_over(&mut self) -> Result<&mut (user_regs_struct, u64), Error> {
        let tracee = Tracee::bare(self.tid);
        let state = match self.saved {
            Some(state) => state,
            None => (tracee.abort_rseq(tracee.registers()?)?, tracee.blocked_signals()?),
        };
        let state = self.saved.insert(state);
        tracee.set_blocked_signals(u64::MAX)?;
        Ok(state)
    }

    /// Puts back what injected calls have changed, and leaves it stopped.
    fn hand_back(&self, tree: &mut ProcessTree) -> Result<(), Error> {
        if let Some((registers, blocked_signals)) = self.saved {
            let tracee = Tracee::bare(self.tid);
            tracee.set_registers(registers)?;
            // Back to the kind of stop that it was in, from which the kernel restarts an
            // interrupted system call.
            ptrace::interrupt(self.tid)
                .and_then(|()| ptrace::cont(self.tid, None))
                .doing("resuming")?;
            tree.await_trap(self.tid)?;
            tracee.set_blocked_signals(blocked_signals)?;
        }
        tree.note_thaw(self.tid);
        Ok(())
    }
}

impl Frozen<'_> {
    pub fn running(&self) -> impl Iterator<Item = Pid> + use<> {
        let running = self.members.iter().filter(|member| member.role == Role::Running);
        running.map(|member| member.pid).collect::<Vec<_>>().into_iter()
    }

    pub fn pidfds(&self) -> Vec<OwnedFd> {
        self.running().filter_map(|pid| pidfd_of(pid).ok()).collect()
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let (ready, mut broken): (Vec<_>, Vec<_>) =
            self.threads.iter().partition(|thread| thread.hand_back(self.tree).is_ok());
        // One that cannot go on takes its process with it, before any other thread of that runs.
        broken.iter().for_each(|thread| self.tree.kill_tracee(thread.tid));
        // Leaders and parents first, so that no child's end finds them traced. A thread that is let go
        // may end its whole process at once.
        broken =
            ready.into_iter().filter(|thread| ptrace::detach(thread.tid, None).is_err()).collect();
        broken.iter().for_each(|thread| self.tree.kill_tracee(thread.tid));
    }
}
