//! A job's worlds: the ranks that it began with, and those of each spawn. Each rank has its own program.

use cmde_protocol::Rank;
use cmde_protocol::conduct::Signal;
use cmde_protocol::control::Start;
use cmde_protocol::job::{Application, Program};
use cmde_protocol::pmi::World;
use cmde_protocol::ring::{Copies, Opening};
use cmde_protocol::status::EventKind;

use super::Job;
use crate::records::{Member, RankRecord, Spawn};

impl Job {
    /// How many ranks it has by now.
    pub fn ranks(&self) -> u32 {
        self.spec.ranks.max(self.record.ranks.len() as u32)
    }

    /// How many it would have if it went back.
    pub fn saved_ranks(&self) -> u32 {
        self.saves.kept().last().map_or(self.spec.ranks, |savepoint| savepoint.parts.len() as u32)
    }

    pub fn needs_a_slot(&self, rank: Rank) -> bool {
        !self.spec.conduct.overlaps && (rank.0 < self.spec.ranks || !self.spec.oversubscribes)
    }

    pub fn ranks_in_slots(&self) -> impl Iterator<Item = &RankRecord> {
        self.record
            .each_rank()
            .filter(|(rank, _)| self.needs_a_slot(*rank))
            .map(|(_, record)| record)
    }

    /// Returns the first of the new ranks. Their channels have yet to be arranged.
    pub fn add_world(
        &mut self,
        (parent, serial): (Rank, u32),
        applications: &[Application],
        count: u32,
        now_ms: u64,
    ) -> u32 {
        let (first, member) = (self.ranks(), self.is_one_group().then(Member::default));
        let (ranks, record) = (first..first + count, self.edit());
        for rank in ranks.clone() {
            let printed =
                record.output.passed_to_script.get(rank as usize).copied().unwrap_or_default();
            record.ranks.push(RankRecord {
                member: member.clone(),
                printed,
                ..RankRecord::default()
            });
        }
        if let Some(attempt) = record.current_mut() {
            // The last channel is the terminal's.
            let channels = ranks.clone().map(|_| Copies::unheld(Opening::Empty));
            attempt.plan.channels.splice(first as usize..first as usize, channels);
        }
        record.spawns.push(Spawn {
            parent,
            serial,
            ranks: ranks.clone(),
            applications: applications.into(),
            signals_before: record.signals.len(),
        });
        let noun = if count == 1 { "rank" } else { "ranks" };
        let message = format!("rank {parent} has spawned {noun} {}", Rank::list(ranks.map(Rank)));
        self.note_of_rank(now_ms, parent, EventKind::Spawned, message);
        first
    }

    /// The signals that the job has been sent since the rank was spawned.
    pub fn signals_of(&self, rank: Rank) -> Vec<Signal> {
        let spawn = self.record.spawns.iter().rfind(|spawn| spawn.ranks.contains(&rank.0));
        self.record.signals[spawn.map_or(0, |spawn| spawn.signals_before)..].into()
    }

    /// Fills in the rank's world, and makes its own program the job's.
    pub fn specialise(&self, start: &mut Start) {
        let (rank, spawns) = (start.incarnation.rank, &self.record.spawns);
        let spawn = spawns.get(spawns.partition_point(|spawn| spawn.ranks.end <= rank.0));
        let (ranks, parent, all) =
            match (spawn.filter(|_| rank.0 >= self.spec.ranks), &self.spec.program) {
                (Some(spawn), _) => {
                    (spawn.ranks.clone(), Some(spawn.parent), &spawn.applications[..])
                }
                (None, Program::Several(all)) => (0..self.spec.ranks, None, &all[..]),
                (None, _) => (0..self.spec.ranks, None, &[][..]),
            };
        let own = Application::of_rank(all, rank.0 - ranks.start);
        start.world = World {
            first: Rank(ranks.start),
            ranks: ranks.len() as u32,
            application: own.map_or(0, |own| own.number),
            universe_size: self.spec.universe_size.unwrap_or(0).max(self.spec.ranks),
            parent,
        };
        let Some(Application { path, name, arguments, directory, environment, .. }) = own.cloned()
        else {
            return;
        };
        let spec = &mut start.spec;
        (spec.program, spec.arguments, start.directory) =
            (Program::File { path, name }, arguments, directory);
        for (name, value) in environment {
            spec.environment.retain(|(known, _)| *known != name);
            spec.environment.push((name, value));
        }
    }
}
