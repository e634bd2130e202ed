//! Joins the state machine to the network, the clock and the database.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use cmde_protocol::channel::{self, Entry, RequestBody, Source};
use cmde_protocol::control::{Join, Report};
use cmde_protocol::{Address, Frame, Incarnation, LinkId, Message, Role, client};
use cmde_transport::{Credentials, Event, Hub, Keys, Listener, Member, Network, Servers};
use tokio::time::Instant;

use crate::database::Database;
use crate::machine::{Dispatcher, Send};

/// Events that may share one transaction.
const BATCH_EVENTS: usize = 256;

pub struct Config {
    pub directory: PathBuf,
    /// Where to listen for QUIC. Once given, it is remembered.
    pub quic: Option<SocketAddr>,
    /// Whether components on this host may use Unix sockets. Remembered from the first start.
    pub unix: bool,
    pub allows_chaos: bool,
    pub sync: bool,
}

struct Shell {
    hub: Hub,
    machine: Dispatcher,
    database: Database,
    channel_memories: Servers,
    roles: HashMap<LinkId, Role>,
}

pub async fn serve(config: Config) -> Result<Infallible> {
    let path = config.directory.join("state.db");
    let opened =
        Database::open(&path, config.sync).and_then(|database| Ok((database.load()?, database)));
    let (stored, database) =
        opened.with_context(|| format!("cannot use the state in {}", path.display()))?;
    let (network, listener) = listen(&config)?;
    let own = Join {
        role: Role::Dispatcher,
        instance: cmde_transport::random(),
        host: Member::host_name(),
        pid: std::process::id(),
        address: listener.address.clone(),
        slots: 0,
        lives: Vec::new(),
    };
    // The calendar at the start, and a steady clock from there.
    let (began, began_ms) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64);
    let machine = Dispatcher::new(stored, own, config.allows_chaos, began_ms);
    let mut shell = Shell {
        hub: Hub::new(network, Some(listener)),
        machine,
        database,
        channel_memories: Servers::default(),
        roles: HashMap::new(),
    };
    loop {
        shell.act().with_context(|| format!("cannot write the state in {}", path.display()))?;
        let wake_at = began + Duration::from_millis(shell.machine.wake_at_ms() - began_ms);
        let mut event = tokio::time::timeout_at(wake_at, shell.hub.next()).await.ok();
        shell.machine.handle_time(began_ms + began.elapsed().as_millis() as u64);
        for left in (0..BATCH_EVENTS).rev() {
            let Some(next) = event.take() else { break };
            shell.handle(next);
            event = (left > 0).then(|| shell.hub.try_next()).flatten();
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
            quic: None,
        };
        all.push(if has_run {
            Credentials::load(directory, role)?
        } else {
            Credentials::new(role, fresh, None)
        });
    }
    let mut address = all[0].dispatcher.clone();
    if let Some(wanted) = config.quic {
        address.quic = address
            .quic
            .filter(|known| wanted.port() == 0 && known.ip() == wanted.ip())
            .or(Some(wanted));
    }
    if address.quic.is_some() && all[0].keys.is_none() {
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
                self.roles.remove(&link);
                self.machine.handle_link_down(link);
            }
            Event::Frame(link, Frame { message, payload }) => {
                let may_be = |role| self.roles.get(&link).is_none_or(|proven| *proven == role);
                match message {
                    Message::Report(Report::Join(join)) if !may_be(join.role) => {
                        self.hub.reset(link)
                    }
                    Message::Report(report) => self.machine.handle_report(link, report),
                    Message::ClientRequest(request) if may_be(Role::Client) => {
                        self.machine.handle_request(link, request, payload)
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

    fn act(&mut self) -> Result<()> {
        let ready = self.machine.ready();
        self.database.apply(ready.changes)?;
        self.channel_memories.keep(&mut self.hub, self.machine.rings());
        for send in ready.sends {
            match send {
                Send::Link(link, frame) => self.hub.send(link, frame),
                Send::ChannelMemory(server, frame) => {
                    self.channel_memories.send(&mut self.hub, server, frame)
                }
                Send::Close(link) => self.hub.reset(link),
                Send::Update { link, job, output, mut update } => {
                    (update.output, update.next_output) =
                        self.database.output(job, output.clone())?;
                    update.exit_code =
                        update.exit_code.filter(|_| update.next_output >= output.end);
                    self.hub.send(link, client::Reply::Update(update));
                }
                Send::Input { server, channel, job, pieces } => {
                    for piece in pieces {
                        // It is gone if the job has just ended.
                        let Some(run) = self.database.input(job, piece)? else { break };
                        let body = RequestBody::Log(Entry::Append {
                            source: Source::Input,
                            delivered: None,
                        });
                        let request =
                            channel::Request { channel, incarnation: Incarnation(0), body };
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
