//! Steps that arrivals trigger: a round of a nonblocking collective, or serving a one-sided
//! operation. A step sends messages and changes the program's memory, so its place matters.
//!
//! While steps are possible, each call that serves them ends with a poll that fails, and each step
//! is a poll that succeeded. So a replay takes the same steps in the same calls, and no others.

use std::collections::BTreeSet;

use cmde_protocol::determinant::Answer;
use rustc_hash::FxHashMap;

use super::determinant_log::NextPoll;
use super::{ArrivalId, Engine, Pattern, Question, RequestId, Sink};

/// Work that goes on in the background, named by the number of the request that it completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(u64);

#[derive(Debug, PartialEq)]
pub enum Turn {
    /// Receive this message, and act on it.
    Serve(ArrivalId),
    /// What this task had waited for is complete.
    Resume(TaskId),
    /// This call takes no more steps. What it awaits needs none.
    Over,
    /// Ask again when more has arrived.
    Wait,
}

#[derive(Clone, Default)]
pub(super) struct Background {
    served: Option<Pattern>,
    suspended: FxHashMap<TaskId, Suspended>,
    ready: BTreeSet<TaskId>,
    /// The requests of [`Engine::timer`].
    pub(super) timers: Vec<RequestId>,
}

#[derive(Clone)]
struct Suspended {
    requests: Vec<RequestId>,
    incomplete: usize,
}

impl Background {
    pub(super) fn note_completion(&mut self, task: TaskId) {
        if let Some(suspended) = self.suspended.get_mut(&task) {
            suspended.incomplete -= 1;
            if suspended.incomplete == 0 {
                self.ready.insert(task);
            }
        }
    }

    pub(super) fn awaited_by(&self, task: TaskId) -> &[RequestId] {
        self.suspended.get(&task).map_or(&[], |suspended| &suspended.requests)
    }
}

impl<S: Sink> Engine<S> {
    /// Names the messages that are to be served from now on.
    pub fn serve(&mut self, served: Option<Pattern>) {
        self.background.served = served;
    }

    #[inline]
    pub fn has_background(&self) -> bool {
        self.background.served.is_some() || !self.background.suspended.is_empty()
    }

    /// A request that is complete at the executor's next nudge. Only a task may await it, whose steps are logged.
    pub fn timer(&mut self) -> RequestId {
        let request = self.own_request();
        self.background.timers.push(request);
        request
    }

    pub fn expire_timers(&mut self) {
        std::mem::take(&mut self.background.timers)
            .into_iter()
            .for_each(|timer| self.complete_own(timer));
    }

    pub fn task_of(&self, request: RequestId) -> TaskId {
        TaskId(self.requests[request.0].number)
    }

    /// Has `task` take its next step when all of `requests` are complete.
    pub fn suspend(&mut self, task: TaskId, requests: Vec<RequestId>) {
        requests.iter().for_each(|id| self.requests[id.0].wakes = Some(task));
        let incomplete = requests.iter().filter(|&&id| self.completion(id).is_none()).count();
        if incomplete == 0 {
            self.background.ready.insert(task);
        }
        self.background.suspended.insert(task, Suspended { requests, incomplete });
    }

    /// Takes `task` out of the background, for a caller that will wait for it anyway.
    pub fn withdraw(&mut self, task: TaskId) {
        self.background.ready.remove(&task);
        self.background.suspended.remove(&task);
    }

    /// What comes next in a call that waits for `awaited`, or that does not wait.
    pub fn take_turn(&mut self, awaited: Option<Question<'_>>) -> Turn {
        let answer = match self.determinant_log.next_poll() {
            NextPoll::Live => match self.ready_step() {
                None if awaited.is_some_and(|awaited| self.look(awaited).is_none()) => {
                    return Turn::Wait;
                }
                step => step,
            },
            NextPoll::Failed => {
                self.spare_waiting(awaited.iter().flat_map(Question::requests));
                None
            }
            NextPoll::Answered(answer) => {
                let answer = answer.clone();
                match self.is_ready_again(&answer) {
                    Some(true) => Some(answer),
                    Some(false) => return Turn::Wait,
                    None if self.stray_from_polls("background work") => {
                        return self.take_turn(awaited);
                    }
                    None => return Turn::Wait,
                }
            }
        };
        self.determinant_log.finish_poll(answer.as_ref());
        match answer {
            Some(Answer::Resumed(task)) => {
                self.withdraw(TaskId(task));
                Turn::Resume(TaskId(task))
            }
            Some(Answer::Served(message)) => Turn::Serve(self.unmatched[&message]),
            _ => Turn::Over,
        }
    }

    fn ready_step(&self) -> Option<Answer> {
        let served = || self.find(&self.background.served?);
        let resumed = self.background.ready.first().map(|task| Answer::Resumed(task.0));
        resumed.or_else(|| Some(Answer::Served(self.message_id(served()?))))
    }

    /// `None` if no such step can come.
    fn is_ready_again(&mut self, answer: &Answer) -> Option<bool> {
        match *answer {
            Answer::Served(message) => self.is_found_again(self.background.served?, message),
            Answer::Resumed(task) => {
                self.expire_timers();
                self.spare_waiting(self.background.suspended.get(&TaskId(task))?.requests.clone());
                Some(self.background.ready.contains(&TaskId(task)))
            }
            _ => None,
        }
    }
}
