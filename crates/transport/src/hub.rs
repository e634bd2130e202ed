//! Many links as one queue of events, which is what a state machine wants.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use cmde_protocol::access::{self, Admission};
use cmde_protocol::chaos::Way;
use cmde_protocol::limits::MIB;
use cmde_protocol::{Address, Frame, LinkId, Role, codec};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::network_emulation::Detour;
use crate::{Error, Link, Listener, Network, seldom};

/// Flow control keeps queues far below this. A peer that lets one reach it has stopped reading.
const QUEUED_BYTES: usize = 2048 * MIB;
/// Charged to each frame for its message.
const FRAME_OVERHEAD_BYTES: usize = 256;
/// Of a frame that can wait for others to share its system call, and its wake-up of the peer.
const LONGEST_WAIT: Duration = Duration::from_millis(10);
/// With so many answers unread, a user's further requests wait.
const UNREAD_ANSWERS: usize = 64;
const GUEST_STAY: Duration = Duration::from_secs(5);
const FIRST_REDIAL: Duration = Duration::from_millis(5);
const SLOWEST_REDIAL: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub enum Event {
    Up(LinkId, access::Peer),
    Frame(LinkId, Frame),
    /// Frames sent on the link may have been lost.
    Down(LinkId),
}

enum Signal {
    Up(access::Peer, Outlet),
    Frame(Frame),
    Down,
}

struct Outlet {
    frames: mpsc::UnboundedSender<Frame>,
    queued_bytes: Arc<AtomicUsize>,
}

/// Lets another thread put frames on a link. It does not keep the link open.
pub(crate) struct SideDoor {
    frames: mpsc::WeakUnboundedSender<Frame>,
    queued_bytes: Arc<AtomicUsize>,
}

impl SideDoor {
    pub fn send(&self, frame: Frame) {
        if let Some(frames) = self.frames.upgrade() {
            self.queued_bytes.fetch_add(weight(&frame), Ordering::Relaxed);
            let _ = frames.send(frame);
        }
    }
}

struct Peer {
    task: JoinHandle<()>,
    /// Set only once `Up` has been handed out, so that nothing overtakes what the owner resends.
    outlet: Option<Outlet>,
    /// The role that was dialled. Such a link is made again.
    dialled: Option<Role>,
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

type Signals = mpsc::Sender<(LinkId, Signal)>;

pub struct Hub {
    network: Network,
    listener: Option<Listener>,
    peers: HashMap<LinkId, Peer>,
    next_id: u64,
    signals: Signals,
    inbox: mpsc::Receiver<(LinkId, Signal)>,
    closed: Vec<LinkId>,
    late_in: Detour<Signal>,
    /// Each with its own link's queue, so that it cannot go out on the next.
    late_out: Detour<(mpsc::UnboundedSender<Frame>, Frame)>,
}

impl Hub {
    pub fn new(network: Network, listener: Option<Listener>) -> Self {
        let (signals, inbox) = mpsc::channel(64);
        Self {
            network,
            listener,
            peers: HashMap::new(),
            next_id: 0,
            signals,
            inbox,
            closed: Vec::new(),
            late_in: Detour::new(),
            late_out: Detour::new(),
        }
    }

    fn add<F>(
        &mut self,
        runtime: &Handle,
        dialled: Option<Role>,
        task: impl FnOnce(LinkId, Signals) -> F,
    ) -> LinkId
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.next_id += 1;
        let id = LinkId(self.next_id);
        let task = runtime.spawn(task(id, self.signals.clone()));
        self.peers.insert(id, Peer { task, outlet: None, dialled });
        id
    }

    /// A link that is made again, under the same id, each time it breaks.
    pub fn dial(&mut self, address: Address, role: Role) -> LinkId {
        self.dial_on(&Handle::current(), address, role)
    }

    /// As [`Hub::dial`], for a link that another thread carries.
    pub(crate) fn dial_on(&mut self, runtime: &Handle, address: Address, role: Role) -> LinkId {
        self.keep_dialling(runtime, None, address, role)
    }

