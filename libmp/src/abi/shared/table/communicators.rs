use super::prelude::*;
use crate::mpi::attribute::{self, Form};
use crate::mpi::communicator::sessions::{self, MpiSession};
use crate::mpi::communicator::{self, founding, group};
use crate::mpi::one_sided::Window;

type NewComm = New<Communicator>;
type NewGroup = New<group::Group>;
type Session = Valid<MpiSession>;

/// How the face's language sets and reads attributes.
const FORM: Form = if IS_FORTRAN { Form::AddressSized } else { Form::Pointer };

fn translate(group: &group::Group, ranks: Vec<i64>, other: &group::Group) -> Result<Vec<i64>> {
    let translate = |rank: i64| match rank as i32 {
        MPI_PROC_NULL => Ok(rank),
        rank => {
            Ok(other.rank_of(group.member(rank)?).map_or(MPI_UNDEFINED.into(), |rank| rank as i64))
        }
    };
    ranks.into_iter().map(translate).collect()
}

fn is_by_memory(split_type: i32) -> Result<bool> {
    let is_known = split_type >= MPI_COMM_TYPE_SHARED || split_type == MPI_UNDEFINED;
    ensure!(is_known, Argument, "{split_type} is no type of split");
    Ok(SPLITS_BY_MEMORY.contains(&split_type))
}

macro_rules! attributes {
    ($all:ident: $($kind:ty, $copy:ty, $delete:ty: $create:ident $free:ident $set:ident $get:ident $remove:ident;)*) => {$(
        functions! { $all, mpi, Initialized:
            $create(copy_fn: $copy, delete_fn: $delete, keyval: Out<Keyval>, state: Opaque)
                = mpi.keys.create::<$kind>(UserKey::new::<$kind>(copy_fn, delete_fn, state))? => keyval;
            $free(keyval: InOut<Keyval>) = mpi.keys.free::<$kind>(keyval.get().take(mpi)?)? => keyval;
            $set(owner: Valid<$kind>, keyval: Keyval, value: Opaque) = attribute::set(mpi, &owner, keyval, value, FORM)?;
            $get(owner: Valid<$kind>, keyval: i32, value: PointerOut, flag: Out<i32>)
                = attribute::get(mpi, &owner, face::key(keyval), face::key_form(keyval, FORM))?
                    .map(|found| value.set(Opaque(found))).is_some() => flag;
            $remove(owner: Valid<$kind>, keyval: Keyval) = attribute::delete(mpi, &owner, keyval)?;
        }
    )*};
}

macro_rules! names {
    ($all:ident: $($kind:ty: $set:ident $get:ident;)*) => {$(
        functions! { $all, mpi, Initialized:
            $set(owner: Valid<$kind>, name: Str) = owner.set_name(&name[..name.len().min(MPI_MAX_OBJECT_NAME as usize - 1)]);
            $get(owner: Valid<$kind>, name: Text, length: Out<i32>)
                = name.set(&owner.name.borrow(), MPI_MAX_OBJECT_NAME as usize)? => length;
        }
    )*};
}

