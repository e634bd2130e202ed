//! One-sided communication. An `access` travels as a command, which its `target` serves inside its
//! own MPI calls. `epochs` has the three ways to synchronize.

pub mod access;
pub mod epochs;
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
    /// Each rank's size and displacement unit.
    extents: Vec<[i64; 2]>,
    exposure: Rc<Exposure>,
    epochs: RefCell<Epochs>,
    pub hints: Info,
}

kind!(Window = "MPI_Win", Window, windows);

fn valid_size(size: i64) -> Result<usize> {
    not_negative(size, Class::Size, "the size")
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
    ensure!(
        flavor != Flavor::Shared || parent.size() == 1,
        RmaShared,
        "ranks of cmde share no memory, since any may move: use a communicator from MPI_Comm_split_type"
    );
    let is_allocated = matches!(flavor, Flavor::Allocate | Flavor::Shared);
    let base = if is_allocated { environment::allocate(size, true)? } else { base };
    ensure!(bytes == 0 || !base.is_near_null(), Base, "the window's base is null");
    let (comm, exposure) =
        (founding::private_copy(mpi, parent)?, Rc::new(Exposure::of(base, bytes)));
    target::expose(mpi, comm.number.get(), Some(exposure.clone()));
    let extents = run(mpi, comm.team(mpi).gather_values([size, unit]))?;
    let epochs = RefCell::default();
    Ok(Entry::new(Window { comm, base, flavor, extents, exposure, epochs, hints }))
}

pub fn free(mpi: Mpi, id: Id<Window>) -> Result<Id<Window>> {
    let window = mpi.get(id)?;
    window.check_no_epoch()?;
    attribute::delete_with_last(mpi, id)?;
    window.fence(mpi, true)?;
    target::expose(mpi, window.comm.number.get(), None);
    if matches!(window.flavor, Flavor::Allocate | Flavor::Shared) {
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
        let own = self.comm.rank;
        let rank = self.target(rank)?.unwrap_or(0);
        let [size, unit] = self.extents[rank];
        Ok(if rank == own { (size, unit, self.base) } else { (0, unit, Address::NULL) })
    }
}
