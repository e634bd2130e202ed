//! A rank's standard output and error, as records for the terminal channel.

use bytes::Bytes;
use cmde_protocol::channel::Cut;
use cmde_protocol::codec;
use cmde_protocol::fragment::{Mark, Run};
use cmde_protocol::limits::FRAGMENT_BYTES;
use cmde_protocol::terminal::{Position, Record, Stream};

/// How long the start of a line waits for its end, so that ranks' lines do not cut into each other.
pub const PARTIAL_LINE_MS: u64 = 100;
const TEXT_BYTES: usize = FRAGMENT_BYTES - 64;

#[derive(Default)]
pub struct Output {
    end: Mark,
    positions: [Position; 2],
    /// Text that is not yet sent, and when the last of it came.
    partial: [(Vec<u8>, u64); 2],
    /// What begins each line of each stream.
    pub labels: [String; 2],
}

impl Output {
    pub fn at(cut: &Cut, now_ms: u64) -> Self {
        let partial = cut.unfinished_lines.clone().map(|text| (text, now_ms));
        Self { positions: cut.output, partial, ..Self::default() }
    }

    pub fn positions(&self) -> [Position; 2] {
        self.positions
    }

    pub fn unfinished_lines(&self) -> [Vec<u8>; 2] {
        self.partial.clone().map(|(text, _)| text)
    }

    /// Takes what the rank has printed, and returns the runs of the lines that are now whole.
    pub fn write(&mut self, stream: Stream, text: &[u8], now_ms: u64) -> Vec<Run> {
        let (partial, since_ms) = &mut self.partial[stream as usize];
        if partial.is_empty() || text.contains(&b'\n') {
            *since_ms = now_ms;
        }
        let label = self.labels[stream as usize].as_bytes();
        let mut begins_a_line = partial.is_empty() && self.positions[stream as usize].column == 0;
        match label {
            [] => partial.extend_from_slice(text),
            _ => {
                for line in text.split_inclusive(|&byte| byte == b'\n') {
                    partial.extend(
                        if std::mem::replace(&mut begins_a_line, true) { label } else { &[] }
                            .iter()
                            .chain(line),
                    );
                }
            }
        }
        let whole = match partial.iter().rposition(|&byte| byte == b'\n') {
            Some(last) => last + 1,
            None if partial.len() >= TEXT_BYTES => partial.len(),
            None => return Vec::new(),
        };
        self.take_text(stream, whole)
    }

    /// Returns the runs of the stream's unfinished line, if that `is_due`, given when it began.
    pub fn flush(&mut self, stream: Stream, is_due: impl Fn(u64) -> bool) -> Vec<Run> {
        let (partial, since_ms) = &self.partial[stream as usize];
        if is_due(*since_ms) { self.take_text(stream, partial.len()) } else { Vec::new() }
    }

    fn take_text(&mut self, stream: Stream, len: usize) -> Vec<Run> {
        let partial = &mut self.partial[stream as usize].0;
        let unfinished = partial.split_off(len);
        let all = Bytes::from(std::mem::replace(partial, unfinished));
        let (mut rest, mut runs) = (&all[..], Vec::new());
        while !rest.is_empty() {
            let most = &rest[..rest.len().min(TEXT_BYTES)];
            let newline = most.iter().rposition(|&byte| byte == b'\n');
            let len =
                newline.filter(|_| most.len() < rest.len()).map_or(most.len(), |last| last + 1);
            let (text, after) = rest.split_at(len);
            let at = self.positions[stream as usize];
            self.positions[stream as usize] = at.after(text);
            runs.push(self.number(&Record::Text { stream, at, text: all.slice_ref(text) }));
            rest = after;
        }
        runs
    }

    /// Makes a record the next fragment of the rank's stream to the terminal.
    pub fn number(&mut self, record: &Record) -> Run {
        self.end.extend_with_record(&codec::encode(record))
    }
}
