//! The handle values, constants and layouts of MPICH's binary interface.

use crate::datatype::Element::{self, *};

/// `MPI_Status`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Status {
    pub count_low: u32,
    /// The count's upper bits, above one bit that marks a cancelled request.
    pub count_high_and_cancelled: u32,
    pub source: i32,
    pub tag: i32,
    pub error: i32,
}

impl Status {
    pub fn new(source: i32, tag: i32, bytes: u64, cancelled: bool) -> Self {
        let count_high_and_cancelled = ((bytes >> 32) as u32) << 1 | u32::from(cancelled);
        Self { count_low: bytes as u32, count_high_and_cancelled, source, tag, error: MPI_SUCCESS }
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.count_high_and_cancelled >> 1) << 32 | u64::from(self.count_low)
    }

    pub fn is_cancelled(&self) -> bool {
        self.count_high_and_cancelled & 1 == 1
    }
}

macro_rules! constants {
    ($($c_type:literal { $($name:ident = $value:literal,)* })*) => {
        $($(pub const $name: i32 = $value;)*)*
        /// The name, C type and value of each.
        pub(crate) const CONSTANTS: &[(&str, &str, i32)] = &[$($((stringify!($name), $c_type, $name),)*)*];
    };
}

macro_rules! error_classes {
    ($($name:ident = $value:literal $text:literal,)*) => {
        $(pub const $name: i32 = $value;)*
        /// The name, value and meaning of each.
        pub(crate) const ERROR_CLASSES: &[(&str, i32, &str)] = &[$((stringify!($name), $name, $text),)*];
    };
}

macro_rules! datatypes {
    ($($name:ident = $value:literal $element:expr,)*) => {
        $(pub const $name: i32 = u32::cast_signed($value);)*
        pub(crate) const DATATYPES: &[(&str, i32, Element)] = &[$((stringify!($name), $name, $element),)*];
    };
}

constants! {
    "int" {
        MPI_VERSION = 3,
        MPI_SUBVERSION = 1,
        MPI_PROC_NULL = -1,
        MPI_ANY_SOURCE = -2,
        MPI_ROOT = -3,
        MPI_ANY_TAG = -1,
        MPI_UNDEFINED = -32766,
        MPI_IDENT = 0,
        MPI_CONGRUENT = 1,
        MPI_SIMILAR = 2,
        MPI_UNEQUAL = 3,
        MPI_THREAD_SINGLE = 0,
        MPI_THREAD_FUNNELED = 1,
        MPI_THREAD_SERIALIZED = 2,
        MPI_THREAD_MULTIPLE = 3,
        MPI_COMM_TYPE_SHARED = 1,
        MPI_COMBINER_NAMED = 1,
        MPI_MAX_PROCESSOR_NAME = 128,
        MPI_MAX_LIBRARY_VERSION_STRING = 8192,
        MPI_MAX_ERROR_STRING = 512,
        MPI_MAX_OBJECT_NAME = 128,
        MPI_KEYVAL_INVALID = 0x2400_0000,
        MPI_TAG_UB = 0x6440_0001,
        MPI_HOST = 0x6440_0003,
        MPI_IO = 0x6440_0005,
        MPI_WTIME_IS_GLOBAL = 0x6440_0007,
        MPI_UNIVERSE_SIZE = 0x6440_0009,
        MPI_LASTUSEDCODE = 0x6440_000b,
        MPI_APPNUM = 0x6440_000d,
        MPI_ERR_LASTCODE = 0x3fff_ffff,
    }
    "MPI_Comm" {
        MPI_COMM_NULL = 0x0400_0000,
        MPI_COMM_WORLD = 0x4400_0000,
        MPI_COMM_SELF = 0x4400_0001,
    }
    "MPI_Datatype" {
        MPI_DATATYPE_NULL = 0x0c00_0000,
    }
    "MPI_Request" {
        MPI_REQUEST_NULL = 0x2c00_0000,
    }
    "MPI_Message" {
        MPI_MESSAGE_NULL = 0x2c00_0000,
        MPI_MESSAGE_NO_PROC = 0x6c00_0000,
    }
    "MPI_Info" {
        MPI_INFO_NULL = 0x1c00_0000,
    }
    "MPI_Errhandler" {
        MPI_ERRHANDLER_NULL = 0x1400_0000,
        MPI_ERRORS_ARE_FATAL = 0x5400_0000,
        MPI_ERRORS_RETURN = 0x5400_0001,
        MPI_ERRORS_ABORT = 0x5400_0003,
    }
    "MPI_Op" {
        MPI_OP_NULL = 0x1800_0000,
        MPI_MAX = 0x5800_0001,
        MPI_MIN = 0x5800_0002,
        MPI_SUM = 0x5800_0003,
        MPI_PROD = 0x5800_0004,
        MPI_LAND = 0x5800_0005,
        MPI_BAND = 0x5800_0006,
        MPI_LOR = 0x5800_0007,
        MPI_BOR = 0x5800_0008,
        MPI_LXOR = 0x5800_0009,
        MPI_BXOR = 0x5800_000a,
        MPI_MINLOC = 0x5800_000b,
        MPI_MAXLOC = 0x5800_000c,
        MPI_REPLACE = 0x5800_000d,
        MPI_NO_OP = 0x5800_000e,
    }
}

