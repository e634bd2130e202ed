//! An MPI error: its code, and its cause in words.

use crate::mpi::Blame;

/// An error of this class, with a formatted cause.
macro_rules! error {
    ($class:ident, $($cause:tt)*) => {
        $crate::mpi::error::Error::new($crate::mpi::error::Class::$class, format!($($cause)*))
    };
}

macro_rules! fail {
    ($($error:tt)*) => {
        return Err(error!($($error)*))
    };
}

macro_rules! ensure {
    ($condition:expr, $($error:tt)*) => {
        if !$condition {
            fail!($($error)*);
        }
    };
}

macro_rules! classes {
    ($($name:ident $(= $number:literal)?: $meaning:literal,)*) => {
        /// The standard's error classes. MPI-IO sends their discriminants to other ranks, so those
        /// are part of the wire format. Programs see the numbers of their face.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Class {
            $($name $(= $number)?,)*
        }

        impl Class {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$name => $meaning,)*
                }
            }
        }
    };
}

classes! {
    Buffer = 1: "invalid buffer",
    Count: "invalid count",
    Datatype: "invalid datatype",
    Tag: "invalid tag",
    Communicator: "invalid communicator",
    Rank: "invalid rank",
    Root: "invalid root",
    Group: "invalid group",
    Operation: "invalid operation",
    Topology: "invalid topology",
    Dimensions: "invalid dimensions",
    Argument: "invalid argument",
    Unknown: "unknown error",
    Truncate: "message truncated",
    Other: "other error",
    Internal: "internal error",
    InStatus: "the error is in a status",
    Pending: "pending request",
    Request: "invalid request",
    Access: "permission denied",
    AccessMode: "invalid access mode",
    BadFile: "invalid file name",
    Conversion: "data conversion failed",
    DuplicateRepresentation: "the data representation exists",
    FileExists: "the file exists",
    FileInUse: "the file is in use",
    File: "invalid file",
    Info: "invalid info object",
    InfoKey: "invalid info key",
    InfoValue: "invalid info value",
    InfoNoKey: "no such info key",
    Io: "input or output failed",
    Name: "no such service name",
    NoMemory: "out of memory",
    NotSame: "the ranks' arguments differ",
    NoSpace: "no space left",
    NoSuchFile: "no such file",
    Port: "invalid port",
    Quota: "quota exceeded",
    ReadOnly: "read-only file",
    Service: "invalid service name",
    Spawn: "processes cannot be started",
    UnsupportedRepresentation: "unsupported data representation",
    Unsupported: "unsupported operation",
    Window: "invalid window",
    Base: "invalid base address",
    LockType: "invalid lock type",
    Key: "invalid attribute key",
    RmaConflict: "conflicting one-sided accesses",
    RmaSync: "wrong one-sided synchronization",
    Size: "invalid size",
    Displacement: "invalid displacement",
    Assertion: "invalid assertion",
    RmaRange = 55: "outside the window",
    RmaAttach: "the memory cannot be attached",
    RmaShared: "the memory cannot be shared",
    RmaFlavor: "wrong kind of window",
    Session = 75: "invalid session",
    Aborted: "a process has aborted",
    ValueTooLarge: "value too large",
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    Class(Class),
    /// A number that the program has raised, or returned from a callback. Only its face can read it.
    Program(i32),
}

impl From<Class> for Code {
    fn from(class: Class) -> Self {
        Self::Class(class)
    }
}

/// One pointer, so that the results of a call that succeeds stay in registers.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.cause)]
pub struct Error(Box<Details>);

#[derive(Clone)]
pub struct Details {
    pub code: Code,
    cause: Box<str>,
    /// Whose handler to raise it on, when that is not an argument of the call.
    pub blame: Option<Blame>,
}

impl std::ops::Deref for Error {
    type Target = Details;

    fn deref(&self) -> &Details {
        &self.0
    }
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl std::fmt::Debug for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} ({:?})", self.cause, self.code)
    }
}

impl Error {
    #[cold]
    pub fn new(code: impl Into<Code>, cause: impl Into<Box<str>>) -> Self {
        Self(Box::new(Details { code: code.into(), cause: cause.into(), blame: None }))
    }

    #[cold]
    pub fn null_pointer() -> Self {
        Self::new(Class::Argument, "a pointer that must be valid is null")
    }

    #[cold]
    fn negative(class: Class, what: &str, number: i64) -> Self {
        Self::new(class, format!("{what} is {number}, and must not be negative"))
    }

    #[cold]
    pub fn truncated(message_bytes: u64, buffer_bytes: u64) -> Self {
        error!(
            Truncate,
            "a message of {message_bytes} bytes came for a buffer of {buffer_bytes}: receive with a larger count"
        )
    }

    #[cold]
    pub fn blaming(mut self, blame: Option<Blame>) -> Self {
        self.0.blame = blame;
        self
    }

    #[cold]
    pub fn of_class(mut self, class: Class) -> Self {
        self.0.code = class.into();
        self
    }
}

#[inline]
pub fn count(count: i64) -> Result<usize> {
    not_negative(count, Class::Count, "a count")
}

/// Checks a number that the program has given. `what` names it in the error.
#[inline]
pub fn not_negative(number: i64, class: Class, what: &str) -> Result<usize> {
    usize::try_from(number).map_err(|_| Error::negative(class, what, number))
}

/// An empty vector of a capacity that the program has chosen, and that may be beyond all reason.
#[inline]
pub fn with_room<T>(len: usize) -> Result<Vec<T>> {
    if len <= 256 {
        return Ok(Vec::with_capacity(len));
    }
    let mut room = Vec::new();
    room.try_reserve_exact(len).map_err(|_| {
        let bytes = len.saturating_mul(size_of::<T>());
        error!(NoMemory, "{bytes} bytes are not to be had: check the counts")
    })?;
    Ok(room)
}

#[inline]
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = with_room(len)?;
    bytes.resize(len, 0);
    Ok(bytes)
}
