//! The memory of shared windows. It lies in the executor's window segment, in the area of the window's first rank,
//! whose images have it.

use std::cell::RefCell;
use std::collections::BTreeMap;

use cmde_protocol::limits::WINDOW_AREA_BYTES;
use cmde_protocol::pmi::Call;

use crate::mpi::progress::{self, run};
use crate::mpi::{Class, Communicator, Error, Mpi, Result, Shared};
use crate::sys::window_segment::{self, Mapping};

const PAGE_BYTES: u64 = 4096;

#[derive(Default)]
pub struct Area {
    /// The end of each window in this rank's area, by its start.
    used: RefCell<BTreeMap<u64, u64>>,
    /// All the shared windows that this rank has, by number.
    windows: RefCell<BTreeMap<u64, (Shared<Communicator>, Mapping)>>,
}

/// At the first rank. Returns the window's offset in the segment.
fn reserve(mpi: Mpi, comm: &Communicator, bytes: u64) -> Result<u64> {
    let area = u64::from(comm.local.members[0].0) * WINDOW_AREA_BYTES;
    ensure!(
        bytes <= WINDOW_AREA_BYTES,
        NoMemory,
        "{bytes} bytes are not to be had: check the sizes"
    );
    ensure!(
        window_segment::reaches(area + WINDOW_AREA_BYTES),
        RmaShared,
        "the executor has no memory to share: lift its `ulimit -f`, and leave descriptor {} open",
        cmde_mailbox::WINDOW_SEGMENT_FD
    );
    let is_known = |(known, _): &(Shared<Communicator>, _)| known.local.contains(&comm.local);
    if !mpi.window_area.windows.borrow().values().any(is_known) {
        let reply = progress::ask(mpi, Call::Share(comm.local.members.clone()));
        reply.map_err(|refusal| error!(RmaShared, "{refusal}"))?;
    }
    let (mut used, mut start) = (mpi.window_area.used.borrow_mut(), area);
    for (&next, &end) in used.iter() {
        if next - start >= bytes {
            break;
        }
        start = end;
    }
    ensure!(
        start + bytes <= area + WINDOW_AREA_BYTES,
        NoMemory,
        "{bytes} bytes are not to be had: free other windows"
    );
    used.insert(start, start + bytes);
    Ok(start)
}

/// Collective. The memory is zeros.
pub fn allocate(mpi: Mpi, comm: &Shared<Communicator>, bytes: u64) -> Result<Mapping> {
    let (team, bytes) =
        (comm.team(mpi), bytes.clamp(1, 2 * WINDOW_AREA_BYTES).next_multiple_of(PAGE_BYTES));
    let reserved = if comm.rank == 0 { reserve(mpi, comm, bytes) } else { Ok(0) };
    let cause = reserved.as_ref().err().map(|error| error.to_string().into_bytes());
    let cause = run(mpi, team.share_list(0, cause.unwrap_or_default()))?;
    if !cause.is_empty() {
        return reserved.and(Err(Error::new(Class::RmaShared, String::from_utf8_lossy(&cause))));
    }
    let start = run(mpi, team.share_value(0, reserved?))?;
    let mapping = Mapping::new(start..start + bytes);
    if run(mpi, team.gather_values(u8::from(mapping.is_err())))?.contains(&1) {
        mapping.inspect(|mapping| mapping.unmap(false)).ok();
        mpi.window_area.used.borrow_mut().remove(&start);
        fail!(NoMemory, "a rank cannot map {bytes} bytes: check the sizes, and `ulimit -v`");
    }
    let mapping = mapping.map_err(|error| error!(NoMemory, "{error}"))?;
    mpi.window_area.windows.borrow_mut().insert(comm.number.get(), (comm.clone(), mapping.clone()));
    Ok(mapping)
}

/// Every rank must be past its last use of the memory.
pub fn free(mpi: Mpi, comm: &Communicator, mapping: &Mapping) {
    mapping.unmap(comm.rank == 0);
    mpi.window_area.used.borrow_mut().remove(&mapping.bytes.start);
    mpi.window_area.windows.borrow_mut().remove(&comm.number.get());
}

/// The memory of a window that is never freed would be in no image once its first rank had exited. So when MPI
/// ends, its sharers meet, whatever their worlds, and each then has the memory as its own.
pub fn part_from_sharers(mpi: Mpi) -> Result {
    mpi.window_area.windows.take().values().try_for_each(|(comm, mapping)| {
        run(mpi, comm.team(mpi).barrier())?;
        mapping.make_private().map_err(|error| {
            error!(NoMemory, "a shared window was never freed, and cannot be kept: {error}")
        })
    })
}
