use std::rc::Rc;

use super::prelude::*;
use crate::mpi::communicator::group;
use crate::mpi::file::access::{At, Direction};
use crate::mpi::file::mode::{Flag, Mode};
use crate::mpi::file::{self, File, Whence, representation};

type Fh = Valid<File>;

const FLAGS: [(i32, Flag); 9] = [
    (MPI_MODE_CREATE, Flag::Create),
    (MPI_MODE_RDONLY, Flag::ReadOnly),
    (MPI_MODE_WRONLY, Flag::WriteOnly),
    (MPI_MODE_RDWR, Flag::ReadWrite),
    (MPI_MODE_DELETE_ON_CLOSE, Flag::DeleteOnClose),
    (MPI_MODE_UNIQUE_OPEN, Flag::UniqueOpen),
    (MPI_MODE_EXCL, Flag::Exclusive),
    (MPI_MODE_APPEND, Flag::Append),
    (MPI_MODE_SEQUENTIAL, Flag::Sequential),
];

fn mode(bits: i32) -> Option<Mode> {
    let mode = Mode::of(FLAGS.iter().filter(|(bit, _)| bits & bit != 0).map(|(_, flag)| *flag));
    (mode_bits(mode) == bits).then_some(mode)
}

fn mode_bits(mode: Mode) -> i32 {
    FLAGS.iter().filter(|(_, flag)| mode.has(*flag)).map(|(bit, _)| bit).sum()
}

fn origin(whence: i32) -> Option<Whence> {
    match whence {
        MPI_SEEK_SET => Some(Whence::Start),
        MPI_SEEK_CUR => Some(Whence::Current),
        MPI_SEEK_END => Some(Whence::End),
        _ => None,
    }
}

/// Registers a data representation, and raises any error on `MPI_FILE_NULL`.
fn register(mpi: Mpi, name: Vec<u8>, conversions: Result<UserConversions>) -> Result {
    let most = MPI_MAX_DATAREP_STRING as usize - 1;
    let registered = conversions.and_then(|conversions| {
        let fits = (1..=most).contains(&name.len());
        ensure!(fits, Argument, "the name must have 1 to {most} characters");
        representation::register(mpi, name, Rc::new(conversions))
    });
    registered.map_err(|error| error.blaming(file::blame_null(mpi)))
}

/// A line gives a direction and a place, and the names of its forms.
macro_rules! accesses {
    ($all:ident: $($direction:ident, $buffer:ty, $offset:tt $at:expr => $forms:tt;)*) => {$(
        accesses!(@forms $all $direction, $buffer, $offset $at, $forms);
    )*};
    (@forms $all:ident $direction:ident, $buffer:ty, $offset:tt $at:expr, [$($form:ident $name:ident $($end:ident)?),*]) => {$(
        accesses!(@$form $all $direction, $buffer, $offset $at, $name $($end)?);
    )*};
    (@blocking $($rest:tt)*) => { accesses!(@by access $($rest)*) };
    (@collective $($rest:tt)*) => { accesses!(@by access_together $($rest)*) };
    (@by $access:ident $all:ident $direction:ident, $buffer:ty, ($($offset:ident)?) $at:expr, $name:ident) => {
        functions! { $all, mpi, Initialized:
            $name[both](fh: Fh, $($offset: Offset,)? buf: $buffer, count: N, datatype: Type, status: Statuses)
                = fh.$access(mpi, Direction::$direction, $at, Given(buf, count, datatype))? => status;
        }
    };
    (@nonblocking $all:ident $direction:ident, $buffer:ty, ($($offset:ident)?) $at:expr, $name:ident) => {
        functions! { $all, mpi, Initialized:
            $name[both](fh: Fh, $($offset: Offset,)? buf: $buffer, count: N, datatype: Type, request: Out<Request>)
                = Active::done(mpi, fh.access(mpi, Direction::$direction, $at, Given(buf, count, datatype))?) => request;
        }
    };
    (@split $all:ident $direction:ident, $buffer:ty, ($($offset:ident)?) $at:expr, $begin:ident $end:ident) => {
        functions! { $all, mpi, Initialized:
            $begin[both](fh: Fh, $($offset: Offset,)? buf: $buffer, count: N, datatype: Type)
                = fh.begin_split(mpi, Direction::$direction, $at, Given(buf, count, datatype))?;
            $end(fh: Fh, buf: $buffer, status: Statuses) = fh.end_split()? => status;
        }
    };
}

