//! Faults: how often they come by themselves, and those that users inject.

mod aim;
mod injector;
mod rate;

use cmde_protocol::ComponentId;
use cmde_protocol::chaos::{Fault, FaultKind, Target};
use cmde_protocol::client::Refusal;

pub use self::aim::{Victim, aim};
pub use self::injector::Injector;
pub use self::rate::FaultRate;
use super::{Membership, Tracked};

/// What the cluster as a whole knows of injected faults.
pub struct Chaos {
    is_allowed: bool,
    /// As in [`crate::records::Cluster`].
    last_ticket: Tracked<Option<u64>>,
}

impl Chaos {
    pub fn new(is_allowed: bool, last_ticket: Option<u64>) -> Self {
        Self { is_allowed, last_ticket: Tracked::stored(last_ticket) }
    }

    pub fn last_ticket(&self) -> Option<u64> {
        *self.last_ticket
    }

    pub fn note_ticket(&mut self, ticket: u64) {
        *self.last_ticket.edit() = Some(ticket);
    }

    pub fn take_change(&mut self) -> bool {
        self.last_ticket.take_change()
    }

    pub fn check(&self, faults: &[Fault], members: &Membership) -> Result<(), Refusal> {
        if !faults.is_empty() && !self.is_allowed {
            return Err("this cluster takes no injected faults: its administrator can start it with --allow-chaos".into());
        }
        let up = || members.all().filter(|member| member.is_up);
        // A recorded scenario names those that took the places of its victims.
        let ending =
            faults.iter().filter(|fault| matches!(fault.kind, FaultKind::Kill | FaultKind::Drain));
        let ended = Vec::from_iter(ending.flat_map(|fault| &fault.targets));
        let may_come = |id: ComponentId| {
            let known = members.all().filter(|member| member.id.role == id.role);
            let last = known.map(|member| member.id.number).max().unwrap_or(0);
            let is_earlier = |target: &&&Target| matches!(target, Target::Named(other) if other.role == id.role && *other < id);
            id.number > last
                && (id.number - last) as usize <= ended.iter().filter(is_earlier).count()
        };
        let is_there = |target: &&Target| match target {
            Target::Named(id) => up().any(|member| member.id == *id) || may_come(*id),
            Target::Host(Some(name)) => up().any(|member| member.host == *name),
            _ => true,
        };
        faults.iter().try_for_each(|fault| match fault.targets.iter().find(|target| !is_there(target)) {
            Some(target) => Err(fault.refusal(format!(
                "names {target}, which is not up: `cmde status` lists those that are, --executors gives a private cluster more, and a role draws one, as in kill:executor@2s"
            ))),
            None => Ok(()),
        })
    }
}
