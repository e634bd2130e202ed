//! How libmp stands in for functions of libc, and those of clocks and deadlines.

pub mod clocks;
mod ids;
mod load;
pub mod other_mpis;
mod usage;

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use libc::{CLOCK_MONOTONIC, CLOCK_REALTIME, clockid_t, timespec};

const BILLION: i64 = 1_000_000_000;
const TIME_UTC: c_int = 1;

/// Calls libc's own function of this name.
macro_rules! next {
    ($name:ident($($argument:expr),*): fn($($type:ty),*)) => {
        next!($name($($argument),*): fn($($type),*) -> c_int)
    };
    ($name:ident($($argument:expr),*): fn($($type:ty),*) -> $result:ty) => {{
        static FOUND: std::sync::atomic::AtomicPtr<c_void> = std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
        let address = $crate::abi::glibc::find(&FOUND, concat!(stringify!($name), "\0"));
        std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> $result>(address)($($argument),*)
    }};
}
use next;

/// Each line has the names of one function, and what is done in its place, given the real one.
macro_rules! stand_ins {
    ($([$($name:ident)+] $parameters:tt -> $result:ty, |$real:ident| $body:expr;)*) => {
        $($(stand_ins!(@one $name $parameters -> $result, |$real| $body);)+)*
    };
    (@one $name:ident($($parameter:ident: $type:ty),*) -> $result:ty, |$real:ident| $body:expr) => {
        #[cfg_attr(cmde_exports, unsafe(no_mangle))]
        #[allow(dead_code)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> $result {
            // SAFETY: that is its type, and the arguments are the caller's.
            unsafe {
                let $real = |$($parameter),*| next!($name($($parameter),*): fn($($type),*) -> $result);
                $body
            }
        }
    };
}
use stand_ins;

mod errno {
    pub fn get() -> i32 {
        // SAFETY: it is this thread's own.
        unsafe { *libc::__errno_location() }
    }

    pub fn set(number: i32) {
        // SAFETY: it is this thread's own.
        unsafe { *libc::__errno_location() = number };
    }
}

fn find(found: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    if found.load(Relaxed).is_null() {
        let name = CStr::from_bytes_with_nul(name.as_bytes()).expect("`next!` adds the zero");
        // SAFETY: the strings end in zero.
        let address = unsafe {
            match name.to_bytes() {
                // Without a version, older loaders give one from before 2003.
                b"pthread_cond_timedwait" => {
                    libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), c"GLIBC_2.3.2".as_ptr())
                }
                b"pthread_setaffinity_np"
                | b"pthread_getaffinity_np"
                | b"sched_setaffinity"
                | b"sched_getaffinity" => {
                    libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), c"GLIBC_2.3.4".as_ptr())
                }
                _ => libc::dlsym(libc::RTLD_NEXT, name.as_ptr()),
            }
        };
        assert!(!address.is_null(), "libc has no {name:?}");
        found.store(address, Relaxed);
    }
    found.load(Relaxed)
}

unsafe fn libc_clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    // SAFETY: that is its type, and the caller vouches for the pointer.
    unsafe { next!(clock_gettime(clock, time): fn(clockid_t, *mut timespec)) }
}

/// This host's clock, in nanoseconds.
fn host_clock(clock: clockid_t) -> Option<i64> {
    let mut time = timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    (unsafe { libc_clock_gettime(clock, &mut time) } == 0)
        .then(|| time.tv_sec * BILLION + time.tv_nsec)
}

fn calendar() -> i64 {
    clocks::read(CLOCK_REALTIME).or_else(|| host_clock(CLOCK_REALTIME)).unwrap_or(0)
}

#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    // SAFETY: the caller gives a place for the result.
    unsafe {
        let Some(now) = clocks::read(clock) else { return libc_clock_gettime(clock, time) };
        time.write(timespec { tv_sec: now / BILLION, tv_nsec: now % BILLION });
    }
    0
}

#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
extern "C" fn gettimeofday(
    time: Option<&mut libc::timeval>,
    zone: Option<&mut [c_int; 2]>,
) -> c_int {
    if let Some(time) = time {
        let now = calendar();
        *time = libc::timeval { tv_sec: now / BILLION, tv_usec: now % BILLION / 1000 };
    }
    if let Some(zone) = zone {
        *zone = [0; 2];
    }
    0
}

#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
extern "C" fn time(place: Option<&mut libc::time_t>) -> libc::time_t {
    let now = calendar() / BILLION;
    if let Some(place) = place {
        *place = now;
    }
    now
}

#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
extern "C" fn clock() -> libc::clock_t {
    clocks::read(libc::CLOCK_PROCESS_CPUTIME_ID).map_or(-1, |used| used / 1000)
}

/// The deadline on this host's clock. One that is malformed or beyond reach is left as it is.
fn translate(clock: clockid_t, deadline: &timespec) -> timespec {
    let nanoseconds =
        deadline.tv_sec.checked_mul(BILLION).and_then(|whole| whole.checked_add(deadline.tv_nsec));
    match nanoseconds.and_then(|nanoseconds| nanoseconds.checked_add(clocks::deadline_shift(clock)))
    {
        Some(shifted) if (0..BILLION).contains(&deadline.tv_nsec) => {
            timespec { tv_sec: shifted.max(0) / BILLION, tv_nsec: shifted.max(0) % BILLION }
        }
        _ => *deadline,
    }
}

/// A condition variable hides which clock it uses, but no machine has been up for thirty years.
fn clock_of(deadline: &timespec) -> clockid_t {
    if deadline.tv_sec > BILLION { CLOCK_REALTIME } else { CLOCK_MONOTONIC }
}

macro_rules! waits {
    ($($name:ident($($parameter:ident: $type:ty),*; $deadline:ident) on $clock:expr;)*) => {$(
        #[cfg_attr(cmde_exports, unsafe(no_mangle))]
        #[allow(dead_code)]
        unsafe extern "C" fn $name($($parameter: $type,)* $deadline: Option<&timespec>) -> c_int {
            let translated = $deadline.map(|$deadline| translate($clock, $deadline));
            // SAFETY: that is its type, and the arguments are the caller's.
            unsafe { next!($name($($parameter,)* translated.as_ref()): fn($($type,)* Option<&timespec>)) }
        }
    )*};
}

waits! {
    pthread_cond_timedwait(condition: *mut c_void, mutex: *mut c_void; deadline) on clock_of(deadline);
    pthread_cond_clockwait(condition: *mut c_void, mutex: *mut c_void, clock: clockid_t; deadline) on clock;
    pthread_mutex_timedlock(mutex: *mut c_void; deadline) on CLOCK_REALTIME;
    pthread_mutex_clocklock(mutex: *mut c_void, clock: clockid_t; deadline) on clock;
    sem_timedwait(semaphore: *mut c_void; deadline) on CLOCK_REALTIME;
    sem_clockwait(semaphore: *mut c_void, clock: clockid_t; deadline) on clock;
}

stand_ins! {
    [timespec_get](time: *mut timespec, base: c_int) -> c_int, |real| match base {
        TIME_UTC => clock_gettime(CLOCK_REALTIME, time) + TIME_UTC,
        _ => real(time, base),
    };
    [clock_nanosleep](clock: clockid_t, flags: c_int, time: *const timespec, left: *mut timespec) -> c_int, |real| {
        let deadline = time.as_ref().filter(|_| flags & libc::TIMER_ABSTIME != 0);
        let translated = deadline.map(|deadline| translate(clock, deadline));
        real(clock, flags, translated.as_ref().map_or(time, std::ptr::from_ref), left)
    };
}
