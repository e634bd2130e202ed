//! What leaves a running job less safe than it asked to be. Each is told when it begins, and shown
//! in the job's status for as long as it lasts.

use cmde_protocol::status::EventKind;
use cmde_protocol::{JobId, Role};

use super::Dispatcher;

impl Dispatcher {
    pub(super) fn review_warnings(&mut self, id: JobId) {
        let (warnings, now_ms) = (self.warnings(id), self.now_ms);
        let job = self.job(id);
        let old = std::mem::replace(&mut job.warnings, warnings.clone());
        for warning in warnings.into_iter().filter(|warning| !old.contains(warning)) {
            job.note(now_ms, EventKind::Warning, warning);
        }
    }

    fn warnings(&self, id: JobId) -> Vec<String> {
        let (job, mut warnings) = (&self.jobs[&id], Vec::new());
        let Some(plan) = job.plan() else { return warnings };
        let present = |copies: &cmde_protocol::ring::Copies| {
            copies.filled().filter(|server| self.presence.contains_key(server)).count()
        };
        match plan.channels.iter().map(present).min() {
            Some(0) => warnings.push(
                "the last copy of a channel is on a lost channel memory; the job waits a while for its return".into(),
            ),
            Some(1) if job.spec.channel_copies > 1 => warnings.push(match plan.servers.len() {
                1 => "there is only one channel memory, so each channel has one copy: add another".into(),
                _ => "some channels have one copy, until their new mirrors are filled".into(),
            }),
            _ => {}
        }
        if self.up(Role::CheckpointServer).next().is_none() {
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
}
