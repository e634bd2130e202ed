//! Calling the program's functions, in the manner of C or of MPICH's Fortran and C++ libraries.

use std::cell::Cell;

use super::errors::{self, check_callback};
use super::handle::{self, Encoding, Handle, key_number};
use super::{MPI_SUCCESS, Status};
use crate::abi::function::{Function, call};
use crate::mpi::attribute::{Form, Key, KeyFunctions};
use crate::mpi::environment::errhandler::HandlerFunction;
use crate::mpi::error::Code;
use crate::mpi::object::Place;
use crate::mpi::operation::OperationFunction;
use crate::mpi::request::generalized::RequestFunctions;
use crate::mpi::request::status;
use crate::mpi::runtime::outside;
use crate::mpi::{Datatype, Id, Mpi, Result};

/// What MPICH 5's Fortran library keeps with a function, and how it is got rid of.
pub struct Closure {
    state: i64,
    destructor: Function,
}

impl Closure {
    pub fn new(destructor: Function, state: i64) -> Self {
        Self { state, destructor }
    }
}

impl Drop for Closure {
    /// The destructor runs under the lock, since it only frees memory.
    fn drop(&mut self) {
        if self.destructor.is_some() {
            call!(self.destructor, self.state);
        }
    }
}

pub struct UserOperation {
    function: Function,
    is_large: bool,
    pub(super) closure: Option<Closure>,
    /// The function of the C++ library that calls `function`, if there is one.
    pub proxy: Cell<Function>,
}

impl UserOperation {
    /// With `is_large`, the function takes an `MPI_Count`.
    pub fn new(function: Function, is_large: bool) -> Result<Self> {
        Ok(Self { function: function.required()?, is_large, closure: None, proxy: Cell::default() })
    }
}

impl OperationFunction for UserOperation {
    fn call(
        &self,
        mpi: Mpi,
        arrays: [&mut [u8]; 2],
        origin: i64,
        count: usize,
        datatype: Id<Datatype>,
    ) {
        let [input, output] =
            arrays.map(|array| array.as_mut_ptr().wrapping_offset(origin as isize));
        let (function, proxy) = (self.function, self.proxy.get());
        let (mut short, mut long, mut handle) = (count as i32, count as i64, Handle::of(datatype));
        match &self.closure {
            _ if proxy.is_some() => {
                outside(mpi, || call!(proxy, input, output, short, handle, function))
            }
            None if !self.is_large => {
                outside(mpi, || call!(function, input, output, &raw mut short, &raw mut handle))
            }
            None => outside(mpi, || call!(function, input, output, &raw mut long, &raw mut handle)),
            Some(closure) => {
                outside(mpi, || call!(function, input, output, long, handle, closure.state))
            }
        }
    }
}

pub struct UserHandler {
    function: Function,
    /// The kind of object, as the C++ library numbers it, and how its handles are made.
    kind: i32,
    handle: fn(Place) -> i32,
    pub(super) closure: Option<Closure>,
    /// The function of the C++ library that calls `function`, if there is one.
    pub proxy: Cell<Function>,
}

impl UserHandler {
    pub fn new<T: Encoding>(function: Function) -> Result<Self> {
        let kind = ["MPI_Comm", "MPI_File", "MPI_Win"].iter().position(|known| *known == T::C_TYPE);
        let (kind, handle) = (kind.unwrap_or(0) as i32, handle::value::<T>);
        let function = function.required()?;
        Ok(Self { function, kind, handle, closure: None, proxy: Cell::default() })
    }
}

impl HandlerFunction for UserHandler {
    fn call(&self, mpi: Mpi, owner: Place, code: Code) -> Code {
        let (function, proxy, kind) = (self.function, self.proxy.get(), self.kind);
        // A handle narrower than a file's lies in the first bytes.
        let (mut handle, mut code) = (i64::from((self.handle)(owner)), errors::number(code));
        match &self.closure {
            _ if proxy.is_some() => {
                outside(mpi, || call!(proxy, kind, &raw mut handle, &raw mut code, function))
            }
            Some(closure) => outside(mpi, || call!(function, handle, code, closure.state)),
            None => outside(mpi, || call!(function, &raw mut handle, &raw mut code, 0usize)),
        }
        Code::Program(code)
    }
}

/// The forms of attributes, as the Fortran library numbers them.
pub const FORMS: [(i32, Form); 3] =
    [(0, Form::Pointer), (1, Form::AddressSized), (3, Form::Integer)];

