//! Joins the state machine to the network, the clock and the database.

mod access;
mod full_disk;
mod listening;

use std::collections::{HashMap, HashSet, VecDeque};

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use cmde_protocol::access::Peer;
use cmde_protocol::channel::{self, Entry, RequestBody, Source};
use cmde_protocol::control::{Join, Order};
use cmde_protocol::limits::MIB;
use cmde_protocol::output::PageTask;
use cmde_protocol::step::Answer;
use cmde_protocol::{Frame, IncarnationNumber, LinkId, Message, Role, Transport, client, pool};
use cmde_transport::{Event, Hub, Member, Network, Servers};
use rustix::time::{ClockId, clock_gettime};
use tokio::time::Instant;

use crate::database::{Database, FILE_NAME, Leases, is_damage};
use crate::machine::{Change, Dispatcher, Send, Settings};
use crate::registry::KeyRegistry;

/// Events that may share one transaction.
const BATCH_EVENTS: usize = 256;
/// An answer to a client ends once it has this much output.
const UPDATE_BYTES: usize = MIB;
/// A page for the files of `-o` has more, since each one costs a transaction.
const PAGE_BYTES: usize = 4 * MIB;
/// Before an injected fault, for what has been sent with it to leave.
const LAST_WORDS: Duration = Duration::from_millis(5);
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

pub struct Config {
    pub directory: PathBuf,
    /// Where and how to listen for other hosts. Once given, each is remembered.
    pub ip: Option<SocketAddr>,
    pub transport: Option<Transport>,
    /// The `HOST:PORT` that they call, if that is not `ip`.
    pub name: Option<String>,
    /// Whether components on this host may use Unix sockets. Remembered from the first start.
    pub unix: bool,
    pub settings: Settings,
    pub sync: bool,
}

struct Shell {
    hub: Hub,
    machine: Dispatcher,
    own: Join,
    settings: Settings,
    database: Database,
    channel_memories: Servers,
    network: Network,
    registry: KeyRegistry,
    callers: HashMap<LinkId, Peer>,
    /// The links of servers, which are told whose keys are valid.
    servers: HashSet<LinkId>,
    backlog: VecDeque<Event>,
    leases: Leases,
    /// Of links that have gone. They are given up only when what came on those has been stored.
    lapsed_leases: Vec<LinkId>,
}

/// A steady clock that runs on while the machine sleeps.
fn uptime_ms() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1_000 + now.tv_nsec as u64 / 1_000_000
}

/// Returns when it has stored that `stop` has ended it.
pub async fn serve(config: Config, stop: impl Future) -> Result<()> {
    let mut stop = std::pin::pin!(cmde_transport::seldom(stop));
    let path = config.directory.join(FILE_NAME);
    let explain = |error: anyhow::Error| {
        match is_damage(&error) {
        false => error.context(format!("cannot use the state in {}", path.display())),
        true => error.context(format!(
            "the state in {} is damaged; ranks run on meanwhile. `cmde restore BACKUP --state {}` brings a backup back; with none, move that file away to begin again with no jobs and no joined members",
            path.display(),
            config.directory.display()
        )),
    }
    };
    let database = Database::take_over(&path, config.sync).map_err(explain)?;
    let stored = database.load().map_err(explain)?;
    let has_run = listening::has_run(&config);
    let (keys, network, listener) = listening::listen(&config)?;
    let registry = KeyRegistry::load(&database, keys, listener.address.clone()).map_err(explain)?;
    network.admit_only(registry.valid_keys());
    let (instance, address) = (cmde_transport::random(), listener.address.clone());
    let own =
        Join::new(Role::Dispatcher, instance, 0, Member::host_name(), std::process::id(), address);
    // The calendar at the start, and a steady clock from there.
    let (began_ms, up_ms) = (SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64, uptime_ms());
    let now_ms = || began_ms + (uptime_ms() - up_ms);
    let mut machine = Dispatcher::new(stored, own.clone(), config.settings, began_ms);
    (!has_run).then(|| machine.forget_members());
    let mut shell = Shell {
        hub: Hub::new(network.clone(), Some(listener)),
        machine,
        own,
        settings: config.settings,
        database,
        channel_memories: Servers::default(),
        network,
        registry,
        callers: HashMap::new(),
        servers: HashSet::new(),
        backlog: VecDeque::new(),
        leases: Leases::new(),
        lapsed_leases: Vec::new(),
    };
    shell.sweep(true);
    // A short run on a private cluster has no need of a reserve.
    config.sync.then(|| shell.database.tend_room());
    let mut swept_at = Instant::now();
    loop {
        if swept_at.elapsed() > SWEEP_PERIOD {
            swept_at = Instant::now();
            shell.database.sweep_output();
            shell.database.tend_room();
            pool::sweep();
        }
        shell.act().await.map_err(explain)?;
        let pause = Duration::from_millis(shell.machine.wake_at_ms().saturating_sub(now_ms()));
        let mut event = match shell.backlog.pop_front() {
            None => tokio::select! {
                event = tokio::time::timeout(pause, shell.hub.next()) => event.ok(),
                _ = &mut stop => {
                    shell.machine.note_own_end();
                    return shell.act().await.map_err(explain);
                }
            },
            set_aside => set_aside,
        };
        shell.machine.handle_time(now_ms());
        for left in (0..BATCH_EVENTS).rev() {
            let Some(next) = event.take() else { break };
            shell.handle(next);
            event = (left > 0)
                .then(|| shell.backlog.pop_front().or_else(|| shell.hub.try_next()))
                .flatten();
        }
    }
}

