//! How many ranks a launcher starts, and on which of its script's [nodes](cmde_protocol::nodes).

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use cmde_client::outcome::{say, usage};
use cmde_protocol::limits::RANKS;
use cmde_protocol::nodes;

use super::hosts::Host;

#[derive(Clone, Default)]
pub struct Layout {
    /// `srun` spreads ranks evenly, where `mpiexec` fills one node after another.
    pub is_sruns: bool,
    pub nodes: Option<u32>,
    pub per_node: Option<u32>,
    pub hosts: Vec<Host>,
    pub excluded: Vec<Host>,
    /// The first node that may be used.
    pub first: u32,
    pub is_cyclic: bool,
}

/// What the script holds, by its variables, which it may have changed.
pub struct Held {
    /// The tasks and the cores of each node.
    nodes: Vec<(u32, u32)>,
    /// How many ranks `srun` starts, and `mpiexec`.
    usual: [Option<u32>; 2],
    tasks_per_node: u32,
    cores_per_task: u32,
}

impl Held {
    pub fn around() -> Option<Self> {
        let number = |name| {
            std::env::var(name).ok()?.parse().ok().filter(|count| (1..=RANKS).contains(count))
        };
        let each = |name| {
            Some(
                nodes::read_counts(&std::env::var(name).ok()?)?
                    .into_iter()
                    .map(|count| count.clamp(1, RANKS))
                    .cycle(),
            )
        };
        let nodes = each("SLURM_TASKS_PER_NODE")?
            .zip(each("SLURM_JOB_CPUS_PER_NODE")?)
            .take(number("SLURM_JOB_NUM_NODES")? as usize);
        Some(Self {
            nodes: nodes.collect(),
            usual: ["SLURM_NTASKS", "PBS_NP"].map(number),
            tasks_per_node: number("SLURM_NTASKS_PER_NODE").unwrap_or(1),
            cores_per_task: number("SLURM_CPUS_PER_TASK").unwrap_or(1),
        })
    }

    pub fn cores(&self) -> u32 {
        self.nodes.iter().map(|(_, cores)| cores).sum()
    }
}

impl Layout {
    fn names_nodes(&self) -> bool {
        self.nodes.is_some()
            || !self.hosts.is_empty()
            || !self.excluded.is_empty()
            || self.first > 0
    }

    /// The nodes that may be used, each with its slots. A node may come several times, as in PBS's file.
    fn seats(&self, held: Option<&Held>) -> Result<Vec<(u32, u32)>> {
        let count = held.map_or(self.nodes.unwrap_or(1), |held| held.nodes.len() as u32);
        let (mut known, mut others) =
            (BTreeMap::from_iter((0..count).map(|node| (nodes::name(node), node))), 0..);
        // Other names, such as the one that `hostname` prints, stand for the nodes in their order.
        let mut node_of = |name: &String| {
            *known.entry(name.clone()).or_insert_with(|| others.next().unwrap_or(0))
        };
        let named = Vec::from_iter(self.hosts.iter().map(|(name, slots)| (node_of(name), *slots)));
        if !self.is_sruns && !named.is_empty() && self.per_node.is_none() {
            return Ok(named);
        }
        let mut taken = BTreeSet::from_iter(self.excluded.iter().map(|(name, _)| node_of(name)));
        let distinct = BTreeSet::from_iter(named.iter().map(|(node, _)| node)).len();
        let wanted =
            Some(distinct.max(self.nodes.unwrap_or(0) as usize)).filter(|&wanted| wanted > 0);
        let free = named
            .iter()
            .map(|&(node, _)| node)
            .chain(self.first..count)
            .filter(|&node| taken.insert(node));
        let slots = |node: u32| {
            self.per_node
                .or(held.and_then(|held| Some(held.nodes.get(node as usize)?.0)))
                .unwrap_or(1)
        };
        let seats =
            Vec::from_iter(free.take(wanted.unwrap_or(usize::MAX)).map(|node| (node, slots(node))));
        if seats.len() < wanted.unwrap_or(1) {
            return Err(usage(format!(
                "the run asks for {} nodes, and can have {} of the job's {count}: submit it with a larger --nodes",
                wanted.unwrap_or(1),
                seats.len()
            )));
        }
        Ok(seats)
    }

