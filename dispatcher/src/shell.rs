//! Joins the state machine to the network, the clock and the database.

use std::collections::{HashMap, HashSet, VecDeque};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use cmde_protocol::channel::{self, Entry, RequestBody, Source};
use cmde_protocol::control::{Join, Order, Report};
use cmde_protocol::step::Answer;
use cmde_protocol::{
    Address, Frame, Incarnation, LinkId, Message, Role, Transport, client, depot, pool,
};
use cmde_transport::{Credentials, Event, Hub, Keys, Listener, Member, Network, Servers};
use tokio::time::Instant;

use crate::database::{Database, Leases, is_out_of_room};
use crate::machine::{Change, Dispatcher, Send, Settings};
use crate::requests;

/// Events that may share one transaction.
const BATCH_EVENTS: usize = 256;
const SWEEP_PERIOD: Duration = Duration::from_secs(1);
const FULL_DISK_RETRY: Duration = Duration::from_millis(250);
/// Events that are set aside while the disk is full. Beyond them, links are not read.
const BACKLOG_EVENTS: usize = 10_000;

pub struct Config {
    pub directory: PathBuf,
    /// Where and how to listen for other hosts. Once given, each is remembered.
    pub ip: Option<SocketAddr>,
    pub transport: Option<Transport>,
    /// Whether components on this host may use Unix sockets. Remembered from the first start.
    pub unix: bool,
    pub settings: Settings,
    pub sync: bool,
}

struct Shell {
    hub: Hub,
    machine: Dispatcher,
    database: Database,
    channel_memories: Servers,
    roles: HashMap<LinkId, Role>,
    backlog: VecDeque<Event>,
    leases: Leases,
    /// Of links that have gone. They are given up only when what came on those has been stored.
    lapsed_leases: Vec<LinkId>,
}

pub async fn serve(config: Config) -> Result<Infallible> {
    let path = config.directory.join("state.db");
    let opened =
        Database::open(&path, config.sync).and_then(|database| Ok((database.load()?, database)));
    let (stored, database) =
        opened.with_context(|| format!("cannot use the state in {}", path.display()))?;
    let (network, listener) = listen(&config)?;
    let own = Join {
        cpu: Default::default(),
        role: Role::Dispatcher,
        instance: cmde_transport::random(),
        home: 0,
        host: Member::host_name(),
        pid: std::process::id(),
        address: listener.address.clone(),
        slots: 0,
        memory_bytes: 0,
        labels: Vec::new(),
        lives: Vec::new(),
    };
    // The calendar at the start, and a steady clock from there.
    let (began, began_ms) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64);
    let machine = Dispatcher::new(stored, own, config.settings, began_ms);
    let mut shell = Shell {
        hub: Hub::new(network, Some(listener)),
        machine,
        database,
        channel_memories: Servers::default(),
        roles: HashMap::new(),
        backlog: VecDeque::new(),
        leases: Leases::new(),
        lapsed_leases: Vec::new(),
    };
    shell.sweep(true);
    let mut swept_at = began;
    loop {
        if swept_at.elapsed() > SWEEP_PERIOD {
            swept_at = Instant::now();
            pool::sweep();
        }
        shell
            .act()
            .await
            .with_context(|| format!("cannot write the state in {}", path.display()))?;
        let wake_at = began + Duration::from_millis(shell.machine.wake_at_ms() - began_ms);
        let mut event = match shell.backlog.pop_front() {
            None => tokio::time::timeout_at(wake_at, shell.hub.next()).await.ok(),
            set_aside => set_aside,
        };
        shell.machine.handle_time(began_ms + began.elapsed().as_millis() as u64);
        for left in (0..BATCH_EVENTS).rev() {
            let Some(next) = event.take() else { break };
            shell.handle(next);
            event = (left > 0)
                .then(|| shell.backlog.pop_front().or_else(|| shell.hub.try_next()))
                .flatten();
        }
    }
}

/// Listens where the last dispatcher did, so that its members find this one, and writes each
/// role's credentials.
fn listen(config: &Config) -> Result<(Network, Listener)> {
    let directory = &config.directory;
    let has_run = Credentials::path_in(directory, Role::Dispatcher).exists();
    let mut all = Vec::new();
    for role in Role::ALL {
        let fresh = Address {
            unix: config.unix.then(|| Listener::fresh_name(Role::Dispatcher)),
            ..Address::default()
        };
        all.push(if has_run {
            Credentials::load(directory, role)?
        } else {
            Credentials::new(role, fresh, None)
        });
    }
    let mut address = all[0].dispatcher.clone();
    address.transport = config.transport.unwrap_or(address.transport);
    if let Some(wanted) = config.ip {
        address.ip = address
            .ip
            .filter(|known| wanted.port() == 0 && known.ip() == wanted.ip())
            .or(Some(wanted));
    }
    if address.ip.is_some() && all[0].keys.is_none() {
        all.iter_mut()
            .zip(Keys::generate()?)
            .for_each(|(credentials, keys)| credentials.keys = Some(keys));
    }
    let network = Network::new(all[0].keys.clone());
    let listener =
        network.listen(address).context("cannot listen: is another program using the address?")?;
    // The dispatcher's own goes last, since it stands for all of them.
    for mut credentials in all.into_iter().rev() {
        credentials.dispatcher = listener.address.clone();
        credentials.store(directory)?;
    }
    Ok((network, listener))
}

