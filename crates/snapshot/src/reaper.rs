//! The *reaper*: a small process at the root of each process tree. It adopts orphans, so that all of the
//! process tree is found below it, and it ends them all when the first process or the starter has gone.
//! With namespaces it is their init.
//!
//! It is the starter's own binary under another name, and takes over before that one's `main`.

use std::ffi::{CStr, c_char, c_int};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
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
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeValLike;
use nix::unistd::{ForkResult, Pid, fork};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::deadlines::Clocks;
use crate::endowment::Endowment;
use crate::{Confinement, WATCH_FD};

pub const NAME: &CStr = c"cmde-reaper";

/// Each is answered with the number of an error, or zero. The last answer is the first process's
/// status, as `waitpid` gives it, and the process tree's [`Usage`].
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
    /// Have the clocks of the processes to come go on from here.
    SetClocks(Clocks),
    /// The next process or thread is to have this id.
    NextId(i32),
    Start(Launch, Endowment),
    /// Start a first process that does nothing, for an image to be restored into.
    StartBlank,
    /// There are no more requests. A byte after this has the reaper wait for all processes, and not only the first.
    Keep,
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
                let socket = UnixStream::from_raw_fd(number);
                let status = serve(&socket);
                end_descendants();
                let told =
                    status.and_then(|status| send(&socket, &(status, usage_of_the_reaped())));
                libc::_exit(told.is_err().into());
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

fn serve(socket: &UnixStream) -> io::Result<i32> {
    prctl::set_name(NAME)?;
    prctl::set_child_subreaper(true)?;
    // SAFETY: it takes no pointers. The reaper's own capabilities stay, and are not passed on.
    unsafe { libc::prctl(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0) };
    // Some containers forbid it. Images do not need it, and a replay that it spoils is caught.
    let _ = personality::set(Persona::ADDR_NO_RANDOMIZE);
    let (mut first, mut bounds) = (0, Bounds::default());
    loop {
        let outcome = match receive(socket)? {
            Request::Furnish(owner) => furnish(owner),
            Request::Confine { confinement, has_namespaces } => {
                bounds.confinement.insert(confinement).prepare(has_namespaces)
            }
            Request::Watch(filter) => {
                bounds.filter = Some(filter);
                Ok(())
            }
            Request::SetClocks(clocks) => set_clocks(clocks),
            Request::NextId(id) => {
                std::fs::write("/proc/sys/kernel/ns_last_pid", (id - 1).to_string())
            }
            Request::Start(launch, endowment) => {
                start(&launch, bounds.clone(), endowment).map(|id| first = id)
            }
            Request::StartBlank => start_blank(&bounds).map(|id| first = id),
            Request::Keep => break,
        };
        let number = outcome.err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EIO));
        send(socket, &number)?;
    }
    let ends = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_NONBLOCK)?;
    send(socket, &0)?;
    let (mut lingers, mut ended) = (false, None);
    loop {
        let mut status = 0;
        // SAFETY: `status` is writable.
        let reaped = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::__WALL) };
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
                return Ok(status);
            }
            kill(Pid::from_raw(first), Signal::SIGKILL)?;
            // SAFETY: `status` is writable.
            unsafe { libc::waitpid(first, &mut status, 0) };
            return Ok(status);
        } else if let Some(status) = result {
            return Ok(status);
        }
        let _ = ends.read_signal();
    }
}

fn usage_of_the_reaped() -> Usage {
    getrusage(UsageWho::RUSAGE_CHILDREN).map_or(Usage::default(), |usage| Usage {
        cpu_ms: (usage.user_time() + usage.system_time()).num_milliseconds() as u64,
        memory_bytes: 0,
        peak_bytes: usage.max_rss() as u64 * 1024,
    })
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
fn end_descendants() {
    loop {
        let children = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
        for child in children.split_whitespace().filter_map(|id| id.parse().ok()) {
            let _ = kill(Pid::from_raw(child), Signal::SIGKILL);
        }
        // SAFETY: the status may be null.
        let reaped = unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::__WALL) };
        if Errno::result(reaped) == Err(Errno::ECHILD) {
            return;
        }
    }
}
