//! Calling the program's own functions. Those whose manner differs between faces are called there.
//! The lock is let go meanwhile, so that they may call MPI.

use super::arguments::{Argument, Spelled, plain};
use super::face::{self, Handle, MPI_SUCCESS};
use crate::abi::function::{Function, call};
use crate::mpi::file::representation::Conversions;
use crate::mpi::runtime::outside;
use crate::mpi::{Datatype, Id, Mpi, Result};
use crate::sys::loaded;
use crate::sys::memory::Address;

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

/// The functions of a data representation.
pub struct UserConversions {
    /// To read, to write, and to tell an extent.
    functions: [Function; 3],
    state: i64,
}

impl UserConversions {
    pub fn new(functions: [Function; 3], state: i64) -> Result<Self> {
        // Fortran cannot give a null function, and gives this one.
        let null = face::IS_FORTRAN.then(|| loaded::address_of(c"mpi_conversion_fn_null_"));
        let functions = functions.map(|one| if Some(one.0) == null { Function(0) } else { one });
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
        let (stored, position, state, mut code) = (stored.as_mut_ptr(), 0i64, self.state, 0);
        outside(mpi, || match face::IS_FORTRAN {
            false => code = call!(function, base, datatype, items, stored, position, state => i32),
            true => {
                call!(function, base, &datatype, &items, stored, &position, &state, &raw mut code)
            }
        });
        check_conversion(code)
    }

    fn extent(&self, mpi: Mpi, datatype: Id<Datatype>) -> Result<i64> {
        let (function, datatype, state) = (self.functions[2], Handle::of(datatype), self.state);
        let (mut extent, mut code) = (0i64, 0);
        outside(mpi, || match face::IS_FORTRAN {
            false => code = call!(function, datatype, &raw mut extent, state => i32),
            true => call!(function, &datatype, &raw mut extent, &state, &raw mut code),
        });
        check_conversion(code).map(|()| extent)
    }
}
