//! MPI 4's sessions. They share one library with `MPI_Init`, which runs while any of them is open.

use cmde_protocol::fragment::Purpose;
use xxhash_rust::xxh3::xxh3_64;

use super::founding::{self, Made};
use super::group::{self, Group};
use super::{Communicator, WORLD};
use crate::mpi::environment::errhandler::{self, Errhandler};
use crate::mpi::environment::{self, ThreadLevel};
use crate::mpi::point_to_point::buffered::Attachment;
use crate::mpi::{Blame, Entry, Id, Info, Mpi, Result, Shared};

#[derive(Default)]
pub struct MpiSession {
    pub send_buffer: Attachment,
    pub thread_level: ThreadLevel,
}

kind!(MpiSession = "MPI_Session", Session, mpi_sessions);

pub const PROCESS_SETS: [(&str, Id<Communicator>); 2] =
    [("mpi://WORLD", Id::WORLD), ("mpi://SELF", Id::SELF)];

pub fn begin(mpi: Mpi, hints: Info, errhandler: Shared<Errhandler>) -> Result<Shared<MpiSession>> {
    let asked = hints.get(b"thread_level");
    let level = ThreadLevel::ALL
        .into_iter()
        .find(|level| asked.as_deref() == Some(level.name().as_bytes()));
    let session =
        Entry::new(MpiSession { thread_level: level.unwrap_or_default(), ..Default::default() });
    errhandler::set(&session, errhandler)?;
    environment::begin_use(mpi, session.thread_level)
        .map_err(|error| error.blaming(Blame::of(&session)))?;
    Ok(session)
}

pub fn end(mpi: Mpi, id: Id<MpiSession>) -> Result<Id<MpiSession>> {
    mpi.mpi_sessions.free(id).and_then(|null| environment::end_use(mpi).map(|()| null))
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

/// Two names may give one tag, by a chance of 2⁻³¹. That matters only if two threads use them at once.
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
