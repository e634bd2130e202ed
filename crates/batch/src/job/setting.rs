//! What a job takes over from the process that submits it: its environment, its umask and its resource limits.

use std::ffi::OsString;

use cmde_protocol::conduct::Inheritance;
use cmde_protocol::job::{CHOSEN_THREADS_VARIABLE, THREADS_VARIABLE};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, umask};

pub type Variables = Vec<(OsString, OsString)>;

/// What a job needs of its environment even if it asks for none.
const KEPT: [&str; 6] = ["HOME", "PATH", "USER", "LOGNAME", "TMPDIR", THREADS_VARIABLE];
const SCHEDULERS: [&str; 4] = ["SLURM_", "SLURMD_", "PBS_", "NCPUS"];
/// Those that Slurm propagates.
const LIMITS: [Resource; 10] = [
    Resource::RLIMIT_AS,
    Resource::RLIMIT_CORE,
    Resource::RLIMIT_CPU,
    Resource::RLIMIT_DATA,
    Resource::RLIMIT_FSIZE,
    Resource::RLIMIT_MEMLOCK,
    Resource::RLIMIT_NOFILE,
    Resource::RLIMIT_NPROC,
    Resource::RLIMIT_RSS,
    Resource::RLIMIT_STACK,
];

pub fn inheritance() -> Inheritance {
    // Reading the mask sets it.
    let mask = umask(Mode::from_bits_truncate(0o077));
    umask(mask);
    let soft = |&resource: &Resource| Some((resource as u32, getrlimit(resource).ok()?.0));
    Inheritance { umask: mask.bits(), limits: LIMITS.iter().filter_map(soft).collect() }
}

/// Whether the caller has a number of threads, and not from cmde.
pub fn has_own_threads() -> bool {
    let [own, chosen] = [THREADS_VARIABLE, CHOSEN_THREADS_VARIABLE].map(std::env::var_os);
    own.is_some() && own != chosen
}

pub fn is_a_schedulers(name: &OsString) -> bool {
    SCHEDULERS.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

pub fn set(environment: &mut Variables, name: &str, value: impl Into<OsString>) {
    environment.retain(|(known, _)| known != name);
    environment.push((name.into(), value.into()));
}

/// Applies each list of `--export`. The job itself sets the variables in `own`, so those are kept.
pub fn export(lists: &[String], environment: &mut Variables, own: &Variables) {
    for list in lists {
        let (settings, names): (Vec<_>, Vec<_>) =
            list.split(',').partition(|word| word.contains('='));
        let is_kept = |name: &OsString| {
            KEPT.iter().chain(&names).any(|kept| name == kept)
                || name.as_encoded_bytes().starts_with(b"CMDE_")
                || is_a_schedulers(name)
                || own.iter().any(|(known, _)| known == name)
        };
        environment.retain(|(name, _)| {
            names.iter().any(|word| word.eq_ignore_ascii_case("ALL")) || is_kept(name)
        });
        settings
            .iter()
            .filter_map(|setting| setting.split_once('='))
            .for_each(|(name, value)| set(environment, name, value));
    }
}
