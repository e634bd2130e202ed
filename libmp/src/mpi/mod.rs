//! The chapters of the standard, each in a module. `runtime` lets a call in, `endpoint` joins the engine
//! to the mailbox and blocks, and `progress` runs background work meanwhile.

#[macro_use]
pub mod error;
#[macro_use]
pub mod object;

pub mod attribute;
pub mod collective;
pub mod communicator;
pub mod datatype;
pub mod endpoint;
pub mod environment;
pub mod file;
pub mod info;
pub mod lock;
pub mod numbers;
pub mod one_sided;
pub mod operation;
pub mod point_to_point;
pub mod progress;
pub mod request;
pub mod runtime;
pub mod state;
pub mod topology;

// The types that most chapters use.
pub use communicator::Communicator;
pub use communicator::group::Group;
pub use datatype::Datatype;
pub use datatype::buffer::{Buffer, Given};
pub use environment::errhandler::Blame;
pub use error::{Class, Error, Result};
pub use info::Info;
pub use numbers::Numbers;
pub use object::{Entry, Id, Ids, Shared};
pub use state::Mpi;
