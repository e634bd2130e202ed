//! Every MPI function that works. Each line gives its `MPI_` and `PMPI_` exports and its prototype.

use super::arguments::*;
use super::{
    attributes, clocks, collectives, communicators, datatypes, environment, point_to_point,
    requests, runtime,
};
use crate::abi::{MPI_SUCCESS, Status};

/// Exports one function under both names. An alias made in assembly would not leave the library.
macro_rules! export {
    ($name:ident($($parameter:ident: $type:ty),*) -> $result:ty $body:block) => {
        const _: () = {
            #[cfg_attr(cmde_exports, unsafe(export_name = concat!("P", stringify!($name))))]
            extern "C" fn profiled($($parameter: $type),*) -> $result {
                shared($($parameter),*)
            }

            #[cfg_attr(cmde_exports, unsafe(export_name = stringify!($name)))]
            extern "C" fn plain($($parameter: $type),*) -> $result {
                shared($($parameter),*)
            }

            #[allow(clippy::too_many_arguments)]
            fn shared($($parameter: $type),*) -> $result $body
        };
    };
}
pub(super) use export;

/// `on` names the communicator whose error handler applies.
macro_rules! functions {
    ($($name:ident($($parameter:ident: $type:ty),*) $(on $comm:ident)? = $body:expr;)*) => {
        $(export!($name($($parameter: $type),*) -> i32 {
            match $body($($parameter),*) {
                Ok(()) => MPI_SUCCESS,
                Err(error) => runtime::raise(stringify!($name), None$(.or(Some($comm)))?, &error),
            }
        });)*

        /// Each function's name and its parameters in C.
        pub fn prototypes() -> Vec<(&'static str, Vec<String>)> {
            vec![$((stringify!($name), vec![$(format!("{} {}", <$type>::spelling(), stringify!($parameter))),*]),)*]
        }
    };
}

export!(MPI_Wtime() -> f64 { clocks::wtime() });
export!(MPI_Wtick() -> f64 { 1e-9 });

