//! What a rule remembers: of each key, and as a whole.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_types::{ClockStep, Name, Rate, RunId, Span, Time, is_default, limits};

use super::{Rule, firings::Firings};
use crate::{
    Host, Signal,
    store::{Keyed, Store},
};

/// How long an alert is remembered after it was last sent, if it is never resolved.
const FORGET_OPEN: Span = Span::days(7);
/// How long a resolved alert is remembered, in case a replica that lags still sends it as firing.
pub(super) const FORGET_RESOLVED: Span = Span::minutes(5);

pub(crate) struct Memory {
    pub keys: Store<Key>,
    /// It has one row, with no name.
    pub whole: Store<Whole>,
    pub notes: Notes,
    /// Whether other hosts judge the same keys, as with alerts and on a hub.
    pub is_fleets: bool,
}

/// What is only for people, and starts afresh with the daemon.
#[derive(Default)]
pub(crate) struct Notes {
    pub problem: Option<String>,
    pub silenced: u64,
    pub dropped: u64,
    /// The first few keys that it has judged.
    pub keys: Vec<String>,
}

impl Notes {
    pub fn note_key(&mut self, key: &str) {
        if self.keys.len() < Summary::KEYS && !self.keys.iter().any(|known| known == key) {
            self.keys.push(key.into());
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Whole {
    pub firings: Firings,
    pub exhausted: bool,
    pub dispatched: u64,
    pub last_run: Option<RunId>,
    pub last_run_at: Option<Time>,
    /// Until when it keeps each probe on.
    pub focus: BTreeMap<Name, Time>,
}

impl Keyed for Whole {
    fn is_blank(&self) -> bool {
        self.dispatched == 0
    }

    fn follow_clock(&mut self, step: ClockStep) {
        self.firings.follow_clock(step);
        step.shift(self.focus.values_mut());
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Key {
    pub episodes: BTreeMap<String, Episode>,
    pub firings: Firings,
    /// Those of other hosts, as they were when the key was last judged.
    #[serde(skip)]
    pub elsewhere: Firings,
    /// Whether it has been announced that the budget is spent.
    pub exhausted: bool,
    pub last_run: Option<RunId>,
    /// The run of its latest `notify`.
    pub last_notice: Option<RunId>,
    /// The occurrences that wait for that run to end, and when to see whether it has.
    #[serde(skip_serializing_if = "VecDeque::is_empty")]
    pub queue: VecDeque<Signal>,
    /// The same for the event that ended its trouble.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovery: Option<Signal>,
    #[serde(skip)]
    pub look_at: Time,
}

/// One stretch of trouble.
#[derive(Serialize, Deserialize)]
pub(crate) struct Episode {
    pub since: Time,
    /// When an alert was last sent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub seen: Option<Time>,
    pub dispatched: bool,
    pub resolved: bool,
    /// The event to dispatch, and when, if no further one is sure to come.
    pub held: Option<(Time, Signal)>,
}

impl Keyed for Key {
    fn is_blank(&self) -> bool {
        self.episodes.is_empty()
            && self.queue.is_empty()
            && self.firings.latest().is_none()
            && self.recovery.is_none()
            && !self.exhausted
    }

    fn follow_clock(&mut self, step: ClockStep) {
        self.firings.follow_clock(step);
        step.shift([&mut self.look_at]);
        for episode in self.episodes.values_mut() {
            step.shift([&mut episode.since]);
            step.shift(&mut episode.seen);
            step.shift(episode.held.as_mut().map(|(due, _)| due));
        }
    }

    fn due(&self) -> Option<Time> {
        let held = self.episodes.values().filter_map(|episode| Some(episode.held.as_ref()?.0));
        held.chain(self.queue.front().or(self.recovery.as_ref()).map(|_| self.look_at)).min()
    }
}

/// An alert's fingerprint, as JSON, and when it began. As text, it is the id of its episode.
pub(super) struct AlertId {
    fingerprint: String,
    began: Option<Time>,
}

impl AlertId {
    pub fn of(alert: &Value) -> Self {
        let began = alert["startsAt"].as_str().and_then(|time| time.parse().ok());
        Self { fingerprint: alert["fingerprint"].to_string(), began }
    }

    /// When the episode with this id began, if it is an episode of the same alert.
    fn start_of(&self, episode: &str) -> Option<Option<Time>> {
        serde_json::from_str(episode.strip_prefix(&self.fingerprint)?.strip_prefix('/')?).ok()
    }
}

impl fmt::Display for AlertId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.fingerprint, json!(self.began))
    }
}

impl Key {
    /// How much of its budget it has used, here and elsewhere.
    pub(super) fn used(&self, budget: Rate, now: Time) -> u32 {
        self.firings.used(budget, now).saturating_add(self.elsewhere.used(budget, now))
    }

    /// When its budget next gains room.
    pub(super) fn eases(&self, budget: Rate, now: Time) -> Time {
        let times = [&self.firings, &self.elsewhere].into_iter().filter_map(|firings| firings.eases(budget, now));
        times.min().unwrap_or(now + budget.per)
    }

    pub(super) fn is_tripped(&self) -> bool {
        self.episodes.values().any(|episode| !episode.resolved)
    }

    pub(super) fn last_fired(&self) -> Option<Time> {
        self.firings.latest().max(self.elsewhere.latest())
    }

    /// Ends every episode of an alert that began no later than this one, and says whether any had been acted on. An alert
    /// that clears and fires again between two notifications is resolved only under its later start.
    pub(super) fn resolve(&mut self, alert: &AlertId, now: Time) -> bool {
        let mut has_recovered = false;
        for (id, episode) in &mut self.episodes {
            if alert.start_of(id).is_some_and(|began| alert.began.is_none() || began <= alert.began) {
                has_recovered |= episode.dispatched && !episode.resolved;
                episode.resolved = true;
                episode.seen = Some(now);
                episode.held = None;
            }
        }
        let ended = Episode { since: now, seen: Some(now), dispatched: false, resolved: true, held: None };
        self.episodes.entry(alert.to_string()).or_insert(ended);
        has_recovered
    }

    /// Whether this episode of an alert has been resolved, or a later one has.
    pub(super) fn has_resolved(&self, alert: &AlertId) -> bool {
        let is_no_earlier = |id: &str| {
            alert.start_of(id).is_some_and(|began| began == alert.began || alert.began.is_some() && began > alert.began)
        };
        self.episodes.iter().any(|(id, episode)| episode.resolved && is_no_earlier(id))
    }

    /// `rest` is how long a firing counts for anything.
    pub(super) fn forget(&mut self, host: &dyn Host, rest: Span) {
        let now = host.now();
        let keep = |episode: &Episode| if episode.resolved { FORGET_RESOLVED } else { FORGET_OPEN };
        self.episodes.retain(|_, episode| episode.seen.is_none_or(|seen| now < seen + keep(episode)));
        if self.episodes.len() > limits::KEY_EPISODES {
            let oldest = self.episodes.iter().min_by_key(|(_, it)| (!it.resolved, it.seen)).map(|(id, _)| id.clone());
            self.episodes.remove(&oldest.unwrap_or_default());
        }
        if self.episodes.is_empty()
            && self.queue.is_empty()
            && self.recovery.is_none()
            && self.last_fired().is_some_and(|latest| now >= latest + rest)
            && !self.last_run.is_some_and(|run| host.run_state(run).is_in_flight())
        {
            *self = Self::default();
        }
    }
}

/// A rule's state, for people.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    /// How many keys are in trouble now, and the first few.
    pub tripped: usize,
    pub tripped_keys: Vec<String>,
    /// The first few keys that it has judged since the daemon started, whether they are in trouble or not.
    #[serde(default)]
    pub keys: Vec<String>,
    /// How many keys have spent their budget.
    pub exhausted: usize,
    pub breaker_open: bool,
    /// What each key may spend, and the most that one has.
    pub budget: Rate,
    pub spent: u32,
    /// How often it has fired, or in shadow would have.
    pub dispatched: u64,
    pub shadow: bool,
    /// How often a silence has held it back.
    pub silenced: u64,
    pub last_run: Option<RunId>,
    /// When it launched that run.
    pub last_run_at: Option<Time>,
    /// The last reason that an event could not be judged or an action failed.
    pub error: Option<String>,
}

impl Summary {
    /// How many keys it lists.
    pub const KEYS: usize = 10;
}

impl Default for Memory {
    fn default() -> Self {
        Self { keys: Store::new('='), whole: Store::new('*'), notes: Notes::default(), is_fleets: false }
    }
}

impl Memory {
    /// Forgets the trouble that samples told of, which may have ended while another host was the hub.
    pub fn forget_samples(&mut self) {
        for name in self.keys.keys() {
            self.keys.update(&name, |key| key.episodes.retain(|_, it| it.seen.is_some() || it.held.is_some()));
        }
    }

    pub fn summary(&self, rule: &Rule, now: Time) -> Summary {
        let is_open = |it: &Episode| !it.resolved && it.seen.is_none_or(|seen| now < seen + FORGET_OPEN);
        let (tripped, whole) =
            (self.keys.iter().filter(|(_, key)| key.episodes.values().any(is_open)), self.whole.get(""));
        Summary {
            tripped: tripped.clone().count(),
            tripped_keys: tripped.take(Summary::KEYS).map(|(name, _)| name.to_string()).collect(),
            keys: self.notes.keys.clone(),
            exhausted: self.keys.iter().filter(|(_, key)| key.used(rule.budget, now) >= rule.budget.count).count(),
            budget: rule.budget,
            spent: self.keys.iter().map(|(_, key)| key.used(rule.budget, now)).max().unwrap_or(0),
            breaker_open: whole.is_some_and(|whole| whole.firings.is_spent(rule.breaker, now)),
            dispatched: whole.map_or(0, |whole| whole.dispatched),
            shadow: rule.is_shadow,
            silenced: self.notes.silenced,
            last_run: whole.and_then(|whole| whole.last_run),
            last_run_at: whole.and_then(|whole| whole.last_run_at),
            error: self.notes.problem.clone(),
        }
    }
}
