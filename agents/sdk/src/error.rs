use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::bindings::wvm::junction::host::{Fault, FaultKind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a junction failed. `?` makes one from any standard error.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    output: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The step did not ask for the call, or the host does not grant it. Nothing was done.
    Denied,
    /// An adapter call was cut short, so its end is unknown.
    Timeout,
    Failed,
}

impl Error {
    pub fn new(message: impl fmt::Display) -> Self {
        Self { kind: ErrorKind::Failed, message: message.to_string(), output: Value::Null }
    }

    /// Gives the failed step an output, for its report and its undo.
    pub fn with_output(self, output: impl Serialize) -> Self {
        Self { output: serde_json::to_value(output).unwrap_or_default(), ..self }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn output(&self) -> &Value {
        &self.output
    }

    pub(crate) fn from_fault(fault: Fault) -> Self {
        let kind = match fault.kind {
            FaultKind::Denied => ErrorKind::Denied,
            FaultKind::Timeout => ErrorKind::Timeout,
            FaultKind::Failed => ErrorKind::Failed,
        };
        Self { kind, message: fault.message, output: Value::Null }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

/// Fails the junction with a formatted message.
#[macro_export]
macro_rules! bail {
    ($($message:tt)*) => {
        return Err($crate::Error::new(format_args!($($message)*)))
    };
}
