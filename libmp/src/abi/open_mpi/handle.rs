//! Open MPI's handles in C, which are pointers. None is ever followed, so a bad one gives an error.

use std::marker::PhantomData;
use std::sync::LazyLock;

use super::numbers::{self, Encoding, KINDS, Tag};
use crate::mpi::Id;
use crate::mpi::object::{PLACE_BITS, Place};
use crate::sys::loaded;

/// The handles of the objects that the program makes point here, where nothing is mapped.
const MADE: usize = 0x2200_0000_0000;
/// Several times the number of predefined objects, so that few share a first slot.
const SLOT_BITS: u32 = 9;

/// Where the predefined objects are. The program has its own copies of those that it names.
struct Locations {
    /// A hash table with linear probing.
    by_address: [Option<(usize, Tag, Place)>; 1 << SLOT_BITS],
    /// For each kind, in the order of its `PREDEFINED`.
    addresses: [Vec<usize>; KINDS],
}

static LOCATIONS: LazyLock<Locations> = LazyLock::new(|| {
    let mut all = Locations { by_address: [None; _], addresses: Default::default() };
    for (tag, object) in numbers::all_objects() {
        let address = loaded::address_of(object.symbol_in_c());
        all.addresses[tag as usize].push(address);
        let free = slots(address).find(|&slot| all.by_address[slot].is_none());
        all.by_address[free.expect("they are endless")] = Some((address, tag, object.place));
    }
    all
});

#[inline(always)]
fn slots(address: usize) -> impl Iterator<Item = usize> {
    let first = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SLOT_BITS);
    (first..).map(|slot| slot % (1 << SLOT_BITS))
}

/// Done before any call, which would hold its lock while it waited for the loader's.
pub fn locate_objects() {
    LazyLock::force(&LOCATIONS);
}

#[repr(transparent)]
pub struct Handle<T>(usize, PhantomData<T>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T: Encoding> Handle<T> {
    const PREFIX: usize = MADE | (T::TAG as usize) << 32;

    #[inline]
    pub fn of(id: Id<T>) -> Self {
        Self(Self::value(id.place), PhantomData)
    }

    #[inline]
    pub fn value(place: Place) -> usize {
        match place {
            Place::Made(place) => Self::PREFIX | place as usize,
            Place::Unknown => 0,
            _ => LOCATIONS.addresses[T::TAG as usize][numbers::position::<T>(place)],
        }
    }

    #[inline(always)]
    pub fn id(self) -> Id<T> {
        let predefined = || {
            let by_address = &LOCATIONS.by_address;
            let mut taken = slots(self.0).map_while(|slot| by_address[slot]);
            let found = taken.find(|&(address, tag, _)| (address, tag) == (self.0, T::TAG));
            found.map_or(Place::Unknown, |(.., place)| place)
        };
        let made = self.0 ^ Self::PREFIX;
        let place = if made >> PLACE_BITS == 0 { Place::Made(made as u32) } else { predefined() };
        Id::new(place, self.0 as u32)
    }
}

pub fn to_fortran<T: Encoding>(handle: Handle<T>) -> i32 {
    numbers::number::<T>(handle.id().place)
}

pub fn from_fortran<T: Encoding>(number: i32) -> Handle<T> {
    Handle::of(numbers::id(number))
}
