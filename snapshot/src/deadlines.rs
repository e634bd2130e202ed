//! A thread that waits until a time on a clock of its host's own would, on another host or after a
//! reboot, wait for the difference in their uptimes. So the image keeps the time that is left.

use libc::user_regs_struct;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::tracee::Tracee;

const BILLION: i128 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deadline {
    /// Of the `timespec` that the call reads.
    address: u64,
    counts_suspension: bool,
    left_ns: u64,
}

fn now_ns(counts_suspension: bool) -> i128 {
    let now = clock_gettime(if counts_suspension { ClockId::Boottime } else { ClockId::Monotonic });
    i128::from(now.tv_sec) * BILLION + i128::from(now.tv_nsec)
}

impl Deadline {
    /// `registers` are about to make a system call again.
    pub fn of(tracee: Tracee, registers: &user_regs_struct) -> Result<Option<Self>, Error> {
        let (first, second) = (registers.rdi as i32, registers.rsi as i32);
        let (clock, address) = match registers.rax as i64 {
            libc::SYS_clock_nanosleep if second & libc::TIMER_ABSTIME != 0 => {
                (first, registers.rdx)
            }
            libc::SYS_futex if second & !libc::FUTEX_PRIVATE_FLAG == libc::FUTEX_WAIT_BITSET => {
                (libc::CLOCK_MONOTONIC, registers.r10)
            }
            _ => return Ok(None),
        };
        if address == 0 || !matches!(clock, libc::CLOCK_MONOTONIC | libc::CLOCK_BOOTTIME) {
            return Ok(None);
        }
        let [seconds, nanoseconds] = tracee.read::<[i64; 2]>(address)?.map(i128::from);
        let counts_suspension = clock == libc::CLOCK_BOOTTIME;
        let left_ns = (seconds * BILLION + nanoseconds - now_ns(counts_suspension)).max(0);
        // One that is centuries away stands for "never".
        Ok(u64::try_from(left_ns).ok().map(|left_ns| Self { address, counts_suspension, left_ns }))
    }

    pub fn renew(&self, tracee: Tracee) -> Result<(), Error> {
        let at_ns = now_ns(self.counts_suspension) + i128::from(self.left_ns);
        tracee.write(
            self.address,
            bytemuck::bytes_of(&[(at_ns / BILLION) as i64, (at_ns % BILLION) as i64]),
        )
    }
}
