use super::prelude::*;
use crate::mpi::Shared;
use crate::mpi::attribute::{self, Form};
use crate::mpi::communicator::group;
use crate::mpi::one_sided::access::{Change, Place, access, requested};
use crate::mpi::one_sided::epochs::Targets;
use crate::mpi::one_sided::{self, Flavor, Window};
use crate::sys::memory::Address;

/// Makes a window with its predefined attributes, and returns its base too.
fn create(
    mpi: Mpi,
    flavor: Flavor,
    memory @ (_, size, unit): (Address, i64, i64),
    hints: Info,
    parent: &Shared<Communicator>,
) -> Result<(Address, Shared<Window>)> {
    let window = one_sided::create(mpi, flavor, memory, hints, parent)?;
    for (key, value, form) in [
        (MPI_WIN_BASE, window.base.value(), Form::Pointer),
        (MPI_WIN_SIZE, size, Form::AddressSized),
        (MPI_WIN_DISP_UNIT, unit, Form::Integer),
        (MPI_WIN_CREATE_FLAVOR, flavor.number().into(), Form::Integer),
        (MPI_WIN_MODEL, MPI_WIN_UNIFIED.into(), Form::Integer),
    ] {
        attribute::fix(mpi, &window, face::key(key), value, form);
    }
    Ok((window.base, window))
}

fn check_assertion(assertion: i32, allowed: i32) -> Result {
    let applies = assertion & !allowed == 0;
    ensure!(applies, Assertion, "the assertion {assertion} does not apply to this call");
    Ok(())
}

/// Whether a lock must be asked for.
fn is_asked(assertion: i32) -> Result<bool> {
    check_assertion(assertion, MPI_MODE_NOCHECK).map(|()| assertion == 0)
}

/// A line gives an access, and the names of its plain form and of the one with a request.
macro_rules! accesses {
    ($all:ident, $mpi:ident, $win:ident: $($plain:ident $requested:ident($($parameter:ident: $type:ty),*) = $access:expr;)*) => {$(
        functions! { $all, $mpi, Initialized:
            $plain[both]($($parameter: $type,)* $win: Win) = drop($access?);
            $requested[both]($($parameter: $type,)* $win: Win, request: Out<Request>)
                = requested($mpi, &$win, $access?) => request;
        }
    )*};
}

