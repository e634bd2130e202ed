//! Starting a child, and learning of its stops and its end.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use nix::errno::Errno;
use nix::sys::personality::{self, Persona};
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpgid, getsid};

use crate::{Context, Error};

pub struct Launch {
    pub program: OsString,
    /// `argv[0]`.
    pub name: OsString,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
}

/// The descriptors that a child starts with, by the numbers that it knows them by. Each must be a
/// file of its own. They are no part of an image: a restore is given new ones.
pub type Given = Vec<(RawFd, OwnedFd)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// A file's device and inode.
pub(crate) type FileId = (u64, u64);

/// A child in a session of its own. It is killed when this is dropped or its thread ends.
pub struct Process {
    pub(crate) pid: Pid,
    pub(crate) given: HashMap<FileId, RawFd>,
    /// By thread, the place and number of the system call that it was last seen to be in.
    pub(crate) interrupted: HashMap<Pid, (u64, u64)>,
    /// What `waitpid` has told that was not asked for yet.
    statuses: HashMap<Pid, i32>,
    exit: Option<Exit>,
    _one_thread: PhantomData<*const ()>,
}

impl Process {
    /// Starts a program with address randomisation off, so that a second start is like the first.
    pub fn spawn(launch: &Launch, given: &Given) -> io::Result<Self> {
        Self::start(launch, given, false)
    }

    pub(crate) fn start(launch: &Launch, given: &Given, traced: bool) -> io::Result<Self> {
        // One at a time: under the usual limit there are few numbers above the wanted ones.
        static STARTING: Mutex<()> = Mutex::new(());
        let _turn = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
        // Moved above every wanted number first, so that placing one cannot overwrite another.
        let floor = given.iter().map(|(number, _)| number + 1).max().unwrap_or(0);
        let mut moved = Vec::new();
        let mut identities = HashMap::new();
        for (number, file) in given {
            let stat = nix::sys::stat::fstat(file)?;
            identities.insert((stat.st_dev, stat.st_ino), *number);
            moved.push((*number, rustix::io::fcntl_dupfd_cloexec(file, floor)?));
        }
        // Keeps the pipe on which the child reports a failed exec off the wanted numbers.
        let _occupied = occupy(given);
        let placements: Vec<_> =
            moved.iter().map(|(number, file)| (file.as_raw_fd(), *number)).collect();
        let parent = nix::unistd::getpid();
        let mut command = Command::new(&launch.program);
        command.arg0(&launch.name).args(&launch.arguments).current_dir(&launch.directory);
        command.env_clear().envs(launch.environment.iter().cloned());
        // SAFETY: `prepare` makes system calls only, and allocates nothing.
        unsafe { command.pre_exec(move || prepare(parent, &placements, traced)) };
        let child = command.spawn()?;
        Ok(Self {
            pid: Pid::from_raw(child.id() as i32),
            given: identities,
            interrupted: HashMap::new(),
            statuses: HashMap::new(),
            exit: None,
            _one_thread: PhantomData,
        })
    }

    pub fn id(&self) -> u32 {
        self.pid.as_raw() as u32
    }

