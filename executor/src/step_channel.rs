//! The executor's side of the step channel on which a script's `srun` asks about its step.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::task::Context;

use cmde_protocol::limits::BODY_BYTES;
use cmde_protocol::step::{Answer, BELL_FD, Question, STEP_CHANNEL_FD, Ticket};
use cmde_snapshot::Given;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::pipe::PipeFlags;

use crate::pipes::Reading;

pub struct StepChannel {
    bell: Reading,
    pub answers: Answers,
}

#[derive(Clone)]
pub struct Answers(Arc<File>);

impl StepChannel {
    pub fn new(given: &mut Given) -> io::Result<Self> {
        let file = Arc::new(File::from(memfd_create("cmde-step-channel", MemfdFlags::CLOEXEC)?));
        given.push((STEP_CHANNEL_FD, file.try_clone()?.into()));
        let bell = Reading::new(given, BELL_FD, PipeFlags::NONBLOCK)?;
        Ok(Self { bell, answers: Answers(file) })
    }

    /// If there are no questions, the task is woken when there may be.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Option<Vec<Question>> {
        let rung = self.bell.poll(context).then(|| self.bell.drain())?;
        let tickets = rung.as_chunks().0.iter().map(|bytes| Ticket(u64::from_le_bytes(*bytes)));
        Some(tickets.filter_map(|ticket| self.question(ticket)).collect())
    }

    /// A question that is still being written is rung for again.
    fn question(&self, ticket: Ticket) -> Option<Question> {
        let ([place, _], mut len) = (ticket.places(), [0; 4]);
        self.answers.0.read_exact_at(&mut len, place).ok()?;
        let mut sealed = vec![0; (u32::from_le_bytes(len) as usize).min(BODY_BYTES - 1024)];
        self.answers.0.read_exact_at(&mut sealed, place + 4).ok()?;
        Question::open(&sealed).ok()
    }
}

impl Answers {
    /// An answer that is lost is asked for again.
    pub fn put(&self, answer: &Answer) {
        let ([_, place], sealed) = (answer.ticket.places(), answer.seal());
        let bytes = [&(sealed.len() as u32).to_le_bytes(), &sealed[..]].concat();
        let _ = self.0.write_all_at(&bytes, place);
    }
}
