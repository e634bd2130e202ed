//! Listening and calling, over whichever kind of link reaches.

use std::hash::BuildHasher;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use cmde_protocol::access::{KeyId, Pass, Peer};
use cmde_protocol::{Address, Role, Transport};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::door::Door;
use crate::gate::Gate;
use crate::throttle::Throttle;
use crate::tls::{Anchor, Identity};
use crate::{Error, Keys, Link, congestion, quic, tcp, unix};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A server that answers within this is on the same network, where TLS costs less than QUIC.
const NEARBY: Duration = Duration::from_millis(10);
/// How long the first choice has to itself, before it is suspected of being blocked.
const HEAD_START: Duration = Duration::from_millis(500);
/// TCP repeats a lost first packet after a second, and a lossy path is where it is wanted most.
const SECOND_SYN: Duration = Duration::from_millis(1_500);
/// Ports that are tried, to find one that is free for both TCP and UDP.
const PORT_TRIES: usize = 16;
/// Of those that a name leads to.
const ADDRESSES_TRIED: usize = 4;

/// The address that this host's packets to `other` come from. Nothing is sent.
pub fn own_ip_towards(other: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr =
        if other.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(other).and_then(|()| socket.local_addr()).map(|address| address.ip())
}

pub(crate) async fn look_up(address: &Address) -> io::Result<Vec<SocketAddr>> {
    match &address.name {
        Some(name) => Ok(tokio::net::lookup_host(name).await?.take(ADDRESSES_TRIED).collect()),
        None => Ok(Vec::from_iter(address.ip)),
    }
}

/// A number that no other process will draw. Not a secret.
pub fn random() -> u64 {
    std::hash::RandomState::new().hash_one(std::process::id())
}

/// One process's means to make and take links.
#[derive(Clone, Default)]
pub struct Network {
    keys: Option<Arc<Keys>>,
    /// For one that has no keys yet.
    authority: Option<Anchor>,
    pub(crate) gate: Gate,
    /// For what comes in and what goes out, on the links that it makes.
    throttles: Option<[Throttle; 2]>,
    pub emulation: crate::NetworkEmulation,
}

pub struct Listener {
    pub address: Address,
    links: mpsc::Receiver<Link>,
    _acceptors: JoinSet<()>,
}

impl Network {
    pub fn new(keys: Option<Keys>) -> Self {
        Self { keys: keys.map(Arc::new), ..Self::default() }
    }

    pub(crate) fn as_guest(authority: Anchor) -> Self {
        Self { authority: Some(authority), ..Self::default() }
    }

    pub fn limited_to(self, bytes_per_second: Option<u64>) -> Self {
        Self { throttles: bytes_per_second.map(|rate| [rate; 2].map(Throttle::new)), ..self }
    }

    /// From now on only these may call, beside the founder. The others' links end at their next frame.
    pub fn admit_only(&self, keys: impl IntoIterator<Item = KeyId>) {
        self.gate.set_keys(keys.into_iter().collect());
    }

    pub fn honours(&self, peer: Peer, pass: &Pass) -> bool {
        peer.key().zip(self.keys.as_ref()).is_some_and(|(holder, keys)| keys.honours(holder, pass))
    }

    pub(crate) fn identity(&self) -> Result<Identity, Error> {
        let cause = "the credentials have no keys: start the dispatcher with --listen";
        match &self.keys {
            Some(keys) => Identity::new(keys),
            None => self.authority.clone().map(Identity::guest).ok_or(Error::Secure(cause.into())),
        }
    }

    /// Calls a server, which must prove that it has `role`.
    pub async fn connect(&self, address: &Address, role: Role) -> Result<Link, Error> {
        let mut outcome = Err(io::Error::from(io::ErrorKind::AddrNotAvailable).into());
        if let Some(name) = &address.unix {
            outcome = unix::connect(name).await;
        }
        if outcome.is_ok() {
            return outcome;
        }
        for ip in look_up(address).await? {
            outcome = match address.transport {
                Transport::Auto => self.connect_either(ip, role).await,
                Transport::Quic => in_time(quic::connect(self.identity()?, ip, role)).await,
                other => in_time(self.connect_tcp(ip, role, other == Transport::Tcp)).await,
            };
            if let Ok(link) = &mut outcome {
                [link.reader.throttle, link.writer.throttle] =
                    self.throttles.clone().map_or([None, None], |both| both.map(Some));
                break;
            }
        }
        outcome
    }

