//! How a rank waits for a neighbour on its own executor before it sleeps, and where it wakes.

// libmp interposes libc's affinity calls, at a cost of three system calls each.
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// These looks last a few round trips of a small message. Each later look offers the core to others.
const BUSY_LOOKS: u32 = 100;
/// A look at sockets is a system call, and lasts as long as many others.
const BUSY_LOOKS_AT_SOCKETS: u32 = 4;
/// If a yield lasts longer than this, another thread has had the core.
const TAKEN_CYCLES: u64 = 10_000;
/// How often a rank that may not spin yields before it sleeps. The rank that it waits for is often
/// next in line for this core, and then needs to wake no one.
const TURNS_GIVEN: u32 = 3;
/// A brief spin lasts longer than neighbours in a balanced loop are usually apart.
const BRIEF_CYCLES: u64 = 1_000_000;
/// A long spin outlasts a batch of logging on the neighbour's core. A core that went idle would draw
/// the neighbour over to it, and then the two would share one. A rank with direct paths
/// spins as long, since it is slow to wake.
const LONG_CYCLES: u64 = 20_000_000;
const SHORTEST_SLICE_NS: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spin {
    /// There are more ranks than cores.
    Never,
    /// The executor cannot know who else is on the host.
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

    /// Returns whether `is_ready` came true before others had taken the core more than `turns` times.
    #[inline]
    pub(crate) fn until(
        self,
        turns: u32,
        has_sockets: bool,
        mut is_ready: impl FnMut() -> bool,
    ) -> bool {
        let limit = match self {
            Spin::Never => {
                return (0..TURNS_GIVEN).any(|_| {
                    std::thread::yield_now();
                    is_ready()
                });
            }
            Spin::Briefly if !has_sockets => BRIEF_CYCLES,
            Spin::Briefly | Spin::Long { .. } => LONG_CYCLES,
        };
        let is_ready_soon = |_| {
            std::hint::spin_loop();
            is_ready()
        };
        if (0..if has_sockets { BUSY_LOOKS_AT_SOCKETS } else { BUSY_LOOKS }).any(is_ready_soon) {
            return true;
        }
        let (began, mut taken) = (cycles(), 0);
        while !is_ready() {
            // A rank whose core is wanted must sleep: Linux gives a thread that yields its fair share.
            taken += u32::from(is_core_wanted());
            if cycles().wrapping_sub(began) > limit || taken > turns {
                return false;
            }
        }
        true
    }

    pub(crate) fn home(self) -> Option<u32> {
        if let Spin::Long { home } = self { home } else { None }
    }
}

/// For a rank whose every message passes through daemons. One that wakes on the rank's core would
/// otherwise wait out the rank's time slice, while the neighbour waits for the message. Linux before 6.12
/// takes no notice, and a refusal costs only speed.
pub(crate) fn give_way_sooner() {
    // SAFETY: all zeros are valid attributes. The first call fills in no more than their size, and the
    // second reads them.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SHORTEST_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Offers the core, and says whether anyone took it.
fn is_core_wanted() -> bool {
    let before = cycles();
    std::thread::yield_now();
    cycles().wrapping_sub(before) > TAKEN_CYCLES
}

/// Keeps this thread on its home core. The binding must end before the program runs again: libraries
/// size their thread pools by it, and could do so differently in a replay.
pub(crate) struct Binding {
    allowed: CpuSet,
    only: CpuSet,
}

impl Binding {
    pub fn to(home: u32) -> Option<Self> {
        let (allowed, mut only) = (sched_getaffinity(None).ok()?, CpuSet::new());
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        only.set(cores.nth(home as usize)?);
        sched_setaffinity(None, &only).ok().map(|()| Self { allowed, only })
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        // An affinity that someone else has set meanwhile stands.
        if sched_getaffinity(None) == Ok(self.only) {
            let _ = sched_setaffinity(None, &self.allowed);
        }
    }
}

#[inline]
pub(crate) fn cycles() -> u64 {
    // SAFETY: every x86-64 processor has the instruction. libc's clocks would be logged.
    unsafe { std::arch::x86_64::_rdtsc() }
}
