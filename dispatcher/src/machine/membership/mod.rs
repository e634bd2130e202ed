//! Who is in the cluster, on which link, and how lately each was heard.

mod reach;

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::access::KeyId;
use cmde_protocol::control::{Join, Order, Stores};
use cmde_protocol::limits::RANKS;
use cmde_protocol::{ComponentId, LinkId, Role, Server};

use super::{Ready, Send, Timer, Timers, Tracked};
use crate::records::MemberRecord;

const HEARTBEATS_IN_TIMEOUT: u64 = 5;
/// What cannot be replaced is waited for this many times as long as a silent component: a channel's
/// last copy, a savepoint's servers, and an attached job's submitter.
const GRACE_IN_TIMEOUTS: u64 = 12;
/// A local link that closes has almost always lost its process. This allows for the exception.
const LOCAL_GRACE_MS: u64 = 1_000;
/// A component that has been told to leave is taken for gone after this.
const FAREWELL_MS: u64 = 1_000;
const LOST_MEMBERS_KEPT: usize = 1_000;
const MEMBERS: usize = 20_000;

/// Kept for each member that is up.
#[derive(Default)]
struct Presence {
    link: Option<LinkId>,
    heard_ms: u64,
    /// A heartbeat has followed its join, so all that comes with a join is in.
    has_settled: bool,
    is_dismissed: bool,
    disk_trouble: Option<String>,
    /// The channel memories that it cannot reach, and since when.
    unreached: BTreeMap<ComponentId, u64>,
    /// Who cannot reach it, and until when it is avoided.
    avoided: Option<(ComponentId, u64)>,
    /// Until when an executor that reaches no channel memory is given no ranks.
    cut_off_until_ms: Option<u64>,
}

pub struct Membership {
    timeout_ms: u64,
    started_ms: u64,
    records: Tracked<Vec<MemberRecord>>,
    presence: BTreeMap<ComponentId, Presence>,
    /// The lost servers that are waited for, for the sake of what they alone have.
    missed: BTreeSet<ComponentId>,
    /// When a channel memory was last marked to go. The others must show that they are still there.
    doubted_at_ms: u64,
}

impl Membership {
    /// Gives the members that the last dispatcher counted on time to call this one.
    pub fn new(
        mut records: Vec<MemberRecord>,
        own: &Join,
        awaited: impl Iterator<Item = ComponentId>,
        timeout_ms: u64,
        timers: &mut Timers,
    ) -> Self {
        records.iter_mut().for_each(|member| member.is_up &= member.id.role != Role::Dispatcher);
        let up = records.iter().filter(|member| member.is_up);
        let presence = BTreeMap::from_iter(up.map(|member| (member.id, Presence::default())));
        presence.keys().for_each(|&id| timers.set(Timer::Silence(id), timeout_ms));
        let (records, missed) = (Tracked::stored(records), BTreeSet::new());
        let started_ms = timers.now_ms();
        let mut members =
            Self { timeout_ms, started_ms, records, presence, missed, doubted_at_ms: 0 };
        awaited.for_each(|server| members.miss(server, members.grace_ms(), timers));
        members.enrol(own);
        members
    }

    pub fn take_change(&mut self) -> bool {
        self.records.take_change()
    }

    pub fn timeout_ms(&self) -> u64 {
        self.timeout_ms
    }

    pub fn heartbeat_ms(&self) -> u64 {
        self.timeout_ms / HEARTBEATS_IN_TIMEOUT
    }

    pub fn grace_ms(&self) -> u64 {
        self.timeout_ms * GRACE_IN_TIMEOUTS
    }

    fn enrol(&mut self, join: &Join) -> ComponentId {
        let members = self.records.edit();
        if let Some(member) = members.iter_mut().find(|member| {
            (member.id.role, member.instance) == (join.role, join.instance)
                && member.key == join.key
        }) {
            (member.is_up, member.has_left) = (true, false);
            return member.id;
        }
        let peers = members.iter().filter(|member| member.id.role == join.role);
        let last = peers.map(|member| member.id.number).max();
        let id = ComponentId { role: join.role, number: last.unwrap_or(0) + 1 };
        let Join { instance, home, pid, .. } = *join;
        let host = join.host.chars().take(255).collect();
        members.push(MemberRecord {
            id,
            instance,
            home,
            host,
            pid,
            address: join.address.clone(),
            slots: join.slots.min(RANKS),
            cpu: join.cpu,
            memory_bytes: join.memory_bytes,
            labels: join.labels.clone(),
            abilities: join.abilities.clone(),
            key: join.key,
            is_up: true,
            has_left: false,
            drain_until_ms: None,
        });
        // Only a member of this role is forgotten, and the new one's number is above its, so that no number comes twice.
        if members.len() > self.presence.len() + LOST_MEMBERS_KEPT
            && let Some(oldest) = members.iter().position(|member| {
                !member.is_up && member.id.role == id.role && !self.missed.contains(&member.id)
            })
        {
            members.remove(oldest);
        }
        id
    }

