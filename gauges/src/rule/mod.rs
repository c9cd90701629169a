//! When a rule fires: once for each episode of trouble, again after its cooldown, and never past its budget.

mod actions;
mod decision;
mod firings;
mod lifecycle;
mod memory;
mod notice;
mod shared;
mod spec;

use std::sync::Arc;

use serde_json::json;
use wvm_jacket::{Expression, Scope, Template};
use wvm_types::{Name, Rate, RunId, Span, Time, limits, text::printable};

use self::{
    actions::Actions,
    memory::{AlertId, Episode, Key, Notes, Whole},
};
use crate::{Host, Nature, RunState, Signal, Source, operators::Recipe, source::Reach, stage::Stage};

pub use actions::Launch;
pub use decision::{Act, Case, Decision, Hold, Occasion};
pub use lifecycle::Progress;
pub(crate) use memory::Memory;
pub use memory::Summary;
pub use shared::{KeyId, KeyRecord, KeyRecords};
pub(crate) use spec::RuleSpec;

/// The bounds on how soon a key looks again whether its run has ended.
const LOOK_AGAIN: [Span; 2] = [Span::millis(20), Span::seconds(5)];

#[derive(Debug)]
pub struct Rule {
    pub id: Name,
    pub budget: Rate,
    pub breaker: Rate,
    pub(crate) from: Vec<Source>,
    pub(crate) reach: Reach,
    /// What its events go through first.
    pub(crate) filter: Option<Arc<Stage>>,
    pub(crate) pattern: Option<Recipe>,
    when: Option<Expression>,
    key: Option<Expression>,
    /// Its `when` as it is written, if every event must pass that first.
    sifts_with: Option<Expression>,
    has_constant_key: bool,
    /// What trips it in words, and the summary of its incidents if it has its own.
    condition: Option<String>,
    summary: Option<Template>,
    pub hold: Span,
    pub cooldown: Option<Span>,
    max_chain: u64,
    pub is_shadow: bool,
    actions: Actions,
    on_recovery: Option<Actions>,
    on_exhausted: Option<Actions>,
}

/// A rule on one host.
pub(crate) struct Judge<'a> {
    pub rule: &'a Rule,
    pub gauge: &'a Name,
    pub me: &'a Name,
    pub memory: &'a mut Memory,
    pub host: &'a mut dyn Host,
}

/// The same, at one key.
struct Firing<'a> {
    rule: &'a Rule,
    gauge: &'a Name,
    me: &'a Name,
    /// Whether other hosts judge the same key.
    is_fleets: bool,
    name: &'a str,
    key: &'a mut Key,
    whole: &'a mut Whole,
    notes: &'a mut Notes,
    host: &'a mut dyn Host,
}

/// Why the rule may not fire.
enum Blocked {
    Until(Time, &'static str),
    Refused(String),
}

impl Rule {
    pub(crate) fn launches(&self) -> impl Iterator<Item = &Launch> {
        [&self.actions].into_iter().chain(&self.on_recovery).chain(&self.on_exhausted).flat_map(|it| &it.launches)
    }

    /// What a rule has spent in shadow does not count when it leaves that.
    pub(crate) fn part(&self) -> String {
        format!("{}/{}", if self.is_shadow { "shadow" } else { "rule" }, self.id)
    }

    /// Of the events that it raises.
    fn source(&self, gauge: &Name) -> String {
        format!("/gauges/{gauge}/rules/{}", self.id)
    }

    /// Whether trouble that occurrences tell of lasts until one says otherwise.
    fn is_episodic(&self) -> bool {
        self.hold > Span::ZERO || self.on_recovery.is_some()
    }

    fn notifies_of_recovery(&self) -> bool {
        self.on_recovery.as_ref().is_some_and(Actions::notifies)
    }

    /// Whether it dispatches a worklet, and only once however long the trouble goes on.
    pub(crate) fn repairs_once(&self) -> bool {
        self.actions.dispatches() && self.cooldown.is_none() && self.pattern.is_none()
    }

