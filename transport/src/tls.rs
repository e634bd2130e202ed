//! Who a process is, and whom it trusts: both ends are certified by the cluster's authority.

use std::fmt::Display;
use std::sync::Arc;

use cmde_protocol::Role;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{CipherSuite, ClientConfig, ServerConfig};

use crate::Error;
use crate::credentials::{Keys, certified_name};

pub fn failed(error: impl Display) -> Error {
    Error::Secure(error.to_string())
}

pub struct Identity {
    provider: Arc<rustls::crypto::CryptoProvider>,
    roots: Arc<rustls::RootCertStore>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Identity {
    pub fn new(keys: &Keys) -> Result<Self, Error> {
        let certificate =
            |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).map_err(failed);
        let mut roots = rustls::RootCertStore::empty();
        roots.add(certificate(&keys.authority)?).map_err(failed)?;
        // Named, because rustls panics if a build has two and none is chosen.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
        )]
        let mut provider = rustls::crypto::ring::default_provider();
        // The quickest comes first.
        provider
            .cipher_suites
            .sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        Ok(Self {
            provider: Arc::new(provider),
            roots: Arc::new(roots),
            chain: vec![certificate(&keys.certificate)?],
            key: PrivateKeyDer::from_pem_slice(keys.key.as_bytes()).map_err(failed)?,
        })
    }

    pub fn role(&self) -> Result<Role, Error> {
        role_in(&self.chain)
    }

    pub fn into_server(self) -> Result<ServerConfig, Error> {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(self.roots, self.provider.clone());
        ServerConfig::builder_with_provider(self.provider)
            .with_protocol_versions(&[&TLS13])
            .map_err(failed)?
            .with_client_cert_verifier(verifier.build().map_err(failed)?)
            .with_single_cert(self.chain, self.key)
            .map_err(failed)
    }

    pub fn into_caller(self) -> Result<ClientConfig, Error> {
        ClientConfig::builder_with_provider(self.provider)
            .with_protocol_versions(&[&TLS13])
            .map_err(failed)?
            .with_root_certificates(self.roots)
            .with_client_auth_cert(self.chain, self.key)
            .map_err(failed)
    }
}

pub fn name_of(role: Role) -> ServerName<'static> {
    ServerName::try_from(certified_name(role)).expect("a role's name is a host name")
}

/// The role that a verified chain was made out to.
pub fn role_in(chain: &[CertificateDer<'_>]) -> Result<Role, Error> {
    let certificate =
        ParsedCertificate::try_from(chain.first().ok_or(Error::Stranger)?).map_err(failed)?;
    let is_named =
        |role: &Role| rustls::client::verify_server_name(&certificate, &name_of(*role)).is_ok();
    Role::ALL.into_iter().find(is_named).ok_or(Error::Stranger)
}
