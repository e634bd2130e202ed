//! Connecting Unix sockets as they were, and sending each what it had yet to read.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use nix::sys::socket::{getsockopt, sockopt};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, Shutdown};

use super::ACTION;
use super::addresses::{bind, tidy, with_address};
use crate::sockets::{FLAGS, Kind, Link, Name, READS_NO_MORE, UnixSocket, WRITES_NO_MORE, options};
use crate::{Context, Error, unsupported};

fn contradiction() -> Error {
    Error::Unsupported("its description of its sockets contradicts itself".into())
}

struct Builder<'a> {
    all: &'a BTreeMap<usize, &'a UnixSocket>,
    made: BTreeMap<usize, OwnedFd>,
}

/// Sockets are given and returned by their places among the image's files.
pub fn make(all: &BTreeMap<usize, &UnixSocket>) -> Result<BTreeMap<usize, OwnedFd>, Error> {
    let mut builder = Builder { all, made: BTreeMap::new() };
    // First, since another socket may have taken such a listener's name after it was closed.
    builder.accept_from_closed_listeners()?;
    let steps = [
        Builder::create,
        Builder::connect,
        Builder::name_client,
        Builder::deliver_datagrams,
        // Options and shutdowns would hinder the steps before, or be inherited in them.
        Builder::finish_listener,
        Builder::finish,
        Builder::shut_down,
    ];
    for step in steps {
        all.iter().try_for_each(|(&index, socket)| step(&mut builder, index, socket))?;
    }
    Ok(builder.made)
}

