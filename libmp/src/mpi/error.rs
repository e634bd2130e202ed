//! An MPI error: its code, and its cause in words.

use crate::abi::mpich::{MPI_ERR_COUNT, MPI_ERR_NO_MEM, MPI_ERR_TRUNCATE, MPI_SUCCESS};
use crate::mpi::environment::errhandler::Blame;

/// Returns an error of this class, with a formatted cause.
macro_rules! fail {
    ($class:ident, $($cause:tt)*) => {
        return Err($crate::mpi::error::Error::new($crate::abi::mpich::$class, format!($($cause)*)))
    };
}

macro_rules! ensure {
    ($condition:expr, $($error:tt)*) => {
        if !$condition {
            fail!($($error)*);
        }
    };
}

#[derive(Clone, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    pub code: i32,
    pub cause: Box<str>,
    /// Whose handler to raise it on, when that is not an argument of the call.
    pub blame: Option<Box<Blame>>,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl std::fmt::Debug for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} ({})", self.cause, self.code)
    }
}

impl Error {
    #[cold]
    pub fn new(code: i32, cause: impl Into<Box<str>>) -> Self {
        Self { code, cause: cause.into(), blame: None }
    }

    #[cold]
    pub fn truncated(message_bytes: u64, buffer_bytes: u64) -> Self {
        let cause = format!(
            "a message of {message_bytes} bytes came for a buffer of {buffer_bytes}: receive with a larger count"
        );
        Self::new(MPI_ERR_TRUNCATE, cause)
    }

    #[cold]
    pub fn blaming(self, blame: Option<Blame>) -> Self {
        Self { blame: blame.map(Box::new), ..self }
    }
}

/// Takes what a callback of the program's returned.
pub fn check_callback(code: i32, which: &str) -> Result {
    match code {
        MPI_SUCCESS => Ok(()),
        _ => Err(Error::new(code, format!("the program's {which} function failed"))),
    }
}

#[inline]
pub fn count(count: i64) -> Result<usize> {
    usize::try_from(count).map_err(|_| {
        Error::new(MPI_ERR_COUNT, format!("a count is {count}, and must not be negative"))
    })
}

/// For a size that the program has chosen, and that may be beyond all reason.
#[inline]
pub fn with_room<T>(len: usize) -> Result<Vec<T>> {
    if len <= 256 {
        return Ok(Vec::with_capacity(len));
    }
    let mut room = Vec::new();
    room.try_reserve_exact(len).map_err(|_| {
        let bytes = len.saturating_mul(size_of::<T>());
        Error::new(MPI_ERR_NO_MEM, format!("{bytes} bytes are not to be had: check the counts"))
    })?;
    Ok(room)
}

#[inline]
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = with_room(len)?;
    bytes.resize(len, 0);
    Ok(bytes)
}
