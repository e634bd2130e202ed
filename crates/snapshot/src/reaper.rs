//! The *reaper*: a small process at the root of each process tree. It adopts orphans, so that all of the
//! process tree is found below it, and it ends them all when the first process or the starter has gone.
//! With namespaces it is their init.
//!
//! It is the starter's own binary under another name, and takes over before that one's `main`.

use std::ffi::{CStr, c_char, c_int};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use cmde_protocol::codec;
use cmde_protocol::job::{Launch, Usage};
use cmde_syscalls::Filter;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::personality::{self, Persona};
use nix::sys::prctl;

use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::{TimeVal, TimeValLike};
use nix::unistd::{ForkResult, Pid, fork};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::deadlines::Clocks;
use crate::endowment::Endowment;
use crate::spare::Tenancy;
use crate::{Confinement, WATCH_FD};

pub const NAME: &CStr = c"cmde-reaper";

/// Those that can fail are answered with the number of an error, or zero. The last answer is a [`Farewell`].
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Make the new namespaces usable. With a user namespace, these are the user and the group.
    Furnish(Option<[u32; 2]>),
    Confine {
        confinement: Confinement,
        has_namespaces: bool,
    },
    /// The first process is to install this.
    Watch(Filter),
    /// Become a [`crate::SpareReaper`] at the end. These are the given descriptors.
    Stay(Vec<RawFd>),
    /// Have the clocks of the processes to come go on from here.
    SetClocks(Clocks),
    /// The next process or thread is to have this id.
    NextId(i32),
    /// Start the first process, with this id if ids can be chosen.
    Start(Option<i32>, First),
    /// There are no more requests. A byte after this has the reaper wait for all processes, and not only the first.
    Keep,
}

#[derive(Serialize, Deserialize)]
pub enum First {
    Program(Box<Launch>, Endowment),
    /// It does nothing, and an image is restored into it.
    Blank,
}

#[derive(Serialize, Deserialize)]
pub struct Farewell {
    /// The first process's, as `waitpid` gives it.
    pub status: i32,
    pub usage: Usage,
    pub is_spare: bool,
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let bytes = codec::encode(message);
    socket.write_all(&[&bytes.len().to_ne_bytes()[..], &bytes].concat())
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut len = [0; size_of::<usize>()];
    socket.read_exact(&mut len)?;
    let mut bytes = vec![0; usize::from_ne_bytes(len)];
    socket.read_exact(&mut bytes)?;
    codec::decode(&bytes).map_err(io::Error::other)
}

#[used]
#[unsafe(link_section = ".init_array")]
static TAKE_OVER: unsafe extern "C" fn(c_int, *const *const c_char) = {
    unsafe extern "C" fn take_over(count: c_int, words: *const *const c_char) {
        // SAFETY: glibc passes `main`'s arguments, and the second is a socket that the starter gave.
        unsafe {
            if count == 2
                && CStr::from_ptr(*words) == NAME
                && let Ok(number) = CStr::from_ptr(*words.add(1)).to_string_lossy().parse()
            {
                libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
                libc::_exit(run(&UnixStream::from_raw_fd(number)).is_err().into());
            }
        }
    }
    take_over
};

/// What the first process puts itself under.
#[derive(Clone, Default)]
struct Bounds {
    filter: Option<Filter>,
    confinement: Option<Confinement>,
}

impl Bounds {
    /// The filter comes first: with the reaper's capabilities, it needs no `no_new_privs`.
    fn enter(&self) -> io::Result<()> {
        if let Some(filter) = &self.filter {
            // SAFETY: the starter has given this descriptor for that, and nothing else here uses it.
            filter.install(&unsafe { OwnedFd::from_raw_fd(WATCH_FD) })?;
        }
        self.confinement.iter().try_for_each(Confinement::enter)
    }
}

/// What the processes that have been reaped had used.
#[derive(Default)]
struct Reaped {
    cpu_us: i64,
    peak_kib: i64,
}

