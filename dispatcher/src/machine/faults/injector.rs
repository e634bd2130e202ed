//! One job's injected faults: when each is due, and whom it has struck.

use std::collections::BTreeMap;

use cmde_protocol::chaos::{Fault, FaultKind, Rhythm, Target, Trigger, Watch};
use cmde_protocol::control::Order;
use cmde_protocol::limits::FAULTS;
use cmde_protocol::status::EventKind;
use cmde_protocol::timeline::What;
use cmde_protocol::{ComponentId, Epoch, Incarnation, Rank, Role};
use rand::seq::IteratorRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use super::{Victim, aim};
use crate::machine::{Job, Membership};
use crate::records::Planned;

pub struct Injector {
    random: Pcg64,
    /// The last incarnation of each rank that an injected kill has been sent to.
    doomed: BTreeMap<Rank, Incarnation>,
    /// What each rank's executor was last told.
    watches: BTreeMap<Incarnation, Watch>,
}

impl Injector {
    pub fn new(seed: u64) -> Self {
        let random = Pcg64::seed_from_u64(seed);
        Self { random, doomed: BTreeMap::new(), watches: BTreeMap::new() }
    }

    pub(super) fn has_doomed(&self, incarnation: Incarnation) -> bool {
        self.doomed.get(&incarnation.rank) == Some(&incarnation)
    }

    /// An executor has joined again, and may have missed some.
    pub fn forget_watches(&mut self) {
        self.watches.clear();
    }

    fn pause_ms(&mut self, rhythm: Rhythm) -> u64 {
        match rhythm {
            Rhythm::Once => 0,
            Rhythm::Every { ms } => ms,
            Rhythm::Random { mean_ms } => {
                (-(mean_ms as f64) * (1.0 - self.random.random::<f64>()).ln()) as u64
            }
        }
    }
}

impl Planned {
    fn awaits(&self, rank: Rank, now_ms: u64) -> bool {
        self.due_ms <= now_ms && self.fault.subject().is_none_or(|own| own == rank)
    }
}

impl Job {
    pub fn plan_faults(&mut self, faults: Vec<Fault>, now_ms: u64) {
        for fault in faults {
            let wait_ms = match (fault.at_ms, fault.rhythm) {
                (Some(at_ms), Rhythm::Every { .. }) => at_ms,
                (at_ms, rhythm) => at_ms.unwrap_or(0) + self.injector.pause_ms(rhythm),
            };
            self.edit().faults.push(Planned { fault, due_ms: now_ms + wait_ms, has_struck: false });
        }
    }

