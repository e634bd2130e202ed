//! Links over TCP. Each begins with a TLS handshake, and a plain one leaves TLS after that.

use std::net::SocketAddr;
use std::sync::Arc;

use cmde_protocol::Role;
use cmde_protocol::access::Peer;
use cmde_protocol::limits::KIB;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::tls::{Identity, failed, name_of, peer_in};
use crate::{Error, Link, SILENCE_MS, congestion};

/// rustls asks for 4 KiB at a time, and writes 64 KiB.
const BUFFER_BYTES: usize = 256 * KIB;
/// The last word of a handshake.
const READY: u8 = 1;

/// Named in the handshake, so that ends which disagree about encryption refuse each other.
fn protocols(is_plain: bool) -> Vec<Vec<u8>> {
    vec![if is_plain { b"cmde-plain".into() } else { b"cmde".into() }]
}

pub fn bind(address: SocketAddr) -> Result<TcpListener, Error> {
    let socket = match address {
        SocketAddr::V4(_) => tokio::net::TcpSocket::new_v4()?,
        SocketAddr::V6(_) => tokio::net::TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket.listen(nix::libc::SOMAXCONN as u32)?)
}

#[derive(Clone)]
pub struct Acceptor {
    tls: TlsAcceptor,
    own: Peer,
    is_plain: bool,
}

impl Acceptor {
    pub fn new(identity: Identity, is_plain: bool) -> Result<Self, Error> {
        let (own, mut config) = (identity.peer()?, identity.into_server()?);
        (config.alpn_protocols, config.send_tls13_tickets) = (protocols(is_plain), 0);
        Ok(Self { tls: Arc::new(config).into(), own, is_plain })
    }

    pub async fn accept(self, stream: TcpStream) -> Result<Link, Error> {
        let mut secure = self.tls.accept(prepared(stream)?).await.map_err(failed)?;
        let peer = peer_in(secure.get_ref().1.peer_certificates())?;
        // What a guest sends is a secret, whatever the cluster's transport.
        let is_plain = self.is_plain && peer != Peer::Guest;
        secure.write_u8(READY).await?;
        secure.flush().await?;
        // Silent until the caller has left TLS, which would take a frame for a broken record.
        if is_plain && secure.get_mut().0.read_u8().await? != READY {
            return Err(Error::Stranger);
        }
        link(secure.into(), is_plain, self.own, peer)
    }
}

pub async fn secure(
    stream: TcpStream,
    identity: Identity,
    role: Role,
    is_plain: bool,
) -> Result<Link, Error> {
    let (own, mut config) = (identity.peer()?, identity.into_caller()?);
    config.alpn_protocols = protocols(is_plain);
    let connecting = TlsConnector::from(Arc::new(config)).connect(name_of(role), prepared(stream)?);
    let mut secure = connecting.await.map_err(|error| {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => Error::Untrusted(error.to_string()),
            _ => failed(error),
        }
    })?;
    // Only this shows that the server has taken the caller's certificate.
    secure.read_u8().await.map_err(failed)?;
    let is_plain = is_plain && own != Peer::Guest;
    if is_plain {
        secure.get_mut().0.write_u8(READY).await?;
    }
    let peer = peer_in(secure.get_ref().1.peer_certificates())?;
    link(secure.into(), is_plain, own, peer)
}

fn prepared(stream: TcpStream) -> Result<BufReader<TcpStream>, Error> {
    stream.set_nodelay(true)?;
    Ok(BufReader::with_capacity(BUFFER_BYTES, stream))
}

fn link(
    mut secure: TlsStream<BufReader<TcpStream>>,
    is_plain: bool,
    own: Peer,
    peer: Peer,
) -> Result<Link, Error> {
    watch_for_silence(secure.get_ref().0.get_ref(), [own, peer]).map_err(std::io::Error::from)?;
    congestion::suit_distance(secure.get_ref().0.get_ref());
    if !is_plain {
        match &mut secure {
            TlsStream::Client(stream) => stream.get_mut().1.set_buffer_limit(Some(BUFFER_BYTES)),
            TlsStream::Server(stream) => stream.get_mut().1.set_buffer_limit(Some(BUFFER_BYTES)),
        }
        let (reader, writer) = tokio::io::split(secure);
        return Ok(Link::new(reader, writer, peer));
    }
    let buffered = match secure {
        TlsStream::Client(stream) => stream.into_inner().0,
        TlsStream::Server(stream) => stream.into_inner().0,
    };
    let early = std::io::Cursor::new(buffered.buffer().to_vec());
    let (reader, writer) = buffered.into_inner().into_split();
    Ok(Link::new(early.chain(reader), writer, peer))
}

/// Linux counts a peer that leaves its window shut as silent. Images wait on disks, so their links
/// are left to their own timeouts while they have something to send.
pub fn watch_for_silence(stream: &TcpStream, ends: [Peer; 2]) -> nix::Result<()> {
    setsockopt(stream, sockopt::KeepAlive, &true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &1)?;
    setsockopt(stream, sockopt::TcpKeepInterval, &1)?;
    let has = |role| ends.iter().any(|end| end.may_be(role));
    let carries_images = has(Role::CheckpointServer) && !has(Role::Dispatcher);
    setsockopt(stream, sockopt::TcpUserTimeout, &if carries_images { 0 } else { SILENCE_MS })
}
