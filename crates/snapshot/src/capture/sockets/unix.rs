//! Unix sockets: their names, and how they are connected to one another.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::net::{SocketAddrAny, getpeername, getsockname};

use super::diagnostics::Diagnosis;
use super::queue::{Peeker, Queue};
use super::{ACTION, Held, OUTSIDE};
use crate::sockets::{Kind, Link, Message, Name, SocketFile, UnixSocket, modified};
use crate::{Context, Error, procfs};

/// A `sun_path`. It is empty for a socket with no name, and starts with a zero for an abstract one.
#[derive(Default, PartialEq)]
pub struct Address(Vec<u8>);

impl Address {
    pub fn of(address: Option<SocketAddrAny>) -> Self {
        let Some(address) = address else { return Self::default() };
        // SAFETY: an address is initialised up to its length.
        let bytes: &[u8] = unsafe {
            std::slice::from_raw_parts(address.as_ptr().cast(), address.addr_len() as usize)
        };
        Self(match bytes.get(size_of::<libc::sa_family_t>()..).unwrap_or_default() {
            name @ [0, ..] => name.to_vec(),
            path => path.iter().copied().take_while(|&byte| byte != 0).collect(),
        })
    }

    fn is_named(&self) -> bool {
        !self.0.is_empty()
    }
}

pub struct Seen {
    pub file: usize,
    held: Held,
    diagnosis: Diagnosis,
    address: Address,
    peer_address: Address,
}

impl Seen {
    pub fn new(file: usize, held: Held, diagnosis: Diagnosis) -> Result<Self, Error> {
        let socket = held.borrow()?;
        let address = Address::of(Some(getsockname(&socket).doing(ACTION)?));
        let peer_address = match diagnosis.peer {
            Some(_) => Address::of(getpeername(&socket).doing(ACTION)?),
            None => Address::default(),
        };
        Ok(Self { file, held, diagnosis, address, peer_address })
    }

    /// `all` are the process tree's Unix sockets.
    pub fn describe(&self, all: &[Self], peeker: &mut Peeker) -> Result<UnixSocket, Error> {
        let Diagnosis { kind, shutdown, .. } = self.diagnosis;
        let (link, socket) = (self.link(all)?, self.held.borrow()?);
        let name = match link {
            // A restore gives it its name by accepting it.
            Link::Accepted { listener: Some(_), .. } => Name::Unnamed,
            _ => self.name()?,
        };
        let options = self.held.options(&socket, &kind.blank().doing(ACTION)?)?;
        let Queue { messages, is_reset } = match link {
            Link::Listening { .. } => Queue::default(),
            _ => peeker.queue(self.held, &socket, &self.diagnosis)?,
        };
        let unread = messages
            .into_iter()
            .map(|(bytes, from)| Ok(Message { bytes, sender: self.sender(&link, &from, all)? }));
        let unread = unread.collect::<Result<_, Error>>()?;
        Ok(UnixSocket { kind, name, link, shutdown, unread, is_reset, options })
    }

    fn listener_at(&self, address: &Address, all: &[Self]) -> Option<usize> {
        let is_it = |other: &&Self| {
            other.diagnosis.backlog.is_some()
                && (other.diagnosis.kind, &other.address) == (self.diagnosis.kind, address)
        };
        all.iter().find(is_it).map(|listener| listener.file)
    }

    fn link(&self, all: &[Self]) -> Result<Link, Error> {
        let find = |inode| all.iter().find(|other| other.held.inode == inode);
        if let Some(backlog) = self.diagnosis.backlog {
            // Nothing shows what a client has sent to a connection that is not yet accepted.
            let silent = |&inode| Some(find(inode).filter(|it| !it.diagnosis.has_sent)?.file);
            let waiting = self.diagnosis.waiting.iter().map(silent).collect::<Option<_>>();
            const UNSEEN: &str = "a Unix socket has a connection that it has yet to accept";
            return Ok(Link::Listening { backlog, waiting: waiting.ok_or(Error::NotNow(UNSEEN))? });
        }
        match self.diagnosis.peer {
            None => Ok(Link::Unconnected),
            Some(0) => self.link_without_peer(all),
            Some(inode) => {
                self.link_to(find(inode).ok_or_else(|| self.held.refusal(OUTSIDE))?, all)
            }
        }
    }

