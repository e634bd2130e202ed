//! Open MPI's `MPI_Status`. In Fortran it is the same bytes, as six integers.

use std::mem::offset_of;

use super::{MPI_ANY_TAG, MPI_SUCCESS, MPI_UNDEFINED, values};
use crate::mpi::request::status;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    pub source: i32,
    pub tag: i32,
    pub error: i32,
    pub cancelled: i32,
    pub bytes: u64,
}

impl Status {
    pub const LAYOUT: [(&str, usize); 6] = [
        ("sizeof(MPI_Status)", size_of::<Self>()),
        ("offsetof(MPI_Status, MPI_SOURCE)", offset_of!(Self, source)),
        ("offsetof(MPI_Status, MPI_TAG)", offset_of!(Self, tag)),
        ("offsetof(MPI_Status, MPI_ERROR)", offset_of!(Self, error)),
        ("offsetof(MPI_Status, _cancelled)", offset_of!(Self, cancelled)),
        ("offsetof(MPI_Status, _ucount)", offset_of!(Self, bytes)),
    ];

    #[inline]
    pub fn encode(status: status::Status) -> Self {
        Self {
            source: status.source.map_or(MPI_UNDEFINED, values::source_number),
            tag: status.tag.unwrap_or(MPI_ANY_TAG),
            error: MPI_SUCCESS,
            cancelled: status.is_cancelled.into(),
            bytes: status.bytes,
        }
    }

    pub fn decode(self) -> status::Status {
        let (source, tag) =
            (Some(values::source(self.source)), values::unless(self.tag, MPI_ANY_TAG));
        status::Status { source, tag, bytes: self.bytes, is_cancelled: self.is_cancelled() }
    }

    pub fn with_count(self, bytes: u64, is_cancelled: bool) -> Self {
        Self { bytes, cancelled: is_cancelled.into(), ..self }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled != 0
    }
}
