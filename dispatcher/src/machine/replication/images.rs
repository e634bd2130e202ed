//! Which checkpoint server has which image: copies that are short are made again, and what no job
//! needs is freed.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::client::ListedImage;
use cmde_protocol::control::{Order, Stores};
use cmde_protocol::store::{IMAGE_COPIES, ImageKey, LiveImages};
use cmde_protocol::{AttemptId, ComponentId, ImageId, Incarnation, JobId, SavepointId};

use crate::machine::{Job, Jobs, Membership, Ready, no_such_job};
use crate::records::{Numbers, Part, RankRecord};

/// The servers' own word of a new image may come a little after the channel's.
const FIRST_ASK_MS: u64 = 250;
const ASK_AGAIN_MS: u64 = 2_000;
/// A large copy takes its time, so one server is asked this often before the next is.
const ASKS_OF_ONE: usize = 150;

/// So many fit in a frame, and one job has no more.
const LISTED_IMAGES: usize = 4 * cmde_protocol::limits::RANKS as usize;

#[derive(Default)]
pub struct Images {
    holders: BTreeMap<ImageKey, BTreeSet<ComponentId>>,
    /// For each image that is short of copies: when to ask for one, and how often that was done.
    short: BTreeMap<ImageKey, (u64, usize)>,
    /// Parts of savepoints that a server has found damaged.
    damaged: BTreeSet<ImageKey>,
    /// Whether a server may have an image that it is no holder of, since that is damaged.
    has_lost_one: bool,
    /// Whether the servers have to be told again which images are live.
    has_changed: bool,
}

