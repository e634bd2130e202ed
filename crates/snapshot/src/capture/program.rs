//! What the kernel knows of a stopped process and its threads.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

use super::files::Inventory;
use super::memory::{self, Source};
use crate::deadlines::{Clocks, Deadline};
use crate::description::{LIMITS, Program, SignalInfo, TIMER_IDS, Thread, Timer, signal_number};
use crate::extended_state::{ExtendedState, GET_PERMISSIONS, TILES};
use crate::freeze::Frozen;
use crate::interrupted::is_to_be_made_again;
use crate::tracee::{self, Tracee};
use crate::vdso::Vdso;
use crate::{Context, Error, ProcessTree, limits, procfs, unsupported};

/// A function of the vdso has a hundred instructions, and starts over if the clock ticks meanwhile.
const VDSO_STEPS: usize = 1_000;
const TRAP: u64 = 1 << (libc::SIGTRAP - 1);

impl Frozen<'_> {
    /// All but its signal actions, which are read from the copy.
    pub(super) fn describe_program(
        &mut self,
        pid: Pid,
        status: &str,
        inventory: &mut Inventory,
        clocks: &mut Option<Clocks>,
    ) -> Result<(Program, Tracee, Vec<Source>), Error> {
        if procfs::field(status, "Seccomp_filters", 10).ok() > self.tree.filters {
            return unsupported("it has set a seccomp filter");
        }
        let directory = std::fs::metadata(format!("/proc/{pid}/cwd"));
        if directory.doing("examining its directory")?.nlink() == 0 {
            return unsupported("its directory has been removed");
        }
        let areas = memory::areas(pid, inventory.foreseen.remove(&pid))?;
        let code = areas.iter().filter(|area| area.protection & libc::PROT_EXEC != 0);
        let libraries: HashSet<_> = code.map(|area| area.file).collect();
        let vdso = Vdso::of(pid, &areas)?;
        let leader = Tracee { tid: pid, gadget: vdso.gadget };
        let classified = areas.into_iter().map(|area| {
            let is_of_a_library = libraries.contains(&area.file);
            inventory.region(self.tree, leader, area, is_of_a_library)
        });
        let (regions, sources): (Vec<_>, Vec<_>) = classified.collect::<Result<_, _>>()?;

        let own: Vec<usize> =
            (0..self.threads.len()).filter(|&index| self.threads[index].process == pid).collect();
        own.iter().try_for_each(|&index| self.leave_vdso(index, &vdso))?;
        let now = match *clocks {
            Some(now) => now,
            None => *clocks.insert(Clocks::of(leader, self.tree)?),
        };
        let threads = own.iter().map(|&index| self.describe_thread(index, vdso.gadget, &now));
        let mut threads = threads.collect::<Result<Vec<_>, _>>()?;
        let tree = &mut *self.tree;
        note_tiles(tree, leader, &mut threads)?;
        let heap_end = leader.call(tree, "finding the heap's end", libc::SYS_brk, &[0])?;
        let mut option =
            |option: i32| leader.ask::<i32>(tree, libc::SYS_prctl, &[option as u64], 1);
        let mut program = Program {
            parent_death_signal: option(libc::PR_GET_PDEATHSIG)?,
            adopts_orphans: option(libc::PR_GET_CHILD_SUBREAPER)? != 0,
            executable: procfs::link(pid, "exe")?,
            directory: procfs::link(pid, "cwd")?,
            umask: procfs::field(status, "Umask", 8)? as u32,
            personality: leader.call(
                tree,
                "asking for its personality",
                libc::SYS_personality,
                &[u32::MAX.into()],
            )? as u32,
            gains_no_privileges: procfs::value(status, "NoNewPrivs") == Some("1"),
            limits: (0..LIMITS)
                .map(|resource| limits::both(pid, resource).map(|[soft, _]| soft))
                .collect::<Result<_, _>>()
                .doing("reading its limits")?,
            bounds: procfs::bounds(pid, heap_end)?,
            auxv: procfs::bytes(pid, "auxv")?,
            signal_actions: Vec::new(),
            pending_signals: Vec::new(),
            interval_timers: [[0; 4]; 3],
            timers: Vec::new(),
            regions,
            vdso: vdso.text,
            threads,
        };
        let tids: Vec<Pid> = own.iter().map(|&index| self.threads[index].tid).collect();
        read_signals_and_timers(self.tree, leader, &tids, &mut program)?;
        Ok((program, leader, sources.into_iter().flatten().collect()))
    }

    /// Under another kernel, only the vdso's entry points work.
    fn leave_vdso(&mut self, index: usize, vdso: &Vdso) -> Result<(), Error> {
        let thread = &mut self.threads[index];
        let tracee = Tracee::bare(thread.tid);
        let (saved, _) = thread.take_over()?;
        if !crate::vdso::kernels_part(&vdso.range).contains(&saved.rip) {
            return Ok(());
        }
        // A step raises SIGTRAP, which would reset an action to ignore it and swallow one that waits.
        let status = procfs::text(tracee.tid, "status")?;
        let has_trap = |key| procfs::field(&status, key, 16).is_ok_and(|set| set & TRAP != 0);
        if ["SigIgn", "SigPnd", "ShdPnd"].into_iter().any(has_trap) {
            return Ok(());
        }
        tracee.set_registers(*saved)?;
        tracee.set_blocked_signals(!TRAP)?;
        for _ in 0..VDSO_STEPS {
            ptrace::step(tracee.tid, None).doing("stepping")?;
            let stop = libc::WSTOPSIG(self.tree.next_stop(tracee.tid)?);
            *saved = tracee.registers()?;
            if stop != libc::SIGTRAP {
                // A fault comes again by itself.
                if stop == libc::SIGSTOP {
                    let _ = nix::sys::signal::kill(tracee.tid, nix::sys::signal::SIGSTOP);
                }
                return Err(Error::NotNow("it has been stopped by a signal"));
            } else if !vdso.range.contains(&saved.rip) {
                break;
            }
        }
        tracee.set_blocked_signals(u64::MAX)
    }

    fn describe_thread(
        &mut self,
        index: usize,
        gadget: u64,
        now: &Clocks,
    ) -> Result<Thread, Error> {
        let stopped = &mut self.threads[index];
        let (pid, tracee) = (stopped.process, Tracee { tid: stopped.tid, gadget });
        let (registers, blocked_signals) = *stopped.take_over()?;
        let tree = &mut *self.tree;
        let registers = tree.restartable(tracee.tid, registers);
        let status = procfs::text(pid, &format!("task/{}/status", tracee.tid))?;
        let get_tid_address = [libc::PR_GET_TID_ADDRESS as u64];
        Ok(Thread {
            id: procfs::inner_id(&status, "NSpid")?,
            deadline: if is_to_be_made_again(&registers) {
                Deadline::of(tracee, &registers, now)?
            } else {
                None
            },
            name: procfs::thread_name(pid, tracee.tid)?,
            registers: tracee::registers_to_words(registers),
            extended_state: ExtendedState::parse(&tracee.extended_state()?),
            blocked_signals,
            pending_signals: Vec::new(),
            signal_stack: tracee.ask(tree, libc::SYS_sigaltstack, &[0], 1)?,
            tid_address: tracee.ask(tree, libc::SYS_prctl, &get_tid_address, 1)?,
            robust_list: tracee.robust_list()?,
            rseq: tracee.rseq()?,
        })
    }
}

