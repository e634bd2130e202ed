//! Injecting faults. Only members get the orders that do it, and only for themselves.

use cmde_protocol::chaos::{Fault, FaultKind, Impairment, Rhythm, Trigger, Way};
use cmde_protocol::client::Refusal;
use cmde_protocol::control::Order;
use cmde_protocol::limits::{DRAIN_MS, FAULTS};
use cmde_protocol::{Incarnation, JobId, Rank, Role};
use rand::SeedableRng;
use rand_pcg::Pcg64;

use super::faults::{Victim, aim};
use super::job::Job;
use super::{Dispatcher, Send, no_such_job};
use crate::records::Planned;

impl Dispatcher {
    /// With no job named, the faults are for the one that runs, or else for the cluster at once.
    pub(super) fn add_faults(
        &mut self,
        job: Option<JobId>,
        faults: Vec<Fault>,
        ticket: u64,
    ) -> Result<(), Refusal> {
        if self.chaos.last_ticket() == Some(ticket) {
            return Ok(());
        }
        self.chaos.check(&faults, &self.members)?;
        let (running, now_ms) = (self.jobs.running_ids(), self.now_ms());
        match job.or(running.first().copied().filter(|_| running.len() == 1)) {
            Some(id) if running.contains(&id) => {
                let job = self.job(id);
                faults.iter().try_for_each(|fault| fault.check_ranks(job.ranks()))?;
                if job.record.faults.len() + job.record.faults_injected + faults.len() > FAULTS {
                    let refusal = format!("a job takes at most {FAULTS} faults: start another");
                    return Err(refusal.into());
                }
                job.plan_faults(faults, now_ms);
            }
            Some(id) if self.jobs.record(id).is_none() => return Err(no_such_job(id).into()),
            Some(id) => {
                return Err(format!(
                    "job {id} has no ranks that run: name one that has, or submit it with --chaos"
                )
                .into());
            }
            None => self.strike_the_cluster(&faults, ticket)?,
        }
        self.chaos.note_ticket(ticket);
        Ok(())
    }

    fn strike_the_cluster(&mut self, faults: &[Fault], seed: u64) -> Result<(), Refusal> {
        let (mut random, count, now_ms) =
            (Pcg64::seed_from_u64(seed), self.jobs.running().count(), self.now_ms());
        let aim = |fault: &Fault| {
            let is_now =
                fault.at_ms.is_none() && fault.trigger.is_none() && fault.rhythm == Rhythm::Once;
            aim(&self.members, None, fault, None, &mut random).filter(|_| is_now && fault.of.is_none()).ok_or_else(|| fault.refusal(format!(
                "needs a job or a victim, and {count} jobs run: name one with --job, or name a component and no time, as in kill:ex-1"
            )))
        };
        let aimed = faults.iter().map(aim).collect::<Result<Vec<_>, _>>()?;
        for (fault, victims) in faults.iter().zip(aimed) {
            for id in self.jobs.running_ids() {
                self.job(id).record_fault(fault, now_ms, None, &victims, now_ms);
            }
            self.strike(fault.kind, &victims);
        }
        Ok(())
    }

    /// Lends a step the faults that are due of its script's, so that each strikes once among all the steps.
    fn with_faults_of_script(&mut self, id: JobId, work: impl FnOnce(&mut Self)) {
        let (job, now_ms) = (&self.jobs[&id], self.now_ms());
        let ranks = job.ranks();
        let is_lent = |planned: &Planned| {
            planned.due_ms <= now_ms && planned.fault.check_ranks(ranks).is_ok()
        };
        let script = job.record.step().and_then(|step| self.jobs.get(&step.script));
        let Some(script) =
            script.filter(|script| script.record.faults_for_steps.iter().any(is_lent)).map(Job::id)
        else {
            return work(self);
        };
        let lent = self
            .job(script)
            .edit()
            .faults_for_steps
            .extract_if(.., |planned| is_lent(planned))
            .collect();
        let own = std::mem::replace(&mut self.job(id).edit().faults, lent);
        work(self);
        let left = std::mem::replace(&mut self.job(id).edit().faults, own);
        self.job(script).edit().faults_for_steps.extend(left);
    }

    pub(super) fn inject_faults(&mut self, id: JobId) {
        self.with_faults_of_script(id, |machine| {
            machine.inject_due(id, None);
            machine.jobs[&id]
                .arm(machine.timers.now_ms(), machine.members.orders(&mut machine.ready));
        });
    }

    pub(super) fn handle_reached(&mut self, id: JobId, incarnation: Incarnation, trigger: Trigger) {
        self.with_faults_of_script(id, |machine| {
            machine.inject_due(id, Some((incarnation.rank, trigger)));
            let watch = machine.jobs[&id].next_watch(incarnation, machine.timers.now_ms());
            if let Some((_, executor)) = machine.jobs.current(incarnation) {
                machine.order(executor, Order::Watch(incarnation, watch));
            }
        });
    }

    fn inject_due(&mut self, id: JobId, reached: Option<(Rank, Trigger)>) {
        let (now_ms, mut place) = (self.now_ms(), 0);
        while let Some((kind, victims)) =
            self.jobs[&id].next_strike(&mut place, reached, &self.members, now_ms)
        {
            self.strike(kind, &victims);
        }
    }

    fn strike(&mut self, kind: FaultKind, victims: &[Victim]) {
        for &victim in victims {
            match (victim, kind) {
                (Victim::Rank(incarnation, _), FaultKind::Damage) => {
                    let job = self.jobs.current(incarnation).map(|(id, _)| &self.jobs[&id]);
                    let image = job
                        .and_then(|job| job.record.ranks[incarnation.rank.index()].images.last());
                    // The manifest is the one part that no other image shares.
                    if let Some(&hash) = image.and_then(|image| image.manifest.first()) {
                        self.broadcast(Role::CheckpointServer, &Order::DamageChunk(hash));
                    }
                }
                (Victim::Rank(incarnation, executor), _) => {
                    self.order(executor, Order::InjectIntoRank(incarnation, kind))
                }
                (Victim::Component(id), FaultKind::Drain) => drop(self.drain(id, DRAIN_MS)),
                (Victim::Component(id), FaultKind::Links(impairment))
                    if id.role == Role::Dispatcher =>
                {
                    // It cannot tell its members' links from its clients', so they do it at their ends.
                    let way =
                        impairment.way.map(|way| if way == Way::In { Way::Out } else { Way::In });
                    Role::ALL.into_iter().for_each(|role| {
                        self.broadcast(role, &Order::LoseTouch(Impairment { way, ..impairment }))
                    });
                }
                (Victim::Component(id), _) if id.role == Role::Dispatcher => {
                    self.ready.sends.push(Send::Suffer(kind))
                }
                (Victim::Component(id), _) => self.order(id, Order::Suffer(kind)),
            }
        }
    }
}
