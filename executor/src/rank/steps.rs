//! A script's step begins only once an image has the `srun` that asks for it. A restored script then
//! never does again what came before the step, such as clearing the files that the step writes.

use cmde_protocol::control::RankReport;
use cmde_protocol::step::Question;

use super::RankMachine;

impl RankMachine {
    pub fn handle_question(&mut self, question: Question) {
        // A machine that shuts down signals `srun` too, which is then restored elsewhere.
        if question.gives_up && self.is_leaving {
            return;
        }
        if question.command.is_none() {
            self.tell(RankReport::Step(question));
        } else if !self.questions.contains_key(&question.ticket) {
            self.questions.insert(question.ticket, (self.images.want_a_fresh_one(), question));
        }
    }

    /// The dispatcher must first have heard that this incarnation has started.
    pub(super) fn pass_questions_on(&mut self) {
        let is_due =
            |number| self.unreported_pid.is_none() && self.images.is_past_waiting_for(number);
        let due = Vec::from_iter(
            self.questions.iter().filter(|(_, held)| is_due(held.0)).map(|(ticket, _)| *ticket),
        );
        for ticket in due {
            let Some((_, question)) = self.questions.remove(&ticket) else { continue };
            self.tell(RankReport::Step(question));
        }
    }
}
