//! The control steps around a step that whichever host has the run sees to: its guard, its approval, its survey and its `next`.

use serde_json::Value;
use wvm_types::{Outcome, Signed, Time, limits};

use super::{Custody, Ending, Input, Next, Phase, Work};
use crate::{ControlStep, Halt, Site, approval::Tally, route::Stop, topics};

impl Custody {
    /// Settles a guard or a `next`, which need nothing but the run.
    pub(super) fn settle(&self, stop: &Stop, work: &mut Work, now: Time) -> Ending {
        let run = &self.run;
        let settled = match stop.control {
            Some(ControlStep::Guard) if let Err(why) = run.check_passes(stop.step) => {
                return Ending { halt: Some(Halt::Full), ..Ending::failure(Outcome::Failed, why) };
            }
            Some(ControlStep::Guard) => run.may_enter(stop.step, now).map(|holds| match holds {
                true => Ending::success(Value::Null),
                false => Ending::skipped(),
            }),
            _ => run.choose_branch(stop.step, now).map(|place| Ending::success(place.into())),
        };
        match settled {
            Ok(ending) => ending,
            Err(why) if run.route.withheld => work.excuse(Ending::failure(Outcome::Failed, why)),
            Err(why) => Ending::failure(Outcome::Failed, why),
        }
    }

    pub(super) fn survey(&mut self, stop: &Stop, since: Time, input: Input, site: &dyn Site) -> Next {
        let Input::Surveyed(loads) = input else {
            let hosts = self.run.candidates(stop.step, site).unwrap_or_default();
            return Next::Survey(hosts.into_iter().take(limits::SURVEYED).collect());
        };
        let loads = loads.into_iter().map(|(host, load)| (host.to_string(), load.into())).collect();
        self.conclude(stop, Work::since(since), Ending::success(Value::Object(loads)), site)
    }

    fn tally(&self, site: &dyn Site) -> Option<Tally> {
        let topic_records = site.topic_records(&topics::run(self.run.id), &topics::decisions(self.run.point()));
        let decisions: Vec<Signed> =
            topic_records.iter().filter_map(|(_, json)| serde_json::from_slice(json).ok()).collect();
        Some(site.verifier().tally(&self.run, self.run.awaited_approval()?, &decisions))
    }

    pub(super) fn ask(&mut self, stop: &Stop, since: Time, site: &dyn Site) -> Next {
        let (now, mut work) = (site.now(), Work::since(since));
        let within = self.run.awaited_approval().and_then(|approval| approval.within);
        let limit = within.map_or(self.run.expires, |within| self.run.expires.min(since + within));
        let ending = match (self.halt(now), self.tally(site)) {
            (Some((halt, why)), _) => self.not_begun(halt, format!("{why} while waiting for approval")),
            _ if self.run.is_dry() => {
                work.notes.push("a real run would wait here for approval".into());
                Ending::success(Value::Null)
            }
            (_, None) => return self.depart(site),
            (_, Some(Tally::Approved(signatures, output))) => Ending { signatures, ..Ending::success(output) },
            (_, Some(Tally::Denied(signature, why))) => {
                Ending { signatures: vec![signature], ..Ending::failure(Outcome::Denied, why) }
            }
            (_, Some(Tally::Open(needed))) if now >= limit => {
                Ending::failure(Outcome::Timeout, format!("gave up waiting for {needed}"))
            }
            (_, Some(Tally::Open(needed))) => {
                (self.phase, self.situation.waiting_for) = (Phase::Asking { since }, Some(needed));
                return Next::Wait(self.wait(limit));
            }
        };
        self.conclude(stop, work, ending, site)
    }
}