pub struct UserKey {
    handle: fn(Place) -> i32,
    copy: Function,
    delete: Function,
    state: i64,
    /// The functions of another language's library that call `copy` and `delete`.
    pub proxies: Cell<Option<[Function; 2]>>,
}

impl UserKey {
    pub fn new<T: Encoding>(copy: Function, delete: Function, state: i64) -> Self {
        Self { handle: handle::value::<T>, copy, delete, state, proxies: None.into() }
    }

    fn numbers(&self, owner: Place, key: Id<Key>, form: Form) -> [i32; 3] {
        [(self.handle)(owner), key_number(key), FORMS[form as usize].0]
    }
}

impl KeyFunctions for UserKey {
    fn takes_any_form(&self) -> bool {
        self.proxies.get().is_some()
    }

    fn copy(
        &self,
        mpi: Mpi,
        owner: Place,
        key: Id<Key>,
        (value, form): (i64, Form),
    ) -> Result<Option<i64>> {
        let [owner, key, kind] = self.numbers(owner, key, form);
        let (function, state, mut copied, mut flag) = (self.copy, self.state, 0i64, 0i32);
        let (to, wanted) = (&raw mut copied, &raw mut flag);
        let code = match self.proxies.get() {
            _ if !function.is_some() => MPI_SUCCESS,
            Some([proxy, _]) => outside(
                mpi,
                || call!(proxy, function, owner, key, state, kind, value, to, wanted => i32),
            ),
            None => outside(mpi, || call!(function, owner, key, state, value, to, wanted => i32)),
        };
        check_callback(code, "attribute copy").map(|()| (flag != 0).then_some(copied))
    }

    fn delete(&self, mpi: Mpi, owner: Place, key: Id<Key>, (value, form): (i64, Form)) -> Result {
        let [owner, key, kind] = self.numbers(owner, key, form);
        let (function, state) = (self.delete, self.state);
        let code = match self.proxies.get() {
            _ if !function.is_some() => MPI_SUCCESS,
            Some([_, proxy]) => {
                outside(mpi, || call!(proxy, function, owner, key, kind, value, state => i32))
            }
            None => outside(mpi, || call!(function, owner, key, value, state => i32)),
        };
        check_callback(code, "attribute delete")
    }
}

/// `MPI_COMM_DUP_FN` and its like.
#[cfg_attr(cmde_exports, unsafe(export_name = "MPIR_Dup_fn"))]
#[allow(dead_code)]
extern "C" fn copy_as_it_is(
    _: i32,
    _: i32,
    _: usize,
    value: usize,
    copied: &mut usize,
    flag: &mut i32,
) -> i32 {
    (*copied, *flag) = (value, 1);
    MPI_SUCCESS
}

/// The functions of a generalized request. Fortran's take everything by reference, their result too.
pub struct UserRequest {
    functions: [Function; 3],
    state: i64,
    pub is_fortran: Cell<bool>,
}

impl UserRequest {
    /// To query, to free and to cancel.
    pub fn new(functions: [Function; 3], state: i64) -> Self {
        Self { functions, state, is_fortran: false.into() }
    }

    /// The arguments are those after the state, in C and in Fortran.
    fn call(&self, mpi: Mpi, function: Function, in_c: usize, in_fortran: Option<usize>) -> i32 {
        let (state, mut code) = (self.state, MPI_SUCCESS);
        match (self.is_fortran.get(), in_fortran) {
            _ if !function.is_some() => {}
            (false, _) => code = outside(mpi, || call!(function, state, in_c => i32)),
            (true, Some(argument)) => {
                outside(mpi, || call!(function, state, argument, &raw mut code))
            }
            (true, None) => outside(mpi, || call!(function, state, &raw mut code)),
        }
        code
    }
}

impl RequestFunctions for UserRequest {
    fn query(&self, mpi: Mpi) -> (status::Status, Result) {
        let mut status = Status::encode(status::Status::EMPTY);
        let address = &raw mut status as usize;
        let code = self.call(mpi, self.functions[0], address, Some(address));
        (status.decode(), check_callback(code, "query"))
    }

    fn free(&self, mpi: Mpi) -> Result {
        check_callback(self.call(mpi, self.functions[1], 0, None), "free")
    }

    fn cancel(&self, mpi: Mpi, is_complete: bool) -> Result {
        let mut logical = i32::from(is_complete);
        let in_fortran = Some(&raw mut logical as usize);
        check_callback(self.call(mpi, self.functions[2], is_complete.into(), in_fortran), "cancel")
    }
}
