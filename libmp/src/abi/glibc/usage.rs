//! `getrusage`, for programs that time each of their routines by it, as Fortran's `cpu_time` does. The
//! executor answers the real call so that a replay gets the same, and that takes a hundred times as long.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use libc::{CLOCK_PROCESS_CPUTIME_ID, RUSAGE_SELF, rusage, timeval};

use super::{clocks, next, stand_ins};
use crate::mpi::runtime;

/// The first calls are all real. After those, one is in each stretch of processor time.
const BURST: i64 = 200;
const STRETCH_NS: i64 = 20_000_000;
const MILLION: i64 = 1_000_000;

struct Readings {
    real_calls: i64,
    /// What the last real call gave, and the processor time by the logged clock then.
    last: Option<(rusage, i64)>,
    /// The user time that was told last, which must never go back.
    told_us: i64,
}

/// Between real calls, the time that has been used counts as the user's, and the other fields stand still.
fn read(
    usage: &mut rusage,
    readings: &mut Readings,
    real: impl FnOnce(&mut rusage) -> c_int,
) -> c_int {
    let now_ns =
        (readings.real_calls >= BURST).then(|| clocks::read(CLOCK_PROCESS_CPUTIME_ID)).flatten();
    let mut since_us = 0;
    match (readings.last, now_ns) {
        (Some((last, then_ns)), Some(now_ns)) if now_ns - then_ns < STRETCH_NS => {
            (*usage, since_us) = (last, (now_ns - then_ns) / 1000);
        }
        _ if real(usage) != 0 => return -1,
        _ => {
            readings.real_calls += 1;
            readings.last = now_ns.map(|now_ns| (*usage, now_ns));
        }
    }
    let user_us = usage.ru_utime.tv_sec * MILLION + usage.ru_utime.tv_usec + since_us;
    readings.told_us = readings.told_us.max(user_us);
    usage.ru_utime =
        timeval { tv_sec: readings.told_us / MILLION, tv_usec: readings.told_us % MILLION };
    0
}

stand_ins! {
    [getrusage](who: c_int, usage: *mut rusage) -> c_int, |real| {
        static READINGS: Mutex<Readings> = Mutex::new(Readings { real_calls: 0, last: None, told_us: 0 });
        // The lock is held already only if this is a signal handler.
        let readings = (who == RUSAGE_SELF && runtime::is_logged_thread()).then(|| READINGS.try_lock().ok());
        match (readings.flatten(), usage.as_mut()) {
            (Some(mut readings), Some(usage)) => read(usage, &mut readings, |usage| real(who, usage)),
            _ => real(who, usage),
        }
    };
}
