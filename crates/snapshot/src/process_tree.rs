//! A process and its descendants, under a reaper: learning of their stops and their end.

use std::collections::{HashMap, HashSet};
use std::io;

use std::net::Shutdown;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use cmde_protocol::job::Usage;
use nix::errno::Errno;
use nix::sys::signal::{self, Signal};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpgid, getsid};
use rustix::process::{PidfdFlags, pidfd_open, pidfd_send_signal};

use crate::capture::WatchedPaths;
use crate::interrupted::Interrupted;
use crate::reaper::{self, Farewell, First, Request};
use crate::{Context, Error, Setting, SpareReaper, procfs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// A file's device and inode.
pub(crate) type FileId = (u64, u64);

/// All of it is killed when its first process ends, when this is dropped, or when its owner dies.
/// Ids are those that the owner sees. It belongs to one thread, as ptrace does.
pub struct ProcessTree {
    pub(crate) reaper: Pid,
    pub(crate) first: Pid,
    first_pidfd: Option<OwnedFd>,
    pub(crate) control: Rc<UnixStream>,
    is_kept: bool,
    pub(crate) setting: Setting,
    /// How many seccomp filters its first process began with.
    pub(crate) filters: Option<u64>,
    /// How many the reaper has.
    pub(crate) reapers_filters: Option<u64>,
    /// The given descriptors' numbers, if the reaper may become a spare. It may not once it has been told
    /// to linger or a process has been traced: only [`Self::end`] is sure to end that.
    pub(crate) tenancy: Option<Vec<RawFd>>,
    /// The reaper's processor time from before this process tree.
    pub(crate) earlier_cpu_ms: u64,
    pub(crate) given: HashMap<FileId, RawFd>,
    /// By thread, the system call that it was last seen to be in.
    pub(crate) interrupted: HashMap<Pid, Interrupted>,
    pub(crate) watched_paths: WatchedPaths,
    /// The inodes of the sockets in which an image has seen an empty message.
    pub(crate) peeked_sockets: HashSet<u32>,
    /// What `waitpid` has told that was not asked for yet.
    pub(crate) statuses: HashMap<Pid, i32>,
    exit: Option<Exit>,
    pub(crate) last_usage: Usage,
}

pub(crate) fn pidfd_of(pid: Pid) -> io::Result<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid.as_raw()).ok_or(Errno::ESRCH)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

impl ProcessTree {
    pub(crate) fn new(
        reaper: Pid,
        control: Rc<UnixStream>,
        given: HashMap<FileId, RawFd>,
        setting: Setting,
    ) -> Self {
        Self {
            reaper,
            first: reaper,
            first_pidfd: None,
            control,
            is_kept: false,
            setting,
            filters: None,
            reapers_filters: None,
            tenancy: None,
            earlier_cpu_ms: 0,
            given,
            interrupted: HashMap::new(),
            watched_paths: WatchedPaths::default(),
            peeked_sockets: HashSet::new(),
            statuses: HashMap::new(),
            exit: None,
            last_usage: Usage::default(),
        }
    }

    /// For a request that has no answer.
    pub(crate) fn tell(&mut self, request: &Request) -> io::Result<()> {
        reaper::send(&self.control, request).map_err(|_| Errno::ESRCH.into())
    }

    pub(crate) fn ask(&mut self, request: &Request) -> io::Result<()> {
        match reaper::send(&self.control, request).and_then(|()| reaper::receive(&self.control)) {
            Ok(0) => Ok(()),
            Ok(number) => Err(io::Error::from_raw_os_error(number)),
            Err(_) => Err(Errno::ESRCH.into()),
        }
    }

    /// Where ids can be chosen, has the next process or thread get this one.
    pub(crate) fn wish_for_id(&mut self, id: i32) -> io::Result<()> {
        if self.setting.has_namespaces { self.ask(&Request::NextId(id)) } else { Ok(()) }
    }

    pub(crate) fn start_first(&mut self, wanted_id: i32, first: First) -> io::Result<()> {
        self.ask(&Request::Start(self.setting.has_namespaces.then_some(wanted_id), first))?;
        // The reaper reaps nothing yet, and orphans come later in the list.
        let children = procfs::children(self.reaper).map_err(io::Error::other)?;
        self.first = *children.first().ok_or(Errno::ESRCH)?;
        self.first_pidfd = Some(pidfd_of(self.first)?);
        let filters =
            |pid| procfs::field(&procfs::text(pid, "status").ok()?, "Seccomp_filters", 10).ok();
        let ours = u64::from(self.setting.filter.is_some());
        self.reapers_filters = self.reapers_filters.or_else(|| filters(self.reaper));
        self.filters =
            self.reapers_filters.map(|inherited| inherited + ours).min(filters(self.first));
        Ok(())
    }

    pub(crate) fn keep(&mut self) -> io::Result<()> {
        self.tell(&Request::Keep).map(|()| self.is_kept = true)
    }

