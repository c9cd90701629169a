//! The conditions and the schedule around one step.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{
    Attributes, Export, Name, Outcome, Path, Problems, Query, Selector, Several, Short, Span, Time, is_default, limits,
};

use crate::{
    Calendar, Expression, Missed, Period, Schedule, Scope, Template, Vocabulary, Wake, Zone,
    schedule::{Pace, read_time},
};

const DEFAULT_TIMEOUT: Span = Span::minutes(1);
/// What one point of `priority` is worth in a queue. So whoever has waited long enough comes before any newcomer.
const HEAD_START_MILLIS: i64 = 10_000;

/// A `[step.jacket]` table, as written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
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
    #[serde(skip_serializing_if = "is_default")]
    until: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    wake: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    at: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    delay: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    every: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    cron: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    timezone: Option<Zone>,
    #[serde(skip_serializing_if = "is_default")]
    repeat: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    jitter: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    missed: Option<Missed>,
    #[serde(skip_serializing_if = "is_default")]
    window: Several<Period>,
    #[serde(skip_serializing_if = "is_default")]
    blackout: Several<Period>,
    #[serde(skip_serializing_if = "is_default")]
    priority: i8,
    #[serde(skip_serializing_if = "is_default")]
    too_slow: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    drop_off: bool,
    #[serde(skip_serializing_if = "is_default")]
    export: Option<Short<Export>>,
    #[serde(skip_serializing_if = "is_default")]
    follow: Option<Query>,
    #[serde(skip_serializing_if = "is_default")]
    bound: Option<BoundSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { name = \"/services/db/primary\", to = \"here\" }")]
struct BoundSpec {
    name: Query,
    to: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { attempts = 3, backoff = \"5s\" }")]
pub struct Retry {
    /// In all, the first included.
    pub attempts: u32,
    #[serde(default = "Retry::default_backoff")]
    pub backoff: Span,
    /// A condition on the `output` of the attempt that failed. If it is false, there is no further attempt.
    #[serde(rename = "if", default, skip_serializing_if = "Option::is_none")]
    condition: Option<String>,
}

impl Retry {
    const NEVER: Self = Self { attempts: 1, backoff: Span::ZERO, condition: None };

    fn default_backoff() -> Span {
        Span::seconds(1)
    }
}

#[derive(Clone, Debug)]
pub struct Jacket {
    pub when: Option<Expression>,
    pub wait: Option<Span>,
    pub ensure: Option<Expression>,
    pub timeout: Span,
    /// Whether the file gave no `timeout`.
    pub is_timeout_default: bool,
    pub retry: Retry,
    pub retry_if: Option<Expression>,
    pub idempotent: bool,
    pub lock: Option<Lock>,
    pub until: Option<Expression>,
    pub wake: Wake,
    pub schedule: Schedule,
    pub calendar: Calendar,
    pub priority: i8,
    pub too_slow: Option<Span>,
    pub drop_off: bool,
    pub export: Option<(Path, Attributes)>,
    pub follow: Option<Query>,
    /// A name, and the hosts of which it must find one. Without those, the host that the step is on.
    pub bound: Option<(Query, Option<Selector>)>,
}

impl JacketSpec {
    /// Whether it leaves a resident, or waits for the step of one.
    pub fn involves_a_resident(&self) -> bool {
        self.drop_off || self.wake.as_ref().is_some_and(|wake| wake.get("step").is_some())
    }

