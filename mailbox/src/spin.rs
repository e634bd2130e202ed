//! How a rank waits for a neighbour on its own executor before it sleeps.

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// A few round trips of a small message. After it, the core is offered to others at each look.
const BUSY_CYCLES: u64 = 5_000;
/// Longer than neighbours in a balanced loop are usually apart.
const BRIEF_CYCLES: u64 = 1_000_000;
/// Outlasts a batch of logging on the neighbour's core. A core that went idle would draw the
/// neighbour over to it, and then the two would share one.
const LONG_CYCLES: u64 = 20_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spin {
    /// There are more ranks than cores.
    Never,
    /// Until someone else wants the core: the executor cannot know who else is on the host.
    Briefly,
    /// The whole job is here. If it takes every core, each rank has a `home`: the nth that it may use.
    Long { home: Option<u32> },
}

impl Spin {
    pub(crate) fn to_word(self) -> u32 {
        match self {
            Spin::Never => 0,
            Spin::Briefly => 1,
            Spin::Long { home } => home.map_or(2, |home| home + 3),
        }
    }

    pub(crate) fn from_word(word: u32) -> Self {
        match word {
            0 => Spin::Never,
            1 => Spin::Briefly,
            _ => Spin::Long { home: word.checked_sub(3) },
        }
    }

    /// Returns whether `is_ready` came true.
    #[inline]
    pub(crate) fn until(self, is_ready: impl Fn() -> bool) -> bool {
        let (limit, mut home) = match self {
            Spin::Never => return false,
            Spin::Briefly => (BRIEF_CYCLES, None),
            Spin::Long { home } => (LONG_CYCLES, home),
        };
        let began = cycles();
        while !is_ready() {
            let waited = cycles().wrapping_sub(began);
            if waited < BUSY_CYCLES {
                std::hint::spin_loop();
            } else if waited > limit {
                return false;
            } else if is_core_wanted() {
                if self == Spin::Briefly {
                    return false;
                }
                home.take().and_then(go_home);
            }
        }
        true
    }
}

/// Offers the core, and says whether anyone took it.
fn is_core_wanted() -> bool {
    let before = cycles();
    std::thread::yield_now();
    cycles().wrapping_sub(before) > 2 * BUSY_CYCLES
}

/// Moves this thread without binding it. A binding would show: libraries size their thread pools
/// by it, and could do so differently in a replay.
fn go_home(home: u32) -> Option<()> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).ok()?;
    let core =
        (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).nth(home as usize)?;
    if sched_getcpu().ok()? != core {
        let mut only = CpuSet::new();
        only.set(core).and_then(|()| sched_setaffinity(this_thread, &only)).ok()?;
        sched_setaffinity(this_thread, &allowed).ok()?;
    }
    Some(())
}

#[inline]
fn cycles() -> u64 {
    // SAFETY: every x86-64 processor has the instruction. libc's clocks would be logged.
    unsafe { std::arch::x86_64::_rdtsc() }
}
