//! MPICH's `MPI_Status`.

use super::values;
use super::{MPI_ANY_TAG, MPI_SUCCESS, MPI_UNDEFINED};
use crate::mpi::request::status;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Status {
    pub(crate) count_low: u32,
    /// The count's upper bits, above one bit that marks a cancelled request.
    pub(crate) count_high_and_cancelled: u32,
    pub source: i32,
    pub tag: i32,
    pub error: i32,
}

impl Status {
    #[inline]
    pub(crate) fn encode(status: status::Status) -> Self {
        let source = status.source.map_or(MPI_UNDEFINED, values::source_number);
        let tag = status.tag.unwrap_or(MPI_ANY_TAG);
        Self { source, tag, error: MPI_SUCCESS, ..Self::default() }
            .with_count(status.bytes, status.is_cancelled)
    }

    pub(crate) fn decode(self) -> status::Status {
        let (source, tag) =
            (Some(values::source(self.source)), values::unless(self.tag, MPI_ANY_TAG));
        status::Status { source, tag, bytes: self.bytes(), is_cancelled: self.is_cancelled() }
    }

    #[inline]
    pub(crate) fn with_count(self, bytes: u64, is_cancelled: bool) -> Self {
        let count_high_and_cancelled = ((bytes >> 32) as u32) << 1 | u32::from(is_cancelled);
        Self { count_low: bytes as u32, count_high_and_cancelled, ..self }
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.count_high_and_cancelled >> 1) << 32 | u64::from(self.count_low)
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.count_high_and_cancelled & 1 == 1
    }
}
