//! Pinning a rank. Several executors may share a host, so a core is claimed by a name that Linux
//! gives to one process at a time and frees at its death.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub struct Cores {
    allowed: CpuSet,
    claims: Vec<(usize, UnixDatagram)>,
}

impl Cores {
    /// `None` if too few are free. The rank is then better off wherever Linux finds room for it.
    pub fn claim(count: u32) -> Option<Self> {
        let allowed = sched_getaffinity(None).ok()?;
        let claim = |core| {
            let name = SocketAddr::from_abstract_name(format!("cmde-core-{core}")).ok()?;
            Some((core, UnixDatagram::bind_addr(&name).ok()?))
        };
        let free = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).filter_map(claim);
        let claims = Vec::from_iter(free.take(count as usize));
        (claims.len() == count as usize).then_some(Self { allowed, claims })
    }

    /// The processes that `start` makes inherit the cores from this thread.
    pub fn pass_on<T>(cores: Option<&Self>, start: impl FnOnce() -> T) -> T {
        let Some(Self { allowed, claims }) = cores else { return start() };
        let mut own = CpuSet::new();
        claims.iter().for_each(|(core, _)| own.set(*core));
        let _ = sched_setaffinity(None, &own);
        let started = start();
        let _ = sched_setaffinity(None, allowed);
        started
    }
}
