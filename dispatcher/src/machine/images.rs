//! Which checkpoint server has which image: copies that are short are made again, and what no job
//! needs is freed.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::client::ListedImage;
use cmde_protocol::control::{Order, Stores};
use cmde_protocol::store::{IMAGE_COPIES, ImageKey, KeptImage, LiveImages};
use cmde_protocol::timeline::{Turn, What};
use cmde_protocol::{
    AttemptId, ComponentId, Epoch, ImageId, JobId, Life, Owner, Rank, Role, SavepointId,
};

use super::Dispatcher;
use super::clients::no_such_job;
use crate::records::{MemberRecord, Part, RankRecord};

/// The servers' own word of a new image may come a little after the channel's.
const FIRST_ASK_MS: u64 = 250;
const ASK_AGAIN_MS: u64 = 2_000;
/// A large copy takes its time, so one server is asked this often before the next is.
const ASKS_OF_ONE: usize = 150;

/// So many fit in a frame, and one job has no more.
const LISTED_IMAGES: usize = 4 * cmde_protocol::limits::RANKS as usize;

#[derive(Default)]
pub(super) struct Images {
    holders: BTreeMap<ImageKey, BTreeSet<ComponentId>>,
    /// For each image that is short of copies: when to ask for one, and how often that was done.
    short: BTreeMap<ImageKey, (u64, usize)>,
    /// Parts of savepoints that a server has found damaged.
    pub damaged: BTreeSet<ImageKey>,
    /// Whether a server may have an image that it is no holder of, since that is damaged.
    has_lost_one: bool,
    pub has_changed: bool,
}

impl Images {
    pub fn note(&mut self, server: ComponentId, keys: Vec<ImageKey>, are_whole: bool) {
        for key in keys {
            let holders = self.holders.entry(key).or_default();
            if are_whole {
                holders.insert(server)
            } else {
                holders.remove(&server)
            };
            if holders.is_empty() {
                self.holders.remove(&key);
            }
        }
    }

    /// A server that holds nothing need not hear of it: what it tells of later is checked then.
    pub fn note_freed(&mut self) {
        self.has_changed |= !self.holders.is_empty() || self.has_lost_one;
    }

    pub fn holders(&self, key: ImageKey) -> impl Iterator<Item = ComponentId> + Clone {
        self.holders.get(&key).into_iter().flatten().copied()
    }
}

impl Dispatcher {
    pub(super) fn handle_holding(
        &mut self,
        server: ComponentId,
        keys: Vec<ImageKey>,
        are_whole: bool,
    ) {
        // An upload or a copy may end after its job has, and after the last list that said so.
        let is_dead = |key: &ImageKey| match key {
            ImageKey::Image { attempt, .. } => !self.running.contains_key(attempt),
            ImageKey::Saved { savepoint, .. } => {
                self.jobs.values().all(|job| job.saves.ids().all(|id| id != *savepoint))
            }
        };
        let is_first_loss = !are_whole && !std::mem::replace(&mut self.images.has_lost_one, true);
        self.images.has_changed |= (are_whole || is_first_loss) && keys.iter().any(is_dead);
        let is_saved = |key: &&ImageKey| matches!(key, ImageKey::Saved { .. }) && !is_dead(key);
        let damaged: Vec<_> =
            keys.iter().filter(is_saved).filter(|_| !are_whole).copied().collect();
        self.images.damaged.extend(damaged);
        self.images.note(server, keys, are_whole);
        self.should_place |= self.jobs.values().any(|job| job.awaits_savepoint_until_ms.is_some());
    }

    /// It has gone, or will tell again what it has.
    pub(super) fn forget_holdings(&mut self, server: ComponentId) {
        let all = self.images.holders.keys().copied().collect();
        self.images.note(server, all, false);
    }

