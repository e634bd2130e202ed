//! Attributes of communicators, datatypes and windows, in C's way and in Fortran's.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::abi::callbacks::KeyFunctions;
use crate::abi::mpich::*;
use crate::mpi::communicator::Communicator;
use crate::mpi::error::{Result, check_callback};
use crate::mpi::handle::{Entry, Handle, Kind, Object, Shared};
use crate::mpi::state::Mpi;

/// The kinds of value, numbered as MPICH's Fortran library does.
pub const POINTER: i32 = 0;
pub const ADDRESS_SIZED: i32 = 1;
pub const INTEGER: i32 = 3;

pub struct Key {
    number: i32,
    /// The C type of what it is for.
    owner: &'static str,
    /// `None` for a predefined one.
    pub functions: Option<KeyFunctions>,
    is_freed: Cell<bool>,
}

#[derive(Clone)]
pub struct Attribute {
    key: Rc<Key>,
    /// C is given the address of a value that Fortran has set, so it must stay in one place.
    value: Rc<Cell<i64>>,
    kind: i32,
}

/// Numbers are not used again. A key that is freed lasts as long as its attributes.
#[derive(Default)]
pub struct Keys {
    known: RefCell<FxHashMap<i32, Rc<Key>>>,
    made: Cell<i32>,
}

impl Keys {
    pub fn create<T: Kind>(&self, functions: KeyFunctions) -> Result<i32> {
        let number = MPI_KEYVAL_INVALID + 1 + self.made.get();
        ensure!(
            number < MPI_TAG_UB - 1,
            MPI_ERR_NO_MEM,
            "a rank may make 2^30 attribute keys in all"
        );
        self.made.set(self.made.get() + 1);
        let key =
            Key { number, owner: T::C_TYPE, functions: Some(functions), is_freed: false.into() };
        self.known.borrow_mut().insert(number, key.into());
        Ok(number)
    }

    pub fn get(&self, number: i32) -> Result<Rc<Key>> {
        let known = self.known.borrow();
        let Some(key) =
            known.get(&number).filter(|key| !key.is_freed.get() || Rc::strong_count(key) > 1)
        else {
            fail!(MPI_ERR_KEYVAL, "{number:#x} is no attribute key, or has been freed")
        };
        Ok(key.clone())
    }

    fn get_for<T: Kind>(&self, number: i32) -> Result<Rc<Key>> {
        let key = self.get(number)?;
        ensure!(key.owner == T::C_TYPE, MPI_ERR_KEYVAL, "the key was made for an {}", key.owner);
        Ok(key)
    }

    fn changeable<T: Kind>(&self, number: i32) -> Result<Rc<Key>> {
        let key = self.get_for::<T>(number)?;
        ensure!(
            key.functions.is_some(),
            MPI_ERR_KEYVAL,
            "a predefined attribute cannot be changed"
        );
        Ok(key)
    }

    pub fn free<T: Kind>(&self, number: i32) -> Result<i32> {
        self.changeable::<T>(number)?.is_freed.set(true);
        self.known.borrow_mut().retain(|_, key| !key.is_freed.get() || Rc::strong_count(key) > 1);
        Ok(MPI_KEYVAL_INVALID)
    }
}

/// Sets a predefined attribute. Fortran knows each key by the next number.
pub fn fix<T: Object>(mpi: Mpi, entry: &Entry<T>, number: i32, value: i64, kind: i32) {
    if let Some(attribute) = find(entry, number) {
        return attribute.value.set(value);
    }
    let key = Rc::new(Key { number, owner: T::C_TYPE, functions: None, is_freed: false.into() });
    mpi.keys.known.borrow_mut().extend([number, number + 1].map(|number| (number, key.clone())));
    entry.attributes.borrow_mut().push(Attribute { key, value: Rc::new(value.into()), kind });
}

pub fn predefine(mpi: Mpi) {
    let world = mpi.world();
    for (key, value) in [
        (MPI_TAG_UB, i32::MAX),
        (MPI_HOST, MPI_PROC_NULL),
        (MPI_IO, MPI_ANY_SOURCE),
        (MPI_WTIME_IS_GLOBAL, 0),
        (MPI_UNIVERSE_SIZE, world.size() as i32),
        (MPI_LASTUSEDCODE, mpi.codes.borrow().last_class()),
        (MPI_APPNUM, 0),
    ] {
        fix(mpi, &world, key, value.into(), INTEGER);
    }
}