    /// Compiles the table that stands at `path` in its file.
    pub fn compile(&self, known: &Vocabulary, path: &str, problems: &mut Problems) -> Jacket {
        let at = |key: &str| format!("{path}/{key}");
        let lock = self
            .lock
            .as_ref()
            .and_then(|Short(lock)| Some(Lock::new(problems.take(at("lock"), lock.name.parse())?, lock.slots)));
        let wake = self.wake.as_ref().and_then(|wake| problems.take(at("wake"), Wake::parse(wake, known)));
        let schedule = self.schedule(known, path, problems);
        let before = known.clone().with(&["events"]);
        let after = before.clone().with(&["output"]);
        let mut condition = |key: &str, source: &Option<String>, known: &Vocabulary| {
            problems.take(at(key), Expression::parse(source.as_ref()?, known))
        };
        let jacket = Jacket {
            when: condition("when", &self.when, &before),
            wait: self.wait,
            ensure: condition("ensure", &self.ensure, &after),
            until: condition("until", &self.until, &after),
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            is_timeout_default: self.timeout.is_none(),
            retry_if: condition("retry/if", &self.retry.as_ref().and_then(|it| it.condition.clone()), &after),
            retry: self.retry.clone().unwrap_or(Retry::NEVER),
            idempotent: self.idempotent,
            wake: wake.unwrap_or_default(),
            calendar: Calendar {
                window: self.window.clone(),
                blackout: self.blackout.clone(),
                timezone: schedule.zone.clone(),
            },
            priority: self.priority,
            too_slow: self.too_slow,
            drop_off: self.drop_off,
            export: self.export.as_ref().and_then(|Short(export)| problems.take(at("export"), export.parse())),
            follow: self.follow.clone(),
            bound: self.bound.as_ref().and_then(|BoundSpec { name, to }| {
                Some((
                    name.clone(),
                    problems.take(at("bound/to"), (to.trim() != "here").then(|| to.parse()).transpose())?,
                ))
            }),
            schedule,
            lock,
        };
        self.mistakes(&jacket).for_each(|(key, why)| problems.add(at(key), why));
        jacket
    }

