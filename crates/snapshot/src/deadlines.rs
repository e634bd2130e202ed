//! A thread that waits until a time on a clock of its host's own would, on another host or after a
//! reboot, wait for the difference in their uptimes. So the image keeps the time that is left.

use libc::user_regs_struct;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::tracee::Tracee;
use crate::{Error, ProcessTree};

const BILLION: i64 = 1_000_000_000;
const UPTIME_CLOCKS: [i32; 2] = [libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clocks {
    pub calendar_ns: i64,
    /// Without the time that the host was suspended, and with it.
    pub uptimes_ns: [i64; 2],
}

impl Clocks {
    pub fn now() -> Self {
        let read = |clock| {
            let time = clock_gettime(clock);
            nanoseconds([time.tv_sec, time.tv_nsec])
        };
        Self {
            calendar_ns: read(ClockId::Realtime),
            uptimes_ns: [ClockId::Monotonic, ClockId::Boottime].map(read),
        }
    }

    /// As a process sees them, which may have a time namespace.
    pub fn of(tracee: Tracee, tree: &mut ProcessTree) -> Result<Self, Error> {
        let mut clocks = Self::now();
        for (uptime_ns, clock) in clocks.uptimes_ns.iter_mut().zip(UPTIME_CLOCKS) {
            *uptime_ns =
                nanoseconds(tracee.ask(tree, libc::SYS_clock_gettime, &[clock as u64], 1)?);
        }
        Ok(clocks)
    }
}

/// One that is centuries away stands for "never".
fn nanoseconds([seconds, nanoseconds]: [i64; 2]) -> i64 {
    seconds.saturating_mul(BILLION).saturating_add(nanoseconds)
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deadline {
    /// Of the `timespec` that the call reads.
    address: u64,
    counts_suspension: bool,
    left_ns: i64,
}

impl Deadline {
    /// `registers` are those of an interrupted system call.
    pub fn of(
        tracee: Tracee,
        registers: &user_regs_struct,
        now: &Clocks,
    ) -> Result<Option<Self>, Error> {
        let (first, second) = (registers.rdi as i32, registers.rsi as i32);
        let (clock, address) = match registers.orig_rax as i64 {
            libc::SYS_clock_nanosleep if second & libc::TIMER_ABSTIME != 0 => {
                (first, registers.rdx)
            }
            libc::SYS_futex if second & !libc::FUTEX_PRIVATE_FLAG == libc::FUTEX_WAIT_BITSET => {
                (libc::CLOCK_MONOTONIC, registers.r10)
            }
            _ => return Ok(None),
        };
        if address == 0 || !UPTIME_CLOCKS.contains(&clock) {
            return Ok(None);
        }
        let (at_ns, counts_suspension) =
            (nanoseconds(tracee.read(address)?), clock == libc::CLOCK_BOOTTIME);
        let left_ns = at_ns.saturating_sub(now.uptimes_ns[usize::from(counts_suspension)]).max(0);
        Ok((at_ns < i64::MAX).then_some(Self { address, counts_suspension, left_ns }))
    }

    pub fn renew(&self, tracee: Tracee, now: &Clocks) -> Result<(), Error> {
        let at_ns =
            now.uptimes_ns[usize::from(self.counts_suspension)].saturating_add(self.left_ns);
        tracee.write(self.address, bytemuck::bytes_of(&[at_ns / BILLION, at_ns % BILLION]))
    }
}