fn find<T: Object>(entry: &Entry<T>, number: i32) -> Option<Attribute> {
    entry.attributes.borrow().iter().find(|attribute| attribute.key.number == number).cloned()
}

impl Attribute {
    fn seen_as(&self, kind: i32) -> i64 {
        match (self.kind, kind) {
            (ADDRESS_SIZED | INTEGER, POINTER) => self.value.as_ptr() as i64,
            _ => self.value.get(),
        }
    }

    /// What a callback gets: a Fortran one goes through a proxy, which wants the value itself.
    fn seen_by(&self, functions: &KeyFunctions) -> i64 {
        self.seen_as(if functions.has_proxies() || self.kind == ADDRESS_SIZED {
            self.kind
        } else {
            POINTER
        })
    }
}

pub fn get<T: Object>(mpi: Mpi, entry: &Entry<T>, number: i32, kind: i32) -> Result<Option<i64>> {
    let key = mpi.keys.get_for::<T>(number)?;
    // Every communicator has the world's predefined attributes, as in MPICH.
    let of_world = key.functions.is_none() && T::C_TYPE == Communicator::C_TYPE;
    let found = if of_world { find(&mpi.world(), key.number) } else { find(entry, key.number) };
    Ok(found.map(|attribute| attribute.seen_as(if number == key.number { kind } else { INTEGER })))
}

pub fn set<T: Object>(mpi: Mpi, entry: &Entry<T>, number: i32, value: i64, kind: i32) -> Result {
    let key = mpi.keys.changeable::<T>(number)?;
    delete(mpi, entry, number)?;
    entry.attributes.borrow_mut().push(Attribute { key, value: Rc::new(value.into()), kind });
    Ok(())
}

/// The attribute stays if its delete function fails.
pub fn delete<T: Object>(mpi: Mpi, entry: &Entry<T>, number: i32) -> Result {
    let key = mpi.keys.changeable::<T>(number)?;
    if let (Some(attribute), Some(functions)) = (find(entry, number), &key.functions) {
        let (owner, value) = (entry.handle.get().value() as i32, attribute.seen_by(functions));
        check_callback(
            functions.delete(mpi, owner, number, value, attribute.kind),
            "attribute delete",
        )?;
        entry.attributes.borrow_mut().retain(|other| !Rc::ptr_eq(&other.value, &attribute.value));
    }
    Ok(())
}

/// The newest first.
pub fn delete_all<T: Object>(mpi: Mpi, entry: &Entry<T>) -> Result {
    let newest = || {
        let attributes = entry.attributes.borrow();
        attributes
            .iter()
            .rfind(|attribute| attribute.key.functions.is_some())
            .map(|attribute| attribute.key.number)
    };
    std::iter::from_fn(newest).try_for_each(|number| delete(mpi, entry, number))
}

/// Deletes the attributes if the program is about to free its last handle.
pub fn delete_with_last<T: Object>(mpi: Mpi, handle: Handle<T>) -> Result {
    let (entry, is_last) = T::table(mpi).freeable(handle)?;
    if is_last { delete_all(mpi, &entry) } else { Ok(()) }
}

pub fn copy_all<T: Object>(mpi: Mpi, old: &Entry<T>, new: &Shared<T>) -> Result {
    let (owner, attributes) = (old.handle.get().value() as i32, old.attributes.borrow().clone());
    for attribute in attributes {
        let Some(functions) = &attribute.key.functions else { continue };
        let seen = attribute.seen_by(functions);
        let (code, copied) = functions.copy(mpi, owner, attribute.key.number, seen, attribute.kind);
        check_callback(code, "attribute copy")?;
        let Some(copied) = copied else { continue };
        let value = if copied == seen { attribute.value.get() } else { copied };
        new.attributes.borrow_mut().push(Attribute { value: Rc::new(value.into()), ..attribute });
    }
    Ok(())
}
