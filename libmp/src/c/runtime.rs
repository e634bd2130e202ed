//! The one session of this process, its lock, and the objects that C handles name.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::io::Write;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use cmde_mailbox::{Phase, RankMailbox};
use slab::Slab;

use super::arguments::{Comm, Opaque};
use super::attributes::Key;
use crate::abi::*;
use crate::communicator::{Communicator, FreeContext};
use crate::engine::{ArrivalId, Journal};
use crate::error::{Error, Result};
use crate::session::Session;

/// The low bits of a handle that is not predefined are a place in its table.
const PLACE_BITS: u32 = 26;
const COMM_KIND: i32 = 0x8400_0000_u32.cast_signed();
/// Shared by requests and messages.
pub const REQUEST_KIND: i32 = 0xac00_0000_u32.cast_signed();

pub fn handle(kind: i32, place: usize) -> i32 {
    assert!(
        place >> PLACE_BITS == 0,
        "a rank may hold 2^{PLACE_BITS} objects of one kind: free some"
    );
    kind | place as i32
}

pub fn place(kind: i32, handle: i32) -> Option<usize> {
    (handle >> PLACE_BITS == kind >> PLACE_BITS).then_some((handle ^ kind) as usize)
}

pub struct CommObject {
    pub communicator: Communicator,
    pub errhandler: Cell<i32>,
    /// By key, in the order that they were set.
    pub attributes: RefCell<Vec<(i32, Opaque)>>,
}

/// What exists between `MPI_Init` and `MPI_Finalize`.
pub struct Objects {
    /// The first two are `MPI_COMM_WORLD` and `MPI_COMM_SELF`.
    comms: Slab<Rc<CommObject>>,
    pub free_context: FreeContext,
    /// The communicator of each request that the program holds, by the engine's id.
    pub requests: Vec<Option<Rc<CommObject>>>,
    pub messages: Slab<(ArrivalId, Rc<CommObject>)>,
    pub keys: Vec<Key>,
}

impl Objects {
    fn new(mailbox: &RankMailbox) -> Self {
        let (predefined, free_context) = Communicator::predefined(mailbox.rank(), mailbox.ranks());
        let mut objects = Self {
            comms: Slab::new(),
            free_context,
            requests: Vec::new(),
            messages: Slab::new(),
            keys: Vec::new(),
        };
        for communicator in predefined {
            objects.add_comm(communicator, MPI_ERRORS_ARE_FATAL);
        }
        objects
    }

    pub fn add_comm(&mut self, communicator: Communicator, errhandler: i32) -> Comm {
        let object = CommObject {
            communicator,
            errhandler: Cell::new(errhandler),
            attributes: RefCell::default(),
        };
        Comm(handle(COMM_KIND, self.comms.insert(Rc::new(object))))
    }

    #[inline]
    pub fn comm(&self, comm: Comm) -> Result<Rc<CommObject>> {
        let place = match comm.0 {
            MPI_COMM_WORLD => Some(0),
            MPI_COMM_SELF => Some(1),
            other => place(COMM_KIND, other).filter(|&place| place > 1),
        };
        let object = place.and_then(|place| self.comms.get(place)).cloned();
        object.ok_or_else(|| {
            Error::new(
                MPI_ERR_COMM,
                format!("{:#x} is not a communicator, or has been freed", comm.0),
            )
        })
    }

    pub fn remove_comm(&mut self, comm: Comm) {
        if let Some(place) = place(COMM_KIND, comm.0) {
            self.comms.try_remove(place);
        }
    }
}

#[derive(Default)]
struct State {
    session: Option<Session>,
    objects: Option<Objects>,
}

struct Locked {
    /// The thread inside, or zero.
    holder: AtomicU64,
    state: UnsafeCell<State>,
}

// SAFETY: the state is reached only under the lock, and no `Rc` in it outlives a holder's turn.
unsafe impl Sync for Locked {}

static STATE: Locked = Locked {
    holder: AtomicU64::new(0),
    state: UnsafeCell::new(State { session: None, objects: None }),
};

/// The thread whose readings of libc's clocks and random bytes are logged, or zero.
static LOGGED_THREAD: AtomicU64 = AtomicU64::new(0);
pub static INITIALIZED: AtomicBool = AtomicBool::new(false);
pub static FINALIZED: AtomicBool = AtomicBool::new(false);

#[inline]
fn this_thread() -> u64 {
    // SAFETY: it only reads the thread pointer. Unlike a thread id, that survives a restore.
    unsafe { libc::pthread_self() }
}

#[inline]
pub fn is_logged_thread() -> bool {
    LOGGED_THREAD.load(Relaxed) == this_thread()
}

/// `None` if a call is already under way.
#[inline]
fn try_locked<T>(work: &mut Option<impl FnOnce(&mut State) -> T>) -> Option<T> {
    STATE.holder.compare_exchange(0, this_thread(), Acquire, Relaxed).ok()?;
    // SAFETY: this thread holds the lock.
    let result = work.take().map(|work| work(unsafe { &mut *STATE.state.get() }));
    STATE.holder.store(0, Release);
    result
}

