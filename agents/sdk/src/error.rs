use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::{
    Host,
    bindings::wvm::junction::host::{Fault, FaultKind},
};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a junction, a visit or a route failed. `?` makes one from any standard error.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    output: Box<Value>,
    host: Option<Host>,
    pub(crate) keeps_changes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The step did not ask for the call, or the host does not grant it. Nothing was done.
    Denied,
    /// An adapter call or a visit was cut short, so its end is unknown.
    Timeout,
    Failed,
    /// The run did not get to the host, or no host matched. This kind and those below it are only for visits.
    Unreachable,
    /// The host's daemon stopped during a change.
    Interrupted,
    /// The witnesses took the run over from the host, which may have begun a change.
    Lost,
    /// The visit took longer than its jacket's `too_slow`.
    TooSlow,
    /// The junction was not run, as when its `join` had enough or a dry run cannot wait for its event.
    Skipped,
}

impl Error {
    pub fn new(message: impl fmt::Display) -> Self {
        Self {
            kind: ErrorKind::Failed,
            message: message.to_string(),
            output: Box::default(),
            host: None,
            keeps_changes: false,
        }
    }

    /// Gives the failed step an output, for its report and its undo.
    pub fn with_output(self, output: impl Serialize) -> Self {
        Self { output: serde_json::to_value(output).unwrap_or_default().into(), ..self }
    }

    /// Has a route function fail with this error and leave its changes in place, as `on_failure = "stop"` does.
    pub fn without_undo(self) -> Self {
        Self { keeps_changes: true, ..self }
    }

    /// The host of the visit that failed, if this is the failure of a visit and it had one.
    pub fn host(&self) -> Option<&Host> {
        self.host.as_ref()
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn output(&self) -> &Value {
        &self.output
    }

    pub(crate) fn of_visit(kind: ErrorKind, host: Option<Host>, message: String) -> Self {
        Self { kind, host, ..Self::new(message) }
    }

    pub(crate) fn from_fault(fault: Fault) -> Self {
        let kind = match fault.kind {
            FaultKind::Denied => ErrorKind::Denied,
            FaultKind::Timeout => ErrorKind::Timeout,
            FaultKind::Failed => ErrorKind::Failed,
        };
        Self { kind, message: fault.message, output: Box::default(), host: None, keeps_changes: false }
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

/// Fails the junction or the route with a formatted message.
#[macro_export]
macro_rules! bail {
    ($($message:tt)*) => {
        return Err($crate::Error::new(format_args!($($message)*)))
    };
}
