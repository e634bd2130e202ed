//! Rank 0's standard input, fetched from its channel a piece at a time. An empty piece ends it.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use cmde_protocol::channel::Source;
use cmde_protocol::control::RankReport;
use cmde_protocol::limits::MIB;
use cmde_protocol::piece::{HEADER_BYTES, Run};
use cmde_protocol::terminal::InputPosition;

use super::RankMachine;

/// The most that Linux lets an ordinary user's pipe hold.
const PIPE_BYTES: usize = MIB;

pub struct Input {
    /// Of the next byte to be written to the pipe.
    next: InputPosition,
    unwritten: Bytes,
    /// The sizes of the pieces before `next`, as far back as could still be in the pipe.
    earlier: VecDeque<usize>,
    earlier_bytes: usize,
    has_ended: bool,
    /// The rank is blocked in a read.
    pub is_awaited: bool,
}

impl Input {
    pub fn at(next: InputPosition) -> Self {
        Self {
            next,
            unwritten: Bytes::new(),
            earlier: VecDeque::new(),
            earlier_bytes: 0,
            has_ended: false,
            is_awaited: false,
        }
    }

    pub fn wanted(&self) -> Option<u64> {
        (self.unwritten.is_empty() && !self.has_ended).then_some(self.next.piece)
    }

    /// How far the rank has read, when `unread` bytes lie in the pipe.
    pub fn position(&self, mut unread: usize) -> InputPosition {
        let mut position = self.next;
        for &size in self.earlier.iter().rev() {
            if unread <= position.offset as usize {
                break;
            }
            unread -= position.offset as usize;
            position = InputPosition { piece: position.piece - 1, offset: size as u32 };
        }
        InputPosition { offset: position.offset.saturating_sub(unread as u32), ..position }
    }

    fn finish_piece(&mut self) {
        let size = std::mem::take(&mut self.next.offset) as usize;
        self.next.piece += 1;
        self.earlier.push_back(size);
        self.earlier_bytes += size;
        while self.earlier.front().is_some_and(|oldest| self.earlier_bytes - oldest >= PIPE_BYTES) {
            self.earlier_bytes -= self.earlier.pop_front().unwrap_or(0);
        }
    }
}

impl RankMachine {
    pub(super) fn takes_input(&self) -> bool {
        self.life().rank.0 == 0 && (self.start.spec.attached || self.start.spec.step_of.is_some())
    }

    /// Says whether the rank is blocked on its standard input. Its prompt must then not be held back.
    pub fn set_awaits_input(&mut self, is_awaited: bool) {
        let Some(input) = &mut self.input else { return };
        if std::mem::replace(&mut input.is_awaited, is_awaited) != is_awaited {
            self.tell(RankReport::AwaitsInput(is_awaited));
        }
    }

    pub(super) fn fetch_input(&mut self) {
        if let Some(piece) = self.input.as_ref().and_then(Input::wanted) {
            self.fetch(Source::Input, piece..piece + 1);
            self.tell(RankReport::InputWanted(piece));
        }
    }

    pub(super) fn handle_input(&mut self, run: Option<Run>) {
        let (Some(input), Some(run)) = (&mut self.input, run) else { return };
        if input.wanted() == Some(run.start.next) {
            let payload = run.bytes.slice(HEADER_BYTES..);
            input.has_ended = payload.is_empty();
            input.unwritten = payload.slice(payload.len().min(input.next.offset as usize)..);
            self.handle_input_written(0);
        }
    }

    /// What should be written to the rank's standard input next. `None` once that should be closed.
    pub fn unwritten_input(&self) -> Option<&[u8]> {
        match &self.input {
            Some(input) => (!input.has_ended).then_some(&input.unwritten),
            None => self.takes_input().then_some(&[]),
        }
    }

    pub fn handle_input_written(&mut self, bytes: usize) {
        let Some(input) = self.input.as_mut().filter(|input| !input.has_ended) else { return };
        input.unwritten.advance(bytes);
        input.next.offset += bytes as u32;
        if input.unwritten.is_empty() {
            input.finish_piece();
            self.fetch_input();
        }
    }
}
