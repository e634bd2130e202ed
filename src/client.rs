//! A link to the dispatcher, for the commands that ask things of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use cmde_parcel::Depot;
use cmde_protocol::access::{Admission, Invitation};
use cmde_protocol::client::{Follow, ListedImage, Reply, Request, Update};
use cmde_protocol::control::Stores;
use cmde_protocol::job::{JobSpec, USUAL_SCRATCH};
use cmde_protocol::status::{ComponentStatus, HistoryEntry, JobState, JobStatus, Status};
use cmde_protocol::timeline::Moment;
use cmde_protocol::{Address, Frame, JobId, LinkId, Message, Role};
use cmde_transport::{Credentials, Event, Hub, Network};
use tokio::time::Instant;

use crate::home;
use crate::job::JOURNALS;
use crate::outcome::{say, usage};

/// How long the dispatcher may take over an answer that needs no waiting.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long it may be away. Ranks work on meanwhile, and an attached job would be lost with us.
const ABSENCE: Duration = Duration::from_secs(24 * 3600);
/// A shorter absence goes unsaid.
const SHORT_ABSENCE: Duration = Duration::from_secs(3);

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

/// The arguments of a command that does one thing to one job.
#[derive(Args)]
pub struct OneJob {
    pub id: JobId,
    #[command(flatten)]
    pub cluster: ClusterOption,
}

pub struct Client {
    hub: Hub,
    pub network: Network,
    dispatcher: Address,
    /// The cluster's directory, if no executor can join that would not see it.
    local_directory: Option<PathBuf>,
    /// Its user has come by `cmde login`, and so most likely from another machine.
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

    /// For questions beside one that waits.
    pub fn another(&self) -> impl Future<Output = Result<Self>> + use<> {
        Self::link_to(self.network.clone(), self.dispatcher.clone())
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
                Event::Frame(
                    _,
                    Frame {
                        message:
                            Message::ClientReply(Reply::Refused(reason))
                            | Message::Admission(Admission::Refused(reason)),
                        ..
                    },
                ) => return Err(usage(reason)),
                Event::Frame(
                    _,
                    Frame { message: Message::ClientReply(Reply::Failed(reason)), .. },
                ) => bail!(reason),
                Event::Frame(
                    _,
                    Frame { message: Message::ClientReply(Reply::Notice(notice)), .. },
                ) => {
                    if self.last_notice != notice {
                        self.tell(&notice);
                        self.last_notice = notice;
                    }
                }
                Event::Frame(_, Frame { message: Message::ClientReply(reply), .. }) => {
                    return Ok(Heard::Reply(reply));
                }
                Event::Frame(..) => bail!("the dispatcher gave a strange answer"),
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

    /// It waits out a dispatcher that is away, since that may have stored the job.
    pub async fn submit(&mut self, mut spec: JobSpec) -> Result<JobId> {
        let base =
            self.local_directory.as_deref().unwrap_or(spec.directory.as_ref()).join(JOURNALS);
        spec.journal = spec.journal.map(|journal| base.join(journal).into());
        let scratch = Path::new(&spec.scratch).parent();
        spec.roams = self.local_directory.is_none()
            && USUAL_SCRATCH.iter().any(|usual| scratch == Some(usual.as_ref()));
        let request = Request::Submit { spec: Box::new(spec), ticket: cmde_transport::random() };
        self.call_patiently(
            request,
            |reply| if let Reply::Submitted(id) = reply { Some(id) } else { None },
        )
        .await
    }

    pub async fn status(&mut self, job: Option<JobId>) -> Result<Status> {
        self.call(Request::Status(job), |reply| {
            if let Reply::Status(status) = reply { Some(status) } else { None }
        })
        .await
    }

    pub async fn images(&mut self, job: Option<JobId>) -> Result<(Vec<ListedImage>, Stores)> {
        self.call(Request::Images(job), |reply| {
            if let Reply::Images(images, stores) = reply { Some((images, stores)) } else { None }
        })
        .await
    }

    pub async fn job(&mut self, id: JobId) -> Result<JobStatus> {
        let jobs = self.status(Some(id)).await?.jobs;
        jobs.into_iter().next().context("the dispatcher gave a strange answer")
    }

    pub async fn components(&mut self) -> Result<Vec<ComponentStatus>> {
        self.call(Request::Components, |reply| {
            if let Reply::Status(status) = reply { Some(status.components) } else { None }
        })
        .await
    }

    /// For a task, its array's.
    pub async fn spec(&mut self, id: JobId) -> Result<JobSpec> {
        self.call(
            Request::Spec(id),
            |reply| if let Reply::Spec(spec) = reply { Some(*spec) } else { None },
        )
        .await
    }

    /// Of all jobs, or of one and its tasks.
    pub async fn history(&mut self, of: Option<JobId>) -> Result<Vec<HistoryEntry>> {
        let (mut entries, mut after) = (Vec::new(), None);
        loop {
            let pick = |reply| if let Reply::History(page) = reply { Some(page) } else { None };
            let page = self.call(Request::History { of, after }, pick).await?;
            let Some((last, _)) = page.last() else { return Ok(entries) };
            after = Some(*last);
            entries.extend(page.into_iter().map(|(_, entry)| entry));
        }
    }

    /// Those of an array's tasks that have begun or been cancelled.
    pub async fn tasks(&mut self, array: JobId) -> Result<BTreeMap<u32, JobState>> {
        let mut tasks = BTreeMap::new();
        loop {
            let from = tasks.last_key_value().map_or(0, |(last, _)| last + 1);
            let pick = |reply| if let Reply::Tasks(page) = reply { Some(page) } else { None };
            match self.call(Request::Tasks { array, from }, pick).await? {
                page if page.is_empty() => return Ok(tasks),
                page => tasks.extend(page),
            }
        }
    }

    /// Adds the job's moments that come after those which are `known`.
    pub async fn extend_timeline(
        &mut self,
        job: JobId,
        known: &mut Vec<(u64, Moment)>,
    ) -> Result<()> {
        loop {
            let from = known.last().map_or(0, |(last, _)| last + 1);
            let pick = |reply| if let Reply::Timeline(page) = reply { Some(page) } else { None };
            match self.call(Request::Timeline { job, from }, pick).await? {
                page if page.is_empty() => return Ok(()),
                page => known.extend(page),
            }
        }
    }

    /// Returns the token's id, and its text.
    pub async fn invite(&mut self, invitation: Invitation) -> Result<(String, String)> {
        let pick =
            |reply| if let Reply::Token { id, text } = reply { Some((id, text)) } else { None };
        self.call(Request::Invite(invitation), pick).await
    }

    pub async fn depot(&self) -> Result<Depot> {
        let mut depot = Depot::connect(&self.network, &self.dispatcher).await?;
        depot.watcher = crate::progress::show_transfer;
        Ok(depot)
    }

    /// What is stored of a job's output from this offset on, or the start of that.
    pub async fn output(&mut self, job: JobId, from: u64) -> Result<Update> {
        let follow =
            Follow { job, output: Some(from), event: u64::MAX, input_wanted: None, wait: false };
        self.call(Request::Follow(follow), |reply| {
            if let Reply::Update(update) = reply { Some(update) } else { None }
        })
        .await
    }

    /// Returns when the dispatcher has done it.
    pub async fn command(&mut self, request: Request) -> Result<()> {
        self.call_patiently(request, |reply| (reply == Reply::Done).then_some(())).await
    }
}
