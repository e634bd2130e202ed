//! How what a chapter returns is stored for the C caller.

use super::arguments::{Aint, Count, Int, Keyval, Offset, Opaque, Out, Statuses};
use super::face::{self, Encoding, Handle, MPI_UNDEFINED};
use super::values::Numbered;
use crate::mpi::attribute::Key;
use crate::mpi::communicator::group::Likeness;
use crate::mpi::datatype::recipe::Combiner;
use crate::mpi::object::Object;
use crate::mpi::request::status::Status;
use crate::mpi::request::{Active, Request};
use crate::mpi::{Entry, Id, Info, Mpi, Result, Shared};
use crate::sys::memory::Address;

pub trait Store<V> {
    fn store(self, mpi: Mpi, value: V) -> Result;
}

impl<T: Copy> Store<T> for Out<T> {
    #[inline]
    fn store(self, _: Mpi, value: T) -> Result {
        self.set(value);
        Ok(())
    }
}

macro_rules! stores {
    ($($place:ty, $given:ty: |$mpi:pat_param, $value:ident| $stored:expr;)*) => {$(
        impl Store<$given> for Out<$place> {
            #[inline(always)]
            fn store(self, $mpi: Mpi, $value: $given) -> Result {
                self.set($stored);
                Ok(())
            }
        }
    )*};
}

/// A number that is missing, or that does not fit, is `MPI_UNDEFINED`.
macro_rules! numbers {
    ($($place:ty = $wrap:expr;)*) => {$(stores! {
        $place, i64: |_, number| $wrap(number.try_into().unwrap_or(MPI_UNDEFINED.into()));
        $place, usize: |_, number| $wrap(number.try_into().unwrap_or(MPI_UNDEFINED.into()));
        $place, Option<usize>: |_, number| $wrap(number.and_then(|number| number.try_into().ok()).unwrap_or(MPI_UNDEFINED.into()));
    })*};
}

numbers! {
    i32 = std::convert::identity::<i32>;
    Int = Int;
    Aint = Aint;
    Count = Count;
    Offset = Offset;
}

stores! {
    i32, bool: |_, flag| flag.into();
    Opaque, Address: |_, address| Opaque(address.value());
    i32, Likeness: |_, likeness| likeness.number();
    i32, Combiner: |_, combiner| combiner.number();
    Keyval, Id<Key>: |_, key| Keyval(face::key_number(key));
    Handle<Info>, Info: |mpi, info| Handle::of(mpi.infos.share(&Entry::new(info))?);
    Handle<Request>, Request: |mpi, request| Handle::of(request.hold(mpi)?);
    Handle<Request>, Active: |mpi, active| Handle::of(Request::from(active).hold(mpi)?);
}

impl<T: Encoding> Store<Id<T>> for Out<Handle<T>> {
    #[inline]
    fn store(self, mpi: Mpi, id: Id<T>) -> Result {
        self.store(mpi, Handle::of(id))
    }
}

impl<T: Object + Encoding> Store<Shared<T>> for Out<Handle<T>> {
    fn store(self, mpi: Mpi, entry: Shared<T>) -> Result {
        self.store(mpi, Some(entry))
    }
}

impl<T: Object + Encoding> Store<Option<Shared<T>>> for Out<Handle<T>> {
    fn store(self, mpi: Mpi, entry: Option<Shared<T>>) -> Result {
        self.store(mpi, entry.map_or(Ok(Id::NULL), |entry| T::table(mpi).share(&entry))?)
    }
}

/// Only MPI-IO stores a status in this way.
impl Store<Status> for Statuses {
    fn store(self, _: Mpi, status: Status) -> Result {
        self.set_unless_null(status)
    }
}

macro_rules! tuples {
    ($(($($place:ident $value:ident $index:tt),*))*) => {$(
        impl<$($place: Store<$value>, $value),*> Store<($($value,)*)> for ($($place,)*) {
            fn store(self, mpi: Mpi, values: ($($value,)*)) -> Result {
                $(self.$index.store(mpi, values.$index)?;)*
                Ok(())
            }
        }
    )*};
}

tuples! {
    (A U 0, B V 1)
    (A U 0, B V 1, C W 2)
    (A U 0, B V 1, C W 2, D X 3)
    (A U 0, B V 1, C W 2, D X 3, E Y 4)
}