impl Shell {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Up(link, role) => match self.channel_memories.behind(link) {
                Some(server) => self.machine.handle_channel_memory_connected(server),
                None => self.roles.extend(role.map(|role| (link, role))),
            },
            Event::Down(link) => {
                let is_local = self.roles.remove(&link).is_none();
                self.lapsed_leases.push(link);
                self.machine.handle_link_down(link, is_local);
            }
            Event::Frame(link, Frame { message, payload }) => {
                let may_be = |role| self.roles.get(&link).is_none_or(|proven| *proven == role);
                match message {
                    Message::Report(Report::Join(join)) if !may_be(join.role) => {
                        self.hub.reset(link)
                    }
                    Message::Report(report) => self.machine.handle_report(link, report),
                    Message::ClientRequest(request) if may_be(Role::Client) => {
                        match requests::prepare(&self.database, &mut self.machine, &request) {
                            Some(reply) => self.hub.send(link, reply),
                            None => self.machine.handle_request(link, request, payload),
                        }
                    }
                    Message::DepotRequest(request)
                        if may_be(Role::Executor)
                            || (may_be(Role::Client)
                                && !matches!(request, depot::Request::Deliver(..))) =>
                    {
                        let asked = (link, request, payload);
                        let reply =
                            self.database.answer_depot(asked, &mut self.leases, &self.machine);
                        let failed =
                            |error: anyhow::Error| depot::Reply::Failed(error.to_string()).into();
                        self.hub.send(link, reply.unwrap_or_else(failed));
                    }
                    Message::ChannelReply(reply)
                        if self.channel_memories.behind(link).is_some() =>
                    {
                        self.machine.handle_channel_reply(reply, payload);
                    }
                    _ => self.hub.reset(link),
                }
            }
        }
    }

    /// While the disk is full nothing is decided, as if this process were frozen. Ranks go on.
    async fn store(&mut self, changes: &[Change], mut untold: Vec<LinkId>) -> Result<()> {
        let mut has_warned = false;
        loop {
            let notice = match self.database.apply(changes) {
                Err(error) if is_out_of_room(&error) => format!(
                    "the dispatcher cannot write its state: {error}; ranks run on, and it goes on when there is room on its disk"
                ),
                outcome => return outcome,
            };
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("{notice}");
            }
            let retry_at = Instant::now() + FULL_DISK_RETRY;
            loop {
                untold
                    .drain(..)
                    .for_each(|link| self.hub.send(link, client::Reply::Notice(notice.clone())));
                let event = tokio::select! {
                    () = tokio::time::sleep_until(retry_at) => break,
                    event = self.hub.next(), if self.backlog.len() < BACKLOG_EVENTS => event,
                };
                match &event {
                    Event::Frame(
                        _,
                        Frame { message: Message::Report(Report::Heartbeat(_)), .. },
                    ) => {
                        continue;
                    }
                    Event::Frame(link, Frame { message: Message::ClientRequest(_), .. }) => {
                        untold.push(*link)
                    }
                    _ => {}
                }
                self.backlog.push_back(event);
            }
        }
    }

    /// What cannot be freed now only takes room, until the next full sweep.
    fn sweep(&mut self, is_full: bool) {
        let lapsed = self.lapsed_leases.drain(..).filter_map(|link| self.leases.remove(&link));
        let lapsed = HashSet::from_iter(lapsed.flatten());
        if (is_full || !lapsed.is_empty())
            && let Err(error) = self.database.sweep((!is_full).then_some(lapsed), &self.leases)
        {
            tracing::warn!("cannot free files in the depot: {error}");
        }
    }

    async fn act(&mut self) -> Result<()> {
        let followers = self.machine.followers().collect();
        let ready = self.machine.ready();
        self.store(&ready.changes, followers).await?;
        self.sweep(ready.changes.iter().any(|change| matches!(change, Change::Purge(_))));
        self.channel_memories.keep(&mut self.hub, self.machine.rings());
        for send in ready.sends {
            match send {
                Send::Link(link, frame) => self.hub.send(link, frame),
                Send::ChannelMemory(server, frame) => {
                    self.channel_memories.send(&mut self.hub, server, frame)
                }
                Send::Close(link) => self.hub.reset(link),
                Send::Update { link, job, output, mut update, step } => {
                    (update.output, update.next_output) =
                        self.database.output(job, output.clone())?;
                    update.exit_code =
                        update.exit_code.filter(|_| update.next_output >= output.end);
                    match step {
                        None => self.hub.send(link, client::Reply::Update(update)),
                        Some((life, ticket, serial)) => {
                            let answer = Answer { ticket, serial, outcome: Ok(update) };
                            self.hub.send(link, Order::Step(life, Box::new(answer)))
                        }
                    }
                }
                Send::Page { link, output, mut page } => {
                    (page.output, page.next_offset) =
                        self.database.output(page.job, output.clone())?;
                    page.is_last &= page.next_offset >= output.end;
                    self.hub.send(link, Order::Transcribe(page));
                }
                Send::Input { server, channel, term, job, pieces } => {
                    for piece in pieces {
                        // It is gone if the job has just ended.
                        let Some(run) = self.database.input(job, piece)? else { break };
                        let body = RequestBody::Log(Entry::Append {
                            source: Source::Input,
                            delivered: None,
                        });
                        let request =
                            channel::Request { channel, term, incarnation: Incarnation(0), body };
                        self.channel_memories.send(
                            &mut self.hub,
                            server,
                            Frame::carrying(request, run),
                        );
                    }
                }
            }
        }
        Ok(())
    }
}
