//! The private functions and variables through which MPICH's Fortran and C++ libraries run, and its extensions.

use std::any::Any;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use super::table::prelude::*;
use super::table::unsupported::reject;
use super::user_functions::{Closure, FORMS};
use crate::mpi::attribute::{self, Form};
use crate::mpi::communicator::sessions::MpiSession;
use crate::mpi::environment::errhandler::{self, Errhandler as Handler};
use crate::mpi::file::File;
use crate::mpi::one_sided::Window;
use crate::mpi::operation::Operation;
use crate::mpi::request::generalized;
use crate::sys::loaded;

macro_rules! variables {
    ($($name:ident: $type:ty = $value:expr;)*) => {$(
        #[cfg_attr(cmde_exports, unsafe(no_mangle))]
        #[allow(dead_code, non_upper_case_globals)]
        static $name: $type = $value;
    )*};
}

// The Fortran library compares with these, and sets the first two.
variables! {
    MPI_F_STATUS_IGNORE: AtomicUsize = AtomicUsize::new(0);
    MPI_F_STATUSES_IGNORE: AtomicUsize = AtomicUsize::new(0);
    MPIR_F08_MPI_STATUS_IGNORE_OBJ: [AtomicI32; 5] = [const { AtomicI32::new(0) }; 5];
    MPIR_F08_MPI_STATUSES_IGNORE_OBJ: [AtomicI32; 5] = [const { AtomicI32::new(0) }; 5];
    MPI_F08_STATUS_IGNORE: Writable = Writable::new(MPIR_F08_MPI_STATUS_IGNORE_OBJ.as_ptr().cast_mut());
    MPI_F08_STATUSES_IGNORE: Writable = Writable::new(MPIR_F08_MPI_STATUSES_IGNORE_OBJ.as_ptr().cast_mut());
    MPI_T_PVAR_ALL_HANDLES: AtomicUsize = AtomicUsize::new(usize::MAX);
    MPIR_fortran_true: AtomicI32 = AtomicI32::new(1);
    MPIR_fortran_false: AtomicI32 = AtomicI32::new(0);
}

/// Programs compare with these, and never look at what they point to.
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
static MPI_UNWEIGHTED: &i32 = &UNWEIGHTED;
static UNWEIGHTED: i32 = 1;
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
static MPI_WEIGHTS_EMPTY: &i32 = &2;

pub fn is_unweighted(pointer: usize) -> bool {
    pointer == &raw const UNWEIGHTED as usize
}

/// `mpi_f08` passes copies of the two, which the C library must fill in.
pub fn tell_fortran_of_marks() {
    for (copy, value) in [
        (c"MPIR_C_MPI_UNWEIGHTED", MPI_UNWEIGHTED),
        (c"MPIR_C_MPI_WEIGHTS_EMPTY", MPI_WEIGHTS_EMPTY),
    ] {
        // SAFETY: a variable of that name is a pointer.
        unsafe { loaded::set_pointer(copy, std::ptr::from_ref(value).addr()) };
    }
}

type Writable = std::sync::atomic::AtomicPtr<AtomicI32>;

fn form(kind: i32) -> Form {
    FORMS.iter().find(|form| form.0 == kind).map_or(Form::Integer, |form| form.1)
}

/// The chapters keep callbacks as trait objects, and every one of them comes from this face.
fn own<T: Any>(callback: &dyn Any) -> &T {
    callback.downcast_ref().expect("a process has one face")
}

/// `kind` is the sort of value that the calling language has.
macro_rules! attributes {
    ($all:ident: $($kind:ty: $set:ident $get:ident;)*) => {$(
        functions! { $all, mpi, Initialized:
            $set(owner: Valid<$kind>, keyval: Keyval, value: Opaque, kind: i32) = attribute::set(mpi, &owner, keyval, value, form(kind))?;
            $get(owner: Valid<$kind>, keyval: i32, value: PointerOut, flag: Out<i32>, kind: i32)
                = attribute::get(mpi, &owner, face::key(keyval), face::key_form(keyval, form(kind)))?
                    .map(|found| value.set(Opaque(found))).is_some() => flag;
        }
    )*};
}

