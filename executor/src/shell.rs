//! The executor's event loop.

use std::path::PathBuf;
use std::task::{Context, Poll};
use std::time::Duration;

use cmde_mailbox::Spin;
use cmde_protocol::access::Abilities;
use cmde_protocol::control::{self, Join, Order, Report};
use cmde_protocol::job::is_a_temporary_directory;
use cmde_protocol::output::PageError;
use cmde_protocol::{Frame, Incarnation, Message};
use cmde_snapshot::Confinement;
use cmde_transport::{
    Connection, Enrolment, Event, Member, MemberEvent, Offer, PathListener, Stores, seldom,
};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};

use crate::driver::Driver;
use crate::image::Turns;
use crate::linux::{Attached, Linux};
use crate::process::Notice;
use crate::workspace::{self, Courier};
use crate::{Config, Loan, transcript};

/// Messages that their receivers already have are logged in batches, this far apart.
const TICK: Duration = Duration::from_millis(25);

/// For the dispatcher to hear that an idle executor leaves in order.
const IDLE_FAREWELL: Duration = Duration::from_secs(2);
const REAPING_PATIENCE: Duration = Duration::from_secs(5);

struct Executor {
    driver: Driver<Attached>,
    linux: Linux,
    listed_stores: watch::Sender<control::Stores>,
    /// Pages of output that are being written.
    pages: JoinSet<Report>,
    /// The removals of ended jobs' journals and temporary directories.
    discards: JoinSet<()>,
    began: Instant,
    /// When the executor last had a rank that reached anyone.
    of_use_at: Instant,
    cores: usize,
}

/// Runs an executor until `stop` or until it has been drained, and then ends its ranks and what
/// they have started. With no `listener`, it gets direct paths only by calling for them.
pub async fn serve(
    enrolment: Enrolment,
    config: Config,
    mut listener: Option<PathListener>,
    stop: impl Future,
) {
    let mut stop = std::pin::pin!(seldom(stop));
    workspace::sweep(&config.state_directory);
    let dispatcher = enrolment.credentials.dispatcher.clone();
    let address = listener.as_ref().map(|listener| listener.address.clone());
    let (mut member, transport) =
        (Member::new(enrolment, address.unwrap_or_default(), None), dispatcher.transport);
    let shared = config.loan.as_ref().map(|loan| loan.shared.iter().map(Into::into).collect());
    member.join = Join {
        slots: config.slots,
        cpu: config.cpu,
        memory_bytes: config.memory_bytes,
        labels: config.labels.clone(),
        abilities: Abilities {
            shared,
            has_apptainer: config.apptainer.is_some(),
            devices: config.devices.clone(),
        },
        ..member.join.clone()
    };
    let (courier, mut patience) =
        (Courier::new(member.network.clone(), dispatcher, &config), config.patience);
    let (notices, mut inbox) = mpsc::unbounded_channel();
    let (listed_stores, listed) = watch::channel(Default::default());
    let stores = Stores { network: member.network.clone(), passes: member.passes.clone(), listed };
    let (budgets, shared_memory, downloads, ending, threads, calls) = Default::default();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut executor = Executor {
        driver: Driver::default(),
        linux: Linux {
            member,
            config,
            stores,
            courier,
            turns: Turns::new(cores),
            budgets,
            shared_memory,
            notices,
            downloads,
            ending,
            threads,
            transport,
            calls,
        },
        listed_stores,
        pages: JoinSet::new(),
        discards: JoinSet::new(),
        began: Instant::now(),
        of_use_at: Instant::now(),
        cores,
    };
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while !executor.linux.member.may_end(executor.driver.host.is_idle()) {
        let Executor { driver, linux, pages, began, of_use_at, .. } = &mut executor;
        let has_ranks = !driver.host.ranks.is_empty();
        let poll_ranks = |context: &mut Context<'_>| {
            let worked = driver.poll(context, began.elapsed().as_millis() as u64);
            driver.processes().for_each(|(_, process)| process.mailbox.wake_if_called());
            if worked { Poll::Ready(()) } else { Poll::Pending }
        };
        tokio::select! {
            _ = &mut stop => break,
            () = until(patience.map(|patience| *of_use_at + patience)) => {
                tracing::info!("leaving, since it has had no work");
                patience = None;
                linux.member.leave_within(IDLE_FAREWELL);
            }
            event = linux.member.next() => executor.handle(event),
            Some((incarnation, notice)) = inbox.recv() => executor.handle_notice(incarnation, notice),
            Some(Ok(report)) = pages.join_next() => executor.linux.member.report(report),
            Some(offer) = async { listener.as_mut()?.next().await } => executor.handle_offer(offer),
            Some(Ok((call, outcome))) = linux.calls.join_next() => {
                let outcome = outcome.map(|Connection { socket, secrets }| (socket, secrets));
                executor.driver.handle_dialled(call, outcome, executor.now_ms())
            }
            _ = ticks.tick(), if has_ranks => executor.tick(),
            () = std::future::poll_fn(poll_ranks) => {}
        }
        while let Some(event) = executor.linux.member.try_next() {
            executor.handle(event);
        }
        while let Ok((incarnation, notice)) = inbox.try_recv() {
            executor.handle_notice(incarnation, notice);
        }
        let now_ms = executor.now_ms();
        executor.driver.act(&mut executor.linux, now_ms);
        // The links' tasks must get to send what is queued, even if there is always more to do.
        tokio::task::coop::consume_budget().await;
    }
    while executor.discards.join_next().await.is_some() {}
    // Each rank's thread holds a sender until it has reaped its process.
    drop(executor);
    let reaped = async { while inbox.recv().await.is_some() {} };
    let _ = tokio::time::timeout(REAPING_PATIENCE, reaped).await;
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time).await,
        None => std::future::pending().await,
    }
}