    /// Whether an event of this type could pass its `when`.
    pub(crate) fn may_match(&self, kind: &str) -> bool {
        let Some(when) = &self.sifts_with else { return true };
        if let Some(demanded) = when.demands(&["event", "type"]) {
            return demanded == kind;
        }
        let reads_more = ["data", "subject", "host", "id", "time"].iter().any(|field| when.reads(&["event", field]));
        let event = json!({"type": kind});
        reads_more || when.reads(&["now"]) || when.holds(&Scope::at(Time::default()).with("event", &event)) != Ok(false)
    }

    /// A filter that holds back only occurrences that cannot matter to it.
    pub(crate) fn sieve(&self) -> Option<Arc<Stage>> {
        let when = self.when.clone().filter(|_| !self.is_episodic() && self.pattern.is_none())?;
        Some(Arc::new(Stage::Filter(when)))
    }

    /// The only type of occurrence that can matter to it, if there is one.
    pub(crate) fn only_type(&self) -> Option<&str> {
        self.when.as_ref().filter(|_| !self.is_episodic())?.demands(&["event", "type"])
    }
}

impl Judge<'_> {
    /// Whether the fleet keeps records of the rule's keys. A host's own keys are kept in case it is rebuilt or restored,
    /// unless all that it could forget is that it has raised an event.
    fn is_shared(&self) -> bool {
        self.memory.is_fleets || self.rule.cooldown.is_some() || self.rule.actions.dispatches()
    }

    /// What the fleet knows of a key.
    fn records(&self, key: &str) -> Option<KeyRecords> {
        let host = (!self.memory.is_fleets).then_some(self.me);
        self.is_shared()
            .then(|| self.host.key_records(KeyId { gauge: self.gauge, part: &self.rule.part(), host, key }))?
    }

    fn at_key<R>(&mut self, name: &str, act: impl FnOnce(&mut Firing<'_>) -> R) -> R {
        let records = self.records(name);
        let Self { rule, gauge, me, memory, host } = self;
        let Memory { keys, whole, notes, is_fleets } = memory;
        keys.update(name, |key| {
            let rest = rule.budget.per.max(rule.cooldown.unwrap_or_default());
            key.forget(*host, rest);
            let sharing = records.map(|records| records.apply_to(key, host.now()));
            let result = whole.update("", |whole| {
                act(&mut Firing { rule, gauge, me, is_fleets: *is_fleets, name, key, whole, notes, host: *host })
            });
            if let Some(record) = sharing.and_then(|sharing| sharing.finish(key, host.now())) {
                let id = KeyId { gauge, part: &rule.part(), host: (!*is_fleets).then_some(me), key: name };
                host.share_key(id, record, rest);
            }
            result
        })
    }

    /// Takes in what another host has done about a key that this one has too.
    pub fn refresh(&mut self, name: &str) {
        if self.memory.keys.get(name).is_some() {
            self.at_key(name, |_| ());
        }
    }

    pub fn observe(&mut self, signal: &Signal) -> Result<(), String> {
        let (rule, now) = (self.rule, self.host.now());
        let resolved = signal.nature == Nature::Alert && signal.event["data"]["status"] == "resolved";
        let judged = match &rule.when {
            Some(when) if !resolved || when.reads(&["event", "data", "status"]) => when.holds(&signal.scope(now)),
            _ => Ok(!resolved),
        };
        if judged == Ok(false) && signal.nature == Nature::Occurrence && !rule.is_episodic() {
            return Ok(());
        }
        let (holds, name) = match (judged, signal.key(rule.key.as_ref(), now)) {
            (Ok(holds), Ok(name)) => (holds, name),
            // An event that the rule is not about need not have a key.
            (Ok(false), Err(_)) => return Ok(()),
            (Err(_), Ok(name)) if resolved || signal.ends().is_some() => (false, name),
            (Err(why), _) | (_, Err(why)) => return Err(why),
        };
        self.memory.notes.note_key(&name);
        if signal.is_lifecycle() {
            if holds || signal.ends().is_some() {
                self.at_key(&name, |firing| firing.observe_lifecycle(signal, holds));
            }
            return Ok(());
        }
        // The trouble that this ends may be one that another host, or an earlier incarnation, has fired for.
        let is_known =
            || self.memory.keys.get(&name).is_some() || self.records(&name).is_some_and(|it| it.has_open_episode());
        if holds || !self.is_an_echo(signal) && is_known() {
            self.at_key(&name, |firing| firing.observe(signal, holds, resolved));
        }
        Ok(())
    }

    /// What the daemon or the rule itself has raised says nothing of whether trouble is over.
    fn is_an_echo(&self, signal: &Signal) -> bool {
        let source = &signal.event["source"];
        signal.nature == Nature::Occurrence
            && (signal.kind().starts_with("wvm.") || *source == *self.rule.source(self.gauge))
    }

    /// Fires for a junction that asks, at once or not at all.
    pub fn call(&mut self, signal: &Signal) -> Result<Option<RunId>, String> {
        let now = self.host.now();
        if let Some(when) = &self.rule.when
            && !when.holds(&signal.scope(now))?
        {
            return Err(format!("`{when}` is false"));
        }
        let fired = self.at_key(&signal.key(self.rule.key.as_ref(), now)?, |it| {
            it.await_turn(signal).and_then(|()| it.fire(signal)).inspect(|_| it.key.exhausted = false)
        });
        fired.map_err(|blocked| match blocked {
            Blocked::Until(_, why) => why.into(),
            Blocked::Refused(why) => why,
        })
    }

    /// Fires for what was held until now.
    pub fn wake(&mut self) {
        while let Some(name) = self.memory.keys.first_due(self.host.now()) {
            self.at_key(&name, |firing| firing.wake());
        }
    }
}

impl<'a> Firing<'a> {
    fn case<'b>(&self, signal: &'b Signal) -> Case<'b>
    where
        'a: 'b,
    {
        let host = (!self.is_fleets).then_some(self.me);
        Case { gauge: self.gauge, rule: self.rule, host, key: self.name, signal }
    }

