//! A job's stored output: checking what a replay prints against it, withdrawing it at a rollback,
//! releasing it to those who cannot take it back, and keeping it within its limit.

use bytes::Bytes;
use cmde_protocol::Rank;
use cmde_protocol::clause::Clause;
use cmde_protocol::job::OnDivergence;
use cmde_protocol::limits::{HELD_OUTPUT_BYTES, MIB, STAGED_BYTES};
use cmde_protocol::output::{OutputMark, UNBUFFERED_VARIABLE};
use cmde_protocol::terminal::{Position, Stream};

use crate::machine::{Change, Job, Ready};
use crate::records::StoredOutput;

/// Of a job that prints more, the oldest is dropped once its readers have it.
const KEPT_BYTES: u64 = 1 << 30;
const DROPPED_AT_ONCE_BYTES: u64 = KEPT_BYTES / 16;
/// Output waits in its channel, and in the end its ranks wait, when a reader is this far behind.
const LAG_BYTES: u64 = 16 * MIB as u64;
/// A reader that has missed more rollbacks than this is taken back further than it need be.
const WITHDRAWALS_KEPT: usize = 64;

/// What has come of a rank's text.
pub enum Printed {
    Fits,
    /// A replay has printed something else than is stored.
    Differs,
    /// More is stored than is kept for `cmde fetch`, or for the next `cmde run --state`.
    TooMuch,
}

impl StoredOutput {
    /// Returns the offset of the text's first byte.
    fn extend(&mut self, stream: Stream, bytes: u64) -> u64 {
        self.end.offset += bytes;
        self.end.lengths[stream as usize] += bytes;
        let last = self.milestones.last().unwrap_or(&self.start);
        if self.end.bytes() - last.bytes() >= DROPPED_AT_ONCE_BYTES {
            self.milestones.push(self.end);
        }
        self.end.offset - bytes
    }

    fn withdraw(&mut self, to: OutputMark) {
        self.rollbacks += 1;
        self.end.lengths = to.lengths;
        self.milestones.retain(|milestone| milestone.offset <= to.offset);
        for mark in [&mut self.start, &mut self.released] {
            if mark.offset > to.offset {
                *mark = to;
            }
        }
        self.withdrawals.retain(|(_, earlier)| earlier.offset < to.offset);
        self.withdrawals.push((self.rollbacks, to));
        if self.withdrawals.len() > WITHDRAWALS_KEPT {
            self.withdrawals[0].0 = self.withdrawals.remove(1).0;
        }
    }

    /// Where a reader at `offset`, which has heard of so many rollbacks, has to go back to.
    pub fn withdrawal_for(&self, offset: u64, rollbacks: u64) -> Option<OutputMark> {
        let unheard = self.withdrawals.iter().find(|(number, _)| *number > rollbacks);
        unheard.map(|(_, mark)| *mark).filter(|mark| mark.offset < offset)
    }
}

/// Cuts `text`, which begins `at`, where what has been `printed` ends, by its line and column.
fn split_at_printed(text: &[u8], mut at: Position, printed: Position) -> (&[u8], &[u8]) {
    let mut rest = text;
    while at.line < printed.line {
        let Some(end) = rest.iter().position(|&byte| byte == b'\n') else { return (text, &[]) };
        (rest, at.line, at.column) = (&rest[end + 1..], at.line + 1, 0);
    }
    let columns = if at.line > printed.line { 0 } else { printed.column.saturating_sub(at.column) };
    // A line that is shorter this time still has to be ended.
    let repeated = rest.iter().take(columns as usize).take_while(|&&byte| byte != b'\n').count();
    text.split_at(text.len() - rest.len() + repeated)
}

impl Job {
    /// If not, a replayed line is known by its number, whatever it says.
    pub fn checks_output(&self) -> bool {
        self.spec.on_divergence != OnDivergence::Ignore && Clause::CheckOutput.holds()
    }

    /// The offset from which the job's submitter, script or files have yet to take its output.
    fn first_untaken(&self) -> Option<u64> {
        let by_owner = self.spec.attached.then(|| self.submitter.map_or(0, |(_, taken)| taken));
        let by_script = self.record.step().map(|_| self.srun.taken);
        let by_files = self.has_files_to_write().then_some(self.record.files.bookmark.offset);
        [by_owner, by_script, by_files].into_iter().flatten().min()
    }

    pub fn has_a_lagging_reader(&self) -> bool {
        let output = &self.record.output;
        let available = if self.record.step().is_some() { output.released } else { output.end };
        self.first_untaken().is_some_and(|taken| available.offset.saturating_sub(taken) > LAG_BYTES)
    }

    /// Whether its script, or a follower with a pipe, waits for a savepoint to release output.
    pub fn has_held_output(&self) -> bool {
        let output = &self.record.output;
        (self.record.step().is_some() || self.terminal.is_held_by_a_follower())
            && output.released.lengths != output.end.lengths
    }

    /// `printed` is where each rank stood at the mark.
    pub fn release_output(&mut self, mark: OutputMark, printed: Vec<[Position; 2]>) {
        self.terminal.note_release();
        let record = self.edit();
        if record.output.released.offset <= mark.offset {
            record.output.released = mark;
            record.output.passed_to_script = record.step().map(|_| printed).unwrap_or_default();
        }
    }

