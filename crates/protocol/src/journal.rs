//! The names of jobs' journals. Each is a number. A step's differs from its script's only in the lowest
//! bits, which are zero in any other.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64_with_seed;

const STEP_BITS: u64 = 0xffff;

fn number(journal: &Path) -> u64 {
    journal.file_name().and_then(|name| name.to_str()?.parse().ok()).unwrap_or(0)
}

/// Beside `journal`, for a job that has drawn this number.
pub fn fresh(journal: &OsStr, random: u64) -> OsString {
    Path::new(journal).with_file_name((random & !STEP_BITS).to_string()).into()
}

pub fn of_task(array: &OsStr, task: u32) -> OsString {
    fresh(array, xxh3_64_with_seed(&task.to_le_bytes(), number(array.as_ref())))
}

/// More steps than there are such numbers are never open at once.
pub fn of_step(script: &OsStr, is_taken: impl Fn(&OsString) -> bool, serial: u64) -> OsString {
    let name = |serial: u64| {
        let own = number(script.as_ref()) | (1 + serial % STEP_BITS);
        OsString::from(Path::new(script).with_file_name(own.to_string()))
    };
    (serial..).map(name).find(|name| !is_taken(name)).unwrap_or_default()
}
