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

/// The latest version of a policy that this host has followed, which never goes back to an earlier one.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LatestPolicy {
    pub version: PolicyInForce,
    /// Its text, for as long as it is in force.
    pub file: Option<Value>,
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
    pub async fn record_policies(
        &self,
        statuses: Vec<PolicyStatus>,
        latest: BTreeMap<Name, LatestPolicy>,
    ) -> Result<()> {
        let before = self.latest_policies()?;
        let mut writes = Vec::new();
        for (name, latest) in latest.iter().filter(|(name, latest)| before.get(*name) != Some(latest)) {
            let earlier = before.get(name);
            if earlier.and_then(|it| it.file.as_ref()) != latest.file.as_ref() {
                let begun = vec![self.audit_entry(name, latest, earlier)?];
                writes.push(Write::Audit {
                    custody: TOPIC.into(),
                    notes: AuditNotes { begun, outcome: Some(Outcome::Ok) },
                });
            }
            writes.push(Write::ChangeRecords(RecordChange::Put(TopicRecord {
                topic: TOPIC.into(),
                key: name.to_string(),
                body: to_json(latest),
                keep_until: Time::from_millis(i64::MAX),
            })));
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

    fn audit_entry(&self, name: &Name, latest: &LatestPolicy, earlier: Option<&LatestPolicy>) -> Result<AuditEntry> {
        let LatestPolicy { version: PolicyInForce { digest, signers, .. }, file } = latest;
        // With no later version, it is the host's own file or a revocation that has ended it.
        let is_signed = file.is_some() || earlier.is_none_or(|earlier| earlier.version.digest != *digest);
        let signers = if is_signed { &signers[..] } else { &[] };
        let operation = if file.is_some() { "apply" } else { "withdraw" };
        Ok(AuditEntry {
            id: String::new(),
            at: self.env.now(),
            host: self.name.clone(),
            capability: format!("policy.{operation}:{name}").parse().map_err(anyhow::Error::msg)?,
            args: json!({"digest": digest, "signers": signers, "policy": file}),
            run: (*digest).into(),
            worklet: name.clone(),
            step: "(policy)".into(),
            undo: false,
            signer: signers.first().unwrap_or(&self.name).clone(),
            rule: None,
            outcome: None,
        })
    }
}