    fn link_without_peer(&self, all: &[Self]) -> Result<Link, Error> {
        if all.iter().any(|other| other.diagnosis.waiting.contains(&self.held.inode)) {
            Ok(Link::OtherEnd)
        } else if self.peer_address.is_named() {
            // Only a listener of its own lets a restore make a peer with that name.
            let listener = self.listener_at(&self.peer_address, all);
            listener.map(|listener| Link::Abandoned { listener }).ok_or_else(|| {
                self.held.refusal("is connected to a name that no socket of the rank listens on")
            })
        } else if self.address.is_named() && self.diagnosis.kind != Kind::Datagram {
            Ok(Link::Accepted { listener: self.listener_at(&self.address, all), client: None })
        } else {
            Ok(Link::Paired(None))
        }
    }

    fn link_to(&self, peer: &Self, all: &[Self]) -> Result<Link, Error> {
        let is_mutual = peer.diagnosis.peer == Some(self.held.inode) && peer.file != self.file;
        if !is_mutual {
            return match peer.diagnosis.peer {
                None if peer.address.is_named() => Ok(Link::SendsTo(peer.file)),
                _ => Err(self.held.refusal("is connected to a socket that has turned elsewhere")),
            };
        }
        let named = [self, peer].map(|end| end.address.is_named());
        if self.diagnosis.kind == Kind::Datagram || named == [false; 2] {
            let is_first = self.file < peer.file;
            return Ok(if is_first { Link::Paired(Some(peer.file)) } else { Link::OtherEnd });
        }
        // The accepted end always has a name. If the client has one too, the listener tells them apart.
        let listeners = [self, peer].map(|end| self.listener_at(&end.address, all));
        let accepted = if named == [true; 2] { listeners.map(|it| it.is_some()) } else { named };
        match accepted {
            [true, false] => Ok(Link::Accepted { listener: listeners[0], client: Some(peer.file) }),
            [false, true] => Ok(Link::OtherEnd),
            _ => {
                Err(self.held.refusal("has a name, as its peer has, and their listener is closed"))
            }
        }
    }

    /// The socket that a restore has to send a message from, unless that is the other end or any.
    fn sender(&self, link: &Link, from: &Address, all: &[Self]) -> Result<Option<usize>, Error> {
        const STRANGER: Error =
            Error::NotNow("a socket has an unread datagram from a socket that the rank lacks");
        match link {
            _ if self.diagnosis.kind != Kind::Datagram => Ok(None),
            Link::Paired(_) | Link::OtherEnd if *from == self.peer_address => Ok(None),
            Link::Paired(_) | Link::OtherEnd => Err(STRANGER),
            _ if !self.address.is_named() => Err(STRANGER),
            _ if !from.is_named() => Ok(None),
            _ => {
                let is_it = |other: &&Self| {
                    other.diagnosis.kind == Kind::Datagram && other.address == *from
                };
                all.iter().find(is_it).map(|sender| Some(sender.file)).ok_or(STRANGER)
            }
        }
    }

    fn name(&self) -> Result<Name, Error> {
        let path = match &self.address.0[..] {
            [] => return Ok(Name::Unnamed),
            [0, name @ ..] => return Ok(Name::Abstract(name.to_vec())),
            path => Path::new(OsStr::from_bytes(path)),
        };
        let pid = self.held.pid;
        let directory = if path.is_absolute() { "/".into() } else { procfs::link(pid, "cwd")? };
        let place = Path::new(&directory).join(path);
        let refuse =
            |cause| Err(self.held.refusal(&format!("is bound to {}, {cause}", path.display())));
        // A restore binds it from outside any container.
        let parent = place.parent().unwrap_or(&place);
        let [ours, theirs] = [parent, &procfs::inside(pid, parent.as_os_str())]
            .map(|path| path.metadata().ok().map(|it| (it.dev(), it.ino())));
        if ours.is_none() || ours != theirs {
            return refuse("in a directory that is removed, or that only its container has");
        }
        // If others can still reach the socket, its file may have moved to where it cannot be found.
        let needs_its_file = self.diagnosis.peer.is_none() || self.diagnosis.kind == Kind::Datagram;
        let file = match place.symlink_metadata() {
            Ok(it)
                if it.file_type().is_socket() && Some(it.ino() as u32) == self.diagnosis.file =>
            {
                let group =
                    Some(it.gid()).filter(|&group| group != nix::unistd::getegid().as_raw());
                Some(SocketFile { mode: it.mode() & 0o777, group, modified: modified(&it) })
            }
            Err(error) if error.kind() == ErrorKind::NotFound && !needs_its_file => None,
            _ => return refuse("a path that no longer leads to it"),
        };
        Ok(Name::Path { path: path.into(), directory, file })
    }
}
