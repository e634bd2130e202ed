//! What other languages need: converting handles and statuses, and the private entry points and
//! variables through which MPICH's Fortran and C++ libraries run.

use std::any::Any;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use super::callbacks::{Closure, FORMS};
use crate::abi::table::prelude::*;
use crate::mpi::attribute::{self, Form};
use crate::mpi::communicator::sessions::MpiSession;
use crate::mpi::environment::errhandler::{self, Errhandler as Handler};
use crate::mpi::file::File;
use crate::mpi::one_sided::Window;
use crate::mpi::operation::Operation;
use crate::mpi::request::generalized;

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
    MPI_T_PVAR_ALL_HANDLES: AtomicUsize = AtomicUsize::new(0);
    MPIR_fortran_true: AtomicI32 = AtomicI32::new(1);
    MPIR_fortran_false: AtomicI32 = AtomicI32::new(0);
}

/// Programs compare with these, and never look at what they point to.
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
static MPI_UNWEIGHTED: &i32 = &UNWEIGHTED;
pub static UNWEIGHTED: i32 = 1;
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
static MPI_WEIGHTS_EMPTY: &i32 = &2;

/// `mpi_f08` passes copies of the two, which the C library must fill in.
pub fn tell_fortran_of_weights() {
    for (copy, value) in [
        (c"MPIR_C_MPI_UNWEIGHTED", MPI_UNWEIGHTED),
        (c"MPIR_C_MPI_WEIGHTS_EMPTY", MPI_WEIGHTS_EMPTY),
    ] {
        // SAFETY: the name ends in zero, and a variable of that name is a pointer.
        let copy =
            unsafe { libc::dlsym(libc::RTLD_DEFAULT, copy.as_ptr()).cast::<*const i32>().as_mut() };
        copy.into_iter().for_each(|copy| *copy = value);
    }
}

type Writable = std::sync::atomic::AtomicPtr<AtomicI32>;

fn fortran<T: Encoding>(handle: Handle<T>) -> i32 {
    Into::<i64>::into(handle.0) as i32
}

fn form(kind: i32) -> Form {
    FORMS.iter().find(|form| form.0 == kind).map_or(Form::Integer, |form| form.1)
}

/// The chapters keep callbacks as trait objects, and every one of them comes from this face.
fn own<T: Any>(callback: &dyn Any) -> &T {
    callback.downcast_ref().expect("a process has one face")
}

/// A handle is the same number in every language.
macro_rules! conversions {
    ($all:ident: $($kind:ty as $c:literal: $to_fortran:ident $to_c:ident;)*) => {$(
        unlocked! { $all:
            $to_fortran(handle: Handle<$kind>) -> i32 as "MPI_Fint" = fortran(handle);
            $to_c(handle: Fint) -> Handle<$kind> as $c = super::handle::Handle(handle.0.into());
        }
    )*};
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

pub fn list(all: &mut Vec<Prototype>) {
    conversions! { all:
        Communicator as "MPI_Comm": MPI_Comm_c2f MPI_Comm_f2c;
        Datatype as "MPI_Datatype": MPI_Type_c2f MPI_Type_f2c;
        crate::mpi::communicator::group::Group as "MPI_Group": MPI_Group_c2f MPI_Group_f2c;
        crate::mpi::request::Request as "MPI_Request": MPI_Request_c2f MPI_Request_f2c;
        crate::mpi::point_to_point::probes::Message as "MPI_Message": MPI_Message_c2f MPI_Message_f2c;
        Operation as "MPI_Op": MPI_Op_c2f MPI_Op_f2c;
        Info as "MPI_Info": MPI_Info_c2f MPI_Info_f2c;
        Handler as "MPI_Errhandler": MPI_Errhandler_c2f MPI_Errhandler_f2c;
        Window as "MPI_Win": MPI_Win_c2f MPI_Win_f2c;
        File as "MPI_File": MPI_File_c2f MPI_File_f2c;
        MpiSession as "MPI_Session": MPI_Session_c2f MPI_Session_f2c;
    }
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
        // A status has one layout in every language.
        MPI_Status_c2f(from: In<Status>, to: Out<Fint>) = to.as_status().set(from.get());
        MPI_Status_f2c(from: In<Fint>, to: Out<Status>) = to.set(from.as_status().get());
        MPI_Status_c2f08(from: In<Status>, to: Out<Status08>) = to.as_status().set(from.get());
        MPI_Status_f082c(from: In<Status08>, to: Out<Status>) = to.set(from.as_status().get());
        MPI_Status_f2f08(from: In<Fint>, to: Out<Status08>) = to.as_status().set(from.as_status().get());
        MPI_Status_f082f(from: In<Status08>, to: Out<Fint>) = to.as_status().set(from.as_status().get());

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
        MPIX_GPU_query_support(gpu: i32, is_supported: Out<i32>) = false => is_supported;

        // -1 says that this is not the standard ABI of MPI 5.
        MPI_Abi_get_version(major: Out<i32>, minor: Out<i32>) = (-1i32, -1i32) => (major, minor);
        MPI_Abi_get_info(info: New<Info>) = Id::NULL => info;
        MPI_Abi_get_fortran_info(info: New<Info>) = Id::NULL => info;
    }
    unlocked! { all:
        MPIX_Query_cuda_support() -> i32 as "int" = 0;
        MPIX_Query_hip_support() -> i32 as "int" = 0;
        MPIX_Query_ze_support() -> i32 as "int" = 0;
    }
}

// MPICH's extensions are exported only so that programs load.
undeclared! { crate::abi::table::unsupported::reject =>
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