    fn decide(&mut self, signal: &Signal, decision: Decision) {
        self.host.decide(self.case(signal), decision);
    }

    fn observe(&mut self, signal: &Signal, holds: bool, resolved: bool) {
        let was_tripped = self.key.is_tripped();
        let (rule, now, data) = (self.rule, self.host.now(), &signal.event["data"]);
        let seen = (signal.nature == Nature::Alert).then_some(now);
        let alert = seen.map(|_| AlertId::of(data));
        let mut id = alert.as_ref().map(AlertId::to_string).unwrap_or_default();
        let mut has_recovered = false;
        match alert {
            Some(alert) if resolved => {
                has_recovered = self.key.resolve(&alert, now);
                id += "/resolved";
            }
            // A replica that lags may still tell of trouble that has been resolved.
            Some(alert) if self.key.has_resolved(&alert) => return,
            _ => {}
        }
        match signal.nature {
            Nature::Alert if !holds => {}
            _ if !holds => has_recovered = self.key.episodes.remove(&id).is_some_and(|episode| episode.dispatched),
            Nature::Occurrence if !rule.is_episodic() => self.occur(signal),
            _ => {
                let new = Episode { since: now, seen, dispatched: false, resolved: false, held: None };
                let mut episode = self.key.episodes.remove(&id).unwrap_or(new);
                if !episode.resolved {
                    episode.seen = seen;
                    self.consider(&mut episode, signal, signal.nature == Nature::Sample);
                    episode.resolved = resolved && episode.held.is_none();
                }
                self.key.episodes.insert(id, episode);
            }
        }
        if was_tripped && !self.key.is_tripped() {
            self.decide(signal, Decision::Recovered);
        }
        if has_recovered && rule.on_recovery.is_some() {
            self.key.recovery = Some(signal.clone());
            self.recover();
        }
    }

