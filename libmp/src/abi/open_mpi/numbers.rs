//! The numbers by which Open MPI's Fortran knows objects, and both languages know attribute keys.

use std::ffi::CStr;

use super::constants::{MPI_FT, MPI_KEYVAL_INVALID};
use crate::mpi::attribute::{Form, Key};
use crate::mpi::communicator::sessions::MpiSession;
use crate::mpi::datatype::named::Named;
use crate::mpi::environment::errhandler::Errhandler;
use crate::mpi::file::File;
use crate::mpi::object::{Kind, PLACE_BITS, Place};
use crate::mpi::one_sided::Window;
use crate::mpi::operation::{Operation, Operator};
use crate::mpi::point_to_point::probes::Message;
use crate::mpi::request::Request;
use crate::mpi::{Communicator, Datatype, Group, Id, Info};

/// The objects and keys that the program makes are numbered from here.
const FIRST_MADE: usize = 128;

pub struct Predefined {
    pub name: &'static str,
    /// Ends in zero.
    symbol: &'static str,
    pub number: i32,
    pub place: Place,
}

impl Predefined {
    pub fn symbol(&self) -> &'static str {
        self.symbol.trim_end_matches('\0')
    }

    pub fn symbol_in_c(&self) -> &'static CStr {
        CStr::from_bytes_with_nul(self.symbol.as_bytes()).expect("`encodings!` adds the zero")
    }
}

pub trait Encoding: Kind {
    const TAG: Tag;
    /// The null object is first.
    const PREDEFINED: &[Predefined];
    const BY_NUMBER: &[Place; FIRST_MADE] = &by_number(Self::PREDEFINED);
}

const fn by_number(predefined: &[Predefined]) -> [Place; FIRST_MADE] {
    let (mut places, mut at) = ([Place::Unknown; FIRST_MADE], 0);
    while at < predefined.len() {
        places[predefined[at].number as usize] = predefined[at].place;
        at += 1;
    }
    places
}

macro_rules! encodings {
    ($($kind:ident $bytes:literal { $($name:ident $symbol:ident $number:literal $id:expr,)* })*) => {
        /// Tells the kinds of objects apart.
        #[derive(Clone, Copy, PartialEq)]
        pub enum Tag {
            $($kind,)*
        }

        pub const KINDS: usize = [$(Tag::$kind),*].len();

        $(impl Encoding for $kind {
            const TAG: Tag = Tag::$kind;
            const PREDEFINED: &[Predefined] = &[$(Predefined {
                name: stringify!($name),
                symbol: concat!(stringify!($symbol), "\0"),
                number: $number,
                place: { let id: Id<$kind> = $id; id.place },
            }),*];
        })*

        pub fn all_objects() -> impl Iterator<Item = (Tag, &'static Predefined)> {
            let kinds = [$((Tag::$kind, $kind::PREDEFINED)),*].into_iter();
            kinds.flat_map(|(tag, objects)| objects.iter().map(move |object| (tag, object)))
        }
    };
}

with_objects!(encodings);

/// Where the object is in `PREDEFINED`. One that Open MPI lacks counts as null.
#[inline]
pub fn position<T: Encoding>(place: Place) -> usize {
    T::PREDEFINED.iter().position(|object| object.place == place).unwrap_or(0)
}

#[inline]
pub fn number<T: Encoding>(place: Place) -> i32 {
    match place {
        Place::Made(place) => FIRST_MADE as i32 + place as i32,
        Place::Unknown => -1,
        _ => T::PREDEFINED[position::<T>(place)].number,
    }
}

#[inline(always)]
pub fn id<T: Encoding>(number: i32) -> Id<T> {
    let made = number.cast_unsigned().wrapping_sub(FIRST_MADE as u32);
    let place = match T::BY_NUMBER.get(number as usize) {
        Some(&place) => place,
        None if made >> PLACE_BITS == 0 => Place::Made(made),
        None => Place::Unknown,
    };
    Id::new(place, number.cast_unsigned())
}

pub fn key(number: i32) -> Id<Key> {
    let place = match number {
        0..=MPI_FT => Place::Predefined(number as u32),
        _ if number >= FIRST_MADE as i32 => Place::Made(number as u32 - FIRST_MADE as u32),
        _ => Place::Unknown,
    };
    Id::new(place, number.cast_unsigned())
}

pub fn key_number(key: Id<Key>) -> i32 {
    match key.place {
        Place::Predefined(number) => number as i32,
        Place::Made(index) => FIRST_MADE as i32 + index as i32,
        Place::Null | Place::Unknown => MPI_KEYVAL_INVALID,
    }
}

/// A key has one number in both languages, so it has no say in the form of its attributes.
pub fn key_form(_: i32, form: Form) -> Form {
    form
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mpi::datatype::named::NAMED;

    #[test]
    fn each_predefined_datatype_has_the_id_of_its_name() {
        let named = Datatype::PREDEFINED.iter().filter_map(|object| {
            Some((object, NAMED.iter().position(|(name, _)| *name == object.name)?))
        });
        let named = Vec::from_iter(named);
        // The rest are the null one, the two bounds and three extensions.
        assert_eq!(named.len(), Datatype::PREDEFINED.len() - 6);
        for (object, index) in named {
            let expected = Id::<Datatype>::predefined(index as u32);
            assert!(id::<Datatype>(object.number) == expected, "{}", object.name);
            assert_eq!(number::<Datatype>(expected.place), object.number, "{}", object.name);
        }
    }

    #[test]
    fn a_number_that_no_object_has_names_nothing() {
        for number in [-1, 3, 127, i32::MAX, i32::MIN] {
            assert!(id::<Communicator>(number).place == Place::Unknown, "{number}");
        }
        assert!(id::<Request>(number::<Request>(Place::Made(7))).place == Place::Made(7));
    }
}
