//! MPICH's handles and attribute keys, which are numbers.

use super::constants::*;
use crate::mpi::attribute::{Form, Key};
use crate::mpi::communicator::sessions::MpiSession;
use crate::mpi::environment::errhandler::Errhandler;
use crate::mpi::file::File;
use crate::mpi::object::{Kind, PLACE_BITS, Place};
use crate::mpi::one_sided::Window;
use crate::mpi::operation::{Operation, Operator};
use crate::mpi::point_to_point::probes::Message;
use crate::mpi::request::Request;
use crate::mpi::{Communicator, Datatype, Group, Id, Info};

pub trait Encoding: Kind {
    /// As wide as the handle is in C.
    type Raw: Copy + Into<i64> + From<i32>;
    const NULL: i32;
    /// The high bits of a handle that is not predefined. The low ones are its place.
    const PREFIX: u32;
    const PREDEFINED: &[(i32, Id<Self>)];
    /// By [`hash`] of a handle, where it is in `PREDEFINED`, so that a send need not search for it.
    const INDEX: &[u8; 256] = &index(Self::PREDEFINED);
}

const fn hash(value: i32) -> usize {
    (value ^ value >> 24) as u8 as usize
}

/// Of two ids with one handle, the first is found.
const fn index<T>(predefined: &[(i32, Id<T>)]) -> [u8; 256] {
    let (mut index, mut at) = ([u8::MAX; 256], 0);
    while at < predefined.len() {
        let value = predefined[at].0;
        if index[hash(value)] == u8::MAX {
            index[hash(value)] = at as u8;
        }
        assert!(predefined[index[hash(value)] as usize].0 == value, "two handles have one hash");
        at += 1;
    }
    index
}

macro_rules! encodings {
    ($($kind:ty: $raw:ty, $null:expr, $prefix:literal, $predefined:expr;)*) => {$(
        impl Encoding for $kind {
            type Raw = $raw;
            const NULL: i32 = $null;
            const PREFIX: u32 = $prefix;
            const PREDEFINED: &[(i32, Id<Self>)] = $predefined;
        }
    )*};
}

encodings! {
    Communicator: i32, MPI_COMM_NULL, 0x8400_0000, &[(MPI_COMM_WORLD, Id::WORLD), (MPI_COMM_SELF, Id::SELF)];
    Group: i32, MPI_GROUP_NULL, 0x8800_0000, &[(MPI_GROUP_EMPTY, Id::EMPTY)];
    Datatype: i32, MPI_DATATYPE_NULL, 0xcc00_0000, DATATYPE_IDS;
    Request: i32, MPI_REQUEST_NULL, 0xac00_0000, &[];
    Message: i32, MPI_MESSAGE_NULL, 0xec00_0000, &[(MPI_MESSAGE_NO_PROC, Id::NO_PEER)];
    Info: i32, MPI_INFO_NULL, 0x9c00_0000, &[(MPI_INFO_ENV, Id::ENVIRONMENT)];
    Window: i32, MPI_WIN_NULL, 0xa000_0000, &[];
    File: i64, MPI_FILE_NULL, 0x7000_0000, &[];
    MpiSession: i32, MPI_SESSION_NULL, 0xb800_0000, &[];
    Errhandler: i32, MPI_ERRHANDLER_NULL, 0x9400_0000, &[
        (MPI_ERRORS_ARE_FATAL, Id::FATAL), (MPI_ERRORS_ABORT, Id::ABORT),
        (MPI_ERRORS_RETURN, Id::RETURN), (MPIR_ERRORS_THROW_EXCEPTIONS, Id::THROW),
    ];
    Operation: i32, MPI_OP_NULL, 0x9800_0000, &[
        (MPI_MAX, Operator::Max.id()), (MPI_MIN, Operator::Min.id()), (MPI_SUM, Operator::Sum.id()),
        (MPI_PROD, Operator::Product.id()), (MPI_LAND, Operator::And.id()), (MPI_BAND, Operator::BitAnd.id()),
        (MPI_LOR, Operator::Or.id()), (MPI_BOR, Operator::BitOr.id()), (MPI_LXOR, Operator::Xor.id()),
        (MPI_BXOR, Operator::BitXor.id()), (MPI_MINLOC, Operator::MinLocation.id()), (MPI_MAXLOC, Operator::MaxLocation.id()),
        (MPI_REPLACE, Operator::Replace.id()), (MPI_NO_OP, Operator::Keep.id()),
    ];
}

#[repr(transparent)]
pub struct Handle<T: Encoding>(pub(super) T::Raw);

impl<T: Encoding> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Encoding> Copy for Handle<T> {}

