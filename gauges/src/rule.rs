//! When a rule dispatches: once for each episode of trouble, again after its cooldown, and never past its budget.

use serde_json::{Value, json};
use wvm_jacket::{Expression, Scope, Template};
use wvm_types::{Digest, Event, Name, Object, Rate, RunId, Span, Time, limits, text::clip};
use wvm_worklet::Cause;

use crate::{
    Memory, Origin,
    memory::{Episode, Key},
};

#[derive(Debug)]
pub struct Rule {
    pub id: Name,
    /// Where it stands in its file.
    pub path: String,
    pub from: Origin,
    pub budget: Rate,
    pub breaker: Rate,
    /// The worklet, as the file names it.
    pub dispatch: String,
    /// The parameters that the operator signs.
    pub fixed: Object,
    /// Those that are filled from the event.
    pub open: Vec<(String, Template)>,
    pub(crate) when: Expression,
    pub(crate) key: Expression,
    pub(crate) hold: Span,
    pub(crate) cooldown: Option<Span>,
}

/// What an event says about time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nature {
    /// How things stand now. Another will follow.
    Sample,
    /// Trouble that lasts until it is resolved, and may be told of many times.
    Alert,
    /// Something that happened once.
    Occurrence,
}

/// The host, as one rule sees it.
pub trait Dispatcher {
    fn now(&self) -> Time;

    fn is_in_flight(&self, run: RunId) -> bool;

    fn launch(&mut self, cause: Cause) -> Result<RunId, String>;

    /// Raises an event about the rule.
    fn announce(&mut self, kind: &str, data: Value);
}

/// Why an episode that is due was not dispatched.
enum Blocked {
    CoolingUntil(Time),
    Refused,
}

impl Rule {
    /// `value` is the event as expressions see it.
    pub fn observe(
        &self,
        memory: &mut Memory,
        (event, value): (&Event, &Value),
        nature: Nature,
        host: &mut dyn Dispatcher,
    ) {
        let now = host.now();
        let resolved = nature == Nature::Alert && event.data["status"] == "resolved";
        let unasked = resolved && !self.when.reads(&["event", "data", "status"]);
        let scope = Scope::at(now).with("event", value);
        let judged = if unasked { Ok(false) } else { self.when.holds(&scope) };
        let (holds, name) = match (judged, self.key_of(&scope)) {
            (Ok(holds), Ok(name)) => (holds, name),
            // An event that the rule is not about need not have a key.
            (Ok(false), Err(_)) => return,
            (Err(_), Ok(name)) if resolved => (false, name),
            (Err(why), _) | (_, Err(why)) => return memory.problem = Some(why),
        };
        memory.update(self, &name, now, |memory, key| {
            let mut id = match nature {
                Nature::Alert => format!("{}/{}", event.data["fingerprint"], event.data["startsAt"]),
                _ => String::new(),
            };
            let seen = (nature == Nature::Alert).then_some(now);
            if resolved {
                if let Some(episode) = key.episodes.get_mut(&id) {
                    (episode.resolved, episode.seen, episode.held) = (true, seen, None);
                }
                id += "/resolved";
            }
            match nature {
                Nature::Alert if !holds => {}
                _ if !holds => drop(key.episodes.remove(&id)),
                Nature::Occurrence if self.hold == Span::ZERO => drop(self.dispatch(memory, (&name, key), event, host)),
                _ => {
                    let new = Episode { since: now, seen, dispatched: false, resolved: false, held: None };
                    let mut episode = key.episodes.remove(&id).unwrap_or(new);
                    if !episode.resolved {
                        episode.seen = seen;
                        self.consider(memory, (&name, key), &mut episode, (event, nature), host);
                        episode.resolved = resolved && episode.held.is_none();
                    }
                    key.episodes.insert(id, episode);
                }
            }
        });
    }

