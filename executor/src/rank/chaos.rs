//! A rank's part in injected faults: it is paused, and waits at the triggers that a fault needs.

use cmde_protocol::chaos::{Trigger, Watch};
use cmde_protocol::control::RankReport;

use super::ProcessCommand;
use super::actions::Actions;

#[derive(Default)]
pub struct Chaos {
    watch: Watch,
    /// The triggers that the dispatcher has been told of, and has not answered.
    reached: Vec<Trigger>,
    paused_until_ms: Option<u64>,
}

impl Chaos {
    pub fn halt_after(&self) -> Option<u64> {
        self.watch.message
    }

    pub fn is_paused(&self) -> bool {
        self.paused_until_ms.is_some()
    }

    pub fn holds_the_upload(&self) -> bool {
        self.reached.contains(&Trigger::Upload)
    }

    pub fn pause_until(&mut self, until_ms: u64) {
        self.paused_until_ms = self.paused_until_ms.max(Some(until_ms));
    }

    /// Returns whether a pause has ended.
    pub fn end_pause_if_due(&mut self, now_ms: u64, actions: &mut Actions) -> bool {
        let ended = self.paused_until_ms.take_if(|until_ms| *until_ms <= now_ms);
        ended.inspect(|_| actions.ask(ProcessCommand::HaltAfter(self.watch.message))).is_some()
    }

    pub fn handle_watch(&mut self, watch: Watch, actions: &mut Actions) {
        (self.watch, self.reached) = (watch, Vec::new());
        // A stop takes a moment, in which the rank would run on past its message.
        if !self.is_paused() {
            actions.ask(ProcessCommand::HaltAfter(watch.message));
        }
    }

    pub fn handle_halt(&mut self, messages_sent: u64, actions: &mut Actions) {
        if let Some(count) = self.watch.message.filter(|&count| count <= messages_sent) {
            self.reach(Trigger::Message(count), actions);
        }
    }

    pub fn handle_upload(&mut self, actions: &mut Actions) {
        if self.watch.upload {
            self.reach(Trigger::Upload, actions);
        }
    }

    pub fn repeat_reports(&self, actions: &mut Actions) {
        self.reached.iter().for_each(|&trigger| actions.tell(RankReport::Reached(trigger)));
    }

    fn reach(&mut self, trigger: Trigger, actions: &mut Actions) {
        if !self.reached.contains(&trigger) {
            self.reached.push(trigger);
            actions.tell(RankReport::Reached(trigger));
        }
    }
}
