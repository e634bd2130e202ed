//! The lock on the library, and how threads take turns with it.
//!
//! A thread that is blocked in a call keeps the lock, and waits for the mailbox on behalf of all. When another
//! thread wants the lock, it *gives way* and sleeps until it is *stirred*: by the end of a call, or by news.
//! Until two calls have overlapped, all this costs a call two loads.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cmde_mailbox::Bell;
use rustix::thread::futex;

use crate::sys::system::{self, this_thread};

/// Set in [`HOLDER`] by a thread that only logs a clock reading. A thread's name is an aligned address.
const READS_A_CLOCK: u64 = 1;
/// The holder gives way within microseconds, unless it sends a long message or uses a file.
const YIELDS: u32 = 200;
const NAP: Duration = Duration::from_micros(50);

/// The thread inside, or zero.
static HOLDER: AtomicU64 = AtomicU64::new(0);
/// How many threads wait for the lock. Only the one that has the turnstile looks at it.
static CONTENDERS: AtomicU32 = AtomicU32::new(0);
static TURNSTILE: Mutex<()> = Mutex::new(());
/// The holder's, while that sleeps. It takes the bell back before it leaves the mailbox, so no image has a thread
/// in the middle of ringing.
static BELL: Mutex<Option<Bell>> = Mutex::new(None);
static HAVE_RACED: AtomicBool = AtomicBool::new(false);
/// The threads that have given way, and do not have the lock again yet.
static AWAY: AtomicU32 = AtomicU32::new(0);
/// Goes up at each stir, and is odd if a thread has given way since. A signal handler that reads a clock stirs too, so
/// this is no mutex.
static STIRS: AtomicU32 = AtomicU32::new(0);

fn guard<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline(always)]
fn try_take(holder: u64) -> bool {
    // An atomic exchange is a sixth of a short call. A signal handler lets go before it returns.
    if system::is_single_threaded() {
        let is_free = HOLDER.load(Acquire) == 0;
        is_free.then(|| HOLDER.store(holder, Relaxed));
        compiler_fence(SeqCst);
        is_free
    } else {
        HOLDER.compare_exchange(0, holder, Acquire, Relaxed).is_ok()
    }
}

/// Takes the lock, unless a call is under way.
#[inline]
pub fn try_take_for_a_clock() -> bool {
    try_take(this_thread() | READS_A_CLOCK)
}

/// Waits for other threads. False if this thread holds the lock, and so is in a signal handler.
#[inline(always)]
pub fn take() -> bool {
    (!is_wanted() && try_take(this_thread())) || contend()
}

#[cold]
fn contend() -> bool {
    let holder = HOLDER.load(Relaxed);
    if holder & !READS_A_CLOCK == this_thread() {
        return false;
    }
    if CONTENDERS.fetch_add(1, SeqCst) > 0 || (holder != 0 && holder & READS_A_CLOCK == 0) {
        HAVE_RACED.store(true, Relaxed);
    }
    let _turn = guard(&TURNSTILE);
    guard(&BELL).iter().for_each(Bell::ring);
    let mut tries = 0;
    while !try_take(this_thread()) {
        tries = YIELDS.min(tries + 1);
        if tries < YIELDS { std::thread::yield_now() } else { std::thread::sleep(NAP) }
    }
    CONTENDERS.fetch_sub(1, SeqCst);
    true
}

#[inline(always)]
pub fn release() {
    HOLDER.store(0, Release);
}

#[inline(always)]
pub fn is_wanted() -> bool {
    CONTENDERS.load(Relaxed) != 0
}

/// Whether two threads have ever been in calls at one time.
#[inline(always)]
pub fn have_raced() -> bool {
    HAVE_RACED.load(Relaxed)
}

pub fn lend_bell(bell: Option<Bell>) {
    *guard(&BELL) = bell;
}

/// Releases the lock, and takes it again when stirred. Some thread is sure to do that, since one wants the lock.
pub fn give_way() {
    HAVE_RACED.store(true, Relaxed);
    let seen = STIRS.fetch_or(1, SeqCst) | 1;
    AWAY.fetch_add(1, Relaxed);
    release();
    while STIRS.load(SeqCst) == seen {
        let _ = futex::wait(&STIRS, futex::Flags::PRIVATE, seen, None);
    }
    take();
    AWAY.fetch_sub(1, Relaxed);
}

pub fn has_any_given_way() -> bool {
    AWAY.load(Relaxed) > 0
}

/// Has the threads that have given way look again at what they wait for.
#[cold]
pub fn stir() {
    if STIRS.load(SeqCst) & 1 != 0 {
        STIRS.fetch_add(1, SeqCst);
        let _ = futex::wake(&STIRS, futex::Flags::PRIVATE, i32::MAX as u32);
    }
}
