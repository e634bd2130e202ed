//! A rank's part in injected faults: it is killed or paused, and waits at the cues that one needs.

use cmde_protocol::chaos::{Cue, Harm, Watch};
use cmde_protocol::control::RankReport;

use super::{Deed, RankMachine};

#[derive(Default)]
pub struct Chaos {
    pub watch: Watch,
    /// Told to the dispatcher, and not yet answered.
    pub(super) reached: Vec<Cue>,
    pub(super) paused_until_ms: Option<u64>,
}

impl RankMachine {
    pub fn suffer(&mut self, harm: Harm, now_ms: u64) {
        match harm {
            Harm::Kill => self.ask(Deed::Kill),
            Harm::Pause { ms } if self.is_running() => {
                self.chaos.paused_until_ms = self.chaos.paused_until_ms.max(Some(now_ms + ms));
                self.is_held = true;
                self.ask(Deed::Stop);
            }
            _ => {}
        }
    }

    pub(super) fn end_pause_if_due(&mut self, now_ms: u64) {
        if self.chaos.paused_until_ms.take_if(|until_ms| *until_ms <= now_ms).is_some() {
            self.ask(Deed::HaltAfter(self.chaos.watch.message));
            self.release_if_free();
        }
    }

    pub fn handle_watch(&mut self, watch: Watch) {
        (self.chaos.watch, self.chaos.reached) = (watch, Vec::new());
        // A stop takes a moment, in which the rank would run on past its message.
        if self.chaos.paused_until_ms.is_none() {
            self.ask(Deed::HaltAfter(watch.message));
        }
        self.commit_image_if_stable();
    }

    pub fn handle_halt(&mut self, messages_sent: u64) {
        if let Some(count) = self.chaos.watch.message.filter(|&count| count <= messages_sent) {
            self.reach(Cue::Message(count));
        }
    }

    pub(super) fn reach(&mut self, cue: Cue) {
        if !self.chaos.reached.contains(&cue) {
            self.chaos.reached.push(cue);
            self.tell(RankReport::Reached(cue));
        }
    }
}
