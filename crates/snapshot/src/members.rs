//! Who is in a process tree, and what an image has to do about each.

use std::os::unix::fs::MetadataExt;

use cmde_protocol::control_page::{CONTAINER_FD, is_container_launcher};
use nix::unistd::Pid;

use crate::process_tree::FileId;
use crate::{Context, Error, ProcessTree, procfs, unsupported};

pub const PROCESSES: usize = 4096;
const UNREADY: Error = Error::NotNow("its container is starting or ending");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Running,
    Exited(i32),
    /// It is never stopped, since the processes inside may be waiting for its file system.
    Container,
}

#[derive(Clone, Copy)]
pub struct Member {
    pub pid: Pid,
    pub parent: Option<usize>,
    pub role: Role,
}

/// What a process sees of the system: its root directory, and each of its namespaces.
#[derive(PartialEq)]
pub struct View {
    pub root: FileId,
    namespaces: Vec<Option<std::path::PathBuf>>,
}

pub fn file_id(pid: Pid, link: &str) -> Result<FileId, Error> {
    let metadata = std::fs::metadata(format!("/proc/{pid}/{link}")).doing("examining a process")?;
    Ok((metadata.dev(), metadata.ino()))
}

impl View {
    pub fn of(pid: Pid) -> Result<Self, Error> {
        let namespace = |name| std::fs::read_link(format!("/proc/{pid}/ns/{name}")).ok();
        let namespaces =
            ["pid", "pid_for_children", "net", "mnt", "user", "ipc", "uts"].map(namespace).into();
        Ok(Self { root: file_id(pid, "root")?, namespaces })
    }
}

impl ProcessTree {
    /// Whether it has a `/dev/shm` of its own with files in it, which no image holds.
    pub fn has_own_shared_files(&self) -> bool {
        let own = format!("/proc/{}/root{}", self.first, crate::SHARED_MEMORY);
        let device = |path: &str| std::fs::metadata(path).map(|found| found.dev()).ok();
        self.setting.confinement.is_some()
            && device(&own) != device(crate::SHARED_MEMORY)
            && std::fs::read_dir(own).is_ok_and(|mut entries| entries.next().is_some())
    }

    /// Whether the main thread of a process is blocked in a read of what was given as `number`.
    pub fn is_reading(&mut self, number: i32) -> bool {
        let mut is_reading = false;
        let _ = self.walk(|tree, pid| {
            let call = procfs::text(pid, "syscall").unwrap_or_default();
            let descriptor = call
                .strip_prefix("0 0x")
                .and_then(|rest| u32::from_str_radix(rest.split(' ').next()?, 16).ok());
            let file =
                descriptor.and_then(|descriptor| file_id(pid, &format!("fd/{descriptor}")).ok());
            is_reading |= file.is_some_and(|file| tree.given.get(&file) == Some(&number));
            Ok(())
        });
        is_reading
    }

    /// Goes through the process tree from the top. `hold` is given each running process, and may stop it:
    /// then the list is complete, since a stopped process has no more children than were seen.
    pub(crate) fn walk(
        &mut self,
        mut hold: impl FnMut(&mut Self, Pid) -> Result<(), Error>,
    ) -> Result<Vec<Member>, Error> {
        if self.has_ended() {
            return Err(Error::Ended);
        }
        let mut members = Vec::new();
        let (outside, mut top) = (View::of(self.reaper)?, Some(self.first));
        while let Some(pid) = top {
            self.visit(pid, None, &outside, &mut members, &mut hold)?;
            // The reaper's zombies are about to go.
            let is_new = |pid: &Pid| {
                members.iter().all(|member| member.pid != *pid) && !procfs::is_ending(*pid)
            };
            top = procfs::children(self.reaper)?.into_iter().find(is_new);
        }
        Ok(members)
    }

    fn visit(
        &mut self,
        pid: Pid,
        parent: Option<usize>,
        expected: &View,
        members: &mut Vec<Member>,
        hold: &mut impl FnMut(&mut Self, Pid) -> Result<(), Error>,
    ) -> Result<(), Error> {
        const CHANGING: Error = Error::NotNow("one of its processes is starting or ending");
        if members.len() == PROCESSES {
            return unsupported(format!("it has over {PROCESSES} processes"));
        }
        let index = Some(members.len());
        if procfs::is_ending(pid) {
            let role = match procfs::exit_status(pid)? {
                _ if !procfs::has_ended(pid) => {
                    return Err(Error::NotNow("a main thread has ended before the others"));
                }
                _ if pid == self.first => return Err(Error::Ended),
                // That may be a fault, which the image would have again.
                Some(libc::SIGKILL) => {
                    return Err(Error::NotNow("it has not waited for a child that was killed"));
                }
                Some(status) if parent.is_some() => Role::Exited(status),
                _ => return Err(CHANGING),
            };
            members.push(Member { pid, parent, role });
            return Ok(());
        }
        if View::of(pid).map_err(|_| CHANGING)? != *expected {
            let (inside, view) = payload_of(pid, expected)?;
            members.push(Member { pid, parent, role: Role::Container });
            return self.visit(inside, index, &view, members, hold);
        }
        if procfs::link(pid, "exe").is_ok_and(|program| is_container_launcher(program.as_ref())) {
            return Err(UNREADY);
        }
        match hold(self, pid) {
            Err(Error::Ended) if pid != self.first => return Err(CHANGING),
            outcome => outcome?,
        }
        if View::of(pid).map_err(|_| CHANGING)? != *expected {
            return Err(CHANGING);
        }
        members.push(Member { pid, parent, role: Role::Running });
        let children = procfs::children(pid)?;
        children.into_iter().try_for_each(|child| self.visit(child, index, expected, members, hold))
    }
}

/// The process that a container's runtime has started inside.
fn payload_of(runtime: Pid, outside: &View) -> Result<(Pid, View), Error> {
    if file_id(runtime, &format!("fd/{CONTAINER_FD}")).is_err() {
        return unsupported(
            "it has entered a namespace or a root directory that cmde cannot make again",
        );
    }
    let own = file_id(runtime, "exe").map_err(|_| UNREADY)?;
    let views =
        procfs::children(runtime)?.into_iter().filter_map(|pid| Some((pid, View::of(pid).ok()?)));
    let mut inside: Vec<_> = views.filter(|(_, view)| view.root != outside.root).collect();
    match inside.pop() {
        Some((_, view)) if view.namespaces[..3] != outside.namespaces[..3] => {
            unsupported("its container has process ids or a network of its own")
        }
        Some((pid, view))
            if inside.is_empty() && file_id(pid, "exe").is_ok_and(|exe| exe != own) =>
        {
            Ok((pid, view))
        }
        _ => Err(UNREADY),
    }
}
