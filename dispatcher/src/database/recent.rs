//! The output that has just been stored. Its readers are seldom far behind, and need not wait for
//! it to be read back and checked.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::JobId;
use cmde_protocol::limits::{KIB, MIB};
use cmde_protocol::terminal::Stream;

use crate::machine::Change;

/// More than a reader may lag.
const KEPT_BYTES: usize = 32 * MIB;
/// A short text keeps the whole buffer that it came in.
const LEAST_BYTES: usize = 16 * KIB;

#[derive(Default)]
pub struct Recent {
    /// By the offset of the first byte.
    texts: BTreeMap<(JobId, u64), (Stream, Bytes)>,
    /// Oldest first, each with its weight.
    order: VecDeque<((JobId, u64), usize)>,
    bytes: usize,
    has_grown: bool,
}

impl Recent {
    /// For a change that has been stored.
    pub fn note(&mut self, change: &Change) {
        match change {
            Change::Output { job, offset, stream, text } => {
                let (key, weight) = ((*job, *offset), text.len().max(LEAST_BYTES));
                self.texts.insert(key, (*stream, text.clone()));
                self.order.push_back((key, weight));
                (self.bytes, self.has_grown) = (self.bytes + weight, true);
            }
            Change::DropOutput { job, offsets } => {
                self.texts.retain(|(of, offset), _| of != job || !offsets.contains(offset))
            }
            Change::Purge(job) => self.texts.retain(|(of, _), _| !job.and_tasks().contains(of)),
            _ => {}
        }
        while self.bytes > KEPT_BYTES
            && let Some((oldest, weight)) = self.order.pop_front()
        {
            self.texts.remove(&oldest);
            self.bytes -= weight;
        }
    }

    /// Gives the memory back if nothing has come since the last time.
    pub fn sweep(&mut self) {
        if !std::mem::take(&mut self.has_grown) {
            *self = Self::default();
        }
    }

    /// As [`super::Database::output`], if all of that is here.
    pub fn output(
        &self,
        job: JobId,
        offsets: &Range<u64>,
        enough_bytes: usize,
    ) -> Option<(Vec<(Stream, Bytes)>, u64)> {
        let (mut output, mut next) = (Vec::new(), offsets.start);
        while next < offsets.end && next - offsets.start < enough_bytes as u64 {
            let (stream, text) = self.texts.get(&(job, next))?;
            next += text.len() as u64;
            output.push((*stream, text.clone()));
        }
        (next <= offsets.end).then_some((output, next))
    }
}