error_classes! {
    MPI_SUCCESS = 0 "no error",
    MPI_ERR_BUFFER = 1 "invalid buffer",
    MPI_ERR_COUNT = 2 "invalid count",
    MPI_ERR_TYPE = 3 "invalid datatype",
    MPI_ERR_TAG = 4 "invalid tag",
    MPI_ERR_COMM = 5 "invalid communicator",
    MPI_ERR_RANK = 6 "invalid rank",
    MPI_ERR_ROOT = 7 "invalid root",
    MPI_ERR_GROUP = 8 "invalid group",
    MPI_ERR_OP = 9 "invalid operation",
    MPI_ERR_TOPOLOGY = 10 "invalid topology",
    MPI_ERR_DIMS = 11 "invalid dimensions",
    MPI_ERR_ARG = 12 "invalid argument",
    MPI_ERR_UNKNOWN = 13 "unknown error",
    MPI_ERR_TRUNCATE = 14 "message truncated",
    MPI_ERR_OTHER = 15 "other error",
    MPI_ERR_INTERN = 16 "internal error",
    MPI_ERR_IN_STATUS = 17 "the error is in a status",
    MPI_ERR_PENDING = 18 "pending request",
    MPI_ERR_REQUEST = 19 "invalid request",
    MPI_ERR_NO_MEM = 34 "out of memory",
    MPI_ERR_UNSUPPORTED_OPERATION = 44 "unsupported operation",
    MPI_ERR_KEYVAL = 48 "invalid attribute key",
}