    async fn connect_tcp(&self, ip: SocketAddr, role: Role, is_plain: bool) -> Result<Link, Error> {
        tcp::secure(TcpStream::connect(ip).await?, self.identity()?, role, is_plain).await
    }

    /// QUIC outlives a change of address, so it comes first for the dispatcher. For a far server it does too,
    /// unless TCP can have BBR: quinn's is experimental, and without it a lossy path is ten times as slow.
    async fn connect_either(&self, ip: SocketAddr, role: Role) -> Result<Link, Error> {
        let patience = if congestion::has_bbr() { SECOND_SYN } else { NEARBY };
        if role != Role::Dispatcher
            && let Ok(Ok(stream)) = timeout(patience, TcpStream::connect(ip)).await
            && let Ok(link) = in_time(tcp::secure(stream, self.identity()?, role, false)).await
        {
            return Ok(link);
        }
        let tls = async {
            sleep(HEAD_START).await;
            in_time(self.connect_tcp(ip, role, false)).await
        };
        let (mut quic, mut tls) =
            (pin!(in_time(quic::connect(self.identity()?, ip, role))), pin!(tls));
        let (first, other): (_, Pin<&mut (dyn Future<Output = _> + Send)>) = tokio::select! {
            outcome = &mut quic => (outcome, tls),
            outcome = &mut tls => (outcome, quic),
        };
        // The first failure says more than the other's timeout.
        match first {
            Err(error) => other.await.map_err(|_| error),
            link => link,
        }
    }

    /// Listens at `address`. The listener's own address has the port, if 0 was asked for.
    pub fn listen(&self, mut address: Address) -> Result<Listener, Error> {
        let (accepted, links) = mpsc::channel(64);
        let (mut acceptors, door) = (JoinSet::new(), Door { gate: self.gate.clone(), accepted });
        if let Some(name) = &address.unix {
            acceptors.spawn(door.clone().accept_unix(unix::bind(name)?));
        }
        if let Some(wanted) = address.ip {
            let transport = address.transport;
            let tries = if wanted.port() == 0 { PORT_TRIES } else { 1 };
            let retry = |bound: Result<_, _>, _| bound.or_else(|_| self.bind(wanted, transport));
            let (ip, listener, endpoint) = (1..tries).fold(self.bind(wanted, transport), retry)?;
            address.ip = Some(ip);
            if let Some(listener) = listener {
                let acceptor = tcp::Acceptor::new(self.identity()?, transport == Transport::Tcp)?;
                acceptors.spawn(door.clone().accept_tcp(listener, acceptor));
            }
            if let Some(endpoint) = endpoint {
                acceptors.spawn(door.accept_quic(endpoint));
            }
        }
        Ok(Listener { address, links, _acceptors: acceptors })
    }

    fn bind(
        &self,
        mut ip: SocketAddr,
        transport: Transport,
    ) -> Result<(SocketAddr, Option<TcpListener>, Option<quinn::Endpoint>), Error> {
        let listener = (transport != Transport::Quic).then(|| tcp::bind(ip)).transpose()?;
        ip = listener.as_ref().map_or(Ok(ip), TcpListener::local_addr)?;
        let has_quic = matches!(transport, Transport::Auto | Transport::Quic);
        let endpoint = has_quic.then(|| quic::bind(self.identity()?, ip)).transpose()?;
        Ok((endpoint.as_ref().map_or(Ok(ip), quinn::Endpoint::local_addr)?, listener, endpoint))
    }
}

pub(crate) async fn in_time<T>(
    handshake: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or(Err(Error::TimedOut))
}

impl Listener {
    /// A name for a Unix socket that no other server has.
    pub fn fresh_name(role: Role) -> String {
        format!("cmde-{role}-{:016x}", random())
    }

    /// The next authenticated link. Cancel-safe.
    pub async fn accept(&mut self) -> Link {
        std::future::poll_fn(|context| self.poll_accept(context)).await
    }

    pub(crate) fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<Link> {
        ready!(self.links.poll_recv(context)).map_or(Poll::Pending, Poll::Ready)
    }
}
