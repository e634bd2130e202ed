//! A link to the dispatcher, for the commands that ask things of it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use cmde_protocol::client::{Reply, Request};
use cmde_protocol::job::JobSpec;
use cmde_protocol::status::{JobStatus, Status};
use cmde_protocol::{Frame, JobId, LinkId, Message, Role};
use cmde_transport::{Credentials, Event, Hub, Network};
use tokio::time::Instant;

use crate::outcome::usage;

/// How long the dispatcher may be away, or take over an answer.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct ClusterOption {
    /// A local cluster's directory, or a credentials file
    #[arg(long, env = "CMDE_CLUSTER", value_name = "PATH")]
    cluster: Option<std::ffi::OsString>,
}

impl ClusterOption {
    /// An empty variable counts as unset.
    pub fn path(&self) -> Option<PathBuf> {
        self.cluster.as_ref().filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    pub fn required_path(&self) -> Result<PathBuf> {
        self.path().ok_or_else(|| usage("no cluster is named: give --cluster or set CMDE_CLUSTER, after `cmde local start DIR`"))
    }

    pub async fn connect(&self) -> Result<Client> {
        Client::connect(&self.required_path()?).await
    }
}

pub fn job_id(text: &str) -> Result<JobId, &'static str> {
    text.trim()
        .parse()
        .map(JobId)
        .map_err(|_| "a job's id is the number that `cmde submit` printed")
}

pub struct Client {
    hub: Hub,
    link: LinkId,
    /// Since when the link has been down.
    down_since: Option<Instant>,
}

pub enum Heard {
    Reply(Reply),
    /// The link broke and is up again. What was sent before may be lost.
    Reconnected,
}

impl Client {
    pub async fn connect(cluster: &Path) -> Result<Self> {
        let credentials = Credentials::load(cluster, Role::Client)
            .map_err(|error| usage(format!("{} is not a cluster: {error}", cluster.display())))?;
        let mut hub = Hub::new(Network::new(credentials.keys), None);
        let link = hub.connect(credentials.dispatcher, Role::Dispatcher).await;
        let link = link.with_context(|| {
            format!(
                "cannot reach the dispatcher of {} (`cmde local start` starts a local one again)",
                cluster.display()
            )
        })?;
        let mut client = Self { hub, link, down_since: None };
        client.hear().await?;
        Ok(client)
    }

    pub fn send(&mut self, frame: impl Into<Frame>) {
        self.hub.send(self.link, frame);
    }

    /// Cancel-safe.
    pub async fn hear(&mut self) -> Result<Heard> {
        loop {
            let event = match self.down_since {
                None => self.hub.next().await,
                Some(since) => tokio::time::timeout_at(since + PATIENCE, self.hub.next())
                    .await
                    .ok()
                    .context("the dispatcher has gone: start it again")?,
            };
            match event {
                Event::Down(_) => self.down_since = self.down_since.or(Some(Instant::now())),
                Event::Up(..) => {
                    self.down_since = None;
                    return Ok(Heard::Reconnected);
                }
                Event::Frame(
                    _,
                    Frame { message: Message::ClientReply(Reply::Refused(reason)), .. },
                ) => return Err(usage(reason)),
                Event::Frame(_, Frame { message: Message::ClientReply(reply), .. }) => {
                    return Ok(Heard::Reply(reply));
                }
                Event::Frame(..) => bail!("the dispatcher gave a strange answer"),
            }
        }
    }

    /// Returns what `pick` makes of the first answer that it takes.
    async fn call<T>(&mut self, request: Request, pick: impl Fn(Reply) -> Option<T>) -> Result<T> {
        self.send(request.clone());
        loop {
            match tokio::time::timeout(PATIENCE, self.hear())
                .await
                .ok()
                .context("the dispatcher does not answer")??
            {
                Heard::Reply(reply) => {
                    if let Some(answer) = pick(reply) {
                        return Ok(answer);
                    }
                }
                Heard::Reconnected if matches!(request, Request::Submit(_)) => {
                    bail!(
                        "the link to the dispatcher broke: see with `cmde status` whether it has the job"
                    )
                }
                Heard::Reconnected => self.send(request.clone()),
            }
        }
    }

    pub async fn submit(&mut self, spec: JobSpec) -> Result<JobId> {
        self.call(Request::Submit(Box::new(spec)), |reply| {
            if let Reply::Submitted(id) = reply { Some(id) } else { None }
        })
        .await
    }

    pub async fn status(&mut self, job: Option<JobId>) -> Result<Status> {
        self.call(Request::Status(job), |reply| {
            if let Reply::Status(status) = reply { Some(status) } else { None }
        })
        .await
    }

    pub async fn job(&mut self, id: JobId) -> Result<JobStatus> {
        self.status(Some(id)).await?.jobs.pop().context("the dispatcher gave a strange answer")
    }

    pub async fn cancel(&mut self, id: JobId) -> Result<()> {
        self.call(Request::Cancel(id), |reply| (reply == Reply::Cancelled).then_some(())).await
    }
}
