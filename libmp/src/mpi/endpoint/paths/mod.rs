//! A rank's direct paths to ranks on other executors.
//!
//! A path only hastens what the channel would bring. Each fragment on it also goes to the outbox, and
//! the executor fetches from the channel whatever a path has lost. So one may be dropped at any byte.

mod path;
mod records;

use cmde_mailbox::{Outside, RankSide, Socket, Wire};
use cmde_protocol::cpu::Features;
use cmde_protocol::fragment::{Fragment, Header};
use cmde_protocol::limits::PATHS;
use cmde_protocol::outbound::Outbound;
use cmde_protocol::path::Grant;
use cmde_protocol::{IncarnationNumber, Rank};
use path::Path;

use super::{Endpoint, Payload, post};
use crate::engine::Sink;

/// While its neighbours keep a rank busy, it asks Linux about its paths only once in so many times.
const LOOKS_SPARED: u32 = 8;

#[derive(Clone)]
pub struct Paths<W> {
    /// In the order of their peers.
    open: Vec<Path<W>>,
    /// The processor by which the cipher has chosen its code, for as long as this process's memory lives.
    cipher_cpu: Option<Features>,
    /// Whether some path may have something left to write.
    is_behind: bool,
    owes_a_look: bool,
    /// A wait has just read the wires, and found this news.
    has_looked: bool,
    looks_spared: u32,
    /// As of the last call that asked the mailbox.
    now_ms: u64,
}

impl<W> Default for Paths<W> {
    fn default() -> Self {
        let (open, cipher_cpu, is_behind, owes_a_look, has_looked, looks_spared, now_ms) =
            Default::default();
        Self { open, cipher_cpu, is_behind, owes_a_look, has_looked, looks_spared, now_ms }
    }
}

impl<W: Wire> Paths<W> {
    /// The paths of an earlier incarnation went with its process.
    pub(super) fn forget(&mut self) {
        *self = Self { cipher_cpu: self.cipher_cpu, ..Self::default() };
    }

    #[inline(always)]
    pub(super) fn are_none(&self) -> bool {
        self.open.is_empty()
    }

    #[inline(always)]
    pub(super) fn owe_a_look(&self) -> bool {
        self.owes_a_look
    }

    #[inline(always)]
    fn to(&mut self, peer: Rank) -> Option<&mut Path<W>> {
        let place = self.open.binary_search_by_key(&peer, |path| path.peer).ok()?;
        self.open.get_mut(place)
    }

    /// Returns whether a wait for room is over.
    fn flush(&mut self, stable: u64) -> bool {
        let (mut has_room, mut is_behind) = (false, false);
        for path in &mut self.open {
            has_room |= path.flush(stable, self.now_ms);
            is_behind |= path.is_blocked() || path.holds_fragments();
        }
        self.is_behind = is_behind;
        has_room
    }

    fn read(&mut self) {
        let ready = match &self.open[..] {
            [] | [_] => 1,
            all => W::readable(all.iter().map(|path| &path.wire)),
        };
        for (place, path) in self.open.iter_mut().enumerate() {
            (ready >> place & 1 != 0).then(|| path.read());
            path.note_look();
        }
        (self.owes_a_look, self.looks_spared) = (false, 0);
    }

    /// A cipher that has chosen its code on another processor might not run on this one.
    fn has_cipher_for(&mut self, grant: &Grant) -> bool {
        let cpu = grant.secrets.as_ref().map(|secrets| secrets.cpu);
        cpu.is_none_or(|cpu| cpu.covers(*self.cipher_cpu.get_or_insert(cpu)))
    }
}

impl Outside for Paths<Socket> {
    #[inline(always)]
    fn look(&mut self, stable_determinants: u64) -> bool {
        if self.are_none() {
            return false;
        }
        let has_room = self.is_behind && self.flush(stable_determinants);
        self.read();
        self.has_looked = has_room || self.open.iter().any(Path::has_news);
        self.has_looked
    }

    #[inline(always)]
    fn holds_fragments(&self) -> bool {
        self.is_behind && self.open.iter().any(Path::holds_fragments)
    }

    fn sockets(&self) -> impl Iterator<Item = (Socket, bool)> {
        self.open.iter().map(|path| (path.wire, path.is_blocked()))
    }
}

impl<S: Sink + Payload, M: RankSide> Endpoint<S, M> {
    /// Whether the path to the peer, if there is one, need not be waited for.
    #[inline(always)]
    pub(super) fn path_has_room(&mut self, peer: Rank) -> bool {
        !self.paths.is_behind
            || !self
                .paths
                .to(peer)
                .is_some_and(|path| path.must_be_awaited(self.mailbox.clock_ms()))
    }

    #[inline(always)]
    pub(super) fn flush_paths(&mut self) -> bool {
        self.paths.is_behind && {
            self.paths.now_ms = self.mailbox.clock_ms();
            self.paths.flush(self.mailbox.stable_determinants())
        }
    }

