use std::{collections::BTreeSet, fmt};

use ed25519_dalek::VerifyingKey;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName};

use crate::{Blob, Labels, Name, Span, Time, TrustError, limits};

pub const ADMIN_ROLE: &str = "admin";
/// An operator with any of these has only the powers that they give. One with none may run and approve.
const ROLES: [(&str, &[Power]); 4] = [
    ("viewer", &[]),
    ("runner", &[Power::Run]),
    ("approver", &[Power::Approve]),
    (ADMIN_ROLE, &[Power::Run, Power::Approve, Power::Administer]),
];

/// What an operator may do in the fleet as a whole. What they may do to a host is for its grants to say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Power {
    View,
    Run,
    Approve,
    Administer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Host,
    Operator,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a fleet's certificate says about its holder.
#[derive(Clone, Debug)]
pub struct Identity {
    pub kind: Kind,
    pub name: Name,
    pub roles: BTreeSet<Name>,
    pub labels: Labels,
    /// An invitation names what its holder may become, and is good for nothing but joining.
    pub invitation: bool,
    /// Whether it is an invitation for many hosts. Its name is then its id, and its issuer knows which names it allows.
    pub is_for_many: bool,
    /// How long this host may be down before the fleet forgets it.
    pub ephemeral: Option<Span>,
    pub not_before: Time,
    pub not_after: Time,
    pub key: VerifyingKey,
    pub certificate: Blob,
}

impl Identity {
    /// Reads the URIs that the fleet's authority has put among a certificate's alternative names.
    pub(crate) fn read(parsed: &X509Certificate<'_>, der: &[u8]) -> Option<Self> {
        let (mut holder, mut roles, mut labels) = (None, BTreeSet::new(), Labels::new());
        let mut is_for_many = false;
        let mut ephemeral = None;
        for name in &parsed.subject_alternative_name().ok()??.value.general_names {
            let GeneralName::URI(uri) = name else { continue };
            match uri.strip_prefix("wvm:")?.split_once(':')? {
                ("host", name) => holder = Some((Kind::Host, name, false)),
                ("operator", name) => holder = Some((Kind::Operator, name, false)),
                ("invited-host", name) => holder = Some((Kind::Host, name, true)),
                ("invited-operator", name) => holder = Some((Kind::Operator, name, true)),
                ("invited-hosts", id) => {
                    holder = Some((Kind::Host, id, true));
                    is_for_many = true;
                }
                ("ephemeral", span) => ephemeral = Some(span.parse().ok()?),
                ("role", role) => roles.extend([role.parse().ok()?]),
                ("label", label) => {
                    let (key, value) = label.split_once('=')?;
                    labels.insert(key.parse().ok()?, value.parse().ok()?);
                }
                _ => {}
            }
        }
        let (kind, name, invitation) = holder?;
        Some(Self {
            kind,
            name: name.parse().ok()?,
            roles,
            labels,
            invitation,
            is_for_many,
            ephemeral,
            not_before: Time::from_millis(parsed.validity().not_before.timestamp() * 1000),
            not_after: Time::from_millis(parsed.validity().not_after.timestamp() * 1000),
            key: public_key(parsed)?,
            certificate: der.into(),
        })
    }

    /// Whether this is an enrolled member of that kind.
    pub fn is(&self, kind: Kind) -> bool {
        self.kind == kind && !self.invitation
    }

    pub fn may(&self, power: Power) -> Result<(), TrustError> {
        let mut held = ROLES.iter().filter(|(role, _)| self.roles.contains(*role)).peekable();
        let has_it = match held.peek() {
            None => power != Power::Administer,
            Some(_) => held.any(|(_, powers)| powers.contains(&power)),
        };
        match ROLES.iter().find(|(_, powers)| powers.contains(&power)) {
            Some((role, _)) if !has_it => Err(TrustError::Powerless { holder: self.to_string(), role }),
            _ => Ok(()),
        }
    }

    pub fn valid_at(&self, time: Time) -> Result<(), TrustError> {
        if time + limits::CLOCK_SKEW < self.not_before || time > self.not_after {
            let (holder, from, until) = (self.to_string(), self.not_before, self.not_after);
            return Err(TrustError::OutOfDate { holder, from, until, time });
        }
        Ok(())
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} {}", if self.invitation { "the invitation of " } else { "" }, self.kind, self.name)
    }
}

pub(crate) fn public_key(certificate: &X509Certificate<'_>) -> Option<VerifyingKey> {
    VerifyingKey::try_from(certificate.public_key().subject_public_key.as_ref()).ok()
}
