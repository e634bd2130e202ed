//! Taking a cut, of a group or of all ranks. Each rank stands still from its image until all have one,
//! and the cut is then checked by its counts and hashes, so nothing rests on timing. Any fault
//! meanwhile abandons it.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::clause::Clause;
use cmde_protocol::control::Order;
use cmde_protocol::fragment::Mark;
use cmde_protocol::job::OnDivergence;
use cmde_protocol::savepoint::{Instruction, Progress, cut_ms};
use cmde_protocol::terminal::Position;
use cmde_protocol::{ComponentId, Incarnation, Rank, SavepointId};

use super::Job;
use crate::records::{Part, Savepoint};

/// Ranks that are ready take no images while they wait for one that is still uploading.
const PREPARE_MS: u64 = 120_000;

pub const STILL_REPLAYING: &str = "a rank is still replaying";

/// Gives an order to an executor.
pub trait Orders: FnMut(ComponentId, Order) {}
impl<T: FnMut(ComponentId, Order)> Orders for T {}

pub struct Cutting {
    pub draft: Savepoint,
    pub began_ms: u64,
    pub deadline_ms: u64,
    phase: Phase,
    /// Those that have finished are among them.
    ranks: BTreeSet<Rank>,
    placed: Vec<(Incarnation, ComponentId)>,
    /// The ranks that have yet to answer in this phase.
    awaited: BTreeSet<Rank>,
    cuts: BTreeMap<Rank, RankCut>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Preparing,
    Cutting,
    Storing { stay: bool },
}

struct RankCut {
    sent: Vec<(Rank, Mark)>,
    consumed: Vec<(Rank, Mark)>,
    output: [Position; 2],
}

/// What a cut is ready for.
pub enum Next {
    Fail(String),
    /// All its ranks stand still.
    Check,
    /// With `stay`, the attempt ends at it.
    Commit {
        stay: bool,
    },
}

/// What was on its way to each rank at a cut, and the parts of the ranks that had finished.
pub struct Checked(BTreeMap<Rank, Vec<(Rank, Mark)>>, Vec<(Rank, Part)>);

impl Cutting {
    pub fn begin(
        job: &Job,
        draft: Savepoint,
        ranks: BTreeSet<Rank>,
        now_ms: u64,
        order: impl Orders,
    ) -> Self {
        let mut placed = job.placed();
        placed.retain(|(incarnation, _)| ranks.contains(&incarnation.rank));
        let kept: Vec<_> = job.saves.kept().iter().map(|savepoint| savepoint.id).collect();
        let (sharers, is_partial) = (job.sharers(), draft.is_partial);
        let prepare = |rank| Instruction::Prepare {
            kept: kept.clone(),
            is_partial,
            sharers: sharers.get(&rank).copied(),
        };
        let (phase, (deadline_ms, awaited, cuts)) = (Phase::Preparing, Default::default());
        let mut cutting =
            Self { draft, began_ms: now_ms, deadline_ms, phase, ranks, placed, awaited, cuts };
        cutting.ask(phase, now_ms + PREPARE_MS, prepare, order);
        cutting
    }

    pub fn id(&self) -> SavepointId {
        self.draft.id
    }

    pub fn has(&self, rank: Rank) -> bool {
        self.ranks.contains(&rank)
    }

    pub fn is_preparing(&self) -> bool {
        self.phase == Phase::Preparing
    }

    fn ask(
        &mut self,
        phase: Phase,
        deadline_ms: u64,
        mut step: impl FnMut(Rank) -> Instruction,
        mut order: impl Orders,
    ) {
        (self.phase, self.deadline_ms) = (phase, deadline_ms);
        self.awaited = self.placed.iter().map(|(incarnation, _)| incarnation.rank).collect();
        for &(incarnation, executor) in &self.placed {
            order(executor, Order::Savepoint(incarnation, self.draft.id, step(incarnation.rank)));
        }
    }

