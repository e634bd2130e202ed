//! Whom a fault hits.

use cmde_protocol::chaos::{Fault, FaultKind, Target};
use cmde_protocol::{ComponentId, Incarnation, Owner, Rank, Role};
use rand::seq::IndexedRandom;
use rand_pcg::Pcg64;

use crate::machine::{Job, Membership};

#[derive(Clone, Copy, PartialEq)]
pub enum Victim {
    Rank(Incarnation, ComponentId),
    Component(ComponentId),
}

/// `None` unless every target has a victim of its own. What is drawn is that of the rank in
/// `focus`, if it can be.
pub fn aim(
    members: &Membership,
    job: Option<&Job>,
    fault: &Fault,
    focus: Option<Rank>,
    random: &mut Pcg64,
) -> Option<Vec<Victim>> {
    let can_be_hit = |job: &Job, incarnation: Incarnation| {
        let rank = &job.record.ranks[incarnation.rank.index()];
        let is_there = match fault.kind {
            FaultKind::Damage => !rank.images.is_empty(),
            // One at its trigger has a process, though it may not have told of it yet.
            _ => rank.pid.is_some() || (fault.trigger.is_some() && focus == Some(incarnation.rank)),
        };
        is_there && !job.injector.has_doomed(incarnation)
    };
    let mut running = job.map_or(Vec::new(), Job::placed);
    running.retain(|&(incarnation, _)| job.is_some_and(|job| can_be_hit(job, incarnation)));
    let mut own = running.clone();
    own.retain(|(incarnation, _)| Some(incarnation.rank) == focus);
    if own.is_empty() && fault.of.is_some() {
        return None;
    }
    let mut victims = Vec::new();
    let is_drawn = |target: &&Target| {
        matches!(target, Target::Rank(None) | Target::Any(_) | Target::Host(None))
    };
    let (drawn, named): (Vec<_>, Vec<_>) = fault.targets.iter().partition(is_drawn);
    for target in named.into_iter().chain(drawn) {
        let groups = [&own, &running].into_iter().find_map(|ranks| {
            let are_in_focus = ranks == &own && !own.is_empty();
            let mut groups = candidates(members, job, target, fault.kind, ranks, are_in_focus);
            groups.iter_mut().for_each(|group| group.retain(|victim| !victims.contains(victim)));
            groups.retain(|group| !group.is_empty());
            (!groups.is_empty()).then_some(groups)
        });
        victims.extend(groups?.choose(random)?);
    }
    Some(victims)
}

/// Each group would do for the target.
fn candidates(
    members: &Membership,
    job: Option<&Job>,
    target: &Target,
    kind: FaultKind,
    ranks: &[(Incarnation, ComponentId)],
    are_in_focus: bool,
) -> Vec<Vec<Victim>> {
    let plan = job.and_then(Job::plan);
    let is_used = |id: ComponentId| match (id.role, plan) {
        (Role::Executor, Some(_)) => ranks.iter().any(|(_, executor)| *executor == id),
        (Role::ChannelMemory, Some(plan)) if are_in_focus => {
            ranks.iter().any(|(incarnation, _)| {
                plan.route(Owner::Rank(incarnation.rank)).is_some_and(|(primary, _)| primary == id)
            })
        }
        (Role::ChannelMemory, Some(plan)) => plan.servers.iter().any(|server| server.id == id),
        _ => true,
    };
    let reachable = |role| match role {
        Role::Dispatcher => Vec::from_iter(members.up(role)),
        _ => Vec::from_iter(members.linked(role)),
    };
    let of_rank = |(incarnation, executor)| Victim::Rank(incarnation, executor);
    let on_host = |host: &str| {
        let roles = [Role::Executor, Role::ChannelMemory, Role::CheckpointServer];
        let members = roles.into_iter().flat_map(reachable).filter(|member| member.host == host);
        let mut ids = Vec::from_iter(members.map(|member| member.id));
        ids.retain(|id| kind.befalls(Some(id.role)));
        // A frozen executor's ranks run on, and a frozen host's do not.
        let placed =
            job.filter(|_| matches!(kind, FaultKind::Pause { .. })).map_or(Vec::new(), Job::placed);
        let frozen = placed.into_iter().filter(|(_, executor)| ids.contains(executor));
        frozen.map(of_rank).chain(ids.iter().copied().map(Victim::Component)).collect()
    };
    let alone = |id| vec![Victim::Component(id)];
    let used = |role| reachable(role).into_iter().filter(|member| is_used(member.id));
    match target {
        Target::Rank(named) => {
            let is_meant = |rank| named.is_none_or(|named| named == rank);
            let meant = ranks.iter().filter(|(incarnation, _)| is_meant(incarnation.rank));
            meant.map(|&placed| vec![of_rank(placed)]).collect()
        }
        Target::Named(id) => reachable(id.role)
            .iter()
            .filter(|member| member.id == *id)
            .map(|_| alone(*id))
            .collect(),
        Target::Any(role) => used(*role).map(|member| alone(member.id)).collect(),
        Target::Host(Some(name)) => vec![on_host(name)],
        Target::Host(None) => used(Role::Executor).map(|member| on_host(&member.host)).collect(),
    }
}
