//! The policies that operators have signed, and the record of those that this host has put in force. The daemon judges
//! them, since only it reads the host's file.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracing::warn;
use wvm_gauges::PolicySignature;
use wvm_protocol::{PolicyInForce, PolicyStatus};
use wvm_store::{AuditEntry, AuditNotes, Write};
use wvm_types::{Identity, Name, Outcome, Time, text::printable, to_json};
use wvm_worklet::topics::{RecordChange, TopicRecord};

use super::Deployments;

const TOPIC: &str = "policies";

/// The latest version of a policy that has been in force on this host, which never goes back to an earlier one.
#[derive(Serialize, Deserialize)]
pub struct LatestPolicy {
    pub version: PolicyInForce,
    is_in_force: bool,
}

impl Deployments {
    pub fn policy_signatures(&self) -> Vec<(PolicySignature, Arc<Identity>)> {
        let deployed = self.deployed.read();
        deployed.values().filter_map(|it| Some((it.deployment.policy.clone()?, it.signer.clone()))).collect()
    }

    pub fn policy_statuses(&self) -> Vec<PolicyStatus> {
        self.policy_statuses.read().clone()
    }

    pub fn latest_policies(&self) -> Result<BTreeMap<Name, LatestPolicy>> {
        let records = self.journal.read(|journal| journal.records(TOPIC, ""))?;
        let read = |(name, json): &(String, Vec<u8>)| {
            Ok((name.parse().map_err(anyhow::Error::msg)?, serde_json::from_slice(json)?))
        };
        records.iter().map(read).collect()
    }

    /// Puts each change of what is in force in the audit log. It is committed before the change takes effect.
    pub async fn record_policies(&self, statuses: Vec<PolicyStatus>) -> Result<()> {
        let mut before = self.latest_policies()?;
        before.retain(|_, latest| latest.is_in_force);
        let mut writes = Vec::new();
        for status in &statuses {
            if let Some(version) = &status.in_force
                && before.remove(&status.name).is_none_or(|latest| latest.version.digest != version.digest)
            {
                writes.extend(
                    self.record_policy(&status.name, LatestPolicy { version: version.clone(), is_in_force: true })?,
                );
            }
        }
        for (name, latest) in before {
            writes.extend(self.record_policy(&name, LatestPolicy { is_in_force: false, ..latest })?);
        }
        if !writes.is_empty() {
            self.journal.commit(writes).await?;
        }

        let known = std::mem::replace(&mut *self.policy_statuses.write(), statuses.clone());
        for PolicyStatus { name, problem, .. } in statuses.iter().filter(|status| !known.contains(status)) {
            if let Some(problem) = problem {
                warn!(policy = %name, "refused a policy: {}", printable(problem));
            }
        }
        Ok(())
    }

    fn record_policy(&self, name: &Name, latest: LatestPolicy) -> Result<[Write; 2]> {
        let signatures = self.policy_signatures();
        let versions = || {
            let of_policy = signatures.iter().filter(|(policy, _)| policy.name == *name);
            of_policy.flat_map(|(policy, signer)| policy.versions.iter().map(move |version| (version, &signer.name)))
        };
        let PolicyInForce { digest, signers, at } = &latest.version;
        let (operation, file, signer) = if latest.is_in_force {
            let file = versions().find(|(version, _)| version.digest() == *digest).and_then(|it| it.0.file.clone());
            ("apply", file.unwrap_or_default(), signers.first())
        } else {
            let later = versions().filter(|(version, _)| version.at > *at && version.digest() != *digest);
            ("withdraw", Value::Null, later.max_by_key(|(version, _)| version.at).map(|(_, signer)| signer))
        };
        let entry = AuditEntry {
            id: String::new(),
            at: self.env.now(),
            host: self.name.clone(),
            capability: format!("policy.{operation}:{name}").parse().map_err(anyhow::Error::msg)?,
            args: json!({"digest": digest, "signers": signers, "policy": file}),
            run: (*digest).into(),
            worklet: name.clone(),
            step: "(policy)".into(),
            undo: false,
            // With no later version, it is the host's own file or a revocation that has ended it.
            signer: signer.unwrap_or(&self.name).clone(),
            rule: None,
            outcome: None,
        };
        let record = TopicRecord {
            topic: TOPIC.into(),
            key: name.to_string(),
            body: to_json(&latest),
            keep_until: Time::from_millis(i64::MAX),
        };
        let notes = AuditNotes { begun: vec![entry], outcome: Some(Outcome::Ok) };
        Ok([Write::Audit { custody: TOPIC.into(), notes }, Write::ChangeRecords(RecordChange::Put(record))])
    }
}
