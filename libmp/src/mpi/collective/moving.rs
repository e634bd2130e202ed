//! The collectives that move data: their arguments, and the choice of an algorithm.

use cmde_protocol::Rank;
use cmde_protocol::limits::KIB;

use super::Kind;
use super::blocks::{Blocks, pack_all, unpack_all};
use super::movement::bounds;
use super::team::{Team, check_fits, check_size};
use super::{Plan, Role};
use crate::mpi::collective::Root;
use crate::mpi::endpoint::Destination;
use crate::mpi::error::zeroed;
use crate::mpi::{Buffer, Communicator, Given, Group, Mpi, Result};

/// Up to this, blocks of one size are better off forwarded than each sent to its rank. Beyond it,
/// logging them at every hop costs more than the messages that are saved.
const FORWARDED_BLOCK_BYTES: usize = 256;

/// From this size of a block on, an allgather's copies cost more than the messages that they save.
const DIRECT_BLOCK_BYTES: usize = 8 * KIB;
/// From this share for each rank on, a broadcast is scattered and then gathered. On a tree, its root
/// would send all of it once for each level.
const SCATTERED_SHARE_BYTES: usize = 64 * KIB;

pub(super) type Transfers = Vec<(Rank, Buffer)>;

/// One round, in which each block goes straight to its rank. Empty ones do not travel.
pub(super) fn directly(
    team: Team,
    comm: &Communicator,
    mut sends: Transfers,
    mut receives: Transfers,
    is_in_place: bool,
) -> Plan {
    sends.retain(|(_, block)| block.bytes() > 0);
    receives.retain(|(_, block)| block.bytes() > 0);
    Plan::new(team, comm, async move |team| {
        let mut round = team.round();
        round.is_lenient = true;
        // A send has read its block by the time that it returns.
        let (early, late) = sends.split_at(if is_in_place { sends.len() } else { 0 });
        early.iter().for_each(|(to, block)| round.send(*to, block));
        receives
            .iter()
            .for_each(|(from, block)| round.receive(*from, Destination::Program(block.clone())));
        late.iter().for_each(|(to, block)| round.lend(*to, block));
        round.finish().await.map(drop)
    })
}

/// Starts after this rank's own place, so that the ranks do not all send to one at once.
fn with_each(team: &Team, group: &Group, blocks: Vec<Buffer>) -> Transfers {
    let mut transfers: Transfers = group.members.iter().copied().zip(blocks).collect();
    transfers.rotate_left((team.rank + 1) % group.size());
    transfers
}

fn is_forwarded(blocks: Blocks, block: &Buffer, team: &Team) -> bool {
    blocks.is_even() && team.size() > 4 && (1..=FORWARDED_BLOCK_BYTES).contains(&block.bytes())
}

/// A rank's own block, which lies among `all` if it is given as `MPI_IN_PLACE`.
fn own_block(mpi: Mpi, given: Given, all: &[Buffer], rank: usize) -> Result<Buffer> {
    all.get(rank).filter(|_| given.0.is_in_place()).cloned().map_or_else(|| given.check(mpi), Ok)
}

pub fn barrier(mpi: Mpi, comm: &Communicator) -> Result<Plan> {
    let team = comm.with_both_groups(comm.next_team(mpi, Kind::Barrier));
    Ok(Plan::new(team, comm, async move |team| team.barrier().await))
}

pub fn broadcast(mpi: Mpi, given: Given, root: Root, comm: &Communicator) -> Result<Plan> {
    let team = comm.next_team(mpi, Kind::Broadcast);
    let (top, source) = match Role::of(comm, root)? {
        Role::Bystander => return Ok(Plan::new(team, comm, async |_| Ok(()))),
        Role::Root => {
            let (first, buffer) = (comm.peers().members[0], given.check(mpi)?);
            return Ok(Plan::new(team, comm, async move |team| team.send(first, &buffer).await));
        }
        Role::Within(root) => (root, team.parent(root)),
        Role::Facing(root) => (0, team.parent(0).or(Some(root))),
    };
    let buffer = given.check(mpi)?;
    if comm.remote.is_none() && team.size() > 4 {
        let in_shares = buffer.bytes() / team.size() >= SCATTERED_SHARE_BYTES;
        return Ok(Plan::new(team, comm, async move |team| {
            team.broadcast_as_root_chooses(top, &buffer, in_shares).await
        }));
    }
    Ok(Plan::new(team, comm, async move |team| {
        if let Some(source) = source {
            team.receive_into(source, &buffer).await?;
        }
        team.pass_down(top, &buffer).await
    }))
}

