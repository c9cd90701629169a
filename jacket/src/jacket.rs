//! The conditions and the schedule around one step.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use wvm_types::{Name, Outcome, Problems, Short, Span, Time, is_default, limits};

use crate::{Expression, Vocabulary};

const DEFAULT_TIMEOUT: Span = Span::minutes(1);
/// How often a condition over the host or the time is looked at again.
const RECHECK: Span = Span::millis(500);

/// A `[step.jacket]` table, as written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JacketSpec {
    #[serde(skip_serializing_if = "is_default")]
    when: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    wait: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    ensure: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    timeout: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    retry: Option<Retry>,
    #[serde(skip_serializing_if = "is_default")]
    idempotent: bool,
    #[serde(skip_serializing_if = "is_default")]
    lock: Option<Short<LockSpec>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct LockSpec {
    name: String,
    #[serde(skip_serializing_if = "is_default")]
    slots: Option<NonZeroU32>,
}

impl From<String> for LockSpec {
    fn from(name: String) -> Self {
        Self { name, slots: None }
    }
}

/// At most `slots` runs hold a lock of one name at a time.
#[derive(Clone, Debug)]
pub struct Lock {
    pub name: Name,
    pub slots: u32,
}

impl Lock {
    pub fn new(name: Name, slots: Option<NonZeroU32>) -> Self {
        Self { name, slots: slots.map_or(1, NonZeroU32::get) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { attempts = 3, backoff = \"5s\" }")]
pub struct Retry {
    /// In all, the first included.
    pub attempts: u32,
    #[serde(default = "Retry::default_backoff")]
    pub backoff: Span,
}

impl Retry {
    const NEVER: Self = Self { attempts: 1, backoff: Span::ZERO };

    fn default_backoff() -> Span {
        Span::seconds(1)
    }
}

#[derive(Debug)]
pub struct Jacket {
    pub when: Option<Expression>,
    pub wait: Option<Span>,
    pub ensure: Option<Expression>,
    pub timeout: Span,
    pub retry: Retry,
    pub idempotent: bool,
    pub lock: Option<Lock>,
}

impl JacketSpec {
    /// Compiles the table that stands at `path` in its file.
    pub fn compile(&self, known: &Vocabulary, path: &str, problems: &mut Problems) -> Jacket {
        if self.wait.is_some() && self.when.is_none() && self.lock.is_none() {
            problems.add(format!("{path}/wait"), "`wait` bounds the wait for `when` or `lock`, and there is neither");
        }
        if self.timeout == Some(Span::ZERO) {
            problems.add(format!("{path}/timeout"), "a timeout of zero would let nothing run");
        }
        if self.retry.is_some_and(|retry| !(1..=limits::ATTEMPTS).contains(&retry.attempts)) {
            let message = format!("`attempts` counts the first one too, and is from 1 to {}", limits::ATTEMPTS);
            problems.add(format!("{path}/retry/attempts"), message);
        }
        let lock = self.lock.as_ref().and_then(|Short(lock)| {
            Some(Lock::new(problems.take(format!("{path}/lock"), lock.name.parse())?, lock.slots))
        });
        let mut condition = |key: &str, source: &Option<String>, known: &Vocabulary| {
            problems.take(format!("{path}/{key}"), Expression::parse(source.as_ref()?, known))
        };
        Jacket {
            when: condition("when", &self.when, known),
            wait: self.wait,
            ensure: condition("ensure", &self.ensure, &known.clone().with(&["output"])),
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            retry: self.retry.unwrap_or(Retry::NEVER),
            idempotent: self.idempotent,
            lock,
        }
    }
}

impl Jacket {
    /// When to look again at a `when` that is false, or nothing once `wait` is used up.
    pub fn recheck_at(&self, since: Time, now: Time, expires: Time) -> Option<Time> {
        let limit = self.wait.map_or(expires, |wait| since + wait);
        let may_change = self.when.as_ref().is_some_and(|when| when.reads(&["host"]) || when.reads(&["now"]));
        (now < limit).then(|| if may_change { limit.min(now + RECHECK) } else { limit })
    }

    /// When to try again after attempt number `attempt` failed, if at all.
    pub fn retry_at(&self, attempt: u32, outcome: Outcome, now: Time) -> Option<Time> {
        let worth_it = matches!(outcome, Outcome::Failed | Outcome::Timeout);
        (worth_it && attempt < self.retry.attempts).then(|| now + self.retry.backoff)
    }
}
