//! Making direct paths. Two executors show their certificates in a TLS handshake, and the caller names
//! the two ranks. Both then leave TLS, and give their ranks the bare connection with keys drawn from it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use cmde_protocol::access::{KeyId, Peer};
use cmde_protocol::cpu::Features;
use cmde_protocol::limits::KIB;
use cmde_protocol::path::{Call, Contact, Secrets};
use cmde_protocol::{Address, Role, Transport, codec};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::door::pause_after;
use crate::gate::Gate;
use crate::network::{in_time, look_up};
use crate::tls::{failed, name_of, peer_in};
use crate::{Error, Network, congestion, tcp, unix};

/// The answers to a call. Neither begins a record of TLS.
const TAKEN: u8 = 1;
const REFUSED: u8 = 2;
/// A socket that holds so much that the network has not taken has no room, and so tells its rank that the network is the limit.
const UNSENT_BYTES: u32 = 512 * KIB as u32;
const KEY_LABEL: &[u8] = b"EXPORTER-cmde-direct-path";

/// One end of a path, ready for its rank.
pub struct Connection {
    pub socket: OwnedFd,
    pub secrets: Option<Secrets>,
}

/// A call from an executor of this cluster, which waits for its answer.
pub struct Offer {
    pub call: Call,
    pub caller: KeyId,
    connection: Connection,
}

pub struct PathListener {
    pub address: Address,
    offers: mpsc::Receiver<Offer>,
    _acceptors: JoinSet<()>,
}

impl PathListener {
    /// Cancel-safe.
    pub async fn next(&mut self) -> Option<Offer> {
        self.offers.recv().await
    }
}

impl Offer {
    /// Returns the connection if the call `is_taken`, and the caller is still there.
    pub fn answer(self, is_taken: bool) -> Option<Connection> {
        let answer = [if is_taken { TAKEN } else { REFUSED }];
        let sent = SockRef::from(&self.connection.socket).send(&answer);
        sent.ok().filter(|_| is_taken).map(|_| self.connection)
    }
}

/// Named in the handshake, so that ends which disagree about encryption refuse each other.
fn protocols(is_plain: bool) -> Vec<Vec<u8>> {
    vec![if is_plain { b"cmde-path-plain".into() } else { b"cmde-path".into() }]
}

async fn write_call(stream: &mut (impl AsyncWrite + Unpin), call: Call) -> io::Result<()> {
    let bytes = codec::encode(&call);
    stream.write_all(&[&[bytes.len() as u8], &bytes[..]].concat()).await?;
    stream.flush().await
}

async fn read_call(stream: &mut (impl AsyncRead + Unpin)) -> Result<Call, Error> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(codec::decode(&bytes)?)
}

async fn read_answer(stream: &mut (impl AsyncRead + Unpin)) -> Result<(), Error> {
    match stream.read_u8().await? {
        TAKEN => Ok(()),
        REFUSED => Err(Error::Refused("the other executor does not take this path".into())),
        _ => Err(Error::Stranger),
    }
}

fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    congestion::suit_distance(stream);
    SockRef::from(stream).set_tcp_notsent_lowat(UNSENT_BYTES)?;
    Ok(tcp::watch_for_silence(stream, [Peer::Member(Role::Executor, KeyId::FOUNDER); 2])?)
}

/// The key of the executor at the other end, and this end's secrets.
fn conclude<Side>(
    tls: &rustls::ConnectionCommon<Side>,
    is_caller: bool,
    is_plain: bool,
) -> Result<(KeyId, Option<Secrets>), Error> {
    let Peer::Member(Role::Executor, key) = peer_in(tls.peer_certificates())? else {
        return Err(Error::Stranger);
    };
    let [sending, receiving] = [is_caller, !is_caller]
        .map(|way| tls.export_keying_material([0; 16], KEY_LABEL, Some(&[way.into()])));
    let (sending, receiving) = (sending.map_err(failed)?, receiving.map_err(failed)?);
    Ok((key, (!is_plain).then(|| Secrets { sending, receiving, cpu: Features::of_this_host() })))
}

