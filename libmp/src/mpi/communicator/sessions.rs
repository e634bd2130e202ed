//! MPI 4's sessions, within a program that has called `MPI_Init`. Their functions must be exported
//! for MPICH's Fortran library to load, and programs take a function that they find for one that works.

use cmde_protocol::fragment::Purpose;
use xxhash_rust::xxh3::xxh3_64;

use super::founding::{self, Made};
use super::group::{self, Group};
use super::{Communicator, WORLD};
use crate::mpi::environment::errhandler::{self, Errhandler};
use crate::mpi::point_to_point::buffered::Attachment;
use crate::mpi::{Entry, Id, Info, Mpi, Result, Shared};

#[derive(Default)]
pub struct MpiSession {
    pub send_buffer: Attachment,
}

kind!(MpiSession = "MPI_Session", Session, mpi_sessions);

pub const PROCESS_SETS: [(&str, Id<Communicator>); 2] =
    [("mpi://WORLD", Id::WORLD), ("mpi://SELF", Id::SELF)];

pub fn begin(mpi: Mpi, errhandler: Shared<Errhandler>) -> Result<Shared<MpiSession>> {
    let is_initialized = mpi.communicators.is_predefined(Id::WORLD);
    ensure!(is_initialized, Unsupported, "cmde has sessions only after MPI_Init: call that first");
    let session = Entry::new(MpiSession::default());
    errhandler::set(&session, errhandler)?;
    Ok(session)
}

pub fn nth_set(index: i32) -> Result<&'static [u8]> {
    let name = PROCESS_SETS.get(index as usize).map(|set| set.0.as_bytes());
    name.ok_or_else(|| error!(Argument, "there is no process set {index}"))
}

pub fn group_of(mpi: Mpi, name: &[u8]) -> Result<Shared<Group>> {
    let set = PROCESS_SETS.iter().find(|set| set.0.as_bytes().eq_ignore_ascii_case(name));
    let Some(&(_, id)) = set else {
        fail!(Argument, "the process sets are mpi://WORLD and mpi://SELF")
    };
    Ok(mpi.communicators.predefined(id).local.clone())
}

pub fn set_info(mpi: Mpi, name: &[u8]) -> Result<Info> {
    Ok(Info::of([("mpi_size", group_of(mpi, name)?.size().to_string())]))
}

/// Two names may give one tag. That does no harm, since no rank makes two communicators at once.
fn among(mpi: Mpi, group: Shared<Group>, name: &[u8]) -> Result<Option<Communicator>> {
    founding::among(mpi, group, Purpose::Founding.context(WORLD), xxh3_64(name) as i32 | i32::MIN)
}

fn handled_by(new: Option<Communicator>, errhandler: Shared<Errhandler>) -> Result<Made> {
    new.map(Entry::new).map(|new| errhandler::set(&new, errhandler).map(|()| new)).transpose()
}

pub fn create(
    mpi: Mpi,
    group: Shared<Group>,
    name: &[u8],
    errhandler: Shared<Errhandler>,
) -> Result<Made> {
    handled_by(among(mpi, group, name)?, errhandler)
}

pub fn join(
    mpi: Mpi,
    [local, remote]: [Shared<Group>; 2],
    name: &[u8],
    errhandler: Shared<Errhandler>,
) -> Result<Made> {
    if local.size() == 0 || remote.size() == 0 {
        return Ok(None);
    }
    let mut everyone: Vec<_> = local.union(&remote).collect();
    everyone.sort();
    let number = among(mpi, group::of(mpi, everyone), name)?.map(|whole| whole.number.get());
    let new = number.map(|number| founding::between(mpi, number, local, remote)).transpose()?;
    handled_by(new, errhandler)
}
