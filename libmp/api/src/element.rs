//! The types that slices may be sent as.

use cmde_libmp::abi::mpich::*;

mod sealed {
    pub trait Sealed: bytemuck::Pod {
        const DATATYPE: i32;
    }
}

/// A number that MPI knows. Send anything else with [`crate::Communicator::send_value`].
pub trait Element: sealed::Sealed {}

macro_rules! elements {
    ($($type:ty = $datatype:ident,)*) => {$(
        impl sealed::Sealed for $type {
            const DATATYPE: i32 = $datatype;
        }

        impl Element for $type {}
    )*};
}

elements! {
    i8 = MPI_INT8_T,
    i16 = MPI_INT16_T,
    i32 = MPI_INT32_T,
    i64 = MPI_INT64_T,
    u8 = MPI_UINT8_T,
    u16 = MPI_UINT16_T,
    u32 = MPI_UINT32_T,
    u64 = MPI_UINT64_T,
    f32 = MPI_FLOAT,
    f64 = MPI_DOUBLE,
}
