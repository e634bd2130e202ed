//! Jobs and clusters as people and their tools see them. Nothing here does any I/O.

pub mod cluster;
pub mod html;
pub mod job;
pub mod lanes;
pub mod metrics;
mod ring;
pub mod summary;
pub mod tables;
pub mod timeline;

/// In milliseconds since 1970.
pub fn now_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |now| now.as_millis() as u64)
}
