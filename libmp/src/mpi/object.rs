//! The ids of objects, the tables that they index, and what any object may carry.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ops::Deref;
use std::rc::Rc;

use slab::Slab;

use crate::mpi::attribute::Attribute;
use crate::mpi::environment::errhandler::Errhandler;
use crate::mpi::{Class, Error, Mpi, Result};

/// The place of an object has at most so many bits, so that any face can fit it in a handle.
pub const PLACE_BITS: u32 = 26;

/// What an id names.
pub trait Kind: Sized + 'static {
    /// The standard's name for its handles.
    const C_TYPE: &str;
    /// The class of the error that a bad id gives.
    const CLASS: Class;
}

/// A kind of object that the program may hold several times, and that is kept alive by whatever uses it.
pub trait Object: Kind {
    fn table(mpi: Mpi) -> &'static Table<Self>;
}

macro_rules! kind {
    ($type:ty = $c:literal, $class:ident $(, $table:ident)?) => {
        impl $crate::mpi::object::Kind for $type {
            const C_TYPE: &str = $c;
            const CLASS: $crate::mpi::error::Class = $crate::mpi::error::Class::$class;
        }

        $(impl $crate::mpi::object::Object for $type {
            #[inline]
            fn table(mpi: $crate::mpi::state::Mpi) -> &'static $crate::mpi::object::Table<Self> {
                &mpi.$table
            }
        })?
    };
}

/// Where an object is in the table of its kind.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    Null,
    Predefined(u32),
    Made(u32),
    /// The program gave a handle that can name no object of this kind.
    Unknown,
}

/// What a face makes of a handle. It may name nothing: a table checks it on use.
pub struct Id<T> {
    pub place: Place,
    /// The number by which an error message shows the program's handle.
    pub label: u32,
    kind: PhantomData<fn() -> T>,
}

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.place == other.place
    }
}

/// An array of the program's handles, read and written through its face.
pub trait Ids<T> {
    fn id(&self, index: usize) -> Result<Id<T>>;
    fn set_id(&self, index: usize, id: Id<T>) -> Result;
}

impl<T> Id<T> {
    pub const NULL: Self = Self::new(Place::Null, 0);

    #[inline]
    pub const fn new(place: Place, label: u32) -> Self {
        Self { place, label, kind: PhantomData }
    }

    pub const fn predefined(index: u32) -> Self {
        Self::new(Place::Predefined(index), 0)
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.place == Place::Null
    }

    /// The key among the objects that the program has made. For any other id it is beyond the slab.
    #[inline]
    pub fn key(self) -> usize {
        if let Place::Made(key) = self.place { key as usize } else { usize::MAX }
    }
}

impl<T: Kind> Id<T> {
    /// The id of whatever `slab` takes next.
    #[inline]
    pub fn next_in<U>(slab: &Slab<U>) -> Result<Self> {
        let place = slab.vacant_key();
        ensure!(
            place >> PLACE_BITS == 0,
            NoMemory,
            "a rank may hold 2^{PLACE_BITS} objects of type {}: free some",
            T::C_TYPE
        );
        Ok(Self::new(Place::Made(place as u32), 0))
    }

    #[cold]
    pub fn invalid(self) -> Error {
        let cause = match self.is_null() {
            true => format!("the {} is null", T::C_TYPE),
            false => format!("{:#x} is no {}, or has been freed", self.label, T::C_TYPE),
        };
        Error::new(T::CLASS, cause)
    }
}

/// An object, with those parts that several kinds have in common.
pub struct Entry<T: Object> {
    /// The last id that the program had for the object.
    pub id: Cell<Id<T>>,
    pub name: RefCell<Vec<u8>>,
    /// The attributes, in the order that they were set.
    pub attributes: RefCell<Vec<Attribute>>,
    pub errhandler: RefCell<Option<Shared<Errhandler>>>,
    object: T,
}

pub type Shared<T> = Rc<Entry<T>>;

impl<T: Object> Deref for Entry<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.object
    }
}

