//! A gauge, a switch, a schema or a directive whose signatures have been checked.

use std::sync::Arc;

use wvm_gauges::{Deployment, Gauge, PolicySignature};
use wvm_protocol::peer::Version;
use wvm_registry::Pin;
use wvm_types::{Digest, Identity, Problems, Signed, Time, Trust, TrustError, limits};
use wvm_worklet::{Bounds, Mandate, Reason, Refusal};

use super::Deployments;

pub struct Deployed {
    pub signed: Signed,
    pub deployment: Deployment,
    pub signer: Arc<Identity>,
    /// There is none if the gauge was removed, or if the document is of another kind.
    pub gauge: Option<Arc<Gauge>>,
    /// The modules of a gauge's probes and templates, or a schema's bundle and component.
    pub modules: Vec<Digest>,
    _pins: Vec<Pin>,
}

/// Whether a document is a policy or an inventory under its own name, and nothing besides.
fn is_sound_alone(deployment: &Deployment, signer: &Identity) -> bool {
    let Deployment { name, issued, gauge, modules, templates, switch, schema, directive, policy, inventory } =
        deployment;
    let is_alone = gauge.is_none() && switch.is_none() && schema.is_none() && directive.is_none();
    let is_named = match (policy, inventory) {
        (Some(policy), None) => PolicySignature::key(&policy.name, &signer.name) == *name && policy.is_sound(*issued),
        (None, Some(inventory)) => inventory.key() == *name,
        _ => false,
    };
    is_alone && is_named && modules.is_empty() && templates.is_empty()
}

impl Deployed {
    /// Whether a host of release 0.1 would refuse it for its kind.
    pub fn is_new_kind(&self) -> bool {
        self.deployment.policy.is_some() || self.deployment.inventory.is_some()
    }

    pub(super) fn open(host: &Deployments, signed: Signed) -> Result<Self, Refusal> {
        limits::check_size("the gauge with its worklets", signed.size(), limits::DEPLOYMENT_BYTES)
            .map_err(|why| Reason::TooLarge.because(why))?;
        let (deployment, signer) = host.trust.open::<Deployment>(&signed)?;
        signer.valid_at(deployment.issued)?;
        let gauge = deployment.gauge.as_ref().map(|file| {
            let spec = serde::Deserialize::deserialize(file).map_err(|why| {
                Reason::Version.because(format!("the gauge may need a newer wvm on this host: {why}"))
            })?;
            let mut problems = Problems::default();
            let gauge = Gauge::compile(&spec, &mut problems);
            problems.finish(Arc::new(gauge)).map_err(|problems| Reason::Malformed.because(problems))
        });
        let gauge = gauge.transpose()?;
        let is_sound = match (&deployment.switch, &deployment.schema, &gauge) {
            _ if deployment.policy.is_some() || deployment.inventory.is_some() => is_sound_alone(&deployment, &signer),
            (None, None, None) if let Some(directive) = &deployment.directive => {
                signer.may(directive.takes())?;
                directive.name() == deployment.name && signed.body.len() <= limits::DECISION_BYTES
            }
            _ if deployment.directive.is_some() => false,
            (Some(it), None, None) => {
                it.name().is_ok_and(|name| name == deployment.name)
                    && it.until.is_some() != it.active.is_some()
                    && it.until.is_none_or(|until| until <= deployment.issued + limits::LONGEST_SILENCE)
            }
            (None, Some(listing), None) => listing.key() == deployment.name,
            (None, None, None) if deployment.name.as_str().starts_with("wvm.schema.") => true,
            (None, None, _) => !deployment.name.as_str().starts_with("wvm."),
            _ => false,
        };
        if !is_sound {
            let most = limits::LONGEST_SILENCE;
            return Err(Reason::Malformed.because(format!(
                "it is not one gauge, schema, policy, decree, switch of a probe or silence of at most {most}"
            )));
        }
        let bundle = deployment.schema.iter().flat_map(|it| [Some(it.digest), it.module]).flatten();
        let mut modules: Vec<Digest> = deployment.modules.values().copied().chain(bundle).collect();
        if let Some(gauge) = &gauge {
            let lacks = |what: String| Reason::Malformed.because(format!("the gauge lacks {what}"));
            if gauge.name != deployment.name {
                return Err(lacks(format!("the name {}", deployment.name)));
            }
            if let Some(action) = gauge.actions().find(|it| !deployment.modules.contains_key(&it.junction.module)) {
                return Err(lacks(format!("the module of {}", action.junction)));
            }
            for (rule, launch) in gauge.launches() {
                let template =
                    deployment.templates.get(&launch.template()).map(|it| host.verifier.charter(it)).transpose()?;
                let is_its = |it: &Bounds| (&it.gauge, &it.rule, &it.action) == (&gauge.name, &rule.id, &launch.action);
                let template = template
                    .filter(|(charter, ..)| matches!(&charter.mandate, Mandate::Template(bounds) if is_its(bounds)));
                modules.extend(
                    template.ok_or_else(|| lacks(format!("a template of rule {}", rule.id)))?.0.modules.values(),
                );
            }
        }
        modules.sort();
        modules.dedup();
        let pins = modules.iter().map(|digest| host.modules.pin(*digest)).collect();
        Ok(Self { signed, deployment, signer, gauge, modules, _pins: pins })
    }

    /// Refuses the word of someone who has been revoked. Their earlier directives stand, or a revocation would lift others.
    pub fn check_not_revoked(&self, trust: &Trust) -> Result<(), TrustError> {
        match trust.revocations.check(&self.signer) {
            Err(TrustError::Revoked { at, .. })
                if self.deployment.directive.is_some() && self.deployment.issued <= at =>
            {
                Ok(())
            }
            standing => standing,
        }
    }

    /// Orders the deployments of one name. The digest settles a tie alike on every host.
    pub fn version(&self) -> Version {
        Version(self.deployment.issued, Some(Digest::of(&self.signed.signature)))
    }

    pub fn expires(&self) -> Time {
        (self.deployment.issued + self.gauge.as_ref().map(|gauge| gauge.lifetime).unwrap_or_default())
            .min(self.signer.not_after)
    }

    /// Whether a host may send events to its parts.
    pub fn admits(&self, host: &Identity) -> bool {
        self.gauge
            .as_ref()
            .is_some_and(|gauge| gauge.reads_names() || gauge.reads_lifecycle() || gauge.may_run_on(host))
    }
}
