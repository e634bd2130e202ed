//! Injected trouble on a process's own links. They are reliable streams, so all of it comes to
//! holding frames back: what a network loses, the sender repeats later.

use std::collections::{BTreeMap, HashMap};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use cmde_protocol::LinkId;
use cmde_protocol::chaos::{Impairment, Trouble, Way};
use tokio::time::{Instant, Sleep, sleep_until};

/// The least that Linux's TCP waits before it sends again.
const RETRANSMISSION: Duration = Duration::from_millis(200);

struct Current {
    impairment: Impairment,
    until: Instant,
    spares_servers: bool,
}

#[derive(Default)]
struct Impairments {
    /// Spares each frame the lock.
    are_any: AtomicBool,
    current: Mutex<Vec<Current>>,
}

#[derive(Clone, Default)]
pub struct NetworkEmulation(Arc<Impairments>);

impl NetworkEmulation {
    pub(crate) fn add(&self, impairment: Impairment, spares_servers: bool) {
        let until = Instant::now() + Duration::from_millis(impairment.ms);
        let mut current = self.0.current.lock().unwrap_or_else(PoisonError::into_inner);
        current.push(Current { impairment, until, spares_servers });
        self.0.are_any.store(true, Ordering::Relaxed);
    }

    /// When a frame that sets out now may pass, unless that is at once.
    pub(crate) fn due(&self, way: Way, is_with_dispatcher: impl Fn() -> bool) -> Option<Instant> {
        if !self.0.are_any.load(Ordering::Relaxed) {
            return None;
        }
        let (mut current, now) =
            (self.0.current.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        current.retain(|one| one.until > now);
        self.0.are_any.store(!current.is_empty(), Ordering::Relaxed);
        let applies = |one: &&Current| {
            one.impairment.way.is_none_or(|own| own == way)
                && (!one.spares_servers || is_with_dispatcher())
        };
        let due =
            current.iter().filter(applies).fold(now, |due, one| match one.impairment.trouble {
                Trouble::Partition => due.max(one.until),
                Trouble::Delay { ms } => due.max(one.until.min(due + Duration::from_millis(ms))),
                Trouble::Loss { percent } => {
                    let is_lost =
                        |_: &u32| (crate::random() as f64) < percent / 100.0 * u64::MAX as f64;
                    let losses = (0..).take_while(is_lost).count() as u32;
                    due.max(one.until.min(due + losses * RETRANSMISSION))
                }
            });
        (due > now).then_some(due)
    }

    /// Whether links to other members than the dispatcher are in trouble.
    pub fn is_impaired(&self) -> bool {
        let current = self.0.current.lock().unwrap_or_else(PoisonError::into_inner);
        current.iter().any(|one| !one.spares_servers && one.until > Instant::now())
    }

    /// Whether nothing comes in from the dispatcher.
    pub(crate) fn is_deaf(&self) -> bool {
        let current = self.0.current.lock().unwrap_or_else(PoisonError::into_inner);
        let cuts_off = |one: &Current| {
            one.impairment.trouble == Trouble::Partition && one.impairment.way != Some(Way::Out)
        };
        current.iter().any(|one| cuts_off(one) && one.until > Instant::now())
    }

    /// For a link to or from a checkpoint server, whose frames wait one after another.
    pub async fn pass(&self, way: Way) {
        if let Some(due) = self.due(way, || false) {
            sleep_until(due).await;
        }
    }
}

/// What is held back on many links at once. Each link keeps its order.
pub(crate) struct Detour<T> {
    held: BTreeMap<(Instant, u64), (LinkId, T)>,
    last: HashMap<LinkId, (Instant, u64)>,
    serial: u64,
    timer: Option<Pin<Box<Sleep>>>,
}

impl<T> Detour<T> {
    pub fn new() -> Self {
        Self { held: BTreeMap::new(), last: HashMap::new(), serial: 0, timer: None }
    }

    /// As `due`, but after all that the link has here.
    pub fn turn(&self, link: LinkId, due: Option<Instant>) -> Option<Instant> {
        if self.held.is_empty() { due } else { due.max(self.last.get(&link).map(|(due, _)| *due)) }
    }

    pub fn hold(&mut self, link: LinkId, item: T, turn: Instant) {
        self.serial += 1;
        self.last.insert(link, (turn, self.serial));
        self.held.insert((turn, self.serial), (link, item));
    }

    /// With nothing held it sets no waker, so it is to be polled after each `hold`.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<(LinkId, T)> {
        let Some(first) = self.held.first_entry() else { return Poll::Pending };
        let key = *first.key();
        if key.0 > Instant::now() {
            ready!(self.timer.insert(Box::pin(sleep_until(key.0))).as_mut().poll(context));
        }
        let (link, item) = first.remove();
        if self.last.get(&link) == Some(&key) {
            self.last.remove(&link);
        }
        Poll::Ready((link, item))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_frame_waits_behind_one_of_its_own_link_alone() {
        let (emulation, mut detour) = (NetworkEmulation::default(), Detour::new());
        emulation.add(
            Impairment { trouble: Trouble::Delay { ms: 20 }, way: Some(Way::Out), ms: 600_000 },
            true,
        );
        assert_eq!(
            [emulation.due(Way::In, || true), emulation.due(Way::Out, || false)],
            [None, None]
        );
        let due = emulation.due(Way::Out, || true);
        detour.hold(LinkId(1), "first", due.unwrap());
        assert_eq!([LinkId(1), LinkId(2)].map(|link| detour.turn(link, None)), [due, None]);
        detour.hold(LinkId(1), "second", due.unwrap());
        for wanted in ["first", "second"] {
            assert_eq!(std::future::poll_fn(|context| detour.poll_next(context)).await.1, wanted);
        }
        assert!(Some(Instant::now()) >= due && detour.turn(LinkId(1), None).is_none());
    }

    #[tokio::test]
    async fn a_share_of_frames_is_lost() {
        let emulation = NetworkEmulation::default();
        emulation.add(
            Impairment { trouble: Trouble::Loss { percent: 30.0 }, way: None, ms: 600_000 },
            false,
        );
        let lost = (0..10_000).filter_map(|_| emulation.due(Way::In, || false)).count();
        // Ten standard deviations.
        assert!((2_540..3_460).contains(&lost), "{lost}");
    }
}
