//! The clocks that a rank sees: replayed from the log, never going back, and with deadlines that
//! mean what the program meant.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use libc::{CLOCK_REALTIME, CLOCK_REALTIME_COARSE, CLOCK_TAI, CLOCK_THREAD_CPUTIME_ID};

use crate::engine::CLOCKS;
use crate::mpi::runtime;

/// The stream of `MPI_Wtime`. Those before it are Linux's clocks, by their ids.
const WTIME: usize = CLOCKS - 1;

struct Clock {
    latest: AtomicI64,
    /// Added to this host's clock, which may be behind the one that the rank came from.
    offset: AtomicI64,
    /// How far in the past the logged thread's last reading was, because it was replayed.
    lag: AtomicI64,
}

static STATE: [Clock; CLOCKS] = [const {
    Clock { latest: AtomicI64::new(0), offset: AtomicI64::new(0), lag: AtomicI64::new(0) }
}; CLOCKS];

fn stream(id: i32) -> Option<usize> {
    usize::try_from(id).ok().filter(|&stream| stream < WTIME)
}

/// Reads a clock, in nanoseconds. `None` for a clock that is left to libc.
pub fn read(id: i32) -> Option<i64> {
    let logged = runtime::is_logged_thread();
    let is_calendar = matches!(id, CLOCK_REALTIME | CLOCK_REALTIME_COARSE | CLOCK_TAI);
    if !logged && (is_calendar || id == CLOCK_THREAD_CPUTIME_ID) {
        return None;
    }
    read_stream(stream(id)?, id, logged, is_calendar)
}

fn read_stream(stream: usize, source: i32, logged: bool, is_calendar: bool) -> Option<i64> {
    let clock = &STATE[stream];
    let live = || {
        // Loaded first, so that only a clock that has truly gone back is seen to be behind.
        let (latest, offset) = (clock.latest.load(Relaxed), clock.offset.load(Relaxed));
        let host = super::host_clock(source)?;
        // The calendar stands still until it has caught up. An offset would leave it wrong for good.
        if host + offset < latest && !is_calendar {
            clock.offset.fetch_max(latest - host, Relaxed);
        }
        Some(latest.max(host + offset))
    };
    // Read inside the journal's turn, or an image could fall between the reading and its use.
    let replay = |determinant_log: &mut crate::engine::DeterminantLog| {
        let live = live()?;
        let reading = determinant_log.read_clock(stream, live);
        clock.lag.store(live - reading, Relaxed);
        Some(reading)
    };
    let reading = logged.then(|| runtime::with_journal(replay)).flatten().unwrap_or_else(live)?;
    clock.latest.fetch_max(reading, Relaxed);
    Some(reading)
}

/// Seconds since the first call. Taken from the calendar, which hosts agree on.
pub fn wtime() -> f64 {
    static ORIGIN: AtomicI64 = AtomicI64::new(0);
    let now = read_stream(WTIME, CLOCK_REALTIME, true, false).unwrap_or(0);
    let origin = ORIGIN.compare_exchange(0, now, Relaxed, Relaxed).err().unwrap_or(now);
    (now - origin) as f64 * 1e-9
}

/// What to add to a deadline that this thread worked out from its readings of a clock, to make it
/// one on this host's.
pub fn deadline_shift(id: i32) -> i64 {
    stream(id).map_or(0, |stream| {
        let lag = if runtime::is_logged_thread() { STATE[stream].lag.load(Relaxed) } else { 0 };
        lag - STATE[stream].offset.load(Relaxed)
    })
}
