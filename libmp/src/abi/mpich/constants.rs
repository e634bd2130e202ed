//! The handle values, constants and layouts of MPICH's binary interface.

use crate::mpi::datatype::element::Element::{self, *};
use crate::mpi::datatype::element::Precision::*;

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

    /// That of an operation which took no message.
    pub fn empty() -> Self {
        Self::new(MPI_ANY_SOURCE, MPI_ANY_TAG, 0, false)
    }

    pub fn with_count(self, bytes: u64, cancelled: bool) -> Self {
        Self { error: self.error, ..Self::new(self.source, self.tag, bytes, cancelled) }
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
        MPI_COMM_TYPE_HW_GUIDED = 2,
        MPI_COMM_TYPE_HW_UNGUIDED = 3,
        MPI_COMBINER_NAMED = 1,
        MPI_COMBINER_DUP = 2,
        MPI_COMBINER_CONTIGUOUS = 3,
        MPI_COMBINER_VECTOR = 4,
        MPI_COMBINER_HVECTOR_INTEGER = 5,
        MPI_COMBINER_HVECTOR = 6,
        MPI_COMBINER_INDEXED = 7,
        MPI_COMBINER_HINDEXED_INTEGER = 8,
        MPI_COMBINER_HINDEXED = 9,
        MPI_COMBINER_INDEXED_BLOCK = 10,
        MPI_COMBINER_STRUCT_INTEGER = 11,
        MPI_COMBINER_STRUCT = 12,
        MPI_COMBINER_SUBARRAY = 13,
        MPI_COMBINER_DARRAY = 14,
        MPI_COMBINER_F90_REAL = 15,
        MPI_COMBINER_F90_COMPLEX = 16,
        MPI_COMBINER_F90_INTEGER = 17,
        MPI_COMBINER_RESIZED = 18,
        MPI_COMBINER_HINDEXED_BLOCK = 19,
        MPI_TYPECLASS_REAL = 1,
        MPI_TYPECLASS_INTEGER = 2,
        MPI_TYPECLASS_COMPLEX = 3,
        MPI_ORDER_C = 56,
        MPI_ORDER_FORTRAN = 57,
        MPI_DISTRIBUTE_BLOCK = 121,
        MPI_DISTRIBUTE_CYCLIC = 122,
        MPI_DISTRIBUTE_NONE = 123,
        MPI_DISTRIBUTE_DFLT_DARG = -49767,
        MPI_GRAPH = 1,
        MPI_CART = 2,
        MPI_DIST_GRAPH = 3,
        MPI_BSEND_OVERHEAD = 96,
        MPI_LOCK_EXCLUSIVE = 234,
        MPI_LOCK_SHARED = 235,
        MPI_MODE_NOCHECK = 1024,
        MPI_MODE_NOSTORE = 2048,
        MPI_MODE_NOPUT = 4096,
        MPI_MODE_NOPRECEDE = 8192,
        MPI_MODE_NOSUCCEED = 16384,
        MPI_WIN_FLAVOR_CREATE = 1,
        MPI_WIN_FLAVOR_ALLOCATE = 2,
        MPI_WIN_FLAVOR_DYNAMIC = 3,
        MPI_WIN_FLAVOR_SHARED = 4,
        MPI_WIN_SEPARATE = 1,
        MPI_WIN_UNIFIED = 2,
        MPI_WIN_BASE = 0x6600_0001,
        MPI_WIN_SIZE = 0x6600_0003,
        MPI_WIN_DISP_UNIT = 0x6600_0005,
        MPI_WIN_CREATE_FLAVOR = 0x6600_0007,
        MPI_WIN_MODEL = 0x6600_0009,
        MPI_MODE_CREATE = 1,
        MPI_MODE_RDONLY = 2,
        MPI_MODE_WRONLY = 4,
        MPI_MODE_RDWR = 8,
        MPI_MODE_DELETE_ON_CLOSE = 16,
        MPI_MODE_UNIQUE_OPEN = 32,
        MPI_MODE_EXCL = 64,
        MPI_MODE_APPEND = 128,
        MPI_MODE_SEQUENTIAL = 256,
        MPI_DISPLACEMENT_CURRENT = -54278278,
        MPI_SEEK_SET = 600,
        MPI_SEEK_CUR = 602,
        MPI_SEEK_END = 604,
        MPI_F_STATUS_SIZE = 5,
        MPI_F_SOURCE = 2,
        MPI_F_TAG = 3,
        MPI_F_ERROR = 4,
        MPI_MAX_DATAREP_STRING = 128,
        MPI_MAX_INFO_KEY = 255,
        MPI_MAX_INFO_VAL = 1024,
        MPI_MAX_PORT_NAME = 256,
        MPI_MAX_STRINGTAG_LEN = 256,
        MPI_MAX_PSET_NAME_LEN = 256,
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
        MPI_LB = 0x4c00_0010,
        MPI_UB = 0x4c00_0011,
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
        MPI_INFO_ENV = 0x5c00_0001,
    }
    "MPI_Group" {
        MPI_GROUP_NULL = 0x0800_0000,
        MPI_GROUP_EMPTY = 0x4800_0000,
    }
    "MPI_Win" {
        MPI_WIN_NULL = 0x2000_0000,
    }
    "MPI_File" {
        MPI_FILE_NULL = 0,
    }
    "MPI_Session" {
        MPI_SESSION_NULL = 0x3800_0000,
    }
    "MPI_Errhandler" {
        MPI_ERRHANDLER_NULL = 0x1400_0000,
        MPI_ERRORS_ARE_FATAL = 0x5400_0000,
        MPI_ERRORS_RETURN = 0x5400_0001,
        MPIR_ERRORS_THROW_EXCEPTIONS = 0x5400_0002,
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
    MPI_ERR_ACCESS = 20 "permission denied",
    MPI_ERR_AMODE = 21 "invalid access mode",
    MPI_ERR_BAD_FILE = 22 "invalid file name",
    MPI_ERR_CONVERSION = 23 "data conversion failed",
    MPI_ERR_DUP_DATAREP = 24 "the data representation exists",
    MPI_ERR_FILE_EXISTS = 25 "the file exists",
    MPI_ERR_FILE_IN_USE = 26 "the file is in use",
    MPI_ERR_FILE = 27 "invalid file",
    MPI_ERR_INFO = 28 "invalid info object",
    MPI_ERR_INFO_KEY = 29 "invalid info key",
    MPI_ERR_INFO_VALUE = 30 "invalid info value",
    MPI_ERR_INFO_NOKEY = 31 "no such info key",
    MPI_ERR_IO = 32 "input or output failed",
    MPI_ERR_NAME = 33 "no such service name",
    MPI_ERR_NO_MEM = 34 "out of memory",
    MPI_ERR_NOT_SAME = 35 "the ranks' arguments differ",
    MPI_ERR_NO_SPACE = 36 "no space left",
    MPI_ERR_NO_SUCH_FILE = 37 "no such file",
    MPI_ERR_PORT = 38 "invalid port",
    MPI_ERR_QUOTA = 39 "quota exceeded",
    MPI_ERR_READ_ONLY = 40 "read-only file",
    MPI_ERR_SERVICE = 41 "invalid service name",
    MPI_ERR_SPAWN = 42 "processes cannot be started",
    MPI_ERR_UNSUPPORTED_DATAREP = 43 "unsupported data representation",
    MPI_ERR_UNSUPPORTED_OPERATION = 44 "unsupported operation",
    MPI_ERR_WIN = 45 "invalid window",
    MPI_ERR_BASE = 46 "invalid base address",
    MPI_ERR_LOCKTYPE = 47 "invalid lock type",
    MPI_ERR_KEYVAL = 48 "invalid attribute key",
    MPI_ERR_RMA_CONFLICT = 49 "conflicting one-sided accesses",
    MPI_ERR_RMA_SYNC = 50 "wrong one-sided synchronization",
    MPI_ERR_SIZE = 51 "invalid size",
    MPI_ERR_DISP = 52 "invalid displacement",
    MPI_ERR_ASSERT = 53 "invalid assertion",
    MPI_ERR_RMA_RANGE = 55 "outside the window",
    MPI_ERR_RMA_ATTACH = 56 "the memory cannot be attached",
    MPI_ERR_RMA_SHARED = 57 "the memory cannot be shared",
    MPI_ERR_RMA_FLAVOR = 58 "wrong kind of window",
    MPI_ERR_SESSION = 75 "invalid session",
    MPI_ERR_PROC_ABORTED = 76 "a process has aborted",
    MPI_ERR_VALUE_TOO_LARGE = 77 "value too large",
}

