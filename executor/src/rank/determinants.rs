//! The stream of a rank's determinants. The rank counts them one by one, and they travel in fragments.

use std::collections::VecDeque;

use cmde_mailbox::Corrupt;
use cmde_protocol::codec;
use cmde_protocol::determinant::Determinant;
use cmde_protocol::fragment::Mark;
use cmde_protocol::limits::FRAGMENT_BYTES;

use super::actions::Actions;
use super::outgoing::Outgoing;

#[derive(Default)]
pub struct Determinants {
    end: Mark,
    unsent: Vec<u8>,
    made: u64,
    stable: u64,
    /// For each unstable fragment, the number after it and how many had been made by then.
    fragments: VecDeque<(u64, u64)>,
    polls_closed: u64,
    /// The last program that has taken its part of the log, and the last that has a part in it.
    program_attached: u32,
    program_logged: u32,
}

impl Determinants {
    pub fn after(end: Mark) -> Self {
        Self { end, ..Self::default() }
    }

    /// The number of the next fragment.
    pub fn end(&self) -> u64 {
        self.end.next
    }

    pub fn check_invariants(&self) {
        assert!(self.unsent.is_empty(), "output could overtake an observation that has no piece");
        let counts = self.fragments.iter().map(|(_, made)| *made);
        assert!([self.stable].into_iter().chain(counts).chain([self.made]).is_sorted());
        assert!(self.fragments.back().is_none_or(|&last| last == (self.end.next, self.made)));
    }

    pub fn note_logged_program(&mut self, program: u32) {
        self.program_logged = self.program_logged.max(program);
    }

    /// Returns how many of the rank's determinants are stable.
    pub fn handle_stable(&mut self, next: u64) -> u64 {
        while let Some(&(end, made)) = self.fragments.front()
            && end <= next
        {
            self.stable = made;
            self.fragments.pop_front();
        }
        self.stable
    }

    /// The fragment up to which the stream must be stable, for the first `count` determinants to be.
    pub fn covering(&self, count: u64) -> u64 {
        if count <= self.stable {
            return 0;
        }
        let place = self.fragments.partition_point(|&(_, made)| made < count);
        let after_all = self.end.next + u64::from(!self.unsent.is_empty());
        self.fragments.get(place).map_or(after_all, |&(end, _)| end)
    }

    /// Where a restore from an image taken now must start reading. `None` while the process holds
    /// only a part of the log, as a wrapper does before it runs the program.
    pub fn resume_point(&self, began_at: u64) -> Option<u64> {
        match self.program_attached {
            0 => Some(began_at),
            attached => (attached >= self.program_logged).then_some(self.end.next),
        }
    }

    /// Takes a determinant that the rank has made.
    pub fn add(
        &mut self,
        bytes: &[u8],
        outgoing: &mut Outgoing,
        actions: &mut Actions,
    ) -> Result<(), Corrupt> {
        if bytes.len() > FRAGMENT_BYTES {
            return Err(Corrupt);
        }
        self.append(bytes, outgoing, actions);
        self.made += 1;
        Ok(())
    }

    pub fn attach(&mut self, program: u32, outgoing: &mut Outgoing, actions: &mut Actions) {
        self.program_attached = program;
        self.append(&codec::encode(&Determinant::Program(program)), outgoing, actions);
    }

    pub fn close_polls(&mut self, polls: u64, outgoing: &mut Outgoing, actions: &mut Actions) {
        if polls > self.polls_closed {
            self.polls_closed = polls;
            self.append(&codec::encode(&Determinant::PollsUntil(polls)), outgoing, actions);
            self.flush(outgoing, actions);
        }
    }

    fn append(&mut self, bytes: &[u8], outgoing: &mut Outgoing, actions: &mut Actions) {
        if self.unsent.len() + bytes.len() > FRAGMENT_BYTES {
            self.flush(outgoing, actions);
        }
        self.unsent.extend_from_slice(bytes);
    }

    pub fn flush(&mut self, outgoing: &mut Outgoing, actions: &mut Actions) {
        if !self.unsent.is_empty() {
            let run = self.end.extend_with_record(&self.unsent);
            self.unsent.clear();
            self.fragments.push_back((run.end.next, self.made));
            outgoing.push_determinants(run, actions);
        }
    }
}
