//! Which servers hold which channel. Copies avoid one another's host, and their rank's, and are
//! spread evenly. A copy is moved by adding the new one, and dropping the old when that is filled.

use std::collections::BTreeMap;

use cmde_protocol::ring::{Copies, Holder};
use cmde_protocol::{ComponentId, Epoch};

#[derive(Clone, Copy, PartialEq)]
pub enum Health {
    /// It can be given copies.
    Linked,
    /// Not lost yet, but not heard from of late either.
    Silent,
    /// Its copies are to go elsewhere.
    Draining,
    /// Lost, but waited for if it has the last copy.
    Missed,
}

/// A server that is not among them is gone for good.
pub type Servers<'a> = BTreeMap<ComponentId, (Health, &'a str)>;

pub struct Layout<'a> {
    servers: &'a Servers<'a>,
    wanted: usize,
    /// The epoch that is being made.
    epoch: Epoch,
    /// For each server, the copies that stay on it and the channels that it leads.
    held: BTreeMap<ComponentId, i64>,
    led: BTreeMap<ComponentId, i64>,
}

/// Every filled copy of the channel is gone.
pub struct Lost;

impl<'a> Layout<'a> {
    pub fn new(servers: &'a Servers<'a>, wanted: u32, epoch: Epoch, channels: &[Copies]) -> Self {
        let (held, led) = Default::default();
        let mut layout = Self { servers, wanted: wanted as usize, epoch, held, led };
        channels.iter().for_each(|copies| layout.count(copies, 1));
        layout
    }

    fn count(&mut self, copies: &Copies, change: i64) {
        for (place, holder) in copies.holders.iter().filter(|holder| !holder.is_leaving).enumerate()
        {
            *self.held.entry(holder.server).or_default() += change;
            *self.led.entry(holder.server).or_default() += if place == 0 { change } else { 0 };
        }
    }

    fn health(&self, server: ComponentId) -> Option<Health> {
        self.servers.get(&server).map(|(health, _)| *health)
    }

    /// Takes one channel a step towards where it should be. `turn` is its place on the ring, which
    /// settles ties, and `home` the host of its rank.
    pub fn improve(
        &mut self,
        copies: &mut Copies,
        turn: usize,
        home: Option<&str>,
    ) -> Result<(), Lost> {
        let primary = copies.holders.first().map(|holder| holder.server);
        if primary.is_none() && self.epoch != Epoch::FIRST {
            let some =
                |health| self.servers.keys().copied().find(|&one| self.health(one) == Some(health));
            let (linked, draining) = (some(Health::Linked), some(Health::Draining));
            if linked.or(draining).is_none() {
                return Ok(());
            }
            copies.added = Some(self.epoch);
            // A job that has spawned cannot be saved without this channel, so a server that is leaving will do.
            if let (None, Some(server)) = (linked, draining) {
                self.add(copies, server);
                self.count(copies, 1);
            }
        }
        self.count(copies, -1);
        let is_present =
            |holder: &Holder| !matches!(self.health(holder.server), None | Some(Health::Missed));
        let is_heard =
            |server| matches!(self.health(server), Some(Health::Linked | Health::Draining));
        if primary.is_none() || copies.filled().any(is_heard) {
            copies.holders.retain(is_present);
            self.replenish(copies, turn, home);
            self.choose_primary(copies, primary);
        } else if copies.filled().all(|server| self.health(server).is_none()) {
            return Err(Lost);
        }
        self.count(copies, 1);
        Ok(())
    }

    /// Lower is better. A shared host counts for more than any difference in load.
    fn cost(
        &self,
        server: ComponentId,
        copies: &Copies,
        besides: ComponentId,
        home: Option<&str>,
    ) -> (bool, bool, i64) {
        let host = |server| self.servers.get(&server).map(|(_, host)| *host);
        let mut others =
            copies.holders.iter().filter(|other| !other.is_leaving && other.server != besides);
        let held = self.held.get(&server).copied().unwrap_or(0);
        (others.any(|other| host(other.server) == host(server)), host(server) == home, held)
    }

    /// The best server to hold a copy in place of `besides`, or as one more.
    fn best_newcomer(
        &self,
        copies: &Copies,
        besides: Option<ComponentId>,
        turn: usize,
        home: Option<&str>,
    ) -> Option<ComponentId> {
        let linked = self.servers.iter().filter(|(_, (health, _))| *health == Health::Linked);
        let mut ring: Vec<ComponentId> = linked.map(|(server, _)| *server).collect();
        let first = turn.checked_rem(ring.len())?;
        ring.rotate_left(first);
        ring.retain(|&server| copies.holder(server).is_none_or(|holder| holder.is_leaving));
        ring.into_iter()
            .min_by_key(|&server| self.cost(server, copies, besides.unwrap_or(server), home))
    }

    fn add(&self, copies: &mut Copies, server: ComponentId) {
        // An empty channel needs no filling.
        let is_filled = self.epoch == copies.first_epoch();
        let fresh = Holder { server, since: self.epoch, is_filled, is_leaving: false };
        match copies.holders.iter_mut().find(|holder| holder.server == server) {
            Some(holder) => holder.is_leaving = false,
            None => copies.holders.push(fresh),
        }
    }

    fn replenish(&self, copies: &mut Copies, turn: usize, home: Option<&str>) {
        for holder in &mut copies.holders {
            holder.is_leaving |= self.health(holder.server) == Some(Health::Draining);
        }
        let staying =
            |copies: &Copies| copies.holders.iter().filter(|holder| !holder.is_leaving).count();
        while staying(copies) < self.wanted
            && let Some(server) = self.best_newcomer(copies, None, turn, home)
        {
            self.add(copies, server);
        }
        let is_ready = |holder: &Holder| {
            holder.is_leaving
                || (holder.is_filled && self.health(holder.server) == Some(Health::Linked))
        };
        if staying(copies) == 0 || !copies.holders.iter().all(is_ready) {
            return;
        }
        if staying(copies) < copies.holders.len() {
            return copies.holders.retain(|holder| !holder.is_leaving);
        }
        let cost = |server, besides| self.cost(server, copies, besides, home);
        let worst = (0..copies.holders.len()).max_by_key(|&place| {
            let server = copies.holders[place].server;
            cost(server, server)
        });
        if let Some(place) = worst.filter(|_| self.epoch != copies.first_epoch())
            && let old = copies.holders[place].server
            && let Some(new) = self.best_newcomer(copies, Some(old), turn, home)
            && cost(new, old) < cost(old, old)
        {
            copies.holders[place].is_leaving = true;
            self.add(copies, new);
        }
    }

    /// Only a filled copy is promoted.
    fn choose_primary(&self, copies: &mut Copies, old: Option<ComponentId>) {
        let is_settled = copies.holders.iter().all(|holder| holder.is_filled && !holder.is_leaving);
        let rating = |holder: &Holder| {
            let is_old = Some(holder.server) == old;
            let is_fit = is_old || self.health(holder.server) == Some(Health::Linked);
            let led = self.led.get(&holder.server).copied().unwrap_or(0);
            (!holder.is_filled, !is_fit, !is_old && !is_settled, holder.is_leaving, led, !is_old)
        };
        if let Some(place) =
            (0..copies.holders.len()).min_by_key(|&place| rating(&copies.holders[place]))
        {
            copies.holders[..=place].rotate_right(1);
            if Some(copies.holders[0].server) != old {
                copies.term = self.epoch;
            }
        }
    }
}
