//! The memory that a message is taken from, or put in.

use std::ops::Range;

use crate::engine::Sink;
use crate::mpi::Buffer;

/// Where a receive puts its message, or where a send that has to wait finds its own.
pub enum Destination {
    Program(Buffer),
    Part(Box<Part>),
    Own(Vec<u8>),
}

/// These bytes of the message that a buffer makes.
#[derive(Clone)]
pub struct Part(pub Buffer, pub Range<usize>);

impl Sink for Destination {
    #[inline(always)]
    fn capacity(&self) -> usize {
        self.bytes()
    }

    #[inline(always)]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        match self {
            Self::Program(buffer) => buffer.unpack(offset, bytes),
            Self::Part(part) => part.0.unpack(part.1.start + offset, bytes),
            Self::Own(own) => Sink::write(own, offset, bytes),
        }
    }
}

/// What a send takes its message from.
pub trait Payload {
    fn bytes(&self) -> usize;
    /// These bytes of the message: where they lie, or else put together in `scratch`.
    fn part<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8];
}

impl Payload for [u8] {
    fn bytes(&self) -> usize {
        self.len()
    }

    fn part<'a>(&'a self, range: Range<usize>, _: &'a mut Vec<u8>) -> &'a [u8] {
        &self[range]
    }
}

impl Payload for Vec<u8> {
    fn bytes(&self) -> usize {
        self.len()
    }

    fn part<'a>(&'a self, range: Range<usize>, _: &'a mut Vec<u8>) -> &'a [u8] {
        &self[range]
    }
}

impl Payload for Part {
    fn bytes(&self) -> usize {
        self.1.len()
    }

    fn part<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        self.0.part(self.1.start + range.start..self.1.start + range.end, scratch)
    }
}

impl Payload for Destination {
    #[inline]
    fn bytes(&self) -> usize {
        match self {
            Self::Program(buffer) => buffer.bytes(),
            Self::Part(part) => part.bytes(),
            Self::Own(bytes) => bytes.len(),
        }
    }

    fn part<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        match self {
            Self::Program(buffer) => buffer.part(range, scratch),
            Self::Part(part) => part.part(range, scratch),
            Self::Own(bytes) => &bytes[range],
        }
    }
}
