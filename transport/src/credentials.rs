//! The certificates of a cluster, and the file that gives one role its share of them.

use std::io::Write;
use std::path::{Path, PathBuf};

use cmde_protocol::{Address, Role};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use serde::{Deserialize, Serialize};

use crate::Error;

const FORMAT: &str = "cmde-credentials";
const VERSION: u32 = 1;

/// PEM texts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Keys {
    pub(crate) authority: String,
    pub(crate) certificate: String,
    pub(crate) key: String,
}

/// What a process needs to find a cluster and act in it in one role.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    format: String,
    version: u32,
    pub role: Role,
    pub dispatcher: Address,
    /// Absent in a cluster that has only Unix sockets, where the kernel vouches for the peer.
    pub keys: Option<Keys>,
}

/// The name that a role's certificate is made out to.
pub(crate) fn certified_name(role: Role) -> String {
    format!("{role}.cmde.invalid")
}

impl Keys {
    /// Makes a new authority and, from it, keys for each of [`Role::ALL`].
    pub fn generate() -> Result<Vec<Keys>, Error> {
        let generate = || -> Result<Vec<Keys>, rcgen::Error> {
            let authority_key = KeyPair::generate()?;
            let mut parameters = CertificateParams::default();
            parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            parameters.distinguished_name.push(DnType::CommonName, "cmde cluster");
            let authority = parameters.self_signed(&authority_key)?.pem();
            let issuer = Issuer::new(parameters, authority_key);
            let issue = |role| {
                let key = KeyPair::generate()?;
                let certificate =
                    CertificateParams::new([certified_name(role)])?.signed_by(&key, &issuer)?;
                Ok(Keys {
                    authority: authority.clone(),
                    certificate: certificate.pem(),
                    key: key.serialize_pem(),
                })
            };
            Role::ALL.into_iter().map(issue).collect()
        };
        generate().map_err(|error| Error::Secure(error.to_string()))
    }
}

impl Credentials {
    pub fn new(role: Role, dispatcher: Address, keys: Option<Keys>) -> Self {
        Self { format: FORMAT.into(), version: VERSION, role, dispatcher, keys }
    }

    /// Where a dispatcher with this state directory puts a role's credentials.
    pub fn path_in(state: &Path, role: Role) -> PathBuf {
        state.join("credentials").join(format!("{role}.json"))
    }

    /// Reads a role's credentials from a file, or from a dispatcher's state directory.
    pub fn load(cluster: &Path, role: Role) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Heading {
            format: String,
            version: u32,
        }

        let path = if cluster.is_dir() { Self::path_in(cluster, role) } else { cluster.to_owned() };
        let refuse = |cause: String| Error::Credentials { path: path.clone(), cause };
        let unreadable =
            |error| refuse(format!("{error}; copy the file again from the dispatcher"));
        let text = std::fs::read_to_string(&path).map_err(|error| refuse(error.to_string()))?;
        let text = text.trim_start_matches('\u{feff}');
        let heading: Heading = serde_json::from_str(text).map_err(unreadable)?;
        if (heading.format.as_str(), heading.version) != (FORMAT, VERSION) {
            let Heading { format, version } = heading;
            return Err(refuse(format!(
                "they are {format} {version}, and this cmde reads {FORMAT} {VERSION}"
            )));
        }
        let credentials: Self = serde_json::from_str(text).map_err(unreadable)?;
        if credentials.role != role {
            return Err(refuse(format!(
                "they are for the role {}; use {role}.json",
                credentials.role
            )));
        }
        Ok(credentials)
    }

    /// Writes the file whole, readable by its owner alone.
    pub fn store(&self, state: &Path) -> Result<(), Error> {
        let path = Self::path_in(state, self.role);
        let directory = path.parent().expect("the path has two parts");
        std::fs::create_dir_all(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(&serde_json::to_vec_pretty(self).map_err(std::io::Error::from)?)?;
        if self.keys.is_some() {
            file.as_file().sync_all()?;
        }
        file.persist(path).map_err(|error| error.error)?;
        Ok(())
    }
}
