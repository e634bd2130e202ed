//! The types of C arguments. Pointers are wrapped in types that only a C caller can make, whose
//! promise under the MPI standard is what makes their methods safe.

use std::borrow::Cow;
use std::ffi::{c_char, c_void};

use crate::abi::{MPI_ERR_ARG, MPI_ERR_BUFFER, MPI_ERR_COUNT, Status};
use crate::datatype::{self, Element};
use crate::engine::Sink;
use crate::error::{Error, Result};

/// How `mpi.h` spells a type.
pub trait CType {
    fn spelling() -> String;
}

macro_rules! spellings {
    ($($rust:ty = $c:literal,)*) => {$(
        impl CType for $rust {
            fn spelling() -> String {
                $c.into()
            }
        }
    )*};
}

macro_rules! numbers {
    ($($name:ident($integer:ty) = $c:literal,)*) => {
        $(
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[repr(transparent)]
            pub struct $name(pub $integer);
        )*
        spellings! { $($name = $c,)* }
    };
}

numbers! {
    Comm(i32) = "MPI_Comm",
    Datatype(i32) = "MPI_Datatype",
    Errhandler(i32) = "MPI_Errhandler",
    Info(i32) = "MPI_Info",
    Message(i32) = "MPI_Message",
    Op(i32) = "MPI_Op",
    Request(i32) = "MPI_Request",
    Aint(i64) = "MPI_Aint",
    Count(i64) = "MPI_Count",
    Opaque(usize) = "void *",
    Argv(usize) = "char ***",
}

pub type CopyCallback =
    Option<extern "C" fn(Comm, i32, Opaque, Opaque, &mut Opaque, &mut i32) -> i32>;
pub type DeleteCallback = Option<extern "C" fn(Comm, i32, Opaque, Opaque) -> i32>;

spellings! {
    i32 = "int",
    Status = "MPI_Status",
    Input = "const void *",
    Output = "void *",
    PointerOut = "void *",
    Statuses = "MPI_Status *",
    Text = "char *",
    CopyCallback = "MPI_Comm_copy_attr_function *",
    DeleteCallback = "MPI_Comm_delete_attr_function *",
}

fn null_pointer() -> Error {
    Error::new(MPI_ERR_ARG, "a pointer that must be valid is null")
}

pub fn count(count: i32) -> Result<usize> {
    usize::try_from(count).map_err(|_| {
        Error::new(MPI_ERR_COUNT, format!("the count is {count}, and must not be negative"))
    })
}

/// One value or an array that the call reads.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

/// One value or an array that the call writes, and may read first.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: CType> CType for In<T> {
    fn spelling() -> String {
        format!("const {} *", T::spelling())
    }
}

impl<T: CType> CType for Out<T> {
    fn spelling() -> String {
        format!("{} *", T::spelling())
    }
}

impl<T: Copy> In<T> {
    #[inline]
    pub fn at(self, index: usize) -> Result<T> {
        // The status sentinels are 1, and no more valid than null.
        if self.0.addr() <= 1 {
            return Err(null_pointer());
        }
        // SAFETY: the standard says how long the caller's array is, and our callers keep to that.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    pub fn get(self) -> Result<T> {
        self.at(0)
    }
}

impl<T: Copy> Out<T> {
    #[inline]
    pub fn get(self) -> Result<T> {
        In(self.0).get()
    }

