//! A model of a script's `srun`, which asks about its step until that has ended.

use cmde_protocol::step::{Command, Question, Ticket};

use crate::mailbox::Mailbox;

const LOOK_EVERY_MS: u64 = 50;
/// An unanswered question is repeated after so many looks.
const LOOKS: u64 = 10;

#[derive(Clone)]
pub struct Srun {
    question: Question,
    looks: u64,
    pub output: Vec<u8>,
}

impl Srun {
    /// For the script's step with this number, which gives it the same ticket in a replay.
    pub fn new(number: u64) -> Self {
        let question = Question::first(Ticket(number + 1));
        Self { question, looks: 0, output: Vec::new() }
    }

    /// Returns the time until it looks again, or `None` once the step has ended.
    pub fn ask(&mut self, command: &Command, mailbox: &mut Mailbox) -> Option<u64> {
        let (answer, question) = (mailbox.answers.get(&self.question.ticket), &mut self.question);
        if let Some(answer) = answer.filter(|answer| answer.serial == question.serial) {
            // A step that is refused leaves no output, which the checkers notice.
            let update = answer.outcome.as_ref().ok()?;
            self.output.extend(update.output.iter().flat_map(|(_, text)| text));
            if update.exit_code.is_some() {
                return None;
            }
            (question.output, question.event) = (update.next_output, update.next_event);
            (question.serial, self.looks) = (question.serial + 1, 0);
        }
        if self.looks.is_multiple_of(LOOKS) {
            let command = answer.is_none().then(|| Box::new(command.clone()));
            mailbox.questions.push(Question { command, ..question.clone() });
            mailbox.has_rung = true;
        }
        self.looks += 1;
        Some(LOOK_EVERY_MS)
    }
}
