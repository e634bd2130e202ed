//! The ranks that must be on one executor, since they share a window's memory or have been told that they could.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::Rank;
use cmde_protocol::pmi::Sharers;

use super::Job;
use crate::records::Node;

impl Job {
    pub fn node(&self, rank: Rank) -> Option<Node> {
        self.record.ranks.get(rank.index())?.node
    }

    /// These ranks, and those that must be with any of them.
    pub fn with_their_nodes(&self, mut ranks: BTreeSet<Rank>) -> BTreeSet<Rank> {
        let nodes =
            BTreeSet::from_iter(ranks.iter().filter_map(|&rank| Some(self.node(rank)?.first)));
        let is_bound =
            |rank: &Rank| self.node(*rank).is_some_and(|node| nodes.contains(&node.first));
        ranks.extend((0..self.ranks()).map(Rank).filter(is_bound));
        ranks
    }

    /// Makes these ranks one node. It must hold the nodes that they are in.
    pub fn bind(&mut self, ranks: &BTreeSet<Rank>, shares_memory: bool) {
        let Some(&first) = ranks.first() else { return };
        let node = Some(Node { first, shares_memory });
        if ranks.iter().any(|&rank| self.node(rank) != node) {
            ranks.iter().for_each(|rank| self.edit().ranks[rank.index()].node = node);
        }
    }

    pub fn shares_memory(&self, rank: Rank) -> bool {
        self.node(rank).is_some_and(|node| node.shares_memory)
    }

    /// The log could bring a sharer a message before the store that it announces has been made again. So such
    /// a group is never replayed.
    pub fn goes_back_with_a_sharer(&self, rank: Rank) -> bool {
        self.group_of(rank).into_iter().any(|member| self.shares_memory(member))
    }

    /// For each rank that shares memory and has not finished.
    pub fn sharers(&self) -> BTreeMap<Rank, Sharers> {
        let mut nodes = BTreeMap::<Rank, Vec<Rank>>::new();
        for (rank, record) in self.record.each_rank().filter(|(_, record)| !record.finished) {
            if let Some(Node { first, shares_memory: true }) = record.node {
                nodes.entry(first).or_default().push(rank);
            }
        }
        let each = |(node, all): (Rank, Vec<Rank>)| {
            let sharers = Sharers { node, ranks: all.len() as u32 };
            all.into_iter().map(move |rank| (rank, sharers))
        };
        nodes.into_iter().flat_map(each).collect()
    }
}
