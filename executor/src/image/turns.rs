//! Only a few of an executor's images are read or fetched at one time, so that their chunks take no more
//! memory with a thousand ranks than with ten.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// One for each core, within these bounds.
const FEWEST: usize = 4;
const MOST: usize = 16;

pub type Turn = OwnedSemaphorePermit;

/// Each kind has its own turns, so that a rank which stands still never waits behind one that runs on.
#[derive(Clone)]
pub struct Turns {
    while_paused: Arc<Semaphore>,
    from_copies: Arc<Semaphore>,
    downloads: Arc<Semaphore>,
    runtime: Handle,
}

impl Turns {
    pub fn new(cores: usize) -> Self {
        let [while_paused, from_copies, downloads] =
            [(); 3].map(|()| Arc::new(Semaphore::new(cores.clamp(FEWEST, MOST))));
        Self { while_paused, from_copies, downloads, runtime: Handle::current() }
    }

    /// Blocks the rank's thread. `None` if the upload behind `sink` is given up meanwhile.
    pub fn for_reading<T>(&self, is_paused: bool, sink: &mpsc::Sender<T>) -> Option<Turn> {
        let turns = if is_paused { &self.while_paused } else { &self.from_copies };
        self.runtime.block_on(async {
            tokio::select! {
                turn = turns.clone().acquire_owned() => turn.ok(),
                () = sink.closed() => None,
            }
        })
    }

    pub async fn for_downloading(&self) -> Option<Turn> {
        self.downloads.clone().acquire_owned().await.ok()
    }
}
