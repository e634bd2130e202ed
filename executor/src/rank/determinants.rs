//! The stream of a rank's determinants. The rank counts them one by one, and they travel in fragments.

use std::collections::VecDeque;

use cmde_mailbox::Corrupt;
use cmde_protocol::clause::Clause;
use cmde_protocol::codec;
use cmde_protocol::determinant::Determinant;
use cmde_protocol::fragment::Mark;
use cmde_protocol::group::Closure;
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
    /// Whether the rank was given any to repeat.
    has_replay: bool,
    /// The last program that has taken its part of the log, and the last that has a part in it.
    program_attached: u32,
    program_logged: u32,
    /// Set for a member of a group, whose determinants count only in whole rounds.
    rounds: Option<Rounds>,
}

#[derive(Default)]
struct Rounds {
    /// The fragments before this are in rounds that have been ended.
    ended: u64,
    /// The round that is being ended, and the first fragment of a later one, once there is one.
    ending: Option<(u64, Option<u64>)>,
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

    pub fn note_replay(&mut self, has_any: bool, last_program: u32) {
        (self.has_replay, self.program_logged) = (has_any, last_program);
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
            0 => Some(if self.has_replay { began_at } else { self.end.next }),
            attached => (attached >= self.program_logged).then_some(self.end.next),
        }
    }

    /// Takes a determinant that the rank has made.
    pub fn add(
        &mut self,
        round: u64,
        bytes: &[u8],
        outgoing: &mut Outgoing,
        actions: &mut Actions,
    ) -> Result<(), Corrupt> {
        if bytes.len() > FRAGMENT_BYTES {
            return Err(Corrupt);
        }
        if let Some(Rounds { ending: Some((ending, None)), .. }) = self.rounds
            && round > ending
        {
            self.flush(outgoing, actions);
            self.rounds
                .iter_mut()
                .for_each(|rounds| rounds.ending = Some((ending, Some(self.end.next))));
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
            self.send(outgoing, actions);
        }
    }

    fn send(&mut self, outgoing: &mut Outgoing, actions: &mut Actions) {
        let run = self.end.extend_with_record(&self.unsent);
        self.unsent.clear();
        self.fragments.push_back((run.end.next, self.made));
        outgoing.push_determinants(run, actions);
    }

    /// A closure is a fragment of its own, so that a launch finds it without decoding the others.
    fn send_closure(&mut self, closure: Closure, outgoing: &mut Outgoing, actions: &mut Actions) {
        self.flush(outgoing, actions);
        self.unsent = codec::encode(&Determinant::Closure(closure));
        self.send(outgoing, actions);
    }

    pub fn has_rounds(&self) -> bool {
        self.rounds.is_some()
    }

    /// The first closure has no conditions. It tells a launch that what follows has.
    pub fn begin_rounds(&mut self, outgoing: &mut Outgoing, actions: &mut Actions) {
        let ended = outgoing.stable_causes();
        outgoing.set_closed(Some(ended), actions);
        self.send_closure(Closure { closed: self.end.next, ends: Vec::new() }, outgoing, actions);
        self.rounds = Some(Rounds { ended, ending: None });
    }

    /// For a job that is ending, and so replays nothing.
    pub fn give_up_rounds(&mut self, outgoing: &mut Outgoing, actions: &mut Actions) {
        self.rounds = None;
        outgoing.set_closed(None, actions);
    }

    pub fn end_round(&mut self, round: u64) {
        self.rounds.iter_mut().for_each(|rounds| rounds.ending = Some((round, None)));
    }

    pub fn part_in_round(
        &mut self,
        outgoing: &mut Outgoing,
        actions: &mut Actions,
    ) -> Option<(u64, u64)> {
        self.flush(outgoing, actions);
        let rounds = self.rounds.as_mut()?;
        let closed = rounds.ending.take()?.1.unwrap_or(self.end.next);
        (closed > rounds.ended).then_some((closed, self.end.next + 1))
    }

    /// Returns the fragment after those that the round covers. The closure itself needs no other round.
    pub fn close(
        &mut self,
        closure: Closure,
        outgoing: &mut Outgoing,
        actions: &mut Actions,
    ) -> u64 {
        let ended = closure.closed + u64::from(closure.closed == self.end.next);
        self.send_closure(closure, outgoing, actions);
        self.rounds = Some(Rounds { ended, ending: None });
        ended
    }

    pub fn are_closed(&self, outgoing: &Outgoing) -> bool {
        !self.has_rounds() || outgoing.stable_causes() >= self.end.next
    }

    /// What output waits for: all that the rank has made, and in a group, all that any member has. Only a
    /// round that has yet to be ended has those, so the rank needs a fragment in that.
    pub fn needed_by_output(&mut self, outgoing: &mut Outgoing, actions: &mut Actions) -> u64 {
        let lacks_one = self.rounds.as_ref().is_some_and(|rounds| rounds.ended >= self.end.next);
        if lacks_one && Clause::ReleaseAfterGroup.holds() {
            self.send(outgoing, actions);
        }
        self.end.next
    }
}