    /// For a launch that does not say, whose ranks have so many `cores` if it says that.
    pub fn ranks(&self, held: Option<&Held>, cores: Option<u32>) -> Result<Option<u32>> {
        let seats = self.seats(held)?;
        let all = seats.iter().map(|(_, slots)| slots).sum();
        let goes_by_seats = self.per_node.is_some() || (!self.is_sruns && !self.hosts.is_empty());
        let Some(held) = held.filter(|_| !goes_by_seats) else {
            return Ok((goes_by_seats || self.names_nodes()).then_some(all));
        };
        let own_cores: u32 =
            seats.iter().filter_map(|&(node, _)| Some(held.nodes.get(node as usize)?.1)).sum();
        let (room, usual) = (
            own_cores / cores.unwrap_or(held.cores_per_task),
            held.usual[usize::from(!self.is_sruns)].unwrap_or(all),
        );
        // As under Slurm, tasks that the script has asked for by number keep to that on fewer nodes.
        let were_asked_for = usual == held.nodes.iter().map(|(tasks, _)| tasks).sum::<u32>();
        let ranks = match self.names_nodes() && !(were_asked_for && usual <= room) {
            true => usual.min(seats.len() as u32 * held.tasks_per_node),
            false => usual,
        };
        Ok(Some(if cores.is_some() { ranks.min(room.max(1)) } else { ranks }))
    }

    /// There the hosts only count ranks, and the nodes may be those of a real Slurm.
    pub fn ranks_outside_a_script(&self) -> Result<u32> {
        let held = Held::around().filter(|_| self.per_node.is_some() || self.names_nodes());
        Ok(self.ranks(held.as_ref(), None)?.unwrap_or(1))
    }

    pub fn tell_of_other_hosts(&self) {
        let own = cmde_transport::Member::host_name();
        if let Some((name, _)) = self
            .hosts
            .iter()
            .find(|(name, _)| !["localhost", "127.0.0.1", &own].contains(&&name[..]))
        {
            say(format_args!(
                "cmde chooses the hosts itself, so no rank need run on {name}: --cluster names a cluster"
            ));
        }
    }

    /// The node of each rank.
    pub fn place(&self, ranks: u32, held: &Held) -> Result<Vec<u32>> {
        let seats = self.seats(Some(held))?;
        let all: u32 = seats.iter().map(|(_, slots)| slots).sum();
        if self.is_sruns && self.per_node.is_some() && ranks > all {
            return Err(usage(format!(
                "{ranks} tasks do not fit on {} nodes with that --ntasks-per-node: change one of them",
                seats.len()
            )));
        }
        let spreads = self.is_cyclic
            || (self.is_sruns && (self.per_node.is_none() || self.nodes.is_some() && ranks < all));
        if !spreads {
            let filled =
                seats.iter().flat_map(|&(node, slots)| std::iter::repeat_n(node, slots as usize));
            return Ok(filled.cycle().take(ranks as usize).collect());
        }
        let rounds = 0..seats.iter().map(|&(_, slots)| slots).max().unwrap_or(1);
        let dealt = rounds.flat_map(|round| {
            seats.iter().filter(move |(_, slots)| round < *slots).map(|&(node, _)| node)
        });
        let mut nodes = Vec::from_iter(dealt.cycle().take(ranks as usize));
        (!self.is_cyclic).then(|| nodes.sort_unstable());
        Ok(nodes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launcher_deals_ranks_out_in_its_own_way() {
        let held = Held {
            nodes: vec![(2, 2); 3],
            usual: [Some(6); 2],
            tasks_per_node: 2,
            cores_per_task: 1,
        };
        let nodes = |layout: Layout, ranks: Option<u32>| {
            let placed = layout
                .ranks(Some(&held), None)
                .and_then(|usual| layout.place(ranks.or(usual).unwrap(), &held));
            placed.map_or("refused".into(), |nodes| {
                String::from_iter(nodes.iter().map(u32::to_string))
            })
        };
        let (srun, mpiexec) = (|| Layout { is_sruns: true, ..Layout::default() }, Layout::default);
        assert_eq!([None, Some(4)].map(|ranks| nodes(srun(), ranks)), ["001122", "0012"]);
        assert_eq!([None, Some(4)].map(|ranks| nodes(mpiexec(), ranks)), ["001122", "0011"]);
        assert_eq!(nodes(Layout { is_cyclic: true, ..mpiexec() }, Some(4)), "0120");
        assert_eq!(nodes(Layout { per_node: Some(1), ..mpiexec() }, None), "012");
        assert_eq!(nodes(Layout { nodes: Some(1), first: 2, ..srun() }, None), "22");
        assert_eq!(
            nodes(
                Layout { hosts: vec![("127.0.0.3".into(), 1), ("other".into(), 2)], ..mpiexec() },
                None
            ),
            "200"
        );
        assert_eq!(nodes(Layout { nodes: Some(4), ..srun() }, None), "refused");
        assert_eq!(nodes(Layout { per_node: Some(1), ..srun() }, Some(4)), "refused");
    }
}
