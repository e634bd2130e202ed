//! Injecting the faults that a job asked for.

use cmde_protocol::chaos::Target;
use cmde_protocol::control::Order;
use cmde_protocol::status::EventKind;
use cmde_protocol::{ComponentId, JobId, Life, Role};
use rand::seq::IndexedRandom;

use super::Dispatcher;

impl Dispatcher {
    /// A fault whose target has no process stays due until it has one.
    pub(super) fn inject_faults(&mut self, id: JobId) {
        let now_ms = self.now_ms;
        for index in 0..self.jobs[&id].record.faults_due_ms.len() {
            let job = self.job(id);
            if job.is_ending() || job.record.faults_due_ms[index].is_none_or(|due| due > now_ms) {
                continue;
            }
            let fault = job.spec.chaos[index];
            let Some((executor, order, victim)) = self.aim(id, fault.target) else { continue };
            let job = self.job(id);
            job.edit().faults_due_ms[index] =
                fault.every_ms.map(|period| now_ms.saturating_add(period));
            job.note(now_ms, EventKind::FaultInjected, format!("chaos: killing {victim}"));
            self.order(executor, order);
        }
    }

    fn aim(&mut self, id: JobId, target: Target) -> Option<(ComponentId, Order, String)> {
        let kill_executor =
            |executor| (executor, Order::KillExecutor, format!("executor {executor}"));
        if let Target::Executor(Some(named)) = target {
            return self
                .linked(Role::Executor)
                .any(|member| member.id == named)
                .then(|| kill_executor(named));
        }
        let job = self.job(id);
        let is_eligible = |(life, _): &(Life, ComponentId)| {
            job.record.ranks[life.rank.index()].pid.is_some()
                && !matches!(target, Target::Rank(Some(named)) if named != life.rank)
        };
        let eligible: Vec<_> = job.placed().into_iter().filter(is_eligible).collect();
        let &(life, executor) = eligible.choose(&mut job.random)?;
        Some(match target {
            Target::Rank(_) => (executor, Order::KillRank(life), format!("rank {}", life.rank)),
            Target::Executor(_) => kill_executor(executor),
        })
    }

    /// Refuses a fault that names an executor that is not there.
    pub(super) fn check_targets(&self, spec: &cmde_protocol::job::JobSpec) -> Result<(), String> {
        for fault in &spec.chaos {
            if let Target::Executor(Some(named)) = fault.target
                && !self.up(Role::Executor).any(|member| member.id == named)
            {
                return Err(format!(
                    "--chaos names {named}, which is not up: `cmde status` lists the executors"
                ));
            }
        }
        Ok(())
    }
}
