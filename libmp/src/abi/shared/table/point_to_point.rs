use super::prelude::*;
use crate::mpi::communicator::sessions::MpiSession;
use crate::mpi::point_to_point::probes::{self, Message, Probe};
use crate::mpi::point_to_point::{Exchange, Mode, Receive, Send};
use crate::mpi::request::completion::{Asked, How};
use crate::mpi::request::status::{self, StatusOut};
use crate::mpi::request::{self, generalized};

/// The index of an array's first element, in the face's language.
const FIRST_INDEX: usize = IS_FORTRAN as usize;

fn or_undefined(place: Option<usize>) -> i32 {
    place.map_or(MPI_UNDEFINED, |place| place as i32)
}

fn index(place: Option<usize>) -> i32 {
    or_undefined(place.map(|place| place + FIRST_INDEX))
}

fn tell_any(which: Out<i32>, flag: Out<i32>) -> impl FnOnce(Option<usize>, bool) {
    move |place, is_complete| {
        which.set(index(place));
        flag.set(is_complete.into());
    }
}

macro_rules! sends {
    ($all:ident: $($mode:ident: $blocking:ident $nonblocking:ident $persistent:ident;)*) => {$(
        functions! { $all, mpi, Initialized:
            $blocking[both](buf: Input, count: N, datatype: Type, dest: Peer, tag: i32, comm: Comm)
                = Send::new(mpi, Mode::$mode, Given(buf, count, datatype), dest, tag, comm)?.run()?;
            $nonblocking[both](
                buf: Input, count: N, datatype: Type, dest: Peer, tag: i32, comm: Comm, request: Out<Request>
            ) = Send::new(mpi, Mode::$mode, Given(buf, count, datatype), dest, tag, comm)?.start()? => request;
            $persistent[both](
                buf: Input, count: N, datatype: Type, dest: Peer, tag: i32, comm: Comm, request: Out<Request>
            ) = Send::new(mpi, Mode::$mode, Given(buf, count, datatype), dest, tag, comm)?.persistent() => request;
        }
    )*};
}

/// The last parameter is the status or the request, which `$exchange` is ended with.
macro_rules! exchanges {
    ($all:ident: $($apart:ident $replacing:ident($last:ident: $type:ty) |$exchange:ident| $end:expr $(=> $place:expr)?;)*) => {$(
        functions! { $all, mpi, Initialized:
            $apart[both](
                sendbuf: Input, sendcount: N, sendtype: Type, dest: Peer, sendtag: i32,
                recvbuf: Output, recvcount: N, recvtype: Type, source: Sender, recvtag: WantedTag, comm: Comm, $last: $type
            ) = {
                let send = Send::new(mpi, Mode::Standard, Given(sendbuf, sendcount, sendtype), dest, sendtag, comm.clone())?;
                let receive = Receive::new(mpi, Given(recvbuf, recvcount, recvtype), source, recvtag, comm)?;
                let $exchange = Exchange { send, receive, replaces: sendbuf == recvbuf };
                $end
            } $(=> $place)?;
            $replacing[both](
                buf: Output, count: N, datatype: Type, dest: Peer, sendtag: i32, source: Sender, recvtag: WantedTag,
                comm: Comm, $last: $type
            ) = {
                let send = Send::new(mpi, Mode::Standard, Given(buf, count, datatype), dest, sendtag, comm.clone())?;
                let receive = Receive::new(mpi, Given(buf, count, datatype), source, recvtag, comm)?;
                let $exchange = Exchange { send, receive, replaces: true };
                $end
            } $(=> $place)?;
        }
    )*};
}

macro_rules! send_buffers {
    ($all:ident, $mpi:ident: $(($($owner:ident: $type:ty)?) $buffer:expr, $attach:ident $detach:ident $flush:ident $iflush:ident;)*) => {$(
        functions! { $all, $mpi, Initialized:
            $attach[both]($($owner: $type,)? buffer: Output, size: N) = $buffer.attach(buffer, size)?;
            $detach[both]($($owner: $type,)? buffer: PointerOut, size: Out<N>) = $buffer.detach($mpi) => (buffer, size);
            $flush($($owner: $type)?) = crate::mpi::point_to_point::buffered::flush($mpi);
            $iflush($($owner: $type,)? request: Out<Request>) = {
                crate::mpi::point_to_point::buffered::flush($mpi);
                Active::done($mpi, status::Status::EMPTY)
            } => request;
        }
    )*};
}

