//! One-sided communication. An `access` travels as a command, which its `target` serves inside its
//! own MPI calls. `epochs` has the three ways to synchronize.

pub mod access;
pub mod epochs;
mod lock;
pub mod shared;
pub mod target;

use std::cell::RefCell;
use std::rc::Rc;

use epochs::Epochs;
use target::Exposure;

use crate::mpi::communicator::founding;
use crate::mpi::error::not_negative;
use crate::mpi::progress::run;
use crate::mpi::{
    Class, Communicator, Entry, Id, Info, Mpi, Result, Shared, attribute, environment,
};
use crate::sys::memory::{self, Address};
use crate::sys::window_segment::Mapping;

pub use target::{Exposures, serve};

/// Which function made a window.
#[derive(Clone, Copy, PartialEq)]
pub enum Flavor {
    Create,
    Allocate,
    Dynamic,
    Shared,
}

pub struct Window {
    /// The window's own, whose number identifies the window.
    pub comm: Shared<Communicator>,
    pub base: Address,
    flavor: Flavor,
    /// The memory of all ranks, one after another, if there are several that share it.
    shared: Option<Mapping>,
    /// Each rank's size and displacement unit.
    extents: Vec<[i64; 2]>,
    exposure: Rc<Exposure>,
    epochs: RefCell<Epochs>,
    pub hints: Info,
}

kind!(Window = "MPI_Win", Window, windows);

const DEFAULT_HINTS: [(&str, &str); 6] = [
    ("no_locks", "false"),
    ("accumulate_ordering", "rar,raw,war,waw"),
    ("accumulate_ops", "same_op_no_op"),
    ("same_size", "false"),
    ("same_disp_unit", "false"),
    ("alloc_shared_noncontig", "false"),
];

fn valid_size(size: i64) -> Result<usize> {
    not_negative(size, Class::Size, "the size")
}

/// Fails on all ranks if one has no memory.
fn allocate_together(mpi: Mpi, comm: &Communicator, size: i64) -> Result<Address> {
    let base = environment::allocate(size, true);
    let lacking = run(mpi, comm.team(mpi).gather_values(u8::from(base.is_err())))?
        .iter()
        .position(|&lacks| lacks != 0);
    match (base?, lacking) {
        (base, None) => Ok(base),
        (base, Some(rank)) => {
            memory::free(base);
            fail!(NoMemory, "rank {rank} has no memory for its part of the window")
        }
    }
}

/// `base` counts only for [`Flavor::Create`].
pub fn create(
    mpi: Mpi,
    flavor: Flavor,
    (base, size, unit): (Address, i64, i64),
    hints: Info,
    parent: &Shared<Communicator>,
) -> Result<Shared<Window>> {
    parent.check_intra()?;
    let bytes = valid_size(size)?;
    ensure!(unit > 0, Displacement, "the displacement unit is {unit}, and must be positive");
    let is_shared = flavor == Flavor::Shared && parent.size() > 1;
    let is_allocated = matches!(flavor, Flavor::Allocate | Flavor::Shared) && !is_shared;
    ensure!(
        bytes == 0 || is_shared || is_allocated || !base.is_near_null(),
        Base,
        "the window's base is null"
    );
    let comm = founding::private_copy(mpi, parent)?;
    let mut base = if is_allocated { allocate_together(mpi, &comm, size)? } else { base };
    let mut shared = None;
    if is_shared {
        let sizes = run(mpi, comm.team(mpi).gather_values(size as u64))?;
        let all = shared::allocate(mpi, &comm, sizes.iter().copied().fold(0, u64::saturating_add))?;
        (base, shared) =
            (all.base.offset(sizes[..comm.rank].iter().sum::<u64>() as i64), Some(all));
    }
    let exposure = Rc::new(Exposure::of(base, bytes));
    target::expose(mpi, comm.number.get(), Some(exposure.clone()));
    let extents = run(mpi, comm.team(mpi).gather_values([size, unit]))?;
    let (epochs, all_hints) =
        (RefCell::default(), Info::of(DEFAULT_HINTS.map(|(key, value)| (key, value.into()))));
    all_hints.add_all(hints);
    Ok(Entry::new(Window {
        comm,
        base,
        flavor,
        shared,
        extents,
        exposure,
        epochs,
        hints: all_hints,
    }))
}

pub fn free(mpi: Mpi, id: Id<Window>) -> Result<Id<Window>> {
    let window = mpi.get(id)?;
    window.check_no_epoch()?;
    attribute::delete_with_last(mpi, id)?;
    window.fence(mpi, true)?;
    target::expose(mpi, window.comm.number.get(), None);
    if let Some(all) = &window.shared {
        shared::free(mpi, &window.comm, all);
    } else if matches!(window.flavor, Flavor::Allocate | Flavor::Shared) {
        memory::free(window.base);
    }
    mpi.windows.free(id)
}

impl Window {
    fn check_dynamic(&self) -> Result {
        let is_dynamic = self.flavor == Flavor::Dynamic;
        ensure!(is_dynamic, RmaFlavor, "the window is not from MPI_Win_create_dynamic");
        Ok(())
    }

    pub fn attach(&self, base: Address, size: i64) -> Result {
        self.check_dynamic()?;
        self.exposure.attach(base, valid_size(size)?)
    }

    pub fn detach(&self, base: Address) -> Result {
        self.check_dynamic()?;
        self.exposure.detach(base)
    }

    /// The size, unit and base of as much of `rank`'s memory as this rank can load from.
    pub fn shared_part(&self, rank: Option<i32>) -> Result<(i64, i64, Address)> {
        let with_memory = || {
            self.extents.iter().position(|[size, _]| *size > 0).filter(|_| self.shared.is_some())
        };
        let rank = self.target(rank)?.or_else(with_memory).unwrap_or(0);
        let [size, unit] = self.extents[rank];
        Ok(match &self.shared {
            Some(all) => (
                size,
                unit,
                all.base.offset(self.extents[..rank].iter().map(|[size, _]| size).sum()),
            ),
            None if rank == self.comm.rank => (size, unit, self.base),
            None => (0, unit, Address::NULL),
        })
    }
}
