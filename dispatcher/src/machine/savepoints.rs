//! Taking savepoints. Every rank stands still from its image until all have one, and the cut is then
//! checked by its counts and hashes, so nothing rests on timing. Any fault meanwhile abandons it.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::control::Order;
use cmde_protocol::job::OnDivergence;
use cmde_protocol::piece::Mark;
use cmde_protocol::savepoint::{Progress, Step};
use cmde_protocol::status::EventKind;
use cmde_protocol::terminal::Position;
use cmde_protocol::timeline::What;
use cmde_protocol::{JobId, Rank, Role, SavepointId};

use super::ending::{Tally, disagreement};
use super::{Change, Dispatcher, Job};
use crate::records::{Part, Savepoint};

/// The second is for when the first turns out to be damaged.
const KEPT: usize = 2;
/// Ranks that are ready take no images while they wait for one that is still uploading.
const PREPARE_MS: u64 = 120_000;
const CUT_MS: u64 = 4_000;
const FIRST_RETRY_MS: u64 = 50;
/// After so many failures in a row, some 13 s apart in all, users are told.
const TRIES: u32 = 8;
const TRIES_BEFORE_A_STEP: u32 = 5;
/// After so many refusals in a row, some 2 s apart in all, output is no longer held for one.
const REFUSALS: u32 = 5;

#[derive(Default)]
pub(super) struct Saves {
    /// Oldest first.
    pub kept: Vec<Savepoint>,
    under_way: Option<Saving>,
    /// When the last one was committed, or else the attempt began, and how long the last one took.
    since_ms: u64,
    cost_ms: Option<u64>,
    /// Set while the next is hurried or retried, in place of its schedule.
    due_ms: Option<u64>,
    failures: u32,
    /// Those of the failures that came from a rank, or from the lack of a checkpoint server.
    refusals: u32,
    has_warned: bool,
    /// Its only channel memory is leaving.
    is_stranded: bool,
}

struct Saving {
    draft: Savepoint,
    phase: Phase,
    began_ms: u64,
    deadline_ms: u64,
    /// The ranks that have yet to answer in this phase.
    awaited: BTreeSet<Rank>,
    cuts: BTreeMap<Rank, RankCut>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Preparing,
    Cutting,
    /// With `stay`, the attempt ends at the savepoint.
    Storing {
        stay: bool,
    },
}

struct RankCut {
    sent: Vec<(Rank, Mark)>,
    consumed: Vec<(Rank, Mark)>,
    output: [Position; 2],
}

impl Saves {
    pub fn new(kept: Vec<Savepoint>) -> Self {
        Self { kept, ..Self::default() }
    }

    pub fn ids(&self) -> impl Iterator<Item = SavepointId> {
        self.kept
            .iter()
            .chain(self.under_way.iter().map(|saving| &saving.draft))
            .map(|savepoint| savepoint.id)
    }

    /// Forgets all but the savepoints and their cost.
    pub fn restart(&mut self, now_ms: u64) {
        let kept = std::mem::take(&mut self.kept);
        *self = Self { since_ms: now_ms, cost_ms: self.cost_ms, ..Self::new(kept) };
    }

    /// The one that is under way, if no rank has been told to take its image for it yet.
    pub fn uncut(&self) -> Option<SavepointId> {
        let preparing = self.under_way.as_ref().filter(|saving| saving.phase == Phase::Preparing);
        preparing.map(|saving| saving.draft.id)
    }

    pub fn hurry(&mut self) {
        (self.due_ms, self.failures) = (Some(0), 0);
    }

    /// Whether it has this savepoint or a later one, or is past waiting for that.
    pub fn is_past_waiting_for(&self, id: SavepointId) -> bool {
        self.kept.last().is_some_and(|last| last.id >= id) || self.failures > TRIES_BEFORE_A_STEP
    }

    pub fn hurry_unless_failing(&mut self) {
        if self.failures == 0 {
            self.hurry();
        }
    }

    pub fn set_stranded(&mut self, is_stranded: bool) {
        if !std::mem::replace(&mut self.is_stranded, is_stranded) && is_stranded {
            self.hurry();
        }
    }

    /// Whether the job cannot be saved, as far as can be told.
    pub fn are_refused(&self) -> bool {
        self.refusals > REFUSALS
    }
}

impl Dispatcher {
    /// When the job's next savepoint begins, or the one that is under way is given up.
    pub(super) fn savepoint_due_ms(&self, job: &Job) -> u64 {
        let saves = &job.saves;
        let scheduled = || {
            let interval_ms = job.savepoint_interval_ms(saves.cost_ms, &self.fault_rate);
            saves.since_ms.saturating_add(interval_ms)
        };
        let deadline_ms = saves.under_way.as_ref().map(|saving| saving.deadline_ms);
        deadline_ms.or(saves.due_ms).unwrap_or_else(scheduled)
    }

