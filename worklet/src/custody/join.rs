//! `visit = "all"`: the run stays on one host while a clone goes to each host of a wave, and brings back its entry.
//!
//! A clone is a custody like any other, so promises 1 to 3 hold for each of them.

use serde_json::Value;
use wvm_types::{Name, Outcome, Span, Time, limits, text::join};

use super::{Custody, Ending, Next, Phase, Work};
use crate::{Record, Site, route::Stop, topics};

/// How long a wave may take before the run says whom it waits for.
const QUIET: Span = Span::seconds(3);
const NAMED: usize = 8;

impl Custody {
    pub(super) fn join(
        &mut self,
        stop: &Stop,
        (since, forked): (Time, bool),
        mut held_back: Vec<Name>,
        site: &dyn Site,
    ) -> Next {
        self.adopt(site);
        if self.run.clones_out().is_empty() || !forked {
            // An edit moves the point that clones are chained to, so none is made while they are out.
            if self.amend(forked, site).0 {
                return self.depart(site);
            }
        }
        let (run, now) = (&self.run, site.now());
        let (out, limit) = (run.clones_out(), run.plan.steps[stop.step].join.within.map(|within| since + within));
        if out.is_empty() {
            let ending = match run.route.falls_short(&run.plan) {
                true => Ending::failure(Outcome::Failed, "too few visits succeeded for its `join`"),
                false => Ending::success(Value::Null),
            };
            return self.conclude(stop, Work::since(since), ending, site);
        }
        if !forked {
            return self.fork(since, out.to_vec());
        }
        if run.route.shortfall(&run.plan) == Some(0) {
            return self.go_without(stop, since, Outcome::Skipped, site);
        }
        if limit.is_some_and(|limit| now >= limit) {
            return self.go_without(stop, since, Outcome::Timeout, site);
        }
        held_back.retain(|host| out.contains(host));
        if !held_back.is_empty() && self.room_for_clones(&held_back) > 0 {
            return self.fork(since, held_back);
        }
        // With no limit it waits even past its expiry, since a clone may have changed its host.
        let limit = limit.unwrap_or(now + limits::LONGEST_SPAN);
        if now < since + QUIET {
            return Next::Wait(self.wait(limit.min(since + QUIET)));
        }
        let more = if out.len() > NAMED { format!(" and {} more", out.len() - NAMED) } else { String::new() };
        self.situation.waiting_for = Some(format!("{}{more} to finish", join(out.iter().take(NAMED), ", ")));
        Next::Wait(self.wait(limit))
    }

    /// Each clone has the whole envelope, so a large run has fewer out at once.
    fn room_for_clones(&self, held_back: &[Name]) -> usize {
        let most = (limits::CLONES_BYTES / self.run.envelope.size()).max(1);
        most.saturating_sub(self.run.clones_out().len() - held_back.len())
    }

    fn fork(&mut self, since: Time, mut hosts: Vec<Name>) -> Next {
        let held_back = hosts.split_off(self.room_for_clones(&hosts).min(hosts.len()));
        self.phase = Phase::Joining { since, forked: true, held_back };
        Next::Fork(hosts.into_iter().map(|host| self.run.clone().into_clone(host)).collect())
    }

    /// Takes the entries that clones have brought back. They were verified when they came.
    fn adopt(&mut self, site: &dyn Site) {
        let prefix = topics::joins(self.run.fork_point());
        for (position, key, entry) in site.topic_records_after(&topics::run(self.run.id), &prefix, self.joined_until) {
            self.joined_until = position;
            if self.run.clones_out().iter().any(|host| host.as_str() == &key[prefix.len()..])
                && let Ok(entry) = serde_json::from_slice(&entry)
            {
                self.dirty |= site.verifier().extend(&mut self.run, entry).is_ok();
            }
        }
    }

    /// Signs for the clones that are still out, and calls them back.
    fn go_without(&mut self, stop: &Stop, since: Time, outcome: Outcome, site: &dyn Site) -> Next {
        let (hosts, step) = (self.run.clones_out().to_vec(), &self.run.plan.steps[stop.step]);
        let why = |text: &str, of: Outcome| (outcome == of).then(|| text.to_owned());
        let record = Record {
            started: since,
            is_unaccounted: step.may_change() && !self.run.is_dry(),
            error: why("it was not back within the time of its `join`", Outcome::Timeout),
            notes: why("its `join` had enough without it", Outcome::Skipped).into_iter().collect(),
            ..Record::new(&step.id, outcome, site.now())
        };
        for host in &hosts {
            self.run.append(Record { host: Some(host.clone()), ..record.clone() }, (None, Vec::new()), site);
        }
        self.dirty = true;
        Next::Recall(hosts)
    }

    /// Whether this is a clone that its run has gone on without.
    pub(super) fn is_recalled(&self, site: &dyn Site) -> bool {
        let run = &self.run;
        let is_out = run.branch().is_some() && run.stays.is_none() && run.route.stop().is_some();
        is_out
            && !site.topic_records(&topics::run(run.id), &topics::recall(run.fork_point(), run.last_hop())).is_empty()
    }
}
