//! Which steps each script has started, and what their `srun`s have asked.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::step::{Question, Ticket};
use cmde_protocol::{Incarnation, JobId};

use crate::records::JobRecord;

/// What is known of the `srun` that waits for a step.
#[derive(Default)]
pub struct Srun {
    /// The incarnation of the script that is known to have got as far as the `srun`.
    pub reached_by: Option<Incarnation>,
    pub asked_ms: Option<u64>,
    /// How much of the step's output it has taken.
    pub taken: u64,
}

/// With whether it is the first from its process. That is answered at once, since each repetition of it
/// costs an image.
type Asked = (Incarnation, Question, bool);

#[derive(Default)]
pub struct Steps {
    /// By script. They are kept until that ends.
    known: BTreeMap<JobId, BTreeMap<Ticket, JobId>>,
    open: BTreeMap<JobId, BTreeSet<JobId>>,
    /// By step, the questions that wait for news.
    questions: BTreeMap<JobId, Asked>,
}

impl Steps {
    /// For any job that has begun or ended.
    pub fn note(&mut self, record: &JobRecord) {
        let Some(step) = record.step() else { return };
        let open = self.open.entry(step.script).or_default();
        if record.has_ended() {
            open.remove(&record.id)
        } else {
            open.insert(record.id)
        };
        if open.is_empty() {
            self.open.remove(&step.script);
        }
        self.known.entry(step.script).or_default().insert(step.ticket, record.id);
    }

    pub fn forget(&mut self, script: JobId) {
        self.known.remove(&script);
    }

    pub fn with_ticket(&self, script: JobId, ticket: Ticket) -> Option<JobId> {
        self.known.get(&script)?.get(&ticket).copied()
    }

    pub fn count_of(&self, script: JobId) -> u32 {
        self.known.get(&script).map_or(0, |known| known.len() as u32)
    }

    pub fn open_of(&self, script: JobId) -> Vec<JobId> {
        self.open.get(&script).into_iter().flatten().copied().collect()
    }

    /// Each open step after its script.
    pub fn all_open(&self) -> Vec<(JobId, JobId)> {
        let scripts = self.open.iter();
        scripts.flat_map(|(&script, open)| open.iter().map(move |&id| (script, id))).collect()
    }

    pub fn ask(&mut self, step: JobId, asked: Asked) {
        self.questions.insert(step, asked);
    }

    /// Drops the questions that `settle` has answered, or never can.
    pub fn settle_questions(&mut self, mut settle: impl FnMut(JobId, &Asked) -> bool) {
        self.questions.retain(|&step, asked| !settle(step, asked));
    }
}
