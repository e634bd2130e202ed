//! The types of C arguments: how `mpi.h` spells each, and what the chapters get for it. Pointers are
//! wrapped in types that only a C caller can make, whose promise under the standard makes them safe.

use std::ffi::{CStr, c_char};

use crate::abi::mpich::{MPI_ERR_ARG, Status};
use crate::mpi::environment::errhandler::Blame;
use crate::mpi::error::{Error, Result, with_room};
use crate::mpi::file::{self, File};
use crate::mpi::handle::{Handle, Kind, Object, Shared};
use crate::mpi::state::Mpi;
use crate::sys::memory::Address;

pub trait Spelled {
    /// With `@` where the name goes, unless that is at the end.
    fn spelling() -> String;
}

pub trait Argument: Spelled + Copy {
    type Taken;

    fn take(self, mpi: Mpi) -> Result<Self::Taken>;

    /// An error is raised on the first argument that has a handler.
    fn blame(self, _: Mpi) -> Option<Blame> {
        None
    }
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
    Opaque(i64) = "void *", |pointer| -> i64 { pointer.0 }
    Input(Address) = "const void *", |buffer| -> Address { buffer.0 }
    Output(Address) = "void *", |buffer| -> Address { buffer.0 }
    Ranges(Address) = "int @[][3]", |triples| -> Numbers { Numbers { base: triples.0, is_wide: false } }
    Status08(Status) = "MPI_F08_status", |status| -> Status { status.0 }
    Variadic(i32) = "const int @, ...", |_first| -> () {}
    Unread(usize) = "const char *", |_string| -> () {}
    Words(usize) = "char **", |_words| -> () {}
    WordLists(usize) = "char ***", |_lists| -> () {}
}
plain!(@as i32 = "int", |number| -> i32 { number });
plain!(@as Statuses = "MPI_Status *", |statuses| -> Statuses { statuses });
plain!(@as Text = "char *", |text| -> Text { text });

impl Spelled for Status {
    fn spelling() -> String {
        "MPI_Status".into()
    }
}

#[cold]
fn null_pointer() -> Error {
    Error::new(MPI_ERR_ARG, "a pointer that must be valid is null")
}

/// Null and the sentinels for an ignored status are all near zero.
#[inline]
fn valid<T>(pointer: *mut T) -> Result<*mut T> {
    if pointer.addr() < 4096 { Err(null_pointer()) } else { Ok(pointer) }
}

impl<T: Kind> Spelled for Handle<T> {
    fn spelling() -> String {
        T::C_TYPE.into()
    }
}

/// A handle that the call looks up itself, since it may be null or may not count.
impl<T: Kind> Argument for Handle<T> {
    type Taken = Self;

    #[inline]
    fn take(self, _: Mpi) -> Result<Self> {
        Ok(self)
    }
}

/// A handle that must name an object.
#[repr(transparent)]
pub struct Valid<T: Kind>(Handle<T>);

impl<T: Kind> Clone for Valid<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Kind> Copy for Valid<T> {}

impl<T: Kind> Spelled for Valid<T> {
    fn spelling() -> String {
        T::C_TYPE.into()
    }
}

impl<T: Object> Argument for Valid<T> {
    type Taken = Shared<T>;

    #[inline]
    fn take(self, mpi: Mpi) -> Result<Shared<T>> {
        mpi.get(self.0)
    }

