//! Which version of each policy a host puts in force: the latest that has its quorum and stays within its bounds.

use std::{cmp::Reverse, collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::Result;
use serde::Deserialize as _;
use serde_json::{Value, json};
use wvm_gauges::{PolicySignature, PolicyVersion};
use wvm_node::LatestPolicy;
use wvm_protocol::{PolicyInForce, PolicyStatus};
use wvm_types::{Digest, Identity, Name, Selector, Source, Time, text::join};

use super::{Delegation, PolicySpec};
use crate::config::{HostFile, HostSources};

/// One operator's signature on one version.
struct Signature<'a> {
    version: &'a PolicyVersion,
    signer: &'a Identity,
    /// Whether it is the latest word of that operator on the policy.
    is_latest: bool,
}

/// The host's settings with the policies that are in force, and what became of each policy that concerns the host.
pub struct Judgement {
    pub file: HostFile,
    pub statuses: Vec<PolicyStatus>,
    /// What the host is to remember of each policy that is or has been in force on it.
    pub latest: BTreeMap<Name, LatestPolicy>,
}

struct Judge<'a> {
    host: &'a Identity,
    sources: &'a HostSources,
    delegation: Option<&'a Delegation>,
    private: Vec<PathBuf>,
    /// The policies that have been taken so far.
    taken: Vec<Source>,
}

/// The versions that enough of the right operators have signed, the latest first.
///
/// A version is as old as the earliest signature of its quorum, so one signer cannot bring an old version back.
fn quorums<'a>(signatures: &[Signature<'a>], delegation: &Delegation) -> Vec<(PolicyInForce, &'a PolicyVersion)> {
    let mut by_digest = BTreeMap::<Digest, BTreeMap<&Name, &PolicyVersion>>::new();
    for Signature { version, signer, .. } in signatures.iter().filter(|it| delegation.admits(it.signer)) {
        let known = by_digest.entry(version.digest()).or_default().entry(&signer.name).or_insert(version);
        *known = std::cmp::max_by_key(*known, *version, |it| it.at);
    }
    let quorum = |(digest, signers): (Digest, BTreeMap<&Name, &'a PolicyVersion>)| {
        let mut signers = Vec::from_iter(signers);
        signers.sort_by_key(|(_, version)| Reverse(version.at));
        let quorum = signers.get(..delegation.quorum())?;
        let (_, earliest) = quorum.last()?;
        let signers = quorum.iter().map(|(name, _)| (*name).clone()).collect();
        Some((PolicyInForce { digest, signers, at: earliest.at }, *earliest))
    };
    let mut quorums = Vec::from_iter(by_digest.into_iter().filter_map(quorum));
    quorums.sort_by_key(|(version, _)| Reverse((version.at, version.digest)));
    quorums
}

