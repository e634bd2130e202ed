//! Trimming a rank's log without an image: that of a rank which never replays, and any that has reached its bound.

use cmde_protocol::Rank;
use cmde_protocol::channel::{Cut, Entry, RequestBody};
use cmde_protocol::control::RankReport;
use cmde_protocol::fragment::Mark;

use super::savepoint::Savepoint;
use super::{ProcessCommand, RankMachine};

impl RankMachine {
    /// A cut reads from the channel what its image lacks.
    pub(super) fn may_trim(&self) -> bool {
        self.is_running() && !self.savepoint.as_ref().is_some_and(Savepoint::awaits_image)
    }

    pub(super) fn handle_log_at_bound(&mut self) {
        self.may_trim().then(|| self.actions.ask(ProcessCommand::Trim));
    }

    /// `consumed` must have been read before the outbox was last drained.
    pub fn trim(&mut self, consumed: Vec<(Rank, Mark)>, unread_input: usize) {
        if !self.may_trim() {
            return;
        }
        let input = self.input.as_ref().map(|input| input.position(unread_input));
        let (parked, input) = (self.parked.ranges(), input.unwrap_or_default());
        let mut cut = Box::new(Cut { consumed, parked, input, ..Cut::default() });
        if self.never_replays() {
            return self.actions.request(RequestBody::Log(Entry::Forget(cut)));
        }
        cut.determinants = self.determinants.resume_point(self.origin.1).unwrap_or(0);
        // An image that is under way may have been paused before this cut.
        let newest = self.images.newest();
        self.actions.request(RequestBody::Log(Entry::Abandon { cut, newest }));
        if !std::mem::replace(&mut self.has_dropped_its_log, true) {
            self.tell(RankReport::Warning(format!(
                "the log of rank {} has reached twice --log-quota, and drops what has been received: if the rank is lost before its next image, all ranks go back",
                self.incarnation().rank
            )));
        }
    }
}
