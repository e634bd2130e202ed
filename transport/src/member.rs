//! What every component does to stay in a cluster: call the dispatcher, join, and send heartbeats.

use std::net::SocketAddr;
use std::time::Duration;

use cmde_protocol::control::{Join, Order, Report};
use cmde_protocol::limits::HEARTBEAT_MS;
use cmde_protocol::{Address, Frame, Life, LinkId, Message, Role, pool};
use tokio::time::{Interval, MissedTickBehavior};

use crate::{Credentials, Error, Event, Hub, Listener, Network, random};

pub struct Member {
    pub hub: Hub,
    pub network: Network,
    dispatcher: LinkId,
    join: Join,
    heartbeat: Interval,
}

pub enum MemberEvent {
    /// The dispatcher is there, for the first time or again: call [`Member::join`].
    Connected,
    Order(Order),
    /// From any link but the dispatcher's.
    Peer(Event),
}

impl Member {
    pub fn new(
        credentials: Credentials,
        address: Address,
        listener: Option<Listener>,
        slots: u32,
    ) -> Self {
        let network = Network::new(credentials.keys);
        let mut hub = Hub::new(network.clone(), listener);
        let dispatcher = hub.dial(credentials.dispatcher, Role::Dispatcher);
        let join = Join {
            role: credentials.role,
            instance: random(),
            host: Self::host_name(),
            pid: std::process::id(),
            address,
            slots,
            lives: Vec::new(),
        };
        let mut heartbeat = tokio::time::interval(Duration::from_millis(HEARTBEAT_MS));
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { hub, network, dispatcher, join, heartbeat }
    }

    pub fn host_name() -> String {
        nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Listens for a server: at `quic` if given, and otherwise in the ways that the dispatcher
    /// does, but never beyond this host.
    pub fn listen(credentials: &Credentials, quic: Option<SocketAddr>) -> Result<Listener, Error> {
        let dispatcher = &credentials.dispatcher;
        let loopback = dispatcher.quic.filter(|address| address.ip().is_loopback());
        let address = Address {
            unix: dispatcher.unix.as_ref().map(|_| Listener::fresh_name(credentials.role)),
            quic: quic.or(loopback.map(|address| (address.ip(), 0).into())),
        };
        if address.quic.is_none() && dispatcher.quic.is_some() {
            let cause =
                "this cluster spans hosts: give --listen an address that executors can reach";
            return Err(Error::Quic(cause.into()));
        }
        Network::new(credentials.keys.clone()).listen(address)
    }

    pub fn join(&mut self, lives: Vec<Life>) {
        self.report(Report::Join(Join { lives, ..self.join.clone() }));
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
        loop {
            tokio::select! {
                event = self.hub.next() => {
                    if let Some(event) = self.interpret(event) {
                        return event;
                    }
                }
                _ = self.heartbeat.tick() => {
                    self.report(Report::Heartbeat);
                    pool::sweep();
                }
            }
        }
    }

    fn interpret(&self, event: Event) -> Option<MemberEvent> {
        let (Event::Up(link, _) | Event::Frame(link, _) | Event::Down(link)) = event;
        match event {
            event if link != self.dispatcher => Some(MemberEvent::Peer(event)),
            Event::Up(..) => Some(MemberEvent::Connected),
            Event::Frame(_, Frame { message: Message::Order(order), .. }) => {
                if let Order::Welcome { id, .. } = &order {
                    tracing::info!("joined as {id}");
                }
                Some(MemberEvent::Order(order))
            }
            Event::Frame(..) | Event::Down(_) => None,
        }
    }
}
