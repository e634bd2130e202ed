//! Making communicators. The first rank of those that take part gives the number, from a count of
//! its own, so it depends on the program alone, even while several are being made at once. Groups
//! that one call makes share the number, since they share no rank.

use std::rc::Rc;

use cmde_protocol::Rank;
use cmde_protocol::fragment::Purpose;
use cmde_protocol::limits::RANKS;
use cmde_protocol::pmi::Call;

use super::Communicator;
use super::group::{self, Group};
use crate::mpi::collective::Kind;
use crate::mpi::collective::team::Team;
use crate::mpi::point_to_point::valid_tag;
use crate::mpi::progress::{self, run};
use crate::mpi::request::Active;
use crate::mpi::request::status::Status;
use crate::mpi::topology::Topology;
use crate::mpi::{Blame, Entry, Id, Info, Mpi, Result, Shared, attribute};

pub type Made = Option<Shared<Communicator>>;

pub(super) fn fresh_number(mpi: Mpi) -> u64 {
    let founded = mpi.communicators_founded.get() + 1;
    mpi.communicators_founded.set(founded);
    founded * u64::from(RANKS) + u64::from(mpi.endpoint().engine.rank().0)
}

pub async fn agree_on_number(team: &Team) -> Result<u64> {
    team.share_value(0, if team.rank == 0 { fresh_number(team.mpi) } else { 0 }).await
}

fn copy(
    mpi: Mpi,
    old: &Shared<Communicator>,
    number: u64,
    hints: Option<&Info>,
) -> Shared<Communicator> {
    let new = Communicator::new(mpi, number, old.local.clone(), old.remote.clone())
        .expect("it has the same groups");
    new.hints.add_all(hints.unwrap_or(&old.hints).clone());
    Communicator { topology: old.topology.clone(), ..new }.child_of(old)
}

/// A communicator for a window or a file, which the program never sees.
pub fn private_copy(mpi: Mpi, old: &Shared<Communicator>) -> Result<Shared<Communicator>> {
    Ok(copy(mpi, old, run(mpi, agree_on_number(&old.whole_team(mpi, Kind::PrivateCopy)))?, None))
}

pub fn duplicate(
    mpi: Mpi,
    old: Shared<Communicator>,
    hints: Option<&Info>,
) -> Result<Shared<Communicator>> {
    let new =
        copy(mpi, &old, run(mpi, agree_on_number(&old.whole_team(mpi, Kind::Duplicate)))?, hints);
    attribute::copy_all(mpi, &old, &new)?;
    Ok(new)
}

/// The program gets the handle now, and the number is filled in when it has been agreed on.
pub fn start_duplicate(
    mpi: Mpi,
    old: Shared<Communicator>,
    hints: Option<&Info>,
) -> Result<(Shared<Communicator>, Active)> {
    let (team, new) =
        (old.whole_team(mpi, Kind::Duplicate), copy(mpi, &old, super::UNNUMBERED, hints));
    let copied = attribute::copy_all(mpi, &old, &new);
    let numbered = new.clone();
    let work = async move {
        numbered.number.set(agree_on_number(&team).await?);
        Ok(Status::EMPTY)
    };
    if let Err(error) = copied {
        // The other ranks still need this one's part.
        let (request, _) = progress::spawn(mpi, Box::pin(work));
        mpi.endpoint().engine.release(request);
        return Err(error);
    }
    Ok((new, Active::spawn(mpi, Blame::of(&old), Box::pin(work))))
}

/// A rank without a colour gets no communicator. `topology` is for the one that this rank gets.
pub fn split(
    mpi: Mpi,
    old: &Shared<Communicator>,
    colour: Option<i64>,
    key: i64,
    topology: Option<Topology>,
) -> Result<Made> {
    let team = old.whole_team(mpi, Kind::Split);
    let number = if team.rank == 0 { fresh_number(mpi) } else { 0 };
    let offers = run(mpi, team.gather_values([colour.unwrap_or(-1), key, number as i64]))?;
    let Some(colour) = colour else { return Ok(None) };
    let part = |side: &Group| {
        let offer =
            |member: &Rank| offers[team.group.rank_of(*member).expect("everyone takes part")];
        let mut members: Vec<Rank> =
            side.members.iter().copied().filter(|member| offer(member)[0] == colour).collect();
        members.sort_by_key(|member| offer(member)[1]);
        group::of(mpi, members)
    };
    let (local, remote) = (part(&old.local), old.remote.as_ref().map(|remote| part(remote)));
    let new = Communicator::new(mpi, offers[0][2] as u64, local, remote);
    Ok(new.map(|new| Communicator { topology: topology.map(Rc::new), ..new }.child_of(old)))
}