pub fn list(all: &mut impl Listing) {
    sends! { all:
        Standard: MPI_Send MPI_Isend MPI_Send_init;
        Standard: MPI_Rsend MPI_Irsend MPI_Rsend_init;
        Synchronous: MPI_Ssend MPI_Issend MPI_Ssend_init;
        Buffered: MPI_Bsend MPI_Ibsend MPI_Bsend_init;
    }
    exchanges! { all:
        MPI_Sendrecv MPI_Sendrecv_replace(status: Statuses) |exchange| exchange.run(status)?;
        MPI_Isendrecv MPI_Isendrecv_replace(request: Out<Request>) |exchange| exchange.start()? => request;
    }
    send_buffers! { all, mpi:
        () mpi.send_buffer, MPI_Buffer_attach MPI_Buffer_detach MPI_Buffer_flush MPI_Buffer_iflush;
        (comm: Comm) comm.send_buffer,
            MPI_Comm_attach_buffer MPI_Comm_detach_buffer MPI_Comm_flush_buffer MPI_Comm_iflush_buffer;
        (session: Valid<MpiSession>) session.send_buffer,
            MPI_Session_attach_buffer MPI_Session_detach_buffer MPI_Session_flush_buffer MPI_Session_iflush_buffer;
    }
    functions! { all, mpi, Initialized:
        MPI_Recv[both](buf: Output, count: N, datatype: Type, source: Sender, tag: WantedTag, comm: Comm, status: Statuses)
            = Receive::new(mpi, Given(buf, count, datatype), source, tag, comm)?.run(status)?;
        MPI_Irecv[both](
            buf: Output, count: N, datatype: Type, source: Sender, tag: WantedTag, comm: Comm, request: Out<Request>
        ) = Receive::new(mpi, Given(buf, count, datatype), source, tag, comm)?.start() => request;
        MPI_Recv_init[both](
            buf: Output, count: N, datatype: Type, source: Sender, tag: WantedTag, comm: Comm, request: Out<Request>
        ) = Receive::new(mpi, Given(buf, count, datatype), source, tag, comm)?.persistent() => request;

        MPI_Probe(source: Sender, tag: WantedTag, comm: Comm, status: Statuses)
            = Probe { source, tag, comm, blocking: true }.look(mpi, status).map(drop)?;
        MPI_Iprobe(source: Sender, tag: WantedTag, comm: Comm, flag: Out<i32>, status: Statuses)
            = Probe { source, tag, comm, blocking: false }.look(mpi, status)? => flag;
        MPI_Mprobe(source: Sender, tag: WantedTag, comm: Comm, message: New<Message>, status: Statuses)
            = Probe { source, tag, comm, blocking: true }.take(mpi, status)? => message;
        MPI_Improbe(source: Sender, tag: WantedTag, comm: Comm, flag: Out<i32>, message: New<Message>, status: Statuses) = {
            let taken = Probe { source, tag, comm, blocking: false }.take(mpi, status)?;
            (!taken.is_null(), taken)
        } => (flag, message);
        MPI_Mrecv[both](buf: Output, count: N, datatype: Type, message: InOut<Handle<Message>>, status: Statuses) = {
            status.check()?;
            status.report(probes::receive(mpi, Given(buf, count, datatype), message.list())?.finish(mpi))?
        };
        MPI_Imrecv[both](
            buf: Output, count: N, datatype: Type, message: InOut<Handle<Message>>, request: Out<Request>
        ) = probes::receive(mpi, Given(buf, count, datatype), message.list())? => request;

        MPI_Wait(request: InOut<Request>, status: Statuses)
            = Asked::new(mpi, How::Wait, 1, request.list())?.one(status, drop)?;
        MPI_Test(request: InOut<Request>, flag: Out<i32>, status: Statuses)
            = Asked::new(mpi, How::Test, 1, request.list())?.one(status, |done| flag.set(done.into()))?;
        MPI_Request_get_status(request: Request, flag: Out<i32>, status: Statuses)
            = List::with_one(Handle::of(request), |list| Asked::new(mpi, How::Peek, 1, list)?.one(status, |done| flag.set(done.into())))?;
        MPI_Waitall(count: Int, requests: List<Request>, statuses: Statuses)
            = Asked::new(mpi, How::Wait, count, requests)?.all(statuses, drop)?;
        MPI_Testall(count: Int, requests: List<Request>, flag: Out<i32>, statuses: Statuses)
            = Asked::new(mpi, How::Test, count, requests)?.all(statuses, |done| flag.set(done.into()))?;
        MPI_Request_get_status_all(count: Int, requests: Const<Request>, flag: Out<i32>, statuses: Statuses)
            = Asked::new(mpi, How::Peek, count, requests)?.all(statuses, |done| flag.set(done.into()))?;
        MPI_Waitany(count: Int, requests: List<Request>, which: Out<i32>, status: Statuses)
            = Asked::new(mpi, How::Wait, count, requests)?.any(status, |place, _| which.set(index(place)))?;
        MPI_Testany(count: Int, requests: List<Request>, which: Out<i32>, flag: Out<i32>, status: Statuses)
            = Asked::new(mpi, How::Test, count, requests)?.any(status, tell_any(which, flag))?;
        MPI_Request_get_status_any(count: Int, requests: Const<Request>, which: Out<i32>, flag: Out<i32>, status: Statuses)
            = Asked::new(mpi, How::Peek, count, requests)?.any(status, tell_any(which, flag))?;
        MPI_Waitsome(count: Int, requests: List<Request>, outcount: Out<i32>, indices: List<Int>, statuses: Statuses)
            = Asked::new(mpi, How::Wait, count, requests)?.some((indices, FIRST_INDEX), statuses, |done| outcount.set(or_undefined(done)))?;
        MPI_Testsome(count: Int, requests: List<Request>, outcount: Out<i32>, indices: List<Int>, statuses: Statuses)
            = Asked::new(mpi, How::Test, count, requests)?.some((indices, FIRST_INDEX), statuses, |done| outcount.set(or_undefined(done)))?;
        MPI_Request_get_status_some(
            count: Int, requests: Const<Request>, outcount: Out<i32>, indices: List<Int>, statuses: Statuses
        ) = Asked::new(mpi, How::Peek, count, requests)?.some((indices, FIRST_INDEX), statuses, |done| outcount.set(or_undefined(done)))?;
        MPI_Start(request: InOut<Request>) = request::start(mpi, 1, request.list())?;
        MPI_Startall(count: Int, requests: List<Request>) = request::start(mpi, count, requests)?;
        MPI_Cancel(request: InOut<Request>) = request::cancel(mpi, request.id())?;
        MPI_Request_free(request: InOut<Request>) = request::free(mpi, request.id())? => request;
        MPI_Grequest_start(
            query: QueryFunction, free: FreeFunction, cancel: CancelFunction, state: Lent, request: Out<Request>
        ) = generalized::start(mpi, UserRequest::new([query, free, cancel], state)) => request;
        MPI_Grequest_complete(request: Request) = generalized::complete(mpi, request)?;

        MPI_Get_count[both](status: In<Status>, datatype: Valid<Datatype>, count: Out<N>)
            = status::items(status.get().bytes(), &datatype) => count;
        MPI_Get_elements[both](status: In<Status>, datatype: Valid<Datatype>, count: Out<N>)
            = datatype.layout.elements_in(status.get().bytes() as usize) => count;
        MPI_Get_elements_x(status: In<Status>, datatype: Valid<Datatype>, count: Out<Count>)
            = datatype.layout.elements_in(status.get().bytes() as usize) => count;
        MPI_Status_set_elements[both](status: InOut<Status>, datatype: Valid<Datatype>, count: N)
            = status.get().with_count(status::bytes_of(&datatype, count)?, status.get().is_cancelled()) => status;
        MPI_Status_set_elements_x(status: InOut<Status>, datatype: Valid<Datatype>, count: Count)
            = status.get().with_count(status::bytes_of(&datatype, count)?, status.get().is_cancelled()) => status;
    }
    functions! { all, mpi, Always:
        MPI_Test_cancelled(status: In<Status>, flag: Out<i32>) = status.get().is_cancelled() => flag;
        MPI_Status_set_cancelled(status: InOut<Status>, flag: i32)
            = status.get().with_count(status.get().bytes(), flag != 0) => status;
        MPI_Status_get_source(status: In<Status>, source: Out<i32>) = status.get().source => source;
        MPI_Status_get_tag(status: In<Status>, tag: Out<i32>) = status.get().tag => tag;
        MPI_Status_get_error(status: In<Status>, error: Out<i32>) = status.get().error => error;
        MPI_Status_set_source(status: InOut<Status>, source: i32) = Status { source, ..status.get() } => status;
        MPI_Status_set_tag(status: InOut<Status>, tag: i32) = Status { tag, ..status.get() } => status;
        MPI_Status_set_error(status: InOut<Status>, error: i32) = Status { error, ..status.get() } => status;
    }
}
