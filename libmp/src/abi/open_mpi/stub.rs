//! `libmpi.so.40`. It is preloaded so that no RPATH brings the real one in, and it leaves the functions to
//! `libmpi.so.12`. It has the variables, by which a program that looks at a library tells Open MPI.

use core::ffi::{c_char, c_int, c_void};

/// Nothing in it is read here. Open MPI's C++ library writes to some.
#[repr(C, align(16))]
struct Object<const BYTES: usize>([u8; BYTES]);

macro_rules! variables {
    ($($name:ident: $type:ty,)*) => {$(
        #[cfg_attr(cmde_exports, unsafe(no_mangle))]
        #[allow(dead_code, non_upper_case_globals)]
        // SAFETY: all are made of integers.
        static mut $name: $type = unsafe { core::mem::zeroed() };
    )*};
}

macro_rules! objects {
    ($($kind:ident $bytes:literal { $($name:ident $symbol:ident $number:literal $id:expr,)* })*) => {
        variables! { $($($symbol: Object<$bytes>,)*)* }
    };
}

with_objects!(objects);

// The common blocks that are Fortran's marks. The loader warns if one is larger than a program's copy.
variables! {
    mpi_fortran_argv_null_: u8,
    mpi_fortran_argvs_null_: u8,
    mpi_fortran_bottom_: i32,
    mpi_fortran_errcodes_ignore_: i32,
    mpi_fortran_in_place_: i32,
    mpi_fortran_status_ignore_: i64,
    mpi_fortran_statuses_ignore_: i64,
    mpi_fortran_unweighted_: i32,
    mpi_fortran_weights_empty_: i32,
}

// The C++ library does not load without these.
variables! {
    ompi_errcode_intern_lastused: i32,
    ompi_errcodes_intern: Object<128>,
    ompi_registered_datareps: Object<64>,
}

/// The preloaded library has these names first, so they are reached only through this one's handle.
macro_rules! first_calls {
    ($($name:ident $profiled:ident($($parameter:ident: $type:ty),*);)*) => {
        unsafe extern "C" {
            fn cmde_choose_open_mpi();
            $(fn $profiled($($parameter: $type),*) -> c_int;)*
        }

        $(#[cfg_attr(cmde_exports, unsafe(no_mangle))]
        #[allow(dead_code, non_snake_case)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> c_int {
            // SAFETY: the arguments are the caller's.
            unsafe {
                cmde_choose_open_mpi();
                $profiled($($parameter),*)
            }
        })*
    };
}

first_calls! {
    MPI_Init PMPI_Init(argc: *mut c_int, argv: *mut c_void);
    MPI_Init_thread PMPI_Init_thread(argc: *mut c_int, argv: *mut c_void, required: c_int, provided: *mut c_int);
    MPI_Session_init PMPI_Session_init(info: *mut c_void, errhandler: *mut c_void, session: *mut c_void);
    MPI_T_init_thread PMPI_T_init_thread(required: c_int, provided: *mut c_int);
    MPI_Get_library_version PMPI_Get_library_version(version: *mut c_char, length: *mut c_int);
}