    /// Fails with the cause if the rank refuses the cut.
    pub fn note_progress(&mut self, rank: Rank, progress: Progress) -> Result<(), String> {
        match (progress, self.phase) {
            (Progress::Failed(cause), _) => return Err(cause),
            _ if !self.has(rank) => return Ok(()),
            (Progress::Prepared, Phase::Preparing) => {}
            (Progress::Cut { sent, consumed, output }, Phase::Cutting) => {
                self.cuts.insert(rank, RankCut { sent, consumed, output });
            }
            (Progress::Stored(saved), Phase::Storing { .. }) => {
                self.draft.parts.insert(rank, Part::Running(saved));
                if self.draft.is_partial && !Clause::CommitWholeCut.holds() {
                    self.awaited.clear();
                }
            }
            _ => return Ok(()),
        }
        self.awaited.remove(&rank);
        Ok(())
    }

    pub fn advance(&mut self, now_ms: u64, order: impl Orders) -> Option<Next> {
        if self.deadline_ms <= now_ms {
            let late = self
                .awaited
                .first()
                .map_or("the job's output".into(), |rank| format!("rank {rank}"));
            return Some(Next::Fail(format!("{late} was not ready in time")));
        }
        match self.phase {
            _ if !self.awaited.is_empty() => None,
            Phase::Preparing => {
                let deadline_ms = now_ms + cut_ms(self.ranks.len() as u32);
                self.ask(Phase::Cutting, deadline_ms, |_| Instruction::Cut, order);
                None
            }
            Phase::Cutting => Some(Next::Check),
            Phase::Storing { stay } => Some(Next::Commit { stay }),
        }
    }

    /// Where each rank's output stood at its image.
    pub fn output(&self) -> impl Iterator<Item = (Rank, [Position; 2])> {
        self.cuts.iter().map(|(rank, cut)| (*rank, cut.output))
    }

    /// `None` if one of its ranks has consumed what another has yet to send again. Messages from and to
    /// other ranks are in the log, and no part of the cut.
    pub fn check(&self, job: &Job) -> Option<Checked> {
        let within = |marks: &[(Rank, Mark)]| {
            Vec::from_iter(marks.iter().copied().filter(|(peer, _)| self.has(*peer)))
        };
        let tallies =
            Vec::from_iter(job.record.each_rank().map(
                |(rank, record)| match self.cuts.get(&rank) {
                    Some(cut) => (within(&cut.sent), within(&cut.consumed)),
                    None if self.has(rank) => (within(&record.sent), within(&record.consumed)),
                    None => Default::default(),
                },
            ));
        let borrowed =
            Vec::from_iter(tallies.iter().map(|(sent, consumed)| (&sent[..], &consumed[..])));
        if disagreement(&borrowed, job.spec.on_divergence != OnDivergence::Ignore).is_some() {
            return None;
        }
        let mut arriving = BTreeMap::<_, Vec<_>>::new();
        for (sender, (sent, _)) in (0..).map(Rank).zip(&tallies) {
            sent.iter().for_each(|(receiver, mark)| {
                arriving.entry(*receiver).or_default().push((sender, *mark))
            });
        }
        let finished =
            job.record.each_rank().filter(|(rank, record)| record.finished && self.has(*rank));
        let finished = finished.map(|(rank, record)| {
            (rank, Part::Finished { sent: record.sent.clone(), consumed: record.consumed.clone() })
        });
        Some(Checked(arriving, finished.collect()))
    }

    /// Lets the ranks run on, unless they are to `stay`, and store what was on its way.
    pub fn store(
        &mut self,
        Checked(mut arriving, finished): Checked,
        stay: bool,
        order: impl Orders,
    ) {
        self.draft.parts.extend(finished);
        let step = |rank| Instruction::Store {
            arriving: arriving.remove(&rank).unwrap_or_default(),
            stay,
        };
        self.ask(Phase::Storing { stay }, u64::MAX, step, order);
    }

    /// Tells the ranks for which `is_told` that their images count. That is sent only once it is stored.
    pub fn commit(mut self, is_told: impl Fn(Rank) -> bool, order: impl Orders) -> Savepoint {
        self.placed.retain(|(incarnation, _)| is_told(incarnation.rank));
        self.ask(self.phase, 0, |_| Instruction::Commit, order);
        self.draft
    }

    pub fn abandon(mut self, order: impl Orders) {
        self.ask(self.phase, 0, |_| Instruction::Abandon, order);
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
