//! The time, and one table of everything that is due at some time.

use std::collections::BTreeMap;

use cmde_protocol::{ComponentId, JobId};

/// The longest that the machine goes without looking at its timers.
pub const TICK_MS: u64 = 250;
/// Mirrors are filled many at a time, and what follows from that shares one epoch.
const GATHER_MS: u64 = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Tick,
    /// The channels of running jobs are to be laid out again.
    Arrange,
    /// The earliest savepoint, injected fault or stop that a running job has planned.
    Jobs,
    /// The time has come for a job that was to begin later.
    Begin,
    /// The member is lost, unless it is heard by then.
    Silence(ComponentId),
    /// What only this lost server has is given up.
    Return(ComponentId),
    /// The job is cancelled, unless its `cmde run` is back by then.
    Submitter(JobId),
    /// The job begins its attempt, even if a part of its savepoint is on no server that is up.
    SavepointServers(JobId),
}

impl Timer {
    /// Such a timer counts only the time in which this process runs, and may be a tick late.
    fn waits_for_another_process(self) -> bool {
        !matches!(self, Self::Tick | Self::Arrange | Self::Jobs | Self::Begin)
    }
}

pub struct Timers {
    now_ms: u64,
    due_ms: BTreeMap<Timer, u64>,
}

impl Timers {
    pub fn new(now_ms: u64) -> Self {
        Self { now_ms, due_ms: BTreeMap::from([(Timer::Tick, now_ms)]) }
    }

    pub fn now_ms(&self) -> u64 {
        self.now_ms
    }

    pub fn advance(&mut self, now_ms: u64) {
        let slept_ms = now_ms.saturating_sub(self.now_ms);
        let woken_ms =
            self.due_ms.get(&Timer::Tick).map_or(now_ms, |&due_ms| due_ms.max(self.now_ms));
        self.now_ms += slept_ms;
        // While this process stands still, the others' silence means nothing. A short pause shows as a late tick.
        let paused_ms =
            if slept_ms > 2 * TICK_MS { slept_ms } else { now_ms.saturating_sub(woken_ms) };
        if paused_ms > 0 {
            let waits =
                self.due_ms.iter_mut().filter(|(timer, _)| timer.waits_for_another_process());
            waits.for_each(|(_, due_ms)| *due_ms += paused_ms);
        }
    }

    pub fn set(&mut self, timer: Timer, after_ms: u64) {
        self.due_ms.insert(timer, self.now_ms.saturating_add(after_ms));
    }

    /// Sets the timer, unless it goes off sooner already.
    pub fn hasten(&mut self, timer: Timer, after_ms: u64) {
        let at_ms = self.now_ms + after_ms;
        self.due_ms.entry(timer).and_modify(|due_ms| *due_ms = at_ms.min(*due_ms)).or_insert(at_ms);
    }

    pub fn arrange_now(&mut self) {
        self.hasten(Timer::Arrange, 0);
    }

    pub fn arrange_soon(&mut self) {
        self.hasten(Timer::Arrange, GATHER_MS);
    }

    pub fn stop(&mut self, timer: Timer) {
        self.due_ms.remove(&timer);
    }

    pub fn is_due(&self, timer: Timer) -> bool {
        self.due_ms.get(&timer).is_some_and(|&due_ms| due_ms <= self.now_ms)
    }

    /// Stops the timer if it is due.
    pub fn take(&mut self, timer: Timer) -> bool {
        self.is_due(timer) && self.due_ms.remove(&timer).is_some()
    }

    pub fn all(&self) -> impl Iterator<Item = Timer> {
        self.due_ms.keys().copied()
    }

    /// What `pick` makes of each timer that is due. They are not stopped.
    pub fn due<T>(&self, pick: impl Fn(Timer) -> Option<T>) -> Vec<T> {
        let due = self.due_ms.iter().filter(|(_, due_ms)| **due_ms <= self.now_ms);
        due.filter_map(|(timer, _)| pick(*timer)).collect()
    }

    pub fn wake_at_ms(&self) -> u64 {
        let own = self.due_ms.iter().take_while(|(timer, _)| !timer.waits_for_another_process());
        own.map(|(_, due_ms)| *due_ms).min().unwrap_or(0).max(self.now_ms)
    }
}