/// Adds a process's permission for AMX to its first thread's state.
fn note_tiles(tree: &mut ProcessTree, leader: Tracee, threads: &mut [Thread]) -> Result<(), Error> {
    if threads.iter().any(|thread| thread.extended_state.has_data_in_tiles()) {
        return Err(Error::NotNow("it has data in AMX's tiles"));
    }
    // A kernel that does not know the request gives no permission either.
    let permitted =
        leader.ask::<u64>(tree, libc::SYS_arch_prctl, &[GET_PERMISSIONS], 1).unwrap_or(0);
    let first = threads.first_mut().filter(|_| permitted >> TILES & 1 == 1);
    first.into_iter().for_each(|first| first.extended_state.components.push((TILES, Vec::new())));
    Ok(())
}

/// A timer that runs out meanwhile must be found either running or as a signal, and not as both.
fn read_signals_and_timers(
    tree: &mut ProcessTree,
    leader: Tracee,
    tids: &[Pid],
    program: &mut Program,
) -> Result<(), Error> {
    let pending = || -> Result<Vec<Vec<SignalInfo>>, Error> {
        let own = tids.iter().map(|&tid| Tracee::bare(tid).pending_signals(false));
        own.chain([leader.pending_signals(true)]).collect()
    };
    let numbers =
        |lists: &[Vec<SignalInfo>]| lists.iter().flatten().map(signal_number).collect::<Vec<_>>();
    let mut before = pending()?;
    loop {
        for (which, timer) in (0..).zip(&mut program.interval_timers) {
            *timer = leader.ask(tree, libc::SYS_getitimer, &[which], 1)?;
        }
        program.timers = timers(tree, leader, tids)?;
        let after = pending()?;
        if numbers(&std::mem::replace(&mut before, after)) == numbers(&before) {
            break;
        }
    }
    if numbers(&before).iter().any(|signal| [libc::SIGSTOP, libc::SIGKILL].contains(signal)) {
        return Err(Error::NotNow("it is being stopped by a signal"));
    }
    program.pending_signals = before.pop().unwrap_or_default();
    for (thread, pending) in program.threads.iter_mut().zip(before) {
        thread.pending_signals = pending;
    }
    Ok(())
}

