//! What is known of one job while it is open, and how its events are noted.

use std::collections::BTreeMap;

use cmde_protocol::array::Array;
use cmde_protocol::chaos::Watch;
use cmde_protocol::job::JobSpec;
use cmde_protocol::ring::Plan;
use cmde_protocol::stall::Stall;
use cmde_protocol::status::{Event, EventKind};
use cmde_protocol::timeline::{Moment, What};
use cmde_protocol::{ComponentId, Life, LinkId, Rank};
use rand::SeedableRng;
use rand_pcg::Pcg64;

use super::{Change, savepoints, terminal};
use crate::records::{JobRecord, RankRecord};

const EVENTS_KEPT: usize = 1_000;

pub(super) struct Job {
    pub record: JobRecord,
    pub spec: JobSpec,
    /// Taken out of `spec`, which is then what its tasks have in common.
    pub array: Option<Array>,
    pub is_dirty: bool,
    pub saves: savepoints::Saves,
    /// Set while it waits for a server that has its savepoint.
    pub awaits_savepoint_until_ms: Option<u64>,
    /// Its savepoints may have been freed since.
    pub is_from_backup: bool,
    /// The last life of each rank that an injected kill has been sent to.
    pub doomed: BTreeMap<Rank, Life>,
    /// The clients that wait for it to be suspended.
    pub suspenders: Vec<LinkId>,
    pub stalls: BTreeMap<Rank, Stall>,
    pub was_throttled: bool,
    /// It was found too large for the executors that are up, and has not changed since.
    pub is_misfit: bool,
    pub warnings: Vec<String>,
    pub terminal: terminal::Terminal,
    /// The link of an attached job's submitter, and how much output it has taken.
    pub owner: Option<(LinkId, u64)>,
    /// Set while the submitter is away.
    pub owner_due_ms: Option<u64>,
    /// For a step: the incarnation of its script that is known to have got as far as its `srun`,
    /// when that was last heard, and how much output it has taken.
    pub reached_by: Option<Life>,
    pub asked_ms: Option<u64>,
    pub taken_by_script: u64,
    pub random: Pcg64,
    /// What each rank's executor was last told.
    pub watches: BTreeMap<Life, Watch>,
    pub unstored_moments: Vec<Moment>,
}

impl Job {
    pub fn new(record: JobRecord, mut spec: JobSpec) -> Self {
        let random = Pcg64::seed_from_u64(spec.chaos_seed);
        Self {
            record,
            array: spec.array.take(),
            spec,
            reached_by: None,
            asked_ms: None,
            taken_by_script: 0,
            is_dirty: false,
            saves: Default::default(),
            awaits_savepoint_until_ms: None,
            is_from_backup: false,
            doomed: BTreeMap::new(),
            suspenders: Vec::new(),
            stalls: BTreeMap::new(),
            was_throttled: false,
            is_misfit: false,
            warnings: Vec::new(),
            owner_due_ms: None,
            terminal: Default::default(),
            owner: None,
            random,
            watches: BTreeMap::new(),
            unstored_moments: Vec::new(),
        }
    }

    /// The record, to be changed and then stored.
    pub fn edit(&mut self) -> &mut JobRecord {
        self.is_dirty = true;
        &mut self.record
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.record.current.as_ref().map(|attempt| &attempt.plan)
    }

    pub fn is_ending(&self) -> bool {
        self.record.current.as_ref().is_some_and(|attempt| attempt.ending.is_some())
    }

    /// The current incarnation of each rank that has an executor.
    pub fn placed(&self) -> Vec<(Life, ComponentId)> {
        let life = |(rank, record): (Rank, &RankRecord)| {
            Some((
                Life { attempt: self.plan()?.attempt, rank, incarnation: record.incarnation },
                record.executor?,
            ))
        };
        (0..).map(Rank).zip(&self.record.ranks).filter_map(life).collect()
    }

    pub fn mark(&mut self, at_ms: u64, what: What) {
        self.edit().moments += 1;
        self.unstored_moments.push(Moment { at_ms, what });
    }

    pub fn take_moments(&mut self) -> Option<Change> {
        let moments = std::mem::take(&mut self.unstored_moments);
        let first = self.record.moments - moments.len() as u64;
        (!moments.is_empty()).then_some(Change::Moments { job: self.record.id, first, moments })
    }

    pub fn note(&mut self, at_ms: u64, kind: EventKind, message: String) -> &mut Event {
        tracing::info!(job = %self.record.id, "{message}");
        self.add_event(at_ms, kind, message)
    }

    pub fn note_of_rank(
        &mut self,
        at_ms: u64,
        rank: Rank,
        kind: EventKind,
        message: String,
    ) -> &mut Event {
        let RankRecord { incarnation, executor, .. } = self.record.ranks[rank.index()];
        tracing::info!(job = %self.record.id, rank = rank.0, incarnation = incarnation.0, "{message}");
        let event = self.add_event(at_ms, kind, message);
        (event.rank, event.executor) =
            (Some(rank.0), executor.map(|executor| executor.to_string()));
        event
    }

    /// Returns it, for the caller to fill in its details.
    fn add_event(&mut self, at_ms: u64, kind: EventKind, message: String) -> &mut Event {
        let record = self.edit();
        if record.events.len() == EVENTS_KEPT {
            record.events.pop_front();
            record.events_dropped += 1;
        }
        record.events.push_back(Event {
            at_ms,
            kind,
            rank: None,
            executor: None,
            image: None,
            replayed: None,
            message,
        });
        record.events.back_mut().expect("it was just added")
    }
}
