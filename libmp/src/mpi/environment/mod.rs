//! Starting and ending MPI, and asking about the library and the host.

pub mod codes;
pub mod errhandler;

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::mpich::*;
use crate::mpi::attribute;
use crate::mpi::collective::moving;
use crate::mpi::error::Result;
use crate::mpi::info::Info;
use crate::mpi::runtime;
use crate::mpi::state::Mpi;
use crate::sys::system;

pub const LIBRARY_VERSION: &str =
    concat!("cmde ", env!("CARGO_PKG_VERSION"), ", with the binary interface of MPICH");

static THREAD_LEVEL: AtomicI32 = AtomicI32::new(MPI_THREAD_SINGLE);

/// Calls that race from two threads could not be replayed, so no more than one may be under way.
pub fn initialize(mpi: Mpi, required: i32) -> Result<i32> {
    runtime::initialize(mpi)?;
    mpi.predefine();
    THREAD_LEVEL.store(required.clamp(MPI_THREAD_SINGLE, MPI_THREAD_SERIALIZED), Relaxed);
    mpi.infos.predefined(MPI_INFO_ENV).add_all(description(mpi))?;
    Ok(thread_level())
}

pub fn thread_level() -> i32 {
    THREAD_LEVEL.load(Relaxed)
}

/// Says nothing of the host, which may change.
pub fn description(mpi: Mpi) -> Info {
    let ranks = mpi.session.borrow().as_ref().map(|session| session.mailbox.ranks());
    let level = ["SINGLE", "FUNNELED", "SERIALIZED"][thread_level() as usize];
    let level = ("thread_level", format!("MPI_THREAD_{level}"));
    Info::of(ranks.map(|ranks| ("maxprocs", ranks.to_string())).into_iter().chain([level]))
}

pub fn finalize(mpi: Mpi) -> Result {
    for handle in [MPI_COMM_SELF, MPI_COMM_WORLD] {
        attribute::delete_all(mpi, &mpi.communicators.predefined(handle))?;
    }
    // Keeps this rank answering until no other can be waiting for it.
    moving::barrier(mpi, &mpi.world())?.run(mpi)?;
    runtime::finalize(mpi);
    Ok(())
}

/// The host on which the rank first asked: programs send this name, and a replay may be elsewhere.
pub fn processor_name(mpi: Mpi) -> Vec<u8> {
    let mut host = system::host_name();
    mpi.session().engine.journal.draw_random(&mut host);
    host.into_iter().take_while(|&byte| byte != 0).collect()
}
