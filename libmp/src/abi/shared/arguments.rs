//! The types of C arguments: how `mpi.h` spells each, and what the chapters get for it. Pointers are
//! wrapped in types that only a C caller can make, whose promise under the standard makes them safe.

use std::ffi::CStr;

use super::face::{
    self, Encoding, Handle, MPI_ANY_TAG, MPI_PROC_NULL, MPI_SUCCESS, MPI_UNDEFINED, Status,
};
use super::{errors, values};
use crate::mpi::attribute::Key;
use crate::mpi::error::{Code, not_negative};
use crate::mpi::file::{self, File};
use crate::mpi::object::{Kind, Object};
use crate::mpi::point_to_point::Source;
use crate::mpi::request::status::{self, StatusOut};
use crate::mpi::{Blame, Class, Error, Id, Ids, Mpi, Numbers, Result, Shared};
use crate::sys::memory::Address;

pub trait Spelled {
    /// The C type, with `@` where the name goes, unless that is at the end.
    fn spelling() -> String;
}

pub trait Argument: Spelled + Copy {
    type Taken;

    fn take(self, mpi: Mpi) -> Result<Self::Taken>;

    /// An error is raised on the first argument that has a handler.
    fn blame(self, _: Mpi) -> Option<Blame> {
        None
    }

    /// The call has failed.
    fn clear(self) {}
}

/// Declares a type that is taken by `$take`, with no way to fail.
macro_rules! plain {
    ($($name:ident($inner:ty) = $c:literal, |$value:ident| -> $taken:ty $take:block)*) => {$(
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name(pub $inner);
        plain!(@as $name = $c, |$value| -> $taken $take);
    )*};
    (@as $name:ty = $c:literal, |$value:ident| -> $taken:ty $take:block) => {
        impl Spelled for $name {
            fn spelling() -> String {
                $c.into()
            }
        }

        impl Argument for $name {
            type Taken = $taken;

            #[inline]
            fn take(self, _: Mpi) -> Result<$taken> {
                let $value = self;
                Ok($take)
            }
        }
    };
}
pub(super) use plain;

plain! {
    Int(i32) = "int", |number| -> i64 { number.0.into() }
    Aint(i64) = "MPI_Aint", |number| -> i64 { number.0 }
    Count(i64) = "MPI_Count", |number| -> i64 { number.0 }
    Offset(i64) = "MPI_Offset", |number| -> i64 { number.0 }
    Fint(i32) = "MPI_Fint", |number| -> i32 { number.0 }
    Peer(i32) = "int", |rank| -> Option<i32> { values::unless(rank.0, MPI_PROC_NULL) }
    Sender(i32) = "int", |rank| -> Source { values::source(rank.0) }
    WantedTag(i32) = "int", |tag| -> Option<i32> { values::unless(tag.0, MPI_ANY_TAG) }
    Colour(i32) = "int", |colour| -> Option<i32> { values::unless(colour.0, MPI_UNDEFINED) }
    Keyval(i32) = "int", |number| -> Id<Key> { face::key(number.0) }
    Opaque(i64) = "void *", |pointer| -> i64 { pointer.0 }
    Lent(i64) = "void *", |pointer| -> i64 { pointer.0 }
    Input(Address) = "const void *", |buffer| -> Address { face::address(buffer.0) }
    Output(Address) = "void *", |buffer| -> Address { face::address(buffer.0) }
    Ranges(Address) = "int @[][3]", |triples| -> Numbers { Numbers { base: triples.0, width: 4 } }
    Status08(Status) = "MPI_F08_status", |status| -> Status { status.0 }
    Variadic(i32) = "const int @, ...", |_first| -> () {}
    Unread(usize) = "const char *", |_string| -> () {}
    Argv(usize) = "char ***", |_argv| -> () {}
}
plain!(@as i32 = "int", |number| -> i32 { number });
plain!(@as Statuses = "MPI_Status *", |statuses| -> Statuses { statuses });
plain!(@as Text = "char *", |text| -> Text { text });

impl Spelled for Status {
    fn spelling() -> String {
        "MPI_Status".into()
    }
}

/// Null and the sentinels for an ignored status are all near zero.
#[inline]
fn valid<T>(pointer: *mut T) -> Result<*mut T> {
    if pointer.addr() < 4096 { Err(Error::null_pointer()) } else { Ok(pointer) }
}

