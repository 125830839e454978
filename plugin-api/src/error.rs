//! The error that SDK calls return: a status code and the cause in words.

use std::fmt;

use crate::abi::Status;

/// The result of an SDK call.
pub type Result<T> = std::result::Result<T, Error>;

/// A failed call. One pointer wide, so that results on the data path stay in registers.
#[derive(Clone, Debug)]
pub struct Error(Box<(Status, String)>);

impl Error {
    /// An error whose message names the cause, then the remedy if there is one.
    #[cold]
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self(Box::new((status, message.into())))
    }

    /// The error for an optional call that the plugin does not offer.
    #[cold]
    pub fn unsupported(what: &str) -> Self {
        Self::new(Status::UNSUPPORTED, format!("{what} is not supported"))
    }

    /// A failed system call. Running out of descriptors names the limit and its value.
    #[cold]
    pub fn system(action: &str, error: impl Into<std::io::Error>) -> Self {
        let error = error.into();
        match error.raw_os_error() {
            Some(libc::EMFILE) => {
                let limit = limit(libc::RLIMIT_NOFILE as _);
                let message = format!(
                    "cannot {action}: all {limit} descriptors of RLIMIT_NOFILE are in use, and \
                     each peer needs up to four; raise it with `ulimit -n`"
                );
                Self::new(Status::LIMIT, message)
            }
            Some(libc::ENOMEM) => {
                let remedy = match limit(libc::RLIMIT_AS as _) {
                    libc::RLIM_INFINITY => String::new(),
                    bytes => format!("; RLIMIT_AS is {bytes} bytes, and `ulimit -v` raises it"),
                };
                Self::new(
                    Status::NO_MEMORY,
                    format!("cannot {action}: {error}{remedy}"),
                )
            }
            _ => Self::new(Status::SYSTEM, format!("cannot {action}: {error}")),
        }
    }

    /// The code that crosses the C boundary.
    pub fn status(&self) -> Status {
        self.0.0
    }

    /// The cause in words.
    pub fn message(&self) -> &str {
        &self.0.1
    }
}

/// The soft limit on a resource.
fn limit(resource: libc::c_int) -> libc::rlim_t {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is a valid place for the result.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    limit.rlim_cur
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.message())
    }
}

impl std::error::Error for Error {}
