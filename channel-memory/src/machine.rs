//! All the copies that one server holds, and their changes of role from epoch to epoch.

use std::collections::BTreeMap;
use std::io;
use std::mem::discriminant;

use cmde_protocol::channel::Mirror;
use cmde_protocol::control::{Order, Report, Welcome};
use cmde_protocol::limits::{MIB, WINDOW_BYTES};
use cmde_protocol::ring::{Copies, Plan};
use cmde_protocol::setback::Setback;
use cmde_protocol::{AttemptId, ChannelId, ComponentId, Epoch, Frame, LinkId, Message, Server};

use crate::log::Log;
use crate::mirror::MirrorCopy;
use crate::primary::Primary;
use crate::spill::Spill;

/// A copy keeps this part of its quota in memory, and the rest on disk.
pub(crate) const MEMORY_PART_OF_QUOTA: u64 = 8;
/// Shared out among all copies, when there are too many for each to have its part.
const SERVER_MEMORY_BYTES: u64 = 2 << 30;
/// Shared out likewise, for older runs on their way to mirrors.
const FILL_WINDOW_BYTES: u64 = 256 * MIB as u64;
/// What one link may send ahead of the epoch that it names. Beyond it the link is closed, and its
/// owner sends everything again.
const EARLY_BYTES: usize = 256 * MIB;
const EARLY_FRAME_OVERHEAD_BYTES: usize = 1024;

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(LinkId, Frame),
    ToMirror(ComponentId, Frame),
    Report(Report),
    Close(LinkId),
}

impl Action {
    /// A mirror's answer says all that its earlier ones of the same fill did.
    fn is_outdated_by(&self, link: LinkId, answer: &Mirror) -> bool {
        let Self::Send(to, Frame { message: Message::Mirror(earlier), .. }) = self else {
            return false;
        };
        (*to, earlier.channel, earlier.pairing, earlier.fill)
            == (link, answer.channel, answer.pairing, answer.fill)
    }
}

enum Role {
    Primary(Box<Primary>),
    Mirror(Box<MirrorCopy>),
}

struct Held {
    since: Epoch,
    role: Role,
}

struct Attempt {
    plan: Plan,
    /// Repeated to a dispatcher that has been away.
    alarms: Vec<Report>,
}

/// The size of one log.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub bytes: u64,
    pub memory_bytes: u64,
}

pub struct ChannelMemory {
    id: Option<ComponentId>,
    attempts: BTreeMap<AttemptId, Attempt>,
    /// Those up to it that are not in `attempts` have ended.
    last_attempt: AttemptId,
    copies: BTreeMap<ChannelId, Held>,
    /// Frames from those who heard of an epoch before this server did, and their weight.
    early: BTreeMap<LinkId, (Vec<Frame>, usize)>,
    spill: Box<dyn Spill>,
    disk_trouble: Option<String>,
    has_bad_disk: bool,
    actions: Vec<Action>,
}