    pub fn note_unused_faults(&mut self, now_ms: u64) {
        let unused = self.record.faults.iter().filter(|planned| !planned.has_struck);
        let unused = Vec::from_iter(unused.map(|planned| &planned.fault));
        let Some(first) = unused.first() else { return };
        let others = match unused.len() - 1 {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        let message = format!(
            "{first}{others} never struck: the job ended first, or had no such victims or moment"
        );
        self.note(now_ms, EventKind::FaultUnused, message);
    }

    /// Of the triggers that the dispatcher sees for itself.
    fn is_at(&self, trigger: Trigger, rank: Rank) -> bool {
        match trigger {
            Trigger::Replay => self.record.ranks[rank.index()].is_replaying,
            Trigger::Filling => self.plan().is_some_and(|plan| {
                let mut holders = plan.channels[rank.index()].holders.iter();
                plan.epoch > Epoch::FIRST && holders.any(|holder| !holder.is_filled)
            }),
            Trigger::Message(_) | Trigger::Upload => false,
        }
    }

    fn watch_for(&self, rank: Rank, now_ms: u64) -> Watch {
        let due = self.record.faults.iter().filter(|planned| planned.awaits(rank, now_ms));
        due.fold(Watch::default(), |watch, planned| match planned.fault.trigger {
            Some(Trigger::Upload) => Watch { upload: true, ..watch },
            Some(Trigger::Message(count)) => {
                Watch { message: Some(count.min(watch.message.unwrap_or(count))), ..watch }
            }
            _ => watch,
        })
    }

    /// Strikes with the first planned fault from `place` on that can strike, and moves `place` past it. A
    /// fault whose target has no process stays due until it has one.
    pub fn next_strike(
        &mut self,
        place: &mut usize,
        reached: Option<(Rank, Trigger)>,
        members: &Membership,
        now_ms: u64,
    ) -> Option<(FaultKind, Vec<Victim>)> {
        while let Some(planned) = self.record.faults.get(*place) {
            let is_due = planned.due_ms <= now_ms && !self.is_stopping();
            let Some(victims) =
                is_due.then(|| self.try_fault(*place, reached, members, now_ms)).flatten()
            else {
                *place += 1;
                continue;
            };
            let Planned { mut fault, .. } = self.edit().faults.remove(*place);
            fault.times = fault.times.map(|times| times - 1);
            let kind = fault.kind;
            if fault.rhythm != Rhythm::Once
                && fault.times != Some(0)
                && self.record.faults_injected < FAULTS
            {
                let due_ms = now_ms + self.injector.pause_ms(fault.rhythm).max(1);
                self.edit().faults.insert(*place, Planned { fault, due_ms, has_struck: true });
                *place += 1;
            }
            return Some((kind, victims));
        }
        None
    }

    fn try_fault(
        &mut self,
        place: usize,
        reached: Option<(Rank, Trigger)>,
        members: &Membership,
        now_ms: u64,
    ) -> Option<Vec<Victim>> {
        let (planned, mut random) =
            (self.record.faults[place].clone(), self.injector.random.clone());
        let focus = match planned.fault.trigger {
            None => planned.fault.of,
            Some(trigger) => {
                let is_there = |&rank: &Rank| {
                    planned.awaits(rank, now_ms)
                        && (reached == Some((rank, trigger)) || self.is_at(trigger, rank))
                };
                Some((0..self.ranks()).map(Rank).filter(is_there).choose(&mut random)?)
            }
        };
        let Some(victims) = aim(members, Some(self), &planned.fault, focus, &mut random) else {
            // The rank must not stand still for a victim that may need it to go on.
            if matches!(planned.fault.trigger, Some(Trigger::Message(_))) {
                self.edit().faults[place].fault.trigger = None;
            }
            return None;
        };
        self.injector.random = random;
        // In another run, the phase may be over by the time at which this one came.
        let at_ms = if planned.fault.trigger.is_some() { planned.due_ms } else { now_ms };
        self.record_fault(&planned.fault, at_ms, focus, &victims, now_ms);
        Some(victims)
    }

    pub fn record_fault(
        &mut self,
        fault: &Fault,
        at_ms: u64,
        focus: Option<Rank>,
        victims: &[Victim],
        now_ms: u64,
    ) {
        let (mut targets, mut ranks, mut components) = (Vec::new(), Vec::new(), Vec::new());
        for victim in victims {
            match *victim {
                Victim::Rank(incarnation, _) => {
                    targets.push(Target::Rank(Some(incarnation.rank)));
                    ranks.push(incarnation.rank);
                    if fault.kind == FaultKind::Kill {
                        self.injector.doomed.insert(incarnation.rank, incarnation);
                    }
                }
                Victim::Component(own) => {
                    targets.push(if own.role == Role::Dispatcher {
                        Target::Any(own.role)
                    } else {
                        Target::Named(own)
                    });
                    components.push(own);
                    let hosted = self.placed().into_iter().filter(|(_, holder)| *holder == own);
                    ranks.extend(hosted.map(|(incarnation, _)| incarnation.rank));
                }
            }
        }
        let at_ms = at_ms.saturating_sub(self.record.started_ms.unwrap_or(at_ms));
        let mut exact = Fault { trigger: fault.trigger, ..Fault::at(at_ms, fault.kind, targets) };
        exact.of = focus.filter(|_| exact.subject() != focus && fault.trigger.is_some());
        self.edit().faults_injected += 1;
        self.note(now_ms, EventKind::FaultInjected, format!("chaos: {exact}"));
        self.mark(now_ms, What::Fault { fault: exact, ranks, components });
    }

    /// What the executor of an incarnation that is held at a trigger is to watch for next.
    pub fn next_watch(&mut self, incarnation: Incarnation, now_ms: u64) -> Watch {
        let watch = self.watch_for(incarnation.rank, now_ms);
        self.injector.watches.insert(incarnation, watch);
        watch
    }

    /// Tells executors of the triggers that have come due.
    pub fn arm(&mut self, now_ms: u64, mut order: impl FnMut(ComponentId, Order)) {
        let has_a_trigger = |planned: &Planned| {
            matches!(planned.fault.trigger, Some(Trigger::Upload | Trigger::Message(_)))
        };
        if !self.record.faults.iter().any(has_a_trigger) {
            return;
        }
        let told = std::mem::take(&mut self.injector.watches);
        for (incarnation, executor) in self.placed() {
            let watch = self.next_watch(incarnation, now_ms);
            if told.get(&incarnation).copied().unwrap_or_default() != watch {
                order(executor, Order::Watch(incarnation, watch));
            }
        }
    }
}
