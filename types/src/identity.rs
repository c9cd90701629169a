use std::{collections::BTreeSet, fmt};

use ed25519_dalek::VerifyingKey;
use serde::{Deserialize, Serialize};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName};

use crate::{Blob, Labels, Name, Time, TrustError, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    pub not_before: Time,
    pub not_after: Time,
    pub key: VerifyingKey,
    pub certificate: Blob,
}

impl Identity {
    /// The URIs that state these facts among a certificate's alternative names.
    pub fn claims(kind: Kind, name: &Name, roles: &BTreeSet<Name>, labels: &Labels, invitation: bool) -> Vec<String> {
        let invited = if invitation { "invited-" } else { "" };
        std::iter::once(format!("wvm:{invited}{kind}:{name}"))
            .chain(roles.iter().map(|role| format!("wvm:role:{role}")))
            .chain(labels.iter().map(|(key, value)| format!("wvm:label:{key}={value}")))
            .collect()
    }

    pub(crate) fn read(parsed: &X509Certificate<'_>, der: &[u8]) -> Option<Self> {
        let (mut holder, mut roles, mut labels) = (None, BTreeSet::new(), Labels::new());
        for name in &parsed.subject_alternative_name().ok()??.value.general_names {
            let GeneralName::URI(uri) = name else { continue };
            match uri.strip_prefix("wvm:")?.split_once(':')? {
                ("host", name) => holder = Some((Kind::Host, name, false)),
                ("operator", name) => holder = Some((Kind::Operator, name, false)),
                ("invited-host", name) => holder = Some((Kind::Host, name, true)),
                ("invited-operator", name) => holder = Some((Kind::Operator, name, true)),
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
