//! The replicated map beside hosts of release 0.1. They compare gauges and bindings by a route for each, and pull no
//! broadcasts, so those are sent to them.

use anyhow::{Result, ensure};
use serde_json::value::RawValue;
use wvm_protocol::{
    complaint,
    peer::{self, BindingVersions, Comparison, Replica, Version, Versions},
};
use wvm_types::{Digest, Name, Time, to_json};

use super::{Collection as _, ReplicatedMap, missing};
use crate::{Deployments, Names, Peers, QUESTION, TRANSFER};

fn binding_times(versions: Versions) -> BindingVersions {
    versions.into_iter().map(|(key, Version(at, _))| (key, at)).collect()
}

fn documents(replicas: Vec<Replica>) -> Vec<Box<RawValue>> {
    replicas.into_iter().map(|replica| replica.document).collect()
}

pub(super) async fn ask_for_missing(
    peers: &Peers,
    host: &Name,
    collection: &str,
    mine: Versions,
) -> Result<Vec<Replica>, String> {
    let documents = match collection {
        Deployments::COLLECTION => peers.ask(host, peer::COMPARE_GAUGES.json(&mine), TRANSFER).await?,
        Names::COLLECTION => {
            let times = binding_times(mine);
            let summary = Digest::of(&to_json(&times));
            let ask =
                |versions| peers.ask(host, peer::COMPARE_BINDINGS.json(&Comparison { summary, versions }), TRANSFER);
            match ask(None).await? {
                Some(documents) => documents,
                None => ask(Some(times)).await?.unwrap_or_default(),
            }
        }
        _ => Vec::new(),
    };
    // These two collections read a document's version from the document itself.
    Ok(documents.into_iter().map(|document| Replica { version: Version(Time::default(), None), document }).collect())
}

impl ReplicatedMap {
    /// The answer to [`peer::COMPARE_GAUGES`].
    pub fn missing_gauges(&self, theirs: &Versions) -> Result<Vec<Box<RawValue>>> {
        let mut theirs = theirs.clone();
        let unknown = self.deployments.by_name().values().filter(|it| it.is_new_kind()).cloned().collect::<Vec<_>>();
        theirs.extend(unknown.iter().map(|it| (it.deployment.name.to_string(), it.version())));
        missing(&*self.deployments, &theirs).map(documents)
    }

    /// The answer to [`peer::COMPARE_BINDINGS`]. It is `None` if the caller must say which versions it has.
    pub fn missing_bindings(&self, theirs: Comparison) -> Result<Option<Vec<Box<RawValue>>>> {
        if Digest::of(&to_json(&binding_times(self.names.versions()?))) == theirs.summary {
            return Ok(Some(Vec::new()));
        }
        let Some(times) = theirs.versions else { return Ok(None) };
        let versions = times.into_iter().map(|(key, at)| (key, Version(at, None))).collect();
        Ok(Some(documents(missing(&*self.names, &versions)?)))
    }

    /// Sends a host the broadcasts that it has not had from this one since the start.
    pub(super) async fn send_broadcasts(&self, host: &Name) -> Result<()> {
        let versions = self.runs.versions()?;
        let mut sent = self.sent_to_released.lock().remove(host).unwrap_or_default();
        sent.retain(|key, version| versions.get(key) == Some(version));
        let sending = async {
            for (key, version) in versions {
                if !sent.contains_key(&key)
                    && let Some(request) = self.runs.broadcast_request(&key)?
                {
                    let reply = self.peers.request(host, request, QUESTION).await?;
                    // A refusal would only be repeated.
                    ensure!(!reply.status.is_server_error(), complaint(&reply));
                    sent.insert(key, version);
                }
            }
            Ok(())
        };
        let result = sending.await;
        self.sent_to_released.lock().insert(host.clone(), sent);
        result
    }
}
