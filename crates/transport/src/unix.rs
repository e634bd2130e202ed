//! Links on one host. The names are abstract, so they need no clean-up and fit any directory;
//! having no permissions either, both ends check that the other is the same user.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use cmde_protocol::limits::MIB;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, Interest, ReadBuf};
use tokio::net::{UnixListener, UnixStream};

use crate::{Error, Link};

/// Lets a whole batch be written without a switch to the reader and back.
const SEND_BUFFER_BYTES: usize = MIB;

pub fn bind(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind(format!("\0{name}"))
}

pub async fn connect(name: &str) -> Result<Link, Error> {
    authenticate(UnixStream::connect(format!("\0{name}")).await?)
}

pub fn authenticate(stream: UnixStream) -> Result<Link, Error> {
    prepare(&stream)?;
    Ok(Link::on_unix(Socket(Arc::new(watch(stream.into_std()?, Interest::READABLE)?))))
}

/// Refuses another user.
pub fn prepare(stream: &UnixStream) -> Result<(), Error> {
    if stream.peer_cred()?.uid() != nix::unistd::geteuid().as_raw() {
        return Err(Error::Stranger);
    }
    Ok(setsockopt(stream, sockopt::SndBuf, &SEND_BUFFER_BYTES).map_err(io::Error::from)?)
}

#[allow(deprecated, reason = "unsound only for a descriptor that it does not own")]
fn watch(socket: net::UnixStream, interest: Interest) -> io::Result<AsyncFd<net::UnixStream>> {
    AsyncFd::with_interest(socket, interest)
}

/// Watched for room only while it has none. Otherwise each read by the peer would wake this process.
#[derive(Clone)]
pub struct Socket(Arc<AsyncFd<net::UnixStream>>);

impl Socket {
    pub async fn when_there_is_room(
        &self,
        mut write: impl FnMut() -> io::Result<usize>,
    ) -> io::Result<usize> {
        match write() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let watched = watch(self.0.get_ref().try_clone()?, Interest::WRITABLE)?;
                watched.async_io(Interest::WRITABLE, |_| write()).await
            }
            outcome => outcome,
        }
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.when_there_is_room(|| self.0.get_ref().write(bytes)).await?..];
        }
        Ok(())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut ready = ready!(self.0.poll_read_ready(context))?;
            let room = buffer.initialize_unfilled();
            let Ok(read) = ready.try_io(|socket| socket.get_ref().read(room)) else { continue };
            let read = read?;
            // A short read has emptied the socket, which saves asking again.
            if (1..room.len()).contains(&read) {
                ready.clear_ready();
            }
            buffer.advance(read);
            return Poll::Ready(Ok(()));
        }
    }
}
