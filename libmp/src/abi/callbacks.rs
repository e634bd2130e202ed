//! Calling the program's own functions, in the manner of C or of MPICH's Fortran and C++ libraries.
//! The lock is let go meanwhile, so that they may call MPI.

use std::cell::Cell;

use super::arguments::{Argument, Spelled, plain};
use crate::abi::mpich::{MPI_SUCCESS, Status};
use crate::mpi::datatype::Datatype;
use crate::mpi::error::Result;
use crate::mpi::handle::Handle;
use crate::mpi::runtime::outside;
use crate::mpi::state::Mpi;
use crate::sys::memory::Address;

/// A function of the program's, or null. Only a C caller can make one, and so vouches for its type.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Function(usize);

impl Function {
    fn required(self) -> Result<Self> {
        ensure!(self.0 != 0, MPI_ERR_ARG, "the function is null");
        Ok(self)
    }

    fn is_some(self) -> bool {
        self.0 != 0
    }
}

macro_rules! function_types {
    ($($name:ident = $c:literal,)*) => {
        plain! { $($name(Function) = $c, |function| -> Function { function.0 })* }
    };
}

function_types! {
    AnyFunction = "void (*@)(void)",
    UserFunction = "MPI_User_function *",
    LargeUserFunction = "MPI_User_function_c *",
    CommCopy = "MPI_Comm_copy_attr_function *",
    CommDelete = "MPI_Comm_delete_attr_function *",
    TypeCopy = "MPI_Type_copy_attr_function *",
    TypeDelete = "MPI_Type_delete_attr_function *",
    WinCopy = "MPI_Win_copy_attr_function *",
    WinDelete = "MPI_Win_delete_attr_function *",
    CommHandler = "MPI_Comm_errhandler_function *",
    WinHandler = "MPI_Win_errhandler_function *",
    FileHandler = "MPI_File_errhandler_function *",
    SessionHandler = "MPI_Session_errhandler_function *",
    QueryFunction = "MPI_Grequest_query_function *",
    FreeFunction = "MPI_Grequest_free_function *",
    CancelFunction = "MPI_Grequest_cancel_function *",
    Conversion = "MPI_Datarep_conversion_function *",
    LargeConversion = "MPI_Datarep_conversion_function_c *",
    ExtentFunction = "MPI_Datarep_extent_function *",
}

/// The arguments say what type the function has.
macro_rules! call {
    ($function:expr, $($argument:expr),* $(=> $result:ty)?) => {{
        // SAFETY: the program gave the function for this use, and every pointer outlives the call.
        let function = unsafe {
            std::mem::transmute::<usize, extern "C" fn($(call!(@infer $argument)),*) $(-> $result)?>($function.0)
        };
        function($($argument),*)
    }};
    (@infer $argument:expr) => { _ };
}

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
    /// Under the lock, since it only frees memory.
    fn drop(&mut self) {
        if self.destructor.is_some() {
            call!(self.destructor, self.state);
        }
    }
}

pub enum Manner {
    Plain,
    LargeCount,
    Closure(Closure),
}

pub struct UserOperation {
    function: Function,
    manner: Manner,
    /// Through which C++ has it called.
    pub proxy: Cell<Function>,
}

impl UserOperation {
    pub fn new(function: Function, manner: Manner) -> Result<Self> {
        Ok(Self { function: function.required()?, manner, proxy: Cell::default() })
    }

    /// Each array's displacement 0 lies `origin` bytes into it.
    pub fn call(
        &self,
        mpi: Mpi,
        arrays: [&mut [u8]; 2],
        origin: i64,
        count: usize,
        datatype: Handle<Datatype>,
    ) {
        let [input, output] =
            arrays.map(|array| array.as_mut_ptr().wrapping_offset(origin as isize));
        let (function, proxy) = (self.function, self.proxy.get());
        let (mut short, mut long, mut handle) = (count as i32, count as i64, datatype);
        match &self.manner {
            _ if proxy.is_some() => {
                outside(mpi, || call!(proxy, input, output, short, handle, function))
            }
            Manner::Plain => {
                outside(mpi, || call!(function, input, output, &raw mut short, &raw mut handle))
            }
            Manner::LargeCount => {
                outside(mpi, || call!(function, input, output, &raw mut long, &raw mut handle))
            }
            Manner::Closure(closure) => {
                outside(mpi, || call!(function, input, output, long, handle, closure.state))
            }
        }
    }
}

