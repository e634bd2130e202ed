//! The actions of a rank's machine, until its host takes them.

use bytes::Bytes;
use cmde_protocol::channel::RequestBody;
use cmde_protocol::control::{RankReport, Report};
use cmde_protocol::{Life, Owner};

use super::{Action, Deed};

pub struct Actions {
    life: Life,
    queue: Vec<Action>,
}

impl Actions {
    pub fn new(life: Life) -> Self {
        Self { life, queue: Vec::new() }
    }

    pub fn take(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.queue)
    }

    pub fn push(&mut self, action: Action) {
        self.queue.push(action);
    }

    /// Asks something of the rank's own channel.
    pub fn request(&mut self, body: RequestBody) {
        self.push(Action::Channel(Owner::Rank(self.life.rank), body, Bytes::new()));
    }

    pub fn ask(&mut self, deed: Deed) {
        self.push(Action::Process(deed));
    }

    pub fn tell(&mut self, report: RankReport) {
        self.push(Action::Report(Report::Rank(self.life, report)));
    }

    /// Credit that has not gone out yet was for the old route.
    pub fn withdraw_credit(&mut self) {
        self.queue
            .retain(|action| !matches!(action, Action::Channel(_, RequestBody::Credit(_), _)));
    }
}
