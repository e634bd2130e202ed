//! Injected faults: when each is due. `aim` finds their victims.

mod aim;

use std::collections::BTreeMap;

use aim::Victim;
use cmde_protocol::chaos::{Cue, Fault, Harm, Rhythm, Target, Watch};
use cmde_protocol::control::Order;
use cmde_protocol::limits::FAULTS;
use cmde_protocol::status::EventKind;
use cmde_protocol::timeline::What;
use cmde_protocol::{ComponentId, Epoch, JobId, Life, Rank, Role};
use rand::seq::IteratorRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use super::clients::no_such_job;
use super::{Dispatcher, Job};
use crate::records::Planned;

impl Job {
    fn pause_ms(&mut self, rhythm: Rhythm) -> u64 {
        match rhythm {
            Rhythm::Once => 0,
            Rhythm::Every { ms } => ms,
            Rhythm::Random { mean_ms } => {
                (-(mean_ms as f64) * (1.0 - self.random.random::<f64>()).ln()) as u64
            }
        }
    }

    pub(super) fn plan_faults(&mut self, faults: Vec<Fault>, now_ms: u64) {
        for fault in faults {
            let wait_ms = match (fault.at_ms, fault.rhythm) {
                (Some(at_ms), Rhythm::Every { .. }) => at_ms,
                (at_ms, rhythm) => at_ms.unwrap_or(0) + self.pause_ms(rhythm),
            };
            self.edit().faults.push(Planned { fault, due_ms: now_ms + wait_ms, has_struck: false });
        }
    }

    pub(super) fn note_unused_faults(&mut self, now_ms: u64) {
        let unused = self.record.faults.iter().filter(|planned| !planned.has_struck);
        let unused = Vec::from_iter(unused.map(|planned| &planned.fault));
        let Some(first) = unused.first() else { return };
        let others = if unused.len() > 1 {
            format!(" and {} more", unused.len() - 1)
        } else {
            String::new()
        };
        let message = format!(
            "{first}{others} never struck: the job ended first, or had no such victims or moment"
        );
        self.note(now_ms, EventKind::FaultUnused, message);
    }

    /// Of the cues that the dispatcher sees for itself.
    fn is_at(&self, cue: Cue, rank: Rank) -> bool {
        match cue {
            Cue::Replay => self.record.ranks[rank.index()].is_replaying,
            Cue::Filling => self.plan().is_some_and(|plan| {
                let mut holders = plan.channels[rank.index()].holders.iter();
                plan.epoch > Epoch::FIRST && holders.any(|holder| !holder.is_filled)
            }),
            Cue::Message(_) | Cue::Upload => false,
        }
    }

    fn watch_for(&self, rank: Rank, now_ms: u64) -> Watch {
        let due = self.record.faults.iter().filter(|planned| planned.awaits(rank, now_ms));
        due.fold(Watch::default(), |watch, planned| match planned.fault.cue {
            Some(Cue::Upload) => Watch { upload: true, ..watch },
            Some(Cue::Message(count)) => {
                Watch { message: Some(count.min(watch.message.unwrap_or(count))), ..watch }
            }
            _ => watch,
        })
    }
}

impl Planned {
    fn awaits(&self, rank: Rank, now_ms: u64) -> bool {
        self.due_ms <= now_ms && self.fault.subject().is_none_or(|own| own == rank)
    }
}

impl Dispatcher {
    pub(super) fn check_faults(&self, faults: &[Fault]) -> Result<(), String> {
        if !faults.is_empty() && !self.settings.allows_chaos {
            return Err("this cluster takes no injected faults: its administrator can start it with --allow-chaos".into());
        }
        let up = || self.cluster.members.iter().filter(|member| member.is_up);
        // A recorded scenario names those that took the places of its victims.
        let ending = faults.iter().filter(|fault| matches!(fault.harm, Harm::Kill | Harm::Drain));
        let ended = Vec::from_iter(ending.flat_map(|fault| &fault.targets));
        let may_come = |id: ComponentId| {
            let known = self.cluster.members.iter().filter(|member| member.id.role == id.role);
            let last = known.map(|member| member.id.number).max().unwrap_or(0);
            let is_earlier = |target: &&&Target| matches!(target, Target::Named(other) if other.role == id.role && *other < id);
            id.number > last
                && (id.number - last) as usize <= ended.iter().filter(is_earlier).count()
        };
        let is_there = |target: &&Target| match target {
            Target::Named(id) => up().any(|member| member.id == *id) || may_come(*id),
            Target::Host(Some(name)) => up().any(|member| member.host == *name),
            _ => true,
        };
        faults.iter().try_for_each(|fault| match fault.targets.iter().find(|target| !is_there(target)) {
            Some(target) => Err(format!(
                "{fault} names {target}, which is not up: `cmde status` lists those that are, --executors gives a private cluster more, and a role draws one, as in kill:executor@2s"
            )),
            None => Ok(()),
        })
    }

