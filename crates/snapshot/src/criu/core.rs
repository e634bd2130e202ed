//! A thread as CRIU has it, and with the leader its process.

use nix::unistd::{Pid, getegid, geteuid};

use super::message::{Message, numbers};
use crate::description::{Backing, Program, SignalInfo, Thread, Timer};
use crate::interrupted::is_to_be_made_again;
use crate::restore::{KEPT_LIMITS, rearmed};
use crate::tracee::{SYSCALL_INSTRUCTION, registers_from_words, registers_to_words};
use crate::{limits, procfs};

const X86_64: u64 = 1;
const ALIVE: u64 = 1;
/// The components of the extended state: their numbers, their fields and the size of their words.
const COMPONENTS: [(u32, u32, usize); 5] = [(2, 2, 4), (5, 5, 8), (6, 6, 8), (7, 7, 8), (9, 8, 4)];

fn words(bytes: &[u8], size: usize) -> impl Iterator<Item = u64> {
    bytes
        .chunks(size)
        .map(|word| word.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

fn queue(signals: &[SignalInfo]) -> Message {
    Message::default()
        .parts(1, signals.iter().map(|info| Message::default().text(1, bytemuck::cast_slice(info))))
}

pub fn core(program: &Program, thread: &Thread, is_leader: bool) -> Message {
    let core = numbers([X86_64]).part(2, processor_state(thread));
    if is_leader { core.part(3, task(program, thread)) } else { core }
        .part(5, kernel_state(program, thread))
}

fn processor_state(thread: &Thread) -> Message {
    let mut registers = registers_from_words(thread.registers);
    if is_to_be_made_again(&registers) {
        (registers.rax, registers.rip) =
            (registers.orig_rax, registers.rip - SYSCALL_INSTRUCTION.len() as u64);
    }
    let legacy = |range: std::ops::Range<usize>, size| {
        words(thread.extended_state.legacy.get(range).unwrap_or_default(), size)
    };
    let mut extended = Message::default();
    let mut in_use = 0b11;
    for (number, field, size) in COMPONENTS {
        let components = &thread.extended_state.components;
        if let Some((_, bytes)) = components.iter().find(|(known, _)| *known == number) {
            (extended, in_use) = (extended.list(field, words(bytes, size)), in_use | 1 << number);
        }
    }
    let floats = numbers(legacy(0..8, 2).chain(legacy(8..24, 8)).chain(legacy(24..32, 4)))
        .list(9, legacy(32..160, 4))
        .list(10, legacy(160..416, 4))
        .part(13, extended.number(1, in_use));
    // The three segments of thread-local storage that a 64-bit program leaves unused.
    let segments = (12..15).map(|number| numbers([number, 0, 0, 0, 0, 0, 1, 0, 1, 0]));
    numbers([thread.tid_address])
        .part(2, numbers(registers_to_words(registers)))
        .part(3, floats)
        .parts(4, segments)
}

fn task(program: &Program, leader: &Thread) -> Message {
    let interval_timers = (1..).zip(program.interval_timers);
    let timers = interval_timers.fold(Message::default(), |timers, (field, times)| {
        timers.part(field, numbers(rearmed(times)))
    });
    let posix_timers = program.timers.iter().map(|timer| {
        let Timer { id, clock, signal, notify, value, .. } = *timer;
        let event = [id as u64, u64::from(clock as u32), signal as u64, notify as u64, value, 0];
        let thread = program.threads.get(timer.thread).filter(|_| notify == libc::SIGEV_THREAD_ID);
        let entry = numbers(event.into_iter().chain(timer.times));
        entry.list(11, thread.map(|thread| thread.id as u64))
    });
    let limit = |(resource, &soft): (u32, &u64)| {
        let here = limits::both(Pid::this(), resource).unwrap_or([soft; 2]);
        let soft = if KEPT_LIMITS.contains(&resource) { soft.min(here[1]) } else { here[0] };
        numbers([soft, here[1]])
    };
    numbers([ALIVE, 0, program.personality.into(), 0, leader.blocked_signals])
        .text(6, &leader.name)
        .part(7, timers.parts(4, posix_timers))
        .part(8, Message::default().parts(1, (0..).zip(&program.limits).map(limit)))
        .part(10, queue(&program.pending_signals))
        .parts(15, signal_actions(program).map(numbers))
        .number(18, program.adopts_orphans.into())
}

/// CRIU brings its own vdso. An action whose restorer cmde has put in that gets libc's again, if
/// another action shows it, and interrupts calls as the program had asked.
fn signal_actions(program: &Program) -> impl Iterator<Item = [u64; 4]> {
    let is_ours = |restorer: u64| {
        let region = program.regions.iter().find(|region| region.range.contains(&restorer));
        region.is_some_and(|region| matches!(region.backing, Backing::Kernel(_)))
    };
    let actions = program.signal_actions.iter().map(|(_, action)| *action);
    let mut restorers = actions.clone().map(|action| action[2]);
    let libcs = restorers.find(|&restorer| restorer != 0 && !is_ours(restorer));
    actions.map(move |action @ [handler, flags, restorer, mask]| match libcs {
        Some(libcs) if is_ours(restorer) => {
            [handler, flags & !(libc::SA_RESTART as u64), libcs, mask]
        }
        _ => action,
    })
}

fn kernel_state(program: &Program, thread: &Thread) -> Message {
    let [base, flags, size] = thread.signal_stack;
    let [address, len, signature] = thread.rseq;
    numbers(thread.robust_list)
        .signed(3, 0)
        .number(4, 0)
        .number(6, thread.blocked_signals)
        .part(7, numbers([base, size, u64::from(flags as u32 & !(libc::SS_ONSTACK as u32))]))
        .part(9, queue(&thread.pending_signals))
        .part(10, credentials().number(18, program.gains_no_privileges.into()))
        .text(13, &thread.name)
        .parts(15, (address != 0).then(|| numbers([address, len, signature])))
}

/// Those of the user who exports it.
fn credentials() -> Message {
    let status = procfs::text(Pid::this(), "status").unwrap_or_default();
    let halves = |key| {
        procfs::field(&status, key, 16).map_or([0; 2], |set| [set & u64::from(u32::MAX), set >> 32])
    };
    let ids =
        numbers([geteuid().as_raw(), getegid().as_raw()].repeat(4).into_iter().map(u64::from));
    let sets = (9..).zip(["CapInh", "CapPrm", "CapEff", "CapBnd"]);
    let groups = procfs::value(&status, "Groups").unwrap_or("");
    let groups = groups.split_whitespace().filter_map(|group| group.parse().ok());
    sets.fold(ids, |credentials, (field, key)| credentials.list(field, halves(key)))
        .number(13, 0)
        .list(14, groups)
}