    pub(super) fn stores(&self) -> Stores {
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
            awaits_return: self.missed.keys().any(|server| server.role == Role::CheckpointServer),
        }
    }

    pub(super) fn announce_stores(&mut self) {
        let order = Order::Stores(self.stores());
        self.broadcast(Role::Executor, &order);
        self.broadcast(Role::CheckpointServer, &order);
        self.images.has_changed = true;
        self.arrange_soon();
    }

    pub(super) fn handle_images(
        &mut self,
        attempt: AttemptId,
        rank: Rank,
        term: Epoch,
        kept: Vec<KeptImage>,
        committed: u64,
    ) {
        let Some(&id) = self.running.get(&attempt) else { return };
        let (now_ms, job) = (self.now_ms, self.job(id));
        // A former primary's word may come after its successor's.
        let route = job.plan().and_then(|plan| plan.route(Owner::Rank(rank)));
        if route.is_some_and(|(_, current)| current == term) {
            let record = &mut job.edit().ranks[rank.index()];
            let is_new = committed > record.checkpoints;
            if is_new {
                record.image_ms = Some(now_ms);
                (record.longest_replay, record.fruitless_deaths, record.saved_ms) = (0, 0, now_ms);
            }
            (record.images, record.checkpoints) = (kept, committed);
            if is_new {
                job.mark(now_ms, What::Rank(rank, Turn::Image));
            }
            self.images.has_changed = true;
        }
    }

    pub(super) fn publish_live_images(&mut self) {
        let ids = |rank: &RankRecord| rank.images.iter().map(|image| image.id).collect();
        let images = |job| self.jobs[job].record.ranks.iter().map(ids).collect();
        let live = LiveImages {
            next_attempt: AttemptId(self.cluster.last_attempt.0 + 1),
            attempts: self.running.iter().map(|(attempt, job)| (*attempt, images(job))).collect(),
            next_savepoint: SavepointId(self.cluster.last_savepoint.0 + 1),
            savepoints: self.jobs.values().flat_map(|job| job.saves.ids()).collect(),
        };
        self.images.damaged.retain(|&key| live.contains(key));
        self.broadcast(Role::CheckpointServer, &Order::LiveImages(live));
    }

    /// Each with the incarnation that could replace it, if it is a rank's newest.
    fn needed_images(&self) -> Vec<(ImageKey, Option<Life>)> {
        let mut needed = Vec::new();
        for job in self.jobs.values() {
            needed.extend(
                job.saves.kept.iter().flat_map(|savepoint| savepoint.keys()).map(|key| (key, None)),
            );
            let Some(attempt) = job.plan().map(|plan| plan.attempt) else { continue };
            for (rank, record) in
                (0..).map(Rank).zip(&job.record.ranks).filter(|(_, record)| !record.finished)
            {
                let life = Life { attempt, rank, incarnation: record.incarnation };
                for KeptImage { id, .. } in
                    record.images.iter().filter(|image| image.id != ImageId::SAVED)
                {
                    let is_newest = record.images.last().is_some_and(|newest| newest.id == *id);
                    needed.push((
                        ImageKey::Image { attempt, rank, id: *id },
                        is_newest.then_some(life),
                    ));
                }
            }
        }
        needed
    }

    /// For each job, its savepoints' and then its ranks' own, oldest first.
    pub(super) fn list_images(&self, only: Option<JobId>) -> Result<Vec<ListedImage>, String> {
        if let Some(id) = only.filter(|&id| self.record(id).is_none()) {
            return Err(no_such_job(id));
        }
        let mut listed = Vec::new();
        for job in self.jobs.values().filter(|job| only.is_none_or(|id| id == job.record.id)) {
            let mut list = |rank, image, savepoint, key| {
                listed.push(ListedImage {
                    job: job.record.id,
                    rank,
                    image,
                    savepoint,
                    holders: self.images.holders(key).collect(),
                })
            };
            for savepoint in &job.saves.kept {
                for (&rank, part) in &savepoint.parts {
                    let Part::Running(saved) = part else { continue };
                    list(
                        rank,
                        (&saved.image).into(),
                        Some(savepoint.id),
                        ImageKey::Saved { savepoint: savepoint.id, rank },
                    );
                }
            }
            let Some(attempt) = job.plan().map(|plan| plan.attempt) else { continue };
            for (rank, record) in (0..).map(Rank).zip(&job.record.ranks) {
                for image in record.images.iter().filter(|image| image.id != ImageId::SAVED) {
                    list(
                        rank,
                        image.clone(),
                        None,
                        ImageKey::Image { attempt, rank, id: image.id },
                    );
                }
            }
        }
        if listed.len() > LISTED_IMAGES {
            return Err(format!("there are over {LISTED_IMAGES} images: name a job"));
        }
        Ok(listed)
    }

    /// Whether every server that is up has told what it has.
    pub(super) fn knows_all_holdings(&self) -> bool {
        self.up(Role::CheckpointServer).all(|member| self.presence[&member.id].has_settled)
    }

    /// The staying servers that lack the image, if it is on too few of them.
    fn lacking(&self, key: ImageKey, stores: &Stores) -> Option<Vec<ComponentId>> {
        let staying = stores.staying.iter().map(|server| server.id);
        let (having, lacking): (Vec<_>, Vec<_>) =
            staying.partition(|&server| self.images.holders(key).any(|holder| holder == server));
        (having.len() < IMAGE_COPIES && !lacking.is_empty()).then_some(lacking)
    }

    /// Whether a server has images that the others have yet to copy.
    pub(super) fn has_images_to_hand_over(&self, server: ComponentId) -> bool {
        let stores = self.stores();
        let is_short = |key| {
            self.images.holders(key).any(|holder| holder == server)
                && self.lacking(key, &stores).is_some()
        };
        !self.knows_all_holdings() || self.needed_images().into_iter().any(|(key, _)| is_short(key))
    }

    pub(super) fn mend_copies(&mut self) {
        if !self.knows_all_holdings() {
            return;
        }
        let (stores, now_ms) = (self.stores(), self.now_ms);
        let old = std::mem::take(&mut self.images.short);
        for (key, life) in self.needed_images() {
            let Some(lacking) = self.lacking(key, &stores) else { continue };
            let (due_ms, asked) = old.get(&key).copied().unwrap_or((now_ms + FIRST_ASK_MS, 0));
            let is_due = due_ms <= now_ms;
            self.images.short.insert(
                key,
                if is_due { (now_ms + ASK_AGAIN_MS, asked + 1) } else { (due_ms, asked) },
            );
            if !is_due {
                continue;
            }
            let (ImageKey::Image { rank, .. } | ImageKey::Saved { rank, .. }) = key;
            let turn = rank.index() + asked / ASKS_OF_ONE;
            let source = self.images.holders(key).cycle().nth(asked);
            let host = |id| {
                self.up(Role::CheckpointServer)
                    .find(|member| member.id == id)
                    .map(|member| &member.host)
            };
            let drawback = |id: &ComponentId| {
                (self.presence[id].disk_trouble.is_some(), host(*id) == source.and_then(host))
            };
            let target =
                lacking.iter().copied().cycle().skip(turn).take(lacking.len()).min_by_key(drawback);
            let Some(target) = target else { continue };
            let from = stores
                .staying
                .iter()
                .chain(&stores.leaving)
                .find(|server| Some(server.id) == source);
            match (from, life.and_then(|life| Some((life, self.current(life)?.1)))) {
                (Some(from), _) => self.order(target, Order::CopyImage { key, from: from.clone() }),
                (None, Some((life, executor))) => self.order(executor, Order::Checkpoint(life)),
                (None, None) => {}
            }
        }
    }
}
