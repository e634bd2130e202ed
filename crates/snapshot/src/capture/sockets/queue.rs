//! Reading what waits in a Unix socket, and leaving it there.

use std::collections::HashSet;
use std::io::IoSliceMut;
use std::os::fd::OwnedFd;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvFlags, RecvMsg, ReturnFlags, recvmsg};

use super::diagnostics::Diagnosis;
use super::unix::Address;
use super::{Held, readiness};
use crate::sockets::{Kind, READS_NO_MORE, options};
use crate::{Context, Error, procfs};

/// In all of a process tree's sockets. They are a part of its description, which is held in memory.
const UNREAD_BYTES: usize = 64 << 20;
const ACTION: &str = "looking into a socket";
const ANCILLARY: Error =
    Error::NotNow("a socket has an unread message with descriptors, credentials or a time stamp");
const URGENT: Error = Error::NotNow("a socket has out-of-band data");
/// The value of `SO_PEEK_OFF` with which every peek starts at the head of the queue.
const FROM_THE_HEAD: i32 = -1;

#[derive(Default)]
pub struct Queue {
    /// Each with the name of its sender.
    pub messages: Vec<(Vec<u8>, Address)>,
    pub is_reset: bool,
}

pub struct Peeker<'a> {
    bytes_left: usize,
    /// The sockets in which an earlier image has seen an empty message. The kernel shows such a
    /// message only to the first peek that has an offset, so a second image would leave it out.
    with_empty_messages: &'a mut HashSet<u32>,
}

/// Runs `work` with an option changed, and puts the option back.
fn with_option<T>(
    socket: &OwnedFd,
    name: i32,
    value: i32,
    work: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    let before = options::number(socket, name).doing(ACTION)?;
    options::set_number(socket, name, value).doing(ACTION)?;
    let outcome = work();
    options::set_number(socket, name, before).doing(ACTION).and(outcome)
}

/// The length in the answer is the whole message's, unless the socket is a stream.
fn peek(socket: &OwnedFd, offset: i32, into: &mut [u8]) -> Result<Option<RecvMsg>, Error> {
    with_option(socket, libc::SO_PEEK_OFF, offset, || {
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT | RecvFlags::TRUNC;
        let no_room = &mut RecvAncillaryBuffer::default();
        match recvmsg(socket, &mut [IoSliceMut::new(into)], no_room, flags) {
            Err(Errno::AGAIN) => Ok(None),
            outcome => outcome.map(Some).doing(ACTION),
        }
    })
}

fn has_ancillary_data(message: &RecvMsg) -> bool {
    message.flags.contains(ReturnFlags::CTRUNC)
}

impl<'a> Peeker<'a> {
    pub fn new(with_empty_messages: &'a mut HashSet<u32>) -> Self {
        Self { bytes_left: UNREAD_BYTES, with_empty_messages }
    }

    /// The socket must not be a listener.
    pub fn queue(
        &mut self,
        held: Held,
        socket: &OwnedFd,
        diagnosis: &Diagnosis,
    ) -> Result<Queue, Error> {
        let info = procfs::text(held.pid, &format!("fdinfo/{}", held.number))?;
        let ready = readiness(socket)?;
        let has_error = ready.contains(PollFlags::ERR);
        if procfs::field(&info, "scm_fds", 10)? > 0 {
            Err(ANCILLARY)
        } else if ready.contains(PollFlags::PRI) {
            Err(URGENT)
        } else if diagnosis.kind == Kind::Stream && (!has_error || diagnosis.peer == Some(0)) {
            Ok(Queue { messages: Vec::from_iter(self.stream(socket)?), is_reset: has_error })
        } else if has_error {
            // A peek would take the error away.
            Err(Error::NotNow("a socket has an error that it has yet to report"))
        } else if !ready.contains(PollFlags::IN) {
            self.with_empty_messages.remove(&held.inode);
            Ok(Queue::default())
        } else if options::number(socket, libc::SO_PEEK_OFF).doing(ACTION)? != FROM_THE_HEAD {
            Err(Error::NotNow("a socket with SO_PEEK_OFF has unread messages"))
        } else if peek(socket, FROM_THE_HEAD, &mut [])?.as_ref().is_some_and(has_ancillary_data) {
            Err(ANCILLARY)
        } else if diagnosis.kind == Kind::Seqpacket && diagnosis.shutdown & READS_NO_MORE != 0 {
            // The end of the queue reads like an empty message, but comes with no credentials.
            with_option(socket, libc::SO_PASSCRED, 1, || {
                self.messages(held, socket, has_ancillary_data)
            })
        } else {
            self.messages(held, socket, |_| true)
        }
    }

    fn room_for(&mut self, len: usize) -> Result<Vec<u8>, Error> {
        const TOO_MUCH: Error = Error::NotNow("its sockets hold over 64 MiB that it has not read");
        self.bytes_left = self.bytes_left.checked_sub(len).ok_or(TOO_MUCH)?;
        Ok(vec![0; len])
    }

    fn stream(&mut self, socket: &OwnedFd) -> Result<Option<(Vec<u8>, Address)>, Error> {
        let mut bytes = self.room_for(rustix::io::ioctl_fionread(socket).doing(ACTION)? as usize)?;
        if bytes.is_empty() {
            return Ok(None);
        }
        match peek(socket, FROM_THE_HEAD, &mut bytes)? {
            Some(seen) if has_ancillary_data(&seen) => Err(ANCILLARY),
            Some(seen) if seen.bytes == bytes.len() => Ok(Some((bytes, Address::of(seen.address)))),
            // A peek stops at the mark of out-of-band data.
            _ => Err(URGENT),
        }
    }

    fn messages(
        &mut self,
        held: Held,
        socket: &OwnedFd,
        is_message: fn(&RecvMsg) -> bool,
    ) -> Result<Queue, Error> {
        let may_be_hidden = self.with_empty_messages.contains(&held.inode);
        let (mut queue, mut offset, mut passed) = (Queue::default(), FROM_THE_HEAD, 0);
        while let Some(seen) = peek(socket, offset, &mut [])?.filter(is_message) {
            if may_be_hidden {
                return Err(Error::NotNow("a socket may still have an empty message unread"));
            }
            let mut bytes = self.room_for(seen.bytes)?;
            if bytes.is_empty() {
                self.with_empty_messages.insert(held.inode);
            } else if peek(socket, offset, &mut bytes)?.map(|again| again.bytes) != Some(seen.bytes)
            {
                return Err(Error::NotNow("a process outside the rank reads one of its sockets"));
            }
            passed += seen.bytes as i32;
            offset = passed;
            queue.messages.push((bytes, Address::of(seen.address)));
        }
        if queue.messages.is_empty() {
            self.with_empty_messages.remove(&held.inode);
        }
        Ok(queue)
    }
}
