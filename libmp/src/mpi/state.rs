//! All that MPI knows in this process.

use std::cell::{Cell, RefCell, RefMut};

use slab::Slab;

use crate::mpi::communicator::sessions::MpiSession;
use crate::mpi::endpoint::Endpoint;
use crate::mpi::environment::errhandler::{self, Errhandler};
use crate::mpi::file::{File, representation};
use crate::mpi::object::{Object, Table};
use crate::mpi::one_sided::shared::Area;
use crate::mpi::one_sided::{Exposures, Window};
use crate::mpi::operation::{self, Operation};
use crate::mpi::point_to_point::buffered::Attachment;
use crate::mpi::point_to_point::probes::Message;
use crate::mpi::request::Request;
use crate::mpi::{
    Communicator, Datatype, Group, Id, Info, Shared, attribute, communicator, datatype, error,
    progress,
};

/// Only the thread that holds the runtime's lock has this reference. No cell is borrowed while the program is
/// called back, since it may call MPI in its turn.
pub type Mpi = &'static State;

#[derive(Default)]
pub struct State {
    /// `None` in a process that is no rank.
    pub endpoint: RefCell<Option<Endpoint>>,
    pub tasks: progress::Tasks,
    pub requests: RefCell<Slab<Request>>,
    pub messages: RefCell<Slab<Message>>,
    pub communicators: Table<Communicator>,
    /// How many communicators this rank has numbered.
    pub communicators_founded: Cell<u64>,
    /// The intercommunicator to the ranks that have spawned this one, until it is freed.
    pub parent: Cell<Option<Id<Communicator>>>,
    pub groups: Table<Group>,
    pub datatypes: Table<Datatype>,
    /// `MPI_Type_create_f90_*` must give one handle for one set of arguments.
    pub fortran_kinds: RefCell<Vec<Shared<Datatype>>>,
    pub operations: Table<Operation>,
    pub infos: Table<Info>,
    pub errhandlers: Table<Errhandler>,
    pub windows: Table<Window>,
    pub exposures: Exposures,
    pub window_area: Area,
    pub files: Table<File>,
    /// The error handler of `MPI_FILE_NULL`.
    pub file_errhandler: RefCell<Option<Shared<Errhandler>>>,
    pub representations: representation::Registry,
    pub mpi_sessions: Table<MpiSession>,
    /// The sessions that are open, and `MPI_Init` until `MPI_Finalize`.
    pub users: Cell<u32>,
    pub keys: attribute::Keys,

    pub send_buffer: Attachment,
    /// Whether programs may take the liberties that Open MPI allows and MPICH does not: one array for both
    /// sides of a reduction, arithmetic on bytes and logicals, and reading a status's error after success.
    pub is_lenient: Cell<bool>,
}

impl State {
    pub fn new() -> Mpi {
        let mpi = Box::leak(Box::<Self>::default());
        errhandler::predefine(mpi);
        mpi.infos.predefine(Id::ENVIRONMENT, "", Info::default());
        mpi
    }

    /// Makes what `MPI_Init` brings into being.
    pub fn predefine(&'static self) {
        datatype::predefine(self);
        operation::predefine(self);
        communicator::predefine(self);
    }

    #[inline]
    pub fn endpoint(&self) -> RefMut<'_, Endpoint> {
        RefMut::map(self.endpoint.borrow_mut(), |endpoint| {
            endpoint.as_mut().expect("the runtime lets no such call in before MPI_Init")
        })
    }

    #[inline(always)]
    pub fn get<T: Object>(&'static self, id: Id<T>) -> error::Result<Shared<T>> {
        T::table(self).get(id)
    }

    pub fn world(&self) -> Shared<Communicator> {
        self.communicators.predefined(Id::WORLD)
    }
}
