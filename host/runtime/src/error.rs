//! The error of every call and request: a kind to branch on, and the cause in words.

use std::fmt;
use std::sync::Arc;

use memlane_plugin_api::Status;
use memlane_plugin_api::loader::printable;

use crate::Completion;

/// The result of a call or request.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, coarsely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, handle, address or key is not valid.
    InvalidArgument,
    /// A setting has a name or value that cannot be used.
    BadSetting,
    /// The operation is not available on these lanes or this memory.
    Unsupported,
    /// Memory ran out.
    NoMemory,
    /// Another limit was reached.
    Limit,
    /// No lane reaches the peer.
    Unreachable,
    /// The peer died, closed the connection, broke the protocol or could not do its part.
    PeerFailed,
    /// The request was cancelled, or its endpoint was closed.
    Cancelled,
    /// The message was longer than the receive buffer.
    Truncated,
    /// A remote key does not allow this range, or its memory was deregistered.
    Access,
    /// A device or its driver failed.
    Device,
    /// A system call failed.
    System,
    /// A wait ran out of time. What it waited for is still pending.
    TimedOut,
    /// A plugin panicked or broke its contract.
    Plugin,
}

/// A failed call or request. One pointer wide, and cheap to clone.
#[derive(Clone)]
pub struct Error(Arc<(ErrorKind, String, Option<Completion>)>);

impl Error {
    /// An error whose message names the cause, then the remedy if there is one.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new((kind, printable(&message.into()), None)))
    }

    /// What went wrong, coarsely.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The cause in words: one line, in which control characters are spelled out.
    pub fn message(&self) -> &str {
        &self.0.1
    }

    /// For a receive that matched a message and then failed, that message's tag, source and real
    /// length. After [`ErrorKind::Truncated`], the buffer holds as much of it as fits.
    pub fn completion(&self) -> Option<&Completion> {
        self.0.2.as_ref()
    }

    /// Logs it as a warning, for a layer whose own interface has no room for the words.
    #[cold]
    pub fn log_warning(&self) {
        crate::log::log!(WARN, "{self}");
    }

    #[cold]
    pub(crate) fn with_completion(&self, completion: Completion) -> Self {
        Self(Arc::new((
            self.kind(),
            self.message().to_owned(),
            Some(completion),
        )))
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[cold]
    pub(crate) fn system(action: &str, error: impl Into<std::io::Error>) -> Self {
        memlane_plugin_api::Error::system(action, error).into()
    }

    /// The error behind a plugin's status.
    #[cold]
    pub(crate) fn from_status(status: Status, message: impl Into<String>) -> Self {
        let kind = match status {
            Status::INVALID | Status::NOT_FOUND => ErrorKind::InvalidArgument,
            Status::UNSUPPORTED => ErrorKind::Unsupported,
            Status::NO_MEMORY => ErrorKind::NoMemory,
            Status::LIMIT => ErrorKind::Limit,
            Status::UNREACHABLE => ErrorKind::Unreachable,
            Status::PEER_FAILED => ErrorKind::PeerFailed,
            Status::CANCELLED => ErrorKind::Cancelled,
            Status::ACCESS => ErrorKind::Access,
            Status::DEVICE => ErrorKind::Device,
            Status::SYSTEM => ErrorKind::System,
            Status::BAD_SETTING => ErrorKind::BadSetting,
            _ => ErrorKind::Plugin,
        };
        Self::new(kind, message)
    }
}

impl From<memlane_plugin_api::Error> for Error {
    #[cold]
    fn from(error: memlane_plugin_api::Error) -> Self {
        Self::from_status(error.status(), error.message())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.message())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}: {}", self.kind(), self.message())
    }
}

impl std::error::Error for Error {}
