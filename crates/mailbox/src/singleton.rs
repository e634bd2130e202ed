//! The mailbox of a *singleton*: an MPI program that no launcher has started. It talks only to itself, and logs nothing,
//! so nobody needs to be at the other end.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cmde_protocol::pmi::World;
use cmde_protocol::{Incarnation, IncarnationNumber};

use crate::mapping::{Mapping, sealed_file};
use crate::rank_segment::{self, RankSegment};
use crate::{DOORBELL_FD, Mailbox, NodeSegment, Phase, RANK_SEGMENT_FD, REPLAY_FD, Settings};

/// Puts this process's own mailbox in the place of any that it has inherited.
pub fn become_singleton() -> io::Result<()> {
    let settings = Settings {
        incarnation: Incarnation {
            attempt: Default::default(),
            rank: Default::default(),
            number: IncarnationNumber(1),
        },
        use_shm_queues: false,
        hard_clocks: false,
        ignores_divergence: false,
        never_replays: true,
        unexpected_budget_bytes: u64::MAX / 2,
        ranks: 1,
        world: World { ranks: 1, universe_size: 1, ..World::default() },
    };
    let made = Mailbox::new(&mut NodeSegment::new(1, 1)?, &settings, &Default::default())?;
    let (_, mut files) = made.expect("a new segment has a free place");
    let doorbell: OwnedFd = File::options().write(true).open("/dev/null")?.into();
    files.extend([(DOORBELL_FD, doorbell), (REPLAY_FD, sealed_file("cmde-replay", 0)?.into())]);
    for (number, file) in files {
        // SAFETY: these numbers are the mailbox's, and this process is not the rank that they were for.
        if unsafe { libc::dup3(file.as_raw_fd(), number, libc::O_CLOEXEC) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// The job's ranks and the rank's phase, by the nearest process from this one up that has a mailbox. A
/// program that starts another may have closed its descriptors for it.
pub fn rank_around() -> Option<(u32, Phase)> {
    let mut process = "self".to_owned();
    loop {
        let path = format!("/proc/{process}/fd/{RANK_SEGMENT_FD}");
        let is_a_mailbox = std::fs::read_link(&path)
            .is_ok_and(|name| name.to_string_lossy().contains("cmde-rank-segment"));
        if is_a_mailbox {
            let file = File::options().read(true).write(true).open(path).ok()?;
            let segment = RankSegment(Arc::new(
                Mapping::part(file.as_raw_fd(), 0..rank_segment::BYTES, None).ok()?,
            ));
            return Some((segment.header().ranks.load(Relaxed), segment.phase()));
        }
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        process = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().into();
    }
}
