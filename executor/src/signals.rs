//! Giving a rank its job's signals, each once in the life of its memory.

use std::time::{Duration, Instant};

use cmde_protocol::conduct::{Reach, Signal};
use cmde_protocol::control::Start;
use cmde_snapshot::ProcessTree;

/// A signal from before this incarnation waits so long for the rank to come again to where it handled that.
const PATIENCE: Duration = Duration::from_secs(60);

const GAP: Duration = Duration::from_millis(200);

pub struct Signals {
    pub sent: Vec<Signal>,
    /// How many of them the processes have had. An image carries it over.
    pub given: usize,
    /// So many may find the rank short of where it was when they were sent. In a replay, all may.
    inherited: usize,
    is_a_replay: bool,
    began: Instant,
    given_at: Option<Instant>,
}

impl Signals {
    pub fn new(start: &Start) -> Self {
        Self {
            sent: Vec::new(),
            given: 0,
            inherited: start.signals.len(),
            is_a_replay: start.incarnation.number.0 > 1,
            began: Instant::now(),
            given_at: None,
        }
    }

    pub fn are_owed(&self) -> bool {
        self.given < self.sent.len()
    }

    /// Returns whether the rank has been given one, and is to run on.
    pub fn give(&mut self, processes: &mut ProcessTree) -> bool {
        let (is_ending, mut has_given) = (self.sent.iter().any(|signal| signal.is_last), false);
        while let Some(&Signal { number, reach, is_last, .. }) = self.sent.get(self.given) {
            let may_be_early = self.is_a_replay || self.given < self.inherited;
            let may_wait = may_be_early && !is_ending && self.began.elapsed() < PATIENCE;
            if reach != Reach::Steps {
                // Two of a kind that come at once count as one.
                let is_too_soon = !is_ending && self.given_at.is_some_and(|at| at.elapsed() < GAP);
                if is_too_soon || (may_wait && !processes.expects(number)) {
                    break;
                }
                if is_last {
                    processes.linger();
                    // A stopped process would sleep through its grace.
                    processes.signal(nix::libc::SIGCONT, false);
                }
                processes.signal(number, reach == Reach::Shell);
                (has_given, self.given_at) = (true, Some(Instant::now()));
            }
            self.given += 1;
        }
        has_given && !is_ending
    }
}