    pub fn may_admit(&self, role: Role) -> bool {
        !matches!(role, Role::Dispatcher | Role::Client) && self.presence.len() < MEMBERS
    }

    pub fn admit(
        &mut self,
        link: LinkId,
        join: &Join,
        timers: &mut Timers,
        ready: &mut Ready,
    ) -> ComponentId {
        let id = self.enrol(join);
        tracing::info!("{id} has joined, as process {} on {}", join.pid, join.host);
        ready.sends.extend(self.link_of(id).map(Send::Close));
        let presence =
            Presence { link: Some(link), heard_ms: timers.now_ms(), ..Presence::default() };
        self.presence.insert(id, presence);
        timers.set(Timer::Silence(id), self.timeout_ms);
        self.stop_missing(id, timers);
        id
    }

    /// The members that had the same state directory before this one, and so have ended.
    pub fn forerunners(&self, id: ComponentId, home: u64) -> Vec<ComponentId> {
        let key = self.key_of(id);
        let same =
            self.all().filter(|old| (old.id.role, old.home, old.key) == (id.role, home, key));
        same.map(|old| old.id).filter(|&old| self.link_of(old).is_none()).collect()
    }

    pub fn note_heard(&mut self, id: ComponentId, timers: &mut Timers) {
        let Some(presence) = self.presence.get_mut(&id) else { return };
        presence.heard_ms = timers.now_ms();
        if !presence.is_dismissed {
            timers.set(Timer::Silence(id), self.timeout_ms);
        }
    }

    pub fn note_disk_trouble(&mut self, id: ComponentId, cause: Option<String>) {
        let cause = cause.map(|cause| cause.chars().take(255).collect());
        self.presence.entry(id).and_modify(|presence| presence.disk_trouble = cause);
    }

    /// If the member is to be taken for lost, returns how long what only it has is waited for.
    pub fn note_link_down(&mut self, id: ComponentId, is_local: bool) -> Option<u64> {
        let presence = self.presence.get_mut(&id)?;
        if presence.is_dismissed || is_local {
            return Some(if presence.is_dismissed { 0 } else { LOCAL_GRACE_MS });
        }
        (presence.link, presence.has_settled) = (None, false);
        None
    }

    /// The members that have been silent too long, each with how long what only it has is waited for.
    pub fn silent(&self, timers: &Timers) -> Vec<(ComponentId, u64)> {
        timers.due(|timer| {
            let Timer::Silence(id) = timer else { return None };
            Some((id, if self.presence[&id].is_dismissed { 0 } else { self.grace_ms() }))
        })
    }

    /// `grace_ms` is how long a channel's last copy is waited for.
    pub fn lose(&mut self, id: ComponentId, grace_ms: u64, timers: &mut Timers, ready: &mut Ready) {
        let is_dismissed = self.presence.get(&id).is_some_and(|presence| presence.is_dismissed);
        // If it is only frozen, it will find the link closed, and join again.
        ready.sends.extend(self.link_of(id).map(Send::Close));
        self.presence.remove(&id);
        timers.stop(Timer::Silence(id));
        for member in self.records.edit().iter_mut().filter(|member| member.id == id) {
            (member.is_up, member.has_left) = (false, member.has_left || is_dismissed);
            tracing::info!("{id} {}", if member.has_left { "has left" } else { "is lost" });
        }
        // A checkpoint server's disk outlives its process, so it is worth waiting for a restart.
        let restart_ms = if grace_ms == 0 { 0 } else { 2 * self.timeout_ms };
        match id.role {
            Role::ChannelMemory => self.miss(id, grace_ms, timers),
            Role::CheckpointServer => self.miss(id, grace_ms.max(restart_ms), timers),
            Role::Executor | Role::Dispatcher | Role::Client => {}
        }
    }

    fn miss(&mut self, id: ComponentId, for_ms: u64, timers: &mut Timers) {
        self.missed.insert(id);
        timers.set(Timer::Return(id), for_ms);
    }

