//! The two checks on every call: its step asked for it, and the host grants it to the signer.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::Deserialize;
use wvm_types::{Capability, CapabilityPattern, Fault, Identity, Name, Problems, text::clip};

use crate::catalogue;

/// A `[[grant]]` of a host's file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    to: Grantee,
    pub allow: Vec<CapabilityPattern>,
}

#[derive(Clone)]
pub enum Grantee {
    Role(Name),
    Operator(Name),
}

impl Grantee {
    pub fn includes(&self, operator: &Identity) -> bool {
        match self {
            Self::Role(role) => operator.roles.contains(role),
            Self::Operator(name) => operator.name == *name,
        }
    }

    /// Whom to advise a grant to, so that this operator has it. A role that is only for looking or approving would give
    /// it to the wrong people.
    fn advised_for(operator: &Identity) -> Self {
        let roles = operator.roles.iter().filter(|role| !["viewer", "approver"].contains(&role.as_str()));
        let narrowest = roles.min_by_key(|role| role.as_str() == "runner");
        narrowest.map_or_else(|| Self::Operator(operator.name.clone()), |role| Self::Role(role.clone()))
    }
}

impl FromStr for Grantee {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':').map(|(kind, name)| (kind.trim(), name.trim())) {
            Some(("role", name)) => name.parse().map(Self::Role),
            Some(("operator", name)) => name.parse().map(Self::Operator),
            _ => Err(format!("{:?} does not say to whom: write `role:NAME` or `operator:NAME`", clip(text, 80))),
        }
    }
}

impl fmt::Display for Grantee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Role(name) => write!(f, "role:{name}"),
            Self::Operator(name) => write!(f, "operator:{name}"),
        }
    }
}

wvm_types::serde_as_text!(Grantee, "\"role:NAME\" or \"operator:NAME\"");

impl Grant {
    /// Notes the mistakes of the grant that stands at `path` in its file.
    pub fn check(&self, path: &str, problems: &mut Problems) {
        for (index, pattern) in self.allow.iter().enumerate() {
            problems.take(format!("{path}/allow/{index}"), catalogue::check(pattern));
        }
    }

    pub(crate) fn patterns_for(&self, signer: &Identity) -> &[CapabilityPattern] {
        if self.to.includes(signer) { &self.allow } else { &[] }
    }
}

/// Refuses a call that its step did not ask for.
pub fn check_needs(needs: &[Capability], call: &Capability) -> Result<(), Fault> {
    if needs.iter().any(|need| catalogue::allows(need.as_pattern(), call)) {
        return Ok(());
    }
    Err(Fault::Denied(format!("`{call}` is not in the charter: add it to the step's `needs`")))
}

/// `undefined` says that the host does not define the call's resource, if it does not.
pub(crate) fn check(
    grants: &[Grant],
    host: &Name,
    signer: &Identity,
    call: &Capability,
    undefined: Option<&str>,
) -> Result<(), Fault> {
    if grants.iter().flat_map(|grant| grant.patterns_for(signer)).any(|pattern| catalogue::allows(pattern, call)) {
        return Ok(());
    }
    let to = Grantee::advised_for(signer);
    let (undefined, define) = match undefined {
        Some(undefined) => (format!(", and {undefined}"), "define that and "),
        None => Default::default(),
    };
    let stop = if undefined.ends_with('?') { "" } else { "." };
    Err(Fault::Denied(format!(
        "{host} does not grant `{call}` to {signer}{undefined}{stop} To allow it, {define}add this to the host's file:\n\
         [[grant]]\nto = \"{to}\"\nallow = [\"{call}\"]"
    )))
}
