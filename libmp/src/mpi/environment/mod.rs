//! Starting and ending MPI, and asking about the library and the host.

pub mod errhandler;

use std::sync::OnceLock;

use crate::mpi::collective::moving;
use crate::mpi::error::not_negative;
use crate::mpi::{Class, Id, Info, Mpi, Result, attribute, runtime};
use crate::sys::memory::{self, Address};
use crate::sys::system;

/// Calls that race from two threads could not be replayed, so no level allows that.
#[derive(Clone, Copy)]
pub enum ThreadLevel {
    Single,
    Funneled,
    Serialized,
}

static THREAD_LEVEL: OnceLock<ThreadLevel> = OnceLock::new();

pub fn initialize(mpi: Mpi, level: ThreadLevel) -> Result {
    runtime::initialize(mpi)?;
    mpi.predefine();
    THREAD_LEVEL.get_or_init(|| level);
    mpi.infos.predefined(Id::ENVIRONMENT).add_all(description(mpi));
    Ok(())
}

pub fn thread_level() -> ThreadLevel {
    THREAD_LEVEL.get().copied().unwrap_or(ThreadLevel::Single)
}

/// The contents of `MPI_INFO_ENV`. They leave out the host, which may change.
pub fn description(mpi: Mpi) -> Info {
    let ranks = mpi.endpoint.borrow().as_ref().map(|endpoint| endpoint.engine.ranks());
    let level = ["SINGLE", "FUNNELED", "SERIALIZED"][thread_level() as usize];
    let level = ("thread_level", format!("MPI_THREAD_{level}"));
    Info::of(ranks.map(|ranks| ("maxprocs", ranks.to_string())).into_iter().chain([level]))
}

pub fn finalize(mpi: Mpi) -> Result {
    for id in [Id::SELF, Id::WORLD] {
        attribute::delete_all(mpi, &mpi.communicators.predefined(id))?;
    }
    mpi.endpoint().engine.determinant_log.note_finalize();
    mpi.endpoint().finish_sends();
    // Keeps this rank answering until no other can be waiting for it.
    moving::barrier(mpi, &mpi.world())?.run(mpi)?;
    runtime::finalize(mpi);
    Ok(())
}

/// The host on which the rank first asked: programs send this name, and a replay may be elsewhere.
pub fn processor_name(mpi: Mpi) -> Vec<u8> {
    let mut host = system::host_name();
    mpi.endpoint().engine.determinant_log.draw_random(&mut host);
    host.into_iter().take_while(|&byte| byte != 0).collect()
}

pub fn allocate(size: i64, is_zeroed: bool) -> Result<Address> {
    let base = memory::allocate(not_negative(size, Class::Argument, "the size")?, is_zeroed);
    base.ok_or_else(|| error!(NoMemory, "{size} bytes are not to be had"))
}
