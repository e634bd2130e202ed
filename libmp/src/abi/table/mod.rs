//! Every function, by the chapters of the standard. A line gives its `MPI_` and `PMPI_` exports and its
//! prototype in `mpi.h`:
//!
//! ```text
//! MPI_Name[both](parameter: Type, …) = what it does => where that is stored;
//! ```
//!
//! `[both]` adds the `_c` form, in which `N`, `D` and `A` are wider and `LARGE` is true.

/// Exports one function under both names. An alias made in assembly would not leave the library.
macro_rules! export {
    ($name:expr, ($($parameter:ident: $type:ty),*) -> $result:ty $body:block) => {
        const _: () = {
            #[cfg_attr(cmde_exports, unsafe(export_name = concat!("P", $name)))]
            #[allow(dead_code)]
            #[inline(never)]
            extern "C" fn profiled($($parameter: $type),*) -> $result {
                shared($($parameter),*)
            }

            #[cfg_attr(cmde_exports, unsafe(export_name = $name))]
            #[allow(dead_code)]
            extern "C" fn plain($($parameter: $type),*) -> $result {
                shared($($parameter),*)
            }

            // Not `profiled` itself, which a profiler may have replaced.
            #[inline(never)]
            extern "C" fn shared($($parameter: $type),*) -> $result $body
        };
    };
}

macro_rules! prototype {
    ($result:literal, $name:expr, $($parameter:ident: $type:ty),*) => {
        Prototype { result: $result, name: $name, parameters: vec![$((stringify!($parameter), <$type>::spelling())),*] }
    };
}

/// Exports a function, and adds its prototype to `$all`.
macro_rules! function {
    ($all:ident $mpi:ident $when:ident [both] $name:expr, $($rest:tt)*) => {{
        function!(@form (Int, Int, Aint, false) $all $mpi $when $name, $($rest)*);
        function!(@form (Count, Aint, Count, true) $all $mpi $when concat!($name, "_c"), $($rest)*);
    }};
    ($all:ident $mpi:ident $when:ident [] $($rest:tt)*) => {
        function!(@form (Int, Int, Aint, false) $all $mpi $when $($rest)*)
    };
    (
        @form ($n:ty, $d:ty, $a:ty, $large:literal) $all:ident $mpi:ident $when:ident $name:expr,
        ($($parameter:ident: $type:ty),*) $body:expr $(=> $place:expr)?
    ) => {{
        // A count, a displacement among blocks, and a distance in bytes within a datatype.
        #[allow(dead_code)]
        type N = $n;
        #[allow(dead_code)]
        type D = $d;
        #[allow(dead_code)]
        type A = $a;
        #[allow(dead_code)]
        const LARGE: bool = $large;
        export!($name, ($($parameter: $type),*) -> i32 {
            // Each argument is checked, whether or not the line has a use for it.
            #[allow(unused_variables, clippy::let_unit_value)]
            let body = |$mpi: Mpi| {
                $(let $parameter = $parameter.take($mpi)?;)*
                let result = $body;
                $(let result = $place.store($mpi, result)?;)?
                Ok(result)
            };
            errors::call($name, When::$when, &body, &|_mpi| None$(.or_else(|| $parameter.blame(_mpi)))*)
        });
        $all.push(prototype!("int", $name, $($parameter: $type),*));
    }};
}

macro_rules! functions {
    (
        $all:ident, $mpi:ident, $when:ident:
        $($name:ident $([$both:ident])? ($($parameter:ident: $type:ty),* $(,)?) = $body:expr $(=> $place:expr)?;)*
    ) => {$(
        function!($all $mpi $when [$($both)?] stringify!($name), ($($parameter: $type),*) $body $(=> $place)?);
    )*};
}

/// For the functions that take no lock: their result is no error code, or any thread may call them.
macro_rules! unlocked {
    ($all:ident: $($name:ident($($parameter:ident: $type:ty),*) -> $result:ty as $c:literal = $body:expr;)*) => {$(
        export!(stringify!($name), ($($parameter: $type),*) -> $result { $body });
        $all.push(prototype!($c, stringify!($name), $($parameter: $type),*));
    )*};
}

/// For functions that only fail. The caller removes its own arguments, so they need not be declared.
macro_rules! undeclared {
    ($answer:expr => $($name:ident)*) => {
        $(export!(stringify!($name), () -> i32 { $answer(stringify!($name)) });)*
    };
}

use super::face;

mod collectives;
mod communicators;
mod datatypes;
mod environment;
mod files;
mod one_sided;
mod point_to_point;
mod topologies;
pub mod unsupported;

/// What every part of the table uses.
pub mod prelude {
    pub(in crate::abi) use super::Prototype;
    pub(in crate::abi) use crate::abi::arguments::*;
    pub(in crate::abi) use crate::abi::callbacks::*;
    pub(in crate::abi) use crate::abi::errors::{self, When, codes};
    pub(in crate::abi) use crate::abi::face::{self, *};
    pub(in crate::abi) use crate::abi::results::Store;
    pub(in crate::abi) use crate::abi::values::{self, Numbered};
    pub(in crate::abi) use crate::mpi::error::count as checked;
    pub(in crate::abi) use crate::mpi::info::hints;
    pub(in crate::abi) use crate::mpi::request::Active;
    pub(in crate::abi) use crate::mpi::{
        Communicator, Datatype, Error, Given, Id, Ids, Info, Mpi, Result,
    };

    pub type Comm = Valid<Communicator>;
    pub type Type = Handle<Datatype>;
    pub type Group = Valid<crate::mpi::communicator::group::Group>;
    pub type Op = Handle<crate::mpi::operation::Operation>;
    pub type Request = Handle<crate::mpi::request::Request>;
    pub type Errhandler = Valid<crate::mpi::environment::errhandler::Errhandler>;
    pub type Win = Valid<crate::mpi::one_sided::Window>;
    /// An info object that may be null.
    pub type Hints = Handle<Info>;
    pub type New<T> = Out<Handle<T>>;
    /// An array that the call only reads.
    pub type Const<T> = List<T, true>;
}

pub struct Prototype {
    pub result: &'static str,
    pub name: &'static str,
    /// The name and C type of each parameter.
    pub parameters: Vec<(&'static str, String)>,
}

/// The prototypes that `mpi.h` declares.
pub fn prototypes() -> Vec<Prototype> {
    let mut all = Vec::new();
    for list in [
        point_to_point::list,
        datatypes::list,
        collectives::list,
        communicators::list,
        topologies::list,
        environment::list,
        one_sided::list,
        files::list,
        face::list,
        unsupported::list,
    ] {
        list(&mut all);
    }
    all.retain(|prototype| prototype.name.starts_with("MPI_"));
    all
}
