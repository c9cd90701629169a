//! What a rule remembers. It is stored a key at a time, so an event costs the same however many keys there are.

use std::collections::{BTreeMap, BTreeSet};

use lru::LruCache;
use serde::{Deserialize, Serialize};
use wvm_types::{Event, RunId, Span, Time, limits, to_json};

use crate::{Rule, window::Window};

/// How long an alert is remembered after it was last sent, if it is never resolved.
const FORGET_OPEN: Span = Span::days(7);
/// How long a resolved alert is remembered, in case a replica that lags still sends it as firing.
const FORGET_RESOLVED: Span = Span::minutes(5);
/// The row of the rule as a whole. Those of keys start with [`KEY_ROW`].
const WHOLE_ROW: &str = "";
const KEY_ROW: &str = "=";

pub struct Memory {
    keys: LruCache<String, Key>,
    pub(crate) whole: Whole,
    timers: BTreeSet<(Time, String)>,
    dirty: BTreeSet<String>,
    pub(crate) problem: Option<String>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Whole {
    pub launches: Window,
    pub exhausted: bool,
    pub dispatched: u64,
    pub last_run: Option<RunId>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Key {
    pub episodes: BTreeMap<String, Episode>,
    pub launches: Window,
    /// Whether it has been announced that the budget is spent.
    pub exhausted: bool,
    pub last_run: Option<RunId>,
}

/// One stretch of trouble.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Episode {
    pub since: Time,
    /// When an alert was last sent.
    pub seen: Option<Time>,
    pub dispatched: bool,
    pub resolved: bool,
    /// The event to dispatch, and when, if no further one is sure to come.
    pub held: Option<(Time, Box<Event>)>,
}

impl Key {
    fn due(&self) -> Option<Time> {
        self.episodes.values().filter_map(|episode| Some(episode.held.as_ref()?.0)).min()
    }

    fn forget(&mut self, now: Time) {
        let keep = |episode: &Episode| if episode.resolved { FORGET_RESOLVED } else { FORGET_OPEN };
        self.episodes.retain(|_, episode| episode.seen.is_none_or(|seen| now < seen + keep(episode)));
        if self.episodes.len() > limits::KEY_EPISODES {
            let oldest = self.episodes.iter().min_by_key(|(_, it)| (!it.resolved, it.seen)).map(|(id, _)| id.clone());
            self.episodes.remove(&oldest.unwrap_or_default());
        }
    }
}

/// A rule's state, for people.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    /// How many keys are in trouble now, and the first few.
    pub tripped: usize,
    pub tripped_keys: Vec<String>,
    /// How many keys have spent their budget.
    pub exhausted: usize,
    pub breaker_open: bool,
    pub dispatched: u64,
    pub last_run: Option<RunId>,
    /// The last reason that an event could not be judged or a launch failed.
    pub error: Option<String>,
}

impl Default for Memory {
    fn default() -> Self {
        let (whole, timers, dirty) = Default::default();
        Self { keys: LruCache::unbounded(), whole, timers, dirty, problem: None }
    }
}

impl Memory {
    /// Takes back a row that [`Memory::changes`] gave.
    pub fn restore(&mut self, row: &str, json: &[u8]) -> serde_json::Result<()> {
        match row.strip_prefix(KEY_ROW) {
            Some(name) => {
                let key: Key = serde_json::from_slice(json)?;
                self.timers.extend(key.due().map(|due| (due, name.to_owned())));
                self.keys.put(name.to_owned(), key);
            }
            None => self.whole = serde_json::from_slice(json)?,
        }
        Ok(())
    }

    /// The rows to write or to remove since the last call, in the commit of the launches that were asked for.
    pub fn changes(&mut self) -> Vec<(String, Option<Vec<u8>>)> {
        let row = |row: String| {
            let json = row
                .strip_prefix(KEY_ROW)
                .map_or_else(|| Some(to_json(&self.whole)), |name| self.keys.peek(name).map(to_json));
            (row, json)
        };
        std::mem::take(&mut self.dirty).into_iter().map(row).collect()
    }

    /// When [`Rule::wake`] has something to do.
    pub fn due(&self) -> Option<Time> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub(crate) fn take_due(&mut self, now: Time) -> Option<String> {
        self.timers.first().filter(|(due, _)| *due <= now)?;
        self.timers.pop_first().map(|(_, name)| name)
    }

    /// Changes one key, and keeps the timers and the rows to write in step.
    pub(crate) fn update(&mut self, rule: &Rule, name: &str, now: Time, change: impl FnOnce(&mut Self, &mut Key)) {
        let (before, whole) = (self.take(name).unwrap_or_default(), self.whole.clone());
        let mut key = before.clone();
        key.forget(now);
        change(self, &mut key);
        let rest = rule.budget.per.max(rule.cooldown.unwrap_or_default());
        if key.episodes.is_empty() && key.launches.latest().is_none_or(|latest| now >= latest + rest) {
            key = Key::default();
        }
        self.dirty.extend((key != before).then(|| format!("{KEY_ROW}{name}")));
        self.dirty.extend((self.whole != whole).then(|| WHOLE_ROW.to_owned()));
        if key != Key::default() {
            self.timers.extend(key.due().map(|due| (due, name.to_owned())));
            self.keys.put(name.to_owned(), key);
        }
        if self.keys.len() > limits::RULE_KEYS
            && let Some(oldest) = self.keys.peek_lru().map(|(name, _)| name.clone())
        {
            self.take(&oldest);
            self.dirty.insert(format!("{KEY_ROW}{oldest}"));
        }
    }

    fn take(&mut self, name: &str) -> Option<Key> {
        let key = self.keys.pop(name)?;
        if let Some(due) = key.due() {
            self.timers.remove(&(due, name.to_owned()));
        }
        Some(key)
    }

    pub fn summary(&self, rule: &Rule, now: Time) -> Summary {
        let is_open = |it: &Episode| !it.resolved && it.seen.is_none_or(|seen| now < seen + FORGET_OPEN);
        let tripped = self.keys.iter().filter(|(_, key)| key.episodes.values().any(is_open));
        Summary {
            tripped: tripped.clone().count(),
            tripped_keys: tripped.take(10).map(|(name, _)| name.clone()).collect(),
            exhausted: self.keys.iter().filter(|(_, key)| key.launches.is_spent(rule.budget, now)).count(),
            breaker_open: self.whole.launches.is_spent(rule.breaker, now),
            dispatched: self.whole.dispatched,
            last_run: self.whole.last_run,
            error: self.problem.clone(),
        }
    }
}
