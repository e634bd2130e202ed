//! Calls whose answer depends on what has arrived: tests, probes, and waits for any or some.

use cmde_protocol::observation::Answer;

use super::journal::NextPoll;
use super::{ArrivalId, Engine, Pattern, RequestId, Sink};

/// Lists of requests have a gap wherever the program passed a null one.
#[derive(Clone, Copy)]
pub enum Question<'a> {
    Probe(Pattern),
    Any(&'a [Option<RequestId>]),
    Some(&'a [Option<RequestId>]),
    All(&'a [Option<RequestId>]),
}

#[derive(Debug, PartialEq)]
pub enum Polled {
    Yes(Answer),
    No,
    /// Ask again when more has arrived. In a replay even a test can say this.
    Wait,
}

impl<S: Sink> Engine<S> {
    pub fn poll(&mut self, question: Question<'_>, blocking: bool) -> Polled {
        let answer = match self.journal.next_poll() {
            NextPoll::Live => match self.look(question) {
                None if blocking => return Polled::Wait,
                answer => answer,
            },
            NextPoll::Failed if !blocking => None,
            NextPoll::Failed => return self.mismatch(question, blocking),
            NextPoll::Answered(answer) => {
                let answer = answer.clone();
                match self.holds_again(question, &answer) {
                    Some(true) => Some(answer),
                    Some(false) => return Polled::Wait,
                    None => return self.mismatch(question, blocking),
                }
            }
        };
        self.journal.finish_poll(answer.as_ref());
        answer.map_or(Polled::No, Polled::Yes)
    }

    /// The message that a probe has just been told of.
    pub fn found(&self, answer: &Answer) -> Option<ArrivalId> {
        let Answer::Found(message) = answer else { return None };
        Some(self.peers[message.source.index()].unexpected[self.unexpected_place(*message)?])
    }

    fn mismatch(&mut self, question: Question<'_>, blocking: bool) -> Polled {
        let how = format!(
            "it made another test or probe than it had made before, now for {}",
            self.describe(question)
        );
        if !self.journal.diverge(how) {
            return Polled::Wait;
        }
        self.journal.drop_logged_polls();
        self.poll(question, blocking)
    }

    fn look(&self, question: Question<'_>) -> Option<Answer> {
        let is_complete = |request: &RequestId| self.completion(*request).is_some();
        let complete = |requests: &[Option<RequestId>], most| {
            let places = (0..)
                .zip(requests)
                .filter(|(_, request)| request.as_ref().is_some_and(is_complete));
            let places: Vec<u32> = places.map(|(place, _)| place).take(most).collect();
            (!places.is_empty()).then_some(Answer::Complete(places))
        };
        match question {
            Question::Probe(pattern) => {
                self.find(&pattern).map(|id| Answer::Found(self.message_id(id)))
            }
            Question::Any(requests) => complete(requests, 1),
            Question::Some(requests) => complete(requests, usize::MAX),
            Question::All(requests) => {
                requests.iter().flatten().all(is_complete).then_some(Answer::AllComplete)
            }
        }
    }

    /// Whether a logged answer is true yet. `None` if it cannot be this question's.
    fn holds_again(&mut self, question: Question<'_>, answer: &Answer) -> Option<bool> {
        let requests: Vec<RequestId> = match (question, answer) {
            (Question::Probe(pattern), Answer::Found(message)) => {
                if pattern.source.is_some_and(|source| source != message.source) {
                    return None;
                }
                return match self.find(&Pattern { source: Some(message.source), ..pattern }) {
                    Some(id) => (self.message_id(id) == *message).then_some(true),
                    None => (self.peers.get(message.source.index())?.consumed.next <= message.seq)
                        .then_some(false),
                };
            }
            (Question::Any(_), Answer::Complete(places)) if places.len() != 1 => return None,
            (Question::Any(requests) | Question::Some(requests), Answer::Complete(places)) => {
                places.iter().map(|&place| *requests.get(place as usize)?).collect::<Option<_>>()?
            }
            (Question::All(requests), Answer::AllComplete) => {
                requests.iter().flatten().copied().collect()
            }
            _ => return None,
        };
        // A send that was complete before must not wait now for a channel that has since filled.
        for &request in &requests {
            self.review(request, false);
        }
        Some(requests.iter().all(|&request| self.completion(request).is_some()))
    }
}