pub fn list(all: &mut impl Listing) {
    accesses! { all:
        Read, Output, (offset) At::Offset(offset) => [
            blocking MPI_File_read_at, collective MPI_File_read_at_all,
            nonblocking MPI_File_iread_at, nonblocking MPI_File_iread_at_all,
            split MPI_File_read_at_all_begin MPI_File_read_at_all_end
        ];
        Write, Input, (offset) At::Offset(offset) => [
            blocking MPI_File_write_at, collective MPI_File_write_at_all,
            nonblocking MPI_File_iwrite_at, nonblocking MPI_File_iwrite_at_all,
            split MPI_File_write_at_all_begin MPI_File_write_at_all_end
        ];
        Read, Output, () At::Own => [
            blocking MPI_File_read, collective MPI_File_read_all,
            nonblocking MPI_File_iread, nonblocking MPI_File_iread_all,
            split MPI_File_read_all_begin MPI_File_read_all_end
        ];
        Write, Input, () At::Own => [
            blocking MPI_File_write, collective MPI_File_write_all,
            nonblocking MPI_File_iwrite, nonblocking MPI_File_iwrite_all,
            split MPI_File_write_all_begin MPI_File_write_all_end
        ];
        Read, Output, () At::Shared => [blocking MPI_File_read_shared, nonblocking MPI_File_iread_shared];
        Write, Input, () At::Shared => [blocking MPI_File_write_shared, nonblocking MPI_File_iwrite_shared];
        Read, Output, () At::Ordered => [
            collective MPI_File_read_ordered, split MPI_File_read_ordered_begin MPI_File_read_ordered_end
        ];
        Write, Input, () At::Ordered => [
            collective MPI_File_write_ordered, split MPI_File_write_ordered_begin MPI_File_write_ordered_end
        ];
    }
    functions! { all, mpi, Initialized:
        MPI_File_open(comm: Comm, name: Str, amode: i32, info: Hints, fh: New<File>) = {
            fh.set(Handle::of(Id::NULL));
            file::open(mpi, &comm, &name, mode(amode), hints(mpi, info)?).map_err(|error| error.blaming(file::blame_null(mpi)))?
        } => fh;
        MPI_File_close(fh: Freed<File>) = file::close(mpi, fh.id())? => fh;
        MPI_File_delete(name: Str, info: Hints) = file::delete(mpi, &name).map_err(|error| error.blaming(file::blame_null(mpi)))?;
        MPI_File_set_size(fh: Fh, size: Offset) = fh.resize(mpi, size, true)?;
        MPI_File_preallocate(fh: Fh, size: Offset) = fh.resize(mpi, size, false)?;
        MPI_File_get_size(fh: Fh, size: Out<Offset>) = fh.size(mpi)? => size;
        MPI_File_get_group(fh: Fh, group: New<group::Group>) = fh.comm.local.clone() => group;
        MPI_File_get_amode(fh: Fh, amode: Out<i32>) = mode_bits(fh.mode) => amode;
        MPI_File_set_info(fh: Fh, info: Hints) = fh.hints.add_all(hints(mpi, info)?);
        MPI_File_get_info(fh: Fh, info: New<Info>) = fh.hints.clone() => info;
        MPI_File_set_atomicity(fh: Fh, flag: i32) = fh.set_atomicity(mpi, flag != 0)?;
        MPI_File_get_atomicity(fh: Fh, flag: Out<i32>) = fh.is_atomic.get() => flag;
        MPI_File_sync(fh: Fh) = fh.sync()?;

        MPI_File_set_view(fh: Fh, disp: Offset, etype: Valid<Datatype>, filetype: Valid<Datatype>, datarep: Str, info: Hints)
            = fh.set_view(mpi, (disp, disp == MPI_DISPLACEMENT_CURRENT.into()), [etype, filetype], datarep)?;
        MPI_File_get_view(fh: Fh, disp: Out<Offset>, etype: New<Datatype>, filetype: New<Datatype>, datarep: Text) = {
            let view = fh.view();
            datarep.set(&view.representation_name, MPI_MAX_DATAREP_STRING as usize)?;
            let [elementary, tile] = view.types();
            (view.displacement, elementary, tile)
        } => (disp, etype, filetype);
        MPI_File_get_type_extent[both](fh: Fh, datatype: Valid<Datatype>, extent: Out<A>)
            = fh.view().representation.layout(&datatype)?.extent() => extent;
        MPI_Register_datarep(name: Str, read: Conversion, write: Conversion, extent: ExtentFunction, state: Opaque)
            = register(mpi, name, UserConversions::new([read, write, extent], state))?;
        MPI_Register_datarep_c(
            name: Str, read: LargeConversion, write: LargeConversion, extent: ExtentFunction, state: Opaque
        ) = register(mpi, name, UserConversions::new([read, write, extent], state))?;
        MPI_File_get_byte_offset(fh: Fh, offset: Offset, disp: Out<Offset>) = fh.view().byte_offset(offset)? => disp;
        MPI_File_seek(fh: Fh, offset: Offset, whence: i32) = fh.seek(offset, origin(whence))?;
        MPI_File_seek_shared(fh: Fh, offset: Offset, whence: i32) = fh.seek_shared(mpi, offset, origin(whence))?;
        MPI_File_get_position(fh: Fh, offset: Out<Offset>) = fh.position()? => offset;
        MPI_File_get_position_shared(fh: Fh, offset: Out<Offset>) = fh.advance_shared(mpi, 0) => offset;
    }
}
