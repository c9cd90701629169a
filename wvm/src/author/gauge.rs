//! A gauge as its author has it, with the worklets that its rules dispatch, and the signing of all that.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    path::Path,
};

use anyhow::Result;
use wvm_adapters::catalogue;
use wvm_fleet::clock;
use wvm_gauges::{Deployment, Gauge, GaugeSpec, Rule};
use wvm_types::{Name, Object, Problems, Signed, Signer};
use wvm_worklet::{Bounds, Mandate, Modules};

use super::{
    Worklet,
    junctions::{self, Own},
};
use crate::{files, operator::Uploads};

pub const GAUGE_FILE: &str = "gauge.toml";

pub struct GaugeFiles {
    spec: GaugeSpec,
    pub gauge: Gauge,
    modules: Modules,
    pub uploads: Uploads,
    /// By each rule's `dispatch`.
    worklets: BTreeMap<String, Worklet>,
    /// For each rule, the parameters that are signed.
    fixed: Vec<Object>,
}

impl GaugeFiles {
    /// `path` is a gauge's file, or the folder of one.
    pub fn load(path: &Path, own: Own) -> Result<Self> {
        let file = if path.is_dir() { path.join(GAUGE_FILE) } else { path.to_owned() };
        let (source, dir) = (files::source(&file)?, files::folder_of(&file));
        let (spec, gauge) = source.load(|spec: GaugeSpec| {
            let mut problems = Problems::default();
            let gauge = Gauge::compile(&spec, &mut problems);
            junctions::check(gauge.probes.iter().map(|probe| &probe.action), &mut problems);
            for (path, need) in gauge.probes.iter().flat_map(|probe| probe.action.outlines()) {
                if catalogue::check(need.as_pattern()).is_ok() && need.effect() == Some(wvm_types::Effect::Change) {
                    problems
                        .add(path, format!("`{need}` is a change, and a probe may only read: make it in a worklet"));
                }
            }
            for rule in gauge.rules.iter().filter(|rule| !dir.join(&rule.dispatch).exists()) {
                let why = format!(
                    "there is no {}: name a worklet's folder or file, relative to this file",
                    dir.join(&rule.dispatch).display()
                );
                problems.add(format!("{}/dispatch", rule.path), why);
            }
            problems.finish((spec, gauge))
        })?;
        let actions: Vec<_> = gauge.probes.iter().map(|probe| &probe.action).collect();
        let (modules, mut uploads) = junctions::modules(&actions, (&source, dir), own)?;
        let (mut worklets, mut fixed, mut problems) = (BTreeMap::new(), Vec::new(), Problems::default());
        for rule in &gauge.rules {
            let worklet = match worklets.entry(rule.dispatch.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => place.insert(Worklet::load(&dir.join(&rule.dispatch), own)?),
            };
            uploads.extend(worklet.uploads.clone());
            fixed.extend(
                problems.take(format!("{}/params", rule.path), worklet.plan.params.bind(&rule.fixed, &open(rule))),
            );
        }
        source.load(|_: serde::de::IgnoredAny| problems.finish(()))?;
        Ok(Self { spec, gauge, modules, uploads, worklets, fixed })
    }

    /// Where an event could choose what a worklet is allowed to do.
    pub fn warnings(&self) -> Vec<String> {
        let of_rule = |rule: &Rule| {
            let plan = &self.worklets[&rule.dispatch].plan;
            let risky =
                open(rule).into_iter().filter(|name| plan.params.is_unbounded(name) && plan.rights_depend_on(name));
            let warn = |name| {
                format!(
                    "rule {} fills `{name}` from the event, and that names a capability: bound it with `one_of` or `pattern`",
                    rule.id
                )
            };
            risky.map(warn).collect::<Vec<_>>()
        };
        self.gauge.rules.iter().flat_map(of_rule).collect()
    }

    pub fn sign(&self, signer: &Signer) -> Result<Signed> {
        let (gauge, issued) = (&self.gauge, clock::now());
        let template = |(rule, fixed): (&Rule, &Object)| {
            let bounds = Bounds {
                gauge: gauge.name.clone(),
                rule: rule.id.clone(),
                launchers: gauge.on.clone(),
                open: open(rule),
                budget: rule.budget,
                breaker: rule.breaker,
                until: (issued + gauge.lifetime).min(signer.identity.not_after),
            };
            (
                rule.id.clone(),
                signer.sign(&self.worklets[&rule.dispatch].charter(fixed.clone(), issued, Mandate::Template(bounds))),
            )
        };
        Ok(signer.sign(&Deployment {
            name: gauge.name.clone(),
            issued,
            gauge: Some(serde_json::to_value(&self.spec)?),
            modules: self.modules.clone(),
            templates: gauge.rules.iter().zip(&self.fixed).map(template).collect(),
        }))
    }
}

fn open(rule: &Rule) -> Vec<String> {
    rule.open.iter().map(|(name, _)| name.clone()).collect()
}

/// The document that takes a gauge off the fleet.
pub fn removal(name: Name, signer: &Signer) -> Signed {
    signer.sign(&Deployment {
        name,
        issued: clock::now(),
        gauge: None,
        modules: Modules::new(),
        templates: BTreeMap::new(),
    })
}
