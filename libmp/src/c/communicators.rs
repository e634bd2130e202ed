//! Asking about communicators, making them and freeing them.

use super::arguments::{Comm, Errhandler, Info, Out};
use super::attributes;
use super::runtime::with;
use crate::abi::*;
use crate::error::{Error, Result};

pub fn rank(comm: Comm, rank: Out<i32>) -> Result {
    with(|_, objects| rank.set(objects.comm(comm)?.communicator.rank as i32))
}

pub fn size(comm: Comm, size: Out<i32>) -> Result {
    with(|_, objects| size.set(objects.comm(comm)?.communicator.size() as i32))
}

pub fn test_inter(comm: Comm, flag: Out<i32>) -> Result {
    with(|_, objects| objects.comm(comm).and_then(|_| flag.set(0)))
}

pub fn topo_test(comm: Comm, topology: Out<i32>) -> Result {
    with(|_, objects| objects.comm(comm).and_then(|_| topology.set(MPI_UNDEFINED)))
}

/// No job is spawned by another.
pub fn get_parent(parent: Out<Comm>) -> Result {
    parent.set(Comm(MPI_COMM_NULL))
}

pub fn compare(first: Comm, second: Comm, result: Out<i32>) -> Result {
    with(|_, objects| {
        let (ours, theirs) =
            (&objects.comm(first)?.communicator, &objects.comm(second)?.communicator);
        let same_ranks = ours.size() == theirs.size()
            && ours.members().iter().all(|&rank| theirs.rank_of(rank).is_some());
        result.set(match same_ranks {
            true if first == second => MPI_IDENT,
            true if ours.members() == theirs.members() => MPI_CONGRUENT,
            true => MPI_SIMILAR,
            false => MPI_UNEQUAL,
        })
    })
}

pub fn split(comm: Comm, color: i32, key: i32, newcomm: Out<Comm>) -> Result {
    if color < 0 && color != MPI_UNDEFINED {
        return Err(Error::new(
            MPI_ERR_ARG,
            format!("the colour is {color}, and must be MPI_UNDEFINED or not negative"),
        ));
    }
    with(|session, objects| {
        let parent = objects.comm(comm)?;
        newcomm.set(Comm(MPI_COMM_NULL))?;
        let made = parent.communicator.split(
            session,
            &mut objects.free_context,
            (color >= 0).then_some(color),
            key,
        )?;
        made.map_or(Ok(()), |made| newcomm.set(objects.add_comm(made, parent.errhandler.get())))
    })
}

/// Any rank may move to another host, so none shares memory with another.
pub fn split_type(comm: Comm, split_type: i32, key: i32, _: Info, newcomm: Out<Comm>) -> Result {
    let color = match split_type {
        MPI_UNDEFINED => MPI_UNDEFINED,
        MPI_COMM_TYPE_SHARED => {
            with(|_, objects| Ok(objects.comm(comm)?.communicator.rank as i32))?
        }
        other => {
            return Err(Error::new(
                MPI_ERR_ARG,
                format!("the type is {other}: use MPI_COMM_TYPE_SHARED"),
            ));
        }
    };
    split(comm, color, key, newcomm)
}

pub fn dup(comm: Comm, newcomm: Out<Comm>) -> Result {
    split(comm, 0, 0, newcomm)?;
    attributes::copy_all(comm, newcomm.get()?)
}

pub fn free(comm: Out<Comm>) -> Result {
    let freed = comm.get()?;
    if matches!(freed.0, MPI_COMM_WORLD | MPI_COMM_SELF) {
        return Err(Error::new(MPI_ERR_COMM, "a predefined communicator cannot be freed"));
    }
    attributes::delete_all(freed)?;
    with(|_, objects| {
        objects.remove_comm(freed);
        comm.set(Comm(MPI_COMM_NULL))
    })
}

fn valid_errhandler(Errhandler(handle): Errhandler) -> Result<i32> {
    match handle {
        MPI_ERRORS_ARE_FATAL | MPI_ERRORS_RETURN | MPI_ERRORS_ABORT => Ok(handle),
        _ => Err(Error::new(MPI_ERR_ARG, format!("{handle:#x} is not an error handler"))),
    }
}

pub fn set_errhandler(comm: Comm, errhandler: Errhandler) -> Result {
    with(|_, objects| {
        objects.comm(comm)?.errhandler.set(valid_errhandler(errhandler)?);
        Ok(())
    })
}

pub fn get_errhandler(comm: Comm, errhandler: Out<Errhandler>) -> Result {
    with(|_, objects| errhandler.set(Errhandler(objects.comm(comm)?.errhandler.get())))
}

pub fn errhandler_free(errhandler: Out<Errhandler>) -> Result {
    valid_errhandler(errhandler.get()?)?;
    errhandler.set(Errhandler(MPI_ERRHANDLER_NULL))
}
