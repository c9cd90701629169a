//! The fleet's records of rules' keys, as the graph reads and writes them. `wvm_gauges` says what is in one.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use wvm_gauges::{KeyId, KeyRecord, KeyRecords};
use wvm_types::{Digest, Name, Span, Time, to_json};

use super::{Engine, EngineParts};
use crate::replication::{HostRecord, Unpublished};

const PREFIX: &str = "key/";
/// A record lasts at least as long as an alert that is never resolved is remembered.
const LIFETIME: Span = Span::days(7);

/// The body of a host's record.
#[derive(Serialize, Deserialize)]
struct SharedKey {
    gauge: Name,
    part: String,
    key: String,
    /// When the gauge that judged it was applied.
    issued: Time,
    record: KeyRecord,
}

/// This host's records that have yet to be committed, each with how long it matters.
#[derive(Default)]
pub(super) struct ChangedKeys(BTreeMap<String, (SharedKey, Span)>);

fn record_key(KeyId { gauge, part, host, key }: KeyId<'_>) -> String {
    format!("{PREFIX}{:.32}", Digest::of(&to_json(&(gauge, part, host, key))).to_string())
}

impl ChangedKeys {
    /// The records of a key, with this host's own as it will be committed.
    pub fn read(&self, parts: &EngineParts, id: KeyId<'_>) -> Result<KeyRecords> {
        let key = record_key(id);
        let mut records = KeyRecords::default();
        let stored = parts.host_records.read(&key)?;
        if let Some(deployed) = parts.deployments.get(id.gauge).filter(|_| !stored.is_empty()) {
            let dropped = parts.deployments.dropped_at(id.gauge, id.part)?;
            for (record, author) in stored {
                // No host may hold another's own rule back, and none that the gauge does not run on may hold back any.
                let may_speak = id.host.map_or_else(|| deployed.admits(&author), |host| *host == author.name);
                let shared = serde_json::from_str::<SharedKey>(record.body.get()).ok();
                match shared.filter(|shared| may_speak && Some(shared.issued) > dropped) {
                    Some(shared) if parts.host_records.is_own(&record, &author) => records.own = shared.record,
                    Some(shared) => records.others.push(shared.record),
                    None => {}
                }
            }
        }
        if let Some((changed, _)) = self.0.get(&key) {
            records.own = changed.record.clone();
        }
        Ok(records)
    }

    pub fn write(&mut self, parts: &EngineParts, id: KeyId<'_>, record: KeyRecord, rest: Span) {
        let issued = parts.deployments.get(id.gauge).map(|it| it.deployment.issued).unwrap_or_default();
        let shared = SharedKey { gauge: id.gauge.clone(), part: id.part.into(), key: id.key.into(), issued, record };
        self.0.insert(record_key(id), (shared, rest.max(LIFETIME)));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn sign(self, parts: &EngineParts) -> Result<Vec<Unpublished>> {
        self.0.into_iter().map(|(key, (shared, lifetime))| parts.host_records.sign(key, &shared, lifetime)).collect()
    }
}

impl Engine {
    /// Has rules take in what other hosts have done about the keys that they have too.
    pub(super) fn refresh_keys(&mut self, records: &[HostRecord]) {
        for record in records.iter().filter(|record| record.key.starts_with(PREFIX)) {
            if let Ok(SharedKey { gauge, part, key, .. }) = serde_json::from_str(record.body.get()) {
                self.graph.refresh((&gauge, &part), &key, &mut self.host);
            }
        }
    }
}
