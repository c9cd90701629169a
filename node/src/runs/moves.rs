//! A resident as a whole: its snapshot for a move or a checkpoint, and receiving one.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use bytes::Bytes;
use tracing::info;
use wvm_adapters::{Operation, catalogue};
use wvm_protocol::peer;
use wvm_store::{Condition, Conflict, Reader, StoredCustody, Write};
use wvm_types::{Capability, Digest, Identity, RunId, Signed, Time, limits, to_json};
use wvm_worklet::{
    PlacementOrder, Reason, Refusal, VerifiedResident,
    custody::{Input, Reply, Work},
    topics::{self, RecordChange, TopicRecord},
    wire::Snapshot,
};

use super::{
    HeldRun, NotTaken, RunManager,
    handover::{Incoming, REMEMBER_REFUSAL},
    sending::outcome,
};
use crate::{Connection, TRANSFER};

/// The snapshot of a resident as it stood at its last commit, if it is in custody here.
fn snapshot(journal: Reader<'_>, id: RunId, now: Time) -> Result<Option<Snapshot>> {
    let Some(resident) = journal.resident(id)? else { return Ok(None) };
    let Some(stored) = journal.custody(&resident.custody_key)? else { return Ok(None) };
    let StoredCustody { branch, phase, envelope, .. } = stored?;
    let work = phase.work().context("the resident has no work")?;
    if journal.first_record(&topics::resident(id), &topics::moved(work.placement.moves))?.is_some() {
        return Ok(None);
    }
    let mut topic_records = Vec::new();
    for prefix in topics::MOVING_PREFIXES.into_iter().chain([topics::END]) {
        topic_records.extend(journal.live_records(&topics::resident(id), prefix, now)?);
    }
    let mut reply_bytes = 0;
    for (key, _, body) in &mut topic_records {
        if !key.starts_with(topics::RECEIPTS) || body.len() <= limits::KIB / 4 {
            continue;
        }
        reply_bytes += body.len();
        if reply_bytes > limits::MAILBOX_BYTES {
            let error = Some("it was handled, and its reply was too large to be taken along".into());
            *body = to_json(&Reply { output: Default::default(), error, ..serde_json::from_slice(body)? }).into();
        }
    }
    Ok(Some(Snapshot { envelope, branch, id, work: to_json(work).into(), topic_records }))
}

/// Whether a resident that is still in custody has ended, or been taken by another host.
pub(super) fn has_gone(journal: Reader<'_>, id: RunId, moves: u32) -> Result<bool> {
    let has = |key: &str| journal.first_record(&topics::resident(id), key).map(|record| record.is_some());
    Ok(has(topics::END)? || has(&topics::moved(moves))?)
}

impl HeldRun {
    /// The resident as its next commit will leave it, unless another host has taken it.
    pub(super) async fn next_snapshot(&self) -> Result<Option<Snapshot>> {
        let (id, now) = (self.custody.subject().0, self.manager.env.now());
        let Some(mut snapshot) = self.manager.journal.scan(move |journal| snapshot(journal, id, now)).await? else {
            return Ok(None);
        };
        snapshot.work = to_json(self.custody.phase().work().context("the resident has no work")?).into();
        let records = &mut snapshot.topic_records;
        for change in self.custody.record_changes() {
            match change {
                RecordChange::Remove(_, prefix) => records.retain(|(key, ..)| !key.starts_with(prefix)),
                RecordChange::Put(put) if topics::is_witnessed(&put.key) => {
                    records.retain(|(key, ..)| *key != put.key);
                    records.push((put.key.clone(), put.keep_until.as_millis(), put.body.as_slice().into()));
                }
                RecordChange::Put(_) => {}
            }
        }
        Ok(Some(snapshot))
    }

    pub(super) async fn send_resident(&self, connection: &(dyn Connection + 'static)) -> Input {
        let read = async { self.manager.checkpoint(self.run().resident().context("it is no resident")?).await };
        match read.await.and_then(|snapshot| snapshot.context("the resident is not in the journal")) {
            Ok(snapshot) => outcome(
                connection.send(peer::DELIVER_RESIDENT.query(&self.addressee()).bytes(snapshot), TRANSFER).await,
            ),
            Err(why) => Input::NotSent(format!("{why:#}")),
        }
    }
}

impl RunManager {
    pub async fn checkpoint(&self, id: RunId) -> Result<Option<Vec<u8>>> {
        let now = self.env.now();
        let snapshot = self.journal.scan(move |journal| snapshot(journal, id, now)).await?;
        let has_ended = |it: &Snapshot| it.topic_records.iter().any(|(key, ..)| key == topics::END);
        Ok(snapshot.filter(|it| !has_ended(it)).map(|it| it.encode()))
    }

    /// Takes a resident from `sender`.
    pub async fn receive_resident(self: Arc<Self>, bytes: Bytes, sender: Arc<Identity>) -> Result<(), NotTaken> {
        let snapshot = Snapshot::decode(&bytes)?;
        let passage = serde_json::from_slice::<Work>(&snapshot.work).ok().and_then(|work| work.passage());
        let key = format!("passage/{}/{}/{}", sender.name, snapshot.id, passage.unwrap_or_default());
        self.receive_resident_once(key, || self.verifier.admit_resident(snapshot, &sender, &self.world())).await
    }