pub fn list(all: &mut impl Listing) {
    attributes! { all:
        Communicator, CommCopy, CommDelete:
            MPI_Comm_create_keyval MPI_Comm_free_keyval MPI_Comm_set_attr MPI_Comm_get_attr MPI_Comm_delete_attr;
        Communicator, CommCopy, CommDelete: MPI_Keyval_create MPI_Keyval_free MPI_Attr_put MPI_Attr_get MPI_Attr_delete;
        Datatype, TypeCopy, TypeDelete:
            MPI_Type_create_keyval MPI_Type_free_keyval MPI_Type_set_attr MPI_Type_get_attr MPI_Type_delete_attr;
        Window, WinCopy, WinDelete:
            MPI_Win_create_keyval MPI_Win_free_keyval MPI_Win_set_attr MPI_Win_get_attr MPI_Win_delete_attr;
    }
    names! { all:
        Communicator: MPI_Comm_set_name MPI_Comm_get_name;
        Datatype: MPI_Type_set_name MPI_Type_get_name;
        Window: MPI_Win_set_name MPI_Win_get_name;
    }
    functions! { all, mpi, Initialized:
        MPI_Group_size(group: Group, size: Out<i32>) = group.size() => size;
        MPI_Group_rank(group: Group, rank: Out<i32>) = group.rank_of(mpi.endpoint().engine.rank()) => rank;
        MPI_Group_translate_ranks(group: Group, n: Int, ranks: Const<Int>, other: Group, translated: List<Int>)
            = translated.write(translate(&group, ranks.read(checked(n)?)?, &other)?)?;
        MPI_Group_compare(group: Group, other: Group, result: Out<i32>) = group.compare(&other) => result;
        MPI_Group_union(group: Group, other: Group, made: NewGroup) = group::of(mpi, group.union(&other)) => made;
        MPI_Group_intersection(group: Group, other: Group, made: NewGroup)
            = group::of(mpi, group.filtered(&other, true)) => made;
        MPI_Group_difference(group: Group, other: Group, made: NewGroup)
            = group::of(mpi, group.filtered(&other, false)) => made;
        MPI_Group_incl(group: Group, n: Int, ranks: Const<Int>, made: NewGroup)
            = group::of(mpi, group.select(ranks.read(checked(n)?)?, true)?) => made;
        MPI_Group_excl(group: Group, n: Int, ranks: Const<Int>, made: NewGroup)
            = group::of(mpi, group.select(ranks.read(checked(n)?)?, false)?) => made;
        MPI_Group_range_incl(group: Group, n: Int, ranges: Ranges, made: NewGroup)
            = group::of(mpi, group.select(group.ranges(ranges.read(3 * checked(n)?)?)?, true)?) => made;
        MPI_Group_range_excl(group: Group, n: Int, ranges: Ranges, made: NewGroup)
            = group::of(mpi, group.select(group.ranges(ranges.read(3 * checked(n)?)?)?, false)?) => made;
        MPI_Group_free(group: Freed<group::Group>) = mpi.groups.free_any(group.id())? => group;

        MPI_Comm_size(comm: Comm, size: Out<i32>) = comm.size() => size;
        MPI_Comm_rank(comm: Comm, rank: Out<i32>) = comm.rank => rank;
        MPI_Comm_group(comm: Comm, group: NewGroup) = comm.local.clone() => group;
        MPI_Comm_compare(comm: Comm, other: Comm, result: Out<i32>) = comm.compare(&other) => result;
        MPI_Comm_test_inter(comm: Comm, flag: Out<i32>) = comm.remote.is_some() => flag;
        MPI_Comm_remote_size(comm: Comm, size: Out<i32>) = comm.remote()?.size() => size;
        MPI_Comm_remote_group(comm: Comm, group: NewGroup) = comm.remote()?.clone() => group;
        MPI_Comm_get_parent(parent: NewComm) = mpi.parent.get().unwrap_or(Id::NULL) => parent;
        MPI_Comm_set_info(comm: Comm, info: Hints) = comm.hints.add_all(hints(mpi, info)?);
        MPI_Comm_get_info(comm: Comm, info: New<Info>) = comm.hints.clone() => info;

        MPI_Comm_dup(comm: Comm, made: NewComm) = founding::duplicate(mpi, comm, None)? => made;
        MPI_Comm_dup_with_info(comm: Comm, info: Hints, made: NewComm)
            = founding::duplicate(mpi, comm, Some(&hints(mpi, info)?))? => made;
        MPI_Comm_idup(comm: Comm, made: NewComm, request: Out<Request>)
            = founding::start_duplicate(mpi, comm, None)? => (made, request);
        MPI_Comm_idup_with_info(comm: Comm, info: Hints, made: NewComm, request: Out<Request>)
            = founding::start_duplicate(mpi, comm, Some(&hints(mpi, info)?))? => (made, request);
        MPI_Comm_create(comm: Comm, group: Group, made: NewComm) = founding::create(mpi, &comm, &group)? => made;
        MPI_Comm_create_group(comm: Comm, group: Group, tag: i32, made: NewComm)
            = founding::create_among(mpi, &comm, group, tag)? => made;
        MPI_Comm_split(comm: Comm, color: Colour, key: i32, made: NewComm)
            = founding::split_by_colour(mpi, &comm, color, key)? => made;
        MPI_Comm_split_type(comm: Comm, split_type: i32, key: i32, info: Hints, made: NewComm)
            = founding::split_by_type(mpi, &comm, is_by_memory(split_type)?, key)? => made;
        MPI_Intercomm_create(
            comm: Comm, leader: i32, bridge: Handle<Communicator>, remote_leader: i32, tag: i32, made: NewComm
        ) = founding::join(mpi, &comm, leader, (bridge, remote_leader, tag))? => made;
        MPI_Intercomm_merge(comm: Comm, high: i32, made: NewComm) = founding::merge(mpi, &comm, high != 0)? => made;
        MPI_Comm_free(comm: Freed<Communicator>) = communicator::free(mpi, comm.id())? => comm;
        MPI_Comm_disconnect(comm: Freed<Communicator>)
            = communicator::free(mpi, comm.id()).inspect(|_| crate::mpi::progress::await_copies_within(mpi, 0))? => comm;

        MPI_Session_finalize(session: Freed<MpiSession>) = sessions::end(mpi, session.id())? => session;
        MPI_Session_get_info(session: Session, info: New<Info>) = crate::mpi::environment::description(mpi, session.thread_level) => info;
        MPI_Session_get_num_psets(session: Session, info: Hints, count: Out<i32>) = sessions::PROCESS_SETS.len() => count;
        MPI_Session_get_nth_pset(session: Session, info: Hints, n: i32, length: InOut<i32>, name: Text)
            = name.set_with_length(sessions::nth_set(n)?, length)?;
        MPI_Session_get_pset_info(session: Session, name: Str, info: New<Info>) = sessions::set_info(mpi, &name)? => info;
        MPI_Group_from_session_pset(session: Session, name: Str, group: NewGroup) = sessions::group_of(mpi, &name)? => group;
        MPI_Comm_create_from_group(group: Group, name: Str, info: Hints, errhandler: Errhandler, made: NewComm)
            = sessions::create(mpi, group, &name, errhandler)? => made;
        MPI_Intercomm_create_from_groups(
            local: Group, leader: i32, remote: Group, remote_leader: i32, name: Str, info: Hints,
            errhandler: Errhandler, made: NewComm
        ) = sessions::join(mpi, [local, remote], &name, errhandler)? => made;
    }
    functions! { all, mpi, Always:
        MPI_Session_init(info: Hints, errhandler: Errhandler, session: New<MpiSession>)
            = {
            super::environment::prepare(mpi);
            sessions::begin(mpi, hints(mpi, info)?, errhandler).inspect(|_| super::environment::fix_attributes(mpi))?
        } => session;
    }
}
