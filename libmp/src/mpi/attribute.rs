//! Attributes of communicators, datatypes and windows, in C's way and in Fortran's.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::mpi::object::{Kind, Object, Place};
use crate::mpi::{Communicator, Entry, Id, Mpi, Result, Shared};

/// How a language sets and reads a value: C as a pointer, and Fortran as an integer of either width.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Pointer,
    AddressSized,
    Integer,
}

/// The program's functions for the attributes of one key. `owner` is the object that has the attribute.
pub trait KeyFunctions: Any {
    /// Whether the functions take every value in the form that it was set in.
    fn takes_any_form(&self) -> bool;
    /// Returns the copy, if the function wants one.
    fn copy(&self, mpi: Mpi, owner: Place, key: Id<Key>, value: (i64, Form))
    -> Result<Option<i64>>;
    fn delete(&self, mpi: Mpi, owner: Place, key: Id<Key>, value: (i64, Form)) -> Result;
}

pub struct Key {
    id: Id<Key>,
    /// The C type of the objects that the key is for.
    owner: &'static str,
    /// `None` for a predefined key.
    pub functions: Option<Box<dyn KeyFunctions>>,
    is_freed: Cell<bool>,
}

#[derive(Clone)]
pub struct Attribute {
    key: Rc<Key>,
    /// C is given the address of a value that Fortran has set, so it must stay in one place.
    value: Rc<Cell<i64>>,
    form: Form,
}

/// Ids are not used again. A key that is freed lasts as long as its attributes.
#[derive(Default)]
pub struct Keys {
    known: RefCell<FxHashMap<Place, Rc<Key>>>,
    made: Cell<u32>,
}

fn is_alive(key: &Rc<Key>) -> bool {
    !key.is_freed.get() || Rc::strong_count(key) > 1
}

impl Keys {
    pub fn create<T: Kind>(&self, functions: impl KeyFunctions) -> Result<Id<Key>> {
        let made = self.made.get();
        ensure!(made < 1 << 30, NoMemory, "a rank may make 2^30 attribute keys in all");
        self.made.set(made + 1);
        let id = Id::new(Place::Made(made), 0);
        let functions: Option<Box<dyn KeyFunctions>> = Some(Box::new(functions));
        let key = Key { id, owner: T::C_TYPE, functions, is_freed: false.into() };
        self.known.borrow_mut().insert(id.place, key.into());
        Ok(id)
    }

    pub fn get(&self, id: Id<Key>) -> Result<Rc<Key>> {
        let key = self.known.borrow().get(&id.place).filter(|key| is_alive(key)).cloned();
        key.ok_or_else(|| error!(Key, "{:#x} is no attribute key, or has been freed", id.label))
    }

    fn get_for<T: Kind>(&self, id: Id<Key>) -> Result<Rc<Key>> {
        let key = self.get(id)?;
        ensure!(key.owner == T::C_TYPE, Key, "the key was made for an {}", key.owner);
        Ok(key)
    }

    fn changeable<T: Kind>(&self, id: Id<Key>) -> Result<Rc<Key>> {
        let key = self.get_for::<T>(id)?;
        ensure!(key.functions.is_some(), Key, "a predefined attribute cannot be changed");
        Ok(key)
    }

    pub fn free<T: Kind>(&self, id: Id<Key>) -> Result<Id<Key>> {
        self.changeable::<T>(id)?.is_freed.set(true);
        self.known.borrow_mut().retain(|_, key| is_alive(key));
        Ok(Id::NULL)
    }
}

/// Sets a predefined attribute. The face chooses the keys, since most values are its constants.
pub fn fix<T: Object>(mpi: Mpi, entry: &Entry<T>, id: Id<Key>, value: i64, form: Form) {
    if let Some(attribute) = find(entry, id) {
        return attribute.value.set(value);
    }
    let key = Rc::new(Key { id, owner: T::C_TYPE, functions: None, is_freed: false.into() });
    mpi.keys.known.borrow_mut().insert(id.place, key.clone());
    entry.attributes.borrow_mut().push(Attribute { key, value: Rc::new(value.into()), form });
}

