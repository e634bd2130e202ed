//! Making all of an image's sockets at once, since they refer to one another.

mod addresses;
mod unix;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use rustix::net;

use crate::description::{Object, OpenFile};
use crate::sockets::{InternetSocket, Kind, Link, Name, UnixSocket, options};
use crate::{Context, Error, unsupported};

const ACTION: &str = "making a socket again";

/// Returns each socket by its place in `files`.
pub fn make(files: &[OpenFile], is_confined: bool) -> Result<BTreeMap<usize, OwnedFd>, Error> {
    let (mut internet, mut local) = (BTreeMap::new(), BTreeMap::new());
    for (index, file) in files.iter().enumerate() {
        match &file.object {
            Object::InternetSocket(socket) => _ = internet.insert(index, socket),
            Object::UnixSocket(socket) => _ = local.insert(index, &**socket),
            _ => {}
        }
    }
    if is_confined && !(internet.is_empty() && local.values().copied().all(is_closed_pair)) {
        return unsupported("it has a socket that a confined rank may not have");
    }
    let mut made = unix::make(&local)?;
    for (&index, socket) in &internet {
        made.insert(index, bound(socket)?);
    }
    // Only now: sockets that share a port by `SO_REUSEADDR` cannot be bound once one listens.
    for (index, socket) in &internet {
        if let Some(backlog) = socket.backlog {
            addresses::take_port(socket, || net::listen(&made[index], backlog as i32))?;
        }
    }
    for (&index, socket) in &made {
        rustix::io::ioctl_fionbio(socket, files[index].flags & libc::O_NONBLOCK != 0)
            .doing(ACTION)?;
    }
    Ok(made)
}

/// Whether it can reach nothing but its other end. A confined rank can make no other socket.
fn is_closed_pair(socket: &UnixSocket) -> bool {
    socket.kind != Kind::Datagram
        && socket.name == Name::Unnamed
        && matches!(socket.link, Link::Paired(_) | Link::OtherEnd)
}

fn bound(socket: &InternetSocket) -> Result<OwnedFd, Error> {
    let made = socket.blank().doing(&format!("making a socket for {}", socket.address()))?;
    options::apply(&made, &socket.options)?;
    if socket.port != 0 || !socket.host.is_unspecified() {
        addresses::take_port(socket, || net::bind(&made, &socket.address()))?;
    }
    Ok(made)
}
