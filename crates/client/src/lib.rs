//! A client of the dispatcher: the link and its requests, following a job, fetching its files, and
//! the terminal that shows all this.

pub mod fetch;
pub mod follow;
pub mod home;
pub mod input;
mod options;
pub mod outcome;
pub mod printing;
pub mod progress;
mod requests;
pub mod signals;
pub mod srun;
pub mod summary;
pub mod table;
pub mod text;
pub mod token;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cmde_protocol::access::Admission;
use cmde_protocol::client::{Reply, Request};
use cmde_protocol::{Address, Frame, LinkId, Message, Role};
use cmde_transport::{Credentials, Event, Hub, Network};
pub use options::{ClusterOption, OneJob};
pub use requests::JOURNALS;
use tokio::time::Instant;

use crate::outcome::{say, usage};

/// How long the dispatcher may take over an answer that needs no waiting.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long the dispatcher may be away. Ranks work on, and an attached job would be lost with its client.
const ABSENCE: Duration = Duration::from_secs(24 * 3600);
/// The user is not told of a shorter absence.
const SHORT_ABSENCE: Duration = Duration::from_secs(3);

pub struct Client {
    hub: Hub,
    pub network: Network,
    dispatcher: Address,
    /// The cluster's directory, if no executor can join that would not see it.
    local_directory: Option<PathBuf>,
    /// The credentials are from `cmde login`, so the cluster is most likely on another machine.
    pub has_logged_in: bool,
    link: LinkId,
    /// Since when the link has been down.
    down_since: Option<Instant>,
    has_told_of_absence: bool,
    last_notice: String,
    is_quiet: bool,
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
        let is_local = cluster.is_dir() && credentials.dispatcher.ip.is_none();
        let linked = Self::link_to(Network::new(credentials.keys), credentials.dispatcher).await;
        let client = linked.with_context(|| {
            format!(
                "cannot reach the dispatcher of {} (`cmde local start` starts a local one again)",
                cluster.display()
            )
        })?;
        Ok(Self {
            local_directory: is_local.then(|| cluster.canonicalize()).transpose()?,
            has_logged_in: home::login()
                .is_some_and(|login| cluster == Credentials::path_in(&login, Role::Client)),
            is_quiet: false,
            ..client
        })
    }

    async fn link_to(network: Network, dispatcher: Address) -> Result<Self> {
        let mut hub = Hub::new(network.clone(), None);
        let link = hub.connect(dispatcher.clone(), Role::Dispatcher).await?;
        Self::over(hub, link, network, dispatcher).await
    }

    async fn over(hub: Hub, link: LinkId, network: Network, dispatcher: Address) -> Result<Self> {
        let mut client = Self {
            hub,
            network,
            dispatcher,
            local_directory: None,
            has_logged_in: false,
            link,
            down_since: None,
            has_told_of_absence: false,
            last_notice: String::new(),
            is_quiet: true,
        };
        client.hear().await?;
        Ok(client)
    }

    /// Opens a second link, for requests while this link waits for an answer.
    pub fn another(&self) -> impl Future<Output = Result<Self>> + use<> {
        Self::link_to(self.network.clone(), self.dispatcher.clone())
    }

    /// As [`Self::another`], but waits for a dispatcher that is away.
    pub async fn another_in_time(&self) -> Result<Self> {
        let mut hub = Hub::new(self.network.clone(), None);
        let link = hub.dial(self.dispatcher.clone(), Role::Dispatcher);
        Self::over(hub, link, self.network.clone(), self.dispatcher.clone()).await
    }

    /// Opens a link at each call.
    pub fn links(&self) -> impl AsyncFn() -> Result<Self> + use<> {
        let (network, dispatcher) = (self.network.clone(), self.dispatcher.clone());
        async move || Self::link_to(network.clone(), dispatcher.clone()).await
    }

    fn tell(&self, words: &str) {
        if !self.is_quiet {
            say(words);
        }
    }

    pub fn send(&mut self, frame: impl Into<Frame>) {
        self.hub.send(self.link, frame);
    }

    /// Cancel-safe.
    pub async fn hear(&mut self) -> Result<Heard> {
        loop {
            let event = match self.down_since {
                None => self.hub.next().await,
                Some(since) => {
                    let patience = if self.has_told_of_absence { ABSENCE } else { SHORT_ABSENCE };
                    match tokio::time::timeout_at(since + patience, self.hub.next()).await {
                        Ok(event) => event,
                        Err(_) if self.has_told_of_absence => {
                            bail!("the dispatcher has gone: start it again")
                        }
                        Err(_) => {
                            self.tell(
                                "the dispatcher is away; ranks run on, and this waits until it is started again",
                            );
                            self.has_told_of_absence = true;
                            continue;
                        }
                    }
                }
            };
            match event {
                Event::Down(_) => self.down_since = self.down_since.or(Some(Instant::now())),
                Event::Up(..) => {
                    (self.down_since, self.has_told_of_absence) = (None, false);
                    return Ok(Heard::Reconnected);
                }
                Event::Frame(_, frame) => match frame.message {
                    Message::Admission(Admission::Refused(reason)) => return Err(usage(reason)),
                    Message::ClientReply(Reply::Refused(refusal)) => return Err(usage(refusal)),
                    Message::ClientReply(Reply::Failed(reason)) => bail!(reason),
                    Message::ClientReply(Reply::Notice(notice)) => {
                        (self.last_notice != notice).then(|| self.tell(&notice));
                        self.last_notice = notice;
                    }
                    Message::ClientReply(reply) => return Ok(Heard::Reply(reply)),
                    _ => bail!("the dispatcher gave a strange answer"),
                },
            }
        }
    }

    /// Returns what `pick` makes of the first answer that it takes. Every request may be repeated.
    async fn call_patiently<T>(
        &mut self,
        request: Request,
        pick: impl Fn(Reply) -> Option<T>,
    ) -> Result<T> {
        self.send(request.clone());
        loop {
            match self.hear().await? {
                Heard::Reply(reply) => {
                    if let Some(answer) = pick(reply) {
                        return Ok(answer);
                    }
                }
                Heard::Reconnected => self.send(request.clone()),
            }
        }
    }

    pub async fn call<T>(
        &mut self,
        request: Request,
        pick: impl Fn(Reply) -> Option<T>,
    ) -> Result<T> {
        let answer = tokio::time::timeout(PATIENCE, self.call_patiently(request, pick)).await;
        answer.ok().context("the dispatcher does not answer")?
    }
}