impl<'a> Builder<'a> {
    fn described(&self, index: usize) -> Result<&'a UnixSocket, Error> {
        self.all.get(&index).copied().ok_or_else(contradiction)
    }

    fn made(&self, index: usize) -> Result<&OwnedFd, Error> {
        self.made.get(&index).ok_or_else(contradiction)
    }

    /// Keeps the two ends of a new connection, and closes one that has no place.
    fn keep(&mut self, ends: [(Option<usize>, OwnedFd); 2]) -> Result<(), Error> {
        for (to, from) in [(&ends[0], &ends[1].1), (&ends[1], &ends[0].1)] {
            let (Some(index), own) = to else { continue };
            let socket = self.described(*index)?;
            for message in &socket.unread {
                deliver(from, &message.bytes, None)?;
            }
            if socket.is_reset {
                // The peer is closed with this unread.
                deliver(own, &[0], None)?;
            }
        }
        self.made.extend(ends.into_iter().filter_map(|(index, end)| Some((index?, end))));
        Ok(())
    }

    /// Each closed listener is made again for a moment, once for all that it had accepted.
    fn accept_from_closed_listeners(&mut self) -> Result<(), Error> {
        let mut left = Vec::from_iter(self.all.iter().filter_map(|(&index, &socket)| {
            let Link::Accepted { listener: None, client } = socket.link else { return None };
            Some((index, socket, client))
        }));
        while let Some(&(_, first, _)) = left.first() {
            let listener = first.kind.blank().doing(ACTION)?;
            bind(&listener, &first.name)?;
            let mut its_own =
                left.extract_if(.., |(_, it, _)| (it.kind, &it.name) == (first.kind, &first.name));
            let outcome = net::listen(&listener, i32::MAX).doing(ACTION).and_then(|()| {
                its_own.try_for_each(|(index, socket, client)| {
                    let (accepted, its_client) = accept(&listener, socket).doing(ACTION)?;
                    self.keep([(Some(index), accepted), (client, its_client)])
                })
            });
            tidy(&first.name).and(outcome)?;
        }
        Ok(())
    }

    fn create(&mut self, index: usize, socket: &UnixSocket) -> Result<(), Error> {
        match socket.link {
            Link::Paired(peer) => {
                let pair =
                    net::socketpair(AddressFamily::UNIX, socket.kind.socket_type(), FLAGS, None);
                let (own, other) = pair.doing(ACTION)?;
                self.keep([(Some(index), own), (peer, other)])
            }
            Link::Unconnected | Link::SendsTo(_) | Link::Listening { .. } => {
                let made = socket.kind.blank().doing(ACTION)?;
                bind(&made, &socket.name)?;
                if matches!(socket.link, Link::Listening { .. }) {
                    net::listen(&made, i32::MAX).doing(ACTION)?;
                }
                self.made.insert(index, made);
                Ok(())
            }
            Link::OtherEnd | Link::Accepted { .. } | Link::Abandoned { .. } => Ok(()),
        }
    }

    fn connect(&mut self, index: usize, socket: &UnixSocket) -> Result<(), Error> {
        let (listener, places) = match socket.link {
            Link::Accepted { listener: Some(listener), client } => {
                (listener, [Some(index), client])
            }
            Link::Abandoned { listener } => (listener, [None, Some(index)]),
            Link::Listening { ref waiting, .. } => {
                for &client in waiting {
                    self.made.insert(client, socket.kind.blank().doing(ACTION)?);
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        let (accepted, client) =
            accept(self.made(listener)?, self.described(listener)?).doing(ACTION)?;
        self.keep([(places[0], accepted), (places[1], client)])
    }

    /// Linux lets a socket be bound after it is connected.
    fn name_client(&mut self, index: usize, socket: &UnixSocket) -> Result<(), Error> {
        match socket.link {
            Link::Paired(_) | Link::OtherEnd | Link::Abandoned { .. } => {
                bind(self.made(index)?, &socket.name).and_then(|()| tidy(&socket.name))
            }
            _ => Ok(()),
        }
    }

    fn deliver_datagrams(&mut self, _: usize, socket: &UnixSocket) -> Result<(), Error> {
        if !matches!(socket.link, Link::Unconnected | Link::SendsTo(_)) {
            return Ok(());
        }
        socket.unread.iter().try_for_each(|message| {
            let nameless = Kind::Datagram.blank().doing(ACTION)?;
            let from = message.sender.map_or(Ok(&nameless), |sender| self.made(sender))?;
            deliver(from, &message.bytes, Some(&socket.name))
        })
    }

    fn finish_listener(&mut self, index: usize, socket: &UnixSocket) -> Result<(), Error> {
        let Link::Listening { backlog, waiting } = &socket.link else { return Ok(()) };
        let listener = self.made(index)?;
        options::apply(listener, &socket.options)?;
        for &client in waiting {
            let client = self.made(client)?;
            with_address(&socket.name, |address| net::connect(client, address)).doing(ACTION)?;
        }
        net::listen(listener, *backlog as i32).doing(ACTION)
    }

    fn finish(&mut self, index: usize, socket: &UnixSocket) -> Result<(), Error> {
        let made = self.made(index)?;
        match socket.link {
            Link::Listening { .. } => return Ok(()),
            Link::SendsTo(peer) => {
                let name = &self.described(peer)?.name;
                with_address(name, |address| net::connect(made, address)).doing(ACTION)?;
            }
            _ => {}
        }
        options::apply(made, &socket.options)
    }

    fn shut_down(&mut self, index: usize, socket: &UnixSocket) -> Result<(), Error> {
        for (bit, how) in [(READS_NO_MORE, Shutdown::Read), (WRITES_NO_MORE, Shutdown::Write)] {
            if socket.shutdown & bit != 0 {
                net::shutdown(self.made(index)?, how).doing(ACTION)?;
            }
        }
        Ok(())
    }
}

/// Returns the accepted end of a new connection to a listener, and the client's end.
fn accept(listener: &OwnedFd, described: &UnixSocket) -> io::Result<(OwnedFd, OwnedFd)> {
    let client = described.kind.blank()?;
    with_address(&described.name, |address| net::connect(&client, address))?;
    loop {
        // Another program may have connected first. It is hung up on, as by the rank's death.
        let accepted = net::accept_with(listener, FLAGS)?;
        if getsockopt(&accepted, sockopt::PeerCredentials)?.pid() as u32 == std::process::id() {
            return Ok((accepted, client));
        }
    }
}

/// Sends one message, or a stream's bytes, with as large a buffer as the host allows if need be.
fn deliver(from: &OwnedFd, mut bytes: &[u8], to: Option<&Name>) -> Result<(), Error> {
    const FLAGS: SendFlags = SendFlags::NOSIGNAL;
    let mut usual_room = None;
    loop {
        let sent = match to {
            Some(name) => with_address(name, |address| net::sendto(from, bytes, FLAGS, address)),
            None => net::send(from, bytes, FLAGS).map_err(io::Error::from),
        };
        match sent.as_ref().map_err(Errno::from_io_error) {
            Ok(&len) if len == bytes.len() => break,
            Ok(&len) => bytes = &bytes[len..],
            Err(Some(Errno::AGAIN | Errno::MSGSIZE)) if usual_room.is_none() => {
                usual_room = Some(options::number(from, libc::SO_SNDBUF).doing(ACTION)?);
                options::set_number(from, libc::SO_SNDBUF, i32::MAX).doing(ACTION)?;
            }
            Err(Some(Errno::AGAIN | Errno::MSGSIZE)) => {
                return unsupported(
                    "a socket holds more than this host allows: raise net.core.wmem_max and net.unix.max_dgram_qlen",
                );
            }
            Err(_) => return sent.map(drop).doing(ACTION),
        }
    }
    // The kernel doubles the size that it is given.
    let put_back = |room: i32| options::set_number(from, libc::SO_SNDBUF, room / 2);
    usual_room.map_or(Ok(()), put_back).doing(ACTION)
}