    /// The keys that are set and mean something only around a junction.
    pub fn keys_for_a_junction(&self) -> impl Iterator<Item = &'static str> {
        let keys = [
            ("timeout", self.timeout.is_some()),
            ("retry", self.retry.is_some()),
            ("idempotent", self.idempotent),
            ("until", self.until.is_some()),
            ("every", self.every.is_some()),
            ("cron", self.cron.is_some()),
            ("repeat", self.repeat.is_some()),
            ("too_slow", self.too_slow.is_some()),
            ("drop_off", self.drop_off),
        ];
        keys.into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| key)
    }

    fn schedule(&self, known: &Vocabulary, path: &str, problems: &mut Problems) -> Schedule {
        let zone = self.timezone.clone().unwrap_or_default();
        let read_at = |at: &Value| {
            let at = Template::parse(at, known)?;
            if at.reads_only(&[]) {
                read_time(&at.expand(&Scope::at(Time::default()))?, &zone)?;
            }
            Ok::<_, String>(at)
        };
        let cron = self.cron.as_ref().and_then(|cron| problems.take(format!("{path}/cron"), Pace::cron(cron)));
        let rounds = match &self.repeat {
            None => (self.every.is_none() && self.cron.is_none()).then_some(1),
            Some(word) if word == "forever" => None,
            Some(count) => {
                let count = count.as_u64().and_then(|count| count.try_into().ok()).filter(|count| *count > 0);
                let count = count.ok_or("`repeat` is the number of rounds in all, from 1 up, or \"forever\"");
                problems.take(format!("{path}/repeat"), count).or(Some(2))
            }
        };
        Schedule {
            at: self.at.as_ref().and_then(|at| problems.take(format!("{path}/at"), read_at(at))),
            delay: self.delay.unwrap_or_default(),
            pace: cron.or(self.every.map(Pace::Every)),
            jitter: self.jitter.unwrap_or_default(),
            missed: self.missed.unwrap_or_default(),
            zone,
            rounds,
        }
    }

    /// The keys that are out of range, contradict each other or would have no effect.
    fn mistakes(&self, jacket: &Jacket) -> impl Iterator<Item = (&'static str, String)> {
        let is_paced = self.every.is_some() || self.cron.is_some();
        let has_dates = self.cron.is_some() || self.at.is_some() || self.window.len() + self.blackout.len() > 0;
        let (attempts, shortest, priority) = (limits::ATTEMPTS, limits::SHORTEST_PERIOD, limits::PRIORITY);
        let check = |is_wrong: bool, key: &'static str, why: &str| is_wrong.then(|| (key, why.to_owned()));
        [
            check(
                self.wait.is_some() && self.when.is_none() && self.lock.is_none() && self.bound.is_none() && jacket.wake.events.is_empty(),
                "wait",
                "`wait` bounds the wait for `when`, `bound`, `lock` or an event, and there is none. To start later, use `delay`",
            ),
            check(self.export.is_some() && !self.drop_off, "export", "only a resident has a name: add `drop_off = true`"),
            check(self.follow.is_some() && !self.drop_off, "follow", "only a resident can move: add `drop_off = true`"),
            check(jacket.wake.takes_messages() && !self.drop_off, "wake", "only a resident gets messages: add `drop_off = true`"),
            check(self.timeout == Some(Span::ZERO), "timeout", "a timeout of zero would let nothing run"),
            check(self.too_slow == Some(Span::ZERO), "too_slow", "a limit of zero would let nothing run"),
            check(
                !(1..=attempts).contains(&jacket.retry.attempts),
                "retry/attempts",
                &format!("`attempts` counts the first one too, and is from 1 to {attempts}"),
            ),
            check(self.every.is_some() && self.cron.is_some(), "cron", "give `every` or `cron`, not both"),
            check(self.every.is_some_and(|it| it < shortest), "every", &format!("`every` is at least {shortest}")),
            check(
                jacket.schedule.rounds.is_none() && !is_paced && self.wake.is_none(),
                "repeat",
                "rounds without end need a pace: add `every`, `cron` or `wake`",
            ),
            check(
                self.missed.is_some() && !is_paced && self.at.is_none() && self.delay.is_none(),
                "missed",
                "only a round with a time can be missed: add `every`, `cron`, `at` or `delay`",
            ),
            check(
                self.timezone.is_some() && !has_dates,
                "timezone",
                "`timezone` is for `cron`, `at`, `window` and `blackout`, and there is none",
            ),
            check(
                !(-priority..=priority).contains(&self.priority),
                "priority",
                &format!("`priority` is from -{priority} to {priority}"),
            ),
            check(
                jacket.until.as_ref().is_some_and(|it| it.reads(&["output"])) && !jacket.schedule.repeats(),
                "until",
                "`output` is that of the round before, and there is only one round: add `every` or `repeat`",
            ),
        ]
        .into_iter()
        .flatten()
    }
}

impl Jacket {
    /// Its place in a queue that it joined at `time`: the earliest goes first.
    pub fn rank(&self, time: Time) -> Time {
        Time::from_millis(time.as_millis() - i64::from(self.priority) * HEAD_START_MILLIS)
    }

    /// The types of the events that it waits for or reads.
    pub fn event_types(&self) -> impl Iterator<Item = &String> {
        let conditions = [&self.when, &self.until, &self.ensure].into_iter().flatten();
        self.wake
            .events
            .iter()
            .filter(|kind| *kind != crate::MESSAGE)
            .chain(conditions.flat_map(|condition| condition.keys("events")))
    }

    /// Whether a step may have reason to last for years.
    pub fn is_long_lived(&self) -> bool {
        self.drop_off || self.schedule.repeats() || self.schedule.is_timed() || !self.wake.events.is_empty()
    }

    /// When to try again after attempt number `attempt` failed, if at all.
    pub fn retry_at(&self, attempt: u32, outcome: Outcome, now: Time) -> Option<Time> {
        let worth_it = matches!(outcome, Outcome::Failed | Outcome::Timeout);
        (worth_it && attempt < self.retry.attempts).then(|| now + self.retry.backoff)
    }
}
