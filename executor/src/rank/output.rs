//! A rank's standard output and error, as records for the terminal channel.

use bytes::Bytes;
use cmde_protocol::channel::Cut;
use cmde_protocol::limits::PIECE_BYTES;
use cmde_protocol::piece::Mark;
use cmde_protocol::terminal::{Position, Record, Stream};
use cmde_protocol::{Owner, codec};

use super::outgoing::Queued;
use super::{RankMachine, Stage};

/// How long the start of a line waits for its end, so that ranks' lines do not cut into each other.
pub const PARTIAL_LINE_MS: u64 = 100;
const TEXT_BYTES: usize = PIECE_BYTES - 64;

#[derive(Default)]
pub struct Output {
    end: Mark,
    pub positions: [Position; 2],
    /// Text that is not yet sent, and when the last of it came.
    partial: [(Vec<u8>, u64); 2],
}

impl Output {
    pub fn at(cut: &Cut, now_ms: u64) -> Self {
        let partial = cut.unfinished_lines.clone().map(|text| (text, now_ms));
        Self { positions: cut.output, partial, end: Mark::default() }
    }

    pub fn unfinished_lines(&self) -> [Vec<u8>; 2] {
        self.partial.clone().map(|(text, _)| text)
    }
}

impl RankMachine {
    /// `text` must have been read before the outbox was last drained and its polls closed.
    pub fn handle_output(&mut self, stream: Stream, text: &[u8], now_ms: u64) {
        if !matches!(self.stage, Stage::Running) || text.is_empty() {
            return;
        }
        let (partial, since_ms) = &mut self.output.partial[stream as usize];
        if partial.is_empty() || text.contains(&b'\n') {
            *since_ms = now_ms;
        }
        partial.extend_from_slice(text);
        let whole = match partial.iter().rposition(|&byte| byte == b'\n') {
            Some(last) => last + 1,
            None if partial.len() >= TEXT_BYTES => partial.len(),
            None => return,
        };
        self.send_text(stream, whole);
    }

    /// Sends unfinished lines for which `is_due`, given when they began.
    pub(super) fn flush_output(&mut self, is_due: impl Fn(u64) -> bool) {
        for stream in Stream::BOTH {
            let (partial, since_ms) = &self.output.partial[stream as usize];
            if is_due(*since_ms) {
                self.send_text(stream, partial.len());
            }
        }
    }

    fn send_text(&mut self, stream: Stream, len: usize) {
        let partial = &mut self.output.partial[stream as usize].0;
        let unfinished = partial.split_off(len);
        let all = Bytes::from(std::mem::replace(partial, unfinished));
        let mut rest = &all[..];
        while !rest.is_empty() {
            let most = &rest[..rest.len().min(TEXT_BYTES)];
            let len = most
                .iter()
                .rposition(|&byte| byte == b'\n')
                .filter(|_| most.len() < rest.len())
                .map_or(most.len(), |last| last + 1);
            let (text, after) = rest.split_at(len);
            let at = self.output.positions[stream as usize];
            self.output.positions[stream as usize] = at.after(text);
            self.send_record(&Record::Text { stream, at, text: all.slice_ref(text) });
            rest = after;
        }
    }

    /// What a user has seen cannot be taken back, so it waits for every observation, soft ones too.
    pub(super) fn send_record(&mut self, record: &Record) {
        let run = self.output.end.extend_with_record(&codec::encode(record));
        self.outgoing.push(
            Owner::Terminal,
            Queued { run, delivered: None, needs: self.observations.end.next },
            &mut self.actions,
        );
    }
}