    /// Takes in what the paths have brought, and returns whether anything has changed. `is_busy` says
    /// that something else has just arrived, and `has_news` that the executor has had word of paths.
    #[inline(never)]
    pub(super) fn tend_paths(&mut self, is_busy: bool, is_nudged: bool, has_news: bool) -> bool {
        let has_room = self.flush_paths();
        let Self { engine, mailbox, paths, .. } = self;
        paths.now_ms = mailbox.clock_ms();
        paths.looks_spared += 1;
        let is_spared = is_busy && paths.looks_spared <= LOOKS_SPARED;
        if !(std::mem::take(&mut paths.has_looked) || is_spared) || has_news || paths.owes_a_look {
            paths.read();
        }
        let mut has_arrived = false;
        for path in &mut paths.open {
            let acknowledged = path.receive(engine.rank(), |fragment| {
                has_arrived = true;
                engine.accept(fragment)
            });
            acknowledged.inspect(|&next| mailbox.set_acknowledged(path.peer, next));
            if engine.determinant_log.never_replays {
                path.taken = engine.acknowledgement_to(path.peer);
                path.acknowledge(is_nudged, paths.now_ms);
                paths.is_behind |= path.is_blocked();
            }
            let next = engine.consumed_from(path.peer);
            if has_news
                && mailbox.path_to(path.peer).1 > next
                && path.note_overdue(next, paths.now_ms)
            {
                post(mailbox, &Outbound::Overdue(path.peer));
            }
        }
        has_arrived.then(|| mailbox.note_arrival_by_path());
        self.close_paths(|path, _| path.has_ended) | has_arrived | has_room
    }

    /// Returns whether there were any.
    fn close_paths(&mut self, is_over: impl Fn(&Path<M::Wire>, &M) -> bool) -> bool {
        let before = self.paths.open.len();
        while let Some(place) = self.paths.open.iter().position(|path| is_over(path, &self.mailbox))
        {
            let Path { peer, wire, serial, reach, .. } = self.paths.open.remove(place);
            self.engine.fetch_ahead_again(peer);
            wire.close();
            post(&mut self.mailbox, &Outbound::PathClosed { serial, reach });
        }
        self.paths.open.len() < before
    }

    /// Drops the paths that the executor has withdrawn, and takes those that it has handed over. Returns whether any was dropped.
    #[cold]
    pub(super) fn renew_paths(&mut self) -> bool {
        let mut has_dropped = false;
        loop {
            let next = self.mailbox.take_path();
            next.as_ref().inspect(|(grant, _)| _ = self.engine.meet(grant.peer));
            // A path is named before it is handed over, so the one that it replaces is seen to be withdrawn.
            has_dropped |=
                self.close_paths(|path, mailbox| mailbox.path_to(path.peer).0 != path.serial);
            let Some((grant, wire)) = next else { return has_dropped };
            let is_current = self.mailbox.path_to(grant.peer).0 == grant.serial;
            let has_cipher = self.paths.has_cipher_for(&grant);
            (!has_cipher).then(|| post(&mut self.mailbox, &Outbound::TakesNoPaths));
            match wire {
                Some(wire) if is_current && has_cipher && self.paths.open.len() < PATHS => {
                    let place = self.paths.open.partition_point(|path| path.peer < grant.peer);
                    let path = Path::new(grant, wire, self.mailbox.never_replays());
                    self.paths.open.insert(place, path);
                }
                wire => {
                    wire.into_iter().for_each(Wire::close);
                    post(
                        &mut self.mailbox,
                        &Outbound::PathClosed { serial: grant.serial, reach: 0 },
                    );
                }
            }
        }
    }
}

/// Sends a logged fragment or a note by the quickest way that it has.
#[inline(always)]
pub(super) fn hand_over<M: RankSide>(
    (mailbox, paths): (&mut M, &mut Paths<M::Wire>),
    header: &Header,
    payload: &[u8],
    needs: u64,
) {
    let fragment = Fragment { header: *header, payload };
    match (!paths.are_none()).then(|| offer(mailbox, paths, fragment, needs)).flatten() {
        Some(_) if !header.envelope.is_numbered() => {}
        Some((to, needs)) => {
            while !mailbox.send_direct(header, payload, to, needs) {
                mailbox.wait_for_room();
            }
        }
        None => {
            while !mailbox.send(header, payload, needs) {
                mailbox.wait_for_room();
            }
        }
    }
}

/// If a path takes the fragment: the incarnation at its other end, and the determinants that it is held for.
#[inline(never)]
fn offer<M: RankSide>(
    mailbox: &M,
    paths: &mut Paths<M::Wire>,
    fragment: Fragment<'_>,
    needs: u64,
) -> Option<(IncarnationNumber, u64)> {
    let path = paths.to(Rank(fragment.header.envelope.destination))?;
    let needs = path.send(fragment, [needs, mailbox.stable_determinants()], mailbox.clock_ms());
    let (to, is_behind) = (path.incarnation, path.is_blocked() || path.holds_fragments());
    let owes_a_look = path.owes_a_look() || path.has_ended;
    paths.owes_a_look |= owes_a_look;
    paths.is_behind |= is_behind;
    Some((to, needs?))
}
