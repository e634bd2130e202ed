//! Who a process is, and whom it trusts: both ends are certified by the cluster's authority.

use std::fmt::Display;
use std::sync::Arc;

use cmde_protocol::Role;
use cmde_protocol::access::Peer;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, TrustAnchor};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};

use crate::keys::{certified_name, key_named};
use crate::{Error, Keys};

pub fn failed(error: impl Display) -> Error {
    Error::Secure(error.to_string())
}

/// Named, because rustls panics if a build has two and none is chosen.
fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
    )]
    let mut provider = rustls::crypto::ring::default_provider();
    // The quickest comes first.
    let suites = &mut provider.cipher_suites;
    suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}

pub fn secret<const BYTES: usize>() -> Result<[u8; BYTES], Error> {
    let mut bytes = [0; BYTES];
    provider().secure_random.fill(&mut bytes).map_err(|_| failed("Linux gives no random bytes"))?;
    Ok(bytes)
}

fn certificate(pem: &str) -> Result<CertificateDer<'static>, Error> {
    CertificateDer::from_pem_slice(pem.as_bytes()).map_err(failed)
}

/// All that is needed of the authority's certificate.
#[derive(Clone, Serialize, Deserialize)]
pub struct Anchor {
    subject: Vec<u8>,
    public_key: Vec<u8>,
}

impl Anchor {
    pub fn of(keys: &Keys) -> Result<Self, Error> {
        let authority = certificate(&keys.authority)?;
        let anchor = webpki::anchor_from_trusted_cert(&authority).map_err(failed)?;
        let TrustAnchor { subject, subject_public_key_info: public_key, .. } = anchor;
        Ok(Self { subject: subject.to_vec(), public_key: public_key.to_vec() })
    }
}

pub struct Identity {
    roots: Arc<RootCertStore>,
    /// A guest has none.
    own: Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>,
}

impl Identity {
    pub fn guest(Anchor { subject, public_key }: Anchor) -> Self {
        let anchor = TrustAnchor {
            subject: subject.into(),
            subject_public_key_info: public_key.into(),
            name_constraints: None,
        };
        Self { roots: Arc::new(RootCertStore { roots: vec![anchor] }), own: None }
    }

    pub fn new(keys: &Keys) -> Result<Self, Error> {
        let key = PrivateKeyDer::from_pem_slice(keys.key.as_bytes()).map_err(failed)?;
        let own = Some((vec![certificate(&keys.certificate)?], key));
        Ok(Self { own, ..Self::guest(Anchor::of(keys)?) })
    }

    pub fn peer(&self) -> Result<Peer, Error> {
        peer_in(self.own.as_ref().map(|(chain, _)| &chain[..]))
    }

    /// Only the dispatcher takes guests.
    pub fn into_server(self) -> Result<ServerConfig, Error> {
        let takes_guests = self.peer()?.may_be(Role::Dispatcher);
        let (chain, key) = self.own.ok_or(Error::Stranger)?;
        let verifier = WebPkiClientVerifier::builder_with_provider(self.roots, provider());
        let verifier = if takes_guests { verifier.allow_unauthenticated() } else { verifier };
        ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(failed)?
            .with_client_cert_verifier(verifier.build().map_err(failed)?)
            .with_single_cert(chain, key)
            .map_err(failed)
    }

    pub fn into_caller(self) -> Result<ClientConfig, Error> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(failed)?
            .with_root_certificates(self.roots);
        match self.own {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(failed),
            None => Ok(builder.with_no_client_auth()),
        }
    }
}

pub fn name_of(role: Role) -> ServerName<'static> {
    ServerName::try_from(certified_name(role)).expect("a role's name is a host name")
}

/// Whom a verified chain was made out to.
pub fn peer_in(chain: Option<&[CertificateDer<'_>]>) -> Result<Peer, Error> {
    let Some([first, ..]) = chain else { return Ok(Peer::Guest) };
    let certificate = webpki::EndEntityCert::try_from(first).map_err(failed)?;
    let is_named =
        |role: &Role| certificate.valid_dns_names().any(|name| name == certified_name(role));
    let (role, key) =
        (Role::ALL.into_iter().find(is_named), certificate.valid_dns_names().find_map(key_named));
    role.zip(key).map(|(role, key)| Peer::Member(role, key)).ok_or(Error::Stranger)
}