#[inline]
fn locked<T>(work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
    let mut work = Some(work);
    loop {
        if let Some(result) = try_locked(&mut work) {
            return result;
        }
        if STATE.holder.load(Relaxed) == this_thread() {
            return Err(Error::new(
                MPI_ERR_OTHER,
                "MPI was called from a signal handler during another call",
            ));
        }
        std::thread::yield_now();
    }
}

/// Begins logging at load, in the process that the executor started.
pub fn load() {
    extern "C" fn forget_in_child() {
        LOGGED_THREAD.store(0, Relaxed);
    }
    // SAFETY: the handler only stores a word.
    unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) };
    if let Ok(mailbox) = RankMailbox::open()
        && mailbox.is_the_executors_child()
        && mailbox.phase() == Phase::Started
    {
        try_locked(&mut Some(|state: &mut State| state.session = Some(Session::new(mailbox))));
        LOGGED_THREAD.store(this_thread(), Relaxed);
        with_journal(|_| ());
    }
}

pub fn initialize() -> Result {
    locked(|state| {
        let other = |cause| Error::new(MPI_ERR_OTHER, cause);
        if INITIALIZED.load(Relaxed) {
            return Err(other("MPI has been initialized before"));
        }
        let session = match &mut state.session {
            Some(session) if LOGGED_THREAD.load(Relaxed) != 0 => session,
            // This is the child of a wrapper.
            slot => {
                let mailbox = RankMailbox::open().map_err(|_| {
                    other("this program needs cmde: start it with `cmde run -n N PROGRAM`")
                })?;
                if mailbox.phase() != Phase::Started {
                    return Err(other(
                        "this rank has already run an MPI program: start each with its own `cmde run`",
                    ));
                }
                // SAFETY: the call takes no pointers. The wrapper dies with the executor, and this with it.
                unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
                slot.insert(Session::new(mailbox))
            }
        };
        session.enter().map_err(|_| other("a child of this rank has already run MPI"))?;
        session.mailbox.set_phase(Phase::Initialized);
        state.objects = Some(Objects::new(&session.mailbox));
        session.leave();
        LOGGED_THREAD.store(this_thread(), Relaxed);
        INITIALIZED.store(true, Release);
        Ok(())
    })
}

/// Runs an MPI call.
#[inline]
pub fn with<T>(call: impl FnOnce(&mut Session, &mut Objects) -> Result<T>) -> Result<T> {
    locked(|state| {
        let refuse = |when| Err(Error::new(MPI_ERR_OTHER, format!("it was called {when}")));
        let (Some(session), Some(objects)) = (&mut state.session, &mut state.objects) else {
            return refuse("before MPI_Init");
        };
        if FINALIZED.load(Relaxed) {
            return refuse("after MPI_Finalize");
        }
        if LOGGED_THREAD.load(Relaxed) == 0 || session.enter().is_err() {
            return refuse("in a child of the rank");
        }
        let result = call(session, objects);
        session.leave();
        result
    })
}

/// Logs or replays an observation. `None` if this process is no rank, or is inside MPI already.
#[inline]
pub fn with_journal<T>(observe: impl FnOnce(&mut Journal) -> T) -> Option<T> {
    if LOGGED_THREAD.load(Relaxed) == 0 {
        return None;
    }
    try_locked(&mut Some(|state: &mut State| {
        let session = state.session.as_mut()?;
        if session.enter().is_err() {
            LOGGED_THREAD.store(0, Relaxed);
            return None;
        }
        let result = observe(&mut session.engine.journal);
        session.leave();
        Some(result)
    }))?
}

/// Ends the job. Takes no lock, since another thread may be blocked in a call.
pub fn abort(code: i32) -> ! {
    // SAFETY: a null pointer asks for every stream to be flushed.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    if let Ok(mailbox) = RankMailbox::open() {
        mailbox.set_phase(Phase::Aborted(code));
    }
    // SAFETY: it ends the process. Exit handlers are skipped, for they may call MPI.
    unsafe { libc::_exit(code) }
}

/// Raises an error on its communicator's handler, and returns the code for the caller.
#[cold]
pub fn raise(function: &str, comm: Option<Comm>, error: &Error) -> i32 {
    let of_comm = |_: &mut Session, objects: &mut Objects| {
        let world = Comm(MPI_COMM_WORLD);
        Ok(objects.comm(comm.unwrap_or(world)).or_else(|_| objects.comm(world))?.errhandler.get())
    };
    if error.handler.or_else(|| with(of_comm).ok()) == Some(MPI_ERRORS_RETURN) {
        super::environment::remember(function, error);
        return error.class;
    }
    let rank =
        RankMailbox::open().map(|mailbox| format!("rank {}: ", mailbox.rank())).unwrap_or_default();
    let class =
        ERROR_CLASSES.iter().find(|class| class.1 == error.class).map_or("", |class| class.0);
    let _ = std::io::stderr()
        .write_all(format!("cmde: {rank}{function}: {error} ({class})\n").as_bytes());
    abort(error.class)
}