impl Reaped {
    /// As `waitpid`, with the status.
    fn wait(&mut self, id: i32, flags: c_int) -> (i32, i32) {
        // SAFETY: the usage holds only integers, and both it and the status are writable.
        let (reaped, status, usage) = unsafe {
            let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
            (libc::wait4(id, &mut status, flags | libc::__WALL, &mut usage), status, usage)
        };
        let times = [usage.ru_utime, usage.ru_stime].map(TimeVal::from);
        self.cpu_us += (times[0] + times[1]).num_microseconds();
        self.peak_kib = self.peak_kib.max(usage.ru_maxrss);
        (reaped, status)
    }

    fn usage(&self) -> Usage {
        let (cpu_ms, peak_bytes) = (self.cpu_us as u64 / 1000, self.peak_kib as u64 * 1024);
        Usage { cpu_ms, memory_bytes: 0, peak_bytes }
    }
}

fn run(socket: &UnixStream) -> io::Result<()> {
    prctl::set_name(NAME)?;
    prctl::set_child_subreaper(true)?;
    // SAFETY: it takes no pointers. The reaper's own capabilities stay, and are not passed on.
    unsafe { libc::prctl(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0) };
    // Some containers forbid it. Images do not need it, and a replay that it spoils is caught.
    let _ = personality::set(Persona::ADDR_NO_RANDOMIZE);
    let ends = SignalFd::with_flags(
        &SigSet::from(Signal::SIGCHLD),
        SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
    )?;
    let mut tenancy = None;
    loop {
        let mut reaped = Reaped::default();
        let first = serve(socket, &mut tenancy);
        let end = first.and_then(|first| await_end(socket, &ends, first, &mut reaped));
        end_descendants(&mut reaped);
        let (status, has_lingered) = end?;
        let spare = tenancy.as_ref().filter(|tenancy| !has_lingered && tenancy.vacate());
        send(socket, &Farewell { status, usage: reaped.usage(), is_spare: spare.is_some() })?;
        if !spare.is_some_and(|spare| spare.await_next(socket)) {
            return Ok(());
        }
    }
}

/// Returns the first process's id, once there are no more requests.
fn serve(socket: &UnixStream, tenancy: &mut Option<Tenancy>) -> io::Result<i32> {
    let (mut first, mut bounds) = (0, Bounds::default());
    loop {
        let outcome = match receive(socket)? {
            Request::Furnish(owner) => furnish(owner),
            Request::Confine { confinement, has_namespaces } => {
                bounds.confinement.insert(confinement).prepare(has_namespaces)
            }
            Request::Watch(filter) => {
                bounds.filter = Some(filter);
                continue;
            }
            Request::Stay(numbers) => {
                *tenancy = Tenancy::begin(numbers).ok();
                continue;
            }
            Request::SetClocks(clocks) => set_clocks(clocks),
            Request::NextId(id) => wish_for_id(id),
            Request::Start(id, what) => id.map_or(Ok(()), wish_for_id).and_then(|()| {
                first = match what {
                    First::Program(launch, endowment) => start(&launch, bounds.clone(), endowment)?,
                    First::Blank => start_blank(&bounds)?,
                };
                Ok(())
            }),
            Request::Keep => return Ok(first),
        };
        let number = outcome.err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EIO));
        send(socket, &number)?;
    }
}

/// Returns the first process's status, and whether it was told to wait for the others too.
fn await_end(
    socket: &UnixStream,
    ends: &SignalFd,
    first: i32,
    all: &mut Reaped,
) -> io::Result<(i32, bool)> {
    let (mut lingers, mut ended) = (false, None);
    loop {
        let (reaped, status) = all.wait(-1, libc::WNOHANG);
        if reaped > 0 && reaped != first {
            continue;
        }
        ended = ended.or((reaped == first).then_some(status));
        let result = ended.filter(|_| !lingers || reaped < 0);
        let mut watched =
            [socket.as_fd(), ends.as_fd()].map(|file| PollFd::new(file, PollFlags::POLLIN));
        let patience =
            if result.is_some() || reaped == first { PollTimeout::ZERO } else { PollTimeout::NONE };
        if poll(&mut watched, patience).is_ok() && watched[0].any() == Some(true) {
            lingers = (&mut &*socket).read(&mut [0]).is_ok_and(|len| len > 0);
            if lingers {
                continue;
            } else if let Some(status) = ended {
                return Ok((status, false));
            }
            kill(Pid::from_raw(first), Signal::SIGKILL)?;
            return Ok((all.wait(first, 0).1, false));
        } else if let Some(status) = result {
            return Ok((status, lingers));
        }
        let _ = ends.read_signal();
    }
}

