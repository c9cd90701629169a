//! A gauge whose signatures have been checked.

use std::sync::Arc;

use wvm_gauges::{Deployment, Gauge};
use wvm_registry::Pin;
use wvm_types::{Digest, Identity, Problems, Signed, Time, limits};
use wvm_worklet::{Mandate, Reason, Refusal};

use crate::daemon::Node;

pub struct Deployed {
    pub signed: Signed,
    pub deployment: Deployment,
    pub signer: Arc<Identity>,
    /// Nothing if it was removed.
    pub gauge: Option<Gauge>,
    /// Those of its probes and its templates.
    pub modules: Vec<Digest>,
    _pins: Vec<Pin>,
}

impl Deployed {
    pub fn open(node: &Node, signed: Signed) -> Result<Self, Refusal> {
        limits::check_size("the gauge with its worklets", signed.size(), limits::DEPLOYMENT_BYTES)
            .map_err(|why| Reason::TooLarge.because(why))?;
        let (deployment, signer) = node.trust.open::<Deployment>(&signed)?;
        signer.valid_at(deployment.issued)?;
        let gauge = deployment.gauge.as_ref().map(|file| {
            let spec = serde::Deserialize::deserialize(file).map_err(|why| {
                Reason::Version.because(format!("the gauge may need a newer wvm on this host: {why}"))
            })?;
            let mut problems = Problems::default();
            let gauge = Gauge::compile(&spec, &mut problems);
            problems.finish(gauge).map_err(|problems| Reason::Malformed.because(problems))
        });
        let gauge = gauge.transpose()?;
        let mut modules: Vec<Digest> = deployment.modules.values().copied().collect();
        if let Some(gauge) = &gauge {
            let lacks = |what: String| Reason::Malformed.because(format!("the gauge lacks {what}"));
            if gauge.name != deployment.name {
                return Err(lacks(format!("the name {}", deployment.name)));
            }
            if let Some(probe) =
                gauge.probes.iter().find(|it| !deployment.modules.contains_key(it.action.junction.module))
            {
                return Err(lacks(format!("the module of probe {}", probe.id)));
            }
            for rule in &gauge.rules {
                let template = deployment.templates.get(&rule.id).map(|it| node.verifier.charter(it)).transpose()?;
                let is_its = |mandate: &Mandate| matches!(mandate, Mandate::Template(it) if it.gauge == gauge.name && it.rule == rule.id);
                let template = template.filter(|(charter, ..)| is_its(&charter.mandate));
                modules.extend(
                    template.ok_or_else(|| lacks(format!("the template of rule {}", rule.id)))?.0.modules.values(),
                );
            }
        }
        modules.sort();
        modules.dedup();
        let pins = modules.iter().map(|digest| node.registry.pin(*digest)).collect();
        Ok(Self { signed, deployment, signer, gauge, modules, _pins: pins })
    }

    /// Orders the deployments of one name. The digest settles a tie alike on every host.
    pub fn version(&self) -> (Time, Digest) {
        (self.deployment.issued, Digest::of(&self.signed.signature))
    }

    pub fn expires(&self) -> Time {
        (self.deployment.issued + self.gauge.as_ref().map(|gauge| gauge.lifetime).unwrap_or_default())
            .min(self.signer.not_after)
    }

    /// The names under which its rules and probes keep their state.
    pub fn parts(&self) -> Vec<String> {
        let rules = self.gauge.iter().flat_map(|gauge| &gauge.rules).map(|rule| rule_part(&rule.id));
        rules.chain(self.gauge.iter().flat_map(|gauge| &gauge.probes).map(|probe| probe_part(&probe.id))).collect()
    }
}

pub fn rule_part(id: &wvm_types::Name) -> String {
    format!("rule/{id}")
}

pub fn probe_part(id: &wvm_types::Name) -> String {
    format!("probe/{id}")
}
