//! Finds the calls of a worklet that its hosts would deny or do not define, before a run meets them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use serde::{Deserialize as _, Serialize};
use serde_json::Value;
use wvm_gauges::{Gauge, GaugeSpec};
use wvm_protocol::{GrantQuestion, Host, HostGrants, routes};
use wvm_types::{Blob, Capability, Name, Problems, Selector, limits, text::some_of};
use wvm_worklet::{Plan, Step, Target, Visit};

use super::{AppliedDocument, Operator};

/// A worklet with all that is known of its launch.
pub struct Route<'a> {
    /// What a denial is about, such as `gauge web-down`.
    pub subject: String,
    pub plan: &'a Plan,
    /// Those that are fixed.
    pub params: Value,
    /// The hosts that may launch it.
    pub origins: Selector,
    /// The hosts that each of some other parameters is filled from.
    pub open_hosts: BTreeMap<String, Selector>,
}

/// The hosts that a step may go to.
#[derive(Clone)]
struct Reach {
    hosts: Vec<Name>,
    /// If not, the step is only at fault when none of them would allow it.
    may_visit_each: bool,
}

/// One call that a step may make.
struct Demand {
    subject: String,
    step: String,
    need: Capability,
    reach: Reach,
}

#[derive(Serialize)]
pub struct Denial {
    pub subject: String,
    /// The worklet's name and the step's.
    pub step: String,
    pub capability: Capability,
    pub hosts: Vec<Name>,
    /// What the first of those hosts says.
    pub why: String,
}

/// The first line of a reason, less any advice that goes on in further lines.
pub fn without_advice(why: &str) -> &str {
    let line = why.lines().next().unwrap_or_default();
    line.split_once(" To allow it").map_or(line, |(reason, _)| reason.trim_end_matches('.'))
}

impl Denial {
    pub fn describe(&self) -> String {
        format!("step {} would be denied on {}: {}", self.step, some_of(&self.hosts), without_advice(&self.why))
    }
}

#[derive(Default, Serialize)]
pub struct Denials {
    pub denials: Vec<Denial>,
    /// The hosts of those steps that did not say what they allow.
    pub unchecked: BTreeSet<Name>,
}

impl Route<'_> {
    fn reach(&self, step: &Step, earlier: &[Reach], members: &[Host]) -> Reach {
        let among = |selectors: &[&Selector], may_visit_each| {
            let all = || selectors.iter().copied().chain(&step.within);
            let fitting = members.iter().filter(|host| all().all(|it| it.fits(&host.name, &host.labels)));
            Reach { hosts: fitting.map(|host| host.name.clone()).collect(), may_visit_each }
        };
        let is_conditional =
            |step: &Step| step.guard.as_ref().is_some_and(|it| it.reads(&["host"]) || it.reads(&["params"]));
        let previous = earlier.len().checked_sub(1).map(|index| (&self.plan.steps[index], &earlier[index]));
        let mut reach = match &step.target {
            Target::Origin => among(&[&self.origins], true),
            Target::Here => match previous {
                None => among(&[&self.origins], true),
                Some((before, reach)) if before.visit == Visit::One && before.guard.is_none() => reach.clone(),
                Some(_) => among(&[], false),
            },
            Target::Step(index) => earlier[*index].clone(),
            target if let Some(selector) = target.selector(&self.params) => among(&[&selector], true),
            target if let Some(Ok(hosts)) = target.named(&self.params) => Reach { hosts, may_visit_each: true },
            Target::Names(names)
                if let Some((name, param)) =
                    self.plan.params.iter().find(|(name, _)| names.reads_path(&["params", name])) =>
            {
                let bounds = Vec::from_iter(param.within.iter().chain(self.open_hosts.get(name)));
                among(&bounds, !bounds.is_empty())
            }
            _ => among(&[], step.within.is_some()),
        };
        reach.may_visit_each &= !is_conditional(step) && earlier.len() < self.plan.main && !self.plan.is_program();
        reach
    }

    /// It leaves out the calls of children, and those whose resource is only known at the launch.
    fn demands(&self, members: &[Host]) -> Vec<Demand> {
        let (mut reaches, mut demands) = (Vec::new(), Vec::new());
        for step in &self.plan.steps {
            let reach = self.reach(step, &reaches, members);
            let actions = step.action.iter().chain(&step.undo);
            let mut needs = Vec::from_iter(actions.flat_map(|action| action.needs(&self.params).unwrap_or_default()));
            needs.dedup();
            let name = format!("{}/{}", self.plan.name, step.id);
            let demand =
                |need| Demand { subject: self.subject.clone(), step: name.clone(), need, reach: reach.clone() };
            demands.extend(needs.into_iter().map(demand));
            reaches.push(reach);
        }
        demands
    }
}