    /// Dispatches the episodes whose `for` or cooldown has run out with no further event.
    pub fn wake(&self, memory: &mut Memory, host: &mut dyn Dispatcher) {
        let now = host.now();
        while let Some(name) = memory.take_due(now) {
            memory.update(self, &name, now, |memory, key| {
                for (id, mut episode) in std::mem::take(&mut key.episodes) {
                    if let Some((_, event)) = episode.held.take_if(|(due, _)| *due <= now) {
                        self.consider(memory, (&name, key), &mut episode, (&event, Nature::Occurrence), host);
                    }
                    key.episodes.insert(id, episode);
                }
            });
        }
    }

    fn consider(
        &self,
        memory: &mut Memory,
        (name, key): (&str, &mut Key),
        episode: &mut Episode,
        (event, nature): (&Event, Nature),
        host: &mut dyn Dispatcher,
    ) {
        episode.held = None;
        if episode.dispatched && self.cooldown.is_none() {
            return;
        }
        let may_be_mending = episode.dispatched || nature == Nature::Sample;
        let later = match episode.since + self.hold {
            due if host.now() < due => due,
            _ if may_be_mending && key.last_run.is_some_and(|run| host.is_in_flight(run)) => return,
            _ => match self.dispatch(memory, (name, key), event, host) {
                Ok(()) => return episode.dispatched = true,
                Err(Blocked::CoolingUntil(due)) => due,
                Err(Blocked::Refused) => return,
            },
        };
        // A repeat waits for fresh word that the trouble goes on.
        episode.held = (!may_be_mending).then(|| (later, Box::new(event.clone())));
    }

    fn dispatch(
        &self,
        memory: &mut Memory,
        (name, key): (&str, &mut Key),
        event: &Event,
        host: &mut dyn Dispatcher,
    ) -> Result<(), Blocked> {
        let now = host.now();
        // An announcement that led to another could go round for ever.
        let may_announce = !event.kind.starts_with("wvm.rule.");
        let cool = key.launches.latest().zip(self.cooldown).map(|(latest, cooldown)| latest + cooldown);
        if let Some(cool) = cool.filter(|cool| now < *cool) {
            return Err(Blocked::CoolingUntil(cool));
        }
        for (limit, rate, launches, announced) in [
            ("budget", self.budget, &key.launches, &mut key.exhausted),
            ("breaker", self.breaker, &memory.whole.launches, &mut memory.whole.exhausted),
        ] {
            if launches.is_spent(rate, now) {
                if may_announce && !std::mem::replace(announced, true) {
                    host.announce("wvm.rule.exhausted", json!({"key": name, "limit": limit, "rate": rate}));
                }
                return Err(Blocked::Refused);
            }
        }
        let value = event.to_value();
        let scope = Scope::at(now).with("event", &value);
        let params = self.open.iter().map(|(name, template)| Ok((name.clone(), template.expand(&scope)?)));
        let launched = (params.collect::<Result<Object, String>>())
            .and_then(|params| host.launch(Cause { key: name.to_owned(), event: event.clone(), params }));
        let run = launched.map_err(|why| {
            if memory.problem.replace(why.clone()).as_ref() != Some(&why) && may_announce {
                host.announce("wvm.rule.refused", json!({"key": name, "error": why}));
            }
            Blocked::Refused
        })?;
        key.launches.add(self.budget, now);
        memory.whole.launches.add(self.breaker, now);
        (key.exhausted, memory.whole.exhausted, memory.problem) = (false, false, None);
        (key.last_run, memory.whole.last_run) = (Some(run), Some(run));
        memory.whole.dispatched += 1;
        Ok(())
    }

    fn key_of(&self, scope: &Scope<'_>) -> Result<String, String> {
        let key = match self.key.evaluate(scope)? {
            Value::String(text) => text,
            other => other.to_string(),
        };
        if key.len() <= limits::KEY_BYTES {
            return Ok(key);
        }
        Ok(format!("{}{}", clip(&key, limits::KEY_BYTES - 64), Digest::of(key.as_bytes())))
    }
}

#[cfg(test)]
mod tests;
