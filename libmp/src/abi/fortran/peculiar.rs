//! The functions that take other arguments in Fortran than in C, and those that only Fortran has.

use super::table::datatypes::{hindexed, hvector, structure};
use super::table::environment::initialize;
use super::table::prelude::*;
use super::table::unsupported::{reject, unsupported};
use crate::mpi::attribute::{self, Form};
use crate::mpi::environment;

/// Defines the predefined functions of attribute keys, whose values have this type.
macro_rules! key_functions {
    ($all:ident: $($value:ty: $copy:ident $no_copy:ident $no_delete:ident;)*) => {$(
        unlocked! { $all:
            $copy(_owner: Lent, _key: Lent, _state: Lent, value: $value, copied: Out<$value>, flag: Out<i32>) -> i32 as "" = {
                copied.set(value);
                flag.set(1);
                MPI_SUCCESS
            };
            $no_copy(_owner: Lent, _key: Lent, _state: Lent, _value: Lent, _copied: Lent, flag: Out<i32>) -> i32 as "" = {
                flag.set(0);
                MPI_SUCCESS
            };
            $no_delete(_owner: Lent, _key: Lent, _value: Lent, _state: Lent) -> i32 as "" = MPI_SUCCESS;
        }
    )*};
}

/// `MPI_SIZEOF` is a generic name, with a subroutine for each type and number of dimensions.
macro_rules! sizes {
    ($all:ident, $shapes:tt: $($type:ident $bytes:literal)*) => {
        $(sizes!(@each $all $shapes $type $bytes);)*
    };
    (@each $all:ident [$($shape:ident)*] $type:ident $bytes:literal) => { pastey::paste! {
        $(entry_points!(stringify!([<mpi_sizeof_ $type _ $shape _>]), stringify!([<pmpi_sizeof_ $type _ $shape _>]));)*
        for name in [$(stringify!([<mpi_sizeof_ $type _ $shape>])),*] {
            $all.add(name, || tell_size::<$bytes> as *const () as usize, || None);
        }
    }};
}

extern "C" fn tell_size<const BYTES: i32>(_: usize, size: &mut i32, ierror: Option<&mut i32>) {
    *size = BYTES;
    ierror.into_iter().for_each(|ierror| *ierror = MPI_SUCCESS);
}

entry_points_in_fortran!(
    MPI_Alloc_mem_cptr,
    MPI_Win_allocate_cptr,
    MPI_Win_allocate_shared_cptr,
    MPI_Win_shared_query_cptr
);

pub fn list(all: &mut impl Listing) {
    key_functions! { all:
        Int: MPI_DUP_FN MPI_NULL_COPY_FN MPI_NULL_DELETE_FN;
        Aint: MPI_COMM_DUP_FN MPI_COMM_NULL_COPY_FN MPI_COMM_NULL_DELETE_FN;
        Aint: MPI_TYPE_DUP_FN MPI_TYPE_NULL_COPY_FN MPI_TYPE_NULL_DELETE_FN;
        Aint: MPI_WIN_DUP_FN MPI_WIN_NULL_COPY_FN MPI_WIN_NULL_DELETE_FN;
    }
    sizes! { all, [scalar r1 r2 r3 r4 r5 r6 r7 r8 r9 r10 r11 r12 r13 r14 r15]:
        int8 1 int16 2 int32 4 int64 8 real32 4 real64 8 real128 16 complex32 8 complex64 16 complex128 32
        logical 4 character 1
    }
    unlocked! { all:
        MPI_F_sync_reg(_buffer: Lent) -> () as "" = ();
    }
    undeclared! { all, reject =>
        MPI_CONVERSION_FN_NULL MPI_Session_set_info MPIX_Comm_ack_failed MPIX_Comm_agree MPIX_Comm_failure_ack
        MPIX_Comm_failure_get_acked MPIX_Comm_get_failed MPIX_Comm_iagree MPIX_Comm_is_revoked MPIX_Comm_revoke
        MPIX_Comm_shrink
    }

    // The table has the entry points of the rest. These lines are found before its own.
    macro_rules! export {
        ($($definition:tt)*) => { define_in_fortran!($($definition)*) };
    }
    unlocked! { all:
        MPI_Pcontrol(_level: Lent) -> () as "" = ();
    }
    functions! { all, mpi, Always:
        MPI_Init() = initialize(mpi, MPI_THREAD_SINGLE).map(drop)?;
        MPI_Init_thread(required: i32, provided: Out<i32>) = initialize(mpi, required)? => provided;
        MPI_Info_create_env(info: New<Info>) = environment::description(mpi, environment::thread_level()) => info;
        // Programs subtract these, so the low bits serve.
        MPI_Address(location: Input, address: Out<i32>) = location.value() as i32 => address;
    }
    functions! { all, mpi, Initialized:
        // The first argument may be too small for an address.
        MPI_Buffer_detach(buffer: Lent, size: Out<Int>) = mpi.send_buffer.detach(mpi).1 => size;

        // MPI 1 has plain integers where later versions have addresses.
        MPI_Keyval_create(copy_fn: CommCopy, delete_fn: CommDelete, keyval: Out<Keyval>, state: Int) = {
            let mut functions = UserKey::new::<Communicator>(copy_fn, delete_fn, state);
            functions.is_narrow = true;
            mpi.keys.create::<Communicator>(functions)?
        } => keyval;
        MPI_Attr_put(comm: Comm, keyval: Keyval, value: Int) = attribute::set(mpi, &comm, keyval, value, Form::Integer)?;
        MPI_Attr_get(comm: Comm, keyval: Keyval, value: Out<i32>, flag: Out<i32>)
            = attribute::get(mpi, &comm, keyval, Form::Integer)?.map(|found| value.set(found as i32)).is_some() => flag;
        MPI_Type_hvector(count: Int, length: Int, stride: Int, oldtype: Valid<Datatype>, newtype: New<Datatype>)
            = hvector(false, [count, length, stride], oldtype)? => newtype;
        MPI_Type_hindexed(count: Int, lengths: List<Int>, displs: List<Int>, oldtype: Valid<Datatype>, newtype: New<Datatype>)
            = hindexed(false, count, [lengths, displs], oldtype)? => newtype;
        MPI_Type_struct(count: Int, lengths: List<Int>, displs: List<Int>, types: List<Type>, newtype: New<Datatype>)
            = structure(mpi, false, count, [lengths, displs], types)? => newtype;
        MPI_Type_extent(datatype: Valid<Datatype>, extent: Out<Int>) = datatype.layout.extent() => extent;
        MPI_Type_lb(datatype: Valid<Datatype>, lb: Out<Int>) = datatype.layout.bounds.start => lb;
        MPI_Type_ub(datatype: Valid<Datatype>, ub: Out<Int>) = datatype.layout.bounds.end => ub;
    }
}
