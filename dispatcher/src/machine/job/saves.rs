//! Taking savepoints. Every rank stands still from its image until all have one, and the cut is then
//! checked by its counts and hashes, so nothing rests on timing. Any fault meanwhile abandons it.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::control::Order;
use cmde_protocol::fragment::Mark;
use cmde_protocol::job::OnDivergence;
use cmde_protocol::savepoint::{Instruction, Progress};
use cmde_protocol::status::EventKind;
use cmde_protocol::terminal::Position;
use cmde_protocol::timeline::What;
use cmde_protocol::{ComponentId, Rank, SavepointId};

use super::Job;
use crate::machine::{Change, FaultRate, Ready};
use crate::records::{Part, Savepoint};

/// The older savepoint is for when the newer turns out to be damaged.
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
pub struct Saves {
    /// Oldest first.
    kept: Vec<Savepoint>,
    under_way: Option<Saving>,
    /// When the last savepoint was committed, or else the attempt began, and how long the last one took.
    since_ms: u64,
    cost_ms: Option<u64>,
    /// Set while the next is hurried or retried, in place of its schedule.
    due_ms: Option<u64>,
    failures: u32,
    /// Those of the failures that came from a rank, or from the lack of a checkpoint server.
    refusals: u32,
    has_warned: bool,
    /// The job's only channel memory is leaving.
    is_stranded: bool,
    /// The job is from a backup, so its savepoints may have been freed since.
    may_be_freed: bool,
}

/// What the savepoint that is due or under way asks of the dispatcher.
pub enum Advance {
    Begin,
    Fail(String),
    /// With `stay`, the attempt ends at the savepoint.
    Commit {
        stay: bool,
    },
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
    pub fn new(kept: Vec<Savepoint>, now_ms: u64) -> Self {
        Self { kept, since_ms: now_ms, ..Self::default() }
    }

    /// Oldest first.
    pub fn kept(&self) -> &[Savepoint] {
        &self.kept
    }

    pub fn drop_kept(&mut self, is_bad: impl Fn(SavepointId) -> bool, ready: &mut Ready) {
        let bad = self.kept.extract_if(.., |savepoint| is_bad(savepoint.id));
        ready.changes.extend(bad.map(|savepoint| Change::DropSavepoint(savepoint.id)));
    }

    pub fn note_backup(&mut self) {
        self.may_be_freed = true;
    }

    pub fn may_be_freed(&self) -> bool {
        self.may_be_freed
    }

    pub fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    pub fn note_refusal(&mut self) {
        self.refusals += 1;
    }

    pub fn ids(&self) -> impl Iterator<Item = SavepointId> {
        let draft = self.under_way.as_ref().map(|saving| &saving.draft);
        self.kept.iter().chain(draft).map(|savepoint| savepoint.id)
    }

    /// Forgets all but the savepoints and their cost.
    pub fn restart(&mut self, now_ms: u64) {
        let Self { kept, cost_ms, may_be_freed, .. } = std::mem::take(self);
        *self = Self { cost_ms, may_be_freed, ..Self::new(kept, now_ms) };
    }

    /// The savepoint that is under way, if no rank has been told to take its image for it yet.
    pub fn uncut(&self) -> Option<SavepointId> {
        let preparing = self.under_way.as_ref().filter(|saving| saving.phase == Phase::Preparing);
        preparing.map(|saving| saving.draft.id)
    }

    pub fn hurry(&mut self) {
        (self.due_ms, self.failures) = (Some(0), 0);
    }

    /// Whether the job has this savepoint or a later one, or is past waiting for that.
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

/// Gives an order to an executor.
pub trait Orders: FnMut(ComponentId, Order) {}
impl<T: FnMut(ComponentId, Order)> Orders for T {}

impl Job {
    /// When the next savepoint begins, or the one that is under way is given up.
    pub fn savepoint_due_ms(&self, faults: &FaultRate) -> u64 {
        let saves = &self.saves;
        let scheduled =
            || saves.since_ms.saturating_add(self.savepoint_interval_ms(saves.cost_ms, faults));
        let deadline_ms = saves.under_way.as_ref().map(|saving| saving.deadline_ms);
        deadline_ms.or(saves.due_ms).unwrap_or_else(scheduled)
    }

