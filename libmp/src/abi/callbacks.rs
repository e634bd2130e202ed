//! Calling the program's own functions. Those whose manner differs between faces are called there.
//! The lock is let go meanwhile, so that they may call MPI.

use super::arguments::{Argument, Spelled, plain};
use super::face::{Handle, MPI_SUCCESS};
use crate::mpi::file::representation::Conversions;
use crate::mpi::runtime::outside;
use crate::mpi::{Datatype, Id, Mpi, Result};
use crate::sys::memory::Address;

/// A function of the program's, or null. Only a C caller can make one, and so vouches for its type.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Function(pub(super) usize);

impl Function {
    pub fn required(self) -> Result<Self> {
        ensure!(self.0 != 0, Argument, "the function is null");
        Ok(self)
    }

    pub fn is_some(self) -> bool {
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
pub(super) use call;

/// The functions of a data representation.
pub struct UserConversions {
    /// To read, to write, and to tell an extent.
    functions: [Function; 3],
    state: i64,
}

impl UserConversions {
    pub fn new(functions: [Function; 3], state: i64) -> Result<Self> {
        functions[2].required().map(|_| Self { functions, state })
    }
}

fn check_conversion(code: i32) -> Result {
    ensure!(
        code == MPI_SUCCESS,
        Conversion,
        "a function of the data representation returned {code}"
    );
    Ok(())
}

impl Conversions for UserConversions {
    fn converts(&self, writes: bool) -> bool {
        self.functions[usize::from(writes)].is_some()
    }

    /// A function that takes the count as an `int` finds it in the same register.
    fn convert(
        &self,
        mpi: Mpi,
        writes: bool,
        (base, datatype): (Address, Id<Datatype>),
        items: usize,
        stored: &mut [u8],
    ) -> Result {
        let (function, datatype) = (self.functions[usize::from(writes)], Handle::of(datatype));
        let convert =
            || call!(function, base, datatype, items, stored.as_mut_ptr(), 0i64, self.state => i32);
        check_conversion(outside(mpi, convert))
    }

    fn extent(&self, mpi: Mpi, datatype: Id<Datatype>) -> Result<i64> {
        let (datatype, mut extent) = (Handle::of(datatype), 0i64);
        let code =
            outside(mpi, || call!(self.functions[2], datatype, &raw mut extent, self.state => i32));
        check_conversion(code).map(|()| extent)
    }
}
