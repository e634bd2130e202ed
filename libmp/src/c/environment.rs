//! Starting and ending MPI, and asking about the library, the host and errors.

use std::sync::Mutex;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use cmde_mailbox::Phase;

use super::arguments::{Aint, Argv, Comm, Info, Opaque, Out, PointerOut, Text};
use super::runtime::{self, FINALIZED, INITIALIZED, with};
use super::{attributes, collectives};
use crate::abi::*;
use crate::error::{Error, Result};

static THREAD_LEVEL: AtomicI32 = AtomicI32::new(MPI_THREAD_SINGLE);

/// The class and words of the last error that was returned, for `MPI_Error_string`.
static LAST_ERROR: Mutex<Option<(i32, String)>> = Mutex::new(None);

pub fn init(_: Out<i32>, _: Argv) -> Result {
    runtime::initialize()
}

/// Calls that race from two threads could not be replayed, so no more than one may be under way.
pub fn init_thread(_: Out<i32>, _: Argv, required: i32, provided: Out<i32>) -> Result {
    runtime::initialize()?;
    THREAD_LEVEL.store(required.clamp(MPI_THREAD_SINGLE, MPI_THREAD_SERIALIZED), Relaxed);
    query_thread(provided)
}

pub fn query_thread(provided: Out<i32>) -> Result {
    provided.set(THREAD_LEVEL.load(Relaxed))
}

pub fn is_thread_main(flag: Out<i32>) -> Result {
    flag.set(runtime::is_logged_thread().into())
}

pub fn initialized(flag: Out<i32>) -> Result {
    flag.set(INITIALIZED.load(Acquire).into())
}

pub fn finalized(flag: Out<i32>) -> Result {
    flag.set(FINALIZED.load(Acquire).into())
}

pub fn finalize() -> Result {
    attributes::delete_all(Comm(MPI_COMM_SELF))?;
    attributes::delete_all(Comm(MPI_COMM_WORLD))?;
    // Keeps this rank answering until no other can be waiting to hear that a send has met its receive.
    collectives::barrier(Comm(MPI_COMM_WORLD))?;
    with(|session, _| {
        session.mailbox.set_phase(Phase::Finalized);
        FINALIZED.store(true, Release);
        Ok(())
    })
}

pub fn abort(_: Comm, errorcode: i32) -> Result {
    runtime::abort(errorcode)
}

pub fn get_version(version: Out<i32>, subversion: Out<i32>) -> Result {
    version.set(MPI_VERSION)?;
    subversion.set(MPI_SUBVERSION)
}

pub fn get_library_version(version: Text, length: Out<i32>) -> Result {
    let text = concat!("cmde ", env!("CARGO_PKG_VERSION"), ", with the binary interface of MPICH");
    version.set(text.as_bytes(), MPI_MAX_LIBRARY_VERSION_STRING, length)
}

/// The host on which the rank first asked: programs send this name, and a replay may be elsewhere.
pub fn get_processor_name(name: Text, length: Out<i32>) -> Result {
    let mut host = [0u8; MPI_MAX_PROCESSOR_NAME as usize];
    // SAFETY: the buffer has that many bytes.
    unsafe { libc::gethostname(host.as_mut_ptr().cast(), host.len()) };
    runtime::with_journal(|journal| journal.draw_random(&mut host));
    name.set(host.split(|&byte| byte == 0).next().unwrap_or(&[]), MPI_MAX_PROCESSOR_NAME, length)
}

pub fn alloc_mem(Aint(size): Aint, _: Info, base: PointerOut) -> Result {
    let size =
        usize::try_from(size).map_err(|_| Error::new(MPI_ERR_ARG, "the size is negative"))?;
    // SAFETY: any size may be asked for. The memory is the program's, so it comes from its heap.
    match unsafe { libc::malloc(size.max(1)) } as usize {
        0 => Err(Error::new(MPI_ERR_NO_MEM, format!("{size} bytes are not to be had"))),
        address => base.0.set(Opaque(address)),
    }
}

pub fn free_mem(Opaque(base): Opaque) -> Result {
    // SAFETY: the standard has the program pass what `MPI_Alloc_mem` gave it.
    unsafe { libc::free(base as *mut _) };
    Ok(())
}

pub fn remember(function: &str, error: &Error) {
    if let Ok(mut last) = LAST_ERROR.lock() {
        *last = Some((error.class, format!("{function}: {error}")));
    }
}

/// Error codes are their own classes.
fn meaning(code: i32) -> Result<&'static str> {
    let class = ERROR_CLASSES.iter().find(|class| class.1 == code);
    class
        .map(|class| class.2)
        .ok_or_else(|| Error::new(MPI_ERR_ARG, format!("{code} is not an error code")))
}

pub fn error_class(code: i32, class: Out<i32>) -> Result {
    meaning(code).and_then(|_| class.set(code))
}

pub fn error_string(code: i32, string: Text, length: Out<i32>) -> Result {
    let text = match LAST_ERROR.lock().as_deref() {
        Ok(Some((class, words))) if *class == code => format!("{}: {words}", meaning(code)?),
        _ => meaning(code)?.into(),
    };
    string.set(text.as_bytes(), MPI_MAX_ERROR_STRING, length)
}
