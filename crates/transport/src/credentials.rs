//! The file that gives a process its place in a cluster.

use std::io::Write;
use std::path::{Path, PathBuf};

use cmde_protocol::{Address, Role};
use serde::{Deserialize, Serialize};

use crate::{Error, Keys};

const FORMAT: &str = "cmde-credentials";
const VERSION: u32 = 1;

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

impl Credentials {
    pub fn new(role: Role, dispatcher: Address, keys: Option<Keys>) -> Self {
        Self { format: FORMAT.into(), version: VERSION, role, dispatcher, keys }
    }

    /// The same in all credentials of one cluster, and no secret.
    pub fn cluster_name(&self) -> String {
        let known =
            self.keys.as_ref().map(|keys| &keys.authority).or(self.dispatcher.unix.as_ref());
        blake3::hash(known.map_or(&[], String::as_bytes)).to_hex()[..16].into()
    }

    /// Where a dispatcher or a member with this state directory keeps a role's credentials.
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
        let Heading { format, version } = serde_json::from_str(text).map_err(unreadable)?;
        if (format.as_str(), version) != (FORMAT, VERSION) {
            let cause =
                format!("they are {format} {version}, and this cmde reads {FORMAT} {VERSION}");
            return Err(refuse(cause));
        }
        let credentials: Self = serde_json::from_str(text).map_err(unreadable)?;
        if credentials.role != role {
            let cause = format!("they are for the role {}; use {role}.json", credentials.role);
            return Err(refuse(cause));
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
