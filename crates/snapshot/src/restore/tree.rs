//! Making a process for each in the image, with its parent, session, group and, if possible, its id.

use std::collections::btree_map::Entry;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use nix::sys::ptrace;

use super::Restoring;
use super::injector::SyscallInjector;
use crate::description::{Process, Program, State};
use crate::reaper::First;
use crate::{Context, Error, limits, tracee, unsupported};

const ACTION: &str = "starting a process to restore into";

impl Restoring<'_> {
    pub(super) fn grow_tree(&mut self) -> Result<(), Error> {
        let processes = &self.description.processes;
        let Some(first) = processes.first() else { return unsupported("it holds no process") };
        self.tree.start_first(first.id, First::Blank).doing(ACTION)?;
        let pid = self.tree.first;
        self.tree.seize_process(pid, &mut Vec::new())?;
        let blank = SyscallInjector::new(&mut self.tree, pid)?;
        let mut containers = Vec::new();
        self.grow(0, blank, &mut containers)?;
        // Last, since a runtime's own threads take whichever ids come next.
        while let Some((index, blank)) = containers.pop() {
            self.restart_container(index, blank)?;
        }
        let has_moved = |process: &Process| {
            self.ids.get(&process.id) != Some(&process.id)
                && process.parent.is_some_and(|parent| processes[parent].program().is_some())
        };
        if self.description.needs_its_ids && processes.iter().any(has_moved) {
            return unsupported(
                "it waits for a child by its process id, which needs namespaces that this executor lacks",
            );
        }
        self.join_groups()
    }

    /// Makes `blank` into the process at `index`, and its descendants from it.
    pub(super) fn grow(
        &mut self,
        index: usize,
        blank: SyscallInjector,
        containers: &mut Vec<(usize, SyscallInjector)>,
    ) -> Result<(), Error> {
        let processes = &self.description.processes;
        let process = &processes[index];
        self.ids.insert(process.id, blank.id);
        if process.session == process.id {
            blank.call(&mut self.tree, "starting a session", libc::SYS_setsid, &[])?;
        } else if process.group == process.id {
            blank.call(&mut self.tree, "starting a process group", libc::SYS_setpgid, &[])?;
        }
        for (child, other) in processes.iter().enumerate().skip(index + 1) {
            let flags = match other.parent {
                Some(parent) if parent == index && process.program().is_some() => libc::SIGCHLD,
                None if index == 0 => libc::SIGCHLD | libc::CLONE_PARENT,
                _ => continue,
            };
            self.tree.wish_for_id(other.id).doing(ACTION)?;
            let (tracee, id) = blank.tracee.clone_with(&mut self.tree, ACTION, flags)?;
            self.grow(child, SyscallInjector { tracee, id, ..blank }, containers)?;
        }
        match &process.state {
            State::Running(program) => {
                let injector = self.start_afresh(blank, program)?;
                self.injectors.insert(index, injector);
            }
            State::Container(_) => containers.push((index, blank)),
            State::Exited(status) => match self.end_with(blank, *status) {
                Ok(()) | Err(Error::Ended) => {}
                Err(error) => return Err(error),
            },
        }
        Ok(())
    }

    fn end_with(&mut self, blank: SyscallInjector, status: i32) -> Result<(), Error> {
        let (tree, pid) = (&mut self.tree, blank.tracee.tid);
        if libc::WIFEXITED(status) {
            let code = libc::WEXITSTATUS(status) as u64;
            return blank.call(tree, ACTION, libc::SYS_exit_group, &[code]).map(drop);
        }
        let signal = libc::WTERMSIG(status) as u64;
        limits::set_soft(pid, libc::RLIMIT_CORE, 0).doing(ACTION)?;
        let arguments = [signal, blank.stage_words(&[0; 4])?, 0, 8];
        blank.call(tree, ACTION, libc::SYS_rt_sigaction, &arguments)?;
        blank.call(tree, ACTION, libc::SYS_kill, &[blank.id as u64, signal])?;
        blank.tracee.set_blocked_signals(0)?;
        ptrace::cont(pid, None).doing(ACTION)?;
        loop {
            tracee::resume(pid, tree.next_stop(pid)?);
        }
    }

    /// Any program will do, as none of it runs. The image's own keeps `/proc/self/exe` true.
    fn start_afresh(
        &mut self,
        blank: SyscallInjector,
        program: &Program,
    ) -> Result<SyscallInjector, Error> {
        let (tree, pid) = (&mut self.tree, blank.tracee.tid);
        // These decide where later mappings go. Some containers forbid the first.
        let _ = blank.call(tree, ACTION, libc::SYS_personality, &[program.personality.into()]);
        if let Some(&bytes) = program.limits.get(libc::RLIMIT_STACK as usize) {
            limits::set_soft(pid, libc::RLIMIT_STACK, bytes).doing(ACTION)?;
        }
        limits::set_soft(pid, libc::RLIMIT_NOFILE, u64::MAX).doing(ACTION)?;
        let mut exec = |path: &OsStr| blank.exec(tree, path, &[program.executable.as_bytes()], &[]);
        exec(&program.executable).or_else(|_| exec("/proc/self/exe".as_ref()))?;
        SyscallInjector::new(tree, pid)
    }

    /// A group that has lost its leader gets one for a moment.
    fn join_groups(&mut self) -> Result<(), Error> {
        const ACTION: &str = "joining a process group";
        let (processes, tree) = (&self.description.processes, &mut self.tree);
        for (&index, injector) in &self.injectors {
            let group = processes[index].group;
            let mut stand_in = None;
            if let Entry::Vacant(place) = self.ids.entry(group) {
                tree.wish_for_id(group).doing(ACTION)?;
                let (leader, id) = injector.tracee.clone_with(tree, ACTION, libc::CLONE_VM)?;
                leader.call(tree, ACTION, libc::SYS_setpgid, &[])?;
                place.insert(id);
                stand_in = Some((leader, id));
            }
            if group != processes[index].id {
                // It fails if the group's session has lost its leader too, and the process is in another now.
                let _ =
                    injector.call(tree, ACTION, libc::SYS_setpgid, &[0, self.ids[&group] as u64]);
            }
            if let Some((leader, id)) = stand_in {
                injector.tracee.end_clone(tree, ACTION, leader, id)?;
            }
        }
        Ok(())
    }
}
