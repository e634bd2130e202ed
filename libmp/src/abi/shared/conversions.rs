//! Converting handles and statuses between C and Fortran.

use super::face::{from_fortran, to_fortran};
use super::table::prelude::*;
use crate::mpi::communicator::group;
use crate::mpi::communicator::sessions::MpiSession;
use crate::mpi::environment::errhandler;
use crate::mpi::file::File;
use crate::mpi::one_sided::Window;
use crate::mpi::operation::Operation;
use crate::mpi::point_to_point::probes::Message;
use crate::mpi::request;

macro_rules! conversions {
    ($all:ident: $($kind:ty as $c:literal: $to_fortran:ident $to_c:ident;)*) => {$(
        unlocked! { $all:
            $to_fortran(handle: Handle<$kind>) -> i32 as "MPI_Fint" = to_fortran(handle);
            $to_c(handle: Fint) -> Handle<$kind> as $c = from_fortran(handle.0);
        }
    )*};
}

pub fn list(all: &mut impl Listing) {
    conversions! { all:
        Communicator as "MPI_Comm": MPI_Comm_c2f MPI_Comm_f2c;
        Datatype as "MPI_Datatype": MPI_Type_c2f MPI_Type_f2c;
        group::Group as "MPI_Group": MPI_Group_c2f MPI_Group_f2c;
        request::Request as "MPI_Request": MPI_Request_c2f MPI_Request_f2c;
        Message as "MPI_Message": MPI_Message_c2f MPI_Message_f2c;
        Operation as "MPI_Op": MPI_Op_c2f MPI_Op_f2c;
        Info as "MPI_Info": MPI_Info_c2f MPI_Info_f2c;
        errhandler::Errhandler as "MPI_Errhandler": MPI_Errhandler_c2f MPI_Errhandler_f2c;
        Window as "MPI_Win": MPI_Win_c2f MPI_Win_f2c;
        File as "MPI_File": MPI_File_c2f MPI_File_f2c;
        MpiSession as "MPI_Session": MPI_Session_c2f MPI_Session_f2c;
    }
    // A status has one layout in every language.
    functions! { all, mpi, Always:
        MPI_Status_c2f(from: In<Status>, to: Out<Fint>) = to.as_status().set(from.get());
        MPI_Status_f2c(from: In<Fint>, to: Out<Status>) = to.set(from.as_status().get());
        MPI_Status_c2f08(from: In<Status>, to: Out<Status08>) = to.as_status().set(from.get());
        MPI_Status_f082c(from: In<Status08>, to: Out<Status>) = to.set(from.as_status().get());
    }
}
