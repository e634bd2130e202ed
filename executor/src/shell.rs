//! The executor's event loop.

use std::collections::BTreeMap;
use std::task::{Context, Poll};
use std::time::Duration;

use cmde_mailbox::Spin;
use cmde_protocol::access::Abilities;
use cmde_protocol::control::{self, Join, Order, Report, Start};
use cmde_protocol::output::PageError;
use cmde_protocol::{Address, Frame, Life, Message};
use cmde_snapshot::Confinement;
use cmde_transport::{Enrolment, Event, Member, MemberEvent, Stores, seldom};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};

use crate::host::{Action, Host};
use crate::hosted::{Hosted, Surroundings};
use crate::rank::Deed;
use crate::supervisor::{Notice, Notices};
use crate::workspace::{self, Courier};
use crate::{Config, Loan, transcript};

/// Messages that their receivers already have are logged in batches, this far apart.
const BATCH_PERIOD: Duration = Duration::from_millis(25);

const REAPING_PATIENCE: Duration = Duration::from_secs(5);

struct Executor {
    member: Member,
    host: Host,
    around: Surroundings,
    listed_stores: watch::Sender<control::Stores>,
    processes: BTreeMap<Life, Hosted>,
    notices: mpsc::UnboundedSender<(Life, Notice)>,
    /// Pages of output that are being written.
    pages: JoinSet<Report>,
    /// Of ended jobs' journals.
    discards: JoinSet<()>,
    began: Instant,
    /// When it last had a rank that reached anyone.
    of_use_at: Instant,
    cores: usize,
}

/// Runs an executor until `stop` or until it has been drained, and then ends its ranks and what
/// they have started.
pub async fn serve(enrolment: Enrolment, config: Config, stop: impl Future) {
    let mut stop = std::pin::pin!(seldom(stop));
    workspace::sweep(&config.state_directory);
    let dispatcher = enrolment.credentials.dispatcher.clone();
    let mut member = Member::new(enrolment, Address::default(), None);
    let shared = config.loan.as_ref().map(|loan| loan.shared.iter().map(Into::into).collect());
    member.join = Join {
        slots: config.slots,
        cpu: config.cpu,
        memory_bytes: config.memory_bytes,
        labels: config.labels.clone(),
        abilities: Abilities { shared, has_apptainer: config.apptainer.is_some() },
        ..member.join.clone()
    };
    let (courier, patience) =
        (Courier::new(member.network.clone(), dispatcher, &config), config.patience);
    let (notices, mut inbox) = mpsc::unbounded_channel();
    let (listed_stores, listed) = watch::channel(Default::default());
    let stores = Stores { network: member.network.clone(), passes: member.passes.clone(), listed };
    let mut executor = Executor {
        member,
        host: Host::default(),
        around: Surroundings {
            config,
            stores,
            courier,
            budgets: Default::default(),
            commons: BTreeMap::new(),
        },
        listed_stores,
        processes: BTreeMap::new(),
        notices,
        pages: JoinSet::new(),
        discards: JoinSet::new(),
        began: Instant::now(),
        of_use_at: Instant::now(),
        cores: std::thread::available_parallelism().map_or(1, usize::from),
    };
    let mut ticks = tokio::time::interval(BATCH_PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while !executor.member.may_end(executor.host.is_idle()) {
        let Executor { member, host, processes, pages, began, of_use_at, .. } = &mut executor;
        let has_ranks = !host.ranks.is_empty();
        tokio::select! {
            _ = &mut stop => break,
            () = until(patience.map(|patience| *of_use_at + patience)) => {
                tracing::info!("leaving, since it has had no work");
                break;
            }
            event = member.next() => executor.handle(event),
            Some((life, notice)) = inbox.recv() => executor.handle_notice(life, notice),
            Some(Ok(report)) = pages.join_next() => executor.member.report(report),
            _ = ticks.tick(), if has_ranks => executor.tick(),
            () = std::future::poll_fn(|context| poll_ranks(host, processes, context, *began)) => {}
        }
        while let Some(event) = executor.member.try_next() {
            executor.handle(event);
        }
        while let Ok((life, notice)) = inbox.try_recv() {
            executor.handle_notice(life, notice);
        }
        executor.act();
        // The links' tasks must get to send what is queued, even if there is always more to do.
        tokio::task::coop::consume_budget().await;
    }
    while executor.discards.join_next().await.is_some() {}
    // Each rank's thread holds a sender until it has reaped its process.
    drop(executor);
    let reaped = async { while inbox.recv().await.is_some() {} };
    let _ = tokio::time::timeout(REAPING_PATIENCE, reaped).await;
}

fn log(Start { job, life, .. }: &Start, deed: &Deed) {
    let (rank, incarnation) = (life.rank.0, life.incarnation.0);
    match deed {
        Deed::Launch { image: Some(image), .. } => {
            tracing::info!(%job, rank, incarnation, "restoring image {}", image.id)
        }
        Deed::Launch { .. } => tracing::debug!(%job, rank, incarnation, "starting"),
        Deed::TakeImage { id, .. } => tracing::debug!(%job, rank, incarnation, "taking image {id}"),
        _ => {}
    }
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time).await,
        None => std::future::pending().await,
    }
}