    /// What is done for the recovery must not overtake what was done for the trouble.
    fn recover(&mut self) {
        let (Some(signal), Some(actions)) = (self.key.recovery.take(), &self.rule.on_recovery) else { return };
        let held =
            (actions.dispatches() && self.is_silenced()).then(|| Blocked::Until(self.host.now() + LOOK_AGAIN[1], ""));
        match held.or(self.await_run(actions).err()) {
            Some(Blocked::Until(time, _)) => (self.key.recovery, self.key.look_at) = (Some(signal), time),
            _ => self.key.last_run = self.attempt(actions, &signal, false).ok().flatten().or(self.key.last_run),
        }
    }

    fn wake(&mut self) {
        let now = self.host.now();
        self.recover();
        for (id, mut episode) in std::mem::take(&mut self.key.episodes) {
            if let Some((_, signal)) = episode.held.take_if(|(due, _)| *due <= now) {
                self.consider(&mut episode, &signal, false);
            }
            self.key.episodes.insert(id, episode);
        }
        self.drain();
    }

    /// An occurrence waits its turn behind the key's run, if the budget will have room for it.
    fn occur(&mut self, signal: &Signal) {
        if self.key.queue.len() >= limits::KEY_QUEUE {
            self.notes.dropped += 1;
        } else if self.check_limits(signal, self.key.queue.len()).is_ok() {
            self.key.exhausted = false;
            self.key.queue.push_back(signal.clone());
            self.drain();
        }
    }

    fn drain(&mut self) {
        while let Some(signal) = self.key.queue.front().cloned() {
            if let Err(Blocked::Until(time, _)) = self.await_turn(&signal) {
                return self.key.look_at = time;
            }
            self.key.queue.pop_front();
            drop(self.fire(&signal));
        }
    }

    fn consider(&mut self, episode: &mut Episode, signal: &Signal, is_sample: bool) {
        episode.held = None;
        if episode.dispatched && self.rule.cooldown.is_none() {
            match self.key.last_run.map(|run| self.host.run_state(run)) {
                Some(RunState::Lost) => {}
                Some(RunState::Ended) => return self.decide(signal, Decision::Held(Hold::Fired)),
                _ => return self.decide(signal, Decision::Ongoing),
            }
        }
        let due = episode.since + self.rule.hold;
        let ready = if self.host.now() < due {
            self.decide(signal, Decision::Held(Hold::For(due)));
            Err(Blocked::Until(due, ""))
        } else if episode.dispatched {
            self.await_run(&self.rule.actions)
        } else {
            self.await_turn(signal)
        };
        match ready.and_then(|()| self.fire(signal)) {
            Ok(_) => (episode.dispatched, self.key.exhausted) = (true, false),
            // A repeat waits for fresh word that the trouble goes on.
            Err(Blocked::Until(time, _)) if !episode.dispatched && !is_sample => {
                episode.held = Some((time, signal.clone()))
            }
            Err(Blocked::Refused(_)) if signal.is_lifecycle() => {
                episode.held = Some((self.host.now() + lifecycle::LOOK_AGAIN, signal.clone()));
            }
            Err(_) => {}
        }
    }

    /// Waits for the run that an earlier event of the key has launched.
    fn await_turn(&mut self, signal: &Signal) -> Result<(), Blocked> {
        let actions = &self.rule.actions;
        self.await_run(actions).inspect_err(|_| {
            if let Some(run) = self.key.last_run.filter(|_| actions.dispatches()) {
                self.decide(signal, Decision::Held(Hold::Run(run)));
            }
        })
    }

    /// Notifications keep their order, but a receiver that is down must not hold a worklet up.
    fn await_run(&mut self, actions: &Actions) -> Result<(), Blocked> {
        let awaited = if actions.dispatches() { self.key.last_run } else { self.key.last_notice };
        match awaited.map(|run| (run, self.host.run_state(run))) {
            Some((run, RunState::InDoubt)) => {
                let key = printable(self.name);
                self.notes.problem = Some(format!("{key} waits for run {run}, which is in doubt: `wvm resolve` it"));
            }
            Some((_, RunState::InFlight)) => {}
            Some((_, RunState::Ended | RunState::Lost)) | None => return Ok(()),
        }
        let now = self.host.now();
        let quarter = now.since(self.key.firings.latest().unwrap_or_default()).as_millis() / 4;
        let pause = Span::millis(quarter.try_into().unwrap_or(u32::MAX)).clamp(LOOK_AGAIN[0], LOOK_AGAIN[1]);
        Err(Blocked::Until(now + pause, "the last run for this key has not ended"))
    }

