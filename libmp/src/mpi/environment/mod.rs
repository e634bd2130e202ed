//! Starting and ending MPI, and asking about the library and the host.

pub mod errhandler;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::mpi::collective::Kind;
use crate::mpi::communicator::spawn;
use crate::mpi::error::not_negative;
use crate::mpi::{Class, Id, Info, Mpi, Result, attribute, one_sided, progress, runtime};
use crate::sys::memory::{self, Address};
use crate::sys::system;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ThreadLevel {
    Single,
    Funneled,
    Serialized,
    #[default]
    Multiple,
}

impl ThreadLevel {
    pub const ALL: [Self; 4] = [Self::Single, Self::Funneled, Self::Serialized, Self::Multiple];

    pub fn name(self) -> String {
        format!("MPI_THREAD_{}", ["SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE"][self as usize])
    }
}

static THREAD_LEVEL: OnceLock<ThreadLevel> = OnceLock::new();

/// For `MPI_Init`, and for each session.
pub fn begin_use(mpi: Mpi, level: ThreadLevel) -> Result {
    let is_first = !mpi.communicators.is_predefined(Id::WORLD);
    if is_first { runtime::claim(mpi) } else { runtime::readmit(mpi) }?;
    mpi.endpoint().allows_threads |= level == ThreadLevel::Multiple;
    mpi.users.update(|users| users + 1);
    runtime::set_running(mpi, true);
    if is_first {
        mpi.predefine();
        spawn::meet_parents(mpi)?;
    }
    Ok(())
}

pub fn end_use(mpi: Mpi) -> Result {
    if mpi.users.get() == 1 {
        one_sided::shared::part_from_sharers(mpi)?;
    }
    progress::block(mpi, |endpoint| endpoint.finish_sends());
    mpi.users.update(|users| users - 1);
    if mpi.users.get() == 0 {
        runtime::set_running(mpi, false);
    }
    Ok(())
}

pub fn initialize(mpi: Mpi, level: ThreadLevel) -> Result {
    begin_use(mpi, level)?;
    THREAD_LEVEL.get_or_init(|| level);
    mpi.infos.predefined(Id::ENVIRONMENT).add_all(description(mpi, level));
    runtime::INITIALIZED.store(true, Release);
    Ok(())
}

pub fn thread_level() -> ThreadLevel {
    THREAD_LEVEL.get().copied().unwrap_or(ThreadLevel::Single)
}

/// The contents of `MPI_INFO_ENV`. They leave out the host, which may change.
pub fn description(mpi: Mpi, level: ThreadLevel) -> Info {
    let ranks = mpi.endpoint.borrow().as_ref().map(|endpoint| endpoint.mailbox.world().ranks);
    Info::of(
        ranks
            .map(|ranks| ("maxprocs", ranks.to_string()))
            .into_iter()
            .chain([("thread_level", level.name())]),
    )
}

pub fn finalize(mpi: Mpi) -> Result {
    let has_begun = runtime::INITIALIZED.load(Relaxed) && !runtime::FINALIZED.load(Relaxed);
    ensure!(has_begun, Other, "it was called without MPI_Init, or for the second time");
    for id in [Id::SELF, Id::WORLD] {
        attribute::delete_all(mpi, &mpi.communicators.predefined(id))?;
    }
    if mpi.users.get() == 1 {
        mpi.endpoint().engine.determinant_log.note_finalize();
    }
    progress::block(mpi, |endpoint| endpoint.finish_sends());
    // Keeps this rank answering until no other can be waiting for it.
    mpi.endpoint().is_finalizing = true;
    progress::serve(mpi, None);
    let met = progress::run(mpi, mpi.world().next_team(mpi, Kind::Finalize).barrier());
    mpi.endpoint().is_finalizing = false;
    met?;
    end_use(mpi)?;
    runtime::FINALIZED.store(true, Release);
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
