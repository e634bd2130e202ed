//! Injected faults that a process does to itself.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use cmde_protocol::chaos::FaultKind;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SIGKILL, raise};

use crate::Network;

/// How many faults keep the disk full, and the limit on files' sizes before the first.
static FULL_DISK: Mutex<(usize, u64)> = Mutex::new((0, 0));

static IS_PAUSED: AtomicBool = AtomicBool::new(false);

pub fn is_paused() -> bool {
    IS_PAUSED.load(Relaxed)
}

/// With a limit of nothing, every write to a file fails, and no other process is harmed.
fn fill_disk(is_beginning: bool) {
    let (count, before) = &mut *FULL_DISK.lock().unwrap_or_else(PoisonError::into_inner);
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_FSIZE) else { return };
    if *count == 0 {
        *before = soft;
    }
    *count = if is_beginning { *count + 1 } else { *count - 1 };
    let _ = setrlimit(Resource::RLIMIT_FSIZE, if *count > 0 { 0 } else { *before }, hard);
}

impl Network {
    /// To be called on the component's one thread.
    pub fn suffer(&self, kind: FaultKind) {
        tracing::info!("injected fault: {kind:?}");
        match kind {
            FaultKind::Kill => _ = raise(SIGKILL),
            // In a task, so that the orders which came with it are carried out first.
            FaultKind::Pause { ms } => {
                tokio::spawn(async move {
                    IS_PAUSED.store(true, Relaxed);
                    std::thread::sleep(Duration::from_millis(ms));
                    IS_PAUSED.store(false, Relaxed);
                });
            }
            FaultKind::FullDisk { ms } => {
                fill_disk(true);
                tokio::spawn(async move {
                    tokio::time::sleep(Duration::from_millis(ms)).await;
                    fill_disk(false)
                });
            }
            FaultKind::Links(impairment) => self.emulation.add(impairment, false),
            FaultKind::Drain | FaultKind::Damage => {}
        }
    }
}
