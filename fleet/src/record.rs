//! What a host says of itself in gossip. It signs that, so no other can move it or take its name.

use std::{fmt, sync::Arc};

use bytes::{Buf, BufMut};
use foca::{Codec, Header, PostcardCodec};
use serde::{Deserialize, Serialize};
use wvm_types::{Document, Identity, Incarnation, Kind, Name, Signed, Signer, Time, Trust, TrustError, limits};

#[derive(Serialize, Deserialize)]
struct MemberRecord {
    address: String,
    generation: i64,
    #[serde(flatten)]
    flags: MemberFlags,
}

/// How a host stands, and what it asks of the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberFlags {
    /// The worklets that it wants to see.
    #[serde(skip_serializing_if = "<[Name]>::is_empty")]
    pub interest: Arc<[Name]>,
    /// Whether it takes events through the broker.
    #[serde(skip_serializing_if = "wvm_types::is_default")]
    pub brokered: bool,
    /// Whether it is to be passed over wherever there is a choice.
    #[serde(skip_serializing_if = "wvm_types::is_default")]
    pub draining: bool,
    /// Whether it has the CA's key, and so renews certificates.
    #[serde(skip_serializing_if = "wvm_types::is_default")]
    pub enrols: bool,
    /// A host of release 0.1 has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub incarnation: Option<Incarnation>,
}

impl Document for MemberRecord {
    const PURPOSE: &str = "member's card";
    const SIGNED_BY: Kind = Kind::Host;
}

/// The record of a host that dials out. A host of release 0.1 cannot verify it, and so never probes that host.
#[derive(Serialize, Deserialize)]
struct RelayedRecord(MemberRecord);

impl Document for RelayedRecord {
    const PURPOSE: &str = "relayed member's record";
    const SIGNED_BY: Kind = Kind::Host;
}

/// Where a host that dials out is reached. It is written `NAME@RELAY,RELAY`, with the relays' own addresses.
pub struct RelayedAddress<'a> {
    pub host: &'a str,
    pub relays: Vec<&'a str>,
}

impl<'a> RelayedAddress<'a> {
    /// Nothing if it is the address of a host that listens.
    pub fn parse(address: &'a str) -> Option<Self> {
        let (host, relays) = address.split_once('@')?;
        Some(Self { host, relays: relays.split(',').filter(|relay| !relay.is_empty()).take(limits::RELAYS).collect() })
    }
}

impl fmt::Display for RelayedAddress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.host, self.relays.join(","))
    }
}

/// Leaves out the hosts that dial out, unless there are no others. That keeps work for the fleet off the slow links of edge hosts.
pub fn prefer_listening(mut members: Vec<&Member>) -> Vec<&Member> {
    if !members.iter().all(|member| member.dials_out()) {
        members.retain(|member| !member.dials_out());
    }
    members
}

#[derive(Clone, Debug)]
pub struct Member {
    pub identity: Arc<Identity>,
    pub address: String,
    pub alive: bool,
    pub flags: MemberFlags,
    pub record: Signed,
    pub(crate) generation: Generation,
}

/// Of two member records of one host, the greater is the later. The certificate's date counts first, so that
/// no member record signed with a lost key can outrank a host that has been enrolled again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Generation {
    pub certified: i64,
    count: i64,
}

impl Member {
    /// The record of a host that has had none before.
    pub fn first(signer: &Signer, address: String, flags: MemberFlags, now: Time) -> Self {
        Self::sign(signer, address, flags, Generation::default(), now)
    }

    /// A new member record, later than the one of generation `after` unless that has a later certificate.
    pub(crate) fn sign(signer: &Signer, address: String, flags: MemberFlags, after: Generation, now: Time) -> Self {
        let certified = signer.identity.not_before.as_millis();
        let least = if after.certified == certified { after.count.saturating_add(1) } else { 0 };
        let generation = Generation { certified, count: now.as_millis().max(least) };
        let record = MemberRecord { address: address.clone(), generation: generation.count, flags: flags.clone() };
        let record = match RelayedAddress::parse(&address) {
            Some(_) => signer.sign(&RelayedRecord(record)),
            None => signer.sign(&record),
        };
        Self { identity: signer.identity.clone(), address, alive: true, flags, record, generation }
    }

    pub fn open(record: Signed, alive: bool, trust: &Trust) -> Result<Self, TrustError> {
        let (MemberRecord { address, generation, flags }, identity) = match trust.open(&record) {
            Err(TrustError::Forged(_)) if let Ok((RelayedRecord(relayed), signer)) = trust.open(&record) => {
                (relayed, signer)
            }
            opened => opened?,
        };
        let generation = Generation { certified: identity.not_before.as_millis(), count: generation };
        Ok(Self { identity, address, alive, flags, record, generation })
    }

    /// The same record, of a host that is believed to be up or down.
    pub fn believed(self, alive: bool) -> Self {
        Self { alive, ..self }
    }

    pub fn dials_out(&self) -> bool {
        self.address.contains('@')
    }

    /// The addresses of the members that it is reached through.
    pub fn relays(&self) -> Vec<&str> {
        RelayedAddress::parse(&self.address).map(|address| address.relays).unwrap_or_default()
    }

    /// Whether it is a later record than this other one of the same host.
    pub fn is_later_than(&self, other: &Self) -> bool {
        self.generation > other.generation
    }

    pub(crate) fn id(&self) -> Id {
        Id { name: self.identity.name.clone(), generation: self.generation, record: self.record.clone() }
    }
}

/// A member as SWIM knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Id {
    pub name: Name,
    generation: Generation,
    pub record: Signed,
}

impl foca::Identity for Id {
    type Addr = Name;

    /// Renewing takes the host's key, so the driver does it when it is told `Defunct`.
    fn renew(&self) -> Option<Self> {
        None
    }

    fn addr(&self) -> Name {
        self.name.clone()
    }

    fn win_addr_conflict(&self, other: &Self) -> bool {
        self.generation > other.generation
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct BadGossip(String);

/// Reads gossip, and refuses any packet with a member record that does not verify.
pub(crate) struct CheckedCodec(pub Arc<Trust>);

impl CheckedCodec {
    fn check(&self, id: &Id) -> Result<(), BadGossip> {
        let member = Member::open(id.record.clone(), true, &self.0).map_err(bad)?;
        if member.id() == *id {
            Ok(())
        } else {
            Err(bad(format!("a card of {} is shown as {}'s", member.identity.name, id.name)))
        }
    }
}

fn bad(why: impl ToString) -> BadGossip {
    BadGossip(why.to_string())
}

impl Codec<Id> for CheckedCodec {
    type Error = BadGossip;

    fn encode_header(&mut self, header: &Header<Id>, buffer: impl BufMut) -> Result<(), BadGossip> {
        PostcardCodec.encode_header(header, buffer).map_err(bad)
    }

    fn decode_header(&mut self, buffer: impl Buf) -> Result<Header<Id>, BadGossip> {
        let header: Header<Id> = PostcardCodec.decode_header(buffer).map_err(bad)?;
        self.check(&header.src).map(|()| header)
    }

    fn encode_member(&mut self, member: &foca::Member<Id>, buffer: impl BufMut) -> Result<(), BadGossip> {
        PostcardCodec.encode_member(member, buffer).map_err(bad)
    }

    fn decode_member(&mut self, buffer: impl Buf) -> Result<foca::Member<Id>, BadGossip> {
        let member: foca::Member<Id> = PostcardCodec.decode_member(buffer).map_err(bad)?;
        self.check(member.id()).map(|()| member)
    }
}