datatypes! {
    MPI_CHAR = 0x4c00_0101 Signed(1),
    MPI_SIGNED_CHAR = 0x4c00_0118 Signed(1),
    MPI_UNSIGNED_CHAR = 0x4c00_0102 Unsigned(1),
    MPI_BYTE = 0x4c00_010d Byte,
    MPI_WCHAR = 0x4c00_040e WideCharacter,
    MPI_SHORT = 0x4c00_0203 Signed(2),
    MPI_UNSIGNED_SHORT = 0x4c00_0204 Unsigned(2),
    MPI_INT = 0x4c00_0405 Signed(4),
    MPI_UNSIGNED = 0x4c00_0406 Unsigned(4),
    MPI_LONG = 0x4c00_0807 Long,
    MPI_UNSIGNED_LONG = 0x4c00_0808 UnsignedLong,
    MPI_LONG_LONG_INT = 0x4c00_0809 Signed(8),
    MPI_LONG_LONG = 0x4c00_0809 Signed(8),
    MPI_UNSIGNED_LONG_LONG = 0x4c00_0819 Unsigned(8),
    MPI_FLOAT = 0x4c00_040a Real(Single),
    MPI_DOUBLE = 0x4c00_080b Real(Double),
    MPI_LONG_DOUBLE = 0x4c00_100c Real(Extended),
    MPI_PACKED = 0x4c00_010f Packed,
    MPI_INT8_T = 0x4c00_0137 Signed(1),
    MPI_INT16_T = 0x4c00_0238 Signed(2),
    MPI_INT32_T = 0x4c00_0439 Signed(4),
    MPI_INT64_T = 0x4c00_083a Signed(8),
    MPI_UINT8_T = 0x4c00_013b Unsigned(1),
    MPI_UINT16_T = 0x4c00_023c Unsigned(2),
    MPI_UINT32_T = 0x4c00_043d Unsigned(4),
    MPI_UINT64_T = 0x4c00_083e Unsigned(8),
    MPI_C_BOOL = 0x4c00_013f Logical(1),
    MPI_C_FLOAT_COMPLEX = 0x4c00_0840 Complex(Single),
    MPI_C_COMPLEX = 0x4c00_0840 Complex(Single),
    MPI_C_DOUBLE_COMPLEX = 0x4c00_1041 Complex(Double),
    MPI_C_LONG_DOUBLE_COMPLEX = 0x4c00_2042 Complex(Extended),
    MPI_AINT = 0x4c00_0843 Signed(8),
    MPI_OFFSET = 0x4c00_0844 Signed(8),
    MPI_COUNT = 0x4c00_0845 Signed(8),
    MPI_CXX_BOOL = 0x4c00_0133 Logical(1),
    MPI_CXX_FLOAT_COMPLEX = 0x4c00_0834 Complex(Single),
    MPI_CXX_DOUBLE_COMPLEX = 0x4c00_1035 Complex(Double),
    MPI_CXX_LONG_DOUBLE_COMPLEX = 0x4c00_2036 Complex(Extended),
    MPI_FLOAT_INT = 0x8c00_0000 Pair(&Real(Single), &Signed(4)),
    MPI_DOUBLE_INT = 0x8c00_0001 Pair(&Real(Double), &Signed(4)),
    MPI_LONG_INT = 0x8c00_0002 Pair(&Long, &Signed(4)),
    MPI_SHORT_INT = 0x8c00_0003 Pair(&Signed(2), &Signed(4)),
    MPI_2INT = 0x4c00_0816 Pair(&Signed(4), &Signed(4)),
    MPI_LONG_DOUBLE_INT = 0x8c00_0004 Pair(&Real(Extended), &Signed(4)),
    MPI_CHARACTER = 0x4c00_011a Signed(1),
    MPI_INTEGER = 0x4c00_041b Signed(4),
    MPI_REAL = 0x4c00_041c Real(Single),
    MPI_LOGICAL = 0x4c00_041d Logical(4),
    MPI_COMPLEX = 0x4c00_081e Complex(Single),
    MPI_DOUBLE_PRECISION = 0x4c00_081f Real(Double),
    MPI_DOUBLE_COMPLEX = 0x4c00_1022 Complex(Double),
    MPI_2INTEGER = 0x4c00_0820 Pair(&Signed(4), &Signed(4)),
    MPI_2REAL = 0x4c00_0821 Pair(&Real(Single), &Real(Single)),
    MPI_2DOUBLE_PRECISION = 0x4c00_1023 Pair(&Real(Double), &Real(Double)),
    MPI_REAL4 = 0x4c00_0427 Real(Single),
    MPI_REAL8 = 0x4c00_0829 Real(Double),
    MPI_REAL16 = 0x4c00_102b Real(Quadruple),
    MPI_COMPLEX8 = 0x4c00_0828 Complex(Single),
    MPI_COMPLEX16 = 0x4c00_102a Complex(Double),
    MPI_COMPLEX32 = 0x4c00_202c Complex(Quadruple),
    MPI_INTEGER1 = 0x4c00_012d Signed(1),
    MPI_INTEGER2 = 0x4c00_022f Signed(2),
    MPI_INTEGER4 = 0x4c00_0430 Signed(4),
    MPI_INTEGER8 = 0x4c00_0831 Signed(8),
    MPIX_C_FLOAT16 = 0x4c00_0246 Real(Half),
    // Only the header of MPICH 5 has the rest.
    MPI_INTEGER16 = 0x4c00_1032 Signed(16),
    MPI_REAL2 = 0x4c00_0226 Real(Half),
    MPI_COMPLEX4 = 0x4c00_042e Complex(Half),
    MPI_LOGICAL1 = 0x4c00_0147 Logical(1),
    MPI_LOGICAL2 = 0x4c00_0248 Logical(2),
    MPI_LOGICAL4 = 0x4c00_0449 Logical(4),
    MPI_LOGICAL8 = 0x4c00_084a Logical(8),
    MPI_LOGICAL16 = 0x4c00_104b Logical(16),
    MPIX_BFLOAT16 = 0x4c00_024c Real(Brain),
}