/// A gather, or with `scatters`, its reverse.
pub fn rooted(
    mpi: Mpi,
    scatters: bool,
    own: Given,
    all: Blocks,
    root: Root,
    comm: &Communicator,
) -> Result<Plan> {
    let team = comm.next_team(mpi, if scatters { Kind::Scatter } else { Kind::Gather });
    let (peers, role) = (comm.peers(), Role::of(comm, root)?);
    let is_root = role == Role::Root || role == Role::Within(team.rank);
    let blocks = if is_root { all.check(mpi, peers.size())? } else { Vec::new() };
    let mut single = match role {
        Role::Root | Role::Bystander => Vec::new(),
        Role::Facing(root) => vec![(root, own.check(mpi)?)],
        Role::Within(root) => {
            let own = own_block(mpi, own, &blocks, root)?;
            // Only a scatter's root knows the size of the blocks, since receivers may have room to spare.
            if !scatters && is_forwarded(all, &own, &team) {
                return Ok(gather_on_a_tree(team, comm, root, own, blocks));
            }
            vec![(team.member(root), own)]
        }
    };
    let mut many = if is_root { with_each(&team, peers, blocks) } else { Vec::new() };
    if own.0.is_in_place() && comm.remote.is_none() {
        single.clear();
        many.pop();
    }
    let (sends, receives) = if scatters { (many, single) } else { (single, many) };
    Ok(directly(team, comm, sends, receives, false))
}

fn gather_on_a_tree(
    team: Team,
    comm: &Communicator,
    root: usize,
    own: Buffer,
    blocks: Vec<Buffer>,
) -> Plan {
    Plan::new(team, comm, async move |team| {
        let Some(packed) = team.gather(root, own.packed()?).await? else { return Ok(()) };
        blocks.iter().try_for_each(|block| check_fits(own.bytes(), block.bytes()))?;
        for (block, bytes) in blocks.iter().zip(packed.chunks(own.bytes())) {
            block.unpack(0, bytes);
        }
        Ok(())
    })
}

pub fn all_gather(mpi: Mpi, own: Given, all: Blocks, comm: &Communicator) -> Result<Plan> {
    let (team, is_even) = (comm.next_team(mpi, Kind::AllGather), all.is_even());
    let blocks = all.check(mpi, comm.peers().size())?;
    if let Some(remote) = &comm.remote {
        let sends = with_each(&team, remote, vec![own.check(mpi)?; remote.size()]);
        let receives = with_each(&team, remote, blocks);
        return Ok(directly(team, comm, sends, receives, false));
    }
    let (is_in_place, own) = (own.0.is_in_place(), own_block(mpi, own, &blocks, team.rank)?);
    let all = bounds(blocks.iter().map(Buffer::bytes));
    // A rank whose blocks are too short must still take its peers' algorithm.
    let (own_bytes, expected) = (own.bytes(), blocks[team.rank].bytes());
    if (all[team.size()] / team.size()).max(if is_even { own_bytes } else { 0 })
        >= DIRECT_BLOCK_BYTES
    {
        let [sends, receives] = [vec![own; team.size()], blocks].map(|blocks| {
            let mut transfers = with_each(&team, comm.peers(), blocks);
            transfers.truncate(team.size() - usize::from(is_in_place));
            transfers
        });
        return Ok(directly(team, comm, sends, receives, false));
    }
    Ok(Plan::new(team, comm, async move |team| {
        team.defer(check_size(own_bytes, expected))?;
        let own = if team.has_failed() { zeroed(expected) } else { own.packed() };
        unpack_all(&blocks, &team.all_gather(own?, &all).await?);
        Ok(())
    }))
}

pub fn all_to_all(mpi: Mpi, sent: Blocks, received: Blocks, comm: &Communicator) -> Result<Plan> {
    let (team, peers) = (comm.next_team(mpi, Kind::AllToAll), comm.peers());
    let is_in_place = sent.is_in_place() && comm.remote.is_none();
    let incoming = received.check(mpi, peers.size())?;
    let outgoing = if is_in_place { incoming.clone() } else { sent.check(mpi, peers.size())? };
    if !is_in_place && received.is_even() {
        outgoing[0].check_apart(&incoming[0])?;
    }
    let (sent_bytes, expected) = (outgoing[0].bytes(), incoming[0].bytes());
    let larger = if sent_bytes > expected { &outgoing[0] } else { &incoming[0] };
    if comm.remote.is_none() && is_forwarded(received, larger, &team) {
        return Ok(Plan::new(team, comm, async move |team| {
            team.defer(check_size(sent_bytes, expected))?;
            if team.has_failed() {
                return team.all_to_all(vec![0; team.size()]).await.map(drop);
            }
            unpack_all(&incoming, &team.all_to_all(pack_all(&outgoing)?).await?);
            Ok(())
        }));
    }
    let [sends, receives] = [outgoing, incoming].map(|blocks| with_each(&team, peers, blocks));
    Ok(directly(team, comm, sends, receives, is_in_place))
}
