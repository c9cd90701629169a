//! A step's children: the host launches them, waits for their ends, and sends them back to undo if the parent does.

use serde_json::{Value, json};
use wvm_types::{Name, Outcome, RunId, limits, text::join};

use super::{Custody, Ending, Failure, Next, Success, Work};
use crate::{
    Call, CallResult, Record, Run, Site, Status,
    route::Stop,
    topics::{self, RecordChange, TopicRecord},
};

fn failed(why: impl ToString) -> Ending {
    Ending::failure(Outcome::Failed, why)
}

/// How many of the children that it waits for a run names.
const NAMED: usize = 8;

impl Custody {
    /// Whether this is a child which nothing waits for any more. An operator has resolved its parent, or the parent has
    /// been taken over from the host that launched it.
    pub(super) fn is_disowned(&self, site: &dyn Site) -> bool {
        let ancestors = &self.run.ancestors;
        let launchers = ancestors.iter().skip(1).map(|it| &it.origin).chain([&self.run.origin]);
        ancestors.iter().zip(launchers).any(|(ancestor, launcher)| {
            let topic = topics::run(ancestor.id);
            if ancestor.is_witnessed {
                let covers = |(epoch, hosts): (i64, Option<Vec<Name>>)| {
                    epoch > ancestor.epoch && hosts.is_none_or(|hosts| hosts.contains(launcher))
                };
                let records = site.topic_records(&topic, topics::DISOWNED);
                return records.iter().any(|(_, json)| serde_json::from_slice(json).is_ok_and(covers));
            }
            let epochs = site.topic_records(&topic, topics::EPOCHS);
            epochs.iter().any(|(_, epoch)| serde_json::from_slice(epoch).is_ok_and(|epoch: i64| epoch > ancestor.epoch))
        })
    }

