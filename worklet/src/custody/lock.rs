//! Waiting for a lock: a step's, on its host, or the whole run's, at its keeper or from a majority of several.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use wvm_jacket::Lock;
use wvm_types::{Name, Outcome, RunId, Span, Time};

use super::{Custody, Ending, Input, Next, Wait, Work, travel::retry_at};
use crate::{ControlStep, Run, Site, Situation, route::Stop};

/// Several keepers have no queue, so a run that waits asks them again at least this often.
const ASK_KEEPERS_AGAIN: Span = Span::seconds(2);

/// Which lock is meant. The two kinds never meet, even under one name.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum LockKey {
    OfSteps(Name),
    OfTheFleet(Name),
}

fn describe(lock: &Name) -> String {
    format!("the lock `{lock}`")
}

impl Run {
    /// The lock in whose queue it stands, on its custodian.
    pub fn awaited_lock(&self, situation: &Situation) -> Option<LockKey> {
        let stop = self.route.stop()?;
        let key = match stop.control {
            Some(ControlStep::Lock) => LockKey::OfTheFleet(self.plan.lock.as_ref()?.name.clone()),
            _ => LockKey::OfSteps(self.plan.steps[stop.step].jacket.lock.as_ref()?.name.clone()),
        };
        let (LockKey::OfSteps(name) | LockKey::OfTheFleet(name)) = &key;
        (situation.waiting_for == Some(describe(name))).then_some(key)
    }
}

#[derive(Debug)]
pub struct LockRequest {
    pub lock: Lock,
    /// For the run's lock: when it lapses if no report frees it. A step's lock lasts while [`Custody::holds_lock`].
    pub lease: Option<Time>,
    /// The run's place in the queue: the earliest goes first.
    pub rank: Time,
    /// When to stop waiting. That may be at once, and then the lock is taken only if it is free.
    pub wait: Wait,
}

/// The holders of one lock, each with the number of slots that it believes in, and when its lease lapses.
#[derive(Clone, Default)]
pub struct Slots(pub BTreeMap<RunId, (u32, Option<Time>)>);

impl Slots {
    /// A run that has a slot already keeps it. A failure says when the first lease lapses.
    pub fn take(&mut self, lock: &Lock, run: RunId, lease: Option<Time>, now: Time) -> Result<(), Option<Time>> {
        let holders = &mut self.0;
        holders.retain(|_, (_, lease)| lease.is_none_or(|lapses| now < lapses));
        // Worklets may disagree on the number of slots, and then the strictest of them counts.
        let slots = holders.values().fold(lock.slots, |least, (slots, _)| least.min(*slots));
        if holders.len() >= slots as usize && !holders.contains_key(&run) {
            return Err(holders.values().filter_map(|(_, lease)| *lease).min());
        }
        holders.insert(run, (lock.slots, lease));
        Ok(())
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Holding {
    #[default]
    No,
    /// It was asked for, and was not free.
    Queued,
    Yes,
}

impl Custody {
    pub fn holds_lock(&self) -> bool {
        self.holding == Holding::Yes
    }

    /// Gives the request for a lock, or `None` once it is held. A dry run takes no lock, so that it holds up no real run.
    pub(super) fn await_lock(
        &mut self,
        lock: &Lock,
        lease: Option<Time>,
        (rank, is_too_late): (Time, bool),
        mut wait: Wait,
    ) -> Result<Option<Next>, Ending> {
        match self.holding {
            _ if self.run.is_dry() => return Ok(None),
            Holding::Yes => return Ok(None),
            Holding::No => wait.until = Time::default(),
            Holding::Queued if is_too_late => {
                return Err(Ending::failure(
                    Outcome::Timeout,
                    format!("the lock `{}` was not free within `wait`", lock.name),
                ));
            }
            Holding::Queued => self.situation.waiting_for = Some(describe(&lock.name)),
        }
        Ok(Some(Next::Lock(LockRequest { lock: lock.clone(), lease, rank, wait })))
    }

    /// The run's first stop, if its lock has several keepers. Their grants in the trail are the proof that others check.
    pub(super) fn gather_grants(&mut self, stop: &Stop, since: Time, input: Input, site: &dyn Site) -> Next {
        let now = site.now();
        let ending = match input {
            _ if self.run.is_dry() => Ending::success(Value::Null),
            _ if let Some((halt, why)) = self.halt(now) => {
                let awaited =
                    self.situation.waiting_for.as_ref().map(|awaited| format!(" while waiting for {awaited}"));
                self.not_begun(halt, why + &awaited.unwrap_or_default())
            }
            Input::Granted(Ok(grants)) => match site.verifier().granted_slot(&self.run, &grants) {
                Ok(slot) => Ending { signatures: grants, ..Ending::success(json!({"slot": slot})) },
                Err(why) => Ending::failure(Outcome::Denied, why),
            },
            Input::Granted(Err(awaited)) => {
                self.situation.waiting_for = Some(awaited);
                return Next::Sleep(retry_at(since, now).min(now + ASK_KEEPERS_AGAIN).min(self.run.deadline()));
            }
            _ => return Next::AskKeepers,
        };
        self.conclude(stop, Work::since(since), ending, site)
    }

    /// The run's first stop, at its keeper. That host's signature in the trail is the proof that every other checks.
    pub(super) fn lease(&mut self, work: &Work) -> Result<Next, Ending> {
        let (plan, lapses) = (self.run.plan.clone(), self.run.lease_lapses());
        let (rank, wait) = (plan.steps[0].jacket.rank(work.since), self.wait(self.run.deadline()));
        let waiting = plan.lock.as_ref().map(|it| self.await_lock(&it.lock(), Some(lapses), (rank, false), wait));
        let granted = Ending::success(Value::Null);
        waiting.transpose()?.flatten().ok_or(granted)
    }
}
