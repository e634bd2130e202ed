//! What every component does to stay in a cluster: call the dispatcher, join, send heartbeats,
//! and leave in good order.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use cmde_protocol::access::Admission;
use cmde_protocol::control::{Join, Order, Report};
use cmde_protocol::{Address, Incarnation, LinkId, Message, Role, pool};
use tokio::sync::oneshot;
use tokio::time::{Instant, Interval, MissedTickBehavior, Sleep};

use crate::network::look_up;
use crate::pulse::Pulse;
use crate::{
    Credentials, Error, Event, Hub, Listener, Network, Passes, Servers, own_ip_towards, random,
};

/// Until the dispatcher has said how often it wants them.
const FIRST_HEARTBEAT: Duration = Duration::from_secs(1);

/// What a process brings to become a component.
pub struct Enrolment {
    pub credentials: Credentials,
    /// Made from those.
    pub network: Network,
    /// See [`Join::home`].
    pub home: u64,
    /// Tells the component to hand over what it holds, and to end within so long.
    pub notice: oneshot::Receiver<Duration>,
    /// Gets the cause, if the component ends because the dispatcher will not have it.
    pub refusal: Arc<OnceLock<String>>,
}

pub struct Member {
    pub hub: Hub,
    pub network: Network,
    pub channel_memories: Servers,
    pub passes: Passes,
    /// What it says of itself when it joins.
    pub join: Join,
    dispatcher: LinkId,
    refusal: Arc<OnceLock<String>>,
    heartbeat: Interval,
    pulse: Pulse,
    is_linked: bool,
    notice: Option<oneshot::Receiver<Duration>>,
    /// Set once there has been notice.
    end_by: Option<Pin<Box<Sleep>>>,
    is_dismissed: bool,
}

pub enum MemberEvent {
    /// The dispatcher is there, for the first time or again: call [`Member::join`].
    Connected,
    Disconnected,
    /// Notice comes as `Drain`, and the end of its time as `Leave`.
    Order(Order),
    /// From any link but the dispatcher's.
    Peer(Event),
}

impl Member {
    pub fn new(
        Enrolment { credentials, network, home, notice, refusal }: Enrolment,
        address: Address,
        listener: Option<Listener>,
    ) -> Self {
        let mut hub = Hub::new(network.clone(), listener);
        let pulse = Pulse::start(FIRST_HEARTBEAT, network.emulation.clone());
        let dispatcher = hub.dial_on(&pulse.runtime, credentials.dispatcher, Role::Dispatcher);
        let (host, pid) = (Self::host_name(), std::process::id());
        let join = Join::new(credentials.role, random(), home, host, pid, address);
        Self {
            hub,
            network,
            channel_memories: Servers::default(),
            passes: Passes::default(),
            dispatcher,
            refusal,
            join,
            heartbeat: every(FIRST_HEARTBEAT),
            pulse,
            is_linked: false,
            notice: Some(notice),
            end_by: None,
            is_dismissed: false,
        }
    }

    pub fn is_linked(&self) -> bool {
        self.is_linked
    }

    /// With no dispatcher to ask, a component under notice goes as soon as it `is_idle`.
    pub fn may_end(&self, is_idle: bool) -> bool {
        self.is_dismissed || (self.end_by.is_some() && is_idle && !self.is_linked)
    }