    fn is_silenced(&self) -> bool {
        self.host.is_silenced(self.gauge, &self.rule.id, self.name)
    }

    /// `ahead` occurrences of the key will fire before this one.
    fn check_limits(&mut self, signal: &Signal, ahead: usize) -> Result<(), Blocked> {
        let (rule, now) = (self.rule, self.host.now());
        if self.is_silenced() {
            self.notes.silenced += 1;
            self.decide(signal, Decision::Held(Hold::Silence));
            return Err(Blocked::Refused("the rule is silenced".into()));
        }
        if signal.chain() >= rule.max_chain {
            return Err(self.refuse(
                format!("{} rules in a row have led to this event, which is its `max_chain`", rule.max_chain),
                signal,
            ));
        }
        let cool = self.key.last_fired().zip(rule.cooldown).map(|(latest, cooldown)| latest + cooldown);
        if let Some(cool) = cool.filter(|cool| now < *cool) {
            self.decide(signal, Decision::Held(Hold::Cooldown(cool)));
            return Err(Blocked::Until(cool, "the key is in its cooldown"));
        }
        let (limit, rate, announced) = if self.key.used(rule.budget, now) as usize + ahead >= rule.budget.count as usize
        {
            self.decide(signal, Decision::Held(Hold::Budget(self.key.eases(rule.budget, now))));
            ("budget", rule.budget, &mut self.key.exhausted)
        } else if self.whole.firings.is_spent(rule.breaker, now) {
            let eases = self.whole.firings.eases(rule.breaker, now).unwrap_or(now);
            self.decide(signal, Decision::Held(Hold::Breaker(eases)));
            ("breaker", rule.breaker, &mut self.whole.exhausted)
        } else {
            return Ok(());
        };
        if !signal.kind().starts_with("wvm.rule.") && !std::mem::replace(announced, true) {
            self.announce("wvm.rule.exhausted", json!({"limit": limit, "rate": rate}), signal);
            rule.on_exhausted.iter().for_each(|actions| drop(self.attempt(actions, signal, false)));
        }
        Err(Blocked::Refused(format!("the rule's {limit} of {rate} is spent")))
    }

    fn fire(&mut self, signal: &Signal) -> Result<Option<RunId>, Blocked> {
        self.check_limits(signal, 0)?;
        let (rule, now) = (self.rule, self.host.now());
        let has_room_after = |cooldown: Span| {
            self.key.used(rule.budget, now + cooldown) + u32::from(cooldown < rule.budget.per) < rule.budget.count
        };
        let will_retry = signal.nature != Nature::Occurrence && rule.cooldown.is_some_and(has_room_after);
        let run = self.attempt(&rule.actions, signal, will_retry)?;
        self.key.recovery = None;
        self.key.firings.add(self.rule.budget, now);
        self.whole.firings.add(self.rule.breaker, now);
        (self.whole.exhausted, self.whole.dispatched) = (false, self.whole.dispatched + 1);
        self.key.last_run = run;
        if run.is_some() {
            self.whole.last_run = run;
            self.whole.last_run_at = Some(now);
        }
        Ok(run)
    }

    /// Gives the run that `dispatch` launched.
    fn attempt(&mut self, actions: &Actions, signal: &Signal, will_retry: bool) -> Result<Option<RunId>, Blocked> {
        let act = self.perform(actions, signal).map_err(|why| self.refuse(why, signal))?;
        let run = act.run;
        self.decide(signal, Decision::Acted(Act { will_retry, ..act }));
        Ok(run)
    }

    fn refuse(&mut self, why: String, signal: &Signal) -> Blocked {
        self.decide(signal, Decision::Held(Hold::Refused(why.clone())));
        if self.notes.problem.replace(why.clone()).as_ref() != Some(&why) {
            self.announce("wvm.rule.refused", json!({"error": why}), signal);
        }
        Blocked::Refused(why)
    }
}
