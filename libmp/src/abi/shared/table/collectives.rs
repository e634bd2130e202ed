use super::prelude::*;
use super::values::root_in;
use crate::mpi::collective::blocks::Blocks::{Even, Mixed, Varying};
use crate::mpi::collective::reducing::{Operands, Shares};
use crate::mpi::collective::{moving, neighbours};
use crate::mpi::operation::{self, Operation};

/// A line gives a plan, and the names of its blocking, nonblocking and persistent forms.
macro_rules! collectives {
    ($all:ident, $mpi:ident, $comm:ident: $(
        $blocking:ident $nonblocking:ident $persistent:ident $([$both:ident])? ($($parameter:ident: $type:ty),*) = $plan:expr;
    )*) => {$(
        functions! { $all, $mpi, Initialized:
            $blocking$([$both])?($($parameter: $type,)* $comm: Comm) = $plan?.run($mpi)?;
            $nonblocking$([$both])?($($parameter: $type,)* $comm: Comm, request: Out<Request>)
                = $plan?.start($mpi, &$comm) => request;
            $persistent$([$both])?($($parameter: $type,)* $comm: Comm, info: Hints, request: Out<Request>)
                = $plan?.persistent($mpi, $comm) => request;
        }
    )*};
}

pub fn list(all: &mut impl Listing) {
    collectives! { all, mpi, comm:
        MPI_Barrier MPI_Ibarrier MPI_Barrier_init() = moving::barrier(mpi, &comm);
        MPI_Bcast MPI_Ibcast MPI_Bcast_init[both](buf: Output, count: N, datatype: Type, root: i32)
            = moving::broadcast(mpi, Given(buf, count, datatype), root_in(&comm, root), &comm);
        MPI_Gather MPI_Igather MPI_Gather_init[both](
            sendbuf: Input, sendcount: N, sendtype: Type, recvbuf: Output, recvcount: N, recvtype: Type, root: i32
        ) = moving::rooted(
            mpi, false, Given(sendbuf, sendcount, sendtype), Even(Given(recvbuf, recvcount, recvtype)), root_in(&comm, root), &comm
        );
        MPI_Gatherv MPI_Igatherv MPI_Gatherv_init[both](
            sendbuf: Input, sendcount: N, sendtype: Type,
            recvbuf: Output, recvcounts: Const<N>, displs: Const<D>, recvtype: Type, root: i32
        ) = moving::rooted(
            mpi, false, Given(sendbuf, sendcount, sendtype), Varying(recvbuf, recvcounts, displs, recvtype), root_in(&comm, root), &comm
        );
        MPI_Scatter MPI_Iscatter MPI_Scatter_init[both](
            sendbuf: Input, sendcount: N, sendtype: Type, recvbuf: Output, recvcount: N, recvtype: Type, root: i32
        ) = moving::rooted(
            mpi, true, Given(recvbuf, recvcount, recvtype), Even(Given(sendbuf, sendcount, sendtype)), root_in(&comm, root), &comm
        );
        MPI_Scatterv MPI_Iscatterv MPI_Scatterv_init[both](
            sendbuf: Input, sendcounts: Const<N>, displs: Const<D>, sendtype: Type,
            recvbuf: Output, recvcount: N, recvtype: Type, root: i32
        ) = moving::rooted(
            mpi, true, Given(recvbuf, recvcount, recvtype), Varying(sendbuf, sendcounts, displs, sendtype), root_in(&comm, root), &comm
        );

        MPI_Reduce MPI_Ireduce MPI_Reduce_init[both](
            send: Input, receive: Output, count: N, datatype: Type, operation: Op, root: i32
        ) = Operands { send, receive, datatype, operation }.reduce(mpi, count, root_in(&comm, root), &comm);
        MPI_Allreduce MPI_Iallreduce MPI_Allreduce_init[both](
            send: Input, receive: Output, count: N, datatype: Type, operation: Op
        ) = Operands { send, receive, datatype, operation }.all_reduce(mpi, count, &comm);
        MPI_Reduce_scatter MPI_Ireduce_scatter MPI_Reduce_scatter_init[both](
            send: Input, receive: Output, counts: Const<N>, datatype: Type, operation: Op
        ) = Operands { send, receive, datatype, operation }.reduce_scatter(mpi, Shares::Varying(counts), &comm);
        MPI_Reduce_scatter_block MPI_Ireduce_scatter_block MPI_Reduce_scatter_block_init[both](
            send: Input, receive: Output, count: N, datatype: Type, operation: Op
        ) = Operands { send, receive, datatype, operation }.reduce_scatter(mpi, Shares::Even(count), &comm);
        MPI_Scan MPI_Iscan MPI_Scan_init[both](send: Input, receive: Output, count: N, datatype: Type, operation: Op)
            = Operands { send, receive, datatype, operation }.scan(mpi, true, count, &comm);
        MPI_Exscan MPI_Iexscan MPI_Exscan_init[both](send: Input, receive: Output, count: N, datatype: Type, operation: Op)
            = Operands { send, receive, datatype, operation }.scan(mpi, false, count, &comm);
    }

    /// Among all ranks or among neighbours, with the type of the displacements of the `w` form.
    macro_rules! exchanges {
        ($module:ident, $bytes:ty: $($gather:ident)*, $($gatherv:ident)*, $($even:ident)*, $($varying:ident)*, $($mixed:ident)*) => {
            collectives! { all, mpi, comm:
                $($gather)*[both](sendbuf: Input, sendcount: N, sendtype: Type, recvbuf: Output, recvcount: N, recvtype: Type)
                    = $module::all_gather(
                        mpi, Given(sendbuf, sendcount, sendtype), Even(Given(recvbuf, recvcount, recvtype)), &comm
                    );
                $($gatherv)*[both](
                    sendbuf: Input, sendcount: N, sendtype: Type,
                    recvbuf: Output, recvcounts: Const<N>, displs: Const<D>, recvtype: Type
                ) = $module::all_gather(
                    mpi, Given(sendbuf, sendcount, sendtype), Varying(recvbuf, recvcounts, displs, recvtype), &comm
                );
                $($even)*[both](sendbuf: Input, sendcount: N, sendtype: Type, recvbuf: Output, recvcount: N, recvtype: Type)
                    = $module::all_to_all(
                        mpi, Even(Given(sendbuf, sendcount, sendtype)), Even(Given(recvbuf, recvcount, recvtype)), &comm
                    );
                $($varying)*[both](
                    sendbuf: Input, sendcounts: Const<N>, sdispls: Const<D>, sendtype: Type,
                    recvbuf: Output, recvcounts: Const<N>, rdispls: Const<D>, recvtype: Type
                ) = $module::all_to_all(
                    mpi, Varying(sendbuf, sendcounts, sdispls, sendtype), Varying(recvbuf, recvcounts, rdispls, recvtype), &comm
                );
                $($mixed)*[both](
                    sendbuf: Input, sendcounts: Const<N>, sdispls: Const<$bytes>, sendtypes: Const<Type>,
                    recvbuf: Output, recvcounts: Const<N>, rdispls: Const<$bytes>, recvtypes: Const<Type>
                ) = $module::all_to_all(
                    mpi, Mixed(sendbuf, sendcounts, sdispls, &sendtypes), Mixed(recvbuf, recvcounts, rdispls, &recvtypes), &comm
                );
            }
        };
    }
    exchanges! { moving, D:
        MPI_Allgather MPI_Iallgather MPI_Allgather_init,
        MPI_Allgatherv MPI_Iallgatherv MPI_Allgatherv_init,
        MPI_Alltoall MPI_Ialltoall MPI_Alltoall_init,
        MPI_Alltoallv MPI_Ialltoallv MPI_Alltoallv_init,
        MPI_Alltoallw MPI_Ialltoallw MPI_Alltoallw_init
    }
    exchanges! { neighbours, Aint:
        MPI_Neighbor_allgather MPI_Ineighbor_allgather MPI_Neighbor_allgather_init,
        MPI_Neighbor_allgatherv MPI_Ineighbor_allgatherv MPI_Neighbor_allgatherv_init,
        MPI_Neighbor_alltoall MPI_Ineighbor_alltoall MPI_Neighbor_alltoall_init,
        MPI_Neighbor_alltoallv MPI_Ineighbor_alltoallv MPI_Neighbor_alltoallv_init,
        MPI_Neighbor_alltoallw MPI_Ineighbor_alltoallw MPI_Neighbor_alltoallw_init
    }

    functions! { all, mpi, Initialized:
        MPI_Op_create(function: UserFunction, commute: i32, op: Out<Op>)
            = Operation::user(UserOperation::new(function, false)?, commute != 0) => op;
        MPI_Op_create_c(function: LargeUserFunction, commute: i32, op: Out<Op>)
            = Operation::user(UserOperation::new(function, true)?, commute != 0) => op;
        MPI_Op_free(op: InOut<Op>) = mpi.operations.free(op.id())? => op;
        MPI_Op_commutative(op: Valid<Operation>, commute: Out<i32>) = op.is_commutative() => commute;
        MPI_Reduce_local[both](inbuf: Input, inoutbuf: Output, count: N, datatype: Type, op: Valid<Operation>) = {
            let (input, output) = (Given(inbuf, count, datatype), Given(inoutbuf, count, datatype));
            operation::reduce_local(mpi, &input.check(mpi)?, &output.check(mpi)?, op)?
        };
    }
}
