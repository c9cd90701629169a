//! `drop_off`: a copy of the run stays to do the step, and leaves its entry as a letter for when the run comes back.

use serde::{Deserialize, Serialize};
use serde_json::json;
use wvm_types::{Document, Kind, Name, Outcome, RunId, Time, to_json};

use super::{Custody, Ending, Next, Past, Phase, Wait, Work};
use crate::{
    Record, Residence, Site,
    mail::{self, Letter},
    route::{Business, Stop},
};

const ORDERS: &str = "order/";
const WOKEN: &str = "woken";
const DISMISSED: &str = "dismissed";
const END: &str = "end";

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
    pub fn letter(&self, operator: &Name, keep_until: Time) -> Letter {
        let (key, body) = match self.verb {
            Verb::Cancel => (DISMISSED.into(), format!("{operator} cancelled it").into()),
            verb => (format!("{ORDERS}{}", self.at), to_json(&verb)),
        };
        Letter { topic: mail::resident(self.resident), key, body, keep_until }
    }

    /// Whether a resident is paused, and how often it has been told to wake.
    pub fn standing(resident: RunId, site: &dyn Site) -> (bool, usize) {
        let orders = site.letters(&mail::resident(resident), ORDERS);
        let verbs: Vec<Verb> = orders.iter().filter_map(|(_, verb)| serde_json::from_slice(verb).ok()).collect();
        let is_paused = verbs.iter().rfind(|verb| **verb != Verb::Wake) == Some(&Verb::Pause);
        (is_paused, verbs.iter().filter(|verb| **verb == Verb::Wake).count())
    }
}

pub(super) fn dismissal(resident: RunId) -> (String, String) {
    (mail::resident(resident), DISMISSED.into())
}

fn read(resident: RunId, key: &str, site: &dyn Site) -> Option<Vec<u8>> {
    site.letters(&mail::resident(resident), key).pop().map(|(_, body)| body)
}

impl Phase {
    /// How many rounds have ended here, and the latest of them.
    pub fn rounds(&self) -> (u32, Option<&Past>) {
        if let Self::Working(work) = self { (work.round.ended, work.round.last.as_ref()) } else { (0, None) }
    }
}

impl Custody {
    fn write(&self, resident: RunId, key: &str, body: Vec<u8>) -> Next {
        let keep_until = self.run.last_moment();
        Next::Post(Letter { topic: mail::resident(resident), key: key.into(), body, keep_until })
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
            && !run.stays
            && !work.forked
        {
            let holds = guard.holds(&run.scope(site.now(), &site.facts()));
            if !holds.map_err(|why| Ending::failure(Outcome::Failed, format!("if {why}")))? {
                return Err(Ending::skipped());
            }
        }
        // A dry run does the step there and then.
        let leaves = step.jacket.drop_off && !run.stays && !run.is_dry();
        work.forked |= leaves;
        Ok(leaves.then(|| Next::Fork(vec![run.clone().into_resident()])))
    }

    /// Why this resident is to end, if it is.
    pub(super) fn dismissed(&self, site: &dyn Site) -> Option<String> {
        Some(String::from_utf8_lossy(&read(self.run.resident()?, DISMISSED, site)?).into_owned())
    }

    pub(super) fn await_orders(
        &mut self,
        stop: &Stop,
        work: &mut Work,
        site: &dyn Site,
    ) -> Result<Option<Wait>, Ending> {
        let Some(id) = self.run.resident() else { return Ok(None) };
        let (is_paused, wakes) = Order::standing(id, site);
        if wakes > work.round.forced {
            (work.round.forced, work.round.is_forced) = (wakes, true);
        }
        let later = self.run.plan.steps[stop.step].after.iter().find(|other| **other > stop.step);
        self.situation.waiting_for = Some(match later {
            _ if work.round.is_forced => return Ok(None),
            _ if is_paused => "an operator to resume it".into(),
            Some(later) if read(id, WOKEN, site).is_none() => {
                format!("step `{}` to finish", self.run.plan.steps[*later].id)
            }
            _ => return Ok(None),
        });
        work.round.ready = None;
        Ok(Some(self.wait_at(stop, work, self.run.deadline(), site)))
    }

    /// Leaves a resident's account of itself. Its next turn finds that, and releases it.
    pub(super) fn bequeath(&self, id: RunId, record: Record) -> Next {
        self.write(id, END, to_json(&Record { resident: Some(Residence::Ended), ..record }))
    }

    pub(super) fn has_bequeathed(&self, site: &dyn Site) -> bool {
        self.run.resident().is_some_and(|id| read(id, END, site).is_some())
    }

    /// The run is back on a resident's host.
    pub(super) fn call_on(&mut self, stop: &Stop, business: Business, work: Work, site: &dyn Site) -> Next {
        let Some(id) = self.run.due_resident() else { return Next::Release };
        let account = read(id, END, site).and_then(|record| serde_json::from_slice::<Record>(&record).ok());
        match (business, account) {
            (Business::Wake, _) if read(id, WOKEN, site).is_none() => self.write(id, WOKEN, Vec::new()),
            (Business::Wake, _) => {
                let woken = Ending { resident: Some(Residence::Woken), ..Ending::success(json!({"id": id})) };
                self.conclude(stop, work, woken, site)
            }
            (_, Some(record)) => {
                // An entry is dated within the certificate that signs it, which may have been renewed since.
                let ended = record.ended.max(site.signer().identity.not_before).min(site.now());
                self.sign_record(stop, Record { ended, ..record }, (None, Vec::new()), site);
                self.depart(site)
            }
            _ if let Some((halt, why)) = self.halt(site.now()) => {
                self.conclude(stop, work, self.not_begun(halt, why), site)
            }
            (Business::Dismiss, _) if read(id, DISMISSED, site).is_none() => {
                self.write(id, DISMISSED, "its run dismissed it".into())
            }
            _ => {
                self.situation.waiting_for = Some(format!("resident {id} to end"));
                let mut wait = self.wait(self.run.deadline());
                wait.topics.push(mail::resident(id));
                Next::Wait(wait)
            }
        }
    }
}
