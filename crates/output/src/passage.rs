//! Output to a pipe or a terminal, which cannot be cut back. What has passed is remembered, so that
//! it does not pass again after a rollback unless it differs.

use anyhow::Result;

use crate::Writer;
use crate::spool::Spool;

/// The most that is read from the spool at a time, and the longest line that is repeated whole.
const CHUNK_BYTES: u64 = 1 << 20;

const MARK: &str = "cmde: --- the job went back: its output differs from here on ---\n";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A person reads it, so a difference is only marked.
    Terminal,
    /// Text waits until it is released.
    HeldPipe,
    UnbufferedPipe,
}

pub struct Passage {
    writer: Writer,
    kind: Kind,
    spool: Spool,
    /// How much of the output stands, and how much has passed. After a rollback, that may be more.
    length: u64,
    passed: u64,
    is_mid_line: bool,
    is_contradicted: bool,
}

impl Passage {
    pub fn new(writer: Writer, kind: Kind, capacity: u64) -> Self {
        let spool = Spool::new(capacity);
        Self {
            writer,
            kind,
            spool,
            length: 0,
            passed: 0,
            is_mid_line: false,
            is_contradicted: false,
        }
    }

    pub fn holds_text(&self) -> bool {
        self.passed < self.length
    }

    pub fn is_contradicted(&self) -> bool {
        self.is_contradicted
    }

    pub fn withdraw(&mut self, length: u64) {
        self.length = self.length.min(length);
    }

    pub fn write(&mut self, text: &[u8]) -> Result<()> {
        for chunk in text.chunks(CHUNK_BYTES.min(self.spool.capacity() / 2) as usize) {
            let end = self.length + chunk.len() as u64;
            if let Some(position) = self.first_difference(chunk)? {
                self.go_on_from(position)?;
            }
            self.release(end.saturating_sub(self.spool.capacity()))?;
            self.spool.write(self.length, chunk)?;
            self.length = end;
            if self.kind != Kind::HeldPipe {
                self.release(end)?;
            }
        }
        Ok(())
    }

    /// Between the next `text` and what has passed in its place. What is forgotten counts as different.
    fn first_difference(&mut self, text: &[u8]) -> Result<Option<u64>> {
        if self.passed <= self.length {
            return Ok(None);
        } else if self.length < self.spool.oldest() {
            return Ok(Some(self.length));
        }
        let old = self.spool.read(self.length..self.passed.min(self.length + text.len() as u64))?;
        let place = old.iter().zip(text).position(|(old, new)| old != new);
        Ok(place.map(|place| self.length + place as u64))
    }

    /// Has the output pass again from the start of the line in which it differs.
    fn go_on_from(&mut self, position: u64) -> Result<()> {
        let from = position.saturating_sub(CHUNK_BYTES).max(self.spool.oldest()).min(position);
        let newline = memchr::memrchr(b'\n', &self.spool.read(from..position)?);
        self.passed = newline.map_or(from, |place| from + place as u64 + 1);
        if std::mem::take(&mut self.is_mid_line) {
            (self.writer)(b"\n")?;
        }
        match self.kind {
            Kind::Terminal => (self.writer)(MARK.as_bytes())?,
            _ => self.is_contradicted = true,
        }
        Ok(())
    }

    /// Passes on the output up to `length`, as far as it has come.
    pub fn release(&mut self, length: u64) -> Result<()> {
        while self.passed < length.min(self.length) {
            let end = length.min(self.length).min(self.passed + CHUNK_BYTES);
            let text = self.spool.read(self.passed..end)?;
            (self.passed, self.is_mid_line) = (end, !text.ends_with(b"\n"));
            (self.writer)(&text)?;
        }
        Ok(())
    }

    /// The job has printed all that it will.
    pub fn finish(&mut self) -> Result<()> {
        if self.length < self.passed {
            self.go_on_from(self.length)?;
        }
        self.release(self.length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MemoryFile;

    /// Words are text, a number withdraws to that length, and `!` releases all. Returns what has
    /// passed, and whether that was contradicted.
    fn after(kind: Kind, script: &[&str]) -> (String, bool) {
        let (reader, capacity) = (MemoryFile::default(), 16);
        let far_end = reader.clone();
        let writer = move |text: &[u8]| {
            far_end.push(text);
            Ok(())
        };
        let mut passage = Passage::new(Box::new(writer), kind, capacity);
        for step in script {
            match step.parse() {
                Ok(length) => passage.withdraw(length),
                _ if *step == "!" => passage.release(u64::MAX).unwrap(),
                _ => passage.write(step.as_bytes()).unwrap(),
            }
        }
        passage.finish().unwrap();
        (String::from_utf8(reader.contents()).unwrap(), passage.is_contradicted())
    }

    #[test]
    fn a_terminal_gets_a_mark_and_then_the_lines_that_differ() {
        let script = ["a\nb\nt=1\n", "2", "b\nt=", "2\nc\n"];
        let shown = format!("a\nb\nt=1\n{MARK}t=2\nc\n");
        assert_eq!(after(Kind::Terminal, &script), (shown, false));
        assert_eq!(after(Kind::Terminal, &["a\nb", "0", "a\nbc\n"]), ("a\nbc\n".into(), false));
    }

    #[test]
    fn a_pipe_is_contradicted_only_in_what_has_passed() {
        let pipe = |script| after(Kind::HeldPipe, script);
        assert_eq!(pipe(&["a\n", "!", "b\n", "2", "c\n"]), ("a\nc\n".into(), false));
        assert_eq!(pipe(&["a\n", "!", "0", "a\nc\n"]), ("a\nc\n".into(), false));
        assert_eq!(pipe(&["a\n", "!", "0", "c\n"]), ("a\nc\n".into(), true));
        assert_eq!(pipe(&["a\nb\n", "!", "2"]), ("a\nb\n".into(), true));
    }

    #[test]
    fn a_full_spool_lets_its_oldest_text_go() {
        let long = "abcdefghijklmnopqrstuvwxyz\n";
        assert_eq!(after(Kind::HeldPipe, &[long, "20", "!\n"]).0, "abcdefghijklmnopqrst!\n");
        assert_eq!(
            after(Kind::HeldPipe, &[long, "0", long]),
            (format!("abcdefghijk\n{long}"), true)
        );
    }
}
