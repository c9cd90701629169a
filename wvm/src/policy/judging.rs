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
        by_digest.entry(version.digest()).or_default().insert(&signer.name, version);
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
        Some(format!("it takes {} signers here, and so far has {names}", delegation.quorum()))
    }

    fn judge(&mut self, name: &Name, signatures: &[Signature<'_>], before: Option<&PolicyInForce>) -> PolicyStatus {
        let mut status = PolicyStatus { name: name.clone(), in_force: None, problem: None };
        let mut quorums = self.delegation.map(|delegation| quorums(signatures, delegation)).unwrap_or_default();
        quorums.retain(|(it, _)| before.is_none_or(|before| it.at > before.at || it.digest == before.digest));
        let settled = quorums.first().map(|(version, _)| version.clone());
        for ((in_force, version), delegation) in quorums.into_iter().zip(self.delegation.into_iter().cycle()) {
            let Some(file) = self.file_for_host(version) else { break };
            match self.take(name, file, delegation) {
                Ok(()) => {
                    status.in_force = Some(in_force);
                    break;
                }
                Err(why) => drop(status.problem.get_or_insert(why)),
            }
        }
        status.problem = self.shortfall(signatures, settled.as_ref(), status.in_force.is_some()).or(status.problem);
        status
    }
}

/// `before` has the latest version of each policy that has been in force on the host.
pub fn judge(
    sources: &HostSources,
    host: &Identity,
    signed: &[(PolicySignature, Arc<Identity>)],
    before: &BTreeMap<Name, LatestPolicy>,
) -> Result<Judgement> {
    let own = sources.load(&[])?;
    let mut by_name = BTreeMap::<&Name, Vec<Signature<'_>>>::new();
    for (policy, signer) in signed {
        let signatures = policy.versions.iter().enumerate();
        let signatures = signatures.map(|(index, version)| Signature { version, signer, is_latest: index == 0 });
        by_name.entry(&policy.name).or_default().extend(signatures);
    }
    // Of two policies that disagree, the one that was in force first stays.
    let mut policies = Vec::from_iter(by_name);
    policies.sort_by_key(|(name, _)| before.get(*name).map_or(Time::from_millis(i64::MAX), |it| it.version.at));

    let private = [own.private_paths(sources.base()), sources.own_paths().into()].concat();
    let mut judge = Judge { host, sources, delegation: own.policy.as_ref(), private, taken: Vec::new() };
    let judged = policies.iter().map(|(name, its)| judge.judge(name, its, before.get(*name).map(|it| &it.version)));
    let mut statuses = Vec::from_iter(judged.filter(|status| status.in_force.is_some() || status.problem.is_some()));
    statuses.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Judgement { file: sources.load(&judge.taken)?, statuses })
}
