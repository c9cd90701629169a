//! What members sign to put a name in the tree.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wvm_types::{
    Attributes, Blob, Document, Identity, Kind, Name, Path, Query, RunId, Signed, Span, Time, Trust, is_default, limits,
};

/// Of two with the same name, signer and author, the later stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    pub name: Path,
    pub at: Time,
    /// When its lease ends.
    #[serde(default, skip_serializing_if = "is_default")]
    pub until: Option<Time>,
    pub author: Author,
    /// Nothing if it takes the name away.
    pub meaning: Option<Meaning>,
}

/// Whose word it is. Only an operator signs for themself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Author {
    Operator,
    /// The host's own file.
    Host,
    Gauge(Name),
    /// With the number of its latest move, and the certificate of the operator who signed its run.
    Resident {
        id: RunId,
        moves: u32,
        operator: Blob,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Meaning {
    Alias(Vec<Query>),
    Export { host: Name, attributes: Attributes },
}

impl Document for Binding {
    const PURPOSE: &str = "binding";
    const SIGNED_BY: Kind = Kind::Operator;
}

#[derive(Serialize, Deserialize)]
pub struct HostBinding(pub Binding);

impl Document for HostBinding {
    const PURPOSE: &str = Binding::PURPOSE;
    const SIGNED_BY: Kind = Kind::Host;
}

/// A binding whose signature has been checked. Whether its author may bind that name is for each host's grants.
pub struct Bound {
    pub binding: Binding,
    pub signer: Arc<Identity>,
    pub signed: Signed,
}

impl Author {
    /// What tells one of a signer's bindings from the others.
    pub fn key(&self, signer: &Name, name: &Path) -> String {
        match self {
            Self::Operator => format!("{signer} operator {name}"),
            Self::Host => format!("{signer} host {name}"),
            Self::Gauge(gauge) => format!("{signer} gauge {gauge} {name}"),
            Self::Resident { id, .. } => format!("{signer} resident {id} {name}"),
        }
    }
}

impl Binding {
    /// The lease of an export, in case its host is never heard of again.
    pub const LEASE: Span = Span::minutes(60);
    /// How long the end of an alias is kept, for a host that is away.
    const REMEMBER: Span = Span::days(90);

    /// Whether it has outlasted any that it could have replaced, and can be forgotten.
    pub fn is_spent(&self, now: Time) -> bool {
        match (&self.author, self.until) {
            (_, None) => self.meaning.is_none() && now >= self.at + Self::REMEMBER,
            (Author::Operator, Some(until)) => now >= until + Self::REMEMBER,
            (_, Some(until)) => now >= until,
        }
    }

    pub fn check(&self, signer: &Name) -> Result<(), String> {
        self.name.check_free()?;
        let is_leased = self.until.is_some_and(|until| until <= self.at + Self::LEASE);
        match (&self.author, &self.meaning) {
            (_, Some(Meaning::Alias(targets))) if !(1..=limits::ALIAS_TARGETS).contains(&targets.len()) => {
                Err(format!("an alias has from 1 to {} targets", limits::ALIAS_TARGETS))
            }
            (Author::Operator | Author::Gauge(_), None | Some(Meaning::Alias(_))) => Ok(()),
            (Author::Host, Some(Meaning::Export { host, .. })) if host != signer => {
                Err("a host exports only its own services".into())
            }
            (Author::Host | Author::Resident { .. }, None | Some(Meaning::Export { .. })) if is_leased => Ok(()),
            _ => Err("operators and gauges bind aliases, and hosts and residents lease exports".into()),
        }
    }
}

impl Bound {
    pub fn open(signed: Signed, trust: &Trust) -> Result<Self, String> {
        limits::check_size("the binding", signed.size(), 4 * limits::DECISION_BYTES)?;
        let opened = match trust.identify(&signed.certificate).map_err(|why| why.to_string())?.kind {
            Kind::Operator => trust.open::<Binding>(&signed),
            Kind::Host => trust.open(&signed).map(|(HostBinding(binding), signer)| (binding, signer)),
        };
        let (binding, signer) = opened.map_err(|why| why.to_string())?;
        signer.valid_at(binding.at).map_err(|why| why.to_string())?;
        if (binding.author == Author::Operator) != signer.is(Kind::Operator) {
            return Err(format!("{signer} cannot sign for that author"));
        }
        binding.check(&signer.name).map(|()| Self { binding, signer, signed })
    }

    pub fn key(&self) -> String {
        self.binding.author.key(&self.signer.name, &self.binding.name)
    }
}
