//! Whether this process's other threads can ever run again by themselves.
//!
//! Nothing here uses libc's heap or a watched call, since that would move the program's memory or be logged.

use std::io::Read;
use std::mem::MaybeUninit;
use std::path::Path;

use rustix::fs::RawDir;

use super::system::{is_single_threaded, open_unwatched, real_thread_id};

fn read(thread: u32, name: &str) -> Option<String> {
    let mut text = String::new();
    open_unwatched(format!("/proc/self/task/{thread}/{name}").as_ref(), false)?
        .read_to_string(&mut text)
        .ok()?;
    Some(text)
}

/// Whether a line of `/proc/ID/syscall` shows a wait that only a thread of the same process can end.
fn is_parked(call: &str) -> Option<bool> {
    let [number, _, operation, _, timeout] = call.split(' ').take(5).collect::<Vec<_>>()[..] else {
        return None;
    };
    let operation = i32::from_str_radix(operation.strip_prefix("0x")?, 16).ok()?;
    Some(
        number.parse() == Ok(libc::SYS_futex)
            && operation & libc::FUTEX_PRIVATE_FLAG != 0
            && timeout == "0x0",
    )
}

/// Each other thread with its counts of context switches, if all are parked.
fn parked_threads() -> Option<Vec<(u32, String)>> {
    let (directory, mut room) =
        (open_unwatched(Path::new("/proc/self/task"), false)?, [MaybeUninit::uninit(); 1024]);
    let (mut entries, mut threads) = (RawDir::new(&directory, &mut room), Vec::new());
    while let Some(entry) = entries.next() {
        let thread = entry.ok()?.file_name().to_str().ok()?.parse().ok();
        let Some(thread) = thread.filter(|&thread| thread != real_thread_id()) else { continue };
        is_parked(&read(thread, "syscall")?).filter(|&is_parked| is_parked)?;
        let status = read(thread, "status")?;
        threads
            .push((thread, status.lines().filter(|line| line.contains("ctxt_switches")).collect()));
    }
    Some(threads)
}

/// If no thread has run between two readings, there was a moment at which all were parked, as the idle
/// workers of OpenMP and OpenBLAS are.
pub fn are_all_others_parked() -> bool {
    is_single_threaded() || parked_threads().is_some_and(|first| Some(first) == parked_threads())
}
