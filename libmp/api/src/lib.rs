//! A safe Rust API for MPI programs that run under `cmde run`.
//!
//! ```no_run
//! use cmde_mpi::{Operation, World};
//!
//! let world = World::init()?;
//! let mut total = [world.rank() as u64];
//! world.all_reduce(&mut total, Operation::Sum)?;
//! if world.rank() == 0 {
//!     world.send_value(1, 0, &("the sum", total[0]))?;
//! } else if world.rank() == 1 {
//!     let ((label, sum), _status): ((String, u64), _) = world.receive_value(0, 0)?;
//!     println!("{label} is {sum}");
//! }
//! world.finalize()?;
//! # Ok::<(), cmde_mpi::Error>(())
//! ```
//!
//! The calls go to the library that the executor loads into each rank. So a program needs no MPI
//! when it is built, and works with later releases of cmde as it is.

mod collectives;
mod communicator;
mod element;
#[allow(unsafe_code)]
mod library;
mod messages;

pub use collectives::Operation;
pub use communicator::{Communicator, World};
pub use element::Element;
pub use messages::{Receiving, Status};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("this program needs cmde: start it with `cmde run -n N PROGRAM`")]
    NotUnderCmde,
    /// With its class in the MPI standard.
    #[error("{message}")]
    Mpi { class: i32, message: String },
    #[error("{0}")]
    Argument(&'static str),
    #[error("a value cannot be sent or received as this type: {0}")]
    Value(String),
}

pub type Result<T = ()> = std::result::Result<T, Error>;