impl Judge<'_> {
    /// The file of a version, unless that withdraws the policy or is for other hosts.
    fn file_for_host<'a>(&self, version: &'a PolicyVersion) -> Option<&'a Value> {
        version.file.as_ref().filter(|file| Selector::deserialize(&file["on"]).is_ok_and(|on| on.matches(self.host)))
    }

    fn take(&mut self, name: &Name, file: &Value, delegation: &Delegation) -> Result<(), String> {
        PolicySpec::deserialize(file).map_err(|why| format!("it may need a newer wvm on this host: {why}"))?;
        delegation.check_policy(file, &self.private)?;
        let mut own = json!({"adapters": file["adapters"], "grant": file["grant"]});
        if let Some(tables) = own.as_object_mut() {
            tables.retain(|_, table| !table.is_null());
        }
        let text = toml::to_string(&own).map_err(|why| why.to_string())?;
        self.taken.push(Source { name: format!("policy {name}"), text });
        self.sources.load(&self.taken).map(drop).map_err(|why| {
            self.taken.pop();
            why.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
        })
    }

    /// Why the latest word of some operator has no quorum, if that word is later than `settled` and matters here.
    fn shortfall(
        &self,
        signatures: &[Signature<'_>],
        settled: Option<&PolicyInForce>,
        is_in_force: bool,
    ) -> Option<String> {
        let is_news = |it: &PolicyVersion| settled.is_none_or(|known| it.at > known.at && it.digest() != known.digest);
        let matters = |it: &PolicyVersion| is_in_force || self.file_for_host(it).is_some();
        let open = signatures.iter().filter(|it| it.is_latest && is_news(it.version) && matters(it.version));
        let Signature { version, signer, .. } = open.max_by_key(|it| it.version.at)?;
        let Some(delegation) = self.delegation else { return Some("this host's file has no [policy] table".into()) };
        if !delegation.admits(signer) {
            return Some(format!(
                "{} signed it, and this host delegates to {}",
                signer.name,
                delegation.describe_signers()
            ));
        }
        let alike =
            signatures.iter().filter(|it| it.version.digest() == version.digest() && delegation.admits(it.signer));
        let fresh = alike.filter(|it| settled.is_none_or(|known| it.version.at > known.at));
        let names = join(fresh.map(|it| &it.signer.name), ", ");
        let what = if version.file.is_some() { "it" } else { "withdrawing it" };
        Some(format!("{what} takes {} signers here, and so far has {names}", delegation.quorum()))
    }

    fn judge(
        &mut self,
        name: &Name,
        signatures: &[Signature<'_>],
        before: Option<&PolicyInForce>,
    ) -> (PolicyStatus, Option<LatestPolicy>) {
        let mut status = PolicyStatus { name: name.clone(), in_force: None, problem: None };
        let mut latest = before.map(|version| LatestPolicy { version: version.clone(), file: None });
        let mut quorums = self.delegation.map(|delegation| quorums(signatures, delegation)).unwrap_or_default();
        quorums.retain(|(it, _)| before.is_none_or(|before| it.at > before.at || it.digest == before.digest));
        let settled = quorums.first().map(|(version, _)| version.clone());
        for ((signed, version), delegation) in quorums.into_iter().zip(self.delegation.into_iter().cycle()) {
            let Some(file) = self.file_for_host(version) else {
                latest = latest.map(|_| LatestPolicy { version: signed, file: None });
                break;
            };
            match self.take(name, file, delegation) {
                Ok(()) => {
                    status.in_force = Some(signed.clone());
                    latest = Some(LatestPolicy { version: signed, file: Some(file.clone()) });
                    break;
                }
                Err(why) => drop(status.problem.get_or_insert(why)),
            }
        }
        status.problem = self.shortfall(signatures, settled.as_ref(), status.in_force.is_some()).or(status.problem);
        (status, latest)
    }
}

/// `before` is the [`Judgement::latest`] of the last time.
pub fn judge(
    sources: &HostSources,
    host: &Identity,
    signed: &[(PolicySignature, Arc<Identity>)],
    before: &BTreeMap<Name, LatestPolicy>,
) -> Result<Judgement> {
    let own = sources.load(&[])?;
    let in_force = before.iter().filter(|(_, latest)| latest.file.is_some());
    let in_force =
        BTreeMap::from_iter(in_force.map(|(name, it)| {
            (name, (&it.version.signers, PolicyVersion { at: it.version.at, file: it.file.clone() }))
        }));
    let mut by_name = BTreeMap::<&Name, Vec<Signature<'_>>>::new();
    for (policy, signer) in signed {
        let signatures = policy.versions.iter().enumerate();
        let signatures = signatures.map(|(index, version)| Signature { version, signer, is_latest: index == 0 });
        // A signer who drops a version from their document does not take it out of force, or one could do that alone.
        let remembered = in_force.get(&policy.name).filter(|(signers, _)| signers.contains(&signer.name));
        let remembered = remembered.map(|(_, version)| Signature { version, signer, is_latest: false });
        by_name.entry(&policy.name).or_default().extend(signatures.chain(remembered));
    }
    // Of two policies that disagree, the one that was in force first stays.
    let mut policies = Vec::from_iter(by_name);
    policies.sort_by_key(|(name, _)| before.get(*name).map_or(Time::from_millis(i64::MAX), |it| it.version.at));

    let private = [own.private_paths(sources.base()), sources.own_paths().into()].concat();
    let mut judge = Judge { host, sources, delegation: own.policy.as_ref(), private, taken: Vec::new() };
    let ended = |(name, it): (&Name, &LatestPolicy)| (name.clone(), LatestPolicy { file: None, ..it.clone() });
    let (mut statuses, mut latest) = (Vec::new(), BTreeMap::from_iter(before.iter().map(ended)));
    for (name, signatures) in policies {
        let (status, its_latest) = judge.judge(name, &signatures, before.get(name).map(|it| &it.version));
        statuses.extend(Some(status).filter(|status| status.in_force.is_some() || status.problem.is_some()));
        latest.extend(its_latest.map(|it| (name.clone(), it)));
    }
    statuses.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Judgement { file: sources.load(&judge.taken)?, statuses, latest })
}

#[cfg(test)]
mod tests {
    use wvm_fleet::{Authority, Enrolment, clock, new_key};

    use super::*;

    #[test]
    fn one_signer_of_two_can_neither_end_a_policy_nor_bring_it_back_whatever_their_document_says() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("wvm.toml");
        std::fs::write(&file, "[policy]\nsigners = 'role:platform'\nquorum = 2\nallow = ['*']").unwrap();
        let (sources, authority) = (HostSources::read(&file).unwrap(), Authority::new(clock::now()).unwrap());
        let enrol = |who| authority.enrol(&who, new_key(), clock::now()).unwrap().signer.identity;
        let host = enrol(Enrolment::host("a".parse().unwrap(), Default::default()));
        let signers = ["sam", "lee"].map(|it| enrol(Enrolment::operator(it.parse().unwrap(), "platform".parse())));
        let mut before = BTreeMap::new();
        // Each version is a time and a description, which is empty for a withdrawal.
        let mut is_in_force = |documents: [&[(i64, &str)]; 2]| {
            let version = |(at, text): &(i64, &str)| PolicyVersion {
                at: Time::from_millis(*at),
                file: (!text.is_empty()).then(|| json!({"name": "p", "on": "*", "description": text})),
            };
            let document =
                |its: &[_]| PolicySignature { name: "p".parse().unwrap(), versions: its.iter().map(version).collect() };
            let signed = Vec::from_iter(documents.map(document).into_iter().zip(signers.clone()));
            before = judge(&sources, &host, &signed, &before).unwrap().latest;
            before.values().any(|latest| latest.file.is_some())
        };
        assert!(is_in_force([&[(1, "one")], &[(2, "one")]]));
        assert!(is_in_force([&[(3, "other")], &[(2, "one")]]));
        assert!(!is_in_force([&[(4, ""), (1, "one")], &[(5, ""), (2, "one")]]));
        assert!(!is_in_force([&[(6, "one")], &[(5, ""), (2, "one")]]));
        assert!(is_in_force([&[(6, "one")], &[(7, "one"), (5, "")]]));
    }
}
