//! The fleet's certificate authority, and the invitations that lead to its certificates.

use std::{collections::BTreeSet, fmt, path::Path, str::FromStr, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use ed25519_dalek::{SigningKey, VerifyingKey};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Digest, Identity, Kind, Labels, Name, Span, Time, Trust, limits};

use crate::{
    Credentials,
    credentials::{pkcs8, read_key, write_key},
    tls::SERVER_NAME,
};

const CA_LIFETIME: Span = Span::days(20 * 365);
const MEMBER_LIFETIME: Span = Span::days(2 * 365);
const SHORTEST_EPHEMERAL: Span = Span::seconds(1);
/// A member asks for a new certificate when it has this long left.
pub const RENEW_WITHIN: Span = Span::days(365);

pub fn new_key() -> SigningKey {
    SigningKey::from_bytes(&rand::random())
}

/// What a certificate is to say.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Enrolment {
    pub kind: Kind,
    pub name: Name,
    #[serde(default)]
    pub roles: BTreeSet<Name>,
    #[serde(default)]
    pub labels: Labels,
    /// How long a host may be down before the fleet forgets it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ephemeral: Option<Span>,
}

/// What a certificate is good for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Membership,
    Invitation,
    /// A host of release 0.1 does not know this claim, and so refuses the certificate.
    InvitationForMany,
}

impl Enrolment {
    /// The URIs that state it among a certificate's alternative names, as [`Identity`] reads them.
    fn claims(&self, purpose: Purpose) -> Vec<String> {
        let Self { kind, name, roles, labels, ephemeral } = self;
        let holder = match purpose {
            Purpose::Membership => kind.to_string(),
            Purpose::Invitation => format!("invited-{kind}"),
            Purpose::InvitationForMany => "invited-hosts".into(),
        };
        std::iter::once(format!("wvm:{holder}:{name}"))
            .chain(roles.iter().map(|role| format!("wvm:role:{role}")))
            .chain(labels.iter().map(|(key, value)| format!("wvm:label:{key}={value}")))
            .chain(ephemeral.map(|span| format!("wvm:ephemeral:{span}")))
            .collect()
    }

    pub fn host(name: Name, labels: Labels) -> Self {
        Self { kind: Kind::Host, name, roles: BTreeSet::new(), labels, ephemeral: None }
    }

    pub fn operator(name: Name, roles: impl IntoIterator<Item = Name>) -> Self {
        Self { kind: Kind::Operator, name, roles: roles.into_iter().collect(), labels: Labels::new(), ephemeral: None }
    }
}

impl From<&Identity> for Enrolment {
    fn from(it: &Identity) -> Self {
        Self {
            kind: it.kind,
            name: it.name.clone(),
            roles: it.roles.clone(),
            labels: it.labels.clone(),
            ephemeral: it.ephemeral,
        }
    }
}

pub struct Authority {
    key: SigningKey,
    trust: Arc<Trust>,
}

impl Authority {
    /// Founds a fleet.
    pub fn new(now: Time) -> Result<Self> {
        Self::with_key(new_key(), now)
    }

    /// The same key and times always give the same certificates.
    pub fn with_key(key: SigningKey, now: Time) -> Result<Self> {
        let fleet = Digest::of(key.verifying_key().as_bytes()).short();
        let mut params = dated(&format!("wvm fleet {fleet}"), &key.verifying_key(), now, CA_LIFETIME)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = params.self_signed(&KeyPair::try_from(pkcs8(&key)?)?)?;
        Ok(Self { key, trust: Arc::new(Trust::new(certificate.der())?) })
    }

    pub fn load(key: &Path, trust: Arc<Trust>) -> Result<Self> {
        Ok(Self { key: read_key(key)?, trust })
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        write_key(path, &self.key)
    }

    pub fn trust(&self) -> &Arc<Trust> {
        &self.trust
    }

    /// Certifies a key. Only the key comes from the member: all else is the authority's word.
    pub fn certify(&self, who: &Enrolment, key: &VerifyingKey, now: Time) -> Result<Arc<Identity>> {
        self.issue(who, Purpose::Membership, key, now, MEMBER_LIFETIME)
    }

    /// The same certificate, for longer. It keeps its first date, so a revocation of the one is of the other too.
    pub fn renew(&self, holder: &Identity, now: Time) -> Result<Arc<Identity>> {
        let first = holder.not_before + limits::CLOCK_SKEW;
        self.issue(&holder.into(), Purpose::Membership, &holder.key, first, (now + MEMBER_LIFETIME).since(first))
    }

    /// Certifies a key that is on this machine.
    pub fn enrol(&self, who: &Enrolment, key: SigningKey, now: Time) -> Result<Credentials> {
        let identity = self.certify(who, &key.verifying_key(), now)?;
        Credentials::new(key, &identity.certificate, self.trust.clone())
    }