    pub fn advance_savepoint(
        &mut self,
        faults: &FaultRate,
        now_ms: u64,
        order: impl Orders,
    ) -> Option<Advance> {
        match &self.saves.under_way {
            _ if self.is_stopping() => Some(Advance::Fail("the job is ending".into())),
            None => (self.savepoint_due_ms(faults) <= now_ms).then_some(Advance::Begin),
            Some(saving) if saving.deadline_ms <= now_ms => {
                let rank = saving.awaited.first();
                let late = rank.map_or("the job's output".into(), |rank| format!("rank {rank}"));
                Some(Advance::Fail(format!("{late} was not ready in time")))
            }
            Some(saving) if !saving.awaited.is_empty() => None,
            Some(saving) => match saving.phase {
                Phase::Preparing => {
                    self.ask_all(Phase::Cutting, now_ms + CUT_MS, |_| Instruction::Cut, order);
                    None
                }
                Phase::Cutting => self.check_cut(order),
                Phase::Storing { stay } => Some(Advance::Commit { stay }),
            },
        }
    }

    pub fn begin_savepoint(&mut self, id: SavepointId, now_ms: u64, order: impl Orders) {
        let draft = Savepoint {
            id,
            job: self.id(),
            output_end: 0,
            output_lengths: [0; 2],
            is_a_halt: false,
            printed: Vec::new(),
            needs: self.record.ranks.iter().map(|rank| rank.needs).collect(),
            parts: BTreeMap::new(),
        };
        let (kept, (deadline_ms, awaited, cuts)) =
            (Vec::from_iter(self.saves.ids()), Default::default());
        let phase = Phase::Preparing;
        self.saves.under_way =
            Some(Saving { draft, phase, began_ms: now_ms, deadline_ms, awaited, cuts });
        let prepare = |_| Instruction::Prepare { kept: kept.clone() };
        self.ask_all(phase, now_ms + PREPARE_MS, prepare, order);
    }

    fn ask_all(
        &mut self,
        phase: Phase,
        deadline_ms: u64,
        mut step: impl FnMut(Rank) -> Instruction,
        mut order: impl Orders,
    ) {
        let placed = self.placed();
        let Some(saving) = &mut self.saves.under_way else { return };
        (saving.phase, saving.deadline_ms) = (phase, deadline_ms);
        saving.awaited = placed.iter().map(|(incarnation, _)| incarnation.rank).collect();
        for (incarnation, executor) in placed {
            order(executor, Order::Savepoint(incarnation, saving.draft.id, step(incarnation.rank)));
        }
    }

    /// Fails with the cause if the rank refuses the savepoint.
    pub fn note_savepoint_progress(
        &mut self,
        rank: Rank,
        id: SavepointId,
        progress: Progress,
    ) -> Result<(), String> {
        let Some(saving) = self.saves.under_way.as_mut().filter(|saving| saving.draft.id == id)
        else {
            return Ok(());
        };
        match (progress, saving.phase) {
            (Progress::Failed(cause), _) => {
                self.saves.note_refusal();
                return Err(cause);
            }
            (Progress::Prepared, Phase::Preparing) => {}
            (Progress::Cut { sent, consumed, output }, Phase::Cutting) => {
                saving.cuts.insert(rank, RankCut { sent, consumed, output });
            }
            (Progress::Stored(saved), Phase::Storing { .. }) => {
                saving.draft.parts.insert(rank, Part::Running(saved));
            }
            _ => return Ok(()),
        }
        saving.awaited.remove(&rank);
        Ok(())
    }

    /// Lets the ranks go on, once the stored output is exactly what they had printed by the cut.
    fn check_cut(&mut self, order: impl Orders) -> Option<Advance> {
        let (checks_output, is_a_halt) = (self.checks_output(), self.is_to_be_suspended());
        let Some(Saving { draft, cuts, .. }) = &mut self.saves.under_way else { return None };
        let ranks = &self.record.ranks;
        let streams = || {
            cuts.iter().flat_map(|(rank, cut)| ranks[rank.index()].printed.iter().zip(&cut.output))
        };
        let tallies = self.record.each_rank().map(|(rank, record)| match cuts.get(&rank) {
            Some(cut) => (&cut.sent[..], &cut.consumed[..]),
            None => (&record.sent[..], &record.consumed[..]),
        });
        let tallies: Vec<Tally> = tallies.collect();
        let compares_hashes = self.spec.on_divergence != OnDivergence::Ignore;
        let is_behind = |(printed, cut): (&Position, &Position)| match checks_output {
            true => printed != cut && !printed.is_before(*cut),
            false => printed.line > cut.line,
        };
        if streams().any(is_behind) || disagreement(&tallies, compares_hashes).is_some() {
            return Some(Advance::Fail("a rank is still replaying".into()));
        }
        if streams().any(|(printed, cut)| printed.is_before(*cut)) {
            return None;
        }
        let mut arriving = vec![Vec::new(); ranks.len()];
        for (sender, (sent, _)) in (0..).map(Rank).zip(tallies) {
            for (receiver, mark) in sent {
                if let Some(marks) = arriving.get_mut(receiver.index()) {
                    marks.push((sender, *mark));
                }
            }
        }
        let end = self.record.output.end;
        (draft.output_end, draft.output_lengths) = (end.offset, end.lengths);
        draft.printed = ranks.iter().map(|rank| rank.printed).collect();
        for (rank, record) in self.record.each_rank().filter(|(_, record)| record.finished) {
            let (sent, consumed) = (record.sent.clone(), record.consumed.clone());
            draft.parts.insert(rank, Part::Finished { sent, consumed });
        }
        let stay = self.saves.is_stranded || is_a_halt;
        draft.is_a_halt = is_a_halt;
        let step = |rank: Rank| Instruction::Store {
            arriving: std::mem::take(&mut arriving[rank.index()]),
            stay,
        };
        self.ask_all(Phase::Storing { stay }, u64::MAX, step, order);
        None
    }

