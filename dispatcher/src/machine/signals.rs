//! Signals for a job's ranks. The job stores all that it has been sent, and each incarnation is given the whole list.
//! An image knows how many of them it has had, so a restore neither loses one nor repeats one.

use cmde_protocol::conduct::{Reach, Signal};
use cmde_protocol::control::Order;
use cmde_protocol::limits::SIGNALS;
use cmde_protocol::{ComponentId, JobId};

use super::Dispatcher;
use super::job::Job;

/// No drawn ticket is as small.
const WARNING_TICKET: u64 = 0;

impl Dispatcher {
    pub(super) fn handle_signal(&mut self, id: JobId, signal: Signal) -> Result<(), String> {
        if !(1..=64).contains(&signal.number) {
            return Err(format!("there is no signal {}", signal.number));
        }
        let open = Vec::from_iter(self.jobs.and_tasks(id).map(|job| job.id()));
        // A job between two attempts has its signal at the next.
        let has_begun = |job: &Job| {
            job.record.current().is_some()
                || (!signal.is_last
                    && signal.number != Signal::KILL
                    && job.array.is_none()
                    && job.record.started_ms.is_some())
        };
        let running = open.into_iter().filter(|id| has_begun(&self.jobs[id]));
        let running = Vec::from_iter(running);
        if signal.number == Signal::KILL {
            self.cancel(id)?;
            running.into_iter().for_each(|id| self.end_grace(id));
            return Ok(());
        } else if running
            .iter()
            .any(|id| !signal.is_last && self.jobs[id].record.signals.len() >= SIGNALS)
        {
            return Err(format!(
                "job {id} has been sent its limit of {SIGNALS} signals: cancel it"
            ));
        }
        running.into_iter().for_each(|id| self.signal(id, signal));
        if signal.is_last { self.cancel(id) } else { self.check_open(id) }
    }

    pub(super) fn signal(&mut self, id: JobId, signal: Signal) {
        let job = &self.jobs[&id];
        let is_known =
            |known: &Signal| known.ticket == signal.ticket || known.is_last && signal.is_last;
        if job.record.signals.iter().any(is_known) {
            return;
        }
        let signal =
            if job.record.is_script() { signal } else { Signal { reach: Reach::All, ..signal } };
        self.job(id).edit().signals.push(signal);
        self.give_signals(id, None);
        let reaches_steps = match signal.reach {
            Reach::Shell => false,
            Reach::Steps => true,
            // Their `srun`s get it, and would send it a second time.
            Reach::All => signal.is_last || !Signal::PASSED_ON.contains(&signal.number),
        };
        for step in self.steps.open_of(id).into_iter().filter(|_| reaches_steps) {
            self.signal(step, signal);
        }
    }

    /// To all its executors, or to one that may have missed some.
    pub(super) fn give_signals(&mut self, id: JobId, only: Option<ComponentId>) {
        for (incarnation, executor) in self.jobs[&id].placed() {
            let signals = self.jobs[&id].signals_of(incarnation.rank);
            if !signals.is_empty() && only.is_none_or(|only| only == executor) {
                self.order(executor, Order::Signals(incarnation, signals));
            }
        }
    }

    pub(super) fn warn_of_time_limit(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id).filter(|job| !job.is_stopping()) else { return };
        if let Some((signal, before_ms)) = job.spec.terms.warning
            && job.time_left_ms(self.now_ms()).is_some_and(|left_ms| left_ms <= before_ms)
        {
            self.signal(id, Signal { is_last: false, ticket: WARNING_TICKET, ..signal });
        }
    }
}