/// The handle of an object of kind `T`.
#[inline]
pub(super) fn value<T: Encoding>(place: Place) -> i32 {
    match place {
        Place::Made(place) => (T::PREFIX | place).cast_signed(),
        _ => T::PREDEFINED
            .iter()
            .find(|(_, id)| id.place == place)
            .map_or(T::NULL, |(value, _)| *value),
    }
}

impl<T: Encoding> Handle<T> {
    #[inline]
    pub fn of(id: Id<T>) -> Self {
        Self(value::<T>(id.place).into())
    }

    #[inline(always)]
    pub fn id(self) -> Id<T> {
        let value: i64 = self.0.into();
        let made = value ^ i64::from(T::PREFIX.cast_signed());
        let place = match T::PREDEFINED.get(usize::from(T::INDEX[hash(value as i32)])) {
            _ if made >> PLACE_BITS == 0 => Place::Made(made as u32),
            Some(&(known, id)) if value == known.into() => id.place,
            _ if value == T::NULL.into() => Place::Null,
            _ => Place::Unknown,
        };
        Id::new(place, value as u32)
    }
}

/// A handle is the same number in every language.
pub fn to_fortran<T: Encoding>(handle: Handle<T>) -> i32 {
    Into::<i64>::into(handle.0) as i32
}

pub fn from_fortran<T: Encoding>(number: i32) -> Handle<T> {
    Handle(number.into())
}

/// The predefined attribute keys. Fortran knows each by the next number.
const KEYS: [i32; 12] = [
    MPI_TAG_UB,
    MPI_HOST,
    MPI_IO,
    MPI_WTIME_IS_GLOBAL,
    MPI_UNIVERSE_SIZE,
    MPI_LASTUSEDCODE,
    MPI_APPNUM,
    MPI_WIN_BASE,
    MPI_WIN_SIZE,
    MPI_WIN_DISP_UNIT,
    MPI_WIN_CREATE_FLAVOR,
    MPI_WIN_MODEL,
];
const FIRST_MADE_KEY: i32 = MPI_KEYVAL_INVALID + 1;

pub fn key(number: i32) -> Id<Key> {
    let place = match KEYS.iter().position(|&key| number == key || number == key + 1) {
        Some(index) => Place::Predefined(index as u32),
        None if number >= FIRST_MADE_KEY => Place::Made((number - FIRST_MADE_KEY) as u32),
        None => Place::Unknown,
    };
    Id::new(place, number.cast_unsigned())
}

pub fn key_number(key: Id<Key>) -> i32 {
    match key.place {
        Place::Predefined(index) => KEYS[index as usize],
        Place::Made(index) => FIRST_MADE_KEY + index as i32,
        Place::Null | Place::Unknown => MPI_KEYVAL_INVALID,
    }
}

/// The form in which a caller that asks for `form` gets an attribute. Fortran's keys give integers.
pub fn key_form(number: i32, form: Form) -> Form {
    if KEYS.contains(&number.wrapping_sub(1)) { Form::Integer } else { form }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_predefined_datatype_has_the_handle_of_its_name() {
        use crate::mpi::datatype::named::NAMED;
        // MPICH has no handles for the two pairs of complex numbers.
        assert_eq!(DATATYPES.len(), NAMED.len() - 2);
        for (index, (name, _)) in (0..).zip(&NAMED[..DATATYPES.len()]) {
            let handle = Handle::<Datatype>::of(Id::predefined(index));
            assert!(DATATYPES.contains(&(name, handle.0)), "{name}");
            assert_eq!(Handle::of(handle.id()).0, handle.0, "{name}");
        }
    }

    #[test]
    fn a_handle_of_another_kind_names_nothing() {
        let request = Handle::<Request>::of(Id::new(Place::Made(7), 0));
        assert!(request.id().place == Place::Made(7));
        for value in [request.0, MPI_INT, MPI_GROUP_EMPTY, MPI_DATATYPE_NULL, 0, -1] {
            assert!(Handle::<Communicator>(value).id().place == Place::Unknown, "{value:#x}");
        }
        assert!(Handle::<File>(0x1_7000_0000).id().place == Place::Unknown);
    }

    #[test]
    fn both_languages_numbers_name_one_predefined_key() {
        assert!(key(MPI_TAG_UB) == key(MPI_TAG_UB + 1) && key(MPI_TAG_UB) != key(MPI_HOST));
        assert!(key_form(MPI_TAG_UB + 1, Form::Pointer) == Form::Integer);
        assert!(key_form(MPI_TAG_UB, Form::Pointer) == Form::Pointer);
        assert_eq!(key_number(key(FIRST_MADE_KEY + 5)), FIRST_MADE_KEY + 5);
    }
}
