//! What `http` and `tcp` answer, and which failures say nothing of the other side.

use std::{error::Error, io, time::Instant};

use rustix::io::Errno;
use schemars::JsonSchema;
use serde::Serialize;
use wvm_types::{Fault, Span, limits};

use crate::failed;

pub const DEFAULT_TIMEOUT: Span = Span::seconds(5);

#[derive(Serialize, JsonSchema)]
pub struct Response {
    /// Whether it answered as it should. For HTTP, that is with a status of 2xx.
    ok: bool,
    status: Option<u16>,
    body: String,
    truncated: bool,
    error: Option<String>,
    elapsed_ms: f64,
}

impl Response {
    pub fn new(start: Instant, status: Option<u16>, body: &[u8], error: Option<String>) -> Self {
        let kept = &body[..body.len().min(limits::CAPTURE_BYTES)];
        Self {
            ok: error.is_none(),
            status,
            body: String::from_utf8_lossy(kept).into_owned(),
            truncated: kept.len() < body.len(),
            error,
            elapsed_ms: start.elapsed().as_micros() as f64 / 1000.0,
        }
    }
}

/// A daemon that is out of descriptors or memory, or may not open a socket, has learnt nothing about the service.
pub fn check_local(error: &io::Error) -> Result<(), Fault> {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::ACCESS) => {
            Err(failed(format!("the daemon cannot try a connection: {error}")))
        }
        _ => Ok(()),
    }
}

/// The innermost error of the system that led to this one.
pub fn io_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a io::Error> {
    std::iter::successors(Some(error), |error| (*error).source()).filter_map(|error| error.downcast_ref()).last()
}
