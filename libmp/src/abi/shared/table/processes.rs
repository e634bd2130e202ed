use super::prelude::*;
use crate::mpi::Numbers;
use crate::mpi::communicator::spawn::{Command, spawn};

fn tell(codes: Numbers) -> impl FnOnce(usize, bool) -> Result {
    move |count, have_started| match face::ignores_codes(codes.base.value() as usize) {
        true => Ok(()),
        false => codes.write(
            (0..count).map(|_| i64::from(if have_started { MPI_SUCCESS } else { MPI_ERR_SPAWN })),
        ),
    }
}

pub fn list(all: &mut impl Listing) {
    functions! { all, mpi, Initialized:
        MPI_Comm_spawn(
            command: RootStr, argv: Words, maxprocs: Int, info: Hints, root: i32, comm: Comm, made: New<Communicator>,
            codes: List<Int>
        ) = {
            let read = || Ok(vec![Command {
                program: command.take(mpi)?, arguments: argv.all(mpi)?, ranks: maxprocs, hints: hints(mpi, info)?,
            }]);
            spawn(mpi, &comm, root, read, tell(codes))?
        } => made;
        MPI_Comm_spawn_multiple(
            count: Int, commands: Words, argvs: WordLists, maxprocs: Const<Int>, infos: Const<Hints>, root: i32,
            comm: Comm, made: New<Communicator>, codes: List<Int>
        ) = {
            let read_one = |place| Ok(Command {
                program: commands.get(mpi, place)?.ok_or_else(Error::null_pointer)?,
                arguments: argvs.of(mpi, place, count as usize)?,
                ranks: maxprocs.get(place)?,
                hints: hints(mpi, infos.id(place)?)?,
            });
            spawn(mpi, &comm, root, || (0..checked(count)?).map(read_one).collect(), tell(codes))?
        } => made;
    }
}
