//! A fault is not a bug: SIGKILL is reported for recovery, and any other end is the rank's result.

use cmde_mailbox::Phase;
use cmde_protocol::Rank;
use cmde_protocol::control::RankReport;
use cmde_protocol::fragment::Mark;
use cmde_protocol::terminal::{Exit, Record};

const SIGTERM: i32 = nix::sys::signal::SIGTERM as i32;
pub const SIGKILL: i32 = nix::sys::signal::SIGKILL as i32;
/// How long a killed rank's last determinants may take to become stable. They are not needed, but
/// without its last clock readings a replay could diverge.
const SALVAGE_MS: u64 = 1_000;
/// A machine that shuts down signals all its processes, in any order.
const SHUTDOWN_MS: u64 = 500;
/// So many pairs fit in a fragment with room to spare.
const PAIRS_PER_TALLY: usize = 2_000;

pub struct Death {
    pub exit: cmde_snapshot::Exit,
    pub phase: Phase,
    pub consumed: Vec<(Rank, Mark)>,
}

pub struct Ending {
    state: State,
    consumed: Vec<(Rank, Mark)>,
    finalized: bool,
}

enum State {
    /// The rank was killed, and its last determinants are on their way to its channel.
    Salvaging { until_ms: u64, progress: u64 },
    /// The rank has failed, perhaps only because its machine is shutting down. If the failure is
    /// its own, it will come again in the replay.
    Failing { until_ms: u64, exit: Exit },
    /// A rank has finished only when all that it produced is stable.
    Settling,
    /// The rank's channel has to know first, or a full one would hold its senders for ever.
    Finishing,
}

/// What an ending is ready for.
pub enum Due {
    /// Tell the dispatcher of a fault.
    Recovery(RankReport),
    /// Tell the terminal of a failure.
    Failure { exit: Exit, finalized: bool },
    /// Tell the rank's channel of a success.
    Finish,
}

impl Ending {
    pub fn after_fault(progress: u64, now_ms: u64) -> Self {
        let state = State::Salvaging { until_ms: now_ms + SALVAGE_MS, progress };
        Self { state, consumed: Vec::new(), finalized: false }
    }

    pub fn after_exit(Death { exit, phase, consumed }: Death, now_ms: u64) -> Self {
        use cmde_snapshot::Exit::{Code, Signal};
        let failing = |exit, wait_ms| State::Failing { until_ms: now_ms + wait_ms, exit };
        let state = match (exit, phase) {
            (_, Phase::Aborted(code)) => failing(Exit::Aborted(code), 0),
            (Signal(SIGKILL), _) => failing(Exit::Stopped, 0),
            (Signal(SIGTERM), _) => failing(Exit::Signal(SIGTERM), SHUTDOWN_MS),
            (Signal(signal), _) => failing(Exit::Signal(signal), 0),
            (Code(0), Phase::Initialized) => failing(Exit::Unfinalized, 0),
            (Code(0), _) => State::Settling,
            (Code(code), _) => failing(Exit::Code(code), 0),
        };
        Self { state, consumed, finalized: phase == Phase::Finalized }
    }

    pub fn is_salvaging(&self) -> bool {
        matches!(self.state, State::Salvaging { .. })
    }

    pub fn is_finishing(&self) -> bool {
        matches!(self.state, State::Finishing)
    }

    /// A rank `is_settled` when all that it produced is stable.
    pub fn advance(
        &mut self,
        is_settled: bool,
        is_leaving: bool,
        is_stopped: bool,
        now_ms: u64,
    ) -> Option<Due> {
        match self.state {
            State::Salvaging { until_ms, progress } if is_settled || now_ms >= until_ms => {
                let killed = RankReport::Killed { progress };
                Some(Due::Recovery(if is_leaving { RankReport::HandedOver } else { killed }))
            }
            State::Failing { .. } if is_leaving && !is_stopped => {
                *self = Self::after_fault(0, now_ms);
                None
            }
            State::Failing { until_ms, ref exit } if until_ms <= now_ms => {
                Some(Due::Failure { exit: exit.clone(), finalized: self.finalized })
            }
            State::Settling if is_settled => {
                self.state = State::Finishing;
                Some(Due::Finish)
            }
            State::Salvaging { .. }
            | State::Failing { .. }
            | State::Settling
            | State::Finishing => None,
        }
    }

    /// The records that tell the dispatcher what the rank has sent and consumed, and whether it
    /// had called `MPI_Finalize`.
    pub fn tallies(&self, sent: &[(Rank, Mark)]) -> (Vec<Record>, bool) {
        let tally = |sent: &[_], consumed: &[_]| Record::Tally {
            sent: sent.into(),
            consumed: consumed.into(),
        };
        let sent = sent.chunks(PAIRS_PER_TALLY).map(|sent| tally(sent, &[]));
        let consumed = self.consumed.chunks(PAIRS_PER_TALLY).map(|consumed| tally(&[], consumed));
        (sent.chain(consumed).collect(), self.finalized)
    }
}
