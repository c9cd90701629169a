//! The JSON of the routes for enrolling hosts and operators, and for changing a host's labels.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_fleet::Enrolment;
use wvm_types::{Blob, Labels, Name, NamePattern, Span, Time};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Invite {
    pub who: Enrolment,
    pub lifetime: Span,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Invited {
    pub token: String,
    pub expires: Time,
    /// Of a token for many hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<Name>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Join {
    /// Ed25519.
    pub public_key: Blob,
    /// With a token for many hosts, the name to join under.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Name>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Joined {
    pub certificate: Blob,
    /// The address that the request came from.
    pub seen_at: std::net::IpAddr,
    pub peers: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InviteMany {
    pub names: NamePattern,
    #[serde(default)]
    pub labels: Labels,
    pub uses: u32,
    pub lifetime: Span,
    pub ephemeral: Option<Span>,
}

/// A token for many hosts, as its issuer knows it. The secret is not kept.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Token {
    pub id: Name,
    pub names: NamePattern,
    pub labels: Labels,
    pub ephemeral: Option<Span>,
    pub uses: u32,
    pub used: u32,
    pub by: Name,
    pub issued: Time,
    pub expires: Time,
    pub withdrawn: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Tokens {
    pub tokens: Vec<Token>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Relabel {
    pub host: Name,
    #[serde(default)]
    pub set: Labels,
    #[serde(default)]
    pub remove: Vec<Name>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Relabelled {
    pub host: Name,
    pub labels: Labels,
}