functions! {
    MPI_Init(argc: Out<i32>, argv: Argv) = environment::init;
    MPI_Init_thread(
        argc: Out<i32>, argv: Argv, required: i32, provided: Out<i32>
    ) = environment::init_thread;
    MPI_Query_thread(provided: Out<i32>) = environment::query_thread;
    MPI_Is_thread_main(flag: Out<i32>) = environment::is_thread_main;
    MPI_Initialized(flag: Out<i32>) = environment::initialized;
    MPI_Finalized(flag: Out<i32>) = environment::finalized;
    MPI_Finalize() = environment::finalize;
    MPI_Abort(comm: Comm, errorcode: i32) on comm = environment::abort;
    MPI_Get_version(version: Out<i32>, subversion: Out<i32>) = environment::get_version;
    MPI_Get_library_version(version: Text, resultlen: Out<i32>) = environment::get_library_version;
    MPI_Get_processor_name(name: Text, resultlen: Out<i32>) = environment::get_processor_name;
    MPI_Alloc_mem(size: Aint, info: Info, baseptr: PointerOut) = environment::alloc_mem;
    MPI_Free_mem(base: Opaque) = environment::free_mem;
    MPI_Error_class(errorcode: i32, errorclass: Out<i32>) = environment::error_class;
    MPI_Error_string(errorcode: i32, string: Text, resultlen: Out<i32>) = environment::error_string;

    MPI_Send(
        buf: Input, count: i32, datatype: Datatype, dest: i32, tag: i32, comm: Comm
    ) on comm = point_to_point::send::<false>;
    MPI_Rsend(
        buf: Input, count: i32, datatype: Datatype, dest: i32, tag: i32, comm: Comm
    ) on comm = point_to_point::send::<false>;
    MPI_Ssend(
        buf: Input, count: i32, datatype: Datatype, dest: i32, tag: i32, comm: Comm
    ) on comm = point_to_point::send::<true>;
    MPI_Isend(
        buf: Input, count: i32, datatype: Datatype, dest: i32, tag: i32, comm: Comm,
        request: Out<Request>
    ) on comm = point_to_point::isend::<false>;
    MPI_Irsend(
        buf: Input, count: i32, datatype: Datatype, dest: i32, tag: i32, comm: Comm,
        request: Out<Request>
    ) on comm = point_to_point::isend::<false>;
    MPI_Issend(
        buf: Input, count: i32, datatype: Datatype, dest: i32, tag: i32, comm: Comm,
        request: Out<Request>
    ) on comm = point_to_point::isend::<true>;
    MPI_Recv(
        buf: Output, count: i32, datatype: Datatype, source: i32, tag: i32, comm: Comm,
        status: Statuses
    ) on comm = point_to_point::recv;
    MPI_Irecv(
        buf: Output, count: i32, datatype: Datatype, source: i32, tag: i32, comm: Comm,
        request: Out<Request>
    ) on comm = point_to_point::irecv;
    MPI_Sendrecv(
        sendbuf: Input, sendcount: i32, sendtype: Datatype, dest: i32, sendtag: i32,
        recvbuf: Output, recvcount: i32, recvtype: Datatype, source: i32, recvtag: i32, comm: Comm,
        status: Statuses
    ) on comm = point_to_point::sendrecv;
    MPI_Sendrecv_replace(
        buf: Output, count: i32, datatype: Datatype, dest: i32, sendtag: i32, source: i32,
        recvtag: i32, comm: Comm, status: Statuses
    ) on comm = point_to_point::sendrecv_replace;
    MPI_Probe(source: i32, tag: i32, comm: Comm, status: Statuses) on comm = point_to_point::probe;
    MPI_Iprobe(
        source: i32, tag: i32, comm: Comm, flag: Out<i32>, status: Statuses
    ) on comm = point_to_point::iprobe;
    MPI_Mprobe(
        source: i32, tag: i32, comm: Comm, message: Out<Message>, status: Statuses
    ) on comm = point_to_point::mprobe;
    MPI_Improbe(
        source: i32, tag: i32, comm: Comm, flag: Out<i32>, message: Out<Message>, status: Statuses
    ) on comm = point_to_point::improbe;
    MPI_Mrecv(
        buf: Output, count: i32, datatype: Datatype, message: Out<Message>, status: Statuses
    ) = point_to_point::mrecv;
    MPI_Imrecv(
        buf: Output, count: i32, datatype: Datatype, message: Out<Message>, request: Out<Request>
    ) = point_to_point::imrecv;
    MPI_Get_count(
        status: In<Status>, datatype: Datatype, count: Out<i32>
    ) = point_to_point::get_count;

    MPI_Wait(request: Out<Request>, status: Statuses) = requests::wait;
    MPI_Waitall(count: i32, requests: Out<Request>, statuses: Statuses) = requests::waitall;
    MPI_Waitany(
        count: i32, requests: Out<Request>, which: Out<i32>, status: Statuses
    ) = requests::waitany;
    MPI_Waitsome(
        count: i32, requests: Out<Request>, outcount: Out<i32>, indices: Out<i32>,
        statuses: Statuses
    ) = requests::some::<true>;
    MPI_Test(request: Out<Request>, flag: Out<i32>, status: Statuses) = requests::test;
    MPI_Testall(
        count: i32, requests: Out<Request>, flag: Out<i32>, statuses: Statuses
    ) = requests::testall;
    MPI_Testany(
        count: i32, requests: Out<Request>, which: Out<i32>, flag: Out<i32>, status: Statuses
    ) = requests::testany;
    MPI_Testsome(
        count: i32, requests: Out<Request>, outcount: Out<i32>, indices: Out<i32>,
        statuses: Statuses
    ) = requests::some::<false>;
    MPI_Request_get_status(
        request: Request, flag: Out<i32>, status: Statuses
    ) = requests::get_status;
    MPI_Request_free(request: Out<Request>) = requests::free;
    MPI_Cancel(request: Out<Request>) = requests::cancel;
    MPI_Test_cancelled(status: In<Status>, flag: Out<i32>) = requests::test_cancelled;

    MPI_Barrier(comm: Comm) on comm = collectives::barrier;
    MPI_Bcast(
        buf: Output, count: i32, datatype: Datatype, root: i32, comm: Comm
    ) on comm = collectives::bcast;
    MPI_Gather(
        sendbuf: Input, sendcount: i32, sendtype: Datatype, recvbuf: Output, recvcount: i32,
        recvtype: Datatype, root: i32, comm: Comm
    ) on comm = collectives::gather;
    MPI_Gatherv(
        sendbuf: Input, sendcount: i32, sendtype: Datatype, recvbuf: Output, recvcounts: In<i32>,
        displs: In<i32>, recvtype: Datatype, root: i32, comm: Comm
    ) on comm = collectives::gatherv;
    MPI_Scatter(
        sendbuf: Input, sendcount: i32, sendtype: Datatype, recvbuf: Output, recvcount: i32,
        recvtype: Datatype, root: i32, comm: Comm
    ) on comm = collectives::scatter;
    MPI_Scatterv(
        sendbuf: Input, sendcounts: In<i32>, displs: In<i32>, sendtype: Datatype, recvbuf: Output,
        recvcount: i32, recvtype: Datatype, root: i32, comm: Comm
    ) on comm = collectives::scatterv;
    MPI_Allgather(
        sendbuf: Input, sendcount: i32, sendtype: Datatype, recvbuf: Output, recvcount: i32,
        recvtype: Datatype, comm: Comm
    ) on comm = collectives::allgather;
    MPI_Allgatherv(
        sendbuf: Input, sendcount: i32, sendtype: Datatype, recvbuf: Output, recvcounts: In<i32>,
        displs: In<i32>, recvtype: Datatype, comm: Comm
    ) on comm = collectives::allgatherv;
    MPI_Alltoall(
        sendbuf: Input, sendcount: i32, sendtype: Datatype, recvbuf: Output, recvcount: i32,
        recvtype: Datatype, comm: Comm
    ) on comm = collectives::alltoall;
    MPI_Alltoallv(
        sendbuf: Input, sendcounts: In<i32>, sdispls: In<i32>, sendtype: Datatype, recvbuf: Output,
        recvcounts: In<i32>, rdispls: In<i32>, recvtype: Datatype, comm: Comm
    ) on comm = collectives::alltoallv;
    MPI_Alltoallw(
        sendbuf: Input, sendcounts: In<i32>, sdispls: In<i32>, sendtypes: In<Datatype>,
        recvbuf: Output, recvcounts: In<i32>, rdispls: In<i32>, recvtypes: In<Datatype>, comm: Comm
    ) on comm = collectives::alltoallw;
    MPI_Reduce(
        sendbuf: Input, recvbuf: Output, count: i32, datatype: Datatype, op: Op, root: i32,
        comm: Comm
    ) on comm = collectives::reduce;
    MPI_Allreduce(
        sendbuf: Input, recvbuf: Output, count: i32, datatype: Datatype, op: Op, comm: Comm
    ) on comm = collectives::allreduce;
    MPI_Scan(
        sendbuf: Input, recvbuf: Output, count: i32, datatype: Datatype, op: Op, comm: Comm
    ) on comm = collectives::scan;
    MPI_Exscan(
        sendbuf: Input, recvbuf: Output, count: i32, datatype: Datatype, op: Op, comm: Comm
    ) on comm = collectives::exscan;
    MPI_Reduce_scatter(
        sendbuf: Input, recvbuf: Output, recvcounts: In<i32>, datatype: Datatype, op: Op, comm: Comm
    ) on comm = collectives::reduce_scatter;
    MPI_Reduce_scatter_block(
        sendbuf: Input, recvbuf: Output, count: i32, datatype: Datatype, op: Op, comm: Comm
    ) on comm = collectives::reduce_scatter_block;
    MPI_Reduce_local(
        inbuf: Input, inoutbuf: Output, count: i32, datatype: Datatype, op: Op
    ) = collectives::reduce_local;

    MPI_Comm_rank(comm: Comm, rank: Out<i32>) on comm = communicators::rank;
    MPI_Comm_size(comm: Comm, size: Out<i32>) on comm = communicators::size;
    MPI_Comm_test_inter(comm: Comm, flag: Out<i32>) on comm = communicators::test_inter;
    MPI_Topo_test(comm: Comm, topology: Out<i32>) on comm = communicators::topo_test;
    MPI_Comm_get_parent(parent: Out<Comm>) = communicators::get_parent;
    MPI_Comm_compare(comm: Comm, other: Comm, result: Out<i32>) on comm = communicators::compare;
    MPI_Comm_dup(comm: Comm, newcomm: Out<Comm>) on comm = communicators::dup;
    MPI_Comm_split(
        comm: Comm, color: i32, key: i32, newcomm: Out<Comm>
    ) on comm = communicators::split;
    MPI_Comm_split_type(
        comm: Comm, split_type: i32, key: i32, info: Info, newcomm: Out<Comm>
    ) on comm = communicators::split_type;
    MPI_Comm_free(freed: Out<Comm>) = communicators::free;
    MPI_Comm_set_errhandler(
        comm: Comm, errhandler: Errhandler
    ) on comm = communicators::set_errhandler;
    MPI_Comm_get_errhandler(
        comm: Comm, errhandler: Out<Errhandler>
    ) on comm = communicators::get_errhandler;
    MPI_Errhandler_free(errhandler: Out<Errhandler>) = communicators::errhandler_free;

    MPI_Comm_create_keyval(
        copy_fn: CopyCallback, delete_fn: DeleteCallback, keyval: Out<i32>, extra_state: Opaque
    ) = attributes::create_keyval;
    MPI_Comm_free_keyval(keyval: Out<i32>) = attributes::free_keyval;
    MPI_Comm_set_attr(comm: Comm, keyval: i32, value: Opaque) on comm = attributes::set;
    MPI_Comm_get_attr(
        comm: Comm, keyval: i32, value: PointerOut, flag: Out<i32>
    ) on comm = attributes::get;
    MPI_Comm_delete_attr(comm: Comm, keyval: i32) on comm = attributes::delete;

    MPI_Type_size(datatype: Datatype, size: Out<i32>) = datatypes::size;
    MPI_Type_size_x(datatype: Datatype, size: Out<Count>) = datatypes::size;
    MPI_Type_get_extent(datatype: Datatype, lb: Out<Aint>, extent: Out<Aint>) = datatypes::extent;
    MPI_Type_get_extent_x(
        datatype: Datatype, lb: Out<Count>, extent: Out<Count>
    ) = datatypes::extent;
    MPI_Type_get_true_extent(
        datatype: Datatype, lb: Out<Aint>, extent: Out<Aint>
    ) = datatypes::true_extent;
    MPI_Type_get_true_extent_x(
        datatype: Datatype, lb: Out<Count>, extent: Out<Count>
    ) = datatypes::true_extent;
    MPI_Type_get_envelope(
        datatype: Datatype, integers: Out<i32>, addresses: Out<i32>, datatypes: Out<i32>,
        combiner: Out<i32>
    ) = datatypes::envelope;
    MPI_Type_get_name(datatype: Datatype, name: Text, resultlen: Out<i32>) = datatypes::name;
}
