//! A fault is not a bug: SIGKILL is reported for recovery, and any other end is the rank's result.

use cmde_mailbox::Phase;
use cmde_protocol::channel::{Entry, RequestBody};
use cmde_protocol::clause::Clause;
use cmde_protocol::control::{RankReport, Report};
use cmde_protocol::job::exit_status;
use cmde_protocol::outbound::Outbound;
use cmde_protocol::piece::Mark;
use cmde_protocol::terminal::{Exit, Record, Stream};
use cmde_protocol::{Owner, Rank};

use super::{Deed, RankMachine, Stage};

const SIGTERM: i32 = nix::sys::signal::SIGTERM as i32;
const SIGKILL: i32 = nix::sys::signal::SIGKILL as i32;
/// How long a killed rank's last observations may take to become stable. They are not needed, but
/// without its last clock readings a replay could diverge.
const SALVAGE_MS: u64 = 1_000;
/// A machine that shuts down signals all its processes, in any order.
const SHUTDOWN_MS: u64 = 500;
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
    /// It has failed, perhaps only because its machine is shutting down. If the failure is its own,
    /// it will come again in the replay.
    Failing {
        until_ms: u64,
        exit: Exit,
        finalized: bool,
    },
    /// A rank has finished only when all that it produced is stable.
    Settling {
        consumed: Vec<(Rank, Mark)>,
        finalized: bool,
    },
    /// Its channel has to know first, or a full one would hold its senders for ever.
    Finishing {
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
            Stage::Running => self.ask(Deed::Kill),
            Stage::Ending(
                Ending::Failing { .. }
                | Ending::Settling { .. }
                | Ending::Finishing { .. }
                | Ending::Reported,
            ) => {}
            _ => {
                self.give_up(None);
                self.report_exit(Exit::Stopped, false);
            }
        }
    }

    /// The executor is leaving: take a last image, if that can be done `by_ms`, and end.
    pub fn hand_over(&mut self, by_ms: u64) {
        if std::mem::replace(&mut self.is_leaving, true) {
            return;
        }
        match self.stage {
            Stage::Launch(_) => {
                self.give_up(Some(Report::Rank(self.life(), RankReport::HandedOver)))
            }
            _ => self.hurry_images(by_ms),
        }
    }

    /// Whether nothing is left to do for it, but to tell the dispatcher.
    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Over | Stage::Ending(Ending::Reported))
            && self.outgoing.is_empty()
    }

    /// The process was killed before it ran.
    pub fn handle_killed_at_launch(&mut self) {
        if matches!(self.stage, Stage::Launch(_)) {
            self.give_up(Some(Report::Rank(self.life(), RankReport::Killed { progress: 0 })));
        }
    }

    /// It has ended and its pipes are drained, but its files cannot be delivered. What it has
    /// printed still can.
    pub fn handle_undelivered(&mut self, reason: String, now_ms: u64) {
        self.warn(reason.clone());
        self.handle_output(Stream::Stderr, format!("cmde: {reason}\n").as_bytes(), now_ms);
        let exit = cmde_snapshot::Exit::Code(exit_status::GAVE_UP);
        self.handle_death(Death { exit, phase: Phase::Finalized, consumed: Vec::new() }, now_ms);
    }

    /// The outbox and pipes have been drained, or salvaged.
    pub fn handle_death(&mut self, Death { exit, phase, consumed }: Death, now_ms: u64) {
        use cmde_snapshot::Exit::{Code, Signal};
        if !matches!(self.stage, Stage::Running) {
            return;
        }
        if self.is_fault(exit) {
            let own = Owner::Rank(self.life().rank);
            self.tell(RankReport::Usage(self.usage));
            if !Clause::DiscardOnDeath.holds() {
                self.outgoing.release_all(&mut self.actions);
            }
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
        let until_ms = now_ms + if failure == Exit::Signal(SIGTERM) { SHUTDOWN_MS } else { 0 };
        self.stage = Stage::Ending(Ending::Failing { until_ms, exit: failure, finalized });
        self.advance_ending(now_ms);
    }

    /// If an earlier incarnation got further, this end is the replay's and not the program's.
    fn has_repeated_all(&mut self) -> bool {
        let is_short =
            |(peer, sent): &(&Rank, &Mark)| self.outgoing.stable(Owner::Rank(**peer)) > sent.next;
        let Some((peer, sent)) = self.sent.iter().find(is_short) else { return true };
        let how = format!(
            "rank {} ended without sending rank {peer} message {}, which it had sent before",
            self.life().rank,
            sent.next
        );
        if self.ignores_divergence() {
            self.send_record(&Record::Strayed(how));
        } else {
            self.give_up(Some(Report::Diverged(self.life().attempt, how)));
        }
        self.ignores_divergence()
    }

    fn report_exit(&mut self, exit: Exit, finalized: bool) {
        let (usage, output) = (self.usage, self.output.positions);
        self.send_record(&Record::Exit { exit, finalized, usage, output });
        self.stage = Stage::Ending(Ending::Reported);
    }

    pub(super) fn repeat_finished(&mut self) {
        if matches!(self.stage, Stage::Ending(Ending::Finishing { .. })) {
            self.request(RequestBody::Log(Entry::Finished));
        }
    }

    pub(super) fn handle_finished(&mut self) {
        let Stage::Ending(Ending::Finishing { consumed, finalized }) = &mut self.stage else {
            return;
        };
        let (consumed, finalized) = (std::mem::take(consumed), *finalized);
        let sent: Vec<_> = self.sent.iter().map(|(rank, mark)| (*rank, *mark)).collect();
        for sent in sent.chunks(PAIRS_PER_TALLY) {
            self.send_record(&Record::Tally { sent: sent.to_vec(), consumed: Vec::new() });
        }
        for consumed in consumed.chunks(PAIRS_PER_TALLY) {
            self.send_record(&Record::Tally { sent: Vec::new(), consumed: consumed.to_vec() });
        }
        self.report_exit(Exit::Code(0), finalized);
    }

    pub(super) fn advance_ending(&mut self, now_ms: u64) {
        match &mut self.stage {
            &mut Stage::Ending(Ending::Salvaging { until_ms, progress })
                if self.outgoing.is_empty() || now_ms >= until_ms =>
            {
                let report = if self.is_leaving {
                    RankReport::HandedOver
                } else {
                    RankReport::Killed { progress }
                };
                self.give_up(Some(Report::Rank(self.life(), report)));
            }
            Stage::Ending(Ending::Failing { .. }) if self.is_leaving && !self.stop_ordered => {
                self.stage =
                    Stage::Ending(Ending::Salvaging { until_ms: now_ms + SALVAGE_MS, progress: 0 });
            }
            Stage::Ending(Ending::Failing { until_ms, exit, finalized }) if *until_ms <= now_ms => {
                let (exit, finalized) = (exit.clone(), *finalized);
                if self.stop_ordered || self.has_repeated_all() {
                    self.report_exit(exit, finalized);
                }
            }
            Stage::Ending(Ending::Settling { consumed, finalized }) if self.outgoing.is_empty() => {
                let finishing =
                    Ending::Finishing { consumed: std::mem::take(consumed), finalized: *finalized };
                if self.has_repeated_all() {
                    self.stage = Stage::Ending(finishing);
                    self.repeat_finished();
                }
            }
            _ => {}
        }
    }
}
