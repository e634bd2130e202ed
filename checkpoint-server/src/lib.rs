//! A checkpoint server: it stores images as chunks named by their contents, and decides nothing.
//! A chunk lives while an upload leases it or a live image lists it.

mod bucket;
mod catalogue;
mod files;
mod medium;
mod shell;
mod store;

pub use bucket::BucketAddress;
pub use catalogue::{Catalogue, Chunks};
pub use medium::Place;
pub use shell::serve;
