//! An MPI error: its class, and its cause in words.

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    pub class: i32,
    pub cause: String,
    /// The handler to raise it on, when that is not the one of the call's communicator.
    pub handler: Option<i32>,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    #[cold]
    pub fn new(class: i32, cause: impl Into<String>) -> Self {
        Self { class, cause: cause.into(), handler: None }
    }

    #[cold]
    pub fn truncated(message_bytes: u64, buffer_bytes: u64) -> Self {
        let cause = format!(
            "a message of {message_bytes} bytes came for a buffer of {buffer_bytes}: receive with a larger count"
        );
        Self::new(crate::abi::MPI_ERR_TRUNCATE, cause)
    }
}