impl Executor {
    fn now_ms(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    fn handle_notice(&mut self, incarnation: Incarnation, notice: Notice) {
        self.driver.handle_notice(incarnation, notice, self.now_ms());
    }

    fn handle_offer(&mut self, offer: Offer) {
        let (call, now_ms) = (offer.call, self.now_ms());
        let is_taken = self.driver.admits(call, offer.caller, now_ms);
        if let Some(Connection { socket, secrets }) = offer.answer(is_taken) {
            self.driver.handle_path([call.to, call.from], (socket, secrets), now_ms);
        }
    }

    fn tick(&mut self) {
        let member = &self.linux.member;
        // Injected trouble is on the links, so it would not reach what takes a direct path.
        self.driver.host.dialler.is_barred =
            !self.linux.config.has_direct_paths || member.network.emulation.is_impaired();
        let reaches_anyone = member.is_linked() || member.channel_memories.any_is_up(&member.hub);
        if reaches_anyone {
            self.of_use_at = Instant::now();
        }
        let (is_one_job, hosted_ranks) =
            (self.linux.shared_memory.len() == 1, self.driver.host.ranks.len());
        self.driver.host.ranks_to_a_core = hosted_ranks.div_ceil(self.cores) as u64;
        self.driver.handle_tick(reaches_anyone, self.now_ms());
        let starts = self.driver.host.ranks.values().map(|rank| &rank.start);
        let sizes = Vec::from_iter(starts.map(|start| (start.incarnation, start.ranks)));
        for ((incarnation, job_ranks), place) in sizes.into_iter().zip(0..) {
            let spin = match hosted_ranks {
                ranks if ranks > self.cores => Spin::Never,
                ranks if !is_one_job || ranks != job_ranks as usize => Spin::Briefly,
                ranks => Spin::Long { home: (ranks == self.cores).then_some(place) },
            };
            self.driver.process(incarnation).inspect(|process| process.mailbox.set_spin(spin));
        }
    }

    fn shared_paths(&self) -> Option<Confinement> {
        self.linux.config.loan.as_ref().map(Loan::shared_paths)
    }

    fn discard(&mut self, journal: std::ffi::OsString) {
        self.in_background(self.shared_paths(), move || cmde_file_undo::discard(journal.as_ref()));
    }

    fn discard_temporary(&mut self, directories: Vec<PathBuf>) {
        for directory in directories.into_iter().filter(|path| is_a_temporary_directory(path)) {
            let is_local =
                self.linux.config.loan.as_ref().is_some_and(|loan| loan.allows_scratch(&directory));
            let reach = self.shared_paths().filter(|_| !is_local);
            self.in_background(reach, move || workspace::remove_all(&directory));
        }
    }

    fn in_background(&mut self, reach: Option<Confinement>, work: impl FnOnce() + Send + 'static) {
        while self.discards.try_join_next().is_some() {}
        self.discards.spawn_blocking(move || _ = Confinement::enclose(reach.as_ref(), work));
    }

    fn handle(&mut self, event: MemberEvent) {
        match event {
            MemberEvent::Connected => {
                self.linux.member.join(self.driver.host.ranks.keys().copied().collect())
            }
            MemberEvent::Disconnected => self.driver.host.handle_disconnected(),
            MemberEvent::Order(Order::DiscardJournal(journal)) => self.discard(journal),
            MemberEvent::Order(Order::DiscardTemporary(directories)) => {
                self.discard_temporary(directories)
            }
            MemberEvent::Order(Order::Transcribe(page)) => {
                let reach = self.shared_paths();
                self.pages.spawn_blocking(move || {
                    let written = Confinement::enclose(reach.as_ref(), || transcript::write(&page));
                    let failed = |error: std::io::Error| Err(PageError::Failed(error.to_string()));
                    let outcome = written.unwrap_or_else(failed).map(Box::new);
                    let at_ms = transcript::now_ms();
                    Report::Transcribed { job: page.job, serial: page.serial, outcome, at_ms }
                });
            }
            MemberEvent::Order(order) => {
                if let Order::Welcome(welcome) = &order {
                    let starts = self.driver.host.ranks.values().map(|rank| &rank.start);
                    let forgotten =
                        starts.filter(|start| welcome.forgotten_jobs.contains(&start.job.number));
                    let journals = forgotten.filter_map(|start| start.spec.journal.clone());
                    Vec::from_iter(journals).into_iter().for_each(|journal| self.discard(journal));
                }
                self.driver.host.handle_order(order, self.now_ms());
                self.listed_stores.send_replace(self.driver.host.stores.clone());
                let (member, host) = (&mut self.linux.member, &self.driver.host);
                member.channel_memories.keep(&mut member.hub, host.servers());
                let is_here =
                    |attempt| host.ranks.keys().any(|incarnation| incarnation.attempt == attempt);
                self.linux.shared_memory.retain(|attempt, _| is_here(*attempt));
                member.passes.keep(is_here);
            }
            MemberEvent::Peer(Event::Up(link, _)) => {
                if let Some(server) = self.linux.member.channel_memories.behind(link) {
                    self.driver.host.handle_connected(server);
                }
            }
            MemberEvent::Peer(Event::Frame(
                _,
                Frame { message: Message::ChannelReply(reply), payload },
            )) => self.driver.host.handle_reply(reply, payload, self.now_ms()),
            MemberEvent::Peer(Event::Frame(link, _)) => self.linux.member.hub.reset(link),
            MemberEvent::Peer(Event::Down(_)) => {}
        }
    }
}