    pub(super) fn tend_children(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Result<Next, Ending> {
        let (run, step) = (&self.run, &self.run.plan.steps[stop.step]);
        let is_first = !std::mem::replace(&mut work.forked, true);
        if is_first && stop.undoes.is_none() {
            let host = if step.reads("host") { site.facts() } else { Value::Null };
            let scope = self.scope(work, site).with("host", &host);
            let launch = |child: &crate::Child| {
                let launched = site.verifier().launch_child(run, child, child.params(&scope).map_err(failed)?, site);
                launched.map_err(|why| failed(format!("{} cannot be launched: {why}", child.plan.name)))
            };
            let children = step.children.iter().map(launch).collect::<Result<Vec<Run>, Ending>>()?;
            work.children = children.iter().map(|child| child.id).collect();
            return Ok(Next::Fork(children));
        }
        let ids = stop.undoes.map_or(&work.children, |place| &run.trail[place].children).clone();
        // The topic record of its latest epoch.
        let topic_record = |id: &RunId| site.topic_records(&topics::run(run.id), &topics::child(*id)).pop();
        let (topic_records, mut out): (Vec<_>, Vec<RunId>) =
            (ids.iter().filter_map(topic_record).collect(), ids.clone());
        out.retain(|id| topic_records.iter().all(|(key, _)| !key.starts_with(&topics::child(*id))));
        if !out.is_empty() && stop.undoes.is_none() {
            return Ok(self.await_children(&out, "end", site));
        }
        let open = |(_, envelope): &(String, Vec<u8>)| site.verifier().open(envelope).map_err(failed);
        let children = topic_records.iter().map(open).collect::<Result<Vec<Run>, Ending>>()?;
        let standing =
            children.iter().filter(|child| stop.undoes.is_some() && child.verdict() == Some(Status::Succeeded));
        let standing: Vec<&Run> = standing.collect();
        let revoked = Vec::from_iter(standing.iter().filter_map(|child| self.revoke_once(child, site)));
        match standing[..] {
            [] if out.is_empty() => Err(self.end_with(stop, work, &children, site)),
            [] => Err(failed(format!("this host no longer has the report of child {}", join(out, ", ")))),
            _ if !revoked.is_empty() => Ok(Next::Fork(revoked)),
            _ => Ok(self.await_children(&standing.iter().map(|child| child.id).collect::<Vec<_>>(), "be undone", site)),
        }
    }

    /// Once for each epoch of the child. A parent that is resolved comes to its undo again while the child may be
    /// undoing already, and a child that is resolved may succeed again after it was sent to undo.
    fn revoke_once(&mut self, child: &Run, site: &dyn Site) -> Option<Run> {
        let (topic, key) = (topics::run(self.run.id), topics::revoked(child.id, child.epoch()));
        site.first_topic_record(&topic, &key).is_none().then(|| {
            // It lasts as long as the child's report, which would otherwise be revoked again.
            let keep_until = child.last_moment().max(self.run.last_moment()).max(site.now()) + topics::REMEMBER;
            self.record_changes.push(RecordChange::Put(TopicRecord { topic, key, body: Vec::new(), keep_until }));
            child.clone().revoke(site)
        })
    }

    /// It waits even past its expiry, since a child may have changed hosts, and ends by itself then.
    fn await_children(&mut self, out: &[RunId], to: &str, site: &dyn Site) -> Next {
        let more = if out.len() > NAMED { format!(" and {} more", out.len() - NAMED) } else { String::new() };
        let named = join(out.iter().take(NAMED), ", ");
        let noun = if out.len() == 1 { "run" } else { "runs" };
        self.situation.waiting_for = Some(format!("child {noun} {named}{more} to {to}"));
        Next::Wait(self.wait(site.now() + limits::LONGEST_SPAN))
    }

    fn end_with(&self, stop: &Stop, work: &mut Work, children: &[Run], site: &dyn Site) -> Ending {
        let (step, mut output, mut error) = (&self.run.plan.steps[stop.step], json!({}), None);
        (work.attempts, work.children) = (1, children.iter().map(|child| child.id).collect());
        for (spec, child) in step.children.iter().zip(children) {
            let report = child.report(&self.situation);
            let is_wrong = if stop.undoes.is_some() {
                report.status == Status::UndoFailed
            } else {
                report.status != Status::Succeeded
            };
            if is_wrong {
                let failed_undo = report.trail.iter().find(|it| it.undo && it.outcome != Outcome::Undone);
                let why = failed_undo.map_or(&report.error, |undo| &undo.error).as_deref().unwrap_or_default();
                error.get_or_insert(format!("child {} ({}) ended as {}: {why}", report.name, report.id, report.status));
            }
            for call in child.trail.iter().flat_map(|it| it.calls.iter()).filter(|it| it.result == CallResult::Withheld)
            {
                work.calls.record(call.capability.clone(), call.effect, call.result);
            }
            work.remains.extend(child.standing_changes().map(|left| left.within(&report.name)));
            let last = report.trail.iter().rfind(|it| it.control.is_none() && !it.undo).map(|it| &it.output);
            let last = if child.plan.is_program() { child.output() } else { last };
            let mut summary = json!({"id": report.id, "status": report.status, "state": report.state, "output": last});
            if step.permit.is_some() {
                let calls =
                    child.records().flat_map(|it| it.calls.iter().map(move |call| (it, call))).take(limits::PAGE);
                let describe = |(it, call): (&Record, &Call)| json!({"step": it.step, "host": it.host, "capability": call.capability, "result": call.result, "count": call.count});
                summary["calls"] = calls.map(describe).collect();
            }
            *if spec.id.is_empty() { &mut output } else { &mut output[&spec.id] } = summary;
        }
        let withheld = self.run.route.withheld || work.calls.withheld();
        let ended = match (error, limits::check_json("what the children gave", &output, limits::OUTPUT_BYTES)) {
            (error, Err(why)) => Err(Failure::new(Outcome::Failed, error.unwrap_or(why))),
            (Some(error), _) => Err(Failure { output, ..Failure::new(Outcome::Failed, error) }),
            (None, _) => self.ensure(stop, work, Success { output, state: None }, withheld, site),
        };
        match ended {
            Ok(success) => Ending::success(success.output),
            Err(Failure { error, output, .. }) => {
                Ending { output, halt: self.halt(site.now()).map(|(halt, _)| halt), ..failed(error) }
            }
        }
    }
}
