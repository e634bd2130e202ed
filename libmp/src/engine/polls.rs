//! Calls whose answer depends on what has arrived: tests, probes, and waits for any or some.

use cmde_protocol::determinant::{Answer, MessageId};

use super::determinant_log::NextPoll;
use super::{ArrivalId, Engine, Pattern, RequestId, Sink};

/// Lists of requests have a gap wherever the program passed a null one.
#[derive(Clone, Copy)]
pub enum Question<'a> {
    Probe(Pattern),
    Any(&'a [Option<RequestId>]),
    Some(&'a [Option<RequestId>]),
    All(&'a [Option<RequestId>]),
}

impl<'a> Question<'a> {
    pub(super) fn requests(&self) -> impl Iterator<Item = RequestId> + use<'a> {
        let requests = match *self {
            Self::Probe(_) => &[],
            Self::Any(requests) | Self::Some(requests) | Self::All(requests) => requests,
        };
        requests.iter().flatten().copied()
    }
}

#[derive(Debug, PartialEq)]
pub enum Polled {
    Yes(Answer),
    No,
    /// Ask again when more has arrived. In a replay even a test can say this.
    Wait,
}

impl<S: Sink> Engine<S> {
    #[inline(always)]
    pub fn poll(&mut self, question: Question<'_>, blocking: bool) -> Polled {
        self.seek(question);
        let answer = match self.determinant_log.next_poll() {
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
        self.determinant_log.finish_poll(answer.as_ref());
        answer.map_or(Polled::No, Polled::Yes)
    }

    /// The message that a probe has just been told of.
    pub fn found(&self, answer: &Answer) -> Option<ArrivalId> {
        let Answer::Found(message) = answer else { return None };
        self.unmatched.get(message).copied()
    }

    #[cold]
    fn mismatch(&mut self, question: Question<'_>, blocking: bool) -> Polled {
        match self.stray_from_polls(&self.describe(question)) {
            true => self.poll(question, blocking),
            false => Polled::Wait,
        }
    }

    /// Returns whether the rank goes on, with its polls live.
    pub(super) fn stray_from_polls(&mut self, now_for: &str) -> bool {
        let how =
            format!("it made another test or probe than it had made before, now for {now_for}");
        let goes_on = self.determinant_log.diverge(how);
        if goes_on {
            self.determinant_log.drop_logged_polls();
        }
        goes_on
    }

    /// Whether `message` is yet the first from its source that `pattern` takes. `None` if it cannot be.
    pub(super) fn is_found_again(&self, pattern: Pattern, message: MessageId) -> Option<bool> {
        if pattern.source.is_some_and(|source| source != message.source) {
            return None;
        }
        match self.find(&Pattern { source: Some(message.source), ..pattern }) {
            Some(id) => (self.message_id(id) == message).then_some(true),
            // The sender may have been spawned, and not yet be known.
            None => self
                .peers
                .get(message.source.index())
                .is_none_or(|peer| peer.consumed.next <= message.seq)
                .then_some(false),
        }
    }

    #[inline(always)]
    pub(super) fn look(&self, question: Question<'_>) -> Option<Answer> {
        let is_complete = |request: &RequestId| self.completion(*request).is_some();
        let is_ready = |request: &Option<RequestId>| request.as_ref().is_some_and(is_complete);
        match question {
            Question::Probe(pattern) => {
                self.find(&pattern).map(|id| Answer::Found(self.message_id(id)))
            }
            Question::Any(requests) => {
                requests.iter().position(is_ready).map(|place| Answer::Chosen(place as u32))
            }
            Question::Some(requests) => {
                let ready = (0..).zip(requests).filter(|(_, request)| is_ready(request));
                let places = Vec::from_iter(ready.map(|(place, _)| place));
                (!places.is_empty()).then_some(Answer::Complete(places))
            }
            Question::All(requests) => {
                requests.iter().flatten().all(is_complete).then_some(Answer::AllComplete)
            }
        }
    }

    /// Whether a logged answer is true yet. `None` if it cannot be this question's.
    #[inline(never)]
    fn holds_again(&mut self, question: Question<'_>, answer: &Answer) -> Option<bool> {
        let requests: Vec<RequestId> = match (question, answer) {
            (Question::Probe(pattern), Answer::Found(message)) => {
                return self.is_found_again(pattern, *message);
            }
            (Question::Any(requests), &Answer::Chosen(place)) => {
                vec![(*requests.get(place as usize)?)?]
            }
            (Question::Some(requests), Answer::Complete(places)) => {
                places.iter().map(|&place| *requests.get(place as usize)?).collect::<Option<_>>()?
            }
            (Question::All(requests), Answer::AllComplete) => {
                requests.iter().flatten().copied().collect()
            }
            _ => return None,
        };
        self.spare_waiting(requests.iter().copied());
        Some(requests.iter().all(|&request| self.completion(request).is_some()))
    }
}
