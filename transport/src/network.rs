//! Listening and calling, over whichever kind of link reaches.

use std::hash::BuildHasher;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use cmde_protocol::{Address, Role, Transport};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::{Error, Keys, Link, quic, tcp, unix};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A server that answers within this is on the same network, where TLS costs less than QUIC.
const NEARBY: Duration = Duration::from_millis(10);
/// How long QUIC has to itself, before UDP is suspected of being blocked.
const HEAD_START: Duration = Duration::from_millis(500);
/// Ports that are tried, to find one that is free for both TCP and UDP.
const PORT_TRIES: usize = 16;
/// Lets descriptors come free when `accept` has run out of them.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A number that no other process will draw. Not a secret.
pub fn random() -> u64 {
    std::hash::RandomState::new().hash_one(std::process::id())
}

/// One process's means to make and take links.
#[derive(Clone)]
pub struct Network {
    keys: Option<Arc<Keys>>,
}

pub struct Listener {
    pub address: Address,
    links: mpsc::Receiver<Link>,
    _acceptors: JoinSet<()>,
}

impl Network {
    pub fn new(keys: Option<Keys>) -> Self {
        Self { keys: keys.map(Arc::new) }
    }

    fn keys(&self) -> Result<&Keys, Error> {
        let cause = "the credentials have no keys: start the dispatcher with --listen";
        self.keys.as_deref().ok_or(Error::Secure(cause.into()))
    }

    /// Calls a server, which must prove that it has `role`.
    pub async fn connect(&self, address: &Address, role: Role) -> Result<Link, Error> {
        let mut outcome = Err(io::Error::from(io::ErrorKind::AddrNotAvailable).into());
        if let Some(name) = &address.unix {
            outcome = unix::connect(name).await;
        }
        let Some(ip) = address.ip.filter(|_| outcome.is_err()) else { return outcome };
        let keys = self.keys()?;
        match address.transport {
            Transport::Auto => connect_either(keys, ip, role).await,
            Transport::Quic => in_time(quic::connect(keys, ip, role)).await,
            other => in_time(connect_tcp(keys, ip, role, other == Transport::Tcp)).await,
        }
    }

    /// Listens at `address`. The listener's own address has the port, if 0 was asked for.
    pub fn listen(&self, mut address: Address) -> Result<Listener, Error> {
        let (accepted, links) = mpsc::channel(64);
        let mut acceptors = JoinSet::new();
        if let Some(name) = &address.unix {
            acceptors.spawn(accept_unix(unix::bind(name)?, accepted.clone()));
        }
        if let Some(wanted) = address.ip {
            let (keys, transport) = (self.keys()?, address.transport);
            let tries = if wanted.port() == 0 { PORT_TRIES } else { 1 };
            let retry = |bound: Result<_, _>, _| bound.or_else(|_| bind(keys, wanted, transport));
            let (ip, listener, endpoint) = (1..tries).fold(bind(keys, wanted, transport), retry)?;
            address.ip = Some(ip);
            if let Some(listener) = listener {
                let acceptor = tcp::Acceptor::new(keys, transport == Transport::Tcp)?;
                acceptors.spawn(accept_tcp(listener, acceptor, accepted.clone()));
            }
            if let Some(endpoint) = endpoint {
                acceptors.spawn(accept_quic(endpoint, accepted));
            }
        }
        Ok(Listener { address, links, _acceptors: acceptors })
    }
}

async fn in_time(handshake: impl Future<Output = Result<Link, Error>>) -> Result<Link, Error> {
    timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or(Err(Error::TimedOut))
}

async fn connect_tcp(
    keys: &Keys,
    ip: SocketAddr,
    role: Role,
    is_plain: bool,
) -> Result<Link, Error> {
    tcp::secure(TcpStream::connect(ip).await?, keys, role, is_plain).await
}

/// QUIC comes first for the dispatcher and for what is far away: it outlives a change of address.
async fn connect_either(keys: &Keys, ip: SocketAddr, role: Role) -> Result<Link, Error> {
    if role != Role::Dispatcher
        && let Ok(Ok(stream)) = timeout(NEARBY, TcpStream::connect(ip)).await
        && let Ok(link) = in_time(tcp::secure(stream, keys, role, false)).await
    {
        return Ok(link);
    }
    let tls = async {
        sleep(HEAD_START).await;
        in_time(connect_tcp(keys, ip, role, false)).await
    };
    let (mut quic, mut tls) = (pin!(in_time(quic::connect(keys, ip, role))), pin!(tls));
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

fn bind(
    keys: &Keys,
    mut ip: SocketAddr,
    transport: Transport,
) -> Result<(SocketAddr, Option<TcpListener>, Option<quinn::Endpoint>), Error> {
    let listener = (transport != Transport::Quic).then(|| tcp::bind(ip)).transpose()?;
    ip = listener.as_ref().map_or(Ok(ip), TcpListener::local_addr)?;
    let has_quic = matches!(transport, Transport::Auto | Transport::Quic);
    let endpoint = has_quic.then(|| quic::bind(keys, ip)).transpose()?;
    Ok((endpoint.as_ref().map_or(Ok(ip), quinn::Endpoint::local_addr)?, listener, endpoint))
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

async fn hand_over(link: Result<Link, Error>, accepted: &mpsc::Sender<Link>) {
    match link {
        Ok(link) => drop(accepted.send(link).await),
        Err(error) => tracing::info!("refused a link: {error}"),
    }
}

async fn accept_unix(listener: tokio::net::UnixListener, accepted: mpsc::Sender<Link>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => hand_over(unix::authenticate(stream), &accepted).await,
            Err(error) => pause_after(error).await,
        }
    }
}

async fn accept_tcp(listener: TcpListener, acceptor: tcp::Acceptor, accepted: mpsc::Sender<Link>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let (link, accepted) = (in_time(acceptor.clone().accept(stream)), accepted.clone());
                tokio::spawn(async move { hand_over(link.await, &accepted).await });
            }
            Err(error) => pause_after(error).await,
        }
    }
}

async fn pause_after(error: io::Error) {
    tracing::warn!("cannot accept a link: {error}");
    sleep(ACCEPT_PAUSE).await;
}

async fn accept_quic(endpoint: quinn::Endpoint, accepted: mpsc::Sender<Link>) {
    while let Some(incoming) = endpoint.accept().await {
        let accepted = accepted.clone();
        tokio::spawn(async move { hand_over(quic::accept(incoming).await, &accepted).await });
    }
}
