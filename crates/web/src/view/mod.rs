//! Jobs and clusters as people and their tools see them. Nothing here does any I/O.

pub mod cluster;
pub mod html;
pub mod job;
pub mod lanes;
pub mod metrics;
mod ring;
pub mod tables;
pub mod timeline;
