//! A gauge as its author has it, with the worklets that its rules dispatch, and the signing of all that.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    path::Path,
    sync::Arc,
};

use anyhow::Result;
use wvm_adapters::catalogue;
use wvm_fleet::clock;
use wvm_gauges::{Deployment, Gauge, GaugeSpec, Launch, Rule};
use wvm_types::{Effect, Object, Problems, Rate, Signed, Signer, limits};
use wvm_worklet::{Bounds, Mandate, Modules};

use crate::{Uploads, files};
use crate::{
    Worklet,
    junctions::{self, Own},
    lint,
};

pub const GAUGE_FILE: &str = "gauge.toml";

pub struct GaugeFiles {
    spec: GaugeSpec,
    pub gauge: Arc<Gauge>,
    pub modules: Modules,
    pub uploads: Uploads,
    /// By the name of each launch's template: its worklet, and the parameters that are signed.
    pub worklets: BTreeMap<String, (Arc<Worklet>, Object)>,
    /// What the descriptors show to be wrong in its file, and in those of its worklets.
    lints: Vec<String>,
}

impl GaugeFiles {
    /// `path` is a gauge's file, or the folder of one.
    pub fn load(path: &Path, own: Own) -> Result<Self> {
        let file = if path.is_dir() { path.join(GAUGE_FILE) } else { path.to_owned() };
        let (source, dir) = (files::source(&file)?, files::folder_of(&file));
        let (spec, gauge) = source.load(|spec: GaugeSpec| {
            let mut problems = Problems::default();
            let gauge = Gauge::compile(&spec, &mut problems);
            check(&gauge, dir, &mut problems);
            problems.finish((spec, Arc::new(gauge)))
        })?;
        let (modules, mut uploads) = junctions::modules(&Vec::from_iter(gauge.actions()), (&source, dir), own)?;
        let (mut loaded, mut worklets, mut problems) = (BTreeMap::new(), BTreeMap::new(), Problems::default());
        for (_, launch) in gauge.launches() {
            let worklet = match (&launch.worklet, loaded.entry(launch.worklet.as_ref().ok())) {
                (Err(manifest), _) => Arc::new(Worklet::of_std(manifest)?),
                (Ok(_), Entry::Occupied(known)) => Arc::clone(known.get()),
                (Ok(file), Entry::Vacant(place)) => place
                    .insert(Arc::new(Worklet::load(&Worklet::locate(dir, file).map_err(anyhow::Error::msg)?, own)?))
                    .clone(),
            };
            uploads.extend(worklet.uploads.clone());
            let fixed = problems
                .take(format!("{}/params", launch.path), worklet.plan.params.bind(&launch.fixed, &launch.open()));
            worklets.insert(launch.template(), (worklet, fixed.unwrap_or_default()));
        }
        source.load(|_: serde::de::IgnoredAny| problems.finish(()))?;
        let mut lints = source.warnings(lint::gauge(&serde_json::to_value(&spec)?));
        lints.extend(loaded.values().flat_map(|worklet| worklet.lints()).cloned());
        Ok(Self { spec, gauge: gauge.clone(), modules, uploads, worklets, lints })
    }

    /// What `wvm check` says of a repair that would not be tried again, and of each worklet that the gauge dispatches.
    pub fn advice(&self) -> Vec<String> {
        let advise = |rule: &Rule| {
            format!(
                "rule {} fires once for each episode, so a repair that fails is not tried again: give it a `cooldown`",
                rule.id
            )
        };
        let of_worklets = self.worklets.values().filter_map(|(worklet, _)| worklet.advice());
        self.gauge.rules_that_repair_once().map(advise).chain(of_worklets).collect()
    }

    /// What is allowed and probably not meant, such as an event that could choose what a worklet is allowed to do.
    pub fn warnings(&self) -> Vec<String> {
        let of_launch = |(rule, launch): (&Rule, &Launch)| {
            let plan = &self.worklets[&launch.template()].0.plan;
            let risky =
                launch.open().into_iter().filter(|name| plan.params.is_unbounded(name) && plan.rights_depend_on(name));
            let warn = |name| {
                format!(
                    "rule {} fills `{name}` from the event, and that names a capability: bound it with `one_of` or `pattern`",
                    rule.id
                )
            };
            risky.map(warn).collect::<Vec<_>>()
        };
        self.gauge.launches().flat_map(of_launch).chain(self.lints.clone()).collect()
    }

    pub fn sign(&self, signer: &Signer) -> Result<Signed> {
        let (gauge, issued) = (&self.gauge, clock::now());
        let template = |(rule, launch): (&Rule, &Launch)| {
            // Recoveries and escalations follow firings, but those of two stretches of time can come in one.
            let scale = if launch.action.contains(':') { 2 } else { 1 };
            let widen = |rate: Rate| Rate { count: (scale * rate.count).min(limits::RATE_COUNT), ..rate };
            let bounds = Bounds {
                gauge: gauge.name.clone(),
                rule: rule.id.clone(),
                action: launch.action.clone(),
                launchers: gauge.launchers(rule).clone(),
                open: launch.open(),
                budget: widen(rule.budget),
                breaker: widen(rule.breaker),
                until: (issued + gauge.lifetime).min(signer.identity.not_after),
            };
            let (worklet, fixed) = &self.worklets[&launch.template()];
            (launch.template(), signer.sign(&worklet.charter(fixed.clone(), issued, Mandate::Template(bounds))))
        };
        Ok(signer.sign(&Deployment {
            gauge: Some(serde_json::to_value(&self.spec)?),
            modules: self.modules.clone(),
            templates: gauge.launches().map(template).collect(),
            ..Deployment::removal(gauge.name.clone(), issued)
        }))
    }
}

fn check(gauge: &Gauge, dir: &Path, problems: &mut Problems) {
    junctions::check(gauge.actions(), problems);
    for (path, need) in gauge.actions().flat_map(|action| action.outlines()) {
        if catalogue::find(&need).is_ok_and(|(_, it)| it.effect() == Some(Effect::Change) && !it.is_open_to_probes) {
            problems.add(path, format!("`{need}` is a change, and a probe may only read: make it in a worklet"));
        }
    }
    for (launch, file) in gauge.launches().filter_map(|(_, launch)| Some((launch, launch.worklet.as_ref().ok()?))) {
        problems.take(format!("{}/dispatch", launch.path), Worklet::locate(dir, file));
    }
}