impl Shell {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Up(link, peer) => match self.channel_memories.behind(link) {
                Some(server) => self.machine.handle_channel_memory_connected(server),
                None => drop(self.callers.insert(link, peer)),
            },
            Event::Down(link) => {
                let is_local = self.callers.remove(&link).is_none_or(|peer| peer == Peer::Local);
                self.servers.remove(&link);
                self.lapsed_leases.push(link);
                self.machine.handle_link_down(link, is_local);
            }
            Event::Frame(link, frame) => match (self.callers.get(&link), frame.message) {
                (Some(&peer), message) => self.handle_call(link, peer, message, frame.payload),
                (None, Message::ChannelReply(reply)) => {
                    self.machine.handle_channel_reply(reply, frame.payload)
                }
                (None, _) => self.hub.reset(link),
            },
        }
    }

    /// What cannot be freed now only takes room, until the next full sweep.
    fn sweep(&mut self, is_full: bool) {
        let lapsed = self.lapsed_leases.drain(..).filter_map(|link| self.leases.remove(&link));
        let lapsed = HashSet::from_iter(lapsed.flatten());
        if (is_full || !lapsed.is_empty())
            && let Err(error) = self.database.sweep((!is_full).then_some(lapsed), &self.leases)
        {
            tracing::warn!("cannot free files in the staging store: {error}");
        }
    }

    async fn act(&mut self) -> Result<()> {
        let followers = self.machine.followers().collect();
        self.machine.set_short_of_room(self.database.is_short_of_room());
        let ready = self.machine.ready();
        self.store(&ready.changes, followers).await?;
        let has_purged = ready.changes.iter().any(|change| matches!(change, Change::Purge(_)));
        has_purged.then(|| self.database.sweep_output());
        self.sweep(has_purged);
        has_purged.then(|| self.database.give_room_back(true));
        self.channel_memories.keep(&mut self.hub, self.machine.channel_memories());
        ready.sends.into_iter().for_each(|send| self.send(send));
        Ok(())
    }

    /// Stored output or input that cannot be read concerns only its reader.
    fn send(&mut self, send: Send) {
        match send {
            Send::Link(link, frame) => {
                self.send_pass_for(link, &frame.message);
                self.hub.send(link, frame)
            }
            Send::ChannelMemory(server, frame) => {
                self.channel_memories.send(&mut self.hub, server, frame)
            }
            Send::Close(link) => self.hub.reset(link),
            Send::Suffer(kind) => {
                let network = self.network.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(LAST_WORDS).await;
                    network.suffer(kind)
                });
            }
            Send::Update { link, job, output, hidden, mut update, revision, step } => {
                let read = self.database.output(job, output.clone(), hidden, UPDATE_BYTES);
                (update.output, update.next_output) = match (read, step) {
                    (Ok(read), _) => read,
                    (Err(lost), None) => {
                        return self.hub.send(link, client::Reply::Failed(lost.to_string()));
                    }
                    // An `srun` repeats its question.
                    (Err(lost), Some((script, ..))) => {
                        if lost.is_for_good() {
                            self.machine.handle_lost_output_of_step(script, lost.to_string());
                        }
                        return;
                    }
                };
                update.exit_code.take_if(|_| update.next_output < output.end);
                match step {
                    None => self.hub.send(link, client::Reply::Update(update, revision)),
                    Some((incarnation, ticket, serial, number)) => {
                        let answer = Answer {
                            ticket,
                            serial,
                            outcome: Ok(update),
                            step: Some((job, number)),
                        };
                        self.hub.send(link, Order::Step(incarnation, Box::new(answer)))
                    }
                }
            }
            Send::Page { link, output, mut page } => {
                let read = self.database.output(page.job, output.clone(), 0..0, PAGE_BYTES);
                (page.output, page.next_offset) = match read {
                    Ok(read) => read,
                    Err(lost) => {
                        match lost.is_for_good() {
                            true => self.machine.handle_lost_output(page.job, lost.to_string()),
                            // The page is sent again on the next link.
                            false => self.hub.reset(link),
                        }
                        return;
                    }
                };
                if let PageTask::Append { is_last } = &mut page.task {
                    *is_last &= page.next_offset >= output.end;
                }
                self.hub.send(link, Order::Transcribe(page));
            }
            Send::Input { server, channel, term, job, fragments } => {
                for fragment in fragments {
                    // It is gone if the job has just ended.
                    let run = match self.database.input(job, fragment) {
                        Ok(Some(run)) => run,
                        Ok(None) => break,
                        Err(error) => {
                            return self.machine.handle_lost_input(job, error.to_string());
                        }
                    };
                    let body =
                        RequestBody::Log(Entry::Append { source: Source::Input, delivered: None });
                    let request =
                        channel::Request { channel, term, incarnation: IncarnationNumber(0), body };
                    let frame = Frame::carrying(request, run);
                    self.channel_memories.send(&mut self.hub, server, frame);
                }
            }
        }
    }
}