impl<T: Encoding> Spelled for Handle<T> {
    fn spelling() -> String {
        T::C_TYPE.into()
    }
}

/// A handle that the call looks up itself, since it may be null or may not count.
impl<T: Encoding> Argument for Handle<T> {
    type Taken = Id<T>;

    #[inline(always)]
    fn take(self, _: Mpi) -> Result<Id<T>> {
        Ok(self.id())
    }
}

/// A handle that must name an object.
#[repr(transparent)]
pub struct Valid<T: Encoding>(Handle<T>);

impl<T: Encoding> Clone for Valid<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Encoding> Copy for Valid<T> {}

impl<T: Encoding> Spelled for Valid<T> {
    fn spelling() -> String {
        T::C_TYPE.into()
    }
}

impl<T: Object + Encoding> Argument for Valid<T> {
    type Taken = Shared<T>;

    #[inline]
    fn take(self, mpi: Mpi) -> Result<Shared<T>> {
        mpi.get(self.0.id())
    }

    fn blame(self, mpi: Mpi) -> Option<Blame> {
        let own = mpi.get(self.0.id()).ok().and_then(|entry| Blame::of(&entry));
        match T::C_TYPE {
            "MPI_Comm" | "MPI_Win" | "MPI_Session" => own,
            File::C_TYPE => own.or_else(|| file::blame_null(mpi)),
            _ => None,
        }
    }
}

/// A pointer to one value. It is checked before the call does anything.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer<T, const IS_CONST: bool>(*mut T);

pub type InOut<T> = Pointer<T, false>;
pub type Out<T> = Pointer<T, false>;
pub type In<T> = Pointer<T, true>;

fn pointer_to<T: Spelled>(is_const: bool) -> String {
    format!("{}{} *", if is_const { "const " } else { "" }, T::spelling())
}

impl<T: Spelled, const IS_CONST: bool> Spelled for Pointer<T, IS_CONST> {
    fn spelling() -> String {
        pointer_to::<T>(IS_CONST)
    }
}

impl<T: Spelled + Copy, const IS_CONST: bool> Argument for Pointer<T, IS_CONST> {
    type Taken = Self;

    #[inline]
    fn take(self, _: Mpi) -> Result<Self> {
        valid(self.0).map(Self)
    }
}

impl<T: Copy, const IS_CONST: bool> Pointer<T, IS_CONST> {
    #[inline]
    pub fn get(self) -> T {
        // SAFETY: the caller gave it for one value, and `take` has seen that it is not null.
        unsafe { self.0.read_unaligned() }
    }

    /// For the few calls that do not go through `take`.
    pub fn get_if_valid(self) -> Result<T> {
        valid(self.0).map(|_| self.get())
    }

    /// The pointer as an array of one value.
    #[inline]
    pub fn list(self) -> List<T> {
        List(self.0)
    }

    /// Takes an array of integers for the status that it is in Fortran.
    pub fn as_status(self) -> Pointer<Status, IS_CONST> {
        Pointer(self.0.cast())
    }
}

impl<T: Encoding> InOut<Handle<T>> {
    #[inline(always)]
    pub fn id(self) -> Id<T> {
        self.get().id()
    }
}

impl<T: Copy> Out<T> {
    #[inline]
    pub fn set(self, value: T) {
        // SAFETY: as for `get`.
        unsafe { self.0.write_unaligned(value) };
    }

    /// For the few calls that take no lock, and so do not go through `take`.
    pub fn set_if_valid(self, value: T) -> Result {
        valid(self.0).map(|_| self.set(value))
    }
}

/// A pointer to a handle that the call makes, which is null if that fails.
#[repr(transparent)]
pub struct New<T: Encoding>(Out<Handle<T>>);

impl<T: Encoding> Clone for New<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Encoding> Copy for New<T> {}

impl<T: Encoding> Spelled for New<T> {
    fn spelling() -> String {
        pointer_to::<Handle<T>>(false)
    }
}

impl<T: Encoding> Argument for New<T> {
    type Taken = Out<Handle<T>>;

    #[inline]
    fn take(self, mpi: Mpi) -> Result<Self::Taken> {
        self.0.take(mpi)
    }

    fn clear(self) {
        let _ = self.0.set_if_valid(Handle::of(Id::NULL));
    }
}

