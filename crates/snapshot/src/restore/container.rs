//! A container is made again by its own runtime. That runs traced until it starts a program inside,
//! and the image goes into that process.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use nix::sys::ptrace;
use nix::unistd::Pid;

use super::Restoring;
use super::injector::SyscallInjector;
use crate::description::State;
use crate::members::file_id;
use crate::{Context, Error, ProcessTree, procfs, tracee, unsupported};

const ACTION: &str = "starting its container";

impl Restoring<'_> {
    pub(super) fn restart_container(
        &mut self,
        index: usize,
        blank: SyscallInjector,
    ) -> Result<(), Error> {
        let processes = &self.description.processes;
        let inside = processes.iter().position(|process| process.parent == Some(index));
        let (State::Container(launch), Some(inside)) = (&processes[index].state, inside) else {
            return unsupported("its container is empty");
        };
        let words = [&launch.name].into_iter().chain(&launch.arguments);
        let words: Vec<&[u8]> = words.map(|word| word.as_bytes()).collect();
        let joined = |(name, value): &(OsString, OsString)| {
            [name.as_bytes(), b"=", value.as_bytes()].concat()
        };
        let variables: Vec<Vec<u8>> = launch.environment.iter().map(joined).collect();
        let variables: Vec<&[u8]> = variables.iter().map(Vec::as_slice).collect();
        blank.enter(&mut self.tree, &launch.directory)?;
        blank.exec(&mut self.tree, &launch.program, &words, &variables)?;
        blank.tracee.set_blocked_signals(0)?;
        let pid = self.tree.run_to_payload(blank.tracee.tid)?;
        let payload = SyscallInjector::new(&mut self.tree, pid)?;
        let mut nested = Vec::new();
        self.grow(inside, payload, &mut nested)?;
        nested.into_iter().try_for_each(|(index, blank)| self.restart_container(index, blank))
    }
}

impl ProcessTree {
    fn run_to_payload(&mut self, runtime: Pid) -> Result<Pid, Error> {
        let outside = file_id(runtime, "root")?;
        let mut traced = HashSet::from([runtime]);
        ptrace::cont(runtime, None).doing(ACTION)?;
        let payload = loop {
            let (tid, status) = self.next_of(&mut traced)?;
            if !traced.contains(&runtime) {
                return unsupported("its container does not start here");
            } else if status >> 16 == libc::PTRACE_EVENT_EXEC
                && file_id(tid, "root").is_ok_and(|root| root != outside)
                // An image that is a file is first unpacked, in a container of the runtime's child.
                && procfs::children(runtime).is_ok_and(|children| children.contains(&tid))
            {
                break tid;
            } else if libc::WIFSTOPPED(status) {
                tracee::resume(tid, status);
            }
        };
        traced.remove(&payload);
        traced.iter().for_each(|&tid| _ = ptrace::interrupt(tid));
        while !traced.is_empty() {
            let (tid, status) = self.next_of(&mut traced)?;
            if libc::WIFSTOPPED(status) && tracee::detach(tid, status) {
                traced.remove(&tid);
            }
        }
        // On to the end of its `execve`.
        ptrace::syscall(payload, None).doing(ACTION)?;
        self.next_stop(payload).map(|_| payload)
    }

    /// The next that happens to any of `traced`, which it keeps up to date.
    fn next_of(&mut self, traced: &mut HashSet<Pid>) -> Result<(Pid, i32), Error> {
        loop {
            let Some((&tid, &status)) = self.statuses.iter().find(|(tid, _)| traced.contains(tid))
            else {
                if self.has_ended() {
                    return Err(Error::Ended);
                }
                self.collect()?;
                continue;
            };
            self.statuses.remove(&tid);
            let other = || ptrace::getevent(tid).ok().map(|id| Pid::from_raw(id as i32));
            match status >> 16 {
                _ if !libc::WIFSTOPPED(status) => _ = traced.remove(&tid),
                libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE => {
                    traced.extend(other())
                }
                // A thread that does this takes its leader's id.
                libc::PTRACE_EVENT_EXEC => {
                    _ = other().filter(|&former| former != tid).map(|former| traced.remove(&former))
                }
                _ => {}
            }
            return Ok((tid, status));
        }
    }
}
