//! Whether a step's jacket lets an attempt start now, and if not what it waits for.

use serde_json::Value;
use wvm_jacket::{ENDED, Expression, MESSAGE, Missed, Scope, TUPLE};
use wvm_types::{Capability, Outcome, Selector, Span, Time, text::join};

use super::{Custody, Ending, Holding, Wait, Work};
use crate::{Site, Watch, Which, route::Stop, topics};

/// A round that has not started this long after its time has been missed.
const LATE: Span = Span::minutes(1);
/// How many events are tried against `wake.if` before other runs have their turn.
const EVENTS_A_TURN: usize = 64;

const PASSED_OVER: &str = "the last tuple that `if` could not judge was";

/// The way is clear, there is something to wait for, or the step ends.
type Gate = Result<Option<Wait>, Ending>;
type Gatekeeper = fn(&mut Custody, &Stop, &mut Work, &dyn Site) -> Gate;

fn failed(why: String) -> Ending {
    Ending::failure(Outcome::Failed, why)
}

impl Custody {
    pub(super) fn admit(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Gate {
        let mut kinds = self.run.plan.steps[stop.step].jacket.event_types();
        kinds
            .try_for_each(|kind| site.may_read(&self.run.signer, kind))
            .map_err(|why| Ending::failure(Outcome::Denied, why))?;
        drop(kinds);
        let right = self.run.export().map(|(name, _)| Capability::on_name(("names", "bind"), name));
        right
            .iter()
            .try_for_each(|right| site.permits(&self.run.signer, right))
            .map_err(|why| Ending::failure(Outcome::Denied, why))?;
        let has_exited = self.exit(stop, work, site).map_or(Ok(false), |exit| exit.holds(site));
        let has_exited = has_exited.map_err(|why| failed(format!("until {why}")))?;
        if let Some(why) = self.dismissed(site).or_else(|| has_exited.then(|| self.exit_note(stop))) {
            work.note(format!("it ended, since {why}"));
            return Err(match work.round.attempts.began {
                Some(_) if !has_exited => failed(format!("it was not tried again, since {why}")),
                Some(_) => Ending::success(work.round.so_far().output),
                None => work.round.so_far(),
            });
        }
        // A retry has passed the others already.
        let gates: &[Gatekeeper] = match work.round.attempts.began {
            _ if self.run.is_dry() => &[Self::rehearse, Self::await_name, Self::await_when],
            Some(_) => &[Self::await_opening],
            None => &[
                Self::await_orders,
                Self::await_time,
                Self::await_opening,
                Self::await_event,
                Self::await_name,
                Self::await_when,
            ],
        };
        for gate in gates {
            if let Some(wait) = gate(self, stop, work, site)? {
                self.holding = Holding::No;
                return Ok(Some(wait));
            }
        }
        Ok(None)
    }

    /// Unlike the other gates, this holds an undo too.
    pub(super) fn await_thaw(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Option<Wait> {
        let step = &self.run.plan.steps[stop.step];
        let needs =
            if stop.undoes.is_some() { step.undo_needs(&self.run.params) } else { step.needs(&self.run.params) };
        let why = site.freeze(&needs.ok().filter(|_| step.action.is_some() && !self.run.is_dry())?)?;
        (self.situation.waiting_for, self.holding) = (Some(format!("the end of {why}")), Holding::No);
        let mut wait = self.wait_at(stop, work, self.run.deadline(), site);
        wait.topics.push(topics::MAINTENANCE.into());
        Some(wait)
    }

    /// A dry run waits for no time and no event.
    fn rehearse(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Gate {
        let jacket = &self.run.plan.steps[stop.step].jacket;
        if !jacket.wake.events.is_empty() {
            work.note(format!("a real run would wait here for {}", describe(&jacket.wake.events)));
            return Err(Ending::skipped());
        }
        let situation = self.situation.clone();
        for gate in [Self::await_time, Self::await_opening] {
            if gate(self, stop, work, site)?.is_some() {
                work.note(format!(
                    "a real run would wait here for {}",
                    self.situation.waiting_for.take().unwrap_or_default()
                ));
            }
        }
        self.situation = situation;
        work.round.ready.get_or_insert(work.since);
        Ok(None)
    }

    fn await_time(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Gate {
        let (schedule, now) = (&self.run.plan.steps[stop.step].jacket.schedule, site.now());
        if !schedule.is_timed() {
            return Ok(None);
        }
        let mut slot = match work.round.slot {
            Some(slot) => slot,
            None => {
                let host = site.facts();
                let first = schedule.first(work.since, &self.scope(work, site).with("host", &host));
                first.map_err(|why| failed(format!("at: {why}")))?
            }
        };
        let seed = format!("{}/{}/{}", self.run.id, stop.step, site.signer().identity.name);
        let start = schedule.start(slot, seed.as_bytes());
        let is_missed = now > start + LATE || (work.since..site.started()).contains(&start);
        if is_missed && schedule.missed == Missed::Skip && !work.round.is_forced {
            work.note("a round was missed, and `missed` says to skip it".into());
            (slot, work.round.ready) = (schedule.skip(slot, now).ok_or_else(|| work.round.so_far())?, None);
        }
        work.round.slot = Some(slot);
        let start = schedule.start(slot, seed.as_bytes());
        if now >= start || work.round.is_forced {
            return Ok(None);
        }
        let round = if schedule.repeats() { format!("round {}", work.round.ended + 1) } else { "its time".into() };
        self.situation.waiting_for = Some(format!("{round}, at {start}"));
        Ok(Some(self.wait_at(stop, work, start, site)))
    }

    fn await_opening(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Gate {
        let (step, now) = (&self.run.plan.steps[stop.step], site.now());
        let own = step.jacket.calendar.opening(now);
        let own =
            own.ok_or_else(|| Ending::failure(Outcome::Timeout, "its `window` and `blackout` leave no time to come"))?;
        // The host's file may change, so a host that has no opening is waited for too.
        let (whose, opening) = match site
            .opening(&step.action.as_ref().map_or(Ok(Vec::new()), |it| it.needs(&self.run.params)).map_err(failed)?)
        {
            _ if own > now => ("its", Some(own)),
            Some(opening) if opening <= now => {
                work.round.ready.get_or_insert(now);
                return Ok(None);
            }
            opening => ("this host's maintenance", opening),
        };
        let at = opening.map_or("of which none is to come".into(), |time| format!("at {time}"));
        (self.situation.waiting_for, work.round.ready) = (Some(format!("{whose} window, {at}")), None);
        let mut wait = self.wait_at(stop, work, opening.unwrap_or(self.run.deadline()), site);
        wait.topics.push(topics::MAINTENANCE.into());
        Ok(Some(wait))
    }

    fn await_event(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Gate {
        let (wake, since) = (&self.run.plan.steps[stop.step].jacket.wake, self.events_since(stop, work));
        if wake.events.is_empty() || work.round.event.is_some() || work.round.is_forced {
            return Ok(None);
        }
        if wake.takes_messages() && self.take_message(work, site) {
            return Ok(None);
        }
        for _ in 0..EVENTS_A_TURN {
            let after = Which::FirstAfter(work.round.position);
            let next = wake.events.iter().filter_map(|kind| site.event(kind, since, after)).min_by_key(|it| it.0);
            let Some((position, event)) = next else {
                let awaited = describe(&wake.events);
                let mut wait = self.be_patient(stop, work, site, || format!("gave up waiting for {awaited}"))?;
                wait.topics.extend(wake.events.iter().filter(|kind| *kind != MESSAGE).map(|kind| topics::event(kind)));
                self.situation.waiting_for = Some(awaited);
                return Ok(Some(wait));
            };
            work.round.position = position;
            let fits = |filter| Watch::new(filter, &self.scope(work, site).with("event", &event), since).holds(site);
            let is_fit = match wake.filter.as_ref().map_or(Ok(true), fits) {
                // A store is shared, and one odd tuple stays in it: that must not stop every worker.
                Err(why) if wake.events[0].starts_with(TUPLE) => {
                    work.notes.retain(|note| !note.starts_with(PASSED_OVER));
                    work.note(format!("{PASSED_OVER} {}: {why}", event["data"]["key"]));
                    false
                }
                is_fit => is_fit.map_err(|why| failed(format!("wake {why}")))?,
            };
            if is_fit {
                work.round.event = Some(event);
                return Ok(None);
            }
        }
        Ok(Some(self.wait(site.now())))
    }

    fn await_name(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Gate {
        let bound =
            self.run.plan.steps[stop.step].jacket.bound.as_ref().filter(|_| work.round.attempts.began.is_none());
        let Some((name, to)) = bound else { return Ok(None) };
        let to = to.clone().unwrap_or_else(|| Selector::Host(site.signer().identity.name.clone()));
        if site.locate(name).unwrap_or_default().iter().any(|host| site.has(host, &to)) {
            return Ok(None);
        }
        let awaited = format!("{name} to be bound to {to}");
        let mut wait = self.be_patient(stop, work, site, || format!("gave up waiting for {awaited}"))?;
        wait.topics.push(topics::NAMES.into());
        self.situation.waiting_for = Some(awaited);
        Ok(Some(wait))
    }

    fn await_when(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Gate {
        let jacket = &self.run.plan.steps[stop.step].jacket;
        let Some(when) = jacket.when.as_ref().filter(|_| work.round.attempts.began.is_none()) else { return Ok(None) };
        if self.run.route.withheld && (when.reads(&["steps"]) || when.reads(&["state"])) {
            work.note(format!("when `{when}` was not evaluated, since a change was not made"));
            return Ok(None);
        }
        let watch = self.watch(when, stop, work, site);
        if watch.holds(site).map_err(failed)? {
            return Ok(None);
        }
        let waited = jacket.wait.unwrap_or_default();
        let wait = self.be_patient(stop, work, site, || format!("when `{when}` was still false after {waited}"))?;
        self.situation.waiting_for = Some(format!("`{when}` to be true"));
        Ok(Some(wait.or_until(watch)))
    }

    /// When the jacket's `wait` is used up.
    pub(super) fn patience(&self, stop: &Stop, work: &Work) -> Time {
        let wait = self.run.plan.steps[stop.step].jacket.wait;
        let wait = wait.filter(|_| work.round.attempts.began.is_none() && stop.is_action());
        wait.map_or(self.run.deadline(), |wait| work.round.ready.unwrap_or(work.since) + wait)
    }

    fn be_patient(&self, stop: &Stop, work: &Work, site: &dyn Site, why: impl Fn() -> String) -> Result<Wait, Ending> {
        match self.patience(stop, work) {
            limit if site.now() < limit => Ok(self.wait_at(stop, work, limit, site)),
            _ => Err(Ending::failure(Outcome::Timeout, why())),
        }
    }

    /// A wait until `time`, or until something ends the visit.
    pub(super) fn wait_at(&self, stop: &Stop, work: &Work, time: Time, site: &dyn Site) -> Wait {
        let until = self.too_slow_at(stop, work).map_or(time, |limit| time.min(limit));
        let wait = self.wait(until.min(self.run.deadline()));
        self.exit(stop, work, site).into_iter().fold(wait, Wait::or_until)
    }

    pub(super) fn too_slow_at(&self, stop: &Stop, work: &Work) -> Option<Time> {
        let limit = self.run.plan.steps[stop.step].jacket.too_slow.filter(|_| stop.is_action())?;
        Some(work.since + limit)
    }

    pub(super) fn too_slow(&self, stop: &Stop, work: &Work, now: Time) -> Option<Ending> {
        let limit = self.run.plan.steps[stop.step].jacket.too_slow;
        let limit = limit.filter(|limit| stop.is_action() && now >= work.since + *limit)?;
        let why = format!("the visit had not ended after {limit}, its `too_slow`");
        Some(Ending { too_slow: true, ..Ending::failure(Outcome::Timeout, why) })
    }

    /// The step's `until`, unless it reads an output that there has not been.
    pub(super) fn exit(&self, stop: &Stop, work: &Work, site: &dyn Site) -> Option<Watch> {
        let until = self.run.plan.steps[stop.step].jacket.until.as_ref().filter(|_| stop.is_action())?;
        let has_output = work.round.last.as_ref().is_some_and(|last| last.outcome == Outcome::Ok);
        (has_output || !until.reads(&["output"])).then(|| self.watch(until, stop, work, site))
    }

    pub(super) fn exit_note(&self, stop: &Stop) -> String {
        format!("`{}` was true", join(&self.run.plan.steps[stop.step].jacket.until, ""))
    }

    fn watch(&self, condition: &Expression, stop: &Stop, work: &Work, site: &dyn Site) -> Watch {
        Watch::new(condition, &self.scope(work, site), self.events_since(stop, work))
    }

    /// The variables of the present round, but for `host` and `events`.
    pub(super) fn scope<'a>(&'a self, work: &'a Work, site: &dyn Site) -> Scope<'a> {
        let round = &work.round;
        let own = [("event", &round.event), ("state", &round.state)].map(|(name, value)| (name, value.as_ref()));
        let own = own.into_iter().chain([("output", round.last.as_ref().map(|last| &last.output))]);
        let scope = self.run.scope(site.now(), &Value::Null);
        own.filter_map(|(name, value)| Some((name, value?))).fold(scope, |scope, (name, value)| scope.with(name, value))
    }

    /// A step sees the events since the launch, so none is lost while the run travels. In a loop, since its last pass.
    pub(super) fn events_since(&self, stop: &Stop, work: &Work) -> Time {
        let id = &self.run.plan.steps[stop.step].id;
        let earlier = self.run.trail.iter().rev().take(if self.run.route.pass(stop) > 1 { usize::MAX } else { 0 });
        let mut earlier = earlier.filter(|it| it.step == *id && it.control.is_none() && it.host == stop.host);
        work.placement
            .since
            .or(earlier.next().map(|record| record.ended.min(work.since)))
            .unwrap_or((self.run.launched - self.set_back).min(work.since))
    }
}

fn describe(kinds: &[String]) -> String {
    let one = |kind: &String| match kind.strip_prefix(ENDED) {
        Some(worklet) => format!("a run of {worklet} to end"),
        None if kind == MESSAGE => "a message".into(),
        None if let Some(store) = kind.strip_prefix(TUPLE) => format!("a tuple in {store}"),
        None => format!("the event `{kind}`"),
    };
    join(kinds.iter().map(one), " or ")
}