    /// Commits a placement order for a resident of this host, or else starts the copy that it makes. Gives that resident.
    pub async fn order_placement(self: Arc<Self>, signed: Signed, checkpoint: Bytes) -> Result<RunId, NotTaken> {
        let (placement_order, signer) = self.trust.open::<PlacementOrder>(&signed).map_err(Refusal::from)?;
        let now = self.env.now();
        signer.valid_at(now).map_err(Refusal::from)?;
        if now.since(placement_order.at).max(placement_order.at.since(now)) > limits::CLOCK_SKEW {
            return Err(Reason::Clock
                .because(format!("the summons was signed at {}, and it is {now} on {}", placement_order.at, self.name))
                .into());
        }
        info!(resident = %placement_order.resident, by = %signer.name, "summons: {:?}", placement_order.verb);
        if placement_order.host.is_some() && placement_order.checkpoint.is_some() {
            let key = format!("copy/{}", signed.digest());
            return self
                .receive_resident_once(key, || self.verifier.admit_copy(&signed, &checkpoint, &self.world()))
                .await
                .map(|()| signed.digest().into());
        }
        let saved = placement_order.checkpoint.map(|_| (topics::CHECKPOINT.to_owned(), checkpoint.to_vec()));
        let topic_records = saved.into_iter().chain([(topics::PLACEMENT_ORDER.into(), to_json(&signed))]).collect();
        match self.write_to(placement_order.resident, Some(signed.digest()), topic_records).await? {
            true => Ok(placement_order.resident),
            false => Err(Reason::Unauthorized
                .because(format!("{} does not have that resident: `wvm residents` lists them", self.name))
                .into()),
        }
    }

    /// Commits records for a resident, and says whether it is here. Those of one placement `order` are committed once.
    pub(super) async fn write_to(
        &self,
        id: RunId,
        order: Option<Digest>,
        records: Vec<(String, Vec<u8>)>,
    ) -> Result<bool, NotTaken> {
        let Some(resident) = self.journal.read(|journal| journal.resident(id))? else { return Ok(false) };
        let topic = topics::resident(id);
        let absent = |key: &str| Write::Require(Condition::NoRecord { topic: topic.clone(), prefix: key.into() });
        let mut writes = vec![Write::Require(Condition::ResidentIsHere(id)), absent(topics::LEAVING)];
        if let Some(order) = order {
            let keep_until = self.env.now() + REMEMBER_REFUSAL;
            writes.push(Write::Claim { key: format!("summons/{order}"), answer: Vec::new(), keep_until });
            writes.push(absent(topics::PLACEMENT_ORDER));
        }
        for (key, body) in records {
            let record = TopicRecord { topic: topic.clone(), key, body, keep_until: resident.last_moment };
            writes.push(Write::ChangeRecords(RecordChange::Put(record)));
        }
        match self.journal.try_commit(writes).await? {
            Ok(_) | Err(Conflict::Claimed { .. }) => Ok(true),
            Err(Conflict::ResidentIsNotHere) => Ok(false),
            Err(Conflict::Record { key, .. }) if key == topics::LEAVING => {
                Err(NotTaken::Busy("the resident is moving: try again".into()))
            }
            Err(_) => Err(NotTaken::Busy("the resident has yet to carry out an earlier order: try again".into())),
        }
    }

    /// Every refusal is kept, since the key of a move does not cover the snapshot's bytes.
    async fn receive_resident_once(
        self: &Arc<Self>,
        key: String,
        verify: impl FnOnce() -> Result<VerifiedResident, Refusal>,
    ) -> Result<(), NotTaken> {
        let mut admitted = None;
        let admit = async {
            let incoming = self.admit_resident(verify()?).await?;
            admitted = incoming.held.run().resident().zip(Some(incoming.held.run().plan.name.clone()));
            Ok(incoming)
        };
        self.receive_once(key, Box::pin(admit), |_| true).await?;
        if let Some((id, worklet)) = admitted {
            info!(resident = %id, %worklet, "took a resident in");
        }
        Ok(())
    }

    /// A host that would deny a resident's calls refuses it, so that it stays where it can work.
    pub(super) async fn admit_resident(self: &Arc<Self>, resident: VerifiedResident) -> Result<Incoming, NotTaken> {
        let VerifiedResident { run, work, topic_records } = resident;
        let refuse = |why: String| NotTaken::from(Reason::Unauthorized.because(why));
        if self.members.is_draining() {
            return Err(refuse(format!("{} is being drained", self.name)));
        }
        let mut needs = run.resident_step().map_or(Ok(Vec::new()), |step| step.needs(&run.params)).map_err(refuse)?;
        needs.retain(|need| catalogue::operation(need).is_none_or(Operation::takes_a_grant));
        needs.extend(run.export().map(|(name, _)| Capability::on_name(("names", "bind"), name)));
        for need in &needs {
            self.settings.get().machine.permits(&run.signer, need).map_err(|why| refuse(why.to_string()))?;
        }
        let id = run.resident().context("it is no resident")?;
        if self.epoch(id)? > work.placement.epoch {
            return Err(Reason::Superseded.because("its witnesses have started it again").into());
        }
        let epoch = Some(work.placement.epoch).filter(|epoch| *epoch > 0).map(|epoch| format!("@{epoch}"));
        let visit = format!("resident/{id}/{}{}", work.placement.moves, epoch.unwrap_or_default());
        let held = HeldRun::take_resident(self, run, work).map_err(NotTaken::Busy)?;
        self.fetch_modules(&held).await?;

        let stale = [topics::LEAVING, topics::PLACEMENT_ORDER, topics::CHECKPOINT]
            .into_iter()
            .chain(topics::MOVING_PREFIXES)
            .map(|key| RecordChange::Remove(topics::resident(id), key.into()));
        let record_changes = stale.chain(topic_records.into_iter().map(RecordChange::Put));
        let mut writes = vec![Write::Require(Condition::ResidentIsNotHere(id))];
        writes.extend(record_changes.map(Write::ChangeRecords));
        writes.extend(held.writes(held.row(), Some(visit)));
        writes.push(Write::SaveUpdate(held.update_at_fork()));
        Ok(Incoming { held, writes })
    }
}
