//! Reads and writes. Each is done within its call, and a collective one by each rank for itself.

use std::rc::Rc;

use super::representation::Representation;
use super::view::View;
use super::{File, agree, by_first};
use crate::mpi::datatype::layout::{Layout, within_reach};
use crate::mpi::endpoint::{Destination, Payload};
use crate::mpi::error::with_room;
use crate::mpi::file::mode::Flag;
use crate::mpi::one_sided::access::expect;
use crate::mpi::one_sided::target::{self, ADVANCE, Command};
use crate::mpi::request::status::Status;
use crate::mpi::{Buffer, Class, Given, Mpi, Result, progress};

/// An access is logged in parts of this size, and an image can be taken between them.
const PART_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy)]
pub enum At {
    Offset(i64),
    Own,
    Shared,
    /// At the shared pointer, in the order of the ranks.
    Ordered,
}

impl File {
    /// Returns where the shared pointer was.
    pub fn advance_shared(&self, mpi: Mpi, amount: i64) -> i64 {
        let (window, first) = (self.comm.number.get(), self.comm.local.members[0]);
        let command =
            Command { window, verb: ADVANCE, wants_answer: 1, amount, ..Command::default() };
        if self.comm.rank == 0 {
            progress::serve(mpi, None);
            let position = self.shared.carry_out(first, bytemuck::bytes_of(&command));
            return bytemuck::pod_read_unaligned(&position);
        }
        let answer = expect(mpi, window, first, Destination::Own(vec![0; size_of::<i64>()]));
        mpi.endpoint().send_and_forget(target::route(first), bytemuck::bytes_of(&command));
        let (_, Some(Destination::Own(position))) = progress::finish(mpi, answer) else {
            unreachable!("it was posted so")
        };
        bytemuck::pod_read_unaligned(&position)
    }

    /// The buffer, and how its datatype lies in the file.
    fn check(
        &self,
        mpi: Mpi,
        direction: Direction,
        given: Given,
        view: &View,
    ) -> Result<(Buffer, Rc<Layout>)> {
        match direction {
            Direction::Write => self.check_writable()?,
            Direction::Read => self.refuse(Flag::WriteOnly, Class::Access, "WRONLY")?,
        }
        let buffer = given.check(mpi)?;
        let stored = view.representation.layout(&buffer.datatype)?;
        let bytes = within_reach(buffer.count as i128 * stored.size as i128)? as usize;
        ensure!(
            bytes.is_multiple_of(view.unit),
            Datatype,
            "{bytes} bytes are no whole number of the view's elementary type"
        );
        Ok((buffer, stored))
    }

    pub fn access(&self, mpi: Mpi, direction: Direction, at: At, given: Given) -> Result<Status> {
        progress::serve(mpi, None);
        let view = self.view();
        let checked = self.check(mpi, direction, given, &view);
        let amount = checked
            .as_ref()
            .map(|(buffer, stored)| (buffer.count * stored.size / view.unit) as i64)
            .map_err(Clone::clone);
        let offset = match at {
            At::Offset(offset) => self.check_seekable().map(|()| offset)?,
            At::Own => self.position()?,
            At::Shared => self.advance_shared(mpi, amount?),
            At::Ordered => {
                let amounts = agree(mpi, &self.comm, amount)?;
                let start = by_first(mpi, &self.comm, || {
                    Ok(self.advance_shared(mpi, amounts.iter().sum()))
                })?;
                start + amounts[..self.comm.rank].iter().sum::<i64>()
            }
        };
        let (buffer, stored) = checked?;
        let (bytes, representation) = (buffer.count * stored.size, &view.representation);
        let start = view.stretch(offset, bytes)?.start;
        let done = match (direction, !matches!(representation, Representation::Native)) {
            (Direction::Write, false) => self.write(&view, start, &buffer).map(|()| bytes)?,
            (Direction::Write, true) => {
                self.write(&view, start, &representation.encode(&buffer, &stored)?[..])?;
                buffer.bytes()
            }
            (Direction::Read, false) => {
                self.read(&view, start..start + bytes, |at, part| buffer.unpack(at, part))?
            }
            (Direction::Read, true) => {
                let mut external = with_room(bytes)?;
                self.read(&view, start..start + bytes, |_, part| external.extend_from_slice(part))?;
                representation.decode(external, &buffer, &stored)?
            }
        };
        if matches!(at, At::Own) {
            self.position.set(offset + (bytes / view.unit) as i64);
        }
        Ok(Status { bytes: done as u64, ..Status::EMPTY })
    }

    /// The standard does not have a collective access wait for other ranks. MPICH's does, and programs
    /// count on it to read what others have written.
    pub fn access_together(
        &self,
        mpi: Mpi,
        direction: Direction,
        at: At,
        given: Given,
    ) -> Result<Status> {
        let barrier = || progress::run(mpi, self.comm.team(mpi).barrier());
        barrier()?;
        let status = self.access(mpi, direction, at, given);
        if direction == Direction::Write {
            barrier()?;
        }
        status
    }

    /// An atomic access is one part, since its lock lasts no longer.
    fn parts(&self, bytes: usize) -> impl Iterator<Item = std::ops::Range<usize>> + use<> {
        let most = if self.is_atomic.get() { bytes.max(1) } else { PART_BYTES };
        (0..bytes).step_by(most).map(move |start| start..bytes.min(start + most))
    }

    fn write(&self, view: &View, start: usize, message: &(impl Payload + ?Sized)) -> Result {
        let mut scratch = Vec::new();
        self.parts(message.bytes()).try_for_each(|part| {
            let runs = view.runs(start + part.start..start + part.end);
            self.disk.write(&runs, message.part(part, &mut scratch), self.is_atomic.get())
        })
    }

    /// Returns how many bytes there were before the end of the file.
    fn read(
        &self,
        view: &View,
        stretch: std::ops::Range<usize>,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<usize> {
        for part in self.parts(stretch.len()) {
            let runs = view.runs(stretch.start + part.start..stretch.start + part.end);
            let bytes = self.disk.read(&runs, self.is_atomic.get())?;
            take(part.start, &bytes);
            if bytes.len() < part.len() {
                return Ok(part.start + bytes.len());
            }
        }
        Ok(stretch.len())
    }

    pub fn begin_split(&self, mpi: Mpi, direction: Direction, at: At, given: Given) -> Result {
        let is_idle = self.split_status.get().is_none();
        ensure!(is_idle, Io, "a split collective is under way on this file: end it first");
        self.split_status.set(Some(self.access_together(mpi, direction, at, given)?));
        Ok(())
    }

    pub fn end_split(&self) -> Result<Status> {
        let status = self.split_status.take();
        status.ok_or_else(|| error!(Io, "no split collective has begun on this file"))
    }
}
