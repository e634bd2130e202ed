//! A script's *nodes*: the shape that it has asked for, which its variables, host files and steps agree on.
//! Ranks move between executors, so a node is no host, and its name leads to loopback.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nodes {
    pub count: u32,
    pub tasks: u32,
    /// Without it, tasks are spread evenly.
    pub tasks_per_node: Option<u32>,
    pub cores_per_task: u32,
    /// Each node is to be a whole executor. Its cores, once those are known.
    pub whole: Option<u32>,
    /// No number of tasks was asked for, so `mpiexec` fills a whole node.
    pub is_open: bool,
}

pub fn name(node: u32) -> String {
    match node {
        0 => "localhost".into(),
        _ => Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + node).to_string(),
    }
}

pub fn list(nodes: impl IntoIterator<Item = u32>) -> String {
    Vec::from_iter(nodes.into_iter().map(name)).join(",")
}

/// Slurm writes `8(x2),4` for 8, 8 and 4.
pub fn write_counts(counts: impl IntoIterator<Item = u32>) -> String {
    let run = |run: &[u32]| match run.len() {
        1 => run[0].to_string(),
        times => format!("{}(x{times})", run[0]),
    };
    Vec::from_iter(Vec::from_iter(counts).chunk_by(PartialEq::eq).map(run)).join(",")
}

pub fn read_counts(text: &str) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    for part in text.split(',') {
        let (count, times) = part.trim_end_matches(')').split_once("(x").unwrap_or((part, "1"));
        let (count, times): (u32, u16) = (count.parse().ok()?, times.parse().ok()?);
        counts.extend(std::iter::repeat_n(count, times.into()));
    }
    Some(counts)
}

impl Nodes {
    pub fn is_sound(&self) -> bool {
        let limits = 1..=crate::limits::RANKS;
        let counts = [
            self.tasks,
            self.cores_per_task,
            self.tasks_per_node.unwrap_or(1),
            self.whole.unwrap_or(1),
        ];
        (1..=self.tasks).contains(&self.count) && counts.iter().all(|count| limits.contains(count))
    }

    fn asked_tasks_on(&self, node: u32) -> u32 {
        match self.tasks_per_node {
            // Each later node keeps at least one.
            Some(most) => {
                (self.tasks - self.count).saturating_sub(node * (most - 1)).min(most - 1) + 1
            }
            None => self.tasks / self.count + u32::from(node < self.tasks % self.count),
        }
    }

    pub fn cores_on(&self, node: u32) -> u32 {
        self.whole.unwrap_or(0).max(self.asked_tasks_on(node) * self.cores_per_task)
    }

    pub fn tasks_on(&self, node: u32) -> u32 {
        if self.is_open {
            self.cores_on(node) / self.cores_per_task
        } else {
            self.asked_tasks_on(node)
        }
    }

    pub fn all_tasks(&self) -> u32 {
        (0..self.count).map(|node| self.tasks_on(node)).sum()
    }

    /// PBS's file of nodes, which has a line for each task.
    pub fn file(&self) -> String {
        (0..self.count)
            .map(|node| (name(node) + "\n").repeat(self.tasks_on(node) as usize))
            .collect()
    }

    pub fn variables(&self) -> Vec<(&'static [&'static str], String)> {
        let each = |count: fn(&Self, u32) -> u32| {
            write_counts((0..self.count).map(|node| count(self, node)))
        };
        vec![
            (&["SLURM_JOB_NODELIST", "SLURM_NODELIST"], list(0..self.count)),
            (&["SLURM_JOB_NUM_NODES", "SLURM_NNODES", "PBS_NUM_NODES"], self.count.to_string()),
            (&["SLURM_NTASKS", "SLURM_NPROCS"], self.tasks.to_string()),
            (&["SLURM_NTASKS_PER_NODE"], self.asked_tasks_on(0).to_string()),
            (&["SLURM_TASKS_PER_NODE"], each(Self::tasks_on)),
            (&["SLURM_JOB_CPUS_PER_NODE"], each(Self::cores_on)),
            (&["SLURM_CPUS_ON_NODE", "NCPUS"], self.cores_on(0).to_string()),
            (&["SLURM_CPUS_PER_TASK"], self.cores_per_task.to_string()),
            (&["PBS_NUM_PPN"], self.tasks_on(0).to_string()),
            (&["PBS_NP"], self.all_tasks().to_string()),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_is_on_one_node_and_every_node_has_a_task() {
        for (count, tasks, most) in (1..6).flat_map(|count| {
            (1..5)
                .flat_map(move |most| (count..=count * most).map(move |tasks| (count, tasks, most)))
        }) {
            for tasks_per_node in [None, Some(most)] {
                let nodes = Nodes {
                    count,
                    tasks,
                    tasks_per_node,
                    cores_per_task: 2,
                    whole: None,
                    is_open: false,
                };
                let each = Vec::from_iter((0..count).map(|node| nodes.tasks_on(node)));
                assert!(
                    each.iter().all(|on| (1..=most).contains(on)) && nodes.all_tasks() == tasks,
                    "{nodes:?}"
                );
                assert_eq!(read_counts(&write_counts(each.clone())), Some(each));
            }
        }
        assert_eq!(write_counts([8, 8, 4]), "8(x2),4");
    }
}