/// A pointer to a handle that the call frees, and on which its errors are raised.
#[repr(transparent)]
pub struct Freed<T: Encoding>(InOut<Handle<T>>);

impl<T: Encoding> Clone for Freed<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Encoding> Copy for Freed<T> {}

impl<T: Encoding> Spelled for Freed<T> {
    fn spelling() -> String {
        pointer_to::<Handle<T>>(false)
    }
}

impl<T: Object + Encoding> Argument for Freed<T> {
    type Taken = InOut<Handle<T>>;

    fn take(self, mpi: Mpi) -> Result<Self::Taken> {
        self.0.take(mpi)
    }

    fn blame(self, mpi: Mpi) -> Option<Blame> {
        Valid(self.take(mpi).ok()?.get()).blame(mpi)
    }
}

/// A `void *` that in truth points to a pointer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct PointerOut(Out<Opaque>);

impl Spelled for PointerOut {
    fn spelling() -> String {
        "void *".into()
    }
}

impl Argument for PointerOut {
    type Taken = Out<Opaque>;

    fn take(self, mpi: Mpi) -> Result<Out<Opaque>> {
        self.0.take(mpi)
    }
}

/// An array. It is checked when it is used, since an empty one may be null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct List<T, const IS_CONST: bool = false>(*mut T);

impl<T: Spelled, const IS_CONST: bool> Spelled for List<T, IS_CONST> {
    fn spelling() -> String {
        pointer_to::<T>(IS_CONST)
    }
}

impl<T: Encoding, const IS_CONST: bool> Argument for List<Handle<T>, IS_CONST> {
    type Taken = List<Handle<T>>;

    #[inline]
    fn take(self, _: Mpi) -> Result<Self::Taken> {
        Ok(List(self.0))
    }
}

impl<T: Copy> List<T> {
    /// The standard says how long the caller's array is, and the chapters keep to that.
    #[inline]
    fn at(self, index: usize) -> Result<Out<T>> {
        Ok(Pointer(valid(self.0)?.wrapping_add(index)))
    }

    #[inline]
    pub fn get(self, index: usize) -> Result<T> {
        Ok(self.at(index)?.get())
    }

    #[inline]
    pub fn set(self, index: usize, value: T) -> Result {
        self.at(index).map(|place| place.set(value))
    }

    pub fn with_one<U>(mut value: T, work: impl FnOnce(Self) -> U) -> U {
        work(Self(&raw mut value))
    }
}

impl<T: Encoding> Ids<T> for List<Handle<T>> {
    #[inline(always)]
    fn id(&self, index: usize) -> Result<Id<T>> {
        self.get(index).map(Handle::id)
    }

    #[inline(always)]
    fn set_id(&self, index: usize, id: Id<T>) -> Result {
        self.set(index, Handle::of(id))
    }
}

macro_rules! number_lists {
    ($($number:ty)*) => {$(
        impl<const IS_CONST: bool> Argument for List<$number, IS_CONST> {
            type Taken = Numbers;

            fn take(self, _: Mpi) -> Result<Numbers> {
                Ok(Numbers { base: Address::NULL.offset(self.0 as i64), width: size_of::<$number>() })
            }
        }
    )*};
}

number_lists!(Int Aint Count);

/// A status, an array of them, or `MPI_STATUS_IGNORE`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Statuses(List<Status>);

impl StatusOut for Statuses {
    #[inline]
    fn check(self) -> Result {
        if self.0.0.is_null() && !self.is_ignored() { Err(Error::null_pointer()) } else { Ok(()) }
    }

    #[inline]
    fn set(self, index: usize, status: status::Status) -> Result {
        self.change(index, |old| Status { error: old.error, ..Status::encode(status) })
    }

    fn set_error(self, index: usize, code: Option<Code>) -> Result {
        self.change(index, |old| Status { error: code.map_or(MPI_SUCCESS, errors::number), ..old })
    }
}

impl Statuses {
    #[inline]
    fn is_ignored(self) -> bool {
        face::ignores_status(self.0.0.addr())
    }

    #[inline]
    fn change(self, index: usize, change: impl FnOnce(Status) -> Status) -> Result {
        if self.is_ignored() { Ok(()) } else { self.0.set(index, change(self.0.get(index)?)) }
    }