    /// Releases all of the output, if to wait for a savepoint is of no use.
    pub fn release_output_if_due(&mut self) {
        let StoredOutput { released, end, .. } = self.record.output;
        if released.lengths == end.lengths {
            return;
        }
        let is_replaying = || self.record.ranks.iter().any(|rank| rank.is_replaying);
        let is_due = match self.record.step() {
            None => self.terminal.awaits_input(self.record.input_end.next),
            Some(_) => {
                let is_unbuffered = |(name, _): &(_, _)| name == UNBUFFERED_VARIABLE;
                end.bytes() - released.bytes() > HELD_OUTPUT_BYTES
                    || self.spec.environment.iter().any(is_unbuffered)
            }
        };
        if is_due || (self.saves.are_refused() && !is_replaying()) {
            self.release_output(end, self.record.ranks.iter().map(|rank| rank.printed).collect());
        }
    }

    /// Stores what lies beyond the rank's stored output, if all before that is the same.
    pub fn store_text(
        &mut self,
        rank: Rank,
        stream: Stream,
        at: Position,
        text: Bytes,
        ready: &mut Ready,
    ) -> Printed {
        let Some(record) = self.record.ranks.get(rank.index()) else { return Printed::Fits };
        let printed = record.printed[stream as usize];
        let (repeated, fresh) = split_at_printed(&text, at, printed);
        let reached = at.after(repeated);
        if record.finished || (fresh.is_empty() && reached.is_before(printed)) {
            return Printed::Fits;
        } else if self.checks_output() && reached != printed {
            return Printed::Differs;
        } else if fresh.is_empty() {
            return Printed::Fits;
        }
        let record = self.edit();
        let rank = &mut record.ranks[rank.index()];
        (rank.printed[stream as usize], rank.fruitless_deaths) = (reached.after(fresh), 0);
        let offset = record.output.extend(stream, fresh.len() as u64);
        let text = text.slice_ref(fresh);
        ready.changes.push(Change::Output { job: self.id(), offset, stream, text });
        self.limit_output(ready)
    }

    fn limit_output(&mut self, ready: &mut Ready) -> Printed {
        let untaken = self.first_untaken().unwrap_or(u64::MAX);
        let is_to_be_fetched = (self.spec.transcript.is_some() && self.spec.inputs.is_some())
            || self.spec.terms.is_kept;
        let (id, output) = (self.id(), &mut self.edit().output);
        let stored_bytes = output.end.bytes() - output.start.bytes();
        if is_to_be_fetched && stored_bytes > STAGED_BYTES {
            return Printed::TooMuch;
        } else if !is_to_be_fetched
            && stored_bytes > KEPT_BYTES
            && output.milestones.first().is_some_and(|first| first.offset <= untaken)
        {
            output.start = output.milestones.remove(0);
            ready.drop_output(id, 0..output.start.offset);
        }
        Printed::Fits
    }

    /// The stream in which a rank that has exited, with its output ending `at`, has left out some
    /// of what is stored.
    pub fn unfinished_stream(&self, rank: Rank, at: [Position; 2]) -> Option<Stream> {
        let printed = self.record.ranks[rank.index()].printed;
        let differs = |stream: &Stream| printed[*stream as usize] != at[*stream as usize];
        Stream::BOTH.into_iter().find(differs).filter(|_| self.checks_output())
    }

    /// Takes the stored output back to the newest savepoint. What a step has passed to its script
    /// stays, and its ranks have to print that again.
    pub fn withdraw_output(&mut self, ready: &mut Ready) {
        let id = self.id();
        let saved =
            self.saves.kept().last().map(|savepoint| savepoint.output()).unwrap_or_default();
        let record = self.edit();
        let to = if record.step().is_some() { record.output.released } else { saved };
        let output = &mut record.output;
        if to.lengths == output.end.lengths {
            return;
        }
        output.withdraw(to);
        let end = output.end.offset;
        // What an unanswered page may have put in the files is needed until it has been looked for.
        let unanswered = record.files.unanswered.clone().unwrap_or_default();
        let spared = unanswered.start.max(to.offset)..unanswered.end.max(to.offset);
        if !spared.is_empty() {
            let first = if output.hidden.is_empty() { u64::MAX } else { output.hidden.start };
            output.hidden = spared.start.min(first)..spared.end;
        }
        ready.drop_output(id, to.offset..spared.start);
        ready.drop_output(id, spared.end..end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_goes_back_to_the_earliest_withdrawal_that_it_has_not_heard_of() {
        let (mut output, mut marks) = (StoredOutput::default(), Vec::new());
        for _ in 0..WITHDRAWALS_KEPT + 10 {
            output.extend(Stream::Stdout, 10);
            marks.push(output.end);
            output.extend(Stream::Stderr, 5);
            output.withdraw(marks[marks.len() - 1]);
        }
        assert_eq!(output.withdrawal_for(u64::MAX, 20), Some(marks[20]));
        assert_eq!(output.withdrawal_for(marks[20].offset, 20), None);
        assert_eq!(output.withdrawal_for(u64::MAX, 5), Some(marks[0]), "those are merged");
        assert_eq!(output.withdrawal_for(u64::MAX, output.rollbacks), None);
        output.withdraw(marks[15]);
        assert_eq!(output.withdrawal_for(u64::MAX, 20), Some(marks[15]));
        assert_eq!(output.end.lengths, [160, 0]);
    }
}
