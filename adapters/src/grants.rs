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
    pub(crate) allow: Vec<CapabilityPattern>,
}

enum Grantee {
    Role(Name),
    Operator(Name),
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

    fn allows(&self, signer: &Identity, call: &Capability) -> bool {
        let applies = match &self.to {
            Grantee::Role(role) => signer.roles.contains(role),
            Grantee::Operator(name) => signer.name == *name,
        };
        applies && self.allow.iter().any(|pattern| catalogue::allows(pattern, call))
    }
}

/// Refuses a call that its step did not ask for.
pub fn check_needs(needs: &[Capability], call: &Capability) -> Result<(), Fault> {
    if needs.iter().any(|need| catalogue::allows(need.as_pattern(), call)) {
        return Ok(());
    }
    Err(Fault::Denied(format!("`{call}` is not in the charter: add it to the step's `needs`")))
}

pub(crate) fn check(grants: &[Grant], host: &Name, signer: &Identity, call: &Capability) -> Result<(), Fault> {
    if grants.iter().any(|grant| grant.allows(signer, call)) {
        return Ok(());
    }
    let to = signer.roles.first().cloned().map_or_else(|| Grantee::Operator(signer.name.clone()), Grantee::Role);
    Err(Fault::Denied(format!(
        "{host} does not grant `{call}` to {signer}. To allow it, add this to the host's file:\n\
         [[grant]]\nto = \"{to}\"\nallow = [\"{call}\"]"
    )))
}