    /// The array's element at `index`.
    #[inline]
    pub fn at(self, index: usize) -> Self {
        if self.0.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    #[inline]
    pub fn set(self, value: T) -> Result {
        if self.0.is_null() {
            return Err(null_pointer());
        }
        // SAFETY: the caller gave it for this result.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

/// A `void *` that in truth points to a pointer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct PointerOut(pub Out<Opaque>);

/// A status, an array of them, or `MPI_STATUS_IGNORE`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Statuses(Out<Status>);

impl Statuses {
    fn is_ignored(self) -> bool {
        self.0.0.addr() == 1
    }

    /// Leaves the error field alone, as the standard asks of calls that succeed.
    #[inline]
    pub fn set(self, index: usize, status: Status) -> Result {
        if self.is_ignored() {
            return Ok(());
        }
        let place = self.0.at(index);
        place.set(Status { error: place.get()?.error, ..status })
    }

    pub fn set_error(self, index: usize, error: i32) -> Result {
        if self.is_ignored() {
            return Ok(());
        }
        let place = self.0.at(index);
        place.set(Status { error, ..place.get()? })
    }
}

/// Room for a string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(Out<c_char>);

impl Text {
    /// Writes what fits in `capacity` bytes, the final zero included, and its length.
    pub fn set(self, text: &[u8], capacity: i32, length: Out<i32>) -> Result {
        let text = &text[..text.len().min(capacity as usize - 1)];
        for (index, &byte) in text.iter().chain(&[0]).enumerate() {
            self.0.at(index).set(byte as c_char)?;
        }
        length.set(text.len() as i32)
    }
}

/// A buffer that the call reads.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Input(*const c_void);

/// A buffer that the call writes, and may read first.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Output(*mut c_void);

/// `MPI_IN_PLACE`.
const IN_PLACE: usize = usize::MAX;

impl Input {
    pub fn is_in_place(self) -> bool {
        self.0.addr() == IN_PLACE
    }

    #[inline]
    pub fn array(self, count: usize, datatype: Datatype) -> Result<Array> {
        Output(self.0.cast_mut()).array(count, datatype)
    }
}

impl Output {
    pub fn is_in_place(self) -> bool {
        self.0.addr() == IN_PLACE
    }

    #[inline]
    pub fn array(self, count: usize, datatype: Datatype) -> Result<Array> {
        let (_, element) = datatype::look_up(datatype.0)?;
        if count > 0 && (self.0.is_null() || self.is_in_place()) {
            return Err(Error::new(
                MPI_ERR_BUFFER,
                "the buffer is null, or MPI_IN_PLACE where that is not allowed",
            ));
        }
        Ok(Array { base: self.0.cast(), count, element })
    }
}

/// Elements in the program's memory, which stay valid until the operation on them is complete.
#[derive(Clone, Copy)]
pub struct Array {
    base: *mut u8,
    count: usize,
    pub element: Element,
}

impl Array {
    /// The array that starts this many bytes further on.
    pub fn displaced(self, bytes: isize) -> Self {
        Self { base: self.base.wrapping_offset(bytes), ..self }
    }

    /// Its size in a message.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.element.size()
    }

    #[inline]
    fn memory(&self) -> &[u8] {
        match self.element.span(self.count) {
            0 => &[],
            // SAFETY: the program gave this many elements, and leaves them alone meanwhile.
            len => unsafe { std::slice::from_raw_parts(self.base, len) },
        }
    }

    #[inline]
    fn memory_mut(&mut self) -> &mut [u8] {
        match self.element.span(self.count) {
            0 => &mut [],
            // SAFETY: as above, and only arrays made from an `Output` are ever written.
            len => unsafe { std::slice::from_raw_parts_mut(self.base, len) },
        }
    }

    #[inline]
    pub fn packed(&self) -> Cow<'_, [u8]> {
        match self.element.is_plain() {
            true => Cow::Borrowed(self.memory()),
            false => Cow::Owned(self.element.pack(self.memory(), self.count)),
        }
    }

    /// Lets `change` work on the packed bytes: in place, if the elements allow it.
    #[inline]
    pub fn update<T>(&mut self, change: impl FnOnce(&mut [u8]) -> Result<T>) -> Result<T> {
        if self.element.is_plain() {
            return change(self.memory_mut());
        }
        let mut packed = self.packed().into_owned();
        let result = change(&mut packed)?;
        self.write(0, &packed);
        Ok(result)
    }

    /// Refuses two arrays that share memory, which the standard forbids and Rust cannot borrow.
    pub fn check_apart(&self, other: &Array) -> Result {
        let (ours, theirs) = (self.memory().as_ptr_range(), other.memory().as_ptr_range());
        if !ours.is_empty()
            && !theirs.is_empty()
            && ours.start < theirs.end
            && theirs.start < ours.end
        {
            return Err(Error::new(
                MPI_ERR_BUFFER,
                "the send and receive buffers overlap: use MPI_IN_PLACE",
            ));
        }
        Ok(())
    }
}

impl Sink for Array {
    #[inline]
    fn capacity(&self) -> usize {
        self.bytes()
    }

    #[inline]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        let element = self.element;
        match element.is_plain() {
            true => self.memory_mut()[offset..offset + bytes.len()].copy_from_slice(bytes),
            false => element.unpack(self.memory_mut(), offset, bytes),
        }
    }
}