    fn blame(self, mpi: Mpi) -> Option<Blame> {
        let own = mpi.get(self.0).ok().and_then(|entry| Blame::of(&entry));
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

    /// As an array of one.
    #[inline]
    pub fn list(self) -> List<T> {
        List(self.0)
    }

    /// For the arrays of five integers that are Fortran's statuses.
    pub fn as_status(self) -> Pointer<Status, IS_CONST> {
        Pointer(self.0.cast())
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

/// A pointer to a handle that the call frees, and on which its errors are raised.
#[repr(transparent)]
pub struct Freed<T: Kind>(InOut<Handle<T>>);

impl<T: Kind> Clone for Freed<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Kind> Copy for Freed<T> {}

impl<T: Kind> Spelled for Freed<T> {
    fn spelling() -> String {
        pointer_to::<Handle<T>>(false)
    }
}

impl<T: Object> Argument for Freed<T> {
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

impl<T: Kind, const IS_CONST: bool> Argument for List<Handle<T>, IS_CONST> {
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

    pub fn read(self, len: usize) -> Result<Vec<T>> {
        (0..len).map(|index| self.get(index)).collect()
    }
}

/// An array of numbers, of whichever width this form of the call has.
#[derive(Clone, Copy)]
pub struct Numbers {
    base: Address,
    is_wide: bool,
}

macro_rules! number_lists {
    ($($number:ty)*) => {$(
        impl<const IS_CONST: bool> Argument for List<$number, IS_CONST> {
            type Taken = Numbers;

            fn take(self, _: Mpi) -> Result<Numbers> {
                Ok(Numbers { base: Address::NULL.offset(self.0 as i64), is_wide: size_of::<$number>() == 8 })
            }
        }
    )*};
}

number_lists!(Int Aint Count);

/// Programs compare with these, and never look at what they point to.
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
static MPI_UNWEIGHTED: &i32 = &UNWEIGHTED;
static UNWEIGHTED: i32 = 1;
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
static MPI_WEIGHTS_EMPTY: &i32 = &2;

/// `mpi_f08` passes copies of the two, which the C library must fill in.
pub fn tell_fortran_of_weights() {
    for (copy, value) in [
        (c"MPIR_C_MPI_UNWEIGHTED", MPI_UNWEIGHTED),
        (c"MPIR_C_MPI_WEIGHTS_EMPTY", MPI_WEIGHTS_EMPTY),
    ] {
        // SAFETY: the name ends in zero, and a variable of that name is a pointer.
        let copy =
            unsafe { libc::dlsym(libc::RTLD_DEFAULT, copy.as_ptr()).cast::<*const i32>().as_mut() };
        copy.into_iter().for_each(|copy| *copy = value);
    }
}

impl Numbers {
    fn list<T>(self) -> List<T> {
        List(self.base.value() as *mut T)
    }

    pub fn is_unweighted(self) -> bool {
        self.base.value() == &raw const UNWEIGHTED as i64
    }

    pub fn get(self, index: usize) -> Result<i64> {
        if self.is_wide {
            self.list().get(index)
        } else {
            self.list::<i32>().get(index).map(i64::from)
        }
    }

    pub fn read(self, len: usize) -> Result<Vec<i64>> {
        let mut numbers = with_room(len)?;
        (0..len).try_for_each(|index| self.get(index).map(|number| numbers.push(number)))?;
        Ok(numbers)
    }

    pub fn write(self, numbers: impl IntoIterator<Item = i64>) -> Result {
        numbers.into_iter().enumerate().try_for_each(|(index, number)| match self.is_wide {
            true => self.list().set(index, number),
            false => self.list().set(index, number as i32),
        })
    }
}

/// A status, an array of them, or `MPI_STATUS_IGNORE`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Statuses(List<Status>);

impl Statuses {
    #[inline]
    fn change(self, index: usize, change: impl FnOnce(Status) -> Status) -> Result {
        if self.0.0.addr() == 1 { Ok(()) } else { self.0.set(index, change(self.0.get(index)?)) }
    }

    /// So that a message is not taken by a call that cannot tell of it.
    #[inline]
    pub fn check(self) -> Result {
        if self.0.0.is_null() { Err(null_pointer()) } else { Ok(()) }
    }

    /// Leaves the error field alone, as the standard asks of calls that succeed.
    #[inline]
    pub fn set(self, index: usize, status: Status) -> Result {
        self.change(index, |old| Status { error: old.error, ..status })
    }

    pub fn set_error(self, index: usize, error: i32) -> Result {
        self.change(index, |old| Status { error, ..old })
    }

    #[inline]
    pub fn report(self, (status, result): (Status, Result)) -> Result {
        self.set(0, status).and(result)
    }

    /// MPICH's MPI-IO takes null for `MPI_STATUS_IGNORE`, and programs have come to rely on it.
    pub fn set_unless_null(self, status: Status) -> Result {
        if self.0.0.is_null() { Ok(()) } else { self.set(0, status) }
    }
}

/// Room for a string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(List<u8>);

impl Text {
    /// Writes what fits in `capacity` bytes, the final zero included, and returns its length.
    pub fn set(self, text: &[u8], capacity: usize) -> Result<usize> {
        let text = &text[..text.len().min(capacity - 1)];
        text.iter()
            .chain(&[0])
            .enumerate()
            .try_for_each(|(index, &byte)| self.0.set(index, byte))?;
        Ok(text.len())
    }

    /// `length` gives the capacity, and is told how much the whole string needs.
    pub fn set_with_length(self, text: &[u8], length: InOut<i32>) -> Result {
        ensure!(
            length.get() >= 0,
            MPI_ERR_ARG,
            "the length is {}, and must not be negative",
            length.get()
        );
        if length.get() > 0 {
            self.set(text, length.get() as usize)?;
        }
        length.set(text.len() as i32 + 1);
        Ok(())
    }
}

/// A string that the call reads.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Str(*mut c_char);

impl Spelled for Str {
    fn spelling() -> String {
        "const char *".into()
    }
}

impl Argument for Str {
    type Taken = Vec<u8>;

    fn take(self, _: Mpi) -> Result<Vec<u8>> {
        // SAFETY: the caller gave a string that ends in zero.
        Ok(unsafe { CStr::from_ptr(valid(self.0)?) }.to_bytes().to_vec())
    }
}
