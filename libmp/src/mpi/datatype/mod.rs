//! Datatypes. A `recipe` is what the program asked for, and gives a `layout`, which places the bytes
//! of a `buffer`.

mod arrays;
pub mod buffer;
pub mod element;
pub mod external32;
pub mod layout;
pub mod pack;
pub mod recipe;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::rc::Rc;

use element::Element;
use layout::Layout;
use recipe::Recipe;

use crate::abi::mpich::*;
use crate::mpi::attribute;
use crate::mpi::error::Result;
use crate::mpi::handle::{Entry, Handle, Shared, kind};
use crate::mpi::state::Mpi;

pub struct Datatype {
    pub layout: Rc<Layout>,
    /// `None` for a named one.
    pub recipe: Option<Recipe>,
    is_committed: Cell<bool>,
}

kind!(Datatype: i32 = "MPI_Datatype", MPI_DATATYPE_NULL, 0xcc00_0000, MPI_ERR_TYPE, datatypes);

pub fn predefine(mpi: Mpi) {
    let elements = DATATYPES
        .iter()
        .map(|&(name, handle, element)| (name, handle, Layout::of(element, Element::size)));
    let markers =
        [("MPI_LB", MPI_LB, Layout::marker(false)), ("MPI_UB", MPI_UB, Layout::marker(true))];
    for (name, handle, layout) in elements.chain(markers) {
        let datatype = Datatype { layout: layout.into(), recipe: None, is_committed: true.into() };
        mpi.datatypes.predefine(handle, name, datatype);
    }
}

impl Datatype {
    pub fn commit(&self) {
        self.is_committed.set(true);
    }

    #[inline]
    pub fn committed(&self) -> Result<&Rc<Layout>> {
        ensure!(
            self.is_committed.get(),
            MPI_ERR_TYPE,
            "the datatype is not committed: call MPI_Type_commit"
        );
        Ok(&self.layout)
    }

    /// The lower bound and the extent.
    pub fn extent(&self) -> (i64, i64) {
        (self.layout.bounds.start, self.layout.extent())
    }

    pub fn true_extent(&self) -> (i64, i64) {
        let bounds = &self.layout.true_bounds;
        (bounds.start, bounds.end - bounds.start)
    }
}

/// A copy without the attributes. A predefined one stands for itself.
pub fn copy(old: &Shared<Datatype>) -> Shared<Datatype> {
    match &old.recipe {
        Some(recipe) if !recipe.is_fortran_kind() => Entry::new(Datatype {
            layout: old.layout.clone(),
            recipe: Some(recipe.clone()),
            is_committed: old.is_committed.clone(),
        }),
        _ => old.clone(),
    }
}

pub fn duplicate(mpi: Mpi, old: Shared<Datatype>) -> Result<Shared<Datatype>> {
    let new = Recipe::new(MPI_COMBINER_DUP, false).of([old.clone()])?;
    new.is_committed.set(old.is_committed.get());
    attribute::copy_all(mpi, &old, &new)?;
    Ok(new)
}

pub fn free(mpi: Mpi, handle: Handle<Datatype>) -> Result<Handle<Datatype>> {
    attribute::delete_with_last(mpi, handle)?;
    mpi.datatypes.free(handle)
}

pub fn match_size(class: i32, size: i32) -> Result<Handle<Datatype>> {
    Ok(Handle::new(match (class, size) {
        (MPI_TYPECLASS_INTEGER, 1) => MPI_INTEGER1,
        (MPI_TYPECLASS_INTEGER, 2) => MPI_INTEGER2,
        (MPI_TYPECLASS_INTEGER, 4) => MPI_INTEGER4,
        (MPI_TYPECLASS_INTEGER, 8) => MPI_INTEGER8,
        (MPI_TYPECLASS_INTEGER, 16) => MPI_INTEGER16,
        (MPI_TYPECLASS_REAL, 4) => MPI_REAL4,
        (MPI_TYPECLASS_REAL, 8) => MPI_REAL8,
        (MPI_TYPECLASS_REAL, 16) => MPI_REAL16,
        (MPI_TYPECLASS_COMPLEX, 8) => MPI_COMPLEX8,
        (MPI_TYPECLASS_COMPLEX, 16) => MPI_COMPLEX16,
        (MPI_TYPECLASS_COMPLEX, 32) => MPI_COMPLEX32,
        _ => fail!(MPI_ERR_ARG, "no datatype of class {class} has {size} bytes"),
    }))
}

/// The named pair of these two, or the null handle.
pub fn value_index(value: &Entry<Datatype>, index: &Entry<Datatype>) -> Handle<Datatype> {
    Handle::new(match (value.handle.get().value() as i32, index.handle.get().value() as i32) {
        (MPI_FLOAT, MPI_INT) => MPI_FLOAT_INT,
        (MPI_DOUBLE, MPI_INT) => MPI_DOUBLE_INT,
        (MPI_LONG_DOUBLE, MPI_INT) => MPI_LONG_DOUBLE_INT,
        (MPI_SHORT, MPI_INT) => MPI_SHORT_INT,
        (MPI_INT, MPI_INT) => MPI_2INT,
        (MPI_LONG, MPI_INT) => MPI_LONG_INT,
        (MPI_INTEGER, MPI_INTEGER) => MPI_2INTEGER,
        (MPI_REAL, MPI_REAL) => MPI_2REAL,
        (MPI_DOUBLE_PRECISION, MPI_DOUBLE_PRECISION) => MPI_2DOUBLE_PRECISION,
        _ => MPI_DATATYPE_NULL,
    })
}
