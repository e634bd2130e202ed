//! Sockets as an image describes them. One socket names another by its place among the image's files.

pub mod options;

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::Metadata;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use serde::{Deserialize, Serialize};

use crate::process_tree::pidfd_of;
use options::SocketOption;

/// The bits of [`UnixSocket::shutdown`], as the kernel has them.
pub const READS_NO_MORE: u8 = 1;
pub const WRITES_NO_MORE: u8 = 2;

/// A TCP or UDP socket that is not connected.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InternetSocket {
    pub is_tcp: bool,
    pub host: IpAddr,
    pub port: u16,
    /// The interface of a link-local IPv6 address.
    pub scope: u32,
    /// `None` unless it listens.
    pub backlog: Option<u32>,
    pub options: Vec<SocketOption>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnixSocket {
    pub kind: Kind,
    pub name: Name,
    pub link: Link,
    pub shutdown: u8,
    /// A stream has at most one message here.
    pub unread: Vec<Message>,
    /// Its peer has closed with bytes unread, and it has yet to be told `ECONNRESET`.
    pub is_reset: bool,
    pub options: Vec<SocketOption>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Stream,
    Datagram,
    Seqpacket,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Name {
    Unnamed,
    Abstract(Vec<u8>),
    Path {
        /// As it was given to `bind`.
        path: OsString,
        /// What a relative path starts from.
        directory: OsString,
        /// `None` if the socket's file has been removed.
        file: Option<SocketFile>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SocketFile {
    pub mode: u32,
    /// `None` for the group that a new file gets anyway.
    pub group: Option<u32>,
    /// Seconds and nanoseconds. A restore sets it again, so it identifies the file in all incarnations.
    pub modified: [i64; 2],
}

/// A connection is described at one of its ends. A peer that is `None` has been closed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Link {
    Unconnected,
    /// The other end's link describes the connection.
    OtherEnd,
    Listening {
        backlog: u32,
        /// The clients that it has yet to accept, oldest first.
        waiting: Vec<usize>,
    },
    Paired(Option<usize>),
    /// It has the name of its listener, which is `None` if that has been closed.
    Accepted {
        listener: Option<usize>,
        client: Option<usize>,
    },
    /// A client whose accepted end has been closed.
    Abandoned {
        listener: usize,
    },
    /// A datagram socket that is connected to one which is not connected to it.
    SendsTo(usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub bytes: Vec<u8>,
    /// `None` if it came from the other end of a connection, or from a socket with no name.
    pub sender: Option<usize>,
}

impl InternetSocket {
    pub fn address(&self) -> SocketAddr {
        match self.host {
            IpAddr::V6(host) => SocketAddrV6::new(host, self.port, 0, self.scope).into(),
            host => SocketAddr::new(host, self.port),
        }
    }

    /// A new socket of the same family and protocol.
    pub fn blank(&self) -> rustix::io::Result<OwnedFd> {
        let family = if self.host.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let kind = if self.is_tcp { SocketType::STREAM } else { SocketType::DGRAM };
        socket_with(family, kind, FLAGS, None)
    }
}

/// No call on a socket that is being made may block the restore.
pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

impl Kind {
    pub fn socket_type(self) -> SocketType {
        match self {
            Self::Stream => SocketType::STREAM,
            Self::Datagram => SocketType::DGRAM,
            Self::Seqpacket => SocketType::SEQPACKET,
        }
    }

    pub fn blank(self) -> rustix::io::Result<OwnedFd> {
        socket_with(AddressFamily::UNIX, self.socket_type(), FLAGS, None)
    }
}

impl Name {
    /// Where its file is, or was.
    pub fn place(&self) -> Option<PathBuf> {
        let Self::Path { path, directory, .. } = self else { return None };
        Some(Path::new(directory).join(path))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unnamed => write!(out, "no name"),
            Self::Abstract(name) => write!(out, "@{}", OsStr::from_bytes(name).display()),
            Self::Path { path, .. } => write!(out, "{}", path.display()),
        }
    }
}

pub fn modified(file: &Metadata) -> [i64; 2] {
    [file.mtime(), file.mtime_nsec()]
}

/// Another descriptor for what a process has open. The process must be stopped: while the
/// descriptor lives, the process's own `close` would not free the socket's address.
pub fn borrow(process: Pid, number: i32) -> std::io::Result<OwnedFd> {
    Ok(pidfd_getfd(pidfd_of(process)?, number, PidfdGetfdFlags::empty())?)
}