    pub fn host_name() -> String {
        nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Where a member listens, in the ways that the dispatcher does: at `ip`, or else at the address
    /// by which this host reaches the dispatcher.
    pub async fn address(
        enrolment: &Enrolment,
        mut ip: Option<SocketAddr>,
        name: Option<String>,
    ) -> Result<Address, Error> {
        let Credentials { dispatcher, role, .. } = &enrolment.credentials;
        if ip.is_none()
            && let Some(&theirs) = look_up(dispatcher).await?.first()
        {
            ip = Some((own_ip_towards(theirs)?, 0).into());
        }
        let unix = dispatcher.unix.as_ref().map(|_| Listener::fresh_name(*role));
        Ok(Address { unix, ip, transport: dispatcher.transport, name })
    }

    pub fn join(&mut self, incarnations: Vec<Incarnation>) {
        self.report(Report::Join(Box::new(Join { incarnations, ..self.join.clone() })));
        self.tell_of_notice();
    }

    pub fn leave_within(&mut self, within: Duration) {
        tracing::info!("handing over, to leave within {within:?}");
        self.end_by = Some(Box::pin(tokio::time::sleep(within)));
        self.tell_of_notice();
    }

    fn tell_of_notice(&mut self) {
        if let Some(end_by) = &self.end_by {
            let left = end_by.deadline().saturating_duration_since(Instant::now());
            self.report(Report::Leaving { within_ms: left.as_millis() as u64 });
        }
    }

    /// Dropped if the dispatcher is away.
    pub fn report(&mut self, report: Report) {
        self.hub.send(self.dispatcher, report);
    }

    /// An event that is already there.
    pub fn try_next(&mut self) -> Option<MemberEvent> {
        loop {
            let event = self.hub.try_next()?;
            if let Some(event) = self.interpret(event) {
                return Some(event);
            }
        }
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> MemberEvent {
        std::future::poll_fn(|context| self.poll_next(context)).await
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<MemberEvent> {
        while self.heartbeat.poll_tick(context).is_ready() {
            // On a real network its stream would stall for want of acknowledgements.
            if !self.network.emulation.is_deaf() {
                self.report(Report::Heartbeat(self.channel_memories.unreached(&self.hub)));
            }
            self.note_beat();
            self.channel_memories.hang_up_idle(&mut self.hub);
            pool::sweep();
        }
        if let Some(order) = self.poll_leaving(context) {
            return Poll::Ready(MemberEvent::Order(order));
        }
        loop {
            let event = ready!(self.hub.poll_next(context));
            if let Some(event) = self.interpret(event) {
                return Poll::Ready(event);
            }
        }
    }

    fn note_beat(&self) {
        self.pulse.note_beat(self.heartbeat.period(), self.hub.side_door(self.dispatcher));
    }

    fn poll_leaving(&mut self, context: &mut Context<'_>) -> Option<Order> {
        if let Some(Poll::Ready(notice)) =
            self.notice.as_mut().map(|notice| Pin::new(notice).poll(context))
        {
            self.notice = None;
            let within = notice.ok()?;
            self.leave_within(within);
            return Some(Order::Drain { within_ms: within.as_millis() as u64 });
        }
        self.end_by.as_mut()?.as_mut().poll(context).is_ready().then(|| {
            tracing::warn!("leaving, though not all has been handed over");
            self.is_dismissed = true;
            Order::Leave
        })
    }

    fn interpret(&mut self, event: Event) -> Option<MemberEvent> {
        let (Event::Up(link, _) | Event::Frame(link, _) | Event::Down(link)) = event;
        if link != self.dispatcher {
            if matches!(event, Event::Up(..)) && self.channel_memories.behind(link).is_some() {
                self.passes.held().for_each(|pass| self.hub.send(link, pass));
            }
            return Some(MemberEvent::Peer(event));
        }
        self.is_linked = !matches!(event, Event::Down(_));
        match event {
            Event::Up(..) => Some(MemberEvent::Connected),
            Event::Down(_) => Some(MemberEvent::Disconnected),
            Event::Frame(_, frame) => self.obey(frame.message).map(MemberEvent::Order),
        }
    }

    /// Takes a message of the dispatcher's, and returns the order that is left for the component.
    fn obey(&mut self, message: Message) -> Option<Order> {
        match message {
            Message::Admission(Admission::Refused(cause)) => {
                self.refusal.get_or_init(|| cause);
                self.is_dismissed = true;
                return Some(Order::Leave);
            }
            Message::Pass(pass) => {
                let is_new = self.passes.take(pass);
                if is_new {
                    self.channel_memories.send_to_all(&mut self.hub, &pass.into());
                }
            }
            Message::Order(Order::Keys(keys)) => self.network.admit_only(keys),
            Message::Order(Order::Suffer(kind)) => self.network.suffer(kind),
            Message::Order(Order::LoseTouch(impairment)) => {
                self.network.emulation.add(impairment, true)
            }
            Message::Order(order) => {
                if let Order::Welcome(welcome) = &order {
                    tracing::info!("joined as {}", welcome.id);
                    self.heartbeat = every(Duration::from_millis(welcome.heartbeat_ms.max(1)));
                    self.note_beat();
                }
                self.is_dismissed |= order == Order::Leave;
                return Some(order);
            }
            _ => {}
        }
        None
    }
}

fn every(period: Duration) -> Interval {
    let mut interval = tokio::time::interval(period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}
