//! Authenticated, framed links: Unix sockets on one host, and QUIC, TLS or plain TCP between hosts.

mod alarm;
mod congestion;
mod credentials;
mod disk;
mod door;
mod gate;
mod hub;
mod injector;
mod keys;
mod lender;
mod link;
mod member;
mod network;
mod network_emulation;
mod passes;
mod path;
mod pulse;
mod quic;
mod servers;
mod store;
mod tcp;
mod throttle;
mod tls;
mod token;
mod unix;

use std::io;
use std::path::PathBuf;

pub use alarm::{Alarm, seldom};
pub use credentials::Credentials;
pub use disk::check_room;
pub use hub::{Event, Hub};
pub use keys::Keys;
pub use link::{Link, Reader, Writer};
pub use member::{Enrolment, Member, MemberEvent};
pub use network::{Listener, Network, own_ip_towards, random};
pub use network_emulation::NetworkEmulation;
pub use passes::Passes;
pub use path::{Connection, Offer, PathListener};
pub use servers::Servers;
pub use store::{StoreLink, Stores};
pub use tls::secret;
pub use token::Token;

/// A host that has gone sends no goodbye, so this much silence ends a link.
const SILENCE_MS: u32 = 4_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the link was closed")]
    Closed,
    #[error("no answer came in time")]
    TimedOut,
    #[error("the peer is not a member of this cluster")]
    Stranger,
    #[error("cannot use the credentials in {path}: {cause}")]
    Credentials { path: PathBuf, cause: String },
    #[error("{0}")]
    Secure(String),
    /// The server's certificate is not from the authority that the caller trusts.
    #[error("{0}")]
    Untrusted(String),
    /// To try again is of no use.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Frame(#[from] cmde_protocol::codec::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}