pub fn list(all: &mut impl Listing) {
    accesses! { all, mpi, win:
        MPI_Put MPI_Rput(buf: Input, count: N, datatype: Type, rank: Peer, disp: Aint, target_count: N, target_type: Type)
            = access(mpi, &win, Place(rank, disp, target_count, target_type), Change::Replace(Given(buf, count, datatype)), None);
        MPI_Get MPI_Rget(buf: Output, count: N, datatype: Type, rank: Peer, disp: Aint, target_count: N, target_type: Type)
            = access(mpi, &win, Place(rank, disp, target_count, target_type), Change::None, Some(Given(buf, count, datatype)));
        MPI_Accumulate MPI_Raccumulate(
            buf: Input, count: N, datatype: Type, rank: Peer, disp: Aint, target_count: N, target_type: Type, op: Op
        ) = access(
            mpi, &win, Place(rank, disp, target_count, target_type), Change::Combine(Given(buf, count, datatype), op), None
        );
        MPI_Get_accumulate MPI_Rget_accumulate(
            buf: Input, count: N, datatype: Type, result: Output, result_count: N, result_type: Type,
            rank: Peer, disp: Aint, target_count: N, target_type: Type, op: Op
        ) = access(
            mpi, &win, Place(rank, disp, target_count, target_type), Change::Combine(Given(buf, count, datatype), op),
            Some(Given(result, result_count, result_type))
        );
    }
    functions! { all, mpi, Initialized:
        MPI_Fetch_and_op(buf: Input, result: Output, datatype: Type, rank: Peer, disp: Aint, op: Op, win: Win) = {
            let change = Change::Combine(Given(buf, 1, datatype), op);
            drop(access(mpi, &win, Place(rank, disp, 1, datatype), change, Some(Given(result, 1, datatype)))?)
        };
        MPI_Compare_and_swap(buf: Input, compared: Input, result: Output, datatype: Type, rank: Peer, disp: Aint, win: Win) = {
            let change = Change::SwapIfEqual { compared: Given(compared, 1, datatype), stored: Given(buf, 1, datatype) };
            drop(access(mpi, &win, Place(rank, disp, 1, datatype), change, Some(Given(result, 1, datatype)))?)
        };

        MPI_Win_create[both](base: Output, size: Aint, unit: D, info: Hints, comm: Comm, win: New<Window>)
            = create(mpi, Flavor::Create, (base, size, unit), hints(mpi, info)?, &comm)?.1 => win;
        MPI_Win_allocate[both](size: Aint, unit: D, info: Hints, comm: Comm, base: PointerOut, win: New<Window>)
            = create(mpi, Flavor::Allocate, (Address::NULL, size, unit), hints(mpi, info)?, &comm)?
            => (base, win);
        MPI_Win_allocate_shared[both](size: Aint, unit: D, info: Hints, comm: Comm, base: PointerOut, win: New<Window>)
            = create(mpi, Flavor::Shared, (Address::NULL, size, unit), hints(mpi, info)?, &comm)?
            => (base, win);
        MPI_Win_create_dynamic(info: Hints, comm: Comm, win: New<Window>)
            = create(mpi, Flavor::Dynamic, (Address::NULL, 0, 1), hints(mpi, info)?, &comm)?.1 => win;
        MPI_Win_shared_query[both](win: Win, rank: Peer, size: Out<Aint>, unit: Out<D>, base: PointerOut)
            = win.shared_part(rank)? => (size, unit, base);
        MPI_Win_attach(win: Win, base: Output, size: Aint) = win.attach(base, size)?;
        MPI_Win_detach(win: Win, base: Input) = win.detach(base)?;
        MPI_Win_free(win: Freed<Window>) = one_sided::free(mpi, win.id())? => win;
        MPI_Win_get_group(win: Win, group: New<group::Group>) = win.comm.local.clone() => group;
        MPI_Win_set_info(win: Win, info: Hints) = win.hints.add_all(hints(mpi, info)?);
        MPI_Win_get_info(win: Win, info: New<Info>) = win.hints.clone() => info;

        MPI_Win_fence(assertion: i32, win: Win) = {
            check_assertion(assertion, MPI_MODE_NOSTORE | MPI_MODE_NOPUT | MPI_MODE_NOPRECEDE | MPI_MODE_NOSUCCEED)?;
            win.fence(mpi, assertion & MPI_MODE_NOSUCCEED != 0)?
        };
        MPI_Win_post(group: Group, assertion: i32, win: Win) = {
            check_assertion(assertion, MPI_MODE_NOCHECK | MPI_MODE_NOSTORE | MPI_MODE_NOPUT)?;
            win.post(mpi, &group)?
        };
        MPI_Win_start(group: Group, assertion: i32, win: Win)
            = check_assertion(assertion, MPI_MODE_NOCHECK).and_then(|()| win.start(mpi, group))?;
        MPI_Win_complete(win: Win) = win.complete(mpi)?;
        MPI_Win_wait(win: Win) = win.end_exposure(mpi, true).map(drop)?;
        MPI_Win_test(win: Win, flag: Out<i32>) = win.end_exposure(mpi, false)? => flag;
        MPI_Win_lock(lock_type: i32, rank: Peer, assertion: i32, win: Win) = match lock_type {
            MPI_LOCK_EXCLUSIVE | MPI_LOCK_SHARED => win.lock(mpi, lock_type == MPI_LOCK_EXCLUSIVE, rank, is_asked(assertion))?,
            _ => fail!(LockType, "the lock must be MPI_LOCK_EXCLUSIVE or MPI_LOCK_SHARED"),
        };
        MPI_Win_lock_all(assertion: i32, win: Win) = win.lock_all(mpi, is_asked(assertion)?)?;
        MPI_Win_unlock(rank: Peer, win: Win) = win.unlock(mpi, Targets::One(rank))?;
        MPI_Win_unlock_all(win: Win) = win.unlock(mpi, Targets::All)?;
        MPI_Win_flush(rank: Peer, win: Win) = win.flush(mpi, Targets::One(rank), false)?;
        MPI_Win_flush_all(win: Win) = win.flush(mpi, Targets::All, false)?;
        MPI_Win_flush_local(rank: Peer, win: Win) = win.flush(mpi, Targets::One(rank), true)?;
        MPI_Win_flush_local_all(win: Win) = win.flush(mpi, Targets::All, true)?;
        MPI_Win_sync(win: Win) = win.sync(mpi);
    }
}