pub struct UserHandler {
    function: Function,
    closure: Option<Closure>,
    /// Through which C++ has it called.
    pub proxy: Cell<Function>,
}

impl UserHandler {
    pub fn new(function: Function, closure: Option<Closure>) -> Result<Self> {
        Ok(Self { function: function.required()?, closure, proxy: Cell::default() })
    }

    /// A handle narrower than `handle` lies in its first bytes.
    pub fn call(&self, mpi: Mpi, owner: &str, mut handle: i64, mut code: i32) {
        let (function, proxy) = (self.function, self.proxy.get());
        let kind = ["MPI_Comm", "MPI_File", "MPI_Win"]
            .iter()
            .position(|known| *known == owner)
            .unwrap_or(0) as i32;
        match &self.closure {
            _ if proxy.is_some() => {
                outside(mpi, || call!(proxy, kind, &raw mut handle, &raw mut code, function))
            }
            Some(closure) => outside(mpi, || call!(function, handle, code, closure.state)),
            None => outside(mpi, || call!(function, &raw mut handle, &raw mut code, 0usize)),
        }
    }
}

pub struct KeyFunctions {
    copy: Function,
    delete: Function,
    state: i64,
    /// Through which another language has the two called.
    pub proxies: Cell<Option<[Function; 2]>>,
}

impl KeyFunctions {
    pub fn new(copy: Function, delete: Function, state: i64) -> Self {
        Self { copy, delete, state, proxies: None.into() }
    }

    pub fn has_proxies(&self) -> bool {
        self.proxies.get().is_some()
    }

    /// Returns its code, and the copy if it wants one.
    pub fn copy(
        &self,
        mpi: Mpi,
        owner: i32,
        key: i32,
        value: i64,
        kind: i32,
    ) -> (i32, Option<i64>) {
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
        (code, (flag != 0).then_some(copied))
    }

    pub fn delete(&self, mpi: Mpi, owner: i32, key: i32, value: i64, kind: i32) -> i32 {
        let (function, state) = (self.delete, self.state);
        match self.proxies.get() {
            _ if !function.is_some() => MPI_SUCCESS,
            Some([_, proxy]) => {
                outside(mpi, || call!(proxy, function, owner, key, kind, value, state => i32))
            }
            None => outside(mpi, || call!(function, owner, key, value, state => i32)),
        }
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

/// Those of a generalized request. Fortran's take everything by reference, their result too.
pub struct RequestFunctions {
    functions: [Function; 3],
    state: i64,
    pub is_fortran: Cell<bool>,
}

impl RequestFunctions {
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

    pub fn query(&self, mpi: Mpi, status: &mut Status) -> i32 {
        let status = std::ptr::from_mut(status) as usize;
        self.call(mpi, self.functions[0], status, Some(status))
    }

    pub fn free(&self, mpi: Mpi) -> i32 {
        self.call(mpi, self.functions[1], 0, None)
    }

    pub fn cancel(&self, mpi: Mpi, is_complete: bool) -> i32 {
        let mut logical = i32::from(is_complete);
        self.call(mpi, self.functions[2], is_complete.into(), Some(&raw mut logical as usize))
    }
}

/// Those of a data representation.
pub struct Conversions {
    /// To read, to write, and to tell an extent.
    functions: [Function; 3],
    state: i64,
}

impl Conversions {
    pub fn new(functions: [Function; 3], state: i64) -> Result<Self> {
        functions[2].required().map(|_| Self { functions, state })
    }

    pub fn converts(&self, writes: bool) -> bool {
        self.functions[usize::from(writes)].is_some()
    }

    /// A function that takes the count as an `int` finds it in the same register.
    pub fn convert(
        &self,
        mpi: Mpi,
        writes: bool,
        (base, datatype): (Address, Handle<Datatype>),
        items: usize,
        stored: &mut [u8],
    ) -> i32 {
        let function = self.functions[usize::from(writes)];
        outside(
            mpi,
            || call!(function, base, datatype, items, stored.as_mut_ptr(), 0i64, self.state => i32),
        )
    }

    pub fn extent(&self, mpi: Mpi, datatype: Handle<Datatype>, extent: &mut i64) -> i32 {
        outside(
            mpi,
            || call!(self.functions[2], datatype, std::ptr::from_mut(extent), self.state => i32),
        )
    }
}
