//! `drop_off`: a copy of the run stays to do the step, and leaves its entry as a topic record for when the run comes back.

use serde::{Deserialize, Serialize};
use serde_json::json;
use wvm_types::{Document, Kind, Name, Outcome, RunId, Time, to_json};

use super::{Custody, Ending, Moved, Next, Past, Phase, Placement, Wait, Work, mailbox::receipt_of};
use crate::{
    Record, Residence, Site,
    route::{ResidentCall, Stop},
    topics::{self, DISMISSED, END, ORDERS, RecordChange, TopicRecord, WOKEN},
};

/// An operator's order to one resident.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub resident: RunId,
    pub verb: Verb,
    pub at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Pause,
    Resume,
    Wake,
    Cancel,
}

impl Document for Order {
    const PURPOSE: &str = "order to a resident";
    const SIGNED_BY: Kind = Kind::Operator;
}

impl Order {
    /// Orders count in the order in which they were signed, so one that is sent again changes nothing.
    pub fn topic_record(&self, operator: &Name, keep_until: Time) -> TopicRecord {
        let (key, body) = match self.verb {
            Verb::Cancel => (DISMISSED.into(), format!("{operator} cancelled it").into()),
            verb => (format!("{ORDERS}{}", self.at), to_json(&verb)),
        };
        TopicRecord { topic: topics::resident(self.resident), key, body, keep_until }
    }

    /// Whether a resident is paused, and how often it has been told to wake.
    pub fn standing(resident: RunId, site: &dyn Site) -> (bool, usize) {
        let orders = site.topic_records(&topics::resident(resident), ORDERS);
        let verbs: Vec<Verb> = orders.iter().filter_map(|(_, verb)| serde_json::from_slice(verb).ok()).collect();
        let is_paused = verbs.iter().rfind(|verb| **verb != Verb::Wake) == Some(&Verb::Pause);
        (is_paused, verbs.iter().filter(|verb| **verb == Verb::Wake).count())
    }
}

pub(super) fn dismissal(resident: RunId) -> (String, String) {
    (topics::resident(resident), DISMISSED.into())
}

fn read(resident: RunId, key: &str, site: &dyn Site) -> Option<Vec<u8>> {
    site.topic_records(&topics::resident(resident), key).pop().map(|(_, body)| body)
}

impl Phase {
    pub fn work(&self) -> Option<&Work> {
        if let Self::Working(work) = self { Some(work) } else { None }
    }

    pub fn placement(&self) -> Option<&Placement> {
        self.work().map(|work| &work.placement)
    }

    /// How many rounds have ended here, and the latest of them.
    pub fn rounds(&self) -> (u32, Option<&Past>) {
        if let Self::Working(work) = self { (work.round.ended, work.round.last.as_ref()) } else { (0, None) }
    }
}

impl Custody {
    fn write(&self, resident: RunId, key: &str, body: Vec<u8>) -> Next {
        let keep_until = self.run.last_moment();
        Next::Post(TopicRecord { topic: topics::resident(resident), key: key.into(), body, keep_until })
    }

    pub(super) fn put(&mut self, resident: RunId, key: &str, body: Vec<u8>) {
        let keep_until = self.run.last_moment();
        self.record_changes.push(RecordChange::Put(TopicRecord {
            topic: topics::resident(resident),
            key: key.into(),
            body,
            keep_until,
        }));
    }

    pub(super) fn discard(&mut self, resident: RunId, prefix: &str) {
        self.record_changes.push(RecordChange::Remove(topics::resident(resident), prefix.into()));
    }