    pub fn stop_missing(&mut self, id: ComponentId, timers: &mut Timers) {
        self.missed.remove(&id);
        timers.stop(Timer::Return(id));
    }

    /// Of the members that are up, just these are to end with this dispatcher.
    pub fn set_leaving(&mut self, leaving: &[ComponentId]) {
        let up = self.records.edit().iter_mut().filter(|member| member.is_up);
        up.for_each(|member| member.has_left = leaving.contains(&member.id));
    }

    pub fn note_own_end(&mut self) {
        let up = self.records.edit().iter_mut().filter(|member| member.is_up);
        up.for_each(|member| member.has_left |= member.id.role == Role::Dispatcher);
    }

    /// At a dispatcher's start, the members that have ended with the last one.
    pub fn leaving(&self) -> impl Iterator<Item = ComponentId> {
        self.all().filter(|member| member.is_up && member.has_left).map(|member| member.id)
    }

    /// A member that is to leave is given no new work. Returns whether it is up.
    pub fn drain(&mut self, id: ComponentId, until_ms: u64) -> Result<bool, String> {
        if id.role == Role::Dispatcher {
            return Err(
                "a dispatcher has nothing to hand over: end it, and start one on the same state"
                    .into(),
            );
        }
        let member = self.records.edit().iter_mut().find(|member| member.id == id);
        let member = member
            .ok_or_else(|| format!("there is no {id}: `cmde status` lists the components"))?;
        if member.is_up {
            member.drain_until_ms = Some(until_ms.min(member.drain_until_ms.unwrap_or(until_ms)));
        }
        Ok(member.is_up)
    }

    /// The members that are to leave and have not been dismissed, each with its deadline.
    pub fn draining(&self) -> impl Iterator<Item = (ComponentId, u64)> {
        let up = self.all().filter(|member| member.is_up);
        up.filter_map(|member| Some((member.id, member.drain_until_ms?)))
            .filter(|(id, _)| !self.presence[id].is_dismissed)
    }

    pub fn dismiss(&mut self, id: ComponentId, timers: &mut Timers, ready: &mut Ready) {
        self.order(id, Order::Leave, ready);
        self.presence.entry(id).and_modify(|presence| presence.is_dismissed = true);
        timers.set(Timer::Silence(id), FAREWELL_MS);
    }

    pub fn doubt_channel_memories(&mut self, timers: &mut Timers) {
        self.doubted_at_ms = timers.now_ms();
        timers.arrange_now();
    }

    /// Dropped if the member has no link. What it has missed is made up when it joins again.
    pub fn order(&self, id: ComponentId, order: Order, ready: &mut Ready) {
        if let Some(link) = self.link_of(id) {
            ready.send(link, order);
        }
    }

    /// As [`Self::order`], for those who know nothing of links.
    pub fn orders(&self, ready: &mut Ready) -> impl FnMut(ComponentId, Order) {
        |id, order| self.order(id, order, ready)
    }

    pub fn broadcast(&self, role: Role, order: &Order, ready: &mut Ready) {
        self.up(role).for_each(|member| self.order(member.id, order.clone(), ready));
    }

    /// With those that have been lost.
    pub fn all(&self) -> impl Iterator<Item = &MemberRecord> + Clone {
        self.records.iter()
    }

    pub fn get(&self, id: ComponentId) -> Option<&MemberRecord> {
        self.all().find(|member| member.id == id)
    }

    pub fn up(&self, role: Role) -> impl Iterator<Item = &MemberRecord> {
        self.all().filter(move |member| member.is_up && member.id.role == role)
    }

    pub fn has_any(&self, role: Role) -> bool {
        self.up(role).next().is_some()
    }

    /// The members that can keep their work.
    pub fn staying(&self, role: Role) -> impl Iterator<Item = &MemberRecord> {
        self.up(role)
            .filter(|member| member.drain_until_ms.is_none() && !self.is_cut_off(member.id))
    }

    /// The members that can be given new work.
    pub fn linked(&self, role: Role) -> impl Iterator<Item = &MemberRecord> {
        self.staying(role).filter(|member| self.link_of(member.id).is_some())
    }

    pub fn at(&self, link: LinkId) -> Option<ComponentId> {
        self.presence.iter().find(|(_, presence)| presence.link == Some(link)).map(|(id, _)| *id)
    }

    pub fn link_of(&self, id: ComponentId) -> Option<LinkId> {
        self.presence.get(&id)?.link
    }

