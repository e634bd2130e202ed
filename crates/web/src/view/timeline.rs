//! From a job's timeline events to what each rank did when, and what each fault cost.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use cmde_client::summary::now_ms;
use cmde_protocol::chaos::{Fault, FaultKind, Impairment, Trouble};
use cmde_protocol::status::JobStatus;
use cmde_protocol::timeline::{TimelineEvent, Turn, What};
use cmde_protocol::{ComponentId, Rank, Role};
use serde::Serialize;

/// A loss that is noticed so long after a passing fault is still put down to that.
const AFTERMATH_MS: u64 = 1_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Computing,
    Waiting,
    Restoring,
    Replaying,
}

/// All times count from the job's start.
#[derive(Clone, Default)]
pub struct Lane {
    /// Each phase lasts until the next. `None` after the rank's end.
    pub phases: Vec<(u64, Option<Phase>)>,
    pub images: Vec<u64>,
    /// The time of each death, and the work that it has lost.
    pub deaths: Vec<(u64, u64)>,
    pub handovers: Vec<u64>,
    /// The time of each join, and the group.
    pub joins: Vec<(u64, Rank)>,
    /// Each time that it went back with another member, with that one and the work that it has lost.
    pub returns: Vec<(u64, Rank, u64)>,
}

/// Scripts depend on these field names. A time is `None` if the fault has not come to that.
#[derive(Debug, Serialize)]
pub struct Cost {
    pub fault: Fault,
    pub at_ms: u64,
    pub detect_ms: Option<u64>,
    /// From the fault's detection until all its victims run again, or a server's channels have their copies.
    pub restore_ms: Option<u64>,
    /// The longest replay among the fault's victims.
    pub replay_ms: Option<u64>,
    pub lost_work_ms: u64,
    pub went_back: BTreeSet<Rank>,
}

#[derive(Default)]
pub struct Timeline {
    pub length_ms: u64,
    pub lanes: Vec<Lane>,
    pub savepoints: Vec<u64>,
    pub faults: Vec<Cost>,
    /// The timeline's oldest events have been dropped.
    pub is_cut: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Victim {
    Rank(Rank),
    Component(ComponentId),
}

/// Faults are known by their places in the timeline's list.
#[derive(Default)]
struct Reader {
    timeline: Timeline,
    now_ms: u64,
    /// The faults that have hit each victim, until its loss is noticed.
    suspects: BTreeMap<Victim, Vec<usize>>,
    /// The fault that each rank is recovering from.
    recoveries: BTreeMap<Rank, usize>,
    refills: Vec<usize>,
}

impl Timeline {
    pub fn new(job: &JobStatus, timeline_events: &[(u64, TimelineEvent)]) -> Self {
        let start_ms = job.started_ms.unwrap_or(u64::MAX);
        let mut timeline = Self::read(job.ranks.len(), start_ms, timeline_events);
        let end_ms = job.ended_ms.unwrap_or_else(now_ms).saturating_sub(start_ms);
        timeline.length_ms = timeline.length_ms.max(end_ms).max(1);
        timeline
    }

    fn read(ranks: usize, start_ms: u64, timeline_events: &[(u64, TimelineEvent)]) -> Self {
        let mut reader = Reader::default();
        reader.timeline.is_cut =
            timeline_events.last().is_some_and(|(last, _)| *last >= timeline_events.len() as u64);
        // Its start has gone with the oldest timeline events, and nearly all of any rank's time is computing.
        let phases = Vec::from_iter(reader.timeline.is_cut.then_some((0, Some(Phase::Computing))));
        reader.timeline.lanes = vec![Lane { phases, ..Lane::default() }; ranks];
        for (_, TimelineEvent { at_ms, what }) in timeline_events {
            // A new dispatcher's clock may be behind.
            reader.now_ms = reader.now_ms.max(at_ms.saturating_sub(start_ms));
            reader.read(what);
        }
        Self { length_ms: reader.now_ms, ..reader.timeline }
    }
}

impl Cost {
    /// How surely the fault explains a loss at this time. `None` if it cannot.
    fn gravity_at(&self, now_ms: u64) -> Option<u8> {
        let (gravity, lasts_ms) = match self.fault.kind {
            FaultKind::Kill => return Some(3),
            FaultKind::Drain => return Some(2),
            FaultKind::Damage | FaultKind::FullDisk { .. } => return None,
            FaultKind::Pause { ms } => (1, ms),
            FaultKind::Links(Impairment { trouble, ms, .. }) => {
                (u8::from(trouble == Trouble::Partition), ms)
            }
        };
        (now_ms <= self.at_ms + lasts_ms + AFTERMATH_MS).then_some(gravity)
    }