impl<T: Object> Entry<T> {
    pub fn new(object: T) -> Shared<T> {
        Rc::new(Self {
            id: Cell::new(Id::NULL),
            name: RefCell::default(),
            attributes: RefCell::default(),
            errhandler: RefCell::default(),
            object,
        })
    }

    pub fn set_name(&self, name: &[u8]) {
        self.name.replace(name.trim_ascii_end().to_vec());
    }
}

/// Places are given out by the program's calls alone, so handles are the same in a replay.
pub struct Table<T: Object> {
    predefined: RefCell<Vec<Shared<T>>>,
    /// Each object, with how many times the program has been given the handle and not freed it.
    made: RefCell<Slab<(Shared<T>, u64)>>,
}

impl<T: Object> Default for Table<T> {
    fn default() -> Self {
        Self { predefined: RefCell::default(), made: RefCell::default() }
    }
}

impl<T: Object> Table<T> {
    /// Objects must be predefined in the order of their ids.
    pub fn predefine(&self, id: Id<T>, name: &str, object: T) {
        let (entry, mut predefined) = (Entry::new(object), self.predefined.borrow_mut());
        assert!(id == Id::predefined(predefined.len() as u32));
        entry.id.set(id);
        entry.set_name(name.as_bytes());
        predefined.push(entry);
    }

    pub fn predefined(&self, id: Id<T>) -> Shared<T> {
        self.get(id).expect("MPI_Init has predefined it")
    }

    pub fn is_predefined(&self, id: Id<T>) -> bool {
        matches!(id.place, Place::Predefined(_)) && self.get(id).is_ok()
    }

    #[inline(always)]
    pub fn get(&self, id: Id<T>) -> Result<Shared<T>> {
        let found = match id.place {
            Place::Predefined(index) => self.predefined.borrow().get(index as usize).cloned(),
            _ => self.made.borrow().get(id.key()).map(|(entry, _)| entry.clone()),
        };
        found.ok_or_else(|| id.invalid())
    }

    /// Gives the program an id for the object, which it must then free once more.
    pub fn share(&self, entry: &Shared<T>) -> Result<Id<T>> {
        let (mut made, id) = (self.made.borrow_mut(), entry.id.get());
        match made.get_mut(id.key()) {
            Some((held, count)) if Rc::ptr_eq(held, entry) => *count += 1,
            _ if self.is_predefined(id) => {}
            _ => {
                entry.id.set(Id::next_in(&made)?);
                made.insert((entry.clone(), 1));
            }
        }
        Ok(entry.id.get())
    }

    /// The object that the program wants to free, and whether this is its last hold on it.
    pub fn freeable(&self, id: Id<T>) -> Result<(Shared<T>, bool)> {
        match self.made.borrow().get(id.key()) {
            Some((entry, count)) => Ok((entry.clone(), *count == 1)),
            None if self.is_predefined(id) => {
                Err(Error::new(T::CLASS, format!("a predefined {} cannot be freed", T::C_TYPE)))
            }
            None => Err(id.invalid()),
        }
    }

    /// Gives a function of the program's a handle for one call, since it may have freed its own.
    pub fn lend<U>(&self, entry: &Shared<T>, call: impl FnOnce(Id<T>) -> U) -> Result<U> {
        let id = self.share(entry)?;
        let result = call(id);
        self.release(id);
        Ok(result)
    }

    /// Undoes one [`Table::share`].
    fn release(&self, id: Id<T>) {
        let mut made = self.made.borrow_mut();
        let Some((_, count)) = made.get_mut(id.key()) else { return };
        *count -= 1;
        if *count == 0 {
            let removed = made.remove(id.key());
            // Dropping the object may call the program back.
            drop(made);
            drop(removed);
        }
    }

    pub fn free(&self, id: Id<T>) -> Result<Id<T>> {
        self.freeable(id)?;
        self.release(id);
        Ok(Id::NULL)
    }

    /// As [`Table::free`], for the kinds whose predefined objects the program may be given as its own.
    pub fn free_any(&self, id: Id<T>) -> Result<Id<T>> {
        if self.is_predefined(id) { Ok(Id::NULL) } else { self.free(id) }
    }
}
