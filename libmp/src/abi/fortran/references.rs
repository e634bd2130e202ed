//! How an argument that Fortran passes by reference becomes the table's, and how a result goes back.

use super::arguments::*;
use super::callbacks::*;
use super::{Encoding, Handle};

pub trait Referenced {
    /// What follows the arguments on its account. An empty type takes no register.
    type Length;

    /// # Safety
    /// A Fortran caller has given `reference` and `length` for an argument of this type.
    unsafe fn at(reference: usize, length: Self::Length) -> Self;
}

macro_rules! referenced {
    (|$reference:ident| $taken:expr; $([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> Referenced for $type {
            type Length = ();

            #[inline(always)]
            unsafe fn at($reference: usize, (): ()) -> Self {
                // SAFETY: as the caller has promised.
                unsafe { $taken }
            }
        }
    )*};
}

// What C passes by value.
referenced! { |reference| (reference as *const Self).read_unaligned();
    [] i32, [] Int, [] Aint, [] Count, [] Offset, [] Peer, [] Sender, [] WantedTag, [] Colour, [] Keyval, [] Opaque,
    [] Variadic, [T: Encoding] Handle<T>, [T: Encoding] Valid<T>
}

// What is a pointer in C too.
referenced! { |reference| {
        const { assert!(size_of::<Self>() == size_of::<usize>()) };
        std::mem::transmute_copy(&reference)
    };
    [] Input, [] Output, [] Lent, [] Ranges, [] Statuses, [] PointerOut, [] Unread, [] Argv,
    [T, const IS_CONST: bool] Pointer<T, IS_CONST>, [T, const IS_CONST: bool] List<T, IS_CONST>, [T: Encoding] Freed<T>, [T: Encoding] New<T>,
    [] UserFunction, [] LargeUserFunction, [] CommCopy, [] CommDelete, [] TypeCopy, [] TypeDelete, [] WinCopy,
    [] WinDelete, [] CommHandler, [] WinHandler, [] FileHandler, [] SessionHandler, [] QueryFunction, [] FreeFunction,
    [] CancelFunction, [] Conversion, [] LargeConversion, [] ExtentFunction
}

// Compilers pass a length in either width, so only the narrow one is read.

macro_rules! with_a_length {
    ($($type:ty: |$string:ident| $made:expr;)*) => {$(
        impl Referenced for $type {
            type Length = u32;

            unsafe fn at(reference: usize, length: u32) -> Self {
                let $string = Str(reference as *mut u8, [length as usize]);
                $made
            }
        }
    )*};
}

with_a_length! {
    Str: |string| string;
    RootStr: |string| Self(string);
    Words: |string| Self(string.0, string.1);
    WordLists: |string| Self(Words(string.0, string.1));
}

impl Referenced for Text {
    type Length = u32;

    unsafe fn at(reference: usize, length: u32) -> Self {
        // SAFETY: as the caller has promised.
        Self(unsafe { List::at(reference, ()) }, [length as usize])
    }
}

/// What returns an error code in C is a subroutine with one more argument. The rest are functions.
pub trait Outcome: Sized {
    type Ierror;

    fn deliver(self, _: Self::Ierror) -> Self {
        self
    }
}

impl Outcome for i32 {
    type Ierror = Option<&'static mut i32>;

    #[inline(always)]
    fn deliver(self, ierror: Self::Ierror) -> Self {
        ierror.into_iter().for_each(|ierror| *ierror = self);
        self
    }
}

impl Outcome for () {
    type Ierror = ();
}

impl Outcome for i64 {
    type Ierror = ();
}

impl Outcome for f64 {
    type Ierror = ();
}