fn timers(tree: &mut ProcessTree, leader: Tracee, tids: &[Pid]) -> Result<Vec<Timer>, Error> {
    // From `ID: 0`, `signal: 14/0000000000000000`, `notify: signal/pid.77` and `ClockID: 1`.
    let parse = |entry: &str| {
        let (signal, value) = procfs::value(entry, "signal")?.split_once('/')?;
        let (manner, target) = procfs::value(entry, "notify")?.split_once('/')?;
        let thread = target
            .strip_prefix("tid.")
            .map(|tid| tids.iter().position(|known| known.to_string() == tid));
        let notify = match thread {
            Some(Some(_)) => libc::SIGEV_THREAD_ID,
            None if manner != "none" => libc::SIGEV_SIGNAL,
            _ => libc::SIGEV_NONE,
        };
        Some(Timer {
            id: entry.lines().next()?.trim().parse().ok()?,
            clock: procfs::value(entry, "ClockID")?.parse().ok()?,
            signal: signal.parse().ok()?,
            value: u64::from_str_radix(value, 16).ok()?,
            notify,
            thread: thread.flatten().unwrap_or(0),
            times: [0; 4],
        })
    };
    let listing = format!("\n{}", procfs::text(leader.tid, "timers")?);
    let timers: Option<Vec<Timer>> = listing.split("\nID:").skip(1).map(parse).collect();
    let mut timers = timers.ok_or(Errno::EINVAL).doing("parsing its timers")?;
    timers.sort_by_key(|timer| timer.id);
    for timer in &mut timers {
        // Below -8, a clock's number holds the id of a process or a thread.
        if timer.id >= TIMER_IDS || (timer.clock < -8 && !tree.setting.has_namespaces) {
            return unsupported("it has a POSIX timer that cannot be made again");
        }
        timer.times = leader.ask(tree, libc::SYS_timer_gettime, &[timer.id as u64], 1)?;
    }
    Ok(timers)
}

pub fn signal_actions(tree: &mut ProcessTree, copy: Tracee) -> Result<Vec<(i32, [u64; 4])>, Error> {
    let signals = (1..=64).filter(|&signal| signal != libc::SIGKILL && signal != libc::SIGSTOP);
    let mut action = |signal| copy.ask(tree, libc::SYS_rt_sigaction, &[signal as u64, 0, 8], 2);
    signals.map(|signal: i32| Ok((signal, action(signal)?))).collect()
}