macro_rules! errhandlers {
    ($all:ident: $($kind:ty: $create:ident;)*) => {$(
        functions! { $all, mpi, Always:
            $create(function: AnyFunction, destructor: AnyFunction, state: Opaque, errhandler: New<Handler>) = {
                let mut handler = UserHandler::new::<$kind>(function)?;
                handler.closure = Some(Closure::new(destructor, state));
                errhandler::create::<$kind>(handler)
            } => errhandler;
        }
    )*};
}

pub fn list(all: &mut impl Listing) {
    attributes! { all:
        Communicator: MPII_Comm_set_attr MPII_Comm_get_attr;
        Datatype: MPII_Type_set_attr MPII_Type_get_attr;
        Window: MPII_Win_set_attr MPII_Win_get_attr;
    }
    errhandlers! { all:
        Communicator: MPIX_Comm_create_errhandler_x;
        Window: MPIX_Win_create_errhandler_x;
        File: MPIX_File_create_errhandler_x;
        MpiSession: MPIX_Session_create_errhandler_x;
    }
    functions! { all, mpi, Always:
        MPII_Keyval_set_proxy(keyval: Keyval, copy: AnyFunction, delete: AnyFunction) = if let Some(functions) = &mpi.keys.get(keyval)?.functions {
            own::<UserKey>(&**functions).proxies.set(Some([copy, delete]));
        };
        MPII_Grequest_set_lang_f77(request: Request)
            = own::<UserRequest>(&*generalized::get(mpi, request)?.1.functions).is_fortran.set(true);
        MPII_Op_set_cxx(op: Valid<Operation>, proxy: AnyFunction) = if let Operation::User { function, .. } = &**op {
            own::<UserOperation>(&**function).proxy.set(proxy);
        };
        MPII_Errhandler_set_cxx(errhandler: Errhandler, proxy: AnyFunction) = if let Handler::User(handler, _) = &**errhandler {
            own::<UserHandler>(&**handler).proxy.set(proxy);
        };
        MPIX_Op_create_x(function: AnyFunction, destructor: AnyFunction, commute: i32, state: Opaque, op: Out<Op>) = {
            let mut function = UserOperation::new(function, false)?;
            function.closure = Some(Closure::new(destructor, state));
            Operation::user(function, commute != 0)
        } => op;
    }
    // MPICH's extensions are exported only so that programs load.
    undeclared! { all, reject =>
        MPIX_Allreduce_enqueue MPIX_Allreduce_enqueue_c MPIX_Comm_agree MPIX_Comm_failure_ack
        MPIX_Comm_failure_get_acked MPIX_Comm_get_failed MPIX_Comm_get_stream MPIX_Comm_revoke
        MPIX_Comm_shrink MPIX_Comm_test_threadcomm MPIX_Delete_error_class MPIX_Delete_error_code
        MPIX_Delete_error_string MPIX_Info_set_hex MPIX_Irecv_enqueue MPIX_Irecv_enqueue_c
        MPIX_Isend_enqueue MPIX_Isend_enqueue_c MPIX_Recv_enqueue MPIX_Recv_enqueue_c
        MPIX_Request_is_complete MPIX_Send_enqueue MPIX_Send_enqueue_c MPIX_Start_progress_thread
        MPIX_Stop_progress_thread MPIX_Stream_comm_create MPIX_Stream_comm_create_multiplex
        MPIX_Stream_create MPIX_Stream_free MPIX_Stream_irecv MPIX_Stream_irecv_c MPIX_Stream_isend
        MPIX_Stream_isend_c MPIX_Stream_progress MPIX_Stream_recv MPIX_Stream_recv_c MPIX_Stream_send
        MPIX_Stream_send_c MPIX_Threadcomm_finish MPIX_Threadcomm_free MPIX_Threadcomm_init
        MPIX_Threadcomm_start MPIX_Wait_enqueue MPIX_Waitall_enqueue
    }
}