    /// Like [`Hub::dial`], but tells why if the first call fails.
    pub async fn connect(&mut self, address: Address, role: Role) -> Result<LinkId, Error> {
        let link = self.network.connect(&address, role).await?;
        Ok(self.keep_dialling(&Handle::current(), Some(link), address, role))
    }

    fn keep_dialling(
        &mut self,
        runtime: &Handle,
        mut first: Option<Link>,
        address: Address,
        role: Role,
    ) -> LinkId {
        let network = self.network.clone();
        self.add(runtime, Some(role), |id, signals| async move {
            let mut pause = FIRST_REDIAL;
            loop {
                let link = match first.take() {
                    Some(link) => Ok(link),
                    None => network.connect(&address, role).await,
                };
                match link {
                    Ok(link) => {
                        let began = tokio::time::Instant::now();
                        carry(id, link, &signals).await;
                        if began.elapsed() > SLOWEST_REDIAL {
                            pause = FIRST_REDIAL;
                        }
                    }
                    Err(error) if pause == FIRST_REDIAL => {
                        tracing::info!("waiting for a {role}: {error}")
                    }
                    Err(_) => {}
                }
                tokio::time::sleep(pause).await;
                pause = SLOWEST_REDIAL.min(pause * 2);
            }
        })
    }

    pub fn is_up(&self, id: LinkId) -> bool {
        self.peers.get(&id).is_some_and(|peer| peer.outlet.is_some())
    }

    pub(crate) fn side_door(&self, id: LinkId) -> Option<SideDoor> {
        let Outlet { frames, queued_bytes } = self.peers.get(&id)?.outlet.as_ref()?;
        Some(SideDoor { frames: frames.downgrade(), queued_bytes: queued_bytes.clone() })
    }

    /// Queues a frame, or drops it if the link is down.
    pub fn send(&mut self, id: LinkId, frame: impl Into<Frame>) {
        let Some(outlet) = self.peers.get(&id).and_then(|peer| peer.outlet.as_ref()) else {
            return;
        };
        let frame = frame.into();
        if outlet.queued_bytes.fetch_add(weight(&frame), Ordering::Relaxed) > QUEUED_BYTES {
            tracing::warn!("closing a link whose peer has stopped reading");
            self.reset(id);
        } else if let Some(turn) = self.late_out.turn(id, self.due(id, Way::Out)) {
            self.late_out.hold(id, (outlet.frames.clone(), frame), turn);
        } else {
            // If the link has just broken, `Down` is on its way.
            let _ = outlet.frames.send(frame);
        }
    }

    fn due(&self, id: LinkId, way: Way) -> Option<tokio::time::Instant> {
        let is_with_dispatcher =
            || self.peers.get(&id).is_some_and(|peer| peer.dialled == Some(Role::Dispatcher));
        self.network.emulation.due(way, is_with_dispatcher)
    }

    /// Breaks a link. `Down` follows, and a dialled link is made again.
    pub fn reset(&mut self, id: LinkId) {
        match self.peers.get_mut(&id) {
            Some(peer) if peer.dialled.is_some() => peer.outlet = None,
            Some(_) => {
                self.forget(id);
                self.closed.push(id);
            }
            None => {}
        }
    }

    /// Ends a link for good, with no further event.
    pub fn forget(&mut self, id: LinkId) {
        self.peers.remove(&id);
    }

    /// An event that is already there.
    pub fn try_next(&mut self) -> Option<Event> {
        if let Some(id) = self.closed.pop() {
            return Some(Event::Down(id));
        }
        loop {
            let (id, signal) = self.inbox.try_recv().ok()?;
            if let Some(event) = self.admit(id, signal) {
                return Some(event);
            }
        }
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Event {
        std::future::poll_fn(|context| self.poll_next(context)).await
    }

    pub(crate) fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        if let Some(id) = self.closed.pop() {
            return Poll::Ready(Event::Down(id));
        }
        while let Some(Poll::Ready(link)) =
            self.listener.as_mut().map(|listener| listener.poll_accept(context))
        {
            let task = |id, signals| async move { carry(id, link, &signals).await };
            self.add(&Handle::current(), None, task);
        }
        while let Poll::Ready((_, (queue, frame))) = self.late_out.poll_next(context) {
            let _ = queue.send(frame);
        }
        loop {
            let event = if let Poll::Ready((id, signal)) = self.late_in.poll_next(context) {
                self.interpret(id, signal)
            } else if let Poll::Ready(Some((id, signal))) = self.inbox.poll_recv(context) {
                self.admit(id, signal)
            } else {
                return Poll::Pending;
            };
            if let Some(event) = event {
                return Poll::Ready(event);
            }
        }
    }

