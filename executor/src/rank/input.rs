//! A rank's standard input, fetched from its channel a fragment at a time. An empty fragment ends it.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use cmde_protocol::channel::Source;
use cmde_protocol::control::RankReport;
use cmde_protocol::fragment::{HEADER_BYTES, Run};
use cmde_protocol::limits::MIB;
use cmde_protocol::terminal::InputPosition;

use super::actions::Actions;
use super::incoming::Incoming;

/// The most that Linux lets an ordinary user's pipe hold.
const PIPE_BYTES: usize = MIB;

#[derive(Default)]
pub struct Input {
    /// The position of the next byte to be written to the pipe.
    next: InputPosition,
    unwritten: Bytes,
    /// The sizes of the fragments before `next`, as far back as could still be in the pipe.
    earlier: VecDeque<usize>,
    earlier_bytes: usize,
    has_ended: bool,
    /// The rank is blocked in a read.
    is_awaited: bool,
}

impl Input {
    pub fn at(next: InputPosition) -> Self {
        Self { next, ..Self::default() }
    }

    fn wanted(&self) -> Option<u64> {
        (self.unwritten.is_empty() && !self.has_ended).then_some(self.next.fragment)
    }

    /// How far the rank has read, when `unread` bytes lie in the pipe.
    pub fn position(&self, mut unread: usize) -> InputPosition {
        let mut position = self.next;
        for &size in self.earlier.iter().rev() {
            if unread <= position.offset as usize {
                break;
            }
            unread -= position.offset as usize;
            position = InputPosition { fragment: position.fragment - 1, offset: size as u32 };
        }
        InputPosition { offset: position.offset.saturating_sub(unread as u32), ..position }
    }

    fn finish_fragment(&mut self) {
        let size = std::mem::take(&mut self.next.offset) as usize;
        self.next.fragment += 1;
        self.earlier.push_back(size);
        self.earlier_bytes += size;
        while self.earlier.front().is_some_and(|oldest| self.earlier_bytes - oldest >= PIPE_BYTES) {
            self.earlier_bytes -= self.earlier.pop_front().unwrap_or(0);
        }
    }

    pub fn set_awaited(&mut self, is_awaited: bool, actions: &mut Actions) {
        if std::mem::replace(&mut self.is_awaited, is_awaited) != is_awaited {
            actions.tell(RankReport::AwaitsInput(is_awaited));
        }
    }

    pub fn repeat_reports(&self, actions: &mut Actions) {
        let awaits = self.is_awaited.then_some(RankReport::AwaitsInput(true));
        let reports = self.wanted().map(RankReport::InputWanted).into_iter().chain(awaits);
        reports.for_each(|report| actions.tell(report));
    }

    pub fn fetch(&self, incoming: &mut Incoming, actions: &mut Actions) {
        if let Some(fragment) = self.wanted() {
            incoming.fetch(Source::Input, fragment..fragment + 1, actions);
            actions.tell(RankReport::InputWanted(fragment));
        }
    }

    pub fn handle_run(&mut self, run: Run, incoming: &mut Incoming, actions: &mut Actions) {
        if self.wanted() == Some(run.start.next) {
            let payload = run.bytes.slice(HEADER_BYTES..);
            self.has_ended = payload.is_empty();
            self.unwritten = payload.slice(payload.len().min(self.next.offset as usize)..);
            self.handle_written(0, incoming, actions);
        }
    }

    /// `None` once the input has ended.
    pub fn unwritten(&self) -> Option<&[u8]> {
        (!self.has_ended).then_some(&self.unwritten)
    }

    pub fn handle_written(&mut self, bytes: usize, incoming: &mut Incoming, actions: &mut Actions) {
        if self.has_ended {
            return;
        }
        self.unwritten.advance(bytes);
        self.next.offset += bytes as u32;
        if self.unwritten.is_empty() {
            self.finish_fragment();
            self.fetch(incoming, actions);
        }
    }
}
