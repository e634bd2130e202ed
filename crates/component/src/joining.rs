//! How a component finds its cluster: with a token, with the key that one gave it, or with the
//! founder's credentials.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use cmde_client::outcome::usage;
use cmde_client::{ClusterOption, token};
use cmde_protocol::Role;
use cmde_protocol::duration::milliseconds;
use cmde_transport::{Credentials, Enrolment, Member, Network, Token};
use tokio::sync::oneshot;

/// As [`cmde_protocol::limits::DRAIN_MS`].
pub const DRAIN_DEADLINE: &str = "25s";
const SLOWEST_CREDENTIALS_POLL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Joining {
    /// From `cmde invite`; needed only the first time. Other users can see it here, and not in the variable
    #[arg(long, value_name = "TOKEN", env = token::VARIABLE, hide_env_values = true)]
    join: Option<String>,
    /// Read the token from this file
    #[arg(long, value_name = "FILE")]
    pub join_file: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterOption,
    /// After SIGTERM, the time that it has to hand over what it holds
    #[arg(long, value_name = "DURATION", value_parser = milliseconds, default_value = DRAIN_DEADLINE)]
    drain_deadline: u64,
}

pub enum Way {
    Token(Token),
    /// The component has joined before.
    Key,
    Founder(PathBuf),
}

pub struct Membership {
    credentials: Credentials,
    home: u64,
    refusal: Arc<OnceLock<String>>,
    pub drain_deadline: Duration,
}

/// Components start in any order, so this waits for a dispatcher to write the credentials.
async fn await_credentials(cluster: &Path, role: Role) -> Result<Credentials> {
    let mut pause = Duration::from_millis(1);
    while !cluster.is_file() && !Credentials::path_in(cluster, role).exists() {
        tokio::time::sleep(pause).await;
        let longer = SLOWEST_CREDENTIALS_POLL.min(pause + pause / 4);
        if std::mem::replace(&mut pause, longer) < longer && longer == SLOWEST_CREDENTIALS_POLL {
            let cluster = cluster.display();
            tracing::info!("waiting for a dispatcher to write its credentials in {cluster}");
        }
    }
    Credentials::load(cluster, role).map_err(|error| usage(error.to_string()))
}

impl Joining {
    pub fn way(&self, state: &Path, role: Role) -> Result<Way> {
        let token = token::given(self.join.as_deref(), self.join_file.as_deref(), role)?;
        match (token, self.cluster.path()) {
            (Some(token), _) => Ok(Way::Token(token)),
            // The key comes before the founder's credentials, or a stray CMDE_CLUSTER would end the confinement.
            _ if Credentials::path_in(state, role).exists() => Ok(Way::Key),
            (None, Some(cluster)) => Ok(Way::Founder(cluster)),
            _ => Err(usage(format!(
                "no cluster is named: give --join a token from `cmde invite {role}`, or --cluster a dispatcher's directory"
            ))),
        }
    }

    pub async fn enter(&self, way: Way, state: &Path, role: Role) -> Result<Membership> {
        let credentials = match way {
            Way::Token(token) => token::join(&token, state, &Member::host_name(), true).await?,
            Way::Key => await_credentials(state, role).await?,
            Way::Founder(cluster) => await_credentials(&cluster, role).await?,
        };
        let place =
            [Member::host_name().as_bytes(), state.canonicalize()?.as_os_str().as_bytes()].concat();
        let hash = blake3::hash(&place);
        let home = hash.as_bytes().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        let drain_deadline = Duration::from_millis(self.drain_deadline);
        Ok(Membership { credentials, home, refusal: Arc::default(), drain_deadline })
    }
}

impl Membership {
    /// Also returns the sender that gives the component notice.
    pub fn enrolment(
        &self,
        bytes_per_second: Option<u64>,
    ) -> (Enrolment, oneshot::Sender<Duration>) {
        let (credentials, (give_notice, notice)) = (self.credentials.clone(), oneshot::channel());
        let network = Network::new(credentials.keys.clone()).limited_to(bytes_per_second);
        let refusal = self.refusal.clone();
        (Enrolment { credentials, network, home: self.home, notice, refusal }, give_notice)
    }

    /// To be called when the component has ended.
    pub fn outcome(&self) -> Result<()> {
        self.refusal.get().map_or(Ok(()), |cause| {
            Err(usage(format!("the dispatcher refuses this component: {cause}")))
        })
    }
}