impl ChannelMemory {
    pub fn new(spill: Box<dyn Spill>) -> Self {
        Self {
            id: None,
            attempts: BTreeMap::new(),
            last_attempt: AttemptId(0),
            copies: BTreeMap::new(),
            early: BTreeMap::new(),
            spill,
            disk_trouble: None,
            has_bad_disk: false,
            actions: Vec::new(),
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        for action in &self.actions {
            if let Action::Report(
                report @ (Report::Diverged(attempt, _)
                | Report::Strayed(attempt, _)
                | Report::Overflow(attempt, ..)
                | Report::Unrecoverable(attempt, _)),
            ) = action
                && let Some(Attempt { alarms, .. }) = self.attempts.get_mut(attempt)
                && alarms.iter().all(|old| discriminant(old) != discriminant(report))
            {
                alarms.push(report.clone());
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// The servers that this one may have to send copies to.
    pub fn peers(&self) -> impl Iterator<Item = &Server> {
        let has_part = |plan: &&Plan| plan.servers.iter().any(|server| Some(server.id) == self.id);
        let plans = self.attempts.values().map(|attempt| &attempt.plan).filter(has_part);
        plans.flat_map(|plan| &plan.servers).filter(|server| Some(server.id) != self.id)
    }

    pub fn footprints(&self) -> impl Iterator<Item = Footprint> {
        let logs = self.copies.values().flat_map(|held| match &held.role {
            Role::Primary(primary) => vec![&primary.log],
            Role::Mirror(mirror) => mirror.logs().collect(),
        });
        logs.map(|log| Footprint { bytes: log.bytes, memory_bytes: log.memory_bytes })
    }

    /// Panics if the server's state breaks a rule of the protocol. For tests and the simulator.
    pub fn check_invariants(&self) {
        assert!(self.attempts.keys().all(|&attempt| attempt <= self.last_attempt));
        assert!(self.early.values().all(|(_, bytes)| *bytes <= EARLY_BYTES));
        self.copies.keys().for_each(|&channel| self.check_invariants_of(channel));
    }

    /// The part of [`Self::check_invariants`] that a frame about `channel` can affect.
    pub fn check_invariants_of(&self, channel: ChannelId) {
        let Some(Held { since, role }) = self.copies.get(&channel) else { return };
        let copies = self.attempts[&channel.attempt].plan.copies(channel.owner);
        let copies = copies.expect("a copy is of a channel in its attempt's plan");
        let holder =
            self.id.and_then(|id| copies.holder(id)).filter(|holder| holder.since == *since);
        let holder = holder.expect("a server holds only the copies that the plan gives it");
        assert_eq!(matches!(role, Role::Primary(_)), copies.holders[0] == *holder);
        match role {
            Role::Primary(primary) => primary.check_invariants(copies),
            Role::Mirror(mirror) => mirror.check_invariants(copies.pairing(holder), copies.opening),
        }
    }

    pub fn has_ended(&self, attempt: AttemptId) -> bool {
        attempt <= self.last_attempt && !self.attempts.contains_key(&attempt)
    }

    pub fn holds_nothing(&self) -> bool {
        self.copies.is_empty() && self.early.is_empty()
    }

    pub fn handle_order(&mut self, order: Order) {
        match order {
            Order::Welcome(welcome) => self.handle_welcome(welcome),
            Order::Plan(plan) => self.adopt(plan),
            Order::Close(closed) => self.close_unless(|attempt| attempt != closed),
            // The link to the dispatcher sees to these.
            Order::Drain { .. } | Order::Leave => return,
            order => return tracing::warn!("{order:?} is not for a channel memory"),
        }
        for (link, (frames, _)) in std::mem::take(&mut self.early) {
            frames.into_iter().for_each(|frame| self.handle_frame(link, frame));
        }
    }

    fn handle_welcome(&mut self, Welcome { id, plans, last_attempt, .. }: Welcome) {
        // A dispatcher that has forgotten this server's name has forgotten its copies too.
        let is_known = self.id.replace(id) == Some(id);
        self.close_unless(|attempt| is_known && plans.iter().any(|plan| plan.attempt == attempt));
        self.last_attempt = last_attempt;
        plans.into_iter().for_each(|plan| self.adopt(plan));
        let mut reports = vec![Report::DiskTrouble(self.disk_trouble.clone())];
        reports.extend(self.has_bad_disk.then_some(Report::Leaving { within_ms: 0 }));
        reports.extend(self.attempts.values().flat_map(|attempt| attempt.alarms.clone()));
        for held in self.copies.values() {
            if let Role::Primary(primary) = &held.role {
                reports.extend(primary.standing_reports());
            }
        }
        self.actions.extend(reports.into_iter().map(Action::Report));
    }

    fn adopt(&mut self, plan: Plan) {
        let known = self.attempts.get(&plan.attempt);
        if known.is_some_and(|known| known.plan.epoch >= plan.epoch) {
            return;
        }
        self.last_attempt = self.last_attempt.max(plan.attempt);
        let channels: Vec<_> =
            plan.owners().map(|owner| ChannelId { attempt: plan.attempt, owner }).collect();
        for (channel, copies) in channels.iter().zip(&plan.channels) {
            let held = self.copies.remove(channel);
            let held = self.take_role(*channel, held, &plan, copies);
            self.copies.extend(held.map(|held| (*channel, held)));
        }
        let alarms = self.attempts.remove(&plan.attempt).map(|old| old.alarms).unwrap_or_default();
        self.attempts.insert(plan.attempt, Attempt { plan, alarms });
        channels.into_iter().for_each(|channel| self.tend(channel, Ok(())));
    }

    fn take_role(
        &mut self,
        channel: ChannelId,
        held: Option<Held>,
        plan: &Plan,
        copies: &Copies,
    ) -> Option<Held> {
        let holder = copies.holder(self.id?)?;
        let since = holder.since;
        let new_mirror = |log| Role::Mirror(Box::new(MirrorCopy::holding(log)));
        let new_primary = |log| Role::Primary(Box::new(Primary::new(channel, plan, copies, log)));
        let role = match held {
            Some(held) if held.since == since => held.role,
            // A copy from the channel's start has all that is stable, since nothing is without it.
            _ => new_mirror((since == copies.first_epoch()).then(Log::default)),
        };
        let mut role = match (role, copies.holders[0].server == holder.server) {
            (Role::Primary(primary), true) if primary.term == copies.term => Role::Primary(primary),
            (Role::Primary(old), true) => new_primary(old.log),
            (Role::Primary(old), false) => new_mirror(Some(old.log)),
            (Role::Mirror(mirror), false) => Role::Mirror(mirror),
            (Role::Mirror(mirror), true) => {
                let Some(log) = mirror.whole else {
                    let cause = Setback::NoWholeCopy(holder.server, channel.owner);
                    self.actions.push(Action::Report(Report::Unrecoverable(plan.attempt, cause)));
                    return None;
                };
                new_primary(log)
            }
        };
        if let Role::Primary(primary) = &mut role {
            primary.set_mirrors(copies, &mut self.actions);
        }
        Some(Held { since, role })
    }

    fn close_unless(&mut self, keep: impl Fn(AttemptId) -> bool) {
        self.attempts.retain(|&attempt, _| keep(attempt));
        self.copies.retain(|channel, _| keep(channel.attempt));
    }

    /// Takes a frame from a link that another component has dialled. One that names an older epoch,
    /// or an attempt that has ended, is dropped: its sender will hear of the newer.
    pub fn handle_frame(&mut self, link: LinkId, frame: Frame) {
        let (channel, epoch) = match &frame.message {
            Message::ChannelRequest(request) => (request.channel, request.term),
            Message::Mirror(message) => (message.channel, message.pairing),
            _ => return self.actions.push(Action::Close(link)),
        };
        let plan = self.attempts.get(&channel.attempt).map(|attempt| &attempt.plan);
        if plan.map_or(channel.attempt > self.last_attempt, |plan| epoch > plan.epoch) {
            return self.keep_early(link, frame);
        }
        let pairing = || {
            let copies = plan?.copies(channel.owner)?;
            Some(copies.pairing(copies.holder(self.id?)?))
        };
        let mut outcome = Ok(());
        match (frame.message, self.copies.get_mut(&channel).map(|held| &mut held.role)) {
            (Message::ChannelRequest(request), Some(Role::Primary(primary)))
                if primary.term == epoch =>
            {
                outcome = primary.handle(link, request, frame.payload, &mut self.actions);
            }
            (Message::Mirror(message), Some(Role::Mirror(mirror))) if pairing() == Some(epoch) => {
                if let Some(answer) = mirror.handle(message, frame.payload) {
                    self.actions.pop_if(|last| last.is_outdated_by(link, &answer));
                    self.actions.push(Action::Send(link, answer.into()));
                }
            }
            _ => return,
        }
        self.tend(channel, outcome);
    }

    fn keep_early(&mut self, link: LinkId, frame: Frame) {
        let (frames, bytes) = self.early.entry(link).or_default();
        *bytes += frame.payload.len() + EARLY_FRAME_OVERHEAD_BYTES;
        frames.push(frame);
        if *bytes > EARLY_BYTES {
            self.handle_link_down(link);
            self.actions.push(Action::Close(link));
        }
    }

    pub fn handle_link_down(&mut self, link: LinkId) {
        self.early.remove(&link);
        let unread = Vec::from_iter(self.copies.iter_mut().filter_map(|(&channel, held)| {
            let Role::Primary(primary) = &mut held.role else { return None };
            primary.handle_link_down(link).then_some(channel)
        }));
        unread.into_iter().for_each(|channel| self.tend(channel, Ok(())));
    }

    /// Takes what a mirror's server says on the link that this one has dialled.
    pub fn handle_answer(&mut self, from: ComponentId, answer: Mirror) {
        let channel = answer.channel;
        if let Some(Held { role: Role::Primary(primary), .. }) = self.copies.get_mut(&channel) {
            primary.handle_answer(from, answer, &mut self.actions);
            self.tend(channel, Ok(()));
        }
    }

    /// The link to a peer is up, and what was sent before may have been lost.
    pub fn handle_connected(&mut self, server: ComponentId) {
        for channel in self.copies.keys().copied().collect::<Vec<_>>() {
            if let Some(Held { role: Role::Primary(primary), .. }) = self.copies.get_mut(&channel) {
                primary.handle_connected(server, &mut self.actions);
                self.tend(channel, Ok(()));
            }
        }
    }

    /// After any change to a copy: sends what is due, and spills what does not fit.
    fn tend(&mut self, channel: ChannelId, mut read: io::Result<()>) {
        let count = self.copies.len() as u64;
        let (Some(held), Some(attempt)) =
            (self.copies.get_mut(&channel), self.attempts.get(&channel.attempt))
        else {
            return;
        };
        let limit =
            (attempt.plan.log_quota_bytes / MEMORY_PART_OF_QUOTA).min(SERVER_MEMORY_BYTES / count);
        let log = match &mut held.role {
            Role::Primary(primary) => {
                let window_bytes = (FILL_WINDOW_BYTES / count).clamp(1, WINDOW_BYTES);
                read = read.and_then(|()| primary.serve(window_bytes, &mut self.actions));
                Some(&mut primary.log)
            }
            Role::Mirror(mirror) => mirror.newest(),
        };
        // What cannot be spilled stays in memory, which the primary's quota bounds.
        let overflowing = log.filter(|log| log.memory_bytes > limit);
        let spilled = overflowing.map(|log| log.spill(limit, self.spill.as_mut()));
        if let Role::Primary(primary) = &mut held.role {
            primary.watch_size(matches!(spilled, Some(Err(_))), &mut self.actions);
        }
        if let Some(spilled) =
            spilled.filter(|spilled| spilled.is_err() != self.disk_trouble.is_some())
        {
            self.disk_trouble = spilled.err().map(|error| error.to_string());
            self.actions.push(Action::Report(Report::DiskTrouble(self.disk_trouble.clone())));
        }
        // A disk that gives bad data is not to be trusted with any log. The mirrors take over.
        if let Err(error) = read
            && !std::mem::replace(&mut self.has_bad_disk, true)
        {
            let owner = channel.owner;
            tracing::warn!("leaving, since the log of {owner} cannot be read back: {error}");
            self.actions.push(Action::Report(Report::Leaving { within_ms: 0 }));
        }
    }
}
