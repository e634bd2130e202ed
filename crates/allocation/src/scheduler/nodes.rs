//! The nodes of the allocation that this process is in.

use std::net::{IpAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use cmde_protocol::nodes::read_counts;
use cmde_transport::{Member, own_ip_towards};

use super::{Scheduler, ask};

pub struct Node {
    pub name: String,
    pub cores: u32,
    /// The node's first line in PBS's file of nodes.
    pub line: usize,
}

pub struct Allocation {
    pub scheduler: Scheduler,
    pub nodes: Vec<Node>,
}

impl Allocation {
    /// `None` unless the allocation has several nodes, and this process is not one task of many.
    pub async fn around() -> Result<Option<Self>> {
        let variable = |name| std::env::var(name).ok();
        let is_several =
            |name| variable(name).and_then(|count| count.parse::<u32>().ok()) > Some(1);
        let mut nodes: Vec<Node> = Vec::new();
        let scheduler = if variable("CMDE_JOB_ID").is_some() || is_several("SLURM_STEP_NUM_TASKS") {
            return Ok(None);
        } else if let Some(list) =
            variable("SLURM_JOB_NODELIST").filter(|_| is_several("SLURM_JOB_NUM_NODES"))
        {
            let names = ask("scontrol", &["show", "hostnames", &list], "").await?;
            let cores = variable("SLURM_JOB_CPUS_PER_NODE")
                .and_then(|text| read_counts(&text))
                .unwrap_or_default();
            ensure!(
                cores.len() == names.lines().count(),
                "SLURM_JOB_CPUS_PER_NODE does not fit the nodes: --executors 1 keeps to this one"
            );
            let node = |(name, cores): (&str, u32)| Node { name: name.into(), cores, line: 0 };
            nodes.extend(names.lines().zip(cores).map(node));
            Scheduler::Slurm
        } else if let Some(path) = variable("PBS_NODEFILE") {
            let text = std::fs::read_to_string(&path).with_context(|| {
                format!("cannot read PBS_NODEFILE {path}: --executors 1 keeps to this node")
            })?;
            for (line, name) in text.split_whitespace().enumerate() {
                match nodes.iter_mut().find(|node| node.name == name) {
                    Some(node) => node.cores += 1,
                    None => nodes.push(Node { name: name.into(), cores: 1, line }),
                }
            }
            Scheduler::Pbs
        } else {
            return Ok(None);
        };
        Ok((nodes.len() > 1).then_some(Self { scheduler, nodes }))
    }

    /// The address at which the other nodes can call this one. A host's own name often leads to loopback.
    pub fn own_ip(&self) -> Result<IpAddr> {
        let names = self.nodes.iter().map(|node| node.name.clone()).chain([Member::host_name()]);
        let addresses = names.flat_map(|name| (name, 1).to_socket_addrs().into_iter().flatten());
        let mut own = addresses.filter_map(|address| own_ip_towards(address).ok()).peekable();
        let first = own.peek().copied();
        own.find(|ip| !ip.is_loopback()).or(first).context("no name of the allocation's nodes leads to an address: --executors 1 keeps to this node")
    }

    /// How many ranks each node gets, in proportion to its cores.
    pub fn shares(&self, ranks: u32) -> Vec<u32> {
        let mut shares = vec![0; self.nodes.len()];
        for _ in 0..ranks {
            let load =
                |place: usize| f64::from(shares[place] + 1) / f64::from(self.nodes[place].cores);
            let lightest =
                (0..shares.len()).min_by(|&one, &other| load(one).total_cmp(&load(other)));
            shares[lightest.unwrap_or(0)] += 1;
        }
        shares
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_follow_the_cores_that_slurm_names() {
        let nodes = read_counts("8(x2),4").unwrap().into_iter().map(|cores| Node {
            name: String::new(),
            cores,
            line: 0,
        });
        let allocation = Allocation { scheduler: Scheduler::Slurm, nodes: nodes.collect() };
        assert_eq!([20, 5].map(|ranks| allocation.shares(ranks)), [[8, 8, 4], [2, 2, 1]]);
    }
}
