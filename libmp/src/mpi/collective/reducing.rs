//! The collectives that combine data: their arguments, and how they run between two groups.

use cmde_protocol::Rank;
use cmde_protocol::limits::KIB;

use super::Kind;
use super::movement::bounds;
use super::team::Team;
use super::{Plan, Role};
use crate::mpi::collective::Root;
use crate::mpi::error::{count, zeroed};
use crate::mpi::operation::{Operation, Reduction};
use crate::mpi::{Buffer, Communicator, Datatype, Id, Mpi, Numbers, Result, Shared};
use crate::sys::memory::Address;

/// From this size on, an allreduce saves more in bytes and arithmetic than twice the rounds cost.
const HALVED_BYTES: usize = 16 * KIB;

/// What every reduction is given, before anything is checked.
pub struct Operands {
    pub send: Address,
    pub receive: Address,
    pub datatype: Id<Datatype>,
    pub operation: Id<Operation>,
}

pub enum Shares {
    Even(i64),
    Varying(Numbers),
}

impl Operands {
    #[inline(always)]
    fn reduction(&self, mpi: Mpi) -> Result<(Reduction, Shared<Datatype>)> {
        let datatype = mpi.get(self.datatype)?;
        Ok((Reduction::new(mpi, mpi.get(self.operation)?, &datatype)?, datatype))
    }

    /// The reduction, its input and its output, for a rank that has both.
    #[inline(always)]
    fn check(
        &self,
        mpi: Mpi,
        sent: usize,
        received: usize,
        comm: &Communicator,
    ) -> Result<(Reduction, Buffer, Buffer)> {
        let (reduction, datatype) = self.reduction(mpi)?;
        let output = Buffer::new(self.receive, received, datatype.clone())?;
        let is_in_place = self.send.is_in_place() && comm.remote.is_none();
        let input =
            Buffer::new(if is_in_place { self.receive } else { self.send }, sent, datatype)?;
        if !is_in_place && !mpi.is_lenient.get() {
            input.check_apart(&output)?;
        }
        Ok((reduction, input, output))
    }

    pub fn reduce(self, mpi: Mpi, length: i64, root: Root, comm: &Communicator) -> Result<Plan> {
        let (team, role) = (comm.next_team(mpi, Kind::Reduce), Role::of(comm, root)?);
        let root = match role {
            Role::Bystander => return Ok(Plan::new(team, comm, async |_| Ok(()))),
            Role::Root => {
                let output = Buffer::new(self.receive, count(length)?, mpi.get(self.datatype)?)?;
                let first = comm.peers().members[0];
                return Ok(Plan::new(team, comm, async move |team| {
                    team.receive_into(first, &output).await
                }));
            }
            Role::Within(root) => team.member(root),
            Role::Facing(root) => root,
        };
        let length = count(length)?;
        let (reduction, input, output) = if role == Role::Within(team.rank) {
            let (reduction, input, output) = self.check(mpi, length, length, comm)?;
            (reduction, input, Some(output))
        } else {
            let (reduction, datatype) = self.reduction(mpi)?;
            (reduction, Buffer::new(self.send, length, datatype)?, None)
        };
        Ok(Plan::new(team, comm, async move |team| {
            match (team.reduce(input.packed()?, &reduction).await?, &output) {
                (Some(result), Some(output)) => output.unpack(0, &result),
                (Some(result), None) => team.send(root, &result[..]).await?,
                (None, Some(output)) => team.receive_into(team.member(0), output).await?,
                (None, None) => {}
            }
            Ok(())
        }))
    }

    pub fn all_reduce(self, mpi: Mpi, length: i64, comm: &Communicator) -> Result<Plan> {
        let (team, remote, length) =
            (comm.next_team(mpi, Kind::AllReduce), remote_leader(comm), count(length)?);
        let (reduction, input, output) = self.check(mpi, length, length, comm)?;
        if output.bytes() >= HALVED_BYTES
            && let (Reduction::Predefined(operation), None) = (&reduction, remote)
            && team.size() > 1
            && let Some(unit) = output.layout().unit.filter(|_| output.is_plain())
        {
            let (operation, unit) = (*operation, unit.size());
            return Ok(Plan::new(team, comm, async move |team| {
                team.all_reduce_in_halves([&input, &output], unit, operation).await
            }));
        }
        Ok(Plan::new(team, comm, async move |team| {
            let result = match remote {
                None => team.all_reduce(input.packed()?, &reduction).await?,
                Some(_) => {
                    let theirs = reduce_across(team, &input, &reduction, remote).await?;
                    team.broadcast(0, theirs.map_or_else(|| zeroed(output.bytes()), Ok)?).await?
                }
            };
            output.unpack(0, &result);
            Ok(())
        }))
    }

    pub fn reduce_scatter(self, mpi: Mpi, shares: Shares, comm: &Communicator) -> Result<Plan> {
        let (team, remote) = (comm.next_team(mpi, Kind::ReduceScatter), remote_leader(comm));
        let lengths = match shares {
            Shares::Even(length) => vec![count(length)?; team.size()],
            Shares::Varying(lengths) => {
                lengths.read(team.size())?.into_iter().map(count).collect::<Result<_>>()?
            }
        };
        let total = lengths.iter().copied().fold(0, usize::saturating_add);
        let (reduction, input, output) = self.check(mpi, total, lengths[team.rank], comm)?;
        let all = bounds(lengths.iter().map(|length| length * input.layout().size));
        Ok(Plan::new(team, comm, async move |team| {
            let result = reduce_across(team, &input, &reduction, remote).await?;
            output.unpack(0, &team.scatter(0, result.unwrap_or_default(), &all).await?);
            Ok(())
        }))
    }

    pub fn scan(
        self,
        mpi: Mpi,
        is_inclusive: bool,
        length: i64,
        comm: &Communicator,
    ) -> Result<Plan> {
        comm.check_intra()?;
        let (team, length) = (comm.next_team(mpi, Kind::Scan), count(length)?);
        let received = if is_inclusive || team.rank > 0 { length } else { 0 };
        let (reduction, input, output) = self.check(mpi, length, received, comm)?;
        Ok(Plan::new(team, comm, async move |team| {
            let result = team.scan(input.packed()?, &reduction, is_inclusive).await?;
            result.inspect(|result| output.unpack(0, result));
            Ok(())
        }))
    }
}

/// Returns at rank 0 the result over its own group, or over the other one if there is one.
async fn reduce_across(
    team: &Team,
    input: &Buffer,
    reduction: &Reduction,
    remote: Option<Rank>,
) -> Result<Option<Vec<u8>>> {
    match (team.reduce(input.packed()?, reduction).await?, remote) {
        (Some(ours), Some(other)) => {
            team.exchange(other, &ours, other, zeroed(ours.len())?).await.map(Some)
        }
        (result, _) => Ok(result),
    }
}

fn remote_leader(comm: &Communicator) -> Option<Rank> {
    comm.remote.as_ref().map(|remote| remote.members[0])
}
