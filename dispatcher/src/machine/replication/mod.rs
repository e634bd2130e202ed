//! Keeping enough copies: of channels on the channel memories, and of images on the checkpoint servers.

mod images;
mod layout;

use std::collections::BTreeSet;

use cmde_protocol::ring::{Copies, Plan};
use cmde_protocol::{Owner, Role};

pub use self::images::Images;
use self::layout::{Health, Layout, Servers};
use super::{Job, Membership};
use crate::records::MemberRecord;

fn health(member: &MemberRecord, members: &Membership, now_ms: u64) -> Option<Health> {
    Some(match member.id {
        id if !members.is_up(id) => members.is_missed(id).then_some(Health::Missed)?,
        id if !members.is_vouched_for(id, now_ms) => Health::Silent,
        id if member.drain_until_ms.is_some() || members.is_avoided(id) => Health::Draining,
        _ => Health::Linked,
    })
}

/// The epoch after `old`, with each channel a step closer to where it should be. Fails with the owner of
/// a channel whose every copy is lost.
pub fn next_plan(job: &Job, old: &Plan, members: &Membership, now_ms: u64) -> Result<Plan, Owner> {
    let memories = || members.all().filter(|member| member.id.role == Role::ChannelMemory);
    let servers: Servers = memories()
        .filter_map(|member| {
            Some((member.id, (health(member, members, now_ms)?, &member.host[..])))
        })
        .collect();
    let is_one_host = BTreeSet::from_iter(servers.values().map(|(_, host)| host)).len() <= 1;
    let mut plan = old.clone();
    plan.epoch.0 += 1;
    let mut layout = Layout::new(&servers, job.spec.channel_copies, plan.epoch, &plan.channels);
    for ((place, copies), owner) in plan.channels.iter_mut().enumerate().zip(old.owners()) {
        let executor =
            job.record.ranks.get(place).and_then(|rank| rank.executor).filter(|_| !is_one_host);
        let home =
            executor.and_then(|executor| members.get(executor)).map(|member| &member.host[..]);
        // Each attempt starts one server further on, so that small jobs spread over the ring.
        layout.improve(copies, old.attempt.0 as usize + place, home).map_err(|_| owner)?;
    }
    let holders = plan.channels.iter().flat_map(|copies| &copies.holders);
    let used = BTreeSet::from_iter(holders.map(|holder| holder.server));
    plan.servers =
        memories().filter(|member| used.contains(&member.id)).map(MemberRecord::server).collect();
    Ok(plan)
}

/// For a job whose channels have fewer copies than it asked for.
pub fn warning(job: &Job, members: &Membership) -> Option<&'static str> {
    let plan = job.plan()?;
    let present = |copies: &Copies| copies.filled().filter(|&server| members.is_up(server)).count();
    match (plan.channels.iter().map(present).min()?, job.spec.channel_copies, plan.servers.len()) {
        (0, ..) => Some(
            "the last copy of a channel is on a lost channel memory; the job waits a while for its return",
        ),
        (1, 2.., 1) => {
            Some("there is only one channel memory, so each channel has one copy: add another")
        }
        (1, 2.., _) => Some("some channels have one copy, until their new mirrors are filled"),
        _ => None,
    }
}