fn demands_of_gauge(document: &AppliedDocument, members: &[Host]) -> Result<Vec<Demand>> {
    let Some(spec) = &document.deployment.gauge else { return Ok(Vec::new()) };
    let gauge = Gauge::compile(&GaugeSpec::deserialize(spec)?, &mut Problems::default());
    let mut demands = Vec::new();
    for (rule, launch) in gauge.launches() {
        let Some(charter) = document.charters.get(&launch.template()) else { continue };
        let plan = Plan::new(serde_json::from_str(charter.manifest.get())?).map_err(|why| anyhow!("{why}"))?;
        let from_event = launch.open().into_iter().filter(|param| launch.reads_event_host(param));
        let route = Route {
            subject: format!("gauge {}", gauge.name),
            plan: &plan,
            params: charter.params.clone().into(),
            origins: gauge.launchers(rule).clone(),
            open_hosts: from_event.map(|param| (param, gauge.on.clone())).collect(),
        };
        demands.extend(route.demands(members));
    }
    Ok(demands)
}

impl Denials {
    fn judge(&mut self, Demand { subject, step, need, reach }: Demand, answers: &BTreeMap<Name, HostGrants>) {
        let key = need.to_string();
        let denied = Vec::from_iter(reach.hosts.iter().filter_map(|it| Some((it, answers.get(it)?.denied.get(&key)?))));
        let silent = Vec::from_iter(reach.hosts.iter().filter(|host| !answers.contains_key(*host)));
        let is_open = reach.may_visit_each || denied.len() + silent.len() == reach.hosts.len();
        self.unchecked.extend(silent.into_iter().filter(|_| is_open).cloned());
        let is_known =
            self.denials.iter().any(|it| (&it.subject, &it.step, &it.capability) == (&subject, &step, &need));
        if let Some((_, why)) = denied.first().filter(|_| reach.may_visit_each || denied.len() == reach.hosts.len())
            && !is_known
        {
            let hosts = denied.iter().map(|(host, _)| (*host).clone()).collect();
            self.denials.push(Denial { subject, step, capability: need, hosts, why: why.to_string() });
        }
    }
}

impl Operator {
    /// `signer` is the certificate of the operator whose grants count.
    async fn add_denials(&self, found: &mut Denials, mut demands: Vec<Demand>, signer: &Blob) -> Result<()> {
        while !demands.is_empty() {
            let page = Vec::from_iter(demands.drain(..demands.len().min(limits::NEEDS_ASKED)));
            let needs = BTreeMap::from_iter(page.iter().map(|it| (it.need.to_string(), it.need.clone())));
            let question = GrantQuestion {
                on: Selector::Labels(Vec::new()),
                operator: Some(signer.clone()),
                needs: needs.into_values().collect(),
            };
            let answers = match self.call(routes::GRANTS.json(&question)).await {
                // A host of release 0.1 cannot ask.
                Err(why) if why.is_not_found() => Vec::new(),
                answers => answers?.hosts,
            };
            let answers = answers.into_iter().map(|it| (it.host.clone(), it)).collect();
            for demand in page {
                found.judge(demand, &answers);
            }
        }
        Ok(())
    }

    /// What would be denied to this operator.
    pub async fn denials_of_route(&self, route: &Route<'_>, members: &[Host]) -> Result<Denials> {
        let mut found = Denials::default();
        self.add_denials(&mut found, route.demands(members), &self.signer().identity.certificate).await?;
        Ok(found)
    }

    /// What would be denied to the signer of each gauge among these documents.
    pub async fn denials_of_gauges(
        &self,
        documents: impl IntoIterator<Item = &AppliedDocument>,
        members: &[Host],
    ) -> Result<Denials> {
        let mut by_signer = BTreeMap::<&[u8], Vec<Demand>>::new();
        for document in documents {
            by_signer.entry(&document.signer.certificate).or_default().extend(demands_of_gauge(document, members)?);
        }
        let mut found = Denials::default();
        for (signer, demands) in by_signer {
            self.add_denials(&mut found, demands, &signer.into()).await?;
        }
        Ok(found)
    }
}
