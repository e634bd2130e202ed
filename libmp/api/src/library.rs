//! The C functions, found at run time, behind signatures in which every pointer has its length.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use cmde_libmp::abi::mpich::{self, MPI_MAX_ERROR_STRING, MPI_REQUEST_NULL, MPI_SUCCESS};

use crate::{Element, Error, Result};

const IN_PLACE: *const c_void = usize::MAX as *const c_void;

/// Calls a function that returns an error code.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        static FOUND: OnceLock<usize> = OnceLock::new();
        let address = find(&FOUND, concat!(stringify!($name), "\0"))?;
        check(std::mem::transmute::<usize, unsafe extern "C" fn($(call!(@infer $argument)),*) -> i32>(address)($($argument),*))
    }};
    (@infer $argument:expr) => { _ };
}

fn find(found: &OnceLock<usize>, name: &str) -> Result<usize> {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).expect("the caller adds the zero");
    // SAFETY: the name ends in zero.
    match *found.get_or_init(|| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) } as usize)
    {
        0 => Err(Error::NotUnderCmde),
        address => Ok(address),
    }
}

fn check(class: i32) -> Result {
    if class == MPI_SUCCESS {
        return Ok(());
    }
    let (mut text, mut len) = ([0u8; MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer has the size that the standard asks for.
    unsafe { call!(MPI_Error_string(class, text.as_mut_ptr(), &raw mut len)) }?;
    Err(Error::Mpi { class, message: String::from_utf8_lossy(&text[..len as usize]).into_owned() })
}

pub fn int(number: usize) -> Result<i32> {
    i32::try_from(number).map_err(|_| Error::Argument("a count or rank is above 2,147,483,647"))
}

/// Gives each function an unsafe body. What is said of its arguments in the signature, or checked
/// at its top, is all that the C function relies on.
macro_rules! functions {
    ($(fn $name:ident$(<$generic:ident>)?($($parameter:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        pub fn $name$(<$generic: Element>)?($($parameter: $type),*) -> Result$(<$result>)? {
            // SAFETY: each pointer comes from a reference, and goes with that reference's length.
            unsafe { $body }
        }
    )*};
}

functions! {
    fn init() { call!(MPI_Init(0usize, 0usize)) }
    fn is_initialized(flag: &mut i32) { call!(MPI_Initialized(flag)) }
    fn is_finalized(flag: &mut i32) { call!(MPI_Finalized(flag)) }
    fn finalize() { call!(MPI_Finalize()) }
    fn abort(comm: i32, code: i32) { call!(MPI_Abort(comm, code)) }
    fn return_errors(comm: i32) { call!(MPI_Comm_set_errhandler(comm, mpich::MPI_ERRORS_RETURN)) }
    fn rank(comm: i32, rank: &mut i32) { call!(MPI_Comm_rank(comm, rank)) }
    fn size(comm: i32, size: &mut i32) { call!(MPI_Comm_size(comm, size)) }
    fn split(comm: i32, colour: i32, key: i32, made: &mut i32) { call!(MPI_Comm_split(comm, colour, key, made)) }
    fn free(comm: &mut i32) { call!(MPI_Comm_free(comm)) }
    fn barrier(comm: i32) { call!(MPI_Barrier(comm)) }

    fn time() -> f64 {
        static FOUND: OnceLock<usize> = OnceLock::new();
        Ok(std::mem::transmute::<usize, extern "C" fn() -> f64>(find(&FOUND, "MPI_Wtime\0")?)())
    }

    fn send<T>(data: &[T], to: i32, tag: i32, comm: i32) {
        call!(MPI_Send(data.as_ptr(), int(data.len())?, T::DATATYPE, to, tag, comm))
    }

    fn receive<T>(data: &mut [T], from: i32, tag: i32, comm: i32, status: &mut mpich::Status) {
        call!(MPI_Recv(data.as_mut_ptr(), int(data.len())?, T::DATATYPE, from, tag, comm, status))
    }

    fn exchange<T>(sent: &[T], to: i32, received: &mut [T], from: i32, tag: i32, comm: i32, status: &mut mpich::Status) {
        let (sent_count, count) = (int(sent.len())?, int(received.len())?);
        call!(MPI_Sendrecv(sent.as_ptr(), sent_count, T::DATATYPE, to, tag, received.as_mut_ptr(), count, T::DATATYPE, from, tag, comm, status))
    }

    fn probe(from: i32, tag: i32, comm: i32, status: &mut mpich::Status) { call!(MPI_Probe(from, tag, comm, status)) }

    fn try_probe(from: i32, tag: i32, comm: i32, flag: &mut i32, status: &mut mpich::Status) {
        call!(MPI_Iprobe(from, tag, comm, flag, status))
    }

    fn broadcast<T>(data: &mut [T], root: i32, comm: i32) {
        call!(MPI_Bcast(data.as_mut_ptr(), int(data.len())?, T::DATATYPE, root, comm))
    }

    fn all_reduce<T>(data: &mut [T], operation: i32, comm: i32) {
        call!(MPI_Allreduce(IN_PLACE, data.as_mut_ptr(), int(data.len())?, T::DATATYPE, operation, comm))
    }

    fn scan<T>(data: &mut [T], operation: i32, comm: i32) {
        call!(MPI_Scan(IN_PLACE, data.as_mut_ptr(), int(data.len())?, T::DATATYPE, operation, comm))
    }

    fn reduce<T>(data: &[T], operation: i32, root: i32, comm: i32) -> Vec<T> {
        let mut result = vec![T::zeroed(); data.len()];
        call!(MPI_Reduce(data.as_ptr(), result.as_mut_ptr(), int(data.len())?, T::DATATYPE, operation, root, comm))?;
        Ok(result)
    }

    fn all_gather<T>(data: &[T], comm: i32) -> Vec<T> {
        let (mut all, count) = (vec![T::zeroed(); data.len() * ranks(comm)?], int(data.len())?);
        call!(MPI_Allgather(data.as_ptr(), count, T::DATATYPE, all.as_mut_ptr(), count, T::DATATYPE, comm))?;
        Ok(all)
    }

    fn all_to_all<T>(data: &[T], comm: i32) -> Vec<T> {
        let (mut all, count) = (vec![T::zeroed(); data.len()], int(data.len() / ranks(comm)?)?);
        call!(MPI_Alltoall(data.as_ptr(), count, T::DATATYPE, all.as_mut_ptr(), count, T::DATATYPE, comm))?;
        Ok(all)
    }

    fn scatter<T>(all: &[T], own: &mut [T], root: i32, comm: i32) {
        let mut own_rank = 0;
        rank(comm, &mut own_rank)?;
        if own_rank == root && all.len() != own.len() * ranks(comm)? {
            return Err(Error::Argument("the root must have one block for each rank"));
        }
        let count = int(own.len())?;
        call!(MPI_Scatter(all.as_ptr(), count, T::DATATYPE, own.as_mut_ptr(), count, T::DATATYPE, root, comm))
    }

    fn gather<T>(data: &[T], root: i32, comm: i32) -> Vec<T> {
        let (count, mut own_rank) = (int(data.len())?, 0);
        rank(comm, &mut own_rank)?;
        let counts = all_gather(&[count], comm)?;
        let (mut starts, mut total) = (Vec::new(), 0);
        for &count in &counts {
            starts.push(int(total)?);
            total += count as usize;
        }
        let mut all = vec![T::zeroed(); if own_rank == root { total } else { 0 }];
        call!(MPI_Gatherv(data.as_ptr(), count, T::DATATYPE, all.as_mut_ptr(), counts.as_ptr(), starts.as_ptr(), T::DATATYPE, root, comm))?;
        Ok(all)
    }
}

pub fn is_running() -> bool {
    let mut finalized = 0;
    is_finalized(&mut finalized).is_ok() && finalized == 0
}

fn ranks(comm: i32) -> Result<usize> {
    let mut ranks = 0;
    size(comm, &mut ranks).map(|()| ranks as usize)
}

/// A posted receive. It owns its buffer, which is freed only when the library has let go of it.
pub struct Posted<T: Element> {
    request: i32,
    buffer: Vec<T>,
}

impl<T: Element> Posted<T> {
    pub fn new(mut buffer: Vec<T>, from: i32, tag: i32, comm: i32) -> Result<Self> {
        let (mut request, count) = (MPI_REQUEST_NULL, int(buffer.len())?);
        let start = buffer.as_mut_ptr();
        // SAFETY: the buffer's memory stays where it is, untouched, until the request is null.
        unsafe { call!(MPI_Irecv(start, count, T::DATATYPE, from, tag, comm, &raw mut request)) }?;
        Ok(Self { request, buffer })
    }

    pub fn is_complete(&self) -> Result<bool> {
        let (mut flag, mut status) = (0, mpich::Status::default());
        // SAFETY: both are writable.
        unsafe { call!(MPI_Request_get_status(self.request, &raw mut flag, &raw mut status)) }?;
        Ok(flag != 0)
    }

    /// Waits for one of `all`, and returns its place. `None` if none is active.
    pub fn wait_any(all: &mut [&mut Self], status: &mut mpich::Status) -> Result<Option<usize>> {
        let (mut requests, mut place): (Vec<i32>, i32) =
            (all.iter().map(|posted| posted.request).collect(), 0);
        // SAFETY: the array has that length.
        let outcome = unsafe {
            call!(MPI_Waitany(int(requests.len())?, requests.as_mut_ptr(), &raw mut place, status))
        };
        all.iter_mut().zip(requests).for_each(|(posted, request)| posted.request = request);
        outcome.map(|()| usize::try_from(place).ok())
    }

    pub fn wait(&mut self, status: &mut mpich::Status) -> Result {
        // SAFETY: both are writable.
        unsafe { call!(MPI_Wait(&raw mut self.request, status)) }
    }

    /// Empty while the library may still write to it.
    pub fn take_buffer(&mut self) -> Vec<T> {
        if self.request == MPI_REQUEST_NULL { std::mem::take(&mut self.buffer) } else { Vec::new() }
    }

    fn cancel(&mut self) -> Result {
        // SAFETY: the request is writable.
        unsafe { call!(MPI_Cancel(&raw mut self.request)) }?;
        self.wait(&mut mpich::Status::default())
    }
}

impl<T: Element> Drop for Posted<T> {
    fn drop(&mut self) {
        if self.request != MPI_REQUEST_NULL && is_running() {
            // Whether it let go shows in the request.
            let _ = self.cancel();
        }
        if self.request != MPI_REQUEST_NULL {
            std::mem::forget(std::mem::take(&mut self.buffer));
        }
    }
}
