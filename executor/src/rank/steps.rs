//! A script's step begins only once an image has the `srun` that asks for it. A restored script then
//! never does again what came before the step, such as clearing the files that the step writes.

use std::collections::BTreeMap;

use cmde_protocol::control::RankReport;
use cmde_protocol::step::{Question, Ticket};

use super::actions::Actions;
use super::images::Images;

/// The first question of each step, with the number of the image that it waits for.
#[derive(Default)]
pub struct Steps(BTreeMap<Ticket, (u32, Question)>);

impl Steps {
    pub fn handle(&mut self, question: Question, images: &mut Images, actions: &mut Actions) {
        if !question.starts_a_job() {
            return actions.tell(RankReport::Step(question));
        }
        self.0.entry(question.ticket).or_insert_with(|| (images.want_a_fresh_one(), question));
    }

    pub fn pass_on(&mut self, images: &Images, actions: &mut Actions) {
        for (ticket, (number, question)) in std::mem::take(&mut self.0) {
            if images.is_past_waiting_for(number) {
                actions.tell(RankReport::Step(question));
            } else {
                self.0.insert(ticket, (number, question));
            }
        }
    }
}