    pub(super) fn advance_savepoint(&mut self, id: JobId) {
        let (now_ms, job) = (self.now_ms, &self.jobs[&id]);
        match &job.saves.under_way {
            _ if job.is_ending() => self.fail_savepoint(id, "the job is ending"),
            None if self.savepoint_due_ms(job) <= now_ms => self.begin_savepoint(id),
            Some(saving) if saving.deadline_ms <= now_ms => {
                let late = saving
                    .awaited
                    .first()
                    .map_or("the job's output".into(), |rank| format!("rank {rank}"));
                self.fail_savepoint(id, &format!("{late} was not ready in time"))
            }
            Some(saving) if saving.awaited.is_empty() => match saving.phase {
                Phase::Preparing => self.ask_all(id, Phase::Cutting, CUT_MS, |_| Step::Cut),
                Phase::Cutting => self.check_cut(id),
                Phase::Storing { stay } => self.commit_savepoint(id, stay),
            },
            _ => {}
        }
    }

    fn begin_savepoint(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let is_linked =
            |executor| self.presence.get(&executor).is_some_and(|presence| presence.link.is_some());
        let absent = job.record.ranks.iter().position(|rank| {
            !rank.finished && (rank.pid.is_none() || !rank.executor.is_some_and(is_linked))
        });
        if let Some(rank) = absent {
            return self.note_savepoint_failure(id, &format!("rank {rank} has no process"), false);
        }
        if self.up(Role::CheckpointServer).next().is_none() {
            self.job(id).saves.refusals += 1;
            return self.note_savepoint_failure(id, "there is no checkpoint server", false);
        }
        self.cluster.last_savepoint.0 += 1;
        self.cluster_is_dirty = true;
        let draft = Savepoint {
            id: self.cluster.last_savepoint,
            job: id,
            output_end: 0,
            output_lengths: [0; 2],
            is_a_halt: false,
            printed: Vec::new(),
            needs: job.record.ranks.iter().map(|rank| rank.needs).collect(),
            parts: BTreeMap::new(),
        };
        let (began_ms, kept) = (self.now_ms, Vec::from_iter(job.saves.ids()));
        self.job(id).saves.under_way = Some(Saving {
            draft,
            phase: Phase::Preparing,
            began_ms,
            deadline_ms: 0,
            awaited: BTreeSet::new(),
            cuts: BTreeMap::new(),
        });
        self.ask_all(id, Phase::Preparing, PREPARE_MS, |_| Step::Prepare { kept: kept.clone() });
    }

    fn ask_all(
        &mut self,
        id: JobId,
        phase: Phase,
        within_ms: u64,
        mut step: impl FnMut(Rank) -> Step,
    ) {
        let deadline_ms = self.now_ms.saturating_add(within_ms);
        let job = self.job(id);
        let placed = job.placed();
        let Some(saving) = &mut job.saves.under_way else { return };
        (saving.phase, saving.deadline_ms) = (phase, deadline_ms);
        saving.awaited = placed.iter().map(|(life, _)| life.rank).collect();
        let savepoint = saving.draft.id;
        for (life, executor) in placed {
            self.order(executor, Order::Savepoint(life, savepoint, step(life.rank)));
        }
    }

    pub(super) fn handle_savepoint_progress(
        &mut self,
        id: JobId,
        rank: Rank,
        savepoint: SavepointId,
        progress: Progress,
    ) {
        let under_way = self.job(id).saves.under_way.as_mut();
        let Some(saving) = under_way.filter(|saving| saving.draft.id == savepoint) else { return };
        match (progress, saving.phase) {
            (Progress::Failed(cause), _) => {
                self.job(id).saves.refusals += 1;
                return self.fail_savepoint(id, &cause);
            }
            (Progress::Prepared, Phase::Preparing) => {}
            (Progress::Cut { sent, consumed, output }, Phase::Cutting) => {
                saving.cuts.insert(rank, RankCut { sent, consumed, output });
            }
            (Progress::Stored(saved), Phase::Storing { .. }) => {
                saving.draft.parts.insert(rank, Part::Running(saved));
            }
            _ => return,
        }
        saving.awaited.remove(&rank);
    }