    pub fn commit_savepoint(&mut self, now_ms: u64, ready: &mut Ready) {
        let Some(Saving { draft, began_ms, .. }) = self.saves.under_way.take() else { return };
        let is_wanted_again = self.saves.is_stranded || self.is_to_be_suspended();
        let saves = &mut self.saves;
        (saves.since_ms, saves.cost_ms) = (now_ms, Some(now_ms - began_ms));
        (saves.due_ms, saves.failures, saves.refusals) = (is_wanted_again.then_some(0), 0, 0);
        saves.may_be_freed = false;
        saves.kept.push(draft.clone());
        let surplus = (saves.kept.len() > KEPT).then(|| saves.kept.remove(0).id);
        self.release_output(draft.output(), draft.printed.clone());
        let record = self.edit();
        record.savepoints += 1;
        (record.fruitless_attempts, record.longest_fruitless_ms) = (0, 0);
        record.spent.saved_ms = began_ms;
        self.mark(now_ms, What::Savepoint);
        ready.changes.push(Change::Savepoint(Box::new(draft)));
        ready.changes.extend(surplus.map(Change::DropSavepoint));
    }

    pub fn abandon_savepoint(&mut self, order: impl Orders) {
        self.ask_all(Phase::Preparing, 0, |_| Instruction::Abandon, order);
        self.saves.under_way = None;
    }

    /// A cause that is not `worth_telling` shows in the job's status already.
    pub fn note_savepoint_failure(
        &mut self,
        cause: &str,
        worth_telling: bool,
        now_ms: u64,
        ready: &mut Ready,
    ) {
        let saves = &mut self.saves;
        saves.due_ms = Some(now_ms + (FIRST_RETRY_MS << saves.failures.min(TRIES + 2)));
        saves.failures += 1;
        if saves.failures <= TRIES {
            return;
        }
        if worth_telling && !std::mem::replace(&mut saves.has_warned, true) {
            let warning = format!("the job takes no savepoint for now, because {cause}");
            self.note(now_ms, EventKind::Warning, warning);
        }
        let refusal =
            format!("job {} runs on: it cannot take a savepoint, because {cause}", self.id());
        self.answer_suspenders(Err(refusal), ready);
    }
}

/// What one rank has sent and consumed, each in order of peer.
pub type Tally<'a> = (&'a [(Rank, Mark)], &'a [(Rank, Mark)]);

/// How what a rank consumed differs from what was sent to it, if it does. A rank may leave messages
/// unreceived; their hashes were compared in its channel.
pub fn disagreement(tallies: &[Tally], compares_hashes: bool) -> Option<String> {
    for (receiver, (_, all_consumed)) in (0..).map(Rank).zip(tallies) {
        for (sender, consumed) in *all_consumed {
            let all_sent = tallies.get(sender.index()).map_or(&[][..], |(sent, _)| sent);
            let place = all_sent.binary_search_by_key(&receiver, |(rank, _)| *rank);
            let sent = place.map(|place| all_sent[place].1).unwrap_or_default();
            if consumed.next > sent.next {
                return Some(format!(
                    "rank {sender} ended without sending rank {receiver} message {}, which it had sent before",
                    sent.next
                ));
            }
            if compares_hashes && consumed.next == sent.next && consumed.hash != sent.hash {
                return Some(format!(
                    "what rank {sender} sent to rank {receiver} is not what it had sent before, by message {}",
                    sent.next.saturating_sub(1)
                ));
            }
        }
    }
    None
}