fn poll_ranks(
    host: &mut Host,
    processes: &mut BTreeMap<Life, Hosted>,
    context: &mut Context<'_>,
    began: Instant,
) -> Poll<()> {
    let (now_ms, mut worked) = (began.elapsed().as_millis() as u64, false);
    for (life, hosted) in processes {
        worked |= host.ranks.get_mut(life).is_some_and(|rank| hosted.poll(rank, context, now_ms));
    }
    if worked { Poll::Ready(()) } else { Poll::Pending }
}

impl Executor {
    fn now_ms(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    /// Anything about an incarnation that is not here comes too late to matter.
    fn handle_notice(&mut self, life: Life, notice: Notice) {
        let now_ms = self.now_ms();
        if let (Some(hosted), Some(rank)) =
            (self.processes.get_mut(&life), self.host.ranks.get_mut(&life))
        {
            hosted.handle_notice(rank, notice, now_ms);
        }
    }

    fn tick(&mut self) {
        let reaches_anyone =
            self.member.is_linked() || self.member.channel_memories.any_is_up(&self.member.hub);
        self.host.set_cut_off(!reaches_anyone);
        if reaches_anyone {
            self.of_use_at = Instant::now();
        }
        self.host.ranks_to_a_core = self.host.ranks.len().div_ceil(self.cores) as u64;
        self.host.handle_tick(self.now_ms());
        let (is_one_job, hosted_ranks) = (self.around.commons.len() == 1, self.host.ranks.len());
        for ((life, rank), place) in self.host.ranks.iter_mut().zip(0..) {
            let spin = match hosted_ranks {
                ranks if ranks > self.cores => Spin::Never,
                ranks if !is_one_job || ranks != rank.start.spec.ranks as usize => Spin::Briefly,
                ranks => Spin::Long { home: (ranks == self.cores).then_some(place) },
            };
            if let Some(hosted) = self.processes.get_mut(life) {
                hosted.handle_tick(rank);
                hosted.mailbox().inspect(|mailbox| mailbox.set_spin(spin));
            }
        }
    }

    fn shared_paths(&self) -> Option<Confinement> {
        self.around.config.loan.as_ref().map(Loan::shared_paths)
    }

    fn discard(&mut self, journal: std::ffi::OsString) {
        let (reach, discard) =
            (self.shared_paths(), move || cmde_file_undo::discard(journal.as_ref()));
        while self.discards.try_join_next().is_some() {}
        self.discards.spawn_blocking(move || _ = Confinement::enclose(reach.as_ref(), discard));
    }

    fn handle(&mut self, event: MemberEvent) {
        match event {
            MemberEvent::Connected => self.member.join(self.host.ranks.keys().copied().collect()),
            MemberEvent::Disconnected => self.host.handle_disconnected(),
            MemberEvent::Order(Order::DiscardJournal(journal)) => self.discard(journal),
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
                    let starts = self.host.ranks.values().map(|rank| &rank.start);
                    let forgotten =
                        starts.filter(|start| welcome.forgotten_jobs.contains(&start.job.number));
                    forgotten
                        .filter_map(|start| start.spec.journal.clone())
                        .collect::<Vec<_>>()
                        .into_iter()
                        .for_each(|journal| self.discard(journal));
                }
                self.host.handle_order(order, self.now_ms());
                self.listed_stores.send_replace(self.host.stores.clone());
                self.member.channel_memories.keep(&mut self.member.hub, self.host.servers());
                let ranks = &self.host.ranks;
                let is_here = |attempt| ranks.keys().any(|life| life.attempt == attempt);
                self.around.commons.retain(|attempt, _| is_here(*attempt));
                self.member.passes.keep(is_here);
            }
            MemberEvent::Peer(Event::Up(link, _)) => {
                if let Some(server) = self.member.channel_memories.behind(link) {
                    self.host.handle_connected(server);
                }
            }
            MemberEvent::Peer(Event::Frame(
                _,
                Frame { message: Message::ChannelReply(reply), payload },
            )) => self.host.handle_reply(reply, payload, self.now_ms()),
            MemberEvent::Peer(Event::Frame(link, _)) => self.member.hub.reset(link),
            MemberEvent::Peer(Event::Down(_)) => {}
        }
    }

    fn act(&mut self) {
        loop {
            for (life, hosted) in &mut self.processes {
                self.host.ranks.get_mut(life).into_iter().for_each(|rank| hosted.deliver(rank));
            }
            let actions = self.host.take_actions();
            if actions.is_empty() {
                return;
            }
            actions.into_iter().for_each(|action| self.perform(action));
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Channel(server, frame) => {
                self.member.channel_memories.send(&mut self.member.hub, server, frame)
            }
            Action::Report(report) => self.member.report(report),
            Action::Forget(life) => drop(self.processes.remove(&life)),
            Action::Process(life, deed) => {
                let now_ms = self.now_ms();
                let Some(rank) = self.host.ranks.get_mut(&life) else { return };
                log(&rank.start, &deed);
                let fresh = || Hosted::new(Notices { life, sender: self.notices.clone() });
                self.processes.entry(life).or_insert_with(fresh).perform(
                    rank,
                    deed,
                    &mut self.around,
                    now_ms,
                );
            }
        }
    }
}