fn find<T: Object>(entry: &Entry<T>, id: Id<Key>) -> Option<Attribute> {
    entry.attributes.borrow().iter().find(|attribute| attribute.key.id == id).cloned()
}

impl Attribute {
    fn seen_as(&self, form: Form) -> i64 {
        match (self.form, form) {
            (Form::AddressSized | Form::Integer, Form::Pointer) => self.value.as_ptr() as i64,
            _ => self.value.get(),
        }
    }

    /// The value as the key's functions are given it.
    fn seen_by(&self, functions: &dyn KeyFunctions) -> i64 {
        let keeps_form = functions.takes_any_form() || self.form == Form::AddressSized;
        self.seen_as(if keeps_form { self.form } else { Form::Pointer })
    }
}

pub fn get<T: Object>(mpi: Mpi, entry: &Entry<T>, id: Id<Key>, form: Form) -> Result<Option<i64>> {
    let key = mpi.keys.get_for::<T>(id)?;
    // Every communicator has the world's predefined attributes, as in MPICH.
    let of_world = key.functions.is_none() && T::C_TYPE == Communicator::C_TYPE;
    let found = if of_world { find(&mpi.world(), id) } else { find(entry, id) };
    Ok(found.map(|attribute| attribute.seen_as(form)))
}

pub fn set<T: Object>(mpi: Mpi, entry: &Entry<T>, id: Id<Key>, value: i64, form: Form) -> Result {
    let key = mpi.keys.changeable::<T>(id)?;
    delete(mpi, entry, id)?;
    entry.attributes.borrow_mut().push(Attribute { key, value: Rc::new(value.into()), form });
    Ok(())
}

/// The attribute stays if its delete function fails.
pub fn delete<T: Object>(mpi: Mpi, entry: &Entry<T>, id: Id<Key>) -> Result {
    let key = mpi.keys.changeable::<T>(id)?;
    if let (Some(attribute), Some(functions)) = (find(entry, id), &key.functions) {
        let value = (attribute.seen_by(&**functions), attribute.form);
        functions.delete(mpi, entry.id.get().place, id, value)?;
        entry.attributes.borrow_mut().retain(|other| !Rc::ptr_eq(&other.value, &attribute.value));
    }
    Ok(())
}

/// Deletes the newest attribute first.
pub fn delete_all<T: Object>(mpi: Mpi, entry: &Entry<T>) -> Result {
    let newest = || {
        let attributes = entry.attributes.borrow();
        let found = attributes.iter().rfind(|attribute| attribute.key.functions.is_some());
        found.map(|attribute| attribute.key.id)
    };
    std::iter::from_fn(newest).try_for_each(|id| delete(mpi, entry, id))
}

/// Deletes the attributes if the program is about to free its last handle.
pub fn delete_with_last<T: Object>(mpi: Mpi, id: Id<T>) -> Result {
    let (entry, is_last) = T::table(mpi).freeable(id)?;
    if is_last { delete_all(mpi, &entry) } else { Ok(()) }
}

pub fn copy_all<T: Object>(mpi: Mpi, old: &Entry<T>, new: &Shared<T>) -> Result {
    let (owner, attributes) = (old.id.get().place, old.attributes.borrow().clone());
    for attribute in attributes {
        let Some(functions) = &attribute.key.functions else { continue };
        let seen = attribute.seen_by(&**functions);
        let copied = functions.copy(mpi, owner, attribute.key.id, (seen, attribute.form));
        // The program never gets the new object, and so could not free what has been copied to it.
        let copied =
            copied.inspect_err(|_| _ = T::table(mpi).lend(new, |_| delete_all(mpi, new)))?;
        let Some(copied) = copied else { continue };
        let value = if copied == seen { attribute.value.get() } else { copied };
        new.attributes.borrow_mut().push(Attribute { value: Rc::new(value.into()), ..attribute });
    }
    Ok(())
}
