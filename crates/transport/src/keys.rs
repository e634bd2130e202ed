//! The certificates of a cluster. Each is made out to two names: a role's and a key's.

use cmde_protocol::access::{Admission, KeyId, Pass};
use cmde_protocol::{AttemptId, Role, SavepointId, codec};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519, PublicKeyData,
};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::tls::{failed, secret};

const DOMAIN: &str = ".cmde.invalid";

/// The first three are PEM texts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Keys {
    pub(crate) authority: String,
    pub(crate) certificate: String,
    pub(crate) key: String,
    /// The dispatcher's alone.
    pub(crate) authority_key: Option<String>,
    /// The dispatcher's and the servers'.
    pub(crate) pass_key: Option<[u8; 32]>,
}

pub(crate) fn certified_name(role_or_key: impl std::fmt::Display) -> String {
    format!("{role_or_key}{DOMAIN}")
}

pub(crate) fn key_named(name: &str) -> Option<KeyId> {
    name.strip_suffix(DOMAIN)?.parse().ok()
}

pub(crate) fn fresh_key() -> Result<(String, [u8; 32]), Error> {
    let key = KeyPair::generate_for(&PKCS_ED25519).map_err(failed)?;
    Ok((key.serialize_pem(), key.public_key_raw().try_into().map_err(failed)?))
}

struct PublicKey([u8; 32]);

impl PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &PKCS_ED25519
    }
}

fn authority_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.distinguished_name.push(DnType::CommonName, "cmde");
    parameters
}

fn certify(
    authority_key: &str,
    role: Role,
    id: KeyId,
    public_key: [u8; 32],
) -> Result<String, Error> {
    let issuer =
        Issuer::new(authority_parameters(), KeyPair::from_pem(authority_key).map_err(failed)?);
    let parameters =
        CertificateParams::new([certified_name(role), certified_name(id)]).map_err(failed)?;
    Ok(parameters.signed_by(&PublicKey(public_key), &issuer).map_err(failed)?.pem())
}

fn checks_passes(role: Role) -> bool {
    !matches!(role, Role::Executor | Role::Client)
}

impl Keys {
    /// Makes a new authority and, from it, the founder's keys for each of [`Role::ALL`].
    pub fn generate() -> Result<Vec<Keys>, Error> {
        let (pair, pass_key) = (KeyPair::generate_for(&PKCS_ED25519).map_err(failed)?, secret()?);
        let authority = authority_parameters().self_signed(&pair).map_err(failed)?.pem();
        let issue = |role| {
            let (key, public_key) = fresh_key()?;
            Ok(Keys {
                authority: authority.clone(),
                certificate: certify(&pair.serialize_pem(), role, KeyId::FOUNDER, public_key)?,
                key,
                authority_key: (role == Role::Dispatcher).then(|| pair.serialize_pem()),
                pass_key: checks_passes(role).then_some(pass_key),
            })
        };
        Role::ALL.into_iter().map(issue).collect()
    }

    /// With the dispatcher's keys: the answer to a guest that may join.
    pub fn grant(&self, role: Role, id: KeyId, public_key: [u8; 32]) -> Result<Admission, Error> {
        let authority_key = self.authority_key.as_ref().ok_or(Error::Stranger)?;
        Ok(Admission::Granted {
            authority: self.authority.clone(),
            certificate: certify(authority_key, role, id, public_key)?,
            pass_key: self.pass_key.filter(|_| checks_passes(role)),
        })
    }

    fn seal(
        &self,
        holder: KeyId,
        attempt: AttemptId,
        savepoint: Option<SavepointId>,
    ) -> Option<blake3::Hash> {
        let claim = codec::encode(&(holder, attempt, savepoint));
        Some(blake3::keyed_hash(self.pass_key.as_ref()?, &claim))
    }

    pub fn pass(
        &self,
        holder: KeyId,
        attempt: AttemptId,
        savepoint: Option<SavepointId>,
    ) -> Option<Pass> {
        Some(Pass { attempt, savepoint, seal: self.seal(holder, attempt, savepoint)?.into() })
    }

    /// The comparison takes the same time whatever it finds.
    pub(crate) fn honours(&self, holder: KeyId, pass: &Pass) -> bool {
        self.seal(holder, pass.attempt, pass.savepoint).is_some_and(|seal| seal == pass.seal)
    }
}
