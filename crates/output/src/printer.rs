//! Printing the output of a job that is being followed.

use anyhow::{Context, Result};
use bytes::Bytes;
use cmde_protocol::limits::{HELD_OUTPUT_BYTES, MIB};
use cmde_protocol::output::{Appended, Lengths, Revision};
use cmde_protocol::terminal::Stream;

use crate::AppendFile;
use crate::appends::{Appender, Error};
use crate::passage::{Kind, Passage};

/// After a rollback of more than this, a terminal is shown all of it again.
const TERMINAL_MEMORY_BYTES: u64 = 16 * MIB as u64;
const EXTENTS_KEPT: usize = 1_000_000;

pub type Writer = Box<dyn FnMut(&[u8]) -> Result<()> + Send>;

/// Where one stream goes, or both.
pub struct Sink(Target);

enum Target {
    File(FileSink),
    Passage(Passage),
}

struct FileSink {
    file: Box<dyn AppendFile>,
    record: Appended,
    has_notes: bool,
    is_contradicted: bool,
}

impl FileSink {
    /// After a contradiction the withdrawn bytes are left in the file, and `work` is done without them.
    fn apply(&mut self, mut work: impl FnMut(&mut Appender) -> Result<(), Error>) -> Result<()> {
        let mut appender = Appender { record: &mut self.record, file: self.file.as_mut() };
        loop {
            match work(&mut appender) {
                Ok(()) => break,
                Err(Error::Io(error)) => return Err(error).context("cannot write the output"),
                Err(Error::Contradicted) => self.is_contradicted = true,
            }
            appender.record.withdrawn.clear();
        }
        appender.forget_old_extents(EXTENTS_KEPT);
        Ok(())
    }
}

impl Sink {
    /// A file `has_notes` if this command's standard error goes there too.
    pub fn file(file: Box<dyn AppendFile>, has_notes: bool) -> Self {
        let record = Appended::default();
        Self(Target::File(FileSink { file, record, has_notes, is_contradicted: false }))
    }

    pub fn terminal(writer: Writer) -> Self {
        Self(Target::Passage(Passage::new(writer, Kind::Terminal, TERMINAL_MEMORY_BYTES)))
    }

    pub fn pipe(writer: Writer, is_unbuffered: bool) -> Self {
        let kind = if is_unbuffered { Kind::UnbufferedPipe } else { Kind::HeldPipe };
        Self(Target::Passage(Passage::new(writer, kind, HELD_OUTPUT_BYTES)))
    }
}

pub struct Printer {
    /// One for each stream, or one for both.
    sinks: Vec<Sink>,
    /// Of the output that stands: how much the sinks were given, and how much was no longer stored.
    taken: Lengths,
    missed: Lengths,
}

impl Printer {
    /// With no sink of its own, standard error shares standard output's.
    pub fn new(stdout: Sink, stderr: Option<Sink>) -> Self {
        let sinks = [stdout].into_iter().chain(stderr).collect();
        Self { sinks, taken: [0; 2], missed: [0; 2] }
    }

    /// Each sink, with its share of `lengths`.
    fn shares(&mut self, lengths: Lengths) -> impl Iterator<Item = (&mut Target, u64)> {
        let is_shared = self.sinks.len() == 1;
        let shares = if is_shared { [lengths[0].saturating_add(lengths[1]), 0] } else { lengths };
        self.sinks.iter_mut().map(|sink| &mut sink.0).zip(shares)
    }

    fn without_missed(&self, lengths: Lengths) -> Lengths {
        [0, 1].map(|stream| {
            lengths[stream].saturating_sub(self.missed[stream]).min(self.taken[stream])
        })
    }

    /// Takes the output of one update, and the revision that came with it.
    pub fn print(&mut self, output: &[(Stream, Bytes)], revision: &Revision) -> Result<()> {
        if let Some(lengths) = revision.withdrawn_to {
            self.taken = self.without_missed(lengths);
            self.missed = [0, 1].map(|stream| lengths[stream] - self.taken[stream]);
            for (target, length) in self.shares(self.taken) {
                match target {
                    Target::File(sink) => {
                        let has_notes = sink.has_notes;
                        sink.apply(|appender| appender.withdraw(length, has_notes))?
                    }
                    Target::Passage(passage) => passage.withdraw(length),
                }
            }
        }
        if let Some(lengths) = revision.dropped_to {
            self.missed = [0, 1].map(|stream| lengths[stream].saturating_sub(self.taken[stream]));
        }
        for (stream, text) in output {
            self.taken[*stream as usize] += text.len() as u64;
            let (place, mut text) = (*stream as usize % self.sinks.len(), &text[..]);
            match &mut self.sinks[place].0 {
                Target::File(sink) => sink.apply(|appender| appender.append(&mut text))?,
                Target::Passage(passage) => passage.write(text)?,
            }
        }
        self.release(self.without_missed(revision.released))
    }

    fn release(&mut self, lengths: Lengths) -> Result<()> {
        self.shares(lengths).try_for_each(|(target, length)| match target {
            Target::File(_) => Ok(()),
            Target::Passage(passage) => passage.release(length),
        })
    }

    /// Passes on all that is held, for a job that has not completed.
    pub fn let_go(&mut self) -> Result<()> {
        self.release(self.taken)
    }

    /// The job has completed, so withdrawn output that has not come again never will.
    pub fn finish(&mut self) -> Result<()> {
        self.sinks.iter_mut().try_for_each(|sink| match &mut sink.0 {
            Target::File(sink) => sink.apply(|appender| appender.finish()),
            Target::Passage(passage) => passage.finish(),
        })
    }

    /// Whether text waits for a savepoint.
    pub fn holds_text(&self) -> bool {
        let holds = |sink: &Sink| matches!(&sink.0, Target::Passage(one) if one.holds_text());
        self.sinks.iter().any(holds)
    }

    /// Whether the stream's file or pipe has been given text that is not the job's output.
    pub fn is_contradicted(&self, stream: Stream) -> bool {
        match &self.sinks[stream as usize % self.sinks.len()].0 {
            Target::File(sink) => sink.is_contradicted,
            Target::Passage(passage) => passage.is_contradicted(),
        }
    }
}
