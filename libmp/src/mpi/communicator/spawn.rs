//! Adding ranks to the job. The root asks the dispatcher for them, and tells the first of them who their
//! parents are. Both sides then meet in a barrier.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use bytemuck::cast_slice;
use cmde_protocol::fragment::Purpose;
use cmde_protocol::job::{Application, PRIVATE_DIRECTORY_VARIABLE};
use cmde_protocol::limits::SPAWN_BYTES;
use cmde_protocol::pmi::{Call, Request};
use cmde_protocol::{Rank, codec};
use rustix::fs::{Access, access};

use super::{Communicator, WORLD, founding, group};
use crate::mpi::collective::Kind;
use crate::mpi::collective::team::Team;
use crate::mpi::progress::{self, run};
use crate::mpi::{Class, Entry, Error, Info, Mpi, Result, Shared};

/// One program of a spawn, as the root has given it.
pub struct Command {
    pub program: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    pub ranks: i64,
    pub hints: Info,
}

/// No rank of another world has a communicator in common with a child yet, so nothing else comes by this context and tag.
fn across(mpi: Mpi) -> Team {
    Team::new(mpi, mpi.world().local.clone(), 0, Purpose::Founding.context(WORLD), 0)
}

/// A child may have a private directory of its own, with the same files.
fn portable(path: PathBuf) -> OsString {
    let private = std::env::var_os(PRIVATE_DIRECTORY_VARIABLE);
    private.and_then(|private| Some(path.strip_prefix(private).ok()?.into())).unwrap_or(path.into())
}

impl Command {
    fn hint(&self, key: &str) -> Option<OsString> {
        self.hints.get(key.as_bytes()).map(OsString::from_vec)
    }

    /// A bare name is looked for in the hint `path`, on the `PATH`, and in the child's directory.
    fn find(&self, here: &Path, directory: &Path) -> Result<PathBuf> {
        let name = Path::new(OsStr::from_bytes(&self.program));
        let lists = [self.hint("path"), std::env::var_os("PATH")];
        let lists = lists.iter().flatten().filter(|_| !self.program.contains(&b'/'));
        let places = lists.flat_map(std::env::split_paths).chain([directory, here].map(Into::into));
        let is_executable =
            |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
        let found = places.map(|place| here.join(place).join(name)).find(is_executable);
        found.ok_or_else(|| {
            error!(Spawn, "there is no executable program {}: check the path", name.display())
        })
    }

    fn application(&self, number: u32) -> Result<Application> {
        ensure!(self.ranks > 0, Argument, "maxprocs is {}, and must be positive", self.ranks);
        let here = rustix::process::getcwd(Vec::new())
            .map_err(|error| error!(Spawn, "the current directory has no name: {error}"))?;
        let here = PathBuf::from(OsString::from_vec(here.into_bytes()));
        let directory = self.hint("wdir").map_or(here.clone(), |wanted| here.join(wanted));
        ensure!(
            directory.is_dir(),
            Spawn,
            "there is no directory {}: check the hint wdir",
            directory.display()
        );
        let settings = self.hints.get(b"env").unwrap_or_default();
        let setting = |line: &[u8]| {
            let (name, value) = line.split_at(line.iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
        };
        Ok(Application {
            ranks: self.ranks as u32,
            number,
            path: portable(self.find(&here, &directory)?),
            name: OsStr::from_bytes(&self.program).into(),
            arguments: self.arguments.iter().cloned().map(OsString::from_vec).collect(),
            directory: Some(portable(directory)),
            environment: settings.split(|&byte| byte == b'\n').filter_map(setting).collect(),
        })
    }
}

/// Returns the new communicator's number, and the first child.
fn start(mpi: Mpi, parents: &Communicator, commands: &[Command]) -> Result<[u64; 2]> {
    let applications =
        commands.iter().zip(0..).map(|(command, number)| command.application(number));
    let request =
        Request { serial: u32::MAX, call: Call::Spawn(applications.collect::<Result<_>>()?) };
    ensure!(
        codec::encode(&request).len() <= SPAWN_BYTES,
        Spawn,
        "the commands may have {SPAWN_BYTES} bytes in all: send the rest in a message"
    );
    let first =
        Rank(progress::ask(mpi, request.call).map_err(|refusal| error!(Spawn, "{refusal}"))?);
    let number = founding::fresh_number(mpi);
    let members = parents.local.members.iter().map(|member| u64::from(member.0));
    let introduction = Vec::from_iter(members.chain([number]));
    mpi.endpoint().engine.meet(first);
    for words in [&[introduction.len() as u64][..], &introduction] {
        run(mpi, across(mpi).send(first, cast_slice::<_, u8>(words)))?;
    }
    Ok([number, first.0.into()])
}

/// `commands` reads the arguments that only the root gives. `tell` hears how many children were asked for, and
/// whether they have started.
pub fn spawn(
    mpi: Mpi,
    parents: &Shared<Communicator>,
    root: i32,
    commands: impl FnOnce() -> Result<Vec<Command>>,
    tell: impl FnOnce(usize, bool) -> Result,
) -> Result<Shared<Communicator>> {
    parents.check_intra()?;
    let root = parents.local.place(root.into()).map_err(|error| error.of_class(Class::Root))?;
    let (mut count, mut outcome) = (0, Ok([0; 2]));
    if parents.rank == root {
        outcome = commands().and_then(|commands| {
            ensure!(!commands.is_empty(), Argument, "no command is given");
            count = commands.iter().map(|command| command.ranks.max(0) as u64).sum();
            start(mpi, parents, &commands)
        });
    }
    // The other parents wait for the root, so they hear of its errors too.
    let team = parents.team(mpi);
    let [number, first] = *outcome.as_ref().unwrap_or(&[0; 2]);
    let [number, first, count] = run(mpi, team.share_value(root, [number, first, count]))?;
    if number == 0 {
        let cause = outcome.as_ref().err().map(|error| error.to_string().into_bytes());
        let cause = run(mpi, team.share_list(root, cause.unwrap_or_default()))?;
        tell(count as usize, false)?;
        outcome?;
        return Err(Error::new(Class::Spawn, String::from_utf8_lossy(&cause)));
    }
    let children = group::of(mpi, (first..first + count).map(|rank| Rank(rank as u32)));
    let new = founding::between(mpi, number, parents.local.clone(), children)?.child_of(parents);
    run(mpi, new.whole_team(mpi, Kind::Internal).barrier())?;
    tell(count as usize, true).map(|()| new)
}

/// A child's side of the spawn, when MPI starts in it.
pub fn meet_parents(mpi: Mpi) -> Result {
    let Some(root) = mpi.endpoint().mailbox.world().parent else { return Ok(()) };
    let (world, mut introduction) = (mpi.world(), Vec::<u64>::new());
    if world.rank == 0 {
        let receive =
            |words: u64| run(mpi, across(mpi).receive(root, words as usize * size_of::<u64>()));
        introduction =
            bytemuck::pod_collect_to_vec(&receive(bytemuck::pod_read_unaligned(&receive(1)?))?);
    }
    let mut introduction = run(mpi, world.team(mpi).share_list(0, introduction))?;
    let number = introduction.pop().expect("the number comes last");
    let parents = group::of(mpi, introduction.into_iter().map(|member| Rank(member as u32)));
    let new = Entry::new(founding::between(mpi, number, world.local.clone(), parents)?);
    new.set_name(b"MPI_COMM_PARENT");
    mpi.parent.set(Some(mpi.communicators.share(&new)?));
    run(mpi, new.whole_team(mpi, Kind::Internal).barrier())
}