    /// With no job named, they are for the one that runs, or else for the cluster at once.
    pub(super) fn add_faults(
        &mut self,
        job: Option<JobId>,
        faults: Vec<Fault>,
        ticket: u64,
    ) -> Result<(), String> {
        if self.cluster.chaos_ticket == Some(ticket) {
            return Ok(());
        }
        self.check_faults(&faults)?;
        let (running, now_ms) = (self.running_jobs(), self.now_ms);
        match job.or(running.first().copied().filter(|_| running.len() == 1)) {
            Some(id) if running.contains(&id) => {
                let job = self.job(id);
                faults.iter().try_for_each(|fault| fault.check_ranks(job.spec.ranks))?;
                if job.record.faults.len() + job.record.faults_injected + faults.len() > FAULTS {
                    return Err(format!("a job takes at most {FAULTS} faults: start another"));
                }
                job.plan_faults(faults, now_ms);
            }
            Some(id) if self.record(id).is_none() => return Err(no_such_job(id)),
            Some(id) => {
                return Err(format!(
                    "job {id} has no ranks that run: name one that has, or submit it with --chaos"
                ));
            }
            None => self.strike_the_cluster(&faults, ticket)?,
        }
        (self.cluster.chaos_ticket, self.cluster_is_dirty) = (Some(ticket), true);
        Ok(())
    }

    fn strike_the_cluster(&mut self, faults: &[Fault], seed: u64) -> Result<(), String> {
        let (mut random, count) = (Pcg64::seed_from_u64(seed), self.running.len());
        let aim = |fault: &Fault| {
            let is_now =
                fault.at_ms.is_none() && fault.cue.is_none() && fault.rhythm == Rhythm::Once;
            self.aim(None, fault, None, &mut random).filter(|_| is_now && fault.of.is_none()).ok_or(format!(
                "{fault} needs a job or a victim, and {count} jobs run: name one with --job, or name a component and no time, as in kill:ex-1"
            ))
        };
        let aimed = faults.iter().map(aim).collect::<Result<Vec<_>, _>>()?;
        for (fault, victims) in faults.iter().zip(aimed) {
            self.running_jobs()
                .into_iter()
                .for_each(|id| self.record_fault(id, fault, self.now_ms, None, &victims));
            self.strike(fault.harm, &victims);
        }
        Ok(())
    }

    /// A fault whose target has no process stays due until it has one.
    pub(super) fn inject_faults(&mut self, id: JobId) {
        if !self.jobs[&id].record.faults.is_empty() {
            self.inject_due(id, None);
            self.arm(id);
        }
    }

    pub(super) fn handle_reached(&mut self, id: JobId, life: Life, cue: Cue) {
        self.inject_due(id, Some((life.rank, cue)));
        let watch = self.jobs[&id].watch_for(life.rank, self.now_ms);
        self.job(id).watches.insert(life, watch);
        if let Some((_, executor)) = self.current(life) {
            self.order(executor, Order::Watch(life, watch));
        }
    }

    fn inject_due(&mut self, id: JobId, reached: Option<(Rank, Cue)>) {
        let now_ms = self.now_ms;
        for mut planned in std::mem::take(&mut self.job(id).record.faults) {
            let is_due = planned.due_ms <= now_ms && !self.jobs[&id].is_ending();
            if !is_due || !self.try_fault(id, &mut planned, reached) {
                self.job(id).record.faults.push(planned);
                continue;
            }
            planned.has_struck = true;
            let (job, fault) = (self.job(id), &mut planned.fault);
            fault.times = fault.times.map(|times| times - 1);
            if fault.rhythm != Rhythm::Once
                && fault.times != Some(0)
                && job.record.faults_injected < FAULTS
            {
                planned.due_ms = now_ms + job.pause_ms(fault.rhythm).max(1);
                job.record.faults.push(planned);
            }
        }
    }