    fn note_restored(&mut self, now_ms: u64) {
        self.restore_ms = Some(now_ms - self.at_ms - self.detect_ms.unwrap_or(0));
    }
}

impl Reader {
    fn detect(&mut self, fault: usize, lost_ms: u64) -> usize {
        let cost = &mut self.timeline.faults[fault];
        cost.detect_ms.get_or_insert(self.now_ms - cost.at_ms);
        cost.lost_work_ms += lost_ms;
        fault
    }

    fn culprit(&mut self, victim: Victim) -> Option<usize> {
        let weigh = |fault: usize| {
            Some((self.timeline.faults[fault].gravity_at(self.now_ms)?, Reverse(fault)))
        };
        let (_, Reverse(fault)) =
            self.suspects.remove(&victim)?.into_iter().filter_map(weigh).max()?;
        Some(fault)
    }

    fn read(&mut self, what: &What) {
        let now_ms = self.now_ms;
        match *what {
            What::Rank(rank, turn) if rank.index() < self.timeline.lanes.len() => {
                self.read_turn(rank, turn)
            }
            What::Rank(..) => {}
            What::AllWait => self
                .timeline
                .lanes
                .iter_mut()
                .for_each(|lane| lane.phases.push((now_ms, Some(Phase::Waiting)))),
            What::WentBack { lost_ms, .. } => {
                let has_told =
                    |cost: &Cost| cost.detect_ms.is_some() || cost.fault.kind == FaultKind::Damage;
                let Some(last) = self.timeline.faults.iter().rposition(has_told) else { return };
                let fault = self.detect(last, lost_ms);
                self.recoveries =
                    (0..self.timeline.lanes.len() as u32).map(|rank| (Rank(rank), fault)).collect();
                self.timeline.faults[fault].went_back.extend(self.recoveries.keys());
            }
            What::Savepoint => self.timeline.savepoints.push(now_ms),
            What::Fault { ref fault, ref ranks, ref components } => {
                let ranks = ranks.iter().filter(|_| fault.kind != FaultKind::Damage);
                let components = components.iter().copied().map(Victim::Component);
                for victim in ranks.copied().map(Victim::Rank).chain(components) {
                    self.suspects.entry(victim).or_default().push(self.timeline.faults.len());
                }
                self.timeline.faults.push(Cost {
                    fault: fault.clone(),
                    at_ms: now_ms,
                    detect_ms: None,
                    restore_ms: None,
                    replay_ms: None,
                    lost_work_ms: 0,
                    went_back: BTreeSet::new(),
                });
            }
            What::ServerLost(id) => {
                let fault = self.culprit(Victim::Component(id)).map(|fault| self.detect(fault, 0));
                self.refills.extend(fault.filter(|_| id.role == Role::ChannelMemory));
            }
            What::Copied => self
                .refills
                .drain(..)
                .for_each(|fault| self.timeline.faults[fault].note_restored(now_ms)),
            What::NewDispatcher => {
                let is_one = |victim: &&Victim| matches!(victim, Victim::Component(id) if id.role == Role::Dispatcher);
                let last = self.suspects.keys().rfind(is_one).copied();
                if let Some(fault) = last.and_then(|victim| self.culprit(victim)) {
                    self.timeline.faults[fault].note_restored(now_ms);
                }
            }
        }
    }