    /// Of the first process.
    pub fn id(&self) -> u32 {
        self.first.as_raw() as u32
    }

    /// A descriptor that becomes readable when the first process has ended.
    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        self.first_pidfd.as_ref().ok_or(Errno::ESRCH)?.try_clone()
    }

    fn kill_first(&self) {
        if let Some(pidfd) = &self.first_pidfd {
            let _ = pidfd_send_signal(pidfd, rustix::process::Signal::KILL);
        }
    }

    /// As [`Self::end`], but keeps the reaper if that was asked for at the start, and it is as good as new.
    pub fn end_and_spare(&mut self) -> (Exit, Option<SpareReaper>) {
        self.kill_first();
        if let Some(numbers) = self.tenancy.take().filter(|_| !self.has_ended())
            // Somebody may have stopped it.
            && signal::kill(self.reaper, Signal::SIGCONT).is_ok()
            && let Ok(farewell) = reaper::receive::<Farewell>(&self.control)
        {
            let control = self.control.clone();
            let (id, filters) = (self.reaper, self.reapers_filters);
            let spare = SpareReaper { id, control: Some(control), numbers, filters };
            let is_spare = farewell.is_spare;
            return (self.note_end(Some(farewell)), is_spare.then_some(spare));
        }
        (self.end(), None)
    }

    /// Kills whatever still runs, and returns how the first process ended.
    pub fn end(&mut self) -> Exit {
        self.kill_first();
        if self.exit.is_none() {
            let _ = self.control.shutdown(Shutdown::Write);
            // Somebody may have stopped it.
            let _ = signal::kill(self.reaper, Signal::SIGCONT);
        }
        while self.exit.is_none() && self.collect().is_ok() {}
        *self.exit.get_or_insert(Exit::Signal(libc::SIGKILL))
    }

    /// Waits for the reaper or any tracee. A leader's end is not told before its traced threads are
    /// reaped, so waiting for one alone could last for ever.
    pub(crate) fn collect(&mut self) -> Result<(), Error> {
        let mut status = 0;
        // SAFETY: `status` is writable.
        let who = unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) };
        let who = match Errno::result(who) {
            Err(Errno::EINTR) => return Ok(()),
            who => Pid::from_raw(who.doing("waiting for the process")?),
        };
        if who != self.reaper {
            self.statuses.insert(who, status);
            return Ok(());
        }
        if libc::WIFSIGNALED(status) && !self.setting.has_namespaces {
            kill_session(self.first);
        }
        // A blank process may hold the reaper's end open.
        let _ = self.control.set_nonblocking(true);
        self.note_end(reaper::receive(&self.control).ok().filter(|_| self.is_kept));
        Ok(())
    }

    fn note_end(&mut self, farewell: Option<Farewell>) -> Exit {
        let (status, usage) = farewell.map(|last| (last.status, last.usage)).unzip();
        self.last_usage = usage.unwrap_or_default();
        *self.exit.insert(match status {
            Some(status) if libc::WIFEXITED(status) => Exit::Code(libc::WEXITSTATUS(status)),
            Some(status) => Exit::Signal(libc::WTERMSIG(status)),
            None => Exit::Signal(libc::SIGKILL),
        })
    }

    /// The status of a tracee's next stop.
    pub(crate) fn next_stop(&mut self, tid: Pid) -> Result<i32, Error> {
        loop {
            match self.statuses.remove(&tid) {
                Some(status) if libc::WIFSTOPPED(status) => return Ok(status),
                None if self.is_traced(tid) => self.collect()?,
                _ => return Err(Error::Ended),
            }
        }
    }

    /// Whether it is a tracee, and so its id is still its own.
    fn is_traced(&self, tid: Pid) -> bool {
        let flags = WaitPidFlag::WEXITED
            | WaitPidFlag::WNOHANG
            | WaitPidFlag::WNOWAIT
            | WaitPidFlag::__WALL
            | WaitPidFlag::__WNOTHREAD;
        waitid(Id::Pid(tid), flags) != Err(Errno::ECHILD)
    }

    /// Kills a tracee's process, and waits until its own parent can see that.
    pub(crate) fn kill_tracee(&mut self, tid: Pid) {
        if self.is_traced(tid) && signal::kill(tid, Signal::SIGKILL).is_ok() {
            while self.next_stop(tid).is_ok() {}
        }
        self.statuses.remove(&tid);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.exit.is_some()
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        self.end();
    }
}

/// Does the work of a reaper that has been killed. A wrapper such as `timeout` puts its child in
/// another process group, but not in another session.
fn kill_session(session: Pid) {
    let entries = std::fs::read_dir("/proc").into_iter().flatten();
    let all = entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw);
    for member in all.filter(|&pid| getsid(Some(pid)) == Ok(session)) {
        // By group, which takes in a child that is being made at this moment.
        let _ = getpgid(Some(member)).and_then(|group| signal::killpg(group, Signal::SIGKILL));
    }
}
