//! Whether a policy wants this operator's signature. Each host has its own quorum, so that is told from what hosts say.

use std::collections::BTreeMap;

use serde_json::Value;
use wvm_fleet::clock;
use wvm_gauges::{PolicySignature, PolicyVersion};
use wvm_protocol::{ByHost, HostGrants, PolicyStatus};
use wvm_types::{Name, Signed, Signer, limits};

use crate::operator::AppliedDocument;

pub(super) struct Signatures<'a> {
    signer: &'a Signer,
    /// The versions that each operator stands by, by the policy's name and then by the operator's.
    versions: BTreeMap<Name, BTreeMap<Name, Vec<PolicyVersion>>>,
    hosts: &'a ByHost<HostGrants>,
}

impl<'a> Signatures<'a> {
    pub fn new(signer: &'a Signer, documents: &[AppliedDocument], hosts: &'a ByHost<HostGrants>) -> Self {
        let mut versions = BTreeMap::<Name, BTreeMap<_, _>>::new();
        for document in documents {
            if let Some(policy) = &document.deployment.policy {
                versions
                    .entry(policy.name.clone())
                    .or_default()
                    .insert(document.signer.name.clone(), policy.versions.clone());
            }
        }
        Self { signer, versions, hosts }
    }

    /// All that anyone has signed or withdrawn.
    pub fn policies(&self) -> impl Iterator<Item = &Name> {
        self.versions.keys()
    }

    fn own(&self, name: &Name) -> &[PolicyVersion] {
        self.versions.get(name).and_then(|all| all.get(&self.signer.identity.name)).map_or(&[], Vec::as_slice)
    }

    fn statuses(&self, name: &Name) -> impl Iterator<Item = &PolicyStatus> {
        self.hosts.hosts.iter().flat_map(|host| &host.policies).filter(move |status| status.name == *name)
    }

    pub fn is_in_force(&self, name: &Name) -> bool {
        self.statuses(name).any(|status| status.in_force.is_some())
    }

    /// Whether a policy that has been withdrawn may still be in force on some host, now or when that has heard of it.
    pub fn may_linger(&self, name: &Name) -> bool {
        let mut latest = self.versions.get(name).into_iter().flat_map(BTreeMap::values).filter_map(|its| its.first());
        self.is_in_force(name) || !self.hosts.unreachable.is_empty() || latest.any(|version| version.file.is_some())
    }

    /// Whether this operator is to sign what another has signed already. Without a `file` that is a withdrawal.
    /// If `when_unsure`, it is also wanted where no host is known to lack it, and some may.
    pub fn is_wanted(&self, name: &Name, file: Option<&Value>, when_unsure: bool) -> bool {
        let own = self.own(name).first();
        let is_overtaken = |own: &PolicyVersion| {
            self.statuses(name).flat_map(|it| &it.in_force).any(|it| it.at > own.at && it.digest != own.digest())
        };
        let has_signed = own.is_some_and(|own| own.file.as_ref() == file && !is_overtaken(own));
        let is_unsure = match file {
            Some(_) => !self.is_in_force(name),
            None => own.is_some(),
        };
        let is_unsure = is_unsure || !self.hosts.unreachable.is_empty();
        !has_signed && (self.statuses(name).any(|status| status.problem.is_some()) || when_unsure && is_unsure)
    }

    /// Without a `file` it withdraws the policy.
    pub fn sign(&self, name: &Name, file: Option<Value>) -> Signed {
        let at = clock::now();
        let earlier = self.own(name).iter().filter(|version| version.file != file).cloned();
        let latest = PolicyVersion { at, file: file.clone() };
        let versions = [latest].into_iter().chain(earlier).take(limits::POLICY_VERSIONS).collect();
        self.signer.sign(&PolicySignature { name: name.clone(), versions }.issue(&self.signer.identity.name, at))
    }
}