impl Network {
    /// Listens at `address`, as far as that can carry a path: QUIC cannot be handed to a rank.
    pub fn listen_for_paths(&self, mut address: Address) -> Result<PathListener, Error> {
        let ((offered, offers), mut acceptors) = (mpsc::channel(64), JoinSet::new());
        if address.transport == Transport::Quic || address.ip.is_none() {
            address = Address { unix: address.unix, ..Address::default() };
        }
        if let Some(name) = &address.unix {
            acceptors.spawn(accept_unix(unix::bind(name)?, offered.clone()));
        }
        if let Some(ip) = &mut address.ip {
            let (listener, is_plain) = (tcp::bind(*ip)?, address.transport == Transport::Tcp);
            *ip = listener.local_addr()?;
            let mut config = self.identity()?.into_server()?;
            (config.alpn_protocols, config.send_tls13_tickets) = (protocols(is_plain), 0);
            let tls = TlsAcceptor::from(Arc::new(config));
            acceptors.spawn(accept_tcp(listener, (tls, is_plain), self.gate.clone(), offered));
        }
        Ok(PathListener { address, offers, _acceptors: acceptors })
    }

    /// `transport` is the caller's own, so that no other executor can talk it out of encryption. An
    /// executor that is reached and says no gives [`Error::Refused`].
    pub async fn dial_path(
        &self,
        contact: &Contact,
        transport: Transport,
        call: Call,
    ) -> Result<Connection, Error> {
        // The other end of a Unix socket shows no key, and only the founder may send a caller to one.
        if let (Some(name), KeyId::FOUNDER) = (&contact.address.unix, contact.key)
            && let Ok(mut stream) = UnixStream::connect(format!("\0{name}")).await
            && unix::prepare(&stream).is_ok()
        {
            write_call(&mut stream, call).await?;
            in_time(read_answer(&mut stream)).await?;
            return Ok(Connection { socket: stream.into_std()?.into(), secrets: None });
        }
        let mut outcome = Err(io::Error::from(io::ErrorKind::AddrNotAvailable).into());
        for ip in look_up(&contact.address).await? {
            let dial = async {
                let stream = TcpStream::connect(ip).await?;
                self.secure_path(stream, contact.key, transport == Transport::Tcp, call).await
            };
            outcome = in_time(dial).await;
            if matches!(outcome, Ok(_) | Err(Error::Refused(_))) {
                break;
            }
        }
        outcome
    }

    async fn secure_path(
        &self,
        stream: TcpStream,
        expected: KeyId,
        is_plain: bool,
        call: Call,
    ) -> Result<Connection, Error> {
        prepare(&stream)?;
        let mut config = self.identity()?.into_caller()?;
        config.alpn_protocols = protocols(is_plain);
        let connecting =
            TlsConnector::from(Arc::new(config)).connect(name_of(Role::Executor), stream);
        let mut secure = connecting.await.map_err(failed)?;
        let (key, secrets) = conclude(secure.get_ref().1, true, is_plain)?;
        if key != expected {
            return Err(Error::Stranger);
        }
        write_call(&mut secure, call).await?;
        let mut stream = secure.into_inner().0;
        read_answer(&mut stream).await?;
        Ok(Connection { socket: stream.into_std()?.into(), secrets })
    }
}

async fn pass_on(offer: impl Future<Output = Result<Offer, Error>>, offered: mpsc::Sender<Offer>) {
    match in_time(offer).await {
        Ok(offer) => drop(offered.send(offer).await),
        // Anyone can cause any number of these.
        Err(error) => tracing::debug!("refused a direct path: {error}"),
    }
}

async fn accept_unix(listener: UnixListener, offered: mpsc::Sender<Offer>) {
    let greet = async |mut stream: UnixStream| {
        let call = read_call(&mut stream).await?;
        let connection = Connection { socket: stream.into_std()?.into(), secrets: None };
        Ok(Offer { call, caller: KeyId::FOUNDER, connection })
    };
    loop {
        match listener.accept().await {
            Ok((stream, _)) if unix::prepare(&stream).is_err() => {}
            Ok((stream, _)) => drop(tokio::spawn(pass_on(greet(stream), offered.clone()))),
            Err(error) => pause_after(error).await,
        }
    }
}

async fn accept_tcp(
    listener: TcpListener,
    (tls, is_plain): (TlsAcceptor, bool),
    gate: Gate,
    offered: mpsc::Sender<Offer>,
) {
    loop {
        match listener.accept().await {
            Ok((stream, from)) => {
                let Some(permits) = gate.permits_for_stranger(from.ip()) else { continue };
                let tls = tls.clone();
                let greet = async move {
                    let _permits = permits;
                    prepare(&stream)?;
                    let mut secure = tls.accept(stream).await.map_err(failed)?;
                    let (caller, secrets) = conclude(secure.get_ref().1, false, is_plain)?;
                    let call = read_call(&mut secure).await?;
                    let socket = secure.into_inner().0.into_std()?.into();
                    Ok(Offer { call, caller, connection: Connection { socket, secrets } })
                };
                tokio::spawn(pass_on(greet, offered.clone()));
            }
            Err(error) => pause_after(error).await,
        }
    }
}