pub fn split_by_colour(
    mpi: Mpi,
    old: &Shared<Communicator>,
    colour: Option<i32>,
    key: i32,
) -> Result<Made> {
    // MPICH takes a negative colour too, and programs give it hashes.
    split(mpi, old, colour.map(|colour| colour.cast_unsigned().into()), key.into(), None)
}

/// Ranks that are told that they can share memory are kept on one executor from then on.
pub fn split_by_type(
    mpi: Mpi,
    old: &Shared<Communicator>,
    is_by_memory: bool,
    key: i32,
) -> Result<Made> {
    let has_neighbours = is_by_memory && old.everyone.size() > 1;
    let node = has_neighbours.then(|| progress::ask(mpi, Call::Node).ok()).flatten();
    let own = old.local.members[old.rank].0;
    split(mpi, old, is_by_memory.then_some(node.unwrap_or(own).into()), key.into(), None)
}

fn check_within(old: &Communicator, group: &Group) -> Result {
    ensure!(old.local.contains(group), Group, "the group has a rank that the communicator lacks");
    Ok(())
}

/// On an intracommunicator, ranks may give different groups, if those share no rank.
pub fn create(mpi: Mpi, old: &Shared<Communicator>, group: &Group) -> Result<Made> {
    check_within(old, group)?;
    let place = group.rank_of(old.local.members[old.rank]);
    let colour = place.map(|_| if old.remote.is_some() { 0 } else { group.members[0].0.into() });
    split(mpi, old, colour, place.unwrap_or(0) as i64, None)
}

/// Only the ranks of `group` take part.
pub fn among(
    mpi: Mpi,
    group: Shared<Group>,
    context: u64,
    tag: i32,
) -> Result<Option<Communicator>> {
    let Some(rank) = group.rank_of(mpi.endpoint().engine.rank()) else { return Ok(None) };
    let team = Team::new(mpi, group.clone(), rank, context, tag);
    Ok(Communicator::new(mpi, run(mpi, agree_on_number(&team))?, group, None))
}

pub fn create_among(
    mpi: Mpi,
    old: &Shared<Communicator>,
    group: Shared<Group>,
    tag: i32,
) -> Result<Made> {
    old.check_intra()?;
    check_within(old, &group)?;
    Ok(among(mpi, group, old.context(Purpose::Founding), valid_tag(tag)?)?
        .map(|new| new.child_of(old)))
}

/// The leaders exchange their groups and a number each, of which the higher is used.
pub fn join(
    mpi: Mpi,
    local: &Shared<Communicator>,
    leader: i32,
    (bridge, remote_leader, tag): (Id<Communicator>, i32, i32),
) -> Result<Made> {
    local.check_intra()?;
    let (team, leader) = (local.next_team(mpi, Kind::Internal), local.local.place(leader.into())?);
    let mut theirs = Vec::new();
    if team.rank == leader {
        let bridge = mpi.get(bridge)?;
        let other = bridge.peers().member(remote_leader)?;
        let context = bridge.context(Purpose::Founding);
        let across = Team::new(mpi, team.group.clone(), team.rank, context, valid_tag(tag)?);
        let number = fresh_number(mpi);
        let ours: Vec<u64> =
            local.local.members.iter().map(|member| member.0.into()).chain([number]).collect();
        let length = run(mpi, across.swap_values(other, &[ours.len() as u64], 1))?[0];
        theirs = run(mpi, across.swap_values(other, &ours, length as usize))?;
        theirs[length as usize - 1] = theirs[length as usize - 1].max(number);
    }
    local.begin(&team);
    let mut theirs = run(mpi, team.share_list(leader, theirs))?;
    let number = theirs.pop().expect("the number comes last");
    let remote = group::of(mpi, theirs.into_iter().map(|member| Rank(member as u32)));
    Ok(Some(between(mpi, number, local.local.clone(), remote)?.child_of(local)))
}

pub fn between(
    mpi: Mpi,
    number: u64,
    local: Shared<Group>,
    remote: Shared<Group>,
) -> Result<Communicator> {
    ensure!(local.filtered(&remote, true).next().is_none(), Group, "the two groups share a rank");
    Communicator::new(mpi, number, local, Some(remote)).ok_or_else(|| {
        error!(Group, "this rank is not in the local group, or the remote one is empty")
    })
}

pub fn merge(mpi: Mpi, old: &Entry<Communicator>, is_high: bool) -> Result<Made> {
    old.remote()?;
    let team = old.whole_team(mpi, Kind::Internal);
    let number = if team.rank == 0 { fresh_number(mpi) } else { 0 };
    let offers = run(mpi, team.gather_values([is_high.into(), number]))?;
    let mut places: Vec<usize> = (0..team.size()).collect();
    places.sort_by_key(|&place| offers[place][0]);
    let merged = group::of(mpi, places.into_iter().map(|place| team.group.members[place]));
    Ok(Communicator::new(mpi, offers[0][1], merged, None).map(|new| new.child_of(old)))
}