    pub fn key_of(&self, id: ComponentId) -> Option<KeyId> {
        self.get(id)?.key
    }

    pub fn is_up(&self, id: ComponentId) -> bool {
        self.presence.contains_key(&id)
    }

    pub fn is_missed(&self, id: ComponentId) -> bool {
        self.missed.contains(&id)
    }

    pub fn has_disk_trouble(&self, id: ComponentId) -> bool {
        self.presence.get(&id).is_some_and(|presence| presence.disk_trouble.is_some())
    }

    /// Whether the member has spoken within half of the timeout.
    pub fn is_heard(&self, id: ComponentId, now_ms: u64) -> bool {
        let linked = self.presence.get(&id).filter(|presence| presence.link.is_some());
        linked.is_some_and(|presence| now_ms - presence.heard_ms <= self.timeout_ms / 2)
    }

    /// Whether another copy of a channel may be dropped on the strength of this member's.
    pub fn is_vouched_for(&self, id: ComponentId, now_ms: u64) -> bool {
        self.is_heard(id, now_ms) && self.presence[&id].heard_ms >= self.doubted_at_ms
    }

    /// Whether every checkpoint server that is up has told which images it has.
    pub fn have_stores_settled(&self) -> bool {
        self.up(Role::CheckpointServer).all(|member| self.presence[&member.id].has_settled)
    }

    pub fn stores(&self) -> Stores {
        let up = self.up(Role::CheckpointServer);
        let (leaving, staying): (Vec<_>, Vec<_>) =
            up.partition(|member| member.drain_until_ms.is_some());
        // An image goes to neighbours in the list, so hosts take turns in it.
        let mut seen: BTreeMap<&str, usize> = BTreeMap::new();
        let mut turns = Vec::new();
        for member in staying {
            let turn = seen.entry(&member.host).or_default();
            turns.push((std::mem::replace(turn, *turn + 1), member));
        }
        turns.sort_by_key(|(turn, member)| (*turn, &member.host));
        Stores {
            staying: turns.into_iter().map(|(_, member)| member.server()).collect(),
            leaving: leaving.into_iter().map(MemberRecord::server).collect(),
            awaits_return: self.missed.iter().any(|server| server.role == Role::CheckpointServer),
        }
    }

    /// Whether a job is older than this dispatcher, whose members may still be on their way.
    pub fn is_gathering_for(&self, submitted_ms: u64, now_ms: u64) -> bool {
        submitted_ms < self.started_ms && now_ms < self.started_ms + self.timeout_ms
    }

    /// What is amiss with the servers, for the users of every running job.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if !self.has_any(Role::CheckpointServer) {
            warnings.push(
                "there is no checkpoint server, so ranks take no images until one joins".into(),
            );
        }
        for (server, presence) in &self.presence {
            if let Some((other, _)) = presence.avoided {
                warnings.push(format!("{other} cannot reach {server}, so that is avoided where there is another: check its --listen, and firewalls"));
            }
            let Some(cause) = &presence.disk_trouble else { continue };
            let effect = match server.role {
                Role::CheckpointServer => "it keeps the images that it has, but takes no new ones",
                _ => "its logs stay in memory, and sends wait for their receives",
            };
            warnings.push(format!(
                "{server} cannot write to its disk: {cause}; until there is room, {effect}"
            ));
        }
        warnings
    }

    pub fn check_invariants(&self, timers: &Timers) {
        let up = self.all().filter(|member| member.is_up && member.id.role != Role::Dispatcher);
        let up = BTreeSet::from_iter(up.map(|member| member.id));
        let present = self.presence.keys();
        assert!(up.iter().eq(present), "the members that are up are those that are present");
        let (mut silences, mut returns) = (Vec::new(), Vec::new());
        for timer in timers.all() {
            silences.extend(if let Timer::Silence(id) = timer { Some(id) } else { None });
            returns.extend(if let Timer::Return(id) = timer { Some(id) } else { None });
        }
        assert!(up.iter().eq(&silences), "each member that is up is lost if it stays silent");
        assert!(self.missed.iter().eq(&returns), "no lost server is waited for without end");
        let links = Vec::from_iter(self.presence.values().filter_map(|presence| presence.link));
        assert_eq!(BTreeSet::from_iter(&links).len(), links.len(), "a link is one member's");
    }
}

impl MemberRecord {
    pub fn server(&self) -> Server {
        Server { id: self.id, address: self.address.clone() }
    }
}