impl Images {
    fn note(&mut self, server: ComponentId, keys: Vec<ImageKey>, are_whole: bool) {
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

    pub fn note_change(&mut self) {
        self.has_changed = true;
    }

    fn holders(&self, key: ImageKey) -> impl Iterator<Item = ComponentId> + Clone {
        self.holders.get(&key).into_iter().flatten().copied()
    }

    /// Whether a server has the image, or has found it damaged.
    pub fn is_accounted_for(&self, key: ImageKey) -> bool {
        self.holders.contains_key(&key) || self.damaged.contains(&key)
    }

    pub fn note_holding(
        &mut self,
        server: ComponentId,
        keys: Vec<ImageKey>,
        are_whole: bool,
        jobs: &Jobs,
    ) {
        // An upload or a copy may end after its job has, and after the last list that said so.
        let is_dead = |key: &ImageKey| match key {
            ImageKey::Image { attempt, .. } => jobs.in_attempt(*attempt).is_none(),
            ImageKey::Saved { savepoint, .. } => {
                jobs.begun().all(|job| job.cut_ids().all(|id| id != *savepoint))
            }
        };
        let is_first_loss = !are_whole && !std::mem::replace(&mut self.has_lost_one, true);
        self.has_changed |= (are_whole || is_first_loss) && keys.iter().any(is_dead);
        let is_saved = |key: &&ImageKey| matches!(key, ImageKey::Saved { .. }) && !is_dead(key);
        if !are_whole {
            self.damaged.extend(keys.iter().filter(is_saved));
        }
        self.note(server, keys, are_whole);
    }

    pub fn forget(&mut self, server: ComponentId) {
        let all = self.holders.keys().copied().collect();
        self.note(server, all, false);
    }

    /// If the servers have to be told.
    pub fn take_live_list(&mut self, jobs: &Jobs, numbers: &Numbers) -> Option<LiveImages> {
        std::mem::take(&mut self.has_changed).then_some(())?;
        let ids = |rank: &RankRecord| rank.images.iter().map(|image| image.id).collect();
        let images = |job: &Job| job.record.ranks.iter().map(ids).collect();
        let attempts = jobs.running().filter_map(|job| Some((job.attempt()?, images(job))));
        let live = LiveImages {
            next_attempt: AttemptId(numbers.last_attempt.0 + 1),
            attempts: attempts.collect(),
            next_savepoint: SavepointId(numbers.last_savepoint.0 + 1),
            savepoints: jobs.begun().flat_map(Job::cut_ids).collect(),
        };
        self.damaged.retain(|&key| live.contains(key));
        Some(live)
    }

    /// Each image comes with the incarnation that could replace it, if it is a rank's newest.
    fn needed(jobs: &Jobs) -> Vec<(ImageKey, Option<Incarnation>)> {
        let mut needed = Vec::new();
        for job in jobs.begun() {
            let saved = job.saves.kept().iter().chain(job.groups.cuts()).flat_map(|cut| cut.keys());
            needed.extend(saved.map(|key| (key, None)));
            let Some(attempt) = job.attempt() else { continue };
            // A member that has exited may yet go back.
            let may_go_back = |record: &RankRecord| !record.finished || record.member.is_some();
            for (rank, record) in job.record.each_rank().filter(|(_, record)| may_go_back(record)) {
                let incarnation = Incarnation { attempt, rank, number: record.incarnation };
                let newest = record.images.last().map(|newest| newest.id);
                let ids = record.images.iter().map(|image| image.id);
                for id in ids.filter(|id| *id != ImageId::SAVED) {
                    let key = ImageKey::Image { attempt, rank, id };
                    needed.push((key, (Some(id) == newest).then_some(incarnation)));
                }
            }
        }
        needed
    }

    /// For each job, its savepoints' and then its ranks' own, oldest first.
    pub fn list(&self, jobs: &Jobs, only: Option<JobId>) -> Result<Vec<ListedImage>, String> {
        if let Some(id) = only.filter(|&id| jobs.record(id).is_none()) {
            return Err(no_such_job(id));
        }
        let mut listed = Vec::new();
        for job in jobs.begun().filter(|job| only.is_none_or(|id| id == job.record.id)) {
            let mut list = |rank, image, savepoint, key| {
                let holders = self.holders(key).collect();
                listed.push(ListedImage { job: job.id(), rank, image, savepoint, holders })
            };
            for savepoint in job.saves.kept() {
                for (&rank, part) in &savepoint.parts {
                    let Part::Running(saved) = part else { continue };
                    let key = ImageKey::Saved { savepoint: savepoint.id, rank };
                    list(rank, (&saved.image).into(), Some(savepoint.id), key);
                }
            }
            let Some(attempt) = job.attempt() else { continue };
            for (rank, record) in job.record.each_rank() {
                for image in record.images.iter().filter(|image| image.id != ImageId::SAVED) {
                    let key = ImageKey::Image { attempt, rank, id: image.id };
                    list(rank, image.clone(), None, key);
                }
            }
        }
        if listed.len() > LISTED_IMAGES {
            return Err(format!("there are over {LISTED_IMAGES} images: name a job"));
        }
        Ok(listed)
    }

    /// The staying servers that lack the image, if it is on too few of them.
    fn lacking(&self, key: ImageKey, stores: &Stores) -> Option<Vec<ComponentId>> {
        let staying = stores.staying.iter().map(|server| server.id);
        let (having, lacking): (Vec<_>, Vec<_>) =
            staying.partition(|&server| self.holders(key).any(|holder| holder == server));
        (having.len() < IMAGE_COPIES && !lacking.is_empty()).then_some(lacking)
    }

    /// Whether a server has images that the others have yet to copy.
    pub fn are_left_on(&self, server: ComponentId, jobs: &Jobs, members: &Membership) -> bool {
        let stores = members.stores();
        let is_short = |key| {
            self.holders(key).any(|holder| holder == server) && self.lacking(key, &stores).is_some()
        };
        !members.have_stores_settled()
            || Self::needed(jobs).into_iter().any(|(key, _)| is_short(key))
    }

    pub fn mend_copies(
        &mut self,
        jobs: &Jobs,
        members: &Membership,
        now_ms: u64,
        ready: &mut Ready,
    ) {
        if !members.have_stores_settled() {
            return;
        }
        let stores = members.stores();
        let old = std::mem::take(&mut self.short);
        for (key, incarnation) in Self::needed(jobs) {
            let Some(lacking) = self.lacking(key, &stores) else { continue };
            let (due_ms, asked) = old.get(&key).copied().unwrap_or((now_ms + FIRST_ASK_MS, 0));
            if due_ms > now_ms {
                self.short.insert(key, (due_ms, asked));
                continue;
            }
            self.short.insert(key, (now_ms + ASK_AGAIN_MS, asked + 1));
            let (ImageKey::Image { rank, .. } | ImageKey::Saved { rank, .. }) = key;
            let turn = rank.index() + asked / ASKS_OF_ONE;
            let source = self.holders(key).cycle().nth(asked);
            let host = |id| members.get(id).map(|member| &member.host);
            let drawback = |id: &ComponentId| {
                (members.has_disk_trouble(*id), host(*id) == source.and_then(host))
            };
            let target =
                lacking.iter().copied().cycle().skip(turn).take(lacking.len()).min_by_key(drawback);
            let Some(target) = target else { continue };
            let mut servers = stores.staying.iter().chain(&stores.leaving);
            if let Some(from) = servers.find(|server| Some(server.id) == source) {
                members.order(target, Order::CopyImage { key, from: from.clone() }, ready);
            } else if let Some(incarnation) = incarnation
                && let Some((_, executor)) = jobs.current(incarnation)
            {
                members.order(executor, Order::Checkpoint(incarnation), ready);
            }
        }
    }
}
