//! Datatypes. A `recipe` is what the program asked for, and gives a `layout`, which places the bytes
//! of a `buffer`.

pub mod arrays;
pub mod buffer;
pub mod element;
pub mod external32;
pub mod layout;
pub mod named;
pub mod pack;
pub mod recipe;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::rc::Rc;

use element::Element;
use layout::Layout;
use recipe::Recipe;

use crate::mpi::datatype::named::NAMED;
use crate::mpi::datatype::recipe::Combiner;
use crate::mpi::{Entry, Id, Mpi, Result, Shared, attribute};

pub struct Datatype {
    pub layout: Rc<Layout>,
    /// `None` for a named datatype.
    pub recipe: Option<Recipe>,
    is_committed: Cell<bool>,
}

kind!(Datatype = "MPI_Datatype", Datatype, datatypes);

pub fn predefine(mpi: Mpi) {
    let elements = (0..).zip(NAMED).map(|(index, &(name, element))| {
        (name, Id::predefined(index), Layout::of(element, Element::size))
    });
    let markers = [
        ("MPI_LB", Id::LOWER_BOUND, Layout::marker(false)),
        ("MPI_UB", Id::UPPER_BOUND, Layout::marker(true)),
    ];
    for (name, id, layout) in elements.chain(markers) {
        let datatype = Datatype { layout: layout.into(), recipe: None, is_committed: true.into() };
        mpi.datatypes.predefine(id, name, datatype);
    }
}

impl Datatype {
    pub fn commit(&self) {
        self.is_committed.set(true);
    }

    #[inline]
    pub fn committed(&self) -> Result<&Rc<Layout>> {
        let is_committed = self.is_committed.get();
        ensure!(is_committed, Datatype, "the datatype is not committed: call MPI_Type_commit");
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

/// A copy without the attributes. A predefined datatype stands for itself.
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
    let new = Recipe::new(Combiner::Dup, false).of([old.clone()])?;
    new.is_committed.set(old.is_committed.get());
    attribute::copy_all(mpi, &old, &new)?;
    Ok(new)
}

pub fn free(mpi: Mpi, id: Id<Datatype>) -> Result<Id<Datatype>> {
    attribute::delete_with_last(mpi, id)?;
    mpi.datatypes.free(id)
}
