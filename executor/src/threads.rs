//! The supervisors' threads. One that has seen an array's task through waits a moment for the array's
//! next, with the reaper that is tied to it.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use cmde_protocol::JobId;
use cmde_snapshot::SpareReaper;

const PATIENCE: Duration = Duration::from_millis(500);

/// It may use the thread's reaper, and leave one. It returns its last step, by which the thread is on offer.
type Work = Box<dyn FnOnce(&mut Option<SpareReaper>) -> Box<dyn FnOnce()> + Send>;

struct Waiting {
    array: JobId,
    thread: ThreadId,
    work: Sender<Work>,
}

#[derive(Clone, Default)]
pub struct Threads(Arc<Mutex<Vec<Waiting>>>);

impl Threads {
    fn waiting(&self) -> MutexGuard<'_, Vec<Waiting>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, is_wanted: impl Fn(&Waiting) -> bool) -> Option<Waiting> {
        let mut waiting = self.waiting();
        waiting.iter().rposition(is_wanted).map(|place| waiting.remove(place))
    }

    pub fn run(&self, name: String, array: Option<JobId>, work: Work) -> io::Result<()> {
        if let Some(waiting) = self.take(|waiting| Some(waiting.array) == array) {
            return waiting.work.send(work).map_err(|_| io::ErrorKind::BrokenPipe.into());
        }
        let threads = self.clone();
        thread::Builder::new().name(name).spawn(move || threads.serve(array, work)).map(drop)
    }

    fn serve(&self, array: Option<JobId>, first: Work) {
        let (mut next, mut spare) = (Some(first), None);
        while let Some(work) = next {
            let last_step = work(&mut spare);
            let offer = array.filter(|_| spare.is_some()).map(|array| self.offer(array));
            last_step();
            next = offer.and_then(|offer| self.await_work(&offer));
        }
    }

    fn offer(&self, array: JobId) -> Receiver<Work> {
        let (work, offer) = mpsc::channel();
        self.waiting().push(Waiting { array, thread: thread::current().id(), work });
        offer
    }

    fn await_work(&self, offer: &Receiver<Work>) -> Option<Work> {
        offer.recv_timeout(PATIENCE).ok().or_else(|| {
            // If the offer has just been taken, its work is on the way.
            self.take(|waiting| waiting.thread == thread::current().id());
            offer.recv().ok()
        })
    }
}