    fn read_turn(&mut self, rank: Rank, turn: Turn) {
        let now_ms = self.now_ms;
        if let Turn::Died { .. } | Turn::HandedOver = turn {
            let lost_ms = if let Turn::Died { lost_ms } = turn { lost_ms } else { 0 };
            match self.culprit(Victim::Rank(rank)).map(|fault| self.detect(fault, lost_ms)) {
                Some(fault) => self.recoveries.insert(rank, fault),
                None => self.recoveries.remove(&rank),
            };
        }
        if let Turn::WentBack { with, lost_ms } = turn
            && let Some(&fault) = self.recoveries.get(&with)
        {
            self.suspects.remove(&Victim::Rank(rank));
            let fault = self.detect(fault, lost_ms);
            self.recoveries.insert(rank, fault);
        }
        let Timeline { lanes, faults, .. } = &mut self.timeline;
        let (lane, cost) =
            (&mut lanes[rank.index()], self.recoveries.get(&rank).map(|&fault| &mut faults[fault]));
        let phase = match turn {
            Turn::Image => return lane.images.push(now_ms),
            Turn::Joined(group) => return lane.joins.push((now_ms, group)),
            Turn::WentBack { with, lost_ms } => {
                lane.returns.push((now_ms, with, lost_ms));
                Some(Phase::Waiting)
            }
            Turn::Placed => Some(Phase::Restoring),
            Turn::Started { replays: true } => Some(Phase::Replaying),
            Turn::Started { replays: false } | Turn::CaughtUp => Some(Phase::Computing),
            Turn::Died { lost_ms } => {
                lane.deaths.push((now_ms, lost_ms));
                Some(Phase::Waiting)
            }
            Turn::HandedOver => {
                lane.handovers.push(now_ms);
                Some(Phase::Waiting)
            }
            Turn::Finished => None,
        };
        if let Some(cost) = cost {
            cost.went_back.insert(rank);
            if let Turn::Started { .. } = turn {
                cost.note_restored(now_ms);
            }
            if matches!(phase, Some(Phase::Computing) | None) {
                let replay =
                    lane.phases.last().filter(|(_, before)| *before == Some(Phase::Replaying));
                cost.replay_ms =
                    cost.replay_ms.max(Some(replay.map_or(0, |(from_ms, _)| now_ms - from_ms)));
                self.recoveries.remove(&rank);
            }
        }
        lane.phases.push((now_ms, phase));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(text: &str, ranks: &[u32], component: Option<&str>) -> What {
        let components = component.iter().map(|id| id.parse().unwrap()).collect();
        What::Fault {
            fault: text.parse().unwrap(),
            ranks: ranks.iter().copied().map(Rank).collect(),
            components,
        }
    }

    #[test]
    fn each_recovery_is_put_down_to_its_own_fault() {
        let turn = |rank, turn| What::Rank(Rank(rank), turn);
        let story = [
            (10, fault("pause:rank=1/for=20ms", &[1], None)),
            (100, fault("kill:ex-1", &[0], Some("ex-1"))),
            (101, fault("kill:cm-1", &[], Some("cm-1"))),
            (102, fault("delay:ex-1", &[0], Some("ex-1"))),
            (103, turn(0, Turn::Died { lost_ms: 70 })),
            (105, What::ServerLost("cm-1".parse().unwrap())),
            (110, turn(0, Turn::Placed)),
            (123, turn(0, Turn::Started { replays: true })),
            (145, What::Copied),
            (183, turn(0, Turn::CaughtUp)),
            (5_000, turn(1, Turn::Died { lost_ms: 9 })),
        ];
        let timeline_events =
            Vec::from_iter((0..).zip(story.map(|(at_ms, what)| TimelineEvent { at_ms, what })));
        let Timeline { faults, lanes, .. } = Timeline::read(2, 0, &timeline_events);
        let costs = faults
            .iter()
            .map(|cost| (cost.detect_ms, cost.restore_ms, cost.replay_ms, cost.lost_work_ms));
        assert_eq!(
            Vec::from_iter(costs),
            [
                (None, None, None, 0),
                (Some(3), Some(20), Some(60), 70),
                (Some(4), Some(40), None, 0),
                (None, None, None, 0)
            ]
        );
        assert_eq!(faults[1].went_back, [Rank(0)].into());
        let phases = Vec::from_iter(lanes[0].phases.iter().filter_map(|(_, phase)| *phase));
        assert_eq!(phases, [Phase::Waiting, Phase::Restoring, Phase::Replaying, Phase::Computing]);
    }
}
