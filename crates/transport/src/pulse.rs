//! The thread that carries a member's link to the dispatcher. While the member's event loop is too busy
//! for its heartbeats, this thread says so in their place.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cmde_protocol::Frame;
use cmde_protocol::chaos::Way;
use cmde_protocol::control::Report;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::NetworkEmulation;
use crate::hub::SideDoor;

/// An event loop that has missed so many heartbeats is stuck, as on a disk that hangs, and its member is to be lost.
const BEATS_STOOD_IN_FOR: u32 = 60;

struct Beat {
    at: Instant,
    period: Duration,
    link: Option<SideDoor>,
}

pub struct Pulse {
    pub runtime: Handle,
    last: Arc<Mutex<Beat>>,
    /// The thread ends when this is dropped.
    _stop: oneshot::Sender<()>,
}

fn lock(last: &Mutex<Beat>) -> MutexGuard<'_, Beat> {
    last.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pulse {
    pub fn start(period: Duration, emulation: NetworkEmulation) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.expect("a component has descriptors to spare at its start");
        let last = Arc::new(Mutex::new(Beat { at: Instant::now(), period, link: None }));
        runtime.spawn(stand_in(last.clone(), emulation));
        let ((stop, stopped), handle) = (oneshot::channel(), runtime.handle().clone());
        std::thread::spawn(move || {
            let _ = runtime.block_on(stopped);
            runtime.shutdown_background();
        });
        Self { runtime: handle, last, _stop: stop }
    }

    /// The event loop has just sent a heartbeat, or has a new link.
    pub fn note_beat(&self, period: Duration, link: Option<SideDoor>) {
        *lock(&self.last) = Beat { at: Instant::now(), period, link };
    }
}

async fn stand_in(last: Arc<Mutex<Beat>>, emulation: NetworkEmulation) {
    /// The period may change, so no sleep is longer than the shortest that a dispatcher asks for.
    const LONGEST_SLEEP: Duration = Duration::from_millis(200);
    let mut told_at = Instant::now();
    loop {
        tokio::time::sleep(LONGEST_SLEEP).await;
        let Beat { at, period, link } = &*lock(&last);
        let is_busy = (*period..*period * BEATS_STOOD_IN_FOR).contains(&at.elapsed());
        // An injected fault silences this thread too.
        let is_silenced = || {
            crate::injector::is_paused()
                || emulation.is_deaf()
                || emulation.due(Way::Out, || true).is_some()
        };
        if is_busy && told_at.elapsed() >= *period / 2 && !is_silenced() {
            told_at = Instant::now();
            link.iter().for_each(|link| link.send(Frame::from(Report::Busy)));
        }
    }
}
