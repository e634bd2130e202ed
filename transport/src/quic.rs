//! Links between hosts: one QUIC stream, both ends certified by the cluster's authority.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use cmde_protocol::Role;
use cmde_protocol::limits::MIB;
use nix::sys::socket::{setsockopt, sockopt};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Endpoint, EndpointConfig, Incoming, TransportConfig};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};

use crate::credentials::{Keys, certified_name};
use crate::{Error, Link};

/// A dead peer sends no goodbye over UDP, so silence has to end the link.
const IDLE_TIMEOUT_MS: u32 = 4_000;
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// Jumbo frames, where the path has them.
const LARGEST_DATAGRAM_BYTES: u16 = 8_952;
const SOCKET_BUFFER_BYTES: usize = 4 * MIB;

fn failed(error: impl Display) -> Error {
    Error::Quic(error.to_string())
}

struct Identity {
    provider: Arc<rustls::crypto::CryptoProvider>,
    roots: Arc<rustls::RootCertStore>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Identity {
    fn new(keys: &Keys) -> Result<Self, Error> {
        let certificate =
            |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).map_err(failed);
        let mut roots = rustls::RootCertStore::empty();
        roots.add(certificate(&keys.authority)?).map_err(failed)?;
        // Named, because rustls panics if a build has two and none is chosen.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        Ok(Self {
            provider,
            roots: Arc::new(roots),
            chain: vec![certificate(&keys.certificate)?],
            key: PrivateKeyDer::from_pem_slice(keys.key.as_bytes()).map_err(failed)?,
        })
    }
}

fn transport() -> Arc<TransportConfig> {
    let mut discovery = quinn::MtuDiscoveryConfig::default();
    discovery.upper_bound(LARGEST_DATAGRAM_BYTES);
    let mut config = TransportConfig::default();
    config
        .max_idle_timeout(Some(quinn::VarInt::from_u32(IDLE_TIMEOUT_MS).into()))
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

pub fn bind(keys: &Keys, address: SocketAddr) -> Result<Endpoint, Error> {
    let Identity { provider, roots, chain, key } = Identity::new(keys)?;
    let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build();
    let tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(failed)?
        .with_client_cert_verifier(verifier.map_err(failed)?)
        .with_single_cert(chain, key)
        .map_err(failed)?;
    let crypto = QuicServerConfig::try_from(tls).map_err(failed)?;
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
    config.transport_config(transport());
    endpoint(address, Some(config))
}

pub async fn accept(incoming: Incoming) -> Result<Link, Error> {
    let connection = incoming.await.map_err(failed)?;
    let identity = connection.peer_identity().ok_or(Error::Stranger)?;
    let chain = identity.downcast::<Vec<CertificateDer>>().map_err(|_| Error::Stranger)?;
    let certificate =
        ParsedCertificate::try_from(chain.first().ok_or(Error::Stranger)?).map_err(failed)?;
    let role = Role::ALL.into_iter().find(|&role| {
        ServerName::try_from(certified_name(role))
            .is_ok_and(|name| rustls::client::verify_server_name(&certificate, &name).is_ok())
    });
    let role = role.ok_or(Error::Stranger)?;
    let (writer, reader) = connection.accept_bi().await.map_err(failed)?;
    Ok(Link::new(reader, writer, Some(role)))
}

pub async fn connect(keys: &Keys, address: SocketAddr, role: Role) -> Result<Link, Error> {
    let Identity { provider, roots, chain, key } = Identity::new(keys)?;
    let tls = rustls::ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(failed)?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key)
        .map_err(failed)?;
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
    let connection = connecting.map_err(failed)?.await.map_err(failed)?;
    let (writer, reader) = connection.open_bi().await.map_err(failed)?;
    Ok(Link::new(reader, writer, Some(role)))
}
