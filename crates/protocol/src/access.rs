//! Who is at the other end of a link, how a machine gets its key, and what that lets it do.

use std::ffi::OsString;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::store::ImageKey;
use crate::{AttemptId, Role, SavepointId};

/// A member's key, as its certificate names it. It is random, so that none comes twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KeyId(pub u64);

impl KeyId {
    /// Of the credentials in the dispatcher's own directory. It cannot be revoked.
    pub const FOUNDER: Self = Self(0);
}

impl fmt::Display for KeyId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "key-{:016x}", self.0)
    }
}

impl std::str::FromStr for KeyId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        u64::from_str_radix(text.strip_prefix("key-").ok_or(())?, 16).map(Self).map_err(drop)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peer {
    /// This user, on a Unix socket. It has every role.
    Local,
    /// It has no certificate, and may only apply for one.
    Guest,
    Member(Role, KeyId),
}

impl Peer {
    pub fn may_be(self, role: Role) -> bool {
        self == Self::Local || matches!(self, Self::Member(own, _) if own == role)
    }

    pub fn key(self) -> Option<KeyId> {
        if let Self::Member(_, key) = self { Some(key) } else { None }
    }
}

/// The dispatcher's word to servers that an executor has been given part of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    pub attempt: AttemptId,
    /// The last that the executor was asked to take part in.
    pub savepoint: Option<SavepointId>,
    /// Ties those to the executor's key, by a secret that only the servers share.
    pub seal: [u8; 32],
}

impl Pass {
    pub fn covers(&self, key: ImageKey) -> bool {
        match key {
            ImageKey::Image { attempt, .. } => self.attempt == attempt,
            ImageKey::Saved { savepoint, .. } => self.savepoint == Some(savepoint),
        }
    }
}

pub type Secret = [u8; 16];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Admission {
    /// From a guest. The same key again gets the same answer, so that it can be repeated.
    Apply { token: Secret, public_key: [u8; 32], name: String },
    /// PEM texts, and for a server the secret behind passes.
    Granted { authority: String, certificate: String, pass_key: Option<[u8; 32]> },
    /// To anyone: the link is of no use, and another would be none.
    Refused(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Invitation {
    pub role: Role,
    pub lasts_ms: u64,
    pub is_reusable: bool,
    /// For a client: whose jobs it has. Without one, each that joins is a user of its own.
    pub user: Option<String>,
    pub is_admin: bool,
}

impl Invitation {
    /// For one member, with no rights beyond its role's.
    pub fn new(role: Role, lasts_ms: u64) -> Self {
        Self { role, lasts_ms, is_reusable: false, user: None, is_admin: false }
    }
}

/// A token or a key, as `cmde members --json` prints it. Scripts depend on these field names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    pub id: String,
    pub role: Role,
    /// A client's user, or another member's host.
    pub name: Option<String>,
    pub admin: bool,
    pub state: Standing,
    pub created_ms: u64,
    /// For a token, like the next.
    pub expires_ms: Option<u64>,
    pub reusable: bool,
    /// For a key, the token that it joined with.
    pub token: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    Valid,
    Used,
    Expired,
    Revoked,
}

/// Which jobs an executor can take at all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Abilities {
    /// Set if it confines its jobs: the directories of its host in which they may work.
    pub shared: Option<Vec<OsString>>,
    pub has_apptainer: bool,
    #[serde(default)]
    pub devices: Vec<crate::devices::Device>,
}