    /// A descriptor that becomes readable when the process has ended.
    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        let pid = rustix::process::Pid::from_raw(self.pid.as_raw()).ok_or(Errno::ESRCH)?;
        Ok(rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?)
    }

    /// Kills the process, if it still runs, and whatever it has started. Returns how it ended.
    pub fn end(&mut self) -> Exit {
        loop {
            if let Some(exit) = self.exit {
                return exit;
            }
            let _ = signal::kill(self.pid, Signal::SIGKILL);
            if self.collect().is_err() {
                self.exit = Some(Exit::Signal(libc::SIGKILL));
            }
        }
    }

    /// Waits for any child or tracee. A leader's end is not told before its traced threads are
    /// reaped, so waiting for one alone could last for ever.
    fn collect(&mut self) -> Result<(), Error> {
        // SAFETY: `siginfo_t` is plain data, and `waitid` fills in the fields that are read.
        let (who, ended) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let options = libc::WEXITED | libc::WNOWAIT | libc::__WALL | libc::__WNOTHREAD;
            match Errno::result(libc::waitid(libc::P_ALL, 0, &mut info, options)) {
                Err(Errno::EINTR) => return Ok(()),
                result => result.doing("waiting for the process")?,
            };
            (Pid::from_raw(info.si_pid()), info.si_code != libc::CLD_TRAPPED)
        };
        if who == self.pid && ended {
            // Before the leader is reaped, while the session's id cannot be anyone else's.
            kill_session(self.pid);
        }
        let mut status = 0;
        // SAFETY: `status` is writable.
        if unsafe { libc::waitpid(who.as_raw(), &mut status, libc::__WALL | libc::WNOHANG) } <= 0 {
            return Ok(());
        }
        if who == self.pid && !libc::WIFSTOPPED(status) {
            self.exit = Some(match libc::WIFEXITED(status) {
                true => Exit::Code(libc::WEXITSTATUS(status)),
                false => Exit::Signal(libc::WTERMSIG(status)),
            });
        }
        self.statuses.insert(who, status);
        Ok(())
    }

    /// The status of a tracee's next stop.
    pub(crate) fn next_stop(&mut self, tid: Pid) -> Result<i32, Error> {
        loop {
            match self.statuses.remove(&tid) {
                Some(status) if libc::WIFSTOPPED(status) => return Ok(status),
                Some(_) => return Err(Error::Ended),
                None if tid == self.pid && self.exit.is_some() => return Err(Error::Ended),
                None => self.collect()?,
            }
        }
    }

    /// Whether a tracee's id is still its own.
    pub(crate) fn is_unreaped(&self, tid: Pid) -> bool {
        let flags = WaitPidFlag::WEXITED
            | WaitPidFlag::WNOHANG
            | WaitPidFlag::WNOWAIT
            | WaitPidFlag::__WALL
            | WaitPidFlag::__WNOTHREAD;
        waitid(Id::Pid(tid), flags) != Err(Errno::ECHILD)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.exit.is_some()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}

/// A wrapper such as `timeout` puts its child in another process group, but not in another session.
fn kill_session(session: Pid) {
    let _ = signal::killpg(session, Signal::SIGKILL);
    let entries = std::fs::read_dir("/proc").into_iter().flatten();
    let all = entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw);
    for member in all.filter(|&pid| getsid(Some(pid)) == Ok(session)) {
        // By group, which takes in a child that is being made at this moment.
        let _ = getpgid(Some(member)).and_then(|group| signal::killpg(group, Signal::SIGKILL));
    }
}

/// Fills those of the wanted numbers that are free in this process.
fn occupy(given: &Given) -> Vec<OwnedFd> {
    given
        .iter()
        .filter_map(|(number, file)| rustix::io::fcntl_dupfd_cloexec(file, *number).ok())
        .collect()
}

/// Runs in the child, between `fork` and `exec`.
fn prepare(parent: Pid, placements: &[(RawFd, RawFd)], traced: bool) -> io::Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    if nix::unistd::getppid() != parent {
        return Err(Errno::ESRCH.into());
    }
    nix::unistd::setsid()?;
    SigSet::empty().thread_set_mask()?;
    // Some containers forbid it. Images do not need it, and a replay that it spoils is caught.
    let _ = personality::set(Persona::ADDR_NO_RANDOMIZE);
    // SAFETY: system calls on descriptor numbers, in a process that is about to exec.
    unsafe {
        // What this process itself inherited would be in the way of every image.
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
        for &(from, to) in placements {
            Errno::result(libc::dup2(from, to))?;
        }
    }
    if traced {
        nix::sys::ptrace::traceme()?;
    }
    Ok(())
}