    /// MPICH's MPI-IO takes null for `MPI_STATUS_IGNORE`, and programs have come to rely on it.
    pub fn set_unless_null(self, status: status::Status) -> Result {
        if self.0.0.is_null() { Ok(()) } else { self.set(0, status) }
    }
}

/// The length that Fortran gives with a string, which it fills up with blanks. In C a string ends in zero.
pub type Length = [usize; face::IS_FORTRAN as usize];

/// Room for a string.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Text(pub(super) List<u8>, pub(super) Length);

impl Text {
    /// Writes what fits in `capacity` bytes, C's final zero included, and returns its length.
    pub fn set(self, text: &[u8], capacity: usize) -> Result<usize> {
        let room = self.1.first().map_or(capacity - 1, |&room| room.min(capacity - 1));
        let text = &text[..text.len().min(room)];
        let (filler, end) = self.1.first().map_or((0, text.len() + 1), |&room| (b' ', room));
        for index in 0..end {
            self.0.set(index, text.get(index).copied().unwrap_or(filler))?;
        }
        Ok(text.len())
    }

    /// `length` gives the capacity, and is told how much the whole string needs.
    pub fn set_with_length(self, text: &[u8], length: InOut<i32>) -> Result {
        let capacity = not_negative(length.get().into(), Class::Argument, "the length")?;
        if capacity > 0 {
            self.set(text, capacity + usize::from(face::IS_FORTRAN))?;
        }
        length.set(text.len() as i32 + i32::from(!face::IS_FORTRAN));
        Ok(())
    }
}

/// A string that the call reads.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Str(pub(super) *mut u8, pub(super) Length);

impl Spelled for Str {
    fn spelling() -> String {
        "const char *".into()
    }
}

impl Argument for Str {
    type Taken = Vec<u8>;

    fn take(self, _: Mpi) -> Result<Vec<u8>> {
        // SAFETY: the caller gave a string of that length, or one that ends in zero.
        let text = unsafe {
            match self.1.first() {
                Some(0) => &[],
                Some(&len) => std::slice::from_raw_parts(valid(self.0)?, len).trim_ascii(),
                None => CStr::from_ptr(valid(self.0)?.cast()).to_bytes(),
            }
        };
        Ok(text.to_vec())
    }
}

/// A string that only the root of the call gives, and that is read only there.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RootStr(pub Str);

/// An array of strings, likewise. In Fortran all have one length, and lie end to end.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Words(pub(super) *mut u8, pub(super) Length);

/// The arguments of several programs. In Fortran they are a matrix, with a row for each program.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct WordLists(pub Words);

plain!(@as RootStr = "const char *", |text| -> Str { text.0 });
plain!(@as Words = "char **", |words| -> Words { words });
plain!(@as WordLists = "char ***", |lists| -> WordLists { lists });

impl Words {
    fn is_null(self) -> bool {
        self.0.is_null() || face::is_no_arguments(self.0.addr())
    }

    /// `None` for C's null, and for Fortran's blank.
    pub fn get(self, mpi: Mpi, index: usize) -> Result<Option<Vec<u8>>> {
        let word = match self.1.first() {
            Some(len) => self.0.wrapping_add(index * len),
            None => List::<*mut u8>(self.0.cast()).get(index)?,
        };
        let word = (!word.is_null()).then(|| Str(word, self.1).take(mpi)).transpose()?;
        Ok(word.filter(|word| !(face::IS_FORTRAN && word.is_empty())))
    }

    /// The words at these places, up to the one that ends the list.
    fn until_end(self, mpi: Mpi, places: impl Iterator<Item = usize>) -> Result<Vec<Vec<u8>>> {
        places
            .take_while(|_| !self.is_null())
            .map_while(|place| self.get(mpi, place).transpose())
            .collect()
    }

    pub fn all(self, mpi: Mpi) -> Result<Vec<Vec<u8>>> {
        self.until_end(mpi, 0..)
    }
}

impl WordLists {
    pub fn of(self, mpi: Mpi, program: usize, programs: usize) -> Result<Vec<Vec<u8>>> {
        match face::IS_FORTRAN || self.0.is_null() {
            true => self.0.until_end(mpi, (program..).step_by(programs)),
            false => Words(List::<*mut u8>(self.0.0.cast()).get(program)?, self.0.1).all(mpi),
        }
    }
}
