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
    /// The gauge's file, or nothing if this is a removal, a switch, a schema or a directive.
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
        let subject = match self {
            Self::Revoke { kind, name } => to_json(&(kind, name)),
            Self::Freeze { host, .. } | Self::Thaw { host } => to_json(host),
        };
        format!("wvm.decree.{:.32}", Digest::of(&subject).to_string()).parse().expect("it is a name")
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
