//! The actions of a rank's machine, until its host takes them.

use bytes::Bytes;
use cmde_protocol::channel::RequestBody;
use cmde_protocol::control::{RankReport, Report};
use cmde_protocol::{Incarnation, Owner};

use super::{Action, ProcessCommand};

pub struct Actions {
    incarnation: Incarnation,
    queue: Vec<Action>,
}

impl Actions {
    pub fn new(incarnation: Incarnation) -> Self {
        Self { incarnation, queue: Vec::new() }
    }

    pub fn take(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.queue)
    }

    pub fn push(&mut self, action: Action) {
        self.queue.push(action);
    }

    /// Asks something of the rank's own channel.
    pub fn request(&mut self, body: RequestBody) {
        self.push(Action::Channel(Owner::Rank(self.incarnation.rank), body, Bytes::new()));
    }

    pub fn ask(&mut self, command: ProcessCommand) {
        self.push(Action::Process(command));
    }

    pub fn tell(&mut self, report: RankReport) {
        self.push(Action::Report(Report::Rank(self.incarnation, report)));
    }

    /// Credit that has not gone out yet was for the old route.
    pub fn withdraw_credit(&mut self) {
        self.queue
            .retain(|action| !matches!(action, Action::Channel(_, RequestBody::Credit(_), _)));
    }
}