    /// An invitation to join as `who` through the host at `address`.
    pub fn invite(&self, who: &Enrolment, address: String, now: Time, lifetime: Span) -> Result<Invitation> {
        self.invitation(who, Purpose::Invitation, address, now, lifetime)
    }

    /// An invitation for many hosts with the labels of `who`, whose name is the invitation's id.
    pub fn invite_many(&self, who: &Enrolment, address: String, now: Time, lifetime: Span) -> Result<Invitation> {
        self.invitation(who, Purpose::InvitationForMany, address, now, lifetime)
    }

    fn invitation(
        &self,
        who: &Enrolment,
        purpose: Purpose,
        address: String,
        now: Time,
        lifetime: Span,
    ) -> Result<Invitation> {
        let key = new_key();
        let identity = self.issue(who, purpose, &key.verifying_key(), now, lifetime)?;
        Ok(Invitation { address, credentials: Credentials::new(key, &identity.certificate, self.trust.clone())? })
    }

    fn issue(
        &self,
        who: &Enrolment,
        purpose: Purpose,
        key: &VerifyingKey,
        now: Time,
        lifetime: Span,
    ) -> Result<Arc<Identity>> {
        ensure!(
            who.labels.len() + who.roles.len() <= limits::LABELS,
            "a member has at most {} labels or roles",
            limits::LABELS
        );
        ensure!(
            who.ephemeral.is_none_or(|span| who.kind == Kind::Host && span >= SHORTEST_EPHEMERAL),
            "only a host can be ephemeral, and for at least {SHORTEST_EPHEMERAL}"
        );
        let mut params = dated(who.name.as_str(), key, now, lifetime)?;
        for claim in who.claims(purpose) {
            params.subject_alt_names.push(SanType::URI(claim.try_into()?));
        }
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if who.kind == Kind::Host {
            Name::of_host(who.name.as_str()).map_err(anyhow::Error::msg)?;
        }
        if who.kind == Kind::Host && purpose == Purpose::Membership {
            params.subject_alt_names.push(SanType::DnsName(SERVER_NAME.try_into()?));
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let issuer =
            Issuer::from_ca_cert_der(&self.trust.certificate()[..].into(), KeyPair::try_from(pkcs8(&self.key)?)?)?;
        let certificate = params.signed_by(&PublicKey(key), &issuer)?;
        self.trust.identify(certificate.der()).context("the key in `authority` is not that of this fleet's CA")
    }
}

fn dated(name: &str, key: &VerifyingKey, now: Time, lifetime: Span) -> Result<CertificateParams> {
    let date = |time: Time| time::OffsetDateTime::from_unix_timestamp(time.as_millis() / 1000);
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    let serial = Digest::of_parts(&[key.as_bytes(), format!("{name} {now} {lifetime}").as_bytes()]);
    params.serial_number = Some(serial.as_bytes()[..16].to_vec().into());
    params.not_before = date(now - limits::CLOCK_SKEW)?;
    params.not_after = date(now + lifetime)?;
    Ok(params)
}

struct PublicKey<'a>(&'a VerifyingKey);

impl rcgen::PublicKeyData for PublicKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

/// A token. It holds the fleet's CA and a short-lived certificate of its own, so joining is mutual TLS too.
pub struct Invitation {
    pub address: String,
    pub credentials: Credentials,
}

const TOKEN_VERSION: &str = "wvm1";

impl fmt::Display for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Credentials { signer, trust } = &self.credentials;
        f.write_str(TOKEN_VERSION)?;
        let parts = [self.address.as_bytes(), trust.certificate(), &signer.identity.certificate, signer.key.as_bytes()];
        parts.iter().try_for_each(|part| write!(f, ".{}", BASE64_URL_SAFE_NO_PAD.encode(part)))
    }
}

impl FromStr for Invitation {
    type Err = anyhow::Error;

    fn from_str(token: &str) -> Result<Self> {
        // Mail and chat programs fold long lines.
        let token: String = token.split_whitespace().collect();
        let parse = || {
            let [TOKEN_VERSION, address, ca, certificate, key] = token.split('.').collect::<Vec<_>>()[..] else {
                return None;
            };
            let bytes = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part).ok();
            let (key, trust) = (SigningKey::try_from(&bytes(key)?[..]).ok()?, Trust::new(&bytes(ca)?).ok()?);
            let credentials = Credentials::new(key, &bytes(certificate)?, Arc::new(trust)).ok()?;
            Some(Self { address: String::from_utf8(bytes(address)?).ok()?, credentials })
        };
        parse().context("this is not a whole token: copy all that `wvm invite` printed, from `wvm1.` on")
    }
}
