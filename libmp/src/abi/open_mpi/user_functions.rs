//! Calling the program's functions as Open MPI does. This file is compiled in the Fortran face too, whose
//! functions take everything by reference, their result included.

use std::cell::Cell;

use super::errors::{self, check_callback};
use super::face::{Encoding, Handle, IS_FORTRAN, MPI_SUCCESS, Status, key_number};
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

pub struct UserOperation {
    function: Function,
    /// The method that `function` calls, if that is the C++ library's.
    pub method: Cell<Function>,
}

impl UserOperation {
    /// The count is passed so that a function finds it whichever width it takes.
    pub fn new(function: Function, _is_large: bool) -> Result<Self> {
        Ok(Self { function: function.required()?, method: Cell::default() })
    }
}

impl OperationFunction for UserOperation {
    fn call(
        &self,
        mpi: Mpi,
        arrays: [&mut [u8]; 2],
        origin: i64,
        mut count: usize,
        datatype: Id<Datatype>,
    ) {
        let [input, output] =
            arrays.map(|array| array.as_mut_ptr().wrapping_offset(origin as isize));
        let (function, method, mut handle) =
            (self.function, self.method.get(), Handle::of(datatype));
        outside(mpi, || call!(function, input, output, &raw mut count, &raw mut handle, method))
    }
}

/// A handle of any kind. Fortran's lies in the first bytes.
type HandleOf = fn(Place) -> usize;

pub struct UserHandler {
    function: Function,
    handle: HandleOf,
}

impl UserHandler {
    pub fn new<T: Encoding>(function: Function) -> Result<Self> {
        Ok(Self { function: function.required()?, handle: Handle::<T>::value })
    }
}

impl HandlerFunction for UserHandler {
    /// Open MPI passes a message after the code, and some handlers print it.
    fn call(&self, mpi: Mpi, owner: Place, code: Code) -> Code {
        let (mut handle, mut code) = ((self.handle)(owner), errors::number(code));
        let (function, message) = (self.function, c"an MPI call has failed".as_ptr());
        outside(mpi, || call!(function, &raw mut handle, &raw mut code, message, 0usize));
        Code::Program(code)
    }
}

pub struct UserKey {
    handle: HandleOf,
    copy: Function,
    delete: Function,
    state: i64,
    /// Whether the functions are those of MPI 1 in Fortran, whose values are plain integers.
    pub is_narrow: bool,
}

impl UserKey {
    pub fn new<T: Encoding>(copy: Function, delete: Function, state: i64) -> Self {
        Self { handle: Handle::<T>::value, copy, delete, state, is_narrow: false }
    }
}

impl KeyFunctions for UserKey {
    fn takes_any_form(&self) -> bool {
        IS_FORTRAN
    }

    fn copy(
        &self,
        mpi: Mpi,
        owner: Place,
        key: Id<Key>,
        (value, _): (i64, Form),
    ) -> Result<Option<i64>> {
        let (function, owner, key, state) =
            (self.copy, (self.handle)(owner), key_number(key), self.state);
        let (mut copied, mut flag, mut code) = (0i64, 0i32, MPI_SUCCESS);
        let (to, wanted) = (&raw mut copied, &raw mut flag);
        outside(mpi, || match IS_FORTRAN {
            _ if !function.is_some() => {}
            false => code = call!(function, owner, key, state, value, to, wanted => i32),
            true => call!(function, &owner, &key, &state, &value, to, wanted, &raw mut code),
        });
        let copied = if self.is_narrow { (copied as i32).into() } else { copied };
        check_callback(code, "attribute copy").map(|()| (flag != 0).then_some(copied))
    }

    fn delete(&self, mpi: Mpi, owner: Place, key: Id<Key>, (value, _): (i64, Form)) -> Result {
        let (function, owner, key, state) =
            (self.delete, (self.handle)(owner), key_number(key), self.state);
        let mut code = MPI_SUCCESS;
        outside(mpi, || match IS_FORTRAN {
            _ if !function.is_some() => {}
            false => code = call!(function, owner, key, value, state => i32),
            true => call!(function, &owner, &key, &value, &state, &raw mut code),
        });
        check_callback(code, "attribute delete")
    }
}

/// The functions of a generalized request.
pub struct UserRequest {
    functions: [Function; 3],
    /// In Fortran, the address of the program's variable.
    state: i64,
}

impl UserRequest {
    /// To query, to free and to cancel.
    pub fn new(functions: [Function; 3], state: i64) -> Self {
        Self { functions, state }
    }

    fn call(&self, mpi: Mpi, which: usize, argument: Option<usize>) -> i32 {
        let (function, state, mut code) = (self.functions[which], self.state, MPI_SUCCESS);
        outside(mpi, || match (IS_FORTRAN, argument) {
            _ if !function.is_some() => {}
            (false, _) => code = call!(function, state, argument.unwrap_or(0) => i32),
            (true, Some(argument)) => call!(function, state, argument, &raw mut code),
            (true, None) => call!(function, state, &raw mut code),
        });
        code
    }
}

impl RequestFunctions for UserRequest {
    fn query(&self, mpi: Mpi) -> (status::Status, Result) {
        let mut status = Status::encode(status::Status::EMPTY);
        let code = self.call(mpi, 0, Some(&raw mut status as usize));
        (status.decode(), check_callback(code, "query"))
    }

    fn free(&self, mpi: Mpi) -> Result {
        check_callback(self.call(mpi, 1, None), "free")
    }

    fn cancel(&self, mpi: Mpi, is_complete: bool) -> Result {
        let mut logical = i32::from(is_complete);
        let argument = if IS_FORTRAN { &raw mut logical as usize } else { is_complete.into() };
        check_callback(self.call(mpi, 2, Some(argument)), "cancel")
    }
}
