//! A fault is not a bug: SIGKILL is reported for recovery, and any other end is the rank's result.

use cmde_mailbox::Phase;
use cmde_protocol::channel::{Entry, RequestBody};
use cmde_protocol::control::{RankReport, Report};
use cmde_protocol::outbound::Outbound;
use cmde_protocol::piece::Mark;
use cmde_protocol::terminal::{Exit, Record};
use cmde_protocol::{Owner, Rank};

use super::{Action, RankMachine, Stage};

const SIGKILL: i32 = nix::sys::signal::SIGKILL as i32;
/// How long a killed rank's last observations may take to become stable. They are not needed, but
/// without its last clock readings a replay could diverge.
const SALVAGE_MS: u64 = 1_000;
/// So many pairs fit in a piece with room to spare.
const PAIRS_PER_TALLY: usize = 2_000;

pub struct Death {
    pub exit: cmde_snapshot::Exit,
    pub phase: Phase,
    pub consumed: Vec<(Rank, Mark)>,
}

pub(super) enum Ending {
    Salvaging {
        until_ms: u64,
        progress: u64,
    },
    /// A rank has finished only when all that it produced is stable.
    Settling {
        consumed: Vec<(Rank, Mark)>,
        finalized: bool,
    },
    Reported,
}

impl RankMachine {
    /// Whether a process that ended so is to be recovered, and its rings discarded.
    pub fn is_fault(&self, exit: cmde_snapshot::Exit) -> bool {
        exit == cmde_snapshot::Exit::Signal(SIGKILL) && !self.stop_ordered
    }

    /// Takes only the observations from a killed rank's outbox.
    pub fn salvage_outbox(&mut self, records: &mut dyn Iterator<Item = Outbound<'_>>) {
        self.handle_outbox(&mut records.filter(|record| {
            matches!(
                record,
                Outbound::Observation(_) | Outbound::Attached(_) | Outbound::Diverged(_)
            )
        }));
    }

    pub fn handle_stop(&mut self) {
        self.stop_ordered = true;
        match self.stage {
            Stage::Running => self.actions.push(Action::Kill),
            Stage::Ending(Ending::Settling { .. } | Ending::Reported) => {}
            _ => {
                self.give_up(None);
                self.report_exit(Exit::Stopped, false);
            }
        }
    }

    /// The process was killed before it ran.
    pub fn handle_killed_at_launch(&mut self) {
        self.give_up(Some(Report::Rank(self.life(), RankReport::Killed { progress: 0 })));
    }

    /// The outbox and pipes have been drained, or salvaged.
    pub fn handle_death(&mut self, Death { exit, phase, consumed }: Death, now_ms: u64) {
        use cmde_snapshot::Exit::{Code, Signal};
        if !matches!(self.stage, Stage::Running) {
            return;
        }
        if self.is_fault(exit) {
            let own = Owner::Rank(self.life().rank);
            self.outgoing.discard(|owner| owner != own);
            let pieces = self
                .sent
                .values()
                .chain(consumed.iter().map(|(_, mark)| mark))
                .map(|mark| mark.next);
            let progress = pieces.chain(self.output.positions.map(|position| position.line)).sum();
            self.stage =
                Stage::Ending(Ending::Salvaging { until_ms: now_ms + SALVAGE_MS, progress });
            return self.advance_ending(now_ms);
        }
        self.flush_output(|_| true);
        let finalized = phase == Phase::Finalized;
        let failure = match (exit, phase) {
            (_, Phase::Aborted(code)) => Exit::Aborted(code),
            (Signal(SIGKILL), _) => Exit::Stopped,
            (Signal(signal), _) => Exit::Signal(signal),
            (Code(0), Phase::Initialized) => Exit::Unfinalized,
            (Code(0), _) => {
                self.stage = Stage::Ending(Ending::Settling { consumed, finalized });
                return self.advance_ending(now_ms);
            }
            (Code(code), _) => Exit::Code(code),
        };
        // An earlier incarnation got further without failing, so the failure is the replay's.
        let behind = self
            .sent
            .iter()
            .find(|(rank, mark)| self.outgoing.stable(Owner::Rank(**rank)) > mark.next);
        if let (Some((peer, _)), false) = (behind, self.stop_ordered) {
            let how = format!(
                "rank {} ended before it had sent rank {peer} all that it had sent before",
                self.life().rank
            );
            return self.give_up(Some(Report::Diverged(self.life().attempt, how)));
        }
        self.report_exit(failure, finalized);
    }

    fn report_exit(&mut self, exit: Exit, finalized: bool) {
        self.send_record(&Record::Exit { exit, finalized });
        self.stage = Stage::Ending(Ending::Reported);
        self.repeat_finished();
    }

    pub(super) fn repeat_finished(&mut self) {
        if matches!(self.stage, Stage::Ending(Ending::Reported)) {
            self.request(RequestBody::Log(Entry::Finished));
        }
    }

    pub(super) fn advance_ending(&mut self, now_ms: u64) {
        match &mut self.stage {
            &mut Stage::Ending(Ending::Salvaging { until_ms, progress })
                if self.outgoing.is_empty() || now_ms >= until_ms =>
            {
                self.give_up(Some(Report::Rank(self.life(), RankReport::Killed { progress })));
            }
            Stage::Ending(Ending::Settling { consumed, finalized }) if self.outgoing.is_empty() => {
                let (consumed, finalized) = (std::mem::take(consumed), *finalized);
                let sent: Vec<_> = self.sent.iter().map(|(rank, mark)| (*rank, *mark)).collect();
                for sent in sent.chunks(PAIRS_PER_TALLY) {
                    self.send_record(&Record::Tally { sent: sent.to_vec(), consumed: Vec::new() });
                }
                for consumed in consumed.chunks(PAIRS_PER_TALLY) {
                    self.send_record(&Record::Tally {
                        sent: Vec::new(),
                        consumed: consumed.to_vec(),
                    });
                }
                self.report_exit(Exit::Code(0), finalized);
            }
            _ => {}
        }
    }
}