    /// Sees to what comes before a step's jacket: its `if` on the host, and leaving its resident.
    pub(super) fn drop_off(&self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Result<Option<Next>, Ending> {
        let (run, step) = (&self.run, &self.run.plan.steps[stop.step]);
        if work.forked && step.jacket.drop_off {
            return Err(Ending {
                resident: Some(Residence::Left),
                ..Ending::success(json!({"id": run.due_resident()}))
            });
        }
        if let Some(guard) = step.guard.as_ref().filter(|it| it.reads(&["host"]))
            && work.attempts == 0
            && run.stays.is_none()
            && !work.forked
        {
            let holds = guard.holds(&run.scope(site.now(), &site.facts()));
            if !holds.map_err(|why| Ending::failure(Outcome::Failed, format!("if {why}")))? {
                return Err(Ending::skipped());
            }
        }
        // A dry run does the step there and then.
        let leaves = step.jacket.drop_off && run.stays.is_none() && !run.is_dry();
        work.forked |= leaves;
        Ok(leaves.then(|| Next::Fork(Vec::from_iter(run.due_resident().map(|id| run.clone().into_resident(id))))))
    }

    /// Why this resident is to end, if it is.
    pub(super) fn dismissed(&self, site: &dyn Site) -> Option<String> {
        Some(String::from_utf8_lossy(&read(self.run.resident()?, DISMISSED, site)?).into_owned())
    }

    /// The later step that this resident waits for, until its run has come back to wake it.
    pub(super) fn asleep_for(&self, stop: &Stop, site: &dyn Site) -> Option<&str> {
        let later = self.run.plan.steps[stop.step].after.iter().find(|other| **other > stop.step)?;
        read(self.run.resident()?, WOKEN, site).is_none().then(|| &*self.run.plan.steps[*later].id)
    }

    pub(super) fn await_orders(
        &mut self,
        stop: &Stop,
        work: &mut Work,
        site: &dyn Site,
    ) -> Result<Option<Wait>, Ending> {
        let Some(id) = self.run.resident() else { return Ok(None) };
        let (is_paused, wakes) = Order::standing(id, site);
        if self.run.is_witnessed() && work.placement.is_paused != is_paused {
            work.placement.is_paused = is_paused;
            self.dirty = true;
            self.revise(work);
        }
        if wakes > work.round.forced {
            (work.round.forced, work.round.is_forced) = (wakes, true);
        }
        self.situation.waiting_for = Some(match self.asleep_for(stop, site) {
            _ if work.round.is_forced => return Ok(None),
            _ if is_paused => "an operator to resume it".into(),
            Some(later) => format!("step `{later}` to finish"),
            _ => return Ok(None),
        });
        work.round.ready = None;
        Ok(Some(self.wait_at(stop, work, self.run.deadline(), site)))
    }

    /// Stores the resident's final record. The next call to `handle` sees the record and returns `Release`.
    pub(super) fn bequeath(&mut self, id: RunId, record: Record, site: &dyn Site) -> Next {
        site.topic_records(&topics::resident(id), topics::MESSAGES)
            .iter()
            .for_each(|(key, _)| self.discard(id, receipt_of(key)));
        [topics::MESSAGES, topics::TUPLES].iter().for_each(|prefix| self.discard(id, prefix));
        self.put(id, END, to_json(&Record { resident: Some(Residence::Ended), ..record }));
        Next::Sleep(site.now())
    }

    /// Whether this is a resident that has ended, or that another host has taken.
    pub(super) fn has_gone(&self, site: &dyn Site) -> bool {
        let Some((id, placement)) = self.run.resident().zip(self.phase.placement()) else { return false };
        read(id, END, site).is_some()
            || placement.leaving.is_some() && read(id, &topics::moved(placement.moves), site).is_some()
    }

    /// The run is back on a resident's host.
    pub(super) fn call_on(&mut self, stop: &Stop, resident_call: ResidentCall, work: Work, site: &dyn Site) -> Next {
        let Some(id) = self.run.due_resident() else { return Next::Release };
        if let Some(next) = self.follow_restart(site) {
            return next;
        }
        let slept = self.run.plan.steps[stop.step].after.iter().any(|other| *other > stop.step);
        // A resident leaves its last record before it is released, so this is read first.
        let is_here = site.has_resident(id);
        let may_restart = self.run.is_witnessed() && self.run.plan.steps[stop.step].range().is_some();
        let account = read(id, END, site).and_then(|record| serde_json::from_slice::<Record>(&record).ok());
        let moved = self
            .run
            .route
            .called()
            .and_then(|it| serde_json::from_slice(&read(id, &topics::moved(it.moves), site)?).ok());
        match (resident_call, account) {
            (ResidentCall::Wake, _) if read(id, WOKEN, site).is_none() => self.write(id, WOKEN, Vec::new()),
            (ResidentCall::Wake, _) => {
                let woken = Ending { resident: Some(Residence::Woken), ..Ending::success(json!({"id": id})) };
                self.conclude(stop, work, woken, site)
            }
            (_, Some(record)) => {
                // An entry is dated within the certificate that signs it, which may have been renewed since.
                let ended = record.ended.max(site.signer().identity.not_before).min(site.now());
                self.sign_record(stop, Record { ended, host: stop.host.clone(), ..record }, (None, Vec::new()), site);
                self.depart(site)
            }
            _ if let Some(Moved { host, moves }) = moved => {
                let follows = Ending {
                    resident: Some(Residence::Moved),
                    ..Ending::success(json!({"id": id, "host": host, "moves": moves}))
                };
                self.conclude(stop, work, follows, site)
            }
            _ if let Some((halt, why)) = self.halt(site.now()) => {
                self.conclude(stop, work, self.not_begun(halt, why), site)
            }
            _ if !is_here && !may_restart => {
                let outcome = if self.run.is_witnessed() { Outcome::Lost } else { Outcome::Interrupted };
                let why = "its host has lost the resident, having been rebuilt, restored or damaged";
                self.conclude(stop, work, Ending::failure(outcome, why), site)
            }
            // It has been started again from before it was woken.
            (ResidentCall::Await, _) if slept && read(id, WOKEN, site).is_none() => self.write(id, WOKEN, Vec::new()),
            (ResidentCall::Dismiss, _) if read(id, DISMISSED, site).is_none() => {
                self.write(id, DISMISSED, "its run dismissed it".into())
            }
            _ => {
                self.situation.waiting_for = Some(format!("resident {id} to end"));
                Next::Wait(self.wait(self.run.deadline()))
            }
        }
    }
}
