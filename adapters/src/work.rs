//! A call that has been checked and is yet to be performed, and what comes of it.

use std::time::Duration;

use futures_util::{FutureExt as _, TryFutureExt as _, future::BoxFuture};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use wvm_types::{Effect, Fault};

use crate::failed;

/// How long an attempt that is halted waits for a write that the kernel or the journal has begun.
pub(crate) const WRITE_SETTLES: Duration = Duration::from_secs(60);

/// A call whose types have been erased, as the sandbox's host takes it.
pub struct Prepared {
    pub effect: Effect,
    /// What a dry run answers in place of a change.
    pub dry_run_answer: Value,
    pub interruption: Interruption,
    /// Whether the other side bounds the call's time, so that a step's default timeout is paused during it.
    pub has_own_timeout: bool,
    pub perform: BoxFuture<'static, Result<Answer, Fault>>,
}

/// What becomes of a call when its attempt is halted.
#[derive(Clone, Copy, PartialEq)]
pub enum Interruption {
    /// Dropping its future cuts it short.
    Stops,
    /// It goes on regardless, so the attempt waits this long for it before anything is retried or undone.
    Continues(Duration),
}

pub struct Answer<T = Value> {
    pub value: T,
    /// False if the other side may have acted, or may yet, without saying so.
    pub settled: bool,
    pub coverage: Coverage,
}

impl<T> From<T> for Answer<T> {
    fn from(value: T) -> Self {
        Self { value, settled: true, coverage: Coverage::default() }
    }
}

/// What a read did not see. The daemon counts it for a probe, whatever the probe's junction makes of the answer.
#[derive(Clone, Default)]
pub struct Coverage {
    /// The bytes of logs that are still to be read.
    pub lag_bytes: u64,
    pub lost: Vec<Loss>,
    pub skipped: Vec<Skipped>,
    /// How many values were left out because they are not numbers.
    pub unknown_values: u64,
}

impl Coverage {
    /// Adds that of a later call in the same sample.
    pub fn merge(&mut self, later: &Self) {
        self.lag_bytes = self.lag_bytes.max(later.lag_bytes);
        self.lost.extend_from_slice(&later.lost);
        self.skipped.extend_from_slice(&later.skipped);
        self.unknown_values += later.unknown_values;
    }
}

/// A stretch of a log that will never be read.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Loss {
    pub file: String,
    pub reason: String,
    /// As many as are known to be lost. There may have been more.
    pub bytes: u64,
}

/// A file that cannot be read for now.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Skipped {
    pub file: String,
    pub error: String,
}

/// What an operation's function gives: the work that yields an answer of type `T`.
pub(crate) struct Work<T> {
    pub interruption: Interruption,
    pub has_own_timeout: bool,
    pub future: BoxFuture<'static, Result<Answer<T>, Fault>>,
}

impl<T: Send + 'static> Work<T> {
    pub fn new(future: impl Future<Output = Result<T, Fault>> + Send + 'static) -> Self {
        Self::detailed(future.map_ok(Answer::from))
    }

    /// For work that may be unsettled, or may miss something.
    pub fn detailed(future: impl Future<Output = Result<Answer<T>, Fault>> + Send + 'static) -> Self {
        Self { interruption: Interruption::Stops, has_own_timeout: false, future: future.boxed() }
    }

    /// For work that waits on the kernel.
    pub fn blocking(work: impl FnOnce() -> Result<T, Fault> + Send + 'static) -> Self {
        Self::blocking_detailed(|| work().map(Answer::from))
    }

    pub fn blocking_detailed(work: impl FnOnce() -> Result<Answer<T>, Fault> + Send + 'static) -> Self {
        Self::detailed(async { tokio::task::spawn_blocking(work).await.map_err(failed)? }).unstoppable(WRITE_SETTLES)
    }

    pub fn unstoppable(self, longest: Duration) -> Self {
        Self { interruption: Interruption::Continues(longest), ..self }
    }
}
