//! Communicators, and the life of MPI in a program.

use std::marker::PhantomData;
use std::ops::Deref;

use cmde_libmp::abi::mpich::{MPI_COMM_NULL, MPI_COMM_WORLD, MPI_UNDEFINED};

use crate::library::{self, int};
use crate::{Error, Result};

/// A group of ranks whose messages meet no other group's. It stays on the thread that made it.
pub struct Communicator {
    pub(crate) handle: i32,
    rank: usize,
    size: usize,
    _one_thread: PhantomData<*const ()>,
}

/// All the ranks of the job.
pub struct World(Communicator);

impl World {
    /// Starts MPI. A program does this once.
    pub fn init() -> Result<Self> {
        let mut initialized = 0;
        library::is_initialized(&mut initialized)?;
        if initialized != 0 {
            return Err(Error::Argument("MPI has been initialized before"));
        }
        library::init()?;
        library::return_errors(MPI_COMM_WORLD)?;
        Communicator::new(MPI_COMM_WORLD).map(Self)
    }

    /// Waits for the other ranks, and ends MPI. A rank that exits without this fails the job.
    pub fn finalize(self) -> Result {
        library::finalize()
    }

    /// Ends the whole job with this status.
    pub fn abort(&self, status: i32) -> ! {
        let _ = library::abort(self.handle, status);
        std::process::exit(status)
    }

    /// Seconds since some moment. A replay gets the same readings.
    pub fn time(&self) -> Result<f64> {
        library::time()
    }
}

impl Deref for World {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.0
    }
}

impl Communicator {
    fn new(handle: i32) -> Result<Self> {
        let (mut rank, mut size) = (0, 0);
        library::rank(handle, &mut rank)?;
        library::size(handle, &mut size)?;
        Ok(Self { handle, rank: rank as usize, size: size as usize, _one_thread: PhantomData })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Collective. Ranks with one `colour` get a communicator together, ordered by `key`.
    pub fn split(&self, colour: Option<usize>, key: i32) -> Result<Option<Self>> {
        let mut made = MPI_COMM_NULL;
        library::split(self.handle, colour.map_or(Ok(MPI_UNDEFINED), int)?, key, &mut made)?;
        (made != MPI_COMM_NULL).then(|| Self::new(made)).transpose()
    }

    /// Collective. The same ranks, with messages of their own.
    pub fn duplicate(&self) -> Result<Self> {
        Ok(self.split(Some(0), 0)?.expect("a rank with a colour gets a communicator"))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // After `finalize` there is nothing left to free, and any call would be fatal.
        if self.handle != MPI_COMM_WORLD && library::is_running() {
            let _ = library::free(&mut self.handle);
        }
    }
}
