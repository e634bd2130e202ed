//! Links that are one QUIC stream.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use cmde_protocol::Role;
use cmde_protocol::access::Peer;
use cmde_protocol::limits::MIB;
use nix::sys::socket::{setsockopt, sockopt};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Endpoint, EndpointConfig, Incoming, TransportConfig};
use rustls::pki_types::CertificateDer;

use crate::keys::certified_name;
use crate::tls::{Identity, failed, peer_in};
use crate::{Error, Link, SILENCE_MS};

const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// Where the path has jumbo frames. quinn hands the kernel ten at once, which must fit in 64 KiB.
const LARGEST_DATAGRAM_BYTES: u16 = 6_500;
const SOCKET_BUFFER_BYTES: usize = 4 * MIB;
/// Covers a gigabit link with a round trip of 60 ms.
const WINDOW_BYTES: u32 = 8 * MIB as u32;
/// Each acknowledgement wakes both ends.
const PACKETS_PER_ACKNOWLEDGEMENT: u32 = 16;

fn transport() -> Arc<TransportConfig> {
    let mut discovery = quinn::MtuDiscoveryConfig::default();
    discovery.upper_bound(LARGEST_DATAGRAM_BYTES);
    let mut acknowledgements = quinn::AckFrequencyConfig::default();
    acknowledgements
        .ack_eliciting_threshold(PACKETS_PER_ACKNOWLEDGEMENT.into())
        .max_ack_delay(Some(Duration::from_millis(2)));
    let mut config = TransportConfig::default();
    config
        .ack_frequency_config(Some(acknowledgements))
        .stream_receive_window(WINDOW_BYTES.into())
        .max_idle_timeout(Some(quinn::VarInt::from_u32(SILENCE_MS).into()))
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_concurrent_bidi_streams(1u8.into())
        .max_concurrent_uni_streams(0u8.into())
        .mtu_discovery_config(Some(discovery));
    Arc::new(config)
}

fn endpoint(address: SocketAddr, server: Option<quinn::ServerConfig>) -> Result<Endpoint, Error> {
    let socket = UdpSocket::bind(address)?;
    setsockopt(&socket, sockopt::RcvBuf, &SOCKET_BUFFER_BYTES).map_err(failed)?;
    setsockopt(&socket, sockopt::SndBuf, &SOCKET_BUFFER_BYTES).map_err(failed)?;
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(LARGEST_DATAGRAM_BYTES).map_err(failed)?;
    Ok(Endpoint::new(config, server, socket, Arc::new(quinn::TokioRuntime))?)
}

pub fn bind(identity: Identity, address: SocketAddr) -> Result<Endpoint, Error> {
    let tls = identity.into_server()?;
    let crypto = QuicServerConfig::try_from(tls).map_err(failed)?;
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
    config.transport_config(transport());
    endpoint(address, Some(config))
}

pub async fn accept(incoming: Incoming) -> Result<Link, Error> {
    let connection = incoming.await.map_err(failed)?;
    let peer = peer_of(&connection)?;
    let (writer, reader) = connection.accept_bi().await.map_err(failed)?;
    Ok(Link::new(reader, writer, peer))
}

fn peer_of(connection: &quinn::Connection) -> Result<Peer, Error> {
    let identity = connection.peer_identity();
    let chain =
        identity.as_ref().and_then(|identity| identity.downcast_ref::<Vec<CertificateDer>>());
    peer_in(chain.map(Vec::as_slice))
}

pub async fn connect(identity: Identity, address: SocketAddr, role: Role) -> Result<Link, Error> {
    let tls = identity.into_caller()?;
    let mut config =
        quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).map_err(failed)?));
    config.transport_config(transport());
    // A caller's socket is open to datagrams too, so it stays on loopback if its peer is there.
    let local = match address.ip() {
        ip if ip.is_loopback() => ip,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let connecting =
        endpoint((local, 0).into(), None)?.connect_with(config, address, &certified_name(role));
    let connection = connecting.map_err(failed)?.await.map_err(|error| match &error {
        // This end has raised a TLS alert. One from the server would have closed the connection instead.
        quinn::ConnectionError::TransportError(own) if u64::from(own.code) >> 8 == 1 => {
            Error::Untrusted(error.to_string())
        }
        _ => failed(error),
    })?;
    let (writer, reader) = connection.open_bi().await.map_err(failed)?;
    Ok(Link::new(reader, writer, peer_of(&connection)?))
}
