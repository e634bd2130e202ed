//! One-sided communication. An `access` travels as a command, which its `target` serves inside its
//! own MPI calls. `epochs` has the three ways to synchronize.

pub mod access;
pub mod epochs;
pub mod target;

use std::cell::RefCell;
use std::rc::Rc;

use epochs::Epochs;
use target::Exposure;
pub use target::{Exposures, serve};

use crate::abi::mpich::*;
use crate::mpi::attribute::{self, ADDRESS_SIZED, INTEGER, POINTER};
use crate::mpi::communicator::{Communicator, founding};
use crate::mpi::error::Result;
use crate::mpi::handle::{Entry, Handle, Shared, kind};
use crate::mpi::info::Info;
use crate::mpi::progress::run;
use crate::mpi::state::Mpi;
use crate::sys::memory::{self, Address};

pub struct Window {
    /// Its own, whose number is the window's.
    pub communicator: Shared<Communicator>,
    pub base: Address,
    flavor: i32,
    /// Each rank's size and displacement unit.
    extents: Vec<[i64; 2]>,
    exposure: Rc<Exposure>,
    epochs: RefCell<Epochs>,
    pub hints: Info,
}

kind!(Window: i32 = "MPI_Win", MPI_WIN_NULL, 0xa000_0000, MPI_ERR_WIN, windows);

fn valid_size(size: i64) -> Result<usize> {
    ensure!(size >= 0, MPI_ERR_SIZE, "the size is {size}, and must not be negative");
    Ok(size as usize)
}

/// `base` counts only for `MPI_WIN_FLAVOR_CREATE`. Returns the window's own.
pub fn create(
    mpi: Mpi,
    flavor: i32,
    (base, size, unit): (Address, i64, i64),
    hints: Info,
    parent: &Shared<Communicator>,
) -> Result<(Address, Shared<Window>)> {
    parent.check_intra()?;
    let bytes = valid_size(size)?;
    ensure!(unit > 0, MPI_ERR_DISP, "the displacement unit is {unit}, and must be positive");
    ensure!(
        flavor != MPI_WIN_FLAVOR_SHARED || parent.size() == 1,
        MPI_ERR_RMA_SHARED,
        "ranks of cmde share no memory, since any may move: use a communicator from MPI_Comm_split_type"
    );
    let is_allocated = matches!(flavor, MPI_WIN_FLAVOR_ALLOCATE | MPI_WIN_FLAVOR_SHARED);
    let base = if is_allocated { memory::allocate(size, true)? } else { base };
    ensure!(bytes == 0 || !base.is_near_null(), MPI_ERR_BASE, "the window's base is null");
    let (communicator, exposure) =
        (founding::private_copy(mpi, parent)?, Rc::new(Exposure::default()));
    exposure.regions.borrow_mut().extend((bytes > 0).then_some((0, (base, bytes))));
    target::expose(mpi, communicator.number.get(), Some(exposure.clone()));
    let extents = run(mpi, communicator.team(mpi).gather_values([size, unit]))?;
    let window = Entry::new(Window {
        communicator,
        base,
        flavor,
        extents,
        exposure,
        epochs: RefCell::default(),
        hints,
    });
    for (key, value, kind) in [
        (MPI_WIN_BASE, base.value(), POINTER),
        (MPI_WIN_SIZE, size, ADDRESS_SIZED),
        (MPI_WIN_DISP_UNIT, unit, INTEGER),
        (MPI_WIN_CREATE_FLAVOR, flavor.into(), INTEGER),
        (MPI_WIN_MODEL, MPI_WIN_UNIFIED.into(), INTEGER),
    ] {
        attribute::fix(mpi, &window, key, value, kind);
    }
    Ok((base, window))
}

pub fn free(mpi: Mpi, handle: Handle<Window>) -> Result<Handle<Window>> {
    let window = mpi.get(handle)?;
    window.check_no_epoch()?;
    attribute::delete_with_last(mpi, handle)?;
    window.fence(mpi, MPI_MODE_NOSUCCEED)?;
    target::expose(mpi, window.communicator.number.get(), None);
    if matches!(window.flavor, MPI_WIN_FLAVOR_ALLOCATE | MPI_WIN_FLAVOR_SHARED) {
        memory::free(window.base);
    }
    mpi.windows.free(handle)
}

impl Window {
    fn check_dynamic(&self) -> Result {
        ensure!(
            self.flavor == MPI_WIN_FLAVOR_DYNAMIC,
            MPI_ERR_RMA_FLAVOR,
            "the window is not from MPI_Win_create_dynamic"
        );
        Ok(())
    }

    pub fn attach(&self, base: Address, size: i64) -> Result {
        self.check_dynamic()?;
        let (bytes, mut regions) = (valid_size(size)?, self.exposure.regions.borrow_mut());
        let before = regions.range(..base.value().saturating_add(size)).next_back();
        ensure!(
            bytes == 0
                || (!base.is_near_null()
                    && before.is_none_or(|(start, (_, len))| start + *len as i64 <= base.value())),
            MPI_ERR_RMA_ATTACH,
            "the memory is null, or overlaps some that is attached"
        );
        regions.entry(base.value()).or_insert((base, 0)).1 += bytes;
        Ok(())
    }

    pub fn detach(&self, base: Address) -> Result {
        self.check_dynamic()?;
        let removed = self.exposure.regions.borrow_mut().remove(&base.value());
        ensure!(removed.is_some(), MPI_ERR_BASE, "no memory is attached at this address");
        Ok(())
    }

    /// The size, unit and base of as much of `rank`'s memory as this rank can load from.
    pub fn shared_part(&self, rank: i32) -> Result<(i64, i64, Address)> {
        let own = self.communicator.rank;
        let rank =
            if rank == MPI_PROC_NULL { 0 } else { self.communicator.local.place(rank.into())? };
        let [size, unit] = self.extents[rank];
        Ok(if rank == own { (size, unit, self.base) } else { (0, unit, Address::NULL) })
    }
}
