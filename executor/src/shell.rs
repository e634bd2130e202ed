//! The executor's event loop.

use std::collections::BTreeMap;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use cmde_mailbox::{Commons, Mailbox, Spin};
use cmde_protocol::channel::{Entry, Request, RequestBody, Source};
use cmde_protocol::control::{Order, Start};
use cmde_protocol::job::{Route, exit_status};
use cmde_protocol::{Address, AttemptId, Frame, Incarnation, Life, Message, Owner};
use cmde_transport::{Credentials, Event, Member, MemberEvent, Servers};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior};

use crate::Config;
use crate::hosted::{Hosted, Surroundings};
use crate::rank::{self, Action, RankMachine};
use crate::supervisor::{Notice, Notices};

/// Messages that their receivers already have are logged in batches, this far apart.
const BATCH_PERIOD: Duration = Duration::from_millis(25);

const REAPING_PATIENCE: Duration = Duration::from_secs(5);

struct Executor {
    member: Member,
    around: Surroundings,
    channel_memories: Servers,
    ranks: BTreeMap<Life, Hosted>,
    commons: BTreeMap<AttemptId, Commons>,
    notices: mpsc::UnboundedSender<(Life, Notice)>,
    began: Instant,
    cores: usize,
}

/// Runs an executor until `stop`, and then ends its ranks and what they have started.
pub async fn serve(credentials: Credentials, config: Config, stop: impl Future) {
    let mut stop = std::pin::pin!(stop);
    // Each rank takes a handful of descriptors, and is given some with high numbers.
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(1 << 16), hard);
    }
    let member = Member::new(credentials, Address::default(), None, config.slots);
    let (notices, mut inbox) = mpsc::unbounded_channel();
    let mut executor = Executor {
        around: Surroundings {
            config,
            network: member.network.clone(),
            checkpoint_servers: Vec::new(),
        },
        member,
        channel_memories: Servers::default(),
        ranks: BTreeMap::new(),
        commons: BTreeMap::new(),
        notices,
        began: Instant::now(),
        cores: std::thread::available_parallelism().map_or(1, usize::from),
    };
    let mut ticks = tokio::time::interval(BATCH_PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let Executor { member, ranks, began, .. } = &mut executor;
        let has_ranks = !ranks.is_empty();
        tokio::select! {
            _ = &mut stop => break,
            event = member.next() => executor.handle(event),
            Some((life, notice)) = inbox.recv() => {
                let now_ms = executor.now_ms();
                executor.with_rank(life, |hosted| hosted.handle_notice(notice, now_ms));
            }
            _ = ticks.tick(), if has_ranks => executor.tick(),
            () = std::future::poll_fn(|context| poll_ranks(ranks, context, *began)) => {}
        }
        while let Some(event) = executor.member.try_next() {
            executor.handle(event);
        }
        executor.act();
        // Busy ranks always have more, and the links' tasks must get to send what is queued.
        tokio::task::yield_now().await;
    }
    // Each rank's thread holds a sender until it has reaped its process.
    drop(executor);
    let reaped = async { while inbox.recv().await.is_some() {} };
    let _ = tokio::time::timeout(REAPING_PATIENCE, reaped).await;
}

fn poll_ranks(
    ranks: &mut BTreeMap<Life, Hosted>,
    context: &mut Context<'_>,
    began: Instant,
) -> Poll<()> {
    let now_ms = began.elapsed().as_millis() as u64;
    let worked =
        ranks.values_mut().fold(false, |worked, hosted| hosted.poll(context, now_ms) | worked);
    if worked { Poll::Ready(()) } else { Poll::Pending }
}

