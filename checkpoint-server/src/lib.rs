//! A checkpoint server: it stores images as chunks named by their contents, and decides nothing.
//! A chunk lives while an upload leases it or a live image lists it.

mod catalogue;
mod files;
mod shell;
mod store;

pub use catalogue::{Catalogue, Chunks};
pub use shell::serve;
