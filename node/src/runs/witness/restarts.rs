//! Starts a resident again, within its range, from the latest snapshot that its witnesses have.

use std::sync::Arc;

use bytes::Bytes;
use tracing::warn;
use wvm_protocol::witness::{self, split_header, with_header};
use wvm_store::Write;
use wvm_types::{Name, RunId, Signed, to_json};
use wvm_worklet::{
    Reason,
    topics::{self, RecordChange, TopicRecord},
    wire::Snapshot,
    witness::{Subject, WitnessRecord},
};

use super::watching::Attempts;
use crate::{
    TRANSFER,
    runs::{Broadcast, NotTaken, RunManager},
};

/// The resident that some promises are for. Nothing is verified yet.
#[derive(serde::Deserialize)]
struct Promised {
    subject: RunId,
}

impl RunManager {
    pub(super) async fn restart_resident(
        self: &Arc<Self>,
        record: &WitnessRecord,
        subject: Subject,
        bytes: Vec<u8>,
        silent: Vec<Name>,
        attempts: &mut Attempts,
    ) -> Result<(), NotTaken> {
        let mut hosts = subject.run().restart_hosts(&self.world());
        hosts.retain(|host| !silent.contains(host));
        if hosts.iter().all(|host| attempts.shunned.contains(host)) {
            attempts.shunned.clear();
        }
        let host = hosts.into_iter().find(|host| !attempts.shunned.contains(host));
        let host = host.ok_or_else(|| NotTaken::Busy("no host within the resident's range is up".into()))?;
        let Some(votes) = self.win_epoch(record, (subject, bytes), host.clone(), attempts).await? else {
            return Ok(());
        };

        attempts.shunned.push(host.clone());
        let body = with_header(&votes.promises, &votes.bytes);
        if host == self.name {
            self.clone().receive_restart(body).await?;
        } else {
            let started = self.peers.ask(&host, witness::RESTART.bytes(body), TRANSFER).await;
            started.map_err(|why| NotTaken::Busy(format!("{host} did not start the resident: {why}")))?;
        }
        self.witnessed.note_confirmed(record.summary.id);
        Ok(())
    }

    /// Answers [`witness::RESTART`]. The promises are all the authority that it takes.
    pub async fn receive_restart(self: Arc<Self>, body: Bytes) -> Result<(), NotTaken> {
        let (promises, bytes): (Vec<Signed>, _) = split_header(&body)?;
        let snapshot = Snapshot::decode(bytes)?;
        let id = snapshot.id;
        let proof = with_header(&promises, &snapshot.envelope.encode());
        let resident = self.verifier.admit_restart(self.verifier.open_snapshot(snapshot)?, promises, &self.world())?;
        let epoch = resident.work.placement.epoch;
        if self.epoch(id)? > epoch {
            return Err(Reason::Superseded.because("the resident has been started again since").into());
        }
        // An earlier copy may be here, and must be released first.
        self.supersede(id, epoch).await?;

        let broadcast = Broadcast::Restart(proof.to_vec().into());
        let (key, mut writes) = self.admit_restart_notice(&proof).await?;
        writes.push(broadcast.first_listing(key.clone(), self.env.now()));
        let admit = async {
            let mut incoming = self.admit_resident(resident).await?;
            incoming.writes.extend(writes);
            Ok(incoming)
        };
        self.receive_once(key, Box::pin(admit), |_| true).await?;
        warn!(resident = %id, "started a resident again, for its witnesses");
        let manager = self.clone();
        self.env.spawn("telling of a restart", async move { manager.push(&broadcast).await });
        Ok(())
    }

    /// Ends the earlier copies of a resident that has been started again. Gives the notice's key as a broadcast, and the
    /// write that keeps it for the resident's run to follow.
    pub(in crate::runs) async fn admit_restart_notice(&self, proof: &[u8]) -> Result<(String, Vec<Write>), NotTaken> {
        let (promises, envelope): (Vec<Signed>, _) = split_header(proof)?;
        let run = self.verifier.open(envelope)?;
        let promised = promises.first().and_then(|first| serde_json::from_slice::<Promised>(&first.body).ok());
        let id = promised.ok_or_else(|| Reason::Malformed.because("the notice has no promise"))?.subject;
        let epoch = self.verifier.restart(&run, id, &promises)?.epoch;
        if id == run.id {
            return Err(Reason::Unauthorized.because("the promises are for a run, and not for a resident").into());
        }
        self.supersede(id, epoch).await?;
        let record = TopicRecord {
            topic: topics::resident(id),
            key: format!("{}{epoch:020}", topics::RESTARTS),
            body: to_json(&promises),
            keep_until: run.last_moment(),
        };
        Ok((format!("restart/{id}/{epoch}"), vec![Write::ChangeRecords(RecordChange::Put(record))]))
    }
}
