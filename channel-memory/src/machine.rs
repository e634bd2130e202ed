//! All the copies that one server holds.

use std::collections::BTreeMap;

use bytes::Bytes;
use cmde_protocol::channel::{Mirror, Request};
use cmde_protocol::control::{Order, Plan, Report};
use cmde_protocol::{AttemptId, ChannelId, ComponentId, Frame, LinkId, Server};

use crate::log::Log;
use crate::primary::Primary;
use crate::spill::Spill;

/// A copy keeps this part of its quota in memory, and the rest on disk.
const MEMORY_PART_OF_QUOTA: u64 = 8;
/// Shared out among all copies, when there are too many for each to have its part.
const SERVER_MEMORY_BYTES: u64 = 2 << 30;

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(LinkId, Frame),
    ToMirror(ComponentId, Frame),
    Report(Report),
    Close(LinkId),
}

#[derive(Default)]
struct MirrorCopy {
    log: Log,
    next_index: u64,
}

struct Attempt {
    plan: Plan,
    /// Repeated to a dispatcher that has been away.
    failure: Option<Report>,
}

pub struct ChannelMemory {
    id: Option<ComponentId>,
    attempts: BTreeMap<AttemptId, Attempt>,
    primaries: BTreeMap<ChannelId, Primary>,
    mirrors: BTreeMap<ChannelId, MirrorCopy>,
    spill: Box<dyn Spill>,
    actions: Vec<Action>,
}

impl ChannelMemory {
    pub fn new(spill: Box<dyn Spill>) -> Self {
        Self {
            id: None,
            attempts: BTreeMap::new(),
            primaries: BTreeMap::new(),
            mirrors: BTreeMap::new(),
            spill,
            actions: Vec::new(),
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        for action in &self.actions {
            if let Action::Report(
                report @ (Report::Diverged(attempt, _) | Report::Unrecoverable(attempt, _)),
            ) = action
                && let Some(attempt) = self.attempts.get_mut(attempt)
            {
                attempt.failure = Some(report.clone());
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// The servers that hold mirrors of this one's channels.
    pub fn mirror_servers(&self) -> impl Iterator<Item = &Server> {
        self.primaries
            .keys()
            .filter_map(|channel| self.attempts[&channel.attempt].plan.mirror(channel.owner))
    }

    pub fn handle_order(&mut self, order: Order) {
        match order {
            Order::Welcome { id, attempts } => {
                self.id = Some(id);
                self.close_unless(|attempt| attempts.contains(&attempt));
                let failures = self.attempts.values().map(|attempt| &attempt.failure);
                let reports =
                    failures.chain(self.primaries.values().map(|primary| &primary.images_report));
                self.actions.extend(reports.flatten().cloned().map(Action::Report));
            }
            Order::Open(plan) => self.open(plan),
            Order::Close(closed) => self.close_unless(|attempt| attempt != closed),
            _ => {}
        }
    }

    fn open(&mut self, plan: Plan) {
        self.actions.push(Action::Report(Report::Opened(plan.attempt)));
        for owner in plan.owners() {
            let channel = ChannelId { attempt: plan.attempt, owner };
            let mirror = plan.mirror(owner).map(|server| server.id);
            if Some(plan.primary(owner).id) == self.id {
                self.primaries
                    .entry(channel)
                    .or_insert_with(|| Primary::new(channel, mirror, plan.log_quota_bytes));
            } else if mirror == self.id {
                self.mirrors.entry(channel).or_default();
            }
        }
        self.attempts.entry(plan.attempt).or_insert(Attempt { plan, failure: None });
    }

    fn close_unless(&mut self, keep: impl Fn(AttemptId) -> bool) {
        self.attempts.retain(|&attempt, _| keep(attempt));
        self.primaries.retain(|channel, _| keep(channel.attempt));
        self.mirrors.retain(|channel, _| keep(channel.attempt));
    }

    fn memory_limit(&self, attempt: AttemptId) -> Option<u64> {
        let quota_bytes = self.attempts.get(&attempt)?.plan.log_quota_bytes;
        let copies = (self.primaries.len() + self.mirrors.len()).max(1) as u64;
        Some((quota_bytes / MEMORY_PART_OF_QUOTA).min(SERVER_MEMORY_BYTES / copies))
    }

    /// A request for a channel that is not here comes from an attempt that has ended.
    pub fn handle_request(&mut self, link: LinkId, request: Request, payload: Bytes) {
        let channel = request.channel;
        let (Some(limit), Some(primary)) =
            (self.memory_limit(channel.attempt), self.primaries.get_mut(&channel))
        else {
            return;
        };
        if let Err(error) = primary.handle(link, request, payload, &mut self.actions) {
            let cause =
                format!("the log of {} cannot be read back from disk: {error}", channel.owner);
            self.actions.push(Action::Report(Report::Unrecoverable(channel.attempt, cause)));
        }
        let spilled = primary.log.spill(limit, self.spill.as_mut());
        if let (Err(error), false) = (&spilled, primary.out_of_room) {
            tracing::warn!(
                "cannot spill the log of {}, so its senders must wait: {error}",
                channel.owner
            );
        }
        primary.out_of_room = spilled.is_err();
        primary.watch_size(&mut self.actions);
    }

    pub fn handle_mirror(&mut self, link: LinkId, message: Mirror, payload: Bytes) {
        match message {
            Mirror::Copy { channel, index, incarnation, entry } => {
                let (Some(limit), Some(copy)) =
                    (self.memory_limit(channel.attempt), self.mirrors.get_mut(&channel))
                else {
                    return;
                };
                if index == copy.next_index {
                    copy.log.apply(incarnation, &entry, payload);
                    copy.next_index += 1;
                    // What cannot be spilled stays in memory, which the primary's quota bounds.
                    let _ = copy.log.spill(limit, self.spill.as_mut());
                }
                self.actions.push(Action::Send(
                    link,
                    Mirror::Copied { channel, next: copy.next_index }.into(),
                ));
            }
            Mirror::Copied { channel, next } => {
                if let Some(primary) = self.primaries.get_mut(&channel) {
                    primary.confirm(next, &mut self.actions);
                }
            }
        }
    }

    /// The link to a mirror's server is up, and what was sent before may have been lost.
    pub fn handle_mirror_connected(&mut self, server: ComponentId) {
        for primary in self.primaries.values().filter(|primary| primary.mirror == Some(server)) {
            primary.resend_to_mirror(server, &mut self.actions);
        }
    }
}