    /// Lets the ranks go on, once the stored output is exactly what they had printed by the cut.
    fn check_cut(&mut self, id: JobId) {
        let job = self.job(id);
        let checks_output = job.checks_output();
        let Some(Saving { draft, cuts, .. }) = &mut job.saves.under_way else { return };
        let ranks = &job.record.ranks;
        let streams = || {
            cuts.iter().flat_map(|(rank, cut)| ranks[rank.index()].printed.iter().zip(&cut.output))
        };
        let tallies: Vec<Tally> = (0..)
            .map(Rank)
            .zip(ranks)
            .map(|(rank, record)| match cuts.get(&rank) {
                Some(cut) => (&cut.sent[..], &cut.consumed[..]),
                None => (&record.sent[..], &record.consumed[..]),
            })
            .collect();
        let compares_hashes = job.spec.on_divergence != OnDivergence::Ignore;
        let is_behind = |(printed, cut): (&Position, &Position)| match checks_output {
            true => printed != cut && !printed.is_before(*cut),
            false => printed.line > cut.line,
        };
        if streams().any(is_behind) || disagreement(&tallies, compares_hashes).is_some() {
            return self.fail_savepoint(id, "a rank is still replaying");
        }
        if streams().any(|(printed, cut)| printed.is_before(*cut)) {
            return;
        }
        let mut arriving = vec![Vec::new(); ranks.len()];
        for (sender, (sent, _)) in (0..).map(Rank).zip(tallies) {
            for (receiver, mark) in sent {
                arriving
                    .get_mut(receiver.index())
                    .into_iter()
                    .for_each(|marks| marks.push((sender, *mark)));
            }
        }
        let end = job.record.output.end;
        (draft.output_end, draft.output_lengths) = (end.offset, end.lengths);
        draft.printed = ranks.iter().map(|rank| rank.printed).collect();
        for (rank, record) in (0..).map(Rank).zip(ranks).filter(|(_, record)| record.finished) {
            draft.parts.insert(
                rank,
                Part::Finished { sent: record.sent.clone(), consumed: record.consumed.clone() },
            );
        }
        let stay = job.saves.is_stranded || !job.suspenders.is_empty();
        draft.is_a_halt = !job.suspenders.is_empty();
        let step = |rank: Rank| Step::Store {
            arriving: std::mem::take(&mut arriving[rank.index()]),
            stay,
        };
        self.ask_all(id, Phase::Storing { stay }, u64::MAX, step);
    }

    fn commit_savepoint(&mut self, id: JobId, stay: bool) {
        let now_ms = self.now_ms;
        let job = self.job(id);
        let Some(Saving { draft, began_ms, .. }) = job.saves.under_way.take() else { return };
        let saves = &mut job.saves;
        let is_wanted_again = saves.is_stranded || !job.suspenders.is_empty();
        (saves.since_ms, saves.cost_ms) = (now_ms, Some(now_ms - began_ms));
        (saves.due_ms, saves.failures, saves.refusals) = (is_wanted_again.then_some(0), 0, 0);
        job.release_output(draft.output(), draft.printed.clone());
        let record = job.edit();
        record.savepoints += 1;
        (record.fruitless_attempts, record.longest_fruitless_ms) = (0, 0);
        record.spent.saved_ms = began_ms;
        job.mark(now_ms, What::Savepoint);
        job.is_from_backup = false;
        job.saves.kept.push(draft.clone());
        let surplus = (job.saves.kept.len() > KEPT).then(|| job.saves.kept.remove(0).id);
        self.ready.changes.push(Change::Savepoint(Box::new(draft)));
        self.ready.changes.extend(surplus.map(Change::DropSavepoint));
        self.images.has_changed = true;
        self.should_place |= self.jobs[&id].spec.script().is_some();
        if stay {
            self.rewind(id);
        }
    }

    /// Abandons the savepoint that is under way, if there is one.
    pub(super) fn fail_savepoint(&mut self, id: JobId, cause: &str) {
        if self.jobs[&id].saves.under_way.is_some() {
            self.ask_all(id, Phase::Preparing, 0, |_| Step::Abandon);
            self.job(id).saves.under_way = None;
            self.images.has_changed = true;
            self.note_savepoint_failure(id, cause, true);
        }
    }

    /// What is not `worth_telling` shows in the job's status already.
    fn note_savepoint_failure(&mut self, id: JobId, cause: &str, worth_telling: bool) {
        let now_ms = self.now_ms;
        // A step may be waiting for it.
        self.should_place |= self.jobs[&id].spec.script().is_some();
        let job = self.job(id);
        let saves = &mut job.saves;
        saves.due_ms = Some(now_ms + (FIRST_RETRY_MS << saves.failures.min(TRIES + 2)));
        saves.failures += 1;
        if saves.failures <= TRIES {
            return;
        }
        if worth_telling && !std::mem::replace(&mut saves.has_warned, true) {
            job.note(
                now_ms,
                EventKind::Warning,
                format!("the job takes no savepoint for now, because {cause}"),
            );
        }
        self.answer_suspenders(
            id,
            Err(format!("job {id} runs on: it cannot take a savepoint, because {cause}")),
        );
    }
}
