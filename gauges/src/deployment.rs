//! What an operator signs about gauges, schemas and members, and the fleet spreads.

use std::{collections::BTreeMap, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_schemas::Listing;
use wvm_types::{Digest, Document, Kind, Name, Power, Signed, Time, is_default, limits, to_json};
use wvm_worklet::Modules;

/// Of two with one name, the one issued later stands.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deployment {
    pub name: Name,
    pub issued: Time,
    /// The gauge's file, or nothing if this is a removal or a document of another kind.
    pub gauge: Option<Value>,
    /// The modules of its probes and operators.
    pub modules: Modules,
    /// The charter of each of its rules' launches.
    pub templates: BTreeMap<String, Signed>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub switch: Option<Switch>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub schema: Option<Arc<Listing>>,
    #[serde(rename = "decree", default, skip_serializing_if = "is_default")]
    pub directive: Option<Directive>,
    /// A host of release 0.1 knows neither of these two, and is not offered them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub policy: Option<PolicySignature>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub inventory: Option<Inventory>,
}

impl Document for Deployment {
    const PURPOSE: &str = "gauge";
    const SIGNED_BY: Kind = Kind::Operator;
}

impl Deployment {
    pub fn removal(name: Name, issued: Time) -> Self {
        Self {
            name,
            issued,
            gauge: None,
            modules: Modules::new(),
            templates: BTreeMap::new(),
            switch: None,
            schema: None,
            directive: None,
            policy: None,
            inventory: None,
        }
    }

    pub fn of_schema(listing: Arc<Listing>, issued: Time) -> Self {
        Self { schema: Some(listing.clone()), ..Self::removal(listing.key(), issued) }
    }

    /// Whether it is a silence that has outlasted any which it could have replaced.
    pub fn is_spent(&self, now: Time) -> bool {
        self.switch.as_ref().is_some_and(|it| it.until.is_some() && now > self.issued + limits::LONGEST_SILENCE)
    }
}

fn reserved_name(kind: &str, subject: &impl Serialize) -> Name {
    format!("wvm.{kind}.{:.32}", Digest::of(&to_json(subject)).to_string()).parse().expect("it is a name")
}

/// The versions of one policy that one operator stands by, the latest first. Each signer has a document of their own, so
/// nobody can replace another's. An earlier version stays in force on a host until a later one has its quorum there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PolicySignature {
    pub name: Name,
    pub versions: Vec<PolicyVersion>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PolicyVersion {
    pub at: Time,
    /// The policy's file, or nothing if this version withdraws the policy.
    pub file: Option<Value>,
}

impl PolicyVersion {
    pub fn digest(&self) -> Digest {
        Digest::of(&to_json(&self.file))
    }
}

impl PolicySignature {
    /// The name of a signer's document about a policy.
    pub fn key(policy: &Name, signer: &Name) -> Name {
        reserved_name("policy", &(policy, signer))
    }

    pub fn is_sound(&self, issued: Time) -> bool {
        let is_sound = |it: &PolicyVersion| it.at <= issued && to_json(&it.file).len() <= limits::POLICY_BYTES;
        (1..=limits::POLICY_VERSIONS).contains(&self.versions.len()) && self.versions.iter().all(is_sound)
    }

    pub fn issue(self, signer: &Name, issued: Time) -> Deployment {
        let name = Self::key(&self.name, signer);
        Deployment { policy: Some(self), ..Deployment::removal(name, issued) }
    }
}

/// What one folder has applied, so that `wvm apply --prune` removes nothing else.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Inventory {
    pub folder: Name,
    /// By their kinds and names, as in `gauge web-down`.
    pub things: BTreeMap<String, Holding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Holding {
    /// Of what the thing was when the folder last applied it.
    pub digest: Digest,
    /// When the folder first had it. Of two folders that have one thing, it belongs to the later.
    pub since: Time,
}

impl Inventory {
    /// How the name of a folder begins that is only known by where it is.
    pub const UNNAMED: &str = "at-";

    /// Which limit it counts against, if any. Unnamed folders have one of their own, so that they cannot keep others out.
    pub fn pool(&self) -> Option<bool> {
        (!self.things.is_empty()).then(|| self.folder.as_str().starts_with(Self::UNNAMED))
    }

    pub fn key(&self) -> Name {
        reserved_name("folder", &self.folder)
    }

    pub fn issue(self, issued: Time) -> Deployment {
        let name = self.key();
        Deployment { inventory: Some(self), ..Deployment::removal(name, issued) }
    }
}

/// An operator's word on members of the fleet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
#[schemars(rename = "Decree")]
pub enum Directive {
    Revoke {
        kind: Kind,
        name: Name,
    },
    /// Without a host it is for the fleet.
    Freeze {
        host: Option<Name>,
        reason: Option<String>,
    },
    Thaw {
        host: Option<Name>,
    },
}

impl Directive {
    /// The same for two that are about the same thing, and never that of a gauge.
    pub fn name(&self) -> Name {
        match self {
            Self::Revoke { kind, name } => reserved_name("decree", &(kind, name)),
            Self::Freeze { host, .. } | Self::Thaw { host } => reserved_name("decree", host),
        }
    }

    /// Whoever may make changes may stop them.
    pub fn takes(&self) -> Power {
        if matches!(self, Self::Freeze { .. }) { Power::Run } else { Power::Administer }
    }

    pub fn issue(self, issued: Time) -> Deployment {
        Deployment { directive: Some(self.clone()), ..Deployment::removal(self.name(), issued) }
    }
}

/// An operator's word that a gauge's rules are silent for a time, or that one of its probes is on or off.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Switch {
    pub gauge: Name,
    /// The probe or the rule. A silence without one is for every rule.
    pub part: Option<Name>,
    pub host: Option<Name>,
    pub key: Option<String>,
    /// When a silence ends.
    pub until: Option<Time>,
    /// Whether a probe runs.
    pub active: Option<bool>,
    /// Why the rules are silenced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
}

impl Switch {
    /// The same for two that are about the same thing, and never that of a gauge.
    pub fn name(&self) -> Result<Name, String> {
        let subject = to_json(&(&self.gauge, &self.part, &self.host, &self.key, self.until.is_some()));
        format!("wvm.{:.32}", Digest::of(&subject).to_string()).parse()
    }

    pub fn issue(self, issued: Time) -> Result<Deployment, String> {
        let name = self.name()?;
        Ok(Deployment { switch: Some(self), ..Deployment::removal(name, issued) })
    }

    pub fn is_for(&self, (gauge, part): (&Name, &Name), host: &Name) -> bool {
        self.gauge == *gauge
            && self.part.as_ref().is_none_or(|it| it == part)
            && self.host.as_ref().is_none_or(|it| it == host)
    }
}