    fn admit(&mut self, id: LinkId, signal: Signal) -> Option<Event> {
        let Some(turn) = self.late_in.turn(id, self.due(id, Way::In)) else {
            return self.interpret(id, signal);
        };
        self.late_in.hold(id, signal, turn);
        None
    }

    fn interpret(&mut self, id: LinkId, signal: Signal) -> Option<Event> {
        let peer = self.peers.get_mut(&id)?;
        match signal {
            Signal::Up(who, outlet) => {
                peer.outlet = Some(outlet);
                Some(Event::Up(id, who))
            }
            Signal::Frame(frame) => peer.outlet.is_some().then_some(Event::Frame(id, frame)),
            Signal::Down => {
                peer.outlet = None;
                if peer.dialled.is_none() {
                    self.forget(id);
                }
                Some(Event::Down(id))
            }
        }
    }
}

fn weight(frame: &Frame) -> usize {
    FRAME_OVERHEAD_BYTES + frame.payload.len()
}

/// Moves frames both ways until the link breaks.
async fn carry(id: LinkId, link: Link, signals: &Signals) {
    let Link { mut reader, mut writer, peer } = link;
    let is_a_user = matches!(peer, access::Peer::Guest | access::Peer::Member(Role::Client, _));
    let (frames, mut queue) = mpsc::unbounded_channel();
    let queued_bytes = Arc::new(AtomicUsize::new(0));
    let outlet = Outlet { frames, queued_bytes: queued_bytes.clone() };
    let signal = async |signal| signals.send((id, signal)).await.map_err(|_| Error::Closed);
    let read = async {
        signal(Signal::Up(peer, outlet)).await?;
        loop {
            while is_a_user
                && queued_bytes.load(Ordering::Relaxed) > UNREAD_ANSWERS * FRAME_OVERHEAD_BYTES
            {
                tokio::time::sleep(LONGEST_WAIT).await;
            }
            signal(Signal::Frame(reader.receive().await?)).await?;
        }
    };
    let write = async {
        writer.lends = true;
        let mut flush_time = pin!(tokio::time::sleep(LONGEST_WAIT));
        let (mut is_waiting, mut is_urgent) = (false, false);
        loop {
            tokio::select! {
                biased;
                () = &mut flush_time, if is_waiting && !is_urgent => is_urgent = true,
                next = queue.recv() => {
                    let Some(frame) = next else { return writer.flush().await };
                    queued_bytes.fetch_sub(weight(&frame), Ordering::Relaxed);
                    is_urgent |= !frame.message.can_wait();
                    if !is_urgent && !std::mem::replace(&mut is_waiting, true) {
                        flush_time.as_mut().reset(tokio::time::Instant::now() + LONGEST_WAIT);
                    }
                    writer.queue(frame).await?;
                }
            }
            if is_urgent && queue.is_empty() {
                writer.flush().await?;
                (is_waiting, is_urgent) = (false, false);
            }
        }
    };
    let outcome: Result<(), Error> = tokio::select! {
        outcome = seldom(read) => outcome,
        outcome = seldom(write) => outcome,
        () = tokio::time::sleep(GUEST_STAY), if peer == access::Peer::Guest => Ok(()),
    };
    // The peer cannot read this frame either, and so learns the same from its header.
    if let Err(Error::Frame(error @ codec::Error::Version { .. })) = &outcome {
        writer.refuse(error.to_string()).await;
        let _ = signal(Signal::Frame(Admission::Refused(error.to_string()).into())).await;
    }
    if let Err(Error::Frame(error)) = outcome {
        tracing::warn!("closing a link: {error}");
    }
    let _ = signal(Signal::Down).await;
}
