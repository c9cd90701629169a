//! Which hosts a step goes to.

use std::{borrow::Cow, cmp::Reverse};

use serde::Deserialize as _;
use serde_json::Value;
use wvm_types::{
    Digest, Name, Selector, Several, limits,
    text::{clip, join},
};

use crate::{
    ControlStep, Run, Step, Visit, World,
    route::Stop,
    target::{self, Target},
};

/// A step's `prefer`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Preference {
    #[default]
    Any,
    LeastLoaded,
    /// Sharing these labels with the host that chooses, the first of them above all.
    Near(Vec<Name>),
}

impl Preference {
    pub fn parse(prefer: Option<&Value>) -> Result<Self, String> {
        match prefer {
            None => Ok(Self::Any),
            Some(word) if word == "least-loaded" => Ok(Self::LeastLoaded),
            Some(Value::Object(table)) if let (1, Some(keys)) = (table.len(), table.get("near")) => {
                Several::deserialize(keys).map(|keys| Self::Near(keys.to_vec())).map_err(|why| why.to_string())
            }
            _ => Err("write \"least-loaded\", or the labels to share, as in { near = [\"rack\", \"zone\"] }".into()),
        }
    }
}

impl Step {
    /// The hosts that its labels or its name find now.
    pub(crate) fn look_up(&self, params: &Value, world: &dyn World) -> Result<Vec<Name>, String> {
        let names = |hosts: &Selector| Vec::from_iter(world.members(hosts).iter().map(|it| it.identity.name.clone()));
        let found = match &self.target {
            Target::Tree(query) => world.locate(query)?,
            target if let Some(labels) = target.selector(params) => Some(names(&labels))
                .filter(|it| !it.is_empty())
                .ok_or_else(|| format!("no host matches `{labels}`: `wvm hosts` lists the labels"))?,
            _ => Vec::new(),
        };
        let Some(within) = &self.within else { return Ok(found) };
        let ranges = || [within].into_iter().chain(&self.undo_within);
        let is_inside = |host: &Name| ranges().all(|range| world.has(host, range));
        let (inside, outside): (Vec<Name>, Vec<Name>) = found.into_iter().partition(is_inside);
        if inside.is_empty() {
            let within = join(ranges(), "` and `");
            Err(format!("`on` finds {}, and not within `{within}`", clip(&join(outside, ", "), 200)))
        } else {
            Ok(inside)
        }
    }
}

impl Run {
    /// The hosts of a step where the charter and the trail settle them, so that any host can check a choice.
    pub(crate) fn settled_hosts(&self, step: usize) -> Option<Cow<'_, [Name]>> {
        Some(match &self.plan.steps[step].target {
            _ if let Some(given) = self.route.edits.hosts_of(step) => given.into(),
            _ if let Some(bound) = self.bound.get(&self.plan.steps[step].id) => bound.into(),
            Target::Here => std::slice::from_ref(&self.here).into(),
            Target::Origin => std::slice::from_ref(self.first_origin()).into(),
            Target::Step(earlier) => self.route.visited.get(earlier).map_or(&[][..], Vec::as_slice).into(),
            Target::Names(names) if names.reads_only(&["params", "event"]) && names.is_repeatable() => {
                target::names(names, &self.scope(self.launched, &Value::Null)).unwrap_or_default().into()
            }
            Target::Names(_) | Target::Labels(_) | Target::Selected(_) | Target::Tree(_) => return None,
        })
    }

    /// The hosts that match a step. For a visit to one of them, in an order that spreads runs over them.
    pub(crate) fn candidates(&self, index: usize, world: &dyn World) -> Result<Vec<Name>, String> {
        let step = &self.plan.steps[index];
        let mut hosts = match &step.target {
            _ if let Some(given) = self.route.edits.hosts_of(index) => given.to_vec(),
            _ if let Some(bound) = self.bound.get(&step.id) => bound.clone(),
            target if target.is_looked_up() => step.look_up(&self.params, world)?,
            Target::Names(names) => {
                let host = if names.reads("host") { world.facts() } else { Value::Null };
                target::names(names, &self.scope(world.now(), &host))?
            }
            _ => self.settled_hosts(index).unwrap_or_default().into_owned(),
        };
        hosts.retain(|host| !self.route.tried().contains(host));
        if step.visit == Visit::One && hosts.len() > 1 {
            let is_up = |host: &Name| {
                !self.route.silent.contains(host)
                    && world.members(&Selector::Host(host.clone())).iter().any(|member| member.is_available)
            };
            if hosts.iter().any(is_up) {
                hosts.retain(is_up);
            }
            // It is the same wherever it is computed, so prefetch can foresee it.
            let launched = self.launched.as_millis().to_le_bytes();
            hosts.sort_by_cached_key(|host| {
                Digest::of_parts(&[&self.envelope.charter.signature, &launched, host.as_str().as_bytes()])
            });
        }
        Ok(hosts)
    }

    /// The hosts that a step would visit if it left now, or why there are none.
    pub(crate) fn choose(&self, index: usize, world: &dyn World) -> Result<Vec<Name>, String> {
        let (step, mut hosts) = (&self.plan.steps[index], self.candidates(index, world)?);
        let load = |host: &Name| self.route.loads[host.as_str()].as_f64().unwrap_or(f64::INFINITY);
        match &step.prefer {
            Preference::Any => {}
            Preference::LeastLoaded => hosts.sort_by(|a, b| load(a).total_cmp(&load(b))),
            Preference::Near(keys) => hosts.sort_by_cached_key(|host| {
                let (mine, member) =
                    (&world.signer().identity.labels, world.members(&Selector::Host(host.clone())).pop());
                let shares = |key: &Name| {
                    member
                        .as_ref()
                        .is_some_and(|it| mine.contains_key(key) && it.identity.labels.get(key) == mine.get(key))
                };
                Reverse(keys.iter().map(shares).collect::<Vec<bool>>())
            }),
        }
        if step.visit == Visit::One {
            hosts.truncate(1);
        }
        match hosts.len() {
            0 if !self.route.tried().is_empty() => Err("it has failed on every host that it could be given to".into()),
            0 => Err("`on` names no host".into()),
            count if let Some(enough) = step.join.enough(count).filter(|enough| *enough > count) => {
                Err(format!("its `join` needs {enough} hosts, and only {count} match"))
            }
            count if count > limits::VISITS => {
                Err(format!("{count} hosts match, over the limit of {} visits", limits::VISITS))
            }
            _ => Ok(hosts),
        }
    }

    /// Up to `count` hosts that the run will probably visit, the nearest first.
    pub fn hosts_ahead(&self, world: &dyn World, count: usize) -> Vec<Name> {
        let is_forward = |stop: &Stop| {
            stop.undoes.is_none() && stop.resident_call.is_none() && stop.control != Some(ControlStep::Verdict)
        };
        let Some(stop) = self.route.stop().filter(is_forward) else {
            return Vec::new();
        };
        let first = match stop.control {
            None | Some(ControlStep::Join | ControlStep::Branch) => stop.step + 1,
            // A route function may ask for any of its junctions.
            Some(ControlStep::Program) => 0,
            _ => stop.step,
        };
        let later = (first..self.plan.main).take(count);
        let later = later.flat_map(|step| self.choose(step, world).unwrap_or_default());
        self.route.pending().cloned().chain(later).take(count).collect()
    }
}