    /// Returns whether it has struck.
    fn try_fault(
        &mut self,
        id: JobId,
        planned: &mut Planned,
        reached: Option<(Rank, Cue)>,
    ) -> bool {
        let (job, now_ms) = (&self.jobs[&id], self.now_ms);
        let mut random = job.random.clone();
        let focus = match planned.fault.cue {
            None => planned.fault.of,
            Some(cue) => {
                let is_there = |&rank: &Rank| {
                    planned.awaits(rank, now_ms)
                        && (reached == Some((rank, cue)) || job.is_at(cue, rank))
                };
                let Some(rank) = (0..job.spec.ranks).map(Rank).filter(is_there).choose(&mut random)
                else {
                    return false;
                };
                Some(rank)
            }
        };
        let Some(victims) = self.aim(Some(job), &planned.fault, focus, &mut random) else {
            // The rank must not stand still for a victim that may need it to go on.
            if planned.fault.cue.take_if(|cue| matches!(cue, Cue::Message(_))).is_some() {
                self.job(id).is_dirty = true;
            }
            return false;
        };
        self.job(id).random = random;
        // In another run, the phase may be over by the time at which this one came.
        let at_ms = if planned.fault.cue.is_some() { planned.due_ms } else { now_ms };
        self.record_fault(id, &planned.fault, at_ms, focus, &victims);
        self.strike(planned.fault.harm, &victims);
        true
    }

    fn record_fault(
        &mut self,
        id: JobId,
        fault: &Fault,
        at_ms: u64,
        focus: Option<Rank>,
        victims: &[Victim],
    ) {
        let (now_ms, job) = (self.now_ms, self.job(id));
        let (mut targets, mut ranks, mut components) = (Vec::new(), Vec::new(), Vec::new());
        for victim in victims {
            match *victim {
                Victim::Rank(life, _) => {
                    targets.push(Target::Rank(Some(life.rank)));
                    ranks.push(life.rank);
                    job.doomed.extend((fault.harm == Harm::Kill).then_some((life.rank, life)));
                }
                Victim::Component(own) => {
                    targets.push(if own.role == Role::Dispatcher {
                        Target::Any(own.role)
                    } else {
                        Target::Named(own)
                    });
                    components.push(own);
                    ranks.extend(
                        job.placed()
                            .into_iter()
                            .filter(|(_, holder)| *holder == own)
                            .map(|(life, _)| life.rank),
                    );
                }
            }
        }
        let at_ms = at_ms.saturating_sub(job.record.started_ms.unwrap_or(at_ms));
        let mut exact = Fault { cue: fault.cue, ..Fault::at(at_ms, fault.harm, targets) };
        exact.of = focus.filter(|_| exact.subject() != focus && fault.cue.is_some());
        job.record.faults_injected += 1;
        job.note(now_ms, EventKind::FaultInjected, format!("chaos: {exact}"));
        job.mark(now_ms, What::Fault { fault: exact, ranks, components });
    }

    /// Tells executors of the cues that have come due.
    pub(super) fn arm(&mut self, id: JobId) {
        let (now_ms, job) = (self.now_ms, self.job(id));
        let is_cued =
            |planned: &Planned| matches!(planned.fault.cue, Some(Cue::Upload | Cue::Message(_)));
        if !job.record.faults.iter().any(is_cued) {
            return;
        }
        let (told, mut watches) = (std::mem::take(&mut job.watches), BTreeMap::new());
        for (life, executor) in job.placed() {
            let watch = self.jobs[&id].watch_for(life.rank, now_ms);
            if told.get(&life).copied().unwrap_or_default() != watch {
                self.order(executor, Order::Watch(life, watch));
            }
            watches.insert(life, watch);
        }
        self.job(id).watches = watches;
    }
}
