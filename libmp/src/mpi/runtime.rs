//! The one state of this process, its lock, and the way into and out of every call.

use std::fmt::Display;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, compiler_fence};

use cmde_mailbox::{Phase, RankMailbox, RankSide};

use crate::engine::DeterminantLog;
use crate::mpi::endpoint::Endpoint;
use crate::mpi::state::State;
use crate::mpi::{Mpi, Result};
use crate::sys::system::{self, this_thread};

struct Locked(Mpi);

// SAFETY: the state is reached only under the lock.
#[allow(unsafe_code)]
unsafe impl Sync for Locked {}
// SAFETY: as above.
#[allow(unsafe_code)]
unsafe impl Send for Locked {}

static STATE: OnceLock<Locked> = OnceLock::new();
/// The thread inside, or zero.
static HOLDER: AtomicU64 = AtomicU64::new(0);
/// Whether the holder has entered the mailbox too.
static HAS_ENTERED: AtomicBool = AtomicBool::new(false);

/// The thread whose readings of libc's clocks are logged, or zero.
static LOGGED_THREAD: AtomicU64 = AtomicU64::new(0);
pub static INITIALIZED: AtomicBool = AtomicBool::new(false);
pub static FINALIZED: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn is_logged_thread() -> bool {
    LOGGED_THREAD.load(Relaxed) == this_thread()
}

/// Takes the lock, unless a call is already under way.
#[inline]
fn try_lock() -> Option<Mpi> {
    // An atomic exchange is a sixth of a short call. A signal handler lets go before it returns.
    if system::is_single_threaded() {
        (HOLDER.load(Acquire) == 0).then(|| HOLDER.store(this_thread(), Relaxed))?;
        compiler_fence(SeqCst);
    } else {
        HOLDER.compare_exchange(0, this_thread(), Acquire, Relaxed).ok()?;
    }
    Some(STATE.get_or_init(|| Locked(State::new())).0)
}

/// Waits for other threads. `None` if this thread holds the lock, and so is in a signal handler.
#[inline]
pub fn lock() -> Option<Mpi> {
    loop {
        if let Some(mpi) = try_lock() {
            return Some(mpi);
        }
        if HOLDER.load(Relaxed) == this_thread() {
            return None;
        }
        std::thread::yield_now();
    }
}

/// Returns whether this process is the rank.
#[inline(always)]
fn enter(mpi: Mpi) -> bool {
    let has_entered = match &mut *mpi.endpoint.borrow_mut() {
        Some(endpoint) => endpoint.enter().is_ok(),
        None => false,
    };
    HAS_ENTERED.store(has_entered, Relaxed);
    has_entered
}

#[inline(always)]
pub fn unlock(mpi: Mpi) {
    if HAS_ENTERED.load(Relaxed) {
        HAS_ENTERED.store(false, Relaxed);
        mpi.endpoint().leave();
    }
    HOLDER.store(0, Release);
}

/// Runs code of the program's, as though the call that is under way had returned.
pub fn outside<T>(mpi: Mpi, work: impl FnOnce() -> T) -> T {
    let had_entered = HAS_ENTERED.load(Relaxed);
    unlock(mpi);
    let result = work();
    lock().expect("this thread let go of the lock");
    assert!(!had_entered || enter(mpi), "no program claims the mailbox after MPI_Init");
    result
}

/// Lets in a call that needs MPI to be running.
#[inline(always)]
pub fn admit(mpi: Mpi) -> Result {
    ensure!(INITIALIZED.load(Relaxed), Other, "it was called before MPI_Init");
    ensure!(!FINALIZED.load(Relaxed), Other, "it was called after MPI_Finalize");
    let is_rank = LOGGED_THREAD.load(Relaxed) != 0 && enter(mpi);
    ensure!(is_rank, Other, "it was called in a child of the rank");
    Ok(())
}

/// Begins logging at load, in the process that the executor started.
pub fn load() {
    system::find_thread_mark();
    if system::is_first_of_its_tree()
        && let Ok(mailbox) = RankMailbox::open()
        && mailbox.phase() == Phase::Started
    {
        let mpi = lock().expect("no call is under way at load");
        mpi.endpoint.replace(Some(Endpoint::new(mailbox)));
        LOGGED_THREAD.store(this_thread(), Relaxed);
        enter(mpi);
        unlock(mpi);
    }
}

/// A child of `fork` is no rank, and logs nothing.
pub fn stop_logging() {
    LOGGED_THREAD.store(0, Relaxed);
}

pub fn initialize(mpi: Mpi) -> Result {
    // The child of a wrapper has made no endpoint at load.
    if mpi.endpoint.borrow().is_none() || LOGGED_THREAD.load(Relaxed) == 0 {
        let Ok(mailbox) = RankMailbox::open() else {
            fail!(Other, "this program needs cmde: start it with `cmde run -n N PROGRAM`")
        };
        ensure!(
            mailbox.phase() == Phase::Started,
            Other,
            "this rank has already run an MPI program: start each with its own `cmde run`"
        );
        mpi.endpoint.replace(Some(Endpoint::new(mailbox)));
    }
    ensure!(enter(mpi), Other, "a child of this rank has already run MPI");
    mpi.endpoint().mailbox.set_phase(Phase::Initialized);
    LOGGED_THREAD.store(this_thread(), Relaxed);
    INITIALIZED.store(true, Release);
    Ok(())
}

pub fn finalize(mpi: Mpi) {
    mpi.endpoint().mailbox.set_phase(Phase::Finalized);
    FINALIZED.store(true, Release);
}

/// Logs or replays a determinant. `None` if this process is no rank, or is inside MPI already.
#[inline]
pub fn with_journal<T>(observe: impl FnOnce(&mut DeterminantLog) -> T) -> Option<T> {
    if LOGGED_THREAD.load(Relaxed) == 0 {
        return None;
    }
    let mpi = try_lock()?;
    let result = enter(mpi).then(|| observe(&mut mpi.endpoint().engine.determinant_log));
    if result.is_none() {
        stop_logging();
    }
    unlock(mpi);
    result
}

/// Ends the job, with the cause on standard error.
pub fn abort_saying(cause: impl Display, code: i32) -> ! {
    let rank = RankMailbox::open().map(|mailbox| format!("rank {}: ", mailbox.rank()));
    let line = format!("cmde: {}{cause}\n", rank.unwrap_or_default());
    let _ = std::io::stderr().write_all(line.as_bytes());
    abort(code)
}

/// Ends the job. Takes no lock, since another thread may be blocked in a call.
pub fn abort(code: i32) -> ! {
    system::flush_streams();
    if let Ok(mailbox) = RankMailbox::open() {
        mailbox.set_phase(Phase::Aborted(code));
    }
    system::exit_at_once(code)
}
