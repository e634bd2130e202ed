//! How far a script has got with submitting jobs. A replay is shown none that it has yet to submit again.

use std::collections::BTreeSet;

use cmde_protocol::step::{Answer, Ticket};
use cmde_protocol::{JobId, codec};

#[derive(Default)]
pub struct Submissions {
    /// The unanswered questions that start a job or a step.
    asked: BTreeSet<Ticket>,
    /// The highest number of a job that an `sbatch` has been told. An image carries it over.
    pub last: u64,
}

impl Submissions {
    pub fn note_question(&mut self, ticket: Ticket) {
        self.asked.insert(ticket);
    }

    /// For the last answer to any question.
    pub fn note_answer(&mut self, Answer { ticket, outcome, step, .. }: &Answer) {
        if self.asked.remove(ticket)
            && step.is_none()
            && let Some((_, encoded)) = outcome.iter().flat_map(|update| &update.output).next()
            && let Ok(id) = codec::decode::<JobId>(encoded)
        {
            self.last = self.last.max(id.number);
        }
    }
}
