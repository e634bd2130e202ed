//! Links on one host. The names are abstract, so they need no clean-up and fit any directory;
//! having no permissions either, both ends check that the other is the same user.

use std::io;

use cmde_protocol::limits::MIB;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{UnixListener, UnixStream};

use crate::{Error, Link};

/// Lets a whole batch be written without a switch to the reader and back.
const SEND_BUFFER_BYTES: usize = 2 * MIB;

pub fn bind(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind(format!("\0{name}"))
}

pub async fn connect(name: &str) -> Result<Link, Error> {
    authenticate(UnixStream::connect(format!("\0{name}")).await?)
}

pub fn authenticate(stream: UnixStream) -> Result<Link, Error> {
    if stream.peer_cred()?.uid() != nix::unistd::geteuid().as_raw() {
        return Err(Error::Stranger);
    }
    setsockopt(&stream, sockopt::SndBuf, &SEND_BUFFER_BYTES).map_err(io::Error::from)?;
    let (reader, writer) = stream.into_split();
    Ok(Link::new(reader, writer, None))
}
