//! Handles, the tables that they index, and what any object may carry.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::abi::mpich::MPI_MAX_OBJECT_NAME;
use crate::mpi::attribute::Attribute;
use crate::mpi::environment::errhandler::Errhandler;
use crate::mpi::error::{Error, Result};
use crate::mpi::state::Mpi;

/// The low bits of a handle that is not predefined are a place in its table.
const PLACE_BITS: u32 = 26;

/// What a handle names.
pub trait Kind: Sized + 'static {
    /// As wide as the handle is in C.
    type Raw: Copy + Into<i64> + From<i32>;
    const C_TYPE: &str;
    const NULL: i32;
    /// The high bits of a handle that is not predefined.
    const PREFIX: u32;
    /// The class of the error that a bad handle gives.
    const CLASS: i32;
}

/// One whose handles may be many for one object, and that is kept alive by whatever uses it.
pub trait Object: Kind {
    fn table(mpi: Mpi) -> &'static Table<Self>;
}

macro_rules! kind {
    ($type:ty: $raw:ty = $c:literal, $null:expr, $prefix:literal, $class:ident $(, $table:ident)?) => {
        impl $crate::mpi::handle::Kind for $type {
            type Raw = $raw;
            const C_TYPE: &str = $c;
            const NULL: i32 = $null;
            const PREFIX: u32 = $prefix;
            const CLASS: i32 = $crate::abi::mpich::$class;
        }

        $(impl $crate::mpi::handle::Object for $type {
            #[inline]
            fn table(mpi: $crate::mpi::state::Mpi) -> &'static $crate::mpi::handle::Table<Self> {
                &mpi.$table
            }
        })?
    };
}
pub(crate) use kind;

#[repr(transparent)]
pub struct Handle<T: Kind>(T::Raw);

impl<T: Kind> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Kind> Copy for Handle<T> {}

impl<T: Kind> Handle<T> {
    pub fn new(value: i32) -> Self {
        Self(value.into())
    }

    pub fn null() -> Self {
        Self::new(T::NULL)
    }

    #[inline]
    pub fn value(self) -> i64 {
        self.0.into()
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.value() == T::NULL.into()
    }

    /// The handle of whatever `slab` takes next.
    #[inline]
    pub fn next_in<U>(slab: &Slab<U>) -> Result<Self> {
        let place = slab.vacant_key();
        ensure!(
            place >> PLACE_BITS == 0,
            MPI_ERR_NO_MEM,
            "a rank may hold 2^{PLACE_BITS} objects of type {}: free some",
            T::C_TYPE
        );
        Ok(Self::new((T::PREFIX | place as u32).cast_signed()))
    }

    /// Beyond any table, if the handle is of another kind.
    #[inline]
    pub fn place(self) -> usize {
        (self.value() ^ i64::from(T::PREFIX.cast_signed())) as usize
    }

    #[cold]
    pub fn invalid(self) -> Error {
        let cause = match self.is_null() {
            true => format!("the {} is null", T::C_TYPE),
            false => format!("{:#x} is no {}, or has been freed", self.value() as i32, T::C_TYPE),
        };
        Error::new(T::CLASS, cause)
    }
}

/// An object, with those parts that several kinds have in common.
pub struct Entry<T: Object> {
    /// The last that the program had for it.
    pub handle: Cell<Handle<T>>,
    pub name: RefCell<Vec<u8>>,
    /// In the order that they were set.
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
            handle: Cell::new(Handle::null()),
            name: RefCell::default(),
            attributes: RefCell::default(),
            errhandler: RefCell::default(),
            object,
        })
    }

    pub fn set_name(&self, name: &[u8]) {
        let kept = &name[..name.len().min(MPI_MAX_OBJECT_NAME as usize - 1)];
        self.name.replace(kept.trim_ascii_end().to_vec());
    }
}

/// Places are given out by the program's calls alone, so handles are the same in a replay.
pub struct Table<T: Object> {
    predefined: RefCell<FxHashMap<i64, Shared<T>>>,
    /// With how many times the program has been given the handle and not freed it.
    made: RefCell<Slab<(Shared<T>, u64)>>,
}

impl<T: Object> Default for Table<T> {
    fn default() -> Self {
        Self { predefined: RefCell::default(), made: RefCell::default() }
    }
}

impl<T: Object> Table<T> {
    /// Of two names for one handle, the first holds.
    pub fn predefine(&self, handle: i32, name: &str, object: T) -> Shared<T> {
        let entry = Entry::new(object);
        entry.handle.set(Handle::new(handle));
        entry.set_name(name.as_bytes());
        self.predefined.borrow_mut().entry(handle.into()).or_insert(entry).clone()
    }

    pub fn predefined(&self, handle: i32) -> Shared<T> {
        self.predefined.borrow()[&handle.into()].clone()
    }

    pub fn is_predefined(&self, handle: Handle<T>) -> bool {
        self.predefined.borrow().contains_key(&handle.value())
    }

    #[inline(always)]
    pub fn get(&self, handle: Handle<T>) -> Result<Shared<T>> {
        if let Some((entry, _)) = self.made.borrow().get(handle.place()) {
            return Ok(entry.clone());
        }
        self.predefined.borrow().get(&handle.value()).cloned().ok_or_else(|| handle.invalid())
    }

    /// A handle for the program, which it must free once more.
    pub fn share(&self, entry: &Shared<T>) -> Result<Handle<T>> {
        let (mut made, handle) = (self.made.borrow_mut(), entry.handle.get());
        match made.get_mut(handle.place()) {
            Some((held, count)) if Rc::ptr_eq(held, entry) => *count += 1,
            _ if self.is_predefined(handle) => {}
            _ => {
                entry.handle.set(Handle::next_in(&made)?);
                made.insert((entry.clone(), 1));
            }
        }
        Ok(entry.handle.get())
    }

    /// The object of a handle that the program wants to free, and whether it has no other.
    pub fn freeable(&self, handle: Handle<T>) -> Result<(Shared<T>, bool)> {
        match self.made.borrow().get(handle.place()) {
            Some((entry, count)) => Ok((entry.clone(), *count == 1)),
            None if self.is_predefined(handle) => {
                Err(Error::new(T::CLASS, format!("a predefined {} cannot be freed", T::C_TYPE)))
            }
            None => Err(handle.invalid()),
        }
    }

    /// Gives a function of the program's a handle for one call, since it may have freed its own.
    pub fn lend<U>(&self, entry: &Shared<T>, call: impl FnOnce(Handle<T>) -> U) -> Result<U> {
        let handle = self.share(entry)?;
        let result = call(handle);
        self.release(handle);
        Ok(result)
    }

    /// Undoes one [`Table::share`].
    fn release(&self, handle: Handle<T>) {
        let mut made = self.made.borrow_mut();
        let Some((_, count)) = made.get_mut(handle.place()) else { return };
        *count -= 1;
        if *count == 0 {
            let removed = made.remove(handle.place());
            // Dropping it may call the program back.
            drop(made);
            drop(removed);
        }
    }

    pub fn free(&self, handle: Handle<T>) -> Result<Handle<T>> {
        self.freeable(handle)?;
        self.release(handle);
        Ok(Handle::null())
    }

    /// For the kinds of which the program may be given a predefined one as though it were its own.
    pub fn free_any(&self, handle: Handle<T>) -> Result<Handle<T>> {
        if self.is_predefined(handle) { Ok(Handle::null()) } else { self.free(handle) }
    }
}