fn wish_for_id(id: i32) -> io::Result<()> {
    match std::fs::write("/proc/sys/kernel/ns_last_pid", (id - 1).to_string()) {
        // It is above this host's `pid_max`, and will be translated.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        outcome => outcome,
    }
}

fn furnish(owner: Option<[u32; 2]>) -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if let Some([user, group]) = owner {
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        std::fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    // The host's later mounts still come in, as an automounter needs.
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    Ok(mount(Some("proc"), "/proc", Some("proc"), flags, None::<&str>)?)
}

fn set_clocks(wanted: Clocks) -> io::Result<()> {
    const BILLION: i64 = 1_000_000_000;
    const OFFSETS: &str = "/proc/self/timens_offsets";
    unshare(CloneFlags::from_bits_retain(libc::CLONE_NEWTIME))?;
    let (now, mut lines) = (Clocks::now(), String::new());
    // The time since the image has passed for the processes too.
    let away_ns = (now.calendar_ns - wanted.calendar_ns).max(0);
    // Offsets count from the host's own clocks, which this process may not be seeing.
    for (clock, line) in std::fs::read_to_string(OFFSETS)?.lines().enumerate().take(2) {
        let words: Vec<&str> = line.split_whitespace().collect();
        let number =
            |place: usize| words.get(place).and_then(|word| word.parse().ok()).unwrap_or(0i64);
        let own_ns = number(1) * BILLION + number(2);
        let offset_ns = own_ns + wanted.uptimes_ns[clock] + away_ns - now.uptimes_ns[clock];
        let (seconds, rest_ns) = (offset_ns.div_euclid(BILLION), offset_ns.rem_euclid(BILLION));
        lines += &format!("{} {seconds} {rest_ns}\n", words[0]);
    }
    std::fs::write(OFFSETS, lines)
}

fn command(launch: &Launch) -> Command {
    let mut command = Command::new(&launch.program);
    command.arg0(&launch.name).args(&launch.arguments).current_dir(&launch.directory);
    command.env_clear().envs(launch.environment.iter().cloned());
    command
}

fn start(launch: &Launch, bounds: Bounds, endowment: Endowment) -> io::Result<i32> {
    let prepare = move || {
        bounds.enter()?;
        endowment.apply()?;
        // By these two, libmp knows the first process from its descendants.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        nix::unistd::setsid()?;
        // What the starter was told to ignore, as by `nohup`, is no concern of the program's.
        use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU};
        for ignorable in [SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU] {
            // SAFETY: no handler is set.
            unsafe { signal(ignorable, SigHandler::SigDfl) }?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the reaper has one thread.
    Ok(unsafe { command(launch).pre_exec(prepare).spawn() }?.id() as i32)
}

/// Returns once it is within its bounds.
fn start_blank(bounds: &Bounds) -> io::Result<i32> {
    let (mut heard, mut told) = io::pipe()?;
    // SAFETY: the reaper has one thread.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => {
            drop(told);
            let mut word = Vec::new();
            heard.read_to_end(&mut word)?;
            if word.is_empty() { Err(Errno::ESRCH.into()) } else { Ok(child.as_raw()) }
        }
        ForkResult::Child => {
            let _ = bounds.enter().and_then(|()| told.write_all(&[1]));
            drop((heard, told));
            loop {
                nix::unistd::pause();
            }
        }
    }
}

/// A generation at a time, since each one's children are adopted when it has ended.
fn end_descendants(reaped: &mut Reaped) {
    while Errno::result(reaped.wait(-1, libc::WNOHANG).0) != Err(Errno::ECHILD) {
        let children = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
        for child in children.split_whitespace().filter_map(|id| id.parse().ok()) {
            let _ = kill(Pid::from_raw(child), Signal::SIGKILL);
        }
        reaped.wait(-1, 0);
    }
}
