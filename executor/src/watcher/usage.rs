//! Processor times and free space, measured here in the caller's place so that they can be logged.

use std::io;

use cmde_syscalls::{Call, Caller};
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags};

use super::chance::{Source, stream_of};

/// Linux shows processor times in hundredths of a second.
const TICK_NS: u64 = 10_000_000;

/// What a call would get now.
pub struct Reading {
    /// Calls of one kind get their logged readings in turn.
    pub kind: u64,
    pub into: u64,
    /// The structure that is filled in.
    pub bytes: Vec<u8>,
    pub result: i64,
}

/// `None` if the call is left to the kernel, which will most likely refuse it.
pub fn measure(caller: Caller, call: Call, source: &mut Source) -> Option<Reading> {
    match call {
        Call::Usage { is_of_the_thread, into } => {
            let kind = stream_of(caller, if is_of_the_thread { b"thread" } else { b"process" });
            let Times { user_ns, system_ns, stat, status } =
                times(caller, is_of_the_thread, source).ok()?;
            let [user, system] =
                [user_ns, system_ns].map(|ns| [ns / 1_000_000_000, ns / 1000 % 1_000_000]);
            let [peak_kib, waits, preemptions] = status;
            // A `rusage`.
            let (minor, major) = (stat[MINOR_FAULTS], stat[MAJOR_FAULTS]);
            let counts = [peak_kib, 0, 0, 0, minor, major, 0, 0, 0, 0, 0, 0, waits, preemptions];
            let bytes = bytes(&[&user[..], &system, &counts].concat());
            Some(Reading { kind, into, bytes, result: 0 })
        }
        Call::Times { into } => {
            let Times { user_ns, system_ns, stat, .. } = times(caller, false, source).ok()?;
            let own = [user_ns / TICK_NS, system_ns / TICK_NS];
            let ticks = [own, [stat[CHILDREN_USER], stat[CHILDREN_SYSTEM]]].concat();
            // Counted from any fixed moment, and hosts agree only on the calendar.
            let result = (std::time::UNIX_EPOCH.elapsed().ok()?.as_nanos() as u64 / TICK_NS) as i64
                & i64::from(i32::MAX);
            let bytes = if into == 0 { Vec::new() } else { bytes(&ticks) };
            let kind = stream_of(caller, &[b't', (into == 0).into()]);
            Some(Reading { kind, into, bytes, result })
        }
        Call::FreeSpace { name, into } => {
            let spelling = caller.spelling(name).ok()?;
            let file = match caller.resolve(name, &spelling).ok()?? {
                _ if name.address == 0 => caller.file(name.directory).ok()?.into(),
                route if route.is_whole && !spelling.as_os_str().is_empty() => {
                    rustix::fs::open(route.path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
                        .ok()?
                }
                _ => return None,
            };
            let kind =
                stream_of(caller, &[b"space ", spelling.as_os_str().as_encoded_bytes()].concat());
            Some(Reading { kind, into, bytes: Caller::file_system(file).ok()?, result: 0 })
        }
        _ => None,
    }
}

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

/// Places in `stat`, after the command's name.
const MINOR_FAULTS: usize = 7;
const MAJOR_FAULTS: usize = 9;
const SYSTEM: usize = 12;
const CHILDREN_USER: usize = 13;
const CHILDREN_SYSTEM: usize = 14;

struct Times {
    user_ns: u64,
    system_ns: u64,
    stat: [u64; CHILDREN_SYSTEM + 1],
    status: [u64; 3],
}

fn times(caller: Caller, is_of_the_thread: bool, source: &mut Source) -> io::Result<Times> {
    let keys = [
        "Tgid",
        "NStgid",
        "NSpid",
        "VmHWM",
        "voluntary_ctxt_switches",
        "nonvoluntary_ctxt_switches",
    ];
    let [process, known_process, known_thread, status @ ..] = caller.status(keys)?;
    let entry = if is_of_the_thread { &format!("task/{}/stat", caller.id()) } else { "stat" };
    let text = caller.text(entry)?;
    let mut words = text.rsplit(") ").next().unwrap_or_default().split(' ');
    let stat: [u64; _] =
        std::array::from_fn(|_| words.next().and_then(|word| word.parse().ok()).unwrap_or(0));
    let (id, total_ns) = match is_of_the_thread {
        true => {
            let text = caller.text("schedstat")?;
            let first = text.split(' ').next().and_then(|word| word.parse().ok());
            (known_thread, first.unwrap_or(0))
        }
        false => {
            let time = clock_gettime(clock_getcpuclockid(Pid::from_raw(process as i32))?)?;
            (known_process, std::time::Duration::from(time).as_nanos() as u64)
        }
    };
    let key = stream_of(caller, format!("{id} {is_of_the_thread}").as_bytes());
    let total_ns = source.steady_time(key, total_ns);
    let system_ns = source.steady_time(key ^ 1, stat[SYSTEM] * TICK_NS);
    // A tick of the system's time comes all at once, and the user's must not go back for it.
    let user_ns = source.at_least(key ^ 2, total_ns.saturating_sub(system_ns));
    Ok(Times { user_ns, system_ns, stat, status })
}
