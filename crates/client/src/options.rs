//! How a command is told its cluster.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use cmde_protocol::{JobId, Role};
use cmde_transport::Credentials;

use super::Client;
use crate::home;
use crate::outcome::usage;

#[derive(Args)]
pub struct ClusterOption {
    /// A local cluster's directory, or a credentials file [default, but for `run`: that of `cmde login`]
    #[arg(long, env = "CMDE_CLUSTER", value_name = "PATH")]
    cluster: Option<std::ffi::OsString>,
}

impl ClusterOption {
    /// An empty variable counts as unset.
    pub fn path(&self) -> Option<PathBuf> {
        self.cluster.as_ref().filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    /// Makes a relative path one from `directory`, which is about to be left.
    pub fn pin_to(&mut self, directory: &Path) {
        self.cluster = self.path().map(|path| directory.join(path).into());
    }

    pub fn path_or_login(&self) -> Option<PathBuf> {
        let login = || {
            Some(Credentials::path_in(&home::login()?, Role::Client)).filter(|path| path.exists())
        };
        self.path().or_else(login)
    }

    pub async fn connect(&self) -> Result<Client> {
        let cause = "no cluster is named: give --cluster or set CMDE_CLUSTER, after `cmde local start DIR`; or use `cmde login TOKEN`";
        Client::connect(&self.path_or_login().ok_or_else(|| usage(cause))?).await
    }
}

// The arguments of a command on one job. A doc comment would replace that command's summary.
#[derive(Args)]
pub struct OneJob {
    pub id: JobId,
    #[command(flatten)]
    pub cluster: ClusterOption,
}