impl Executor {
    fn now_ms(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    /// Anything about an incarnation that is not here comes too late to matter.
    fn with_rank(&mut self, life: Life, work: impl FnOnce(&mut Hosted)) {
        self.ranks.get_mut(&life).map(work);
    }

    fn tick(&mut self) {
        let (now_ms, hosted_ranks) = (self.now_ms(), self.ranks.len());
        let is_one_job = self.commons.len() == 1;
        for (hosted, place) in self.ranks.values_mut().zip(0..) {
            hosted.handle_tick(now_ms, &self.around);
            let spin = match hosted_ranks {
                ranks if ranks > self.cores => Spin::Never,
                ranks if !is_one_job || ranks != hosted.machine.start.plan.ranks as usize => {
                    Spin::Briefly
                }
                ranks => Spin::Long { home: (ranks == self.cores).then_some(place) },
            };
            hosted.mailbox().inspect(|mailbox| mailbox.set_spin(spin));
        }
    }

    fn handle(&mut self, event: MemberEvent) {
        match event {
            MemberEvent::Connected => self.member.join(self.ranks.keys().copied().collect()),
            MemberEvent::Order(order) => self.obey(order),
            MemberEvent::Peer(Event::Up(link, _)) => {
                let Some(server) = self.channel_memories.behind(link) else { return };
                for hosted in self.ranks.values_mut() {
                    let consumed = hosted.consumed();
                    hosted.machine.handle_connected(server, &consumed);
                }
            }
            MemberEvent::Peer(Event::Frame(
                _,
                Frame { message: Message::ChannelReply(reply), payload },
            )) => {
                let (Some(life), now_ms) = (rank::addressee(&reply), self.now_ms()) else { return };
                self.with_rank(life, |hosted| hosted.machine.handle_reply(reply, payload, now_ms));
            }
            MemberEvent::Peer(Event::Frame(link, _)) => self.member.hub.reset(link),
            MemberEvent::Peer(Event::Down(_)) => {}
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Welcome { attempts, .. } => {
                self.keep(|life| attempts.contains(&life.attempt));
                self.ranks.values_mut().for_each(|hosted| hosted.machine.handle_welcome());
            }
            Order::Start(start) => self.start(*start),
            Order::Stop(life) => self.with_rank(life, |hosted| hosted.machine.handle_stop()),
            Order::Forget(forgotten) => self.keep(|life| life != forgotten),
            Order::Close(attempt) => self.keep(|life| life.attempt != attempt),
            Order::CheckpointServers(servers) => self.around.checkpoint_servers = servers,
            Order::KillRank(life) => self.with_rank(life, Hosted::kill),
            Order::KillExecutor => drop(nix::sys::signal::raise(nix::sys::signal::SIGKILL)),
            Order::Open(_) | Order::LiveImages(_) => {}
        }
    }

    fn start(&mut self, start: Start) {
        let life = start.life;
        let notices = Notices { life, sender: self.notices.clone() };
        self.ranks.entry(life).or_insert_with(|| Hosted::new(RankMachine::new(start), notices));
        self.keep(|other| {
            (other.attempt, other.rank) != (life.attempt, life.rank) || other >= life
        });
    }

    /// Ends the other ranks, and lets go of what only they needed.
    fn keep(&mut self, is_kept: impl Fn(Life) -> bool) {
        self.ranks.retain(|&life, _| is_kept(life));
        self.commons.retain(|attempt, _| self.ranks.keys().any(|life| life.attempt == *attempt));
        let rings = self.ranks.values().flat_map(|hosted| &hosted.machine.start.plan.ring);
        self.channel_memories.keep(&mut self.member.hub, rings);
    }

    /// Carries out actions until there are none: one rank's can lead to another's.
    fn act(&mut self) {
        loop {
            let mut actions = Vec::new();
            for (&life, hosted) in &mut self.ranks {
                hosted.deliver();
                actions
                    .extend(hosted.machine.take_actions().into_iter().map(|action| (life, action)));
            }
            if actions.is_empty() {
                return;
            }
            for (life, action) in actions {
                self.perform(life, action);
            }
        }
    }

    fn perform(&mut self, life: Life, action: Action) {
        let now_ms = self.now_ms();
        let Some(hosted) = self.ranks.get_mut(&life) else { return };
        let with_mailbox = |work: &dyn Fn(&Mailbox)| hosted.mailbox().into_iter().for_each(work);
        match action {
            Action::StableObservations(count) => {
                with_mailbox(&|mailbox| mailbox.set_stable_observations(count))
            }
            Action::Full(peer, full) => with_mailbox(&|mailbox| mailbox.set_full(peer, full)),
            Action::Nudge => with_mailbox(&Mailbox::nudge),
            Action::Report(report) => self.member.report(report),
            Action::TakeImage(id) => hosted.take_image(id, &self.around),
            Action::Kill => hosted.kill(),
            Action::Channel(request, payload) => {
                let start = &hosted.machine.start;
                let (server, route) =
                    (start.plan.primary(request.channel.owner).id, start.spec.route);
                let request = if route == Route::Auto {
                    self.short_cut(request, &payload)
                } else {
                    Some(request)
                };
                if let Some(request) = request {
                    self.channel_memories.send(
                        &mut self.member.hub,
                        server,
                        Frame::carrying(request, payload),
                    );
                }
            }
            Action::Launch { image, replay } => {
                let ranks = hosted.machine.start.plan.ranks;
                let commons = match self.commons.remove(&life.attempt) {
                    Some(commons) => Ok(commons),
                    None => Commons::new(ranks, ranks.min(self.around.config.slots)),
                };
                match commons {
                    Ok(commons) => hosted.launch(
                        image,
                        &replay,
                        self.commons.entry(life.attempt).or_insert(commons),
                        &self.around,
                        now_ms,
                    ),
                    Err(error) => hosted.machine.fail(
                        exit_status::GAVE_UP,
                        format!("an executor cannot make shared memory: {error}"),
                    ),
                }
            }
        }
    }

    /// Gives released pieces straight to a receiver on this executor, and returns what the channel
    /// must still be told.
    fn short_cut(&mut self, mut request: Request, payload: &Bytes) -> Option<Request> {
        let (attempt, Owner::Rank(rank)) = (request.channel.attempt, request.channel.owner) else {
            return Some(request);
        };
        let life = |incarnation| Life { attempt, rank, incarnation: Incarnation(incarnation) };
        let Some((receiver, hosted)) = self.ranks.range_mut(life(0)..=life(u32::MAX)).next_back()
        else {
            return Some(request);
        };
        match &mut request.body {
            RequestBody::Notes if hosted.machine.offer(payload) => return None,
            RequestBody::Log(Entry::Append {
                source: Source::Rank(_),
                delivered: delivered @ None,
            }) if hosted.machine.offer(payload) => {
                *delivered = Some(receiver.incarnation);
            }
            _ => {}
        }
        Some(request)
    }
}