datatypes! {
    MPI_CHAR = 0x4c00_0101 Signed(1),
    MPI_SIGNED_CHAR = 0x4c00_0118 Signed(1),
    MPI_UNSIGNED_CHAR = 0x4c00_0102 Unsigned(1),
    MPI_BYTE = 0x4c00_010d Byte,
    MPI_WCHAR = 0x4c00_040e Opaque(4),
    MPI_SHORT = 0x4c00_0203 Signed(2),
    MPI_UNSIGNED_SHORT = 0x4c00_0204 Unsigned(2),
    MPI_INT = 0x4c00_0405 Signed(4),
    MPI_UNSIGNED = 0x4c00_0406 Unsigned(4),
    MPI_LONG = 0x4c00_0807 Signed(8),
    MPI_UNSIGNED_LONG = 0x4c00_0808 Unsigned(8),
    MPI_LONG_LONG_INT = 0x4c00_0809 Signed(8),
    MPI_LONG_LONG = 0x4c00_0809 Signed(8),
    MPI_UNSIGNED_LONG_LONG = 0x4c00_0819 Unsigned(8),
    MPI_FLOAT = 0x4c00_040a Real(4),
    MPI_DOUBLE = 0x4c00_080b Real(8),
    MPI_LONG_DOUBLE = 0x4c00_100c Real(16),
    MPI_PACKED = 0x4c00_010f Opaque(1),
    MPI_INT8_T = 0x4c00_0137 Signed(1),
    MPI_INT16_T = 0x4c00_0238 Signed(2),
    MPI_INT32_T = 0x4c00_0439 Signed(4),
    MPI_INT64_T = 0x4c00_083a Signed(8),
    MPI_UINT8_T = 0x4c00_013b Unsigned(1),
    MPI_UINT16_T = 0x4c00_023c Unsigned(2),
    MPI_UINT32_T = 0x4c00_043d Unsigned(4),
    MPI_UINT64_T = 0x4c00_083e Unsigned(8),
    MPI_C_BOOL = 0x4c00_013f Logical(1),
    MPI_C_FLOAT_COMPLEX = 0x4c00_0840 Complex(4),
    MPI_C_COMPLEX = 0x4c00_0840 Complex(4),
    MPI_C_DOUBLE_COMPLEX = 0x4c00_1041 Complex(8),
    MPI_C_LONG_DOUBLE_COMPLEX = 0x4c00_2042 Complex(16),
    MPI_AINT = 0x4c00_0843 Signed(8),
    MPI_OFFSET = 0x4c00_0844 Signed(8),
    MPI_COUNT = 0x4c00_0845 Signed(8),
    MPI_CXX_BOOL = 0x4c00_0133 Logical(1),
    MPI_CXX_FLOAT_COMPLEX = 0x4c00_0834 Complex(4),
    MPI_CXX_DOUBLE_COMPLEX = 0x4c00_1035 Complex(8),
    MPI_CXX_LONG_DOUBLE_COMPLEX = 0x4c00_2036 Complex(16),
    MPI_FLOAT_INT = 0x8c00_0000 Pair(&Real(4), &Signed(4)),
    MPI_DOUBLE_INT = 0x8c00_0001 Pair(&Real(8), &Signed(4)),
    MPI_LONG_INT = 0x8c00_0002 Pair(&Signed(8), &Signed(4)),
    MPI_SHORT_INT = 0x8c00_0003 Pair(&Signed(2), &Signed(4)),
    MPI_2INT = 0x4c00_0816 Pair(&Signed(4), &Signed(4)),
    MPI_LONG_DOUBLE_INT = 0x8c00_0004 Pair(&Real(16), &Signed(4)),
    MPI_CHARACTER = 0x4c00_011a Opaque(1),
    MPI_INTEGER = 0x4c00_041b Signed(4),
    MPI_REAL = 0x4c00_041c Real(4),
    MPI_LOGICAL = 0x4c00_041d Logical(4),
    MPI_COMPLEX = 0x4c00_081e Complex(4),
    MPI_DOUBLE_PRECISION = 0x4c00_081f Real(8),
    MPI_DOUBLE_COMPLEX = 0x4c00_1022 Complex(8),
    MPI_2INTEGER = 0x4c00_0820 Pair(&Signed(4), &Signed(4)),
    MPI_2REAL = 0x4c00_0821 Pair(&Real(4), &Real(4)),
    MPI_2DOUBLE_PRECISION = 0x4c00_1023 Pair(&Real(8), &Real(8)),
    MPI_REAL4 = 0x4c00_0427 Real(4),
    MPI_REAL8 = 0x4c00_0829 Real(8),
    MPI_REAL16 = 0x4c00_102b Opaque(16),
    MPI_COMPLEX8 = 0x4c00_0828 Complex(4),
    MPI_COMPLEX16 = 0x4c00_102a Complex(8),
    MPI_COMPLEX32 = 0x4c00_202c Opaque(32),
    MPI_INTEGER1 = 0x4c00_012d Signed(1),
    MPI_INTEGER2 = 0x4c00_022f Signed(2),
    MPI_INTEGER4 = 0x4c00_0430 Signed(4),
    MPI_INTEGER8 = 0x4c00_0831 Signed(8),
}
