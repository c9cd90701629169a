//! A step with `reboots`: its junction only asks for the reboot, and the step ends once the host has another boot id.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Effect, Outcome, Time, limits};

use super::{Custody, Ending, Next, Work};
use crate::{CallResult, Site, route::Stop, topics};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Reboot {
    /// The host's boot id when the attempt began.
    from: String,
    /// When the junction succeeded, if it has, and its output.
    pub asked: Option<Time>,
    output: Value,
}

fn boot_id(site: &dyn Site) -> Option<String> {
    site.facts()["boot_id"].as_str().map(str::to_owned)
}

impl Custody {
    /// Notes the boot id before an attempt that is to reboot the host. It is committed with the attempt's first mark.
    pub(super) fn expect_reboot(&self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Result<(), Ending> {
        if self.run.plan.steps[stop.step].reboots && stop.is_action() && !self.run.is_dry() {
            let why = "the step `reboots`, and this host's boot id cannot be read";
            let from = boot_id(site).ok_or_else(|| Ending::failure(Outcome::Failed, why))?;
            work.reboot = Some(Reboot { from, asked: None, output: Value::Null });
        }
        Ok(())
    }

    /// Has a step wait for its reboot instead of ending with its junction's success.
    pub(super) fn defer_to_reboot(&mut self, work: &mut Work, ending: Ending, now: Time) -> Result<Next, Ending> {
        let Some(reboot) = work.reboot.as_mut() else { return Err(ending) };
        reboot.asked = Some(now);
        reboot.output = ending.output;
        work.round.state = ending.state;
        self.dirty = true;
        Ok(Next::Sleep(now))
    }

    /// Ends a step whose host has rebooted, or waits for that. It gives `None` if no reboot has been asked for.
    pub(super) fn await_reboot(
        &mut self,
        stop: &Stop,
        work: &mut Work,
        site: &dyn Site,
    ) -> Result<Option<Next>, Ending> {
        let Some(reboot) = work.reboot.clone().filter(|it| it.asked.is_some() || !work.marks.is_empty()) else {
            return Ok(None);
        };
        let now = site.now();
        let has_rebooted = boot_id(site).is_some_and(|id| id != reboot.from);
        if has_rebooted && !work.marks.is_empty() {
            // The reboot took the junction with it, which is what it was for.
            work.attempts += 1;
            for change in work.marks.drain(..) {
                work.calls.record(change, Some(Effect::Change), CallResult::Done);
            }
        } else if reboot.asked.is_none() {
            return Ok(None);
        }

        if let Some(too_slow) = self.too_slow(stop, work, now) {
            return Err(too_slow);
        }
        if has_rebooted {
            work.note("the host has rebooted".into());
            return Err(Ending::success(reboot.output));
        }
        if let Some((halt, why)) = self.halt(now) {
            let why = format!("{why} while waiting for the host to reboot");
            return Err(Ending { halt: Some(halt), ..Ending::failure(Outcome::Interrupted, why) });
        }
        let limit = self.too_slow_at(stop, work).unwrap_or(reboot.asked.unwrap_or(now) + limits::REBOOT);
        if now >= limit {
            let why = format!("the host had not rebooted {} after it was told to", limits::REBOOT);
            return Err(Ending::failure(Outcome::Timeout, why));
        }
        self.situation.waiting_for = Some("the host to reboot".into());
        // A daemon touches this topic when it starts.
        let mut wait = self.wait(limit.min(self.run.deadline()));
        wait.topics.push(topics::MAINTENANCE.into());
        Ok(Some(Next::Wait(wait)))
    }
}
