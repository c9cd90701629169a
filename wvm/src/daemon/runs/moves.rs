//! A resident as a whole: packing it for a move or a checkpoint, and taking one in.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use bytes::Bytes;
use http::Method;
use rusqlite::Connection;
use tracing::info;
use wvm_adapters::{Operation, catalogue};
use wvm_fleet::{Link, SwimInput, clock};
use wvm_types::{Capability, Digest, Identity, RunId, Signed, Time, limits, to_json};
use wvm_worklet::{
    PlacementOrder, Reason, Refusal, VerifiedResident,
    custody::{Input, Reply, Work},
    topics::{self, RecordChange, TopicRecord},
    wire::Snapshot,
};

use super::{
    HeldRun, NotTaken,
    intake::{Answer, REMEMBER_REFUSAL, settle},
    sending::outcome,
};
use crate::{
    daemon::{Node, peers::TRANSFER},
    journal::{self, custody, once, runs},
};

pub const ARRIVALS_PATH: &str = "/peer/v1/arrivals";

/// As it stood at its last commit.
fn pack(db: &Connection, id: RunId) -> Result<Option<Vec<u8>>> {
    let db = db.unchecked_transaction()?;
    let Some((stay, ..)) = custody::resident(&db, id)? else { return Ok(None) };
    let (custody::Stored { branch, phase, envelope, .. }, topic) = (custody::load(&db, &stay)?, topics::resident(id));
    let work = phase.work().context("the resident has no work")?;
    if has_gone(&db, id, work.placement.moves)? {
        return Ok(None);
    }
    let topic_records =
        topics::MOVING_PREFIXES.iter().map(|prefix| journal::topics::pack(&db, (&topic, prefix), clock::now()));
    let (mut topic_records, mut bytes) =
        (Vec::from_iter(topic_records.collect::<Result<Vec<_>>>()?.into_iter().flatten()), 0);
    for (.., body) in topic_records
        .iter_mut()
        .filter(|(key, _, body)| key.starts_with(topics::RECEIPTS) && body.len() > limits::KIB / 4)
    {
        bytes += body.len();
        if bytes > limits::MAILBOX_BYTES {
            let error = Some("it was handled, and its reply was too large to be taken along".into());
            *body = to_json(&Reply { output: Default::default(), error, ..serde_json::from_slice(body)? }).into();
        }
    }
    Ok(Some(Snapshot { envelope, branch, id, work: to_json(work).into(), topic_records }.encode()))
}

/// Whether a resident that is still in custody has ended, or been taken by another host.
pub(super) fn has_gone(db: &Connection, id: RunId, moves: u32) -> Result<bool> {
    let has = |key: &str| journal::topics::first(db, &topics::resident(id), key).map(|it| it.is_some());
    Ok(has(topics::END)? || has(&topics::moved(moves))?)
}

impl HeldRun {
    pub(super) async fn send_resident(&self, link: Option<Link>) -> Input {
        let Some((link, id)) = link.zip(self.run().resident()) else {
            return Input::NotSent("there is no connection".into());
        };
        match self.node.journal.scan(move |db| pack(db, id)?.context("the resident is not in the journal")).await {
            Ok(snapshot) => outcome(link.request(Method::POST, ARRIVALS_PATH, snapshot.into(), TRANSFER).await),
            Err(why) => Input::NotSent(format!("{why:#}")),
        }
    }
}

impl Node {
    pub async fn checkpoint(&self, id: RunId) -> Result<Option<Vec<u8>>> {
        self.journal.scan(move |db| pack(db, id)).await
    }

    /// Takes a resident from `sender`. The same try always gets the same answer.
    pub async fn arrive(self: Arc<Self>, bytes: Bytes, sender: Arc<Identity>) -> Result<(), NotTaken> {
        let snapshot = Snapshot::decode(&bytes)?;
        let passage = serde_json::from_slice::<Work>(&snapshot.work).ok().and_then(|work| work.passage());
        let key = format!("passage/{}/{}/{}", sender.name, snapshot.id, passage.unwrap_or_default());
        self.receive_resident(key, || self.verifier.admit_resident(snapshot, &sender, &self.world())).await
    }

    /// Commits a placement order for a resident of this host, or else starts the copy that it makes. Gives that resident.
    pub async fn order_placement(self: Arc<Self>, signed: Signed, checkpoint: Bytes) -> Result<RunId, NotTaken> {
        let (placement_order, signer) = self.trust.open::<PlacementOrder>(&signed).map_err(Refusal::from)?;
        let now = clock::now();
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
                .receive_resident(key, || self.verifier.admit_copy(&signed, &checkpoint, &self.world()))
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

    /// Commits topic records for a resident, once for each `order`, and says whether it is here.
    pub(super) async fn write_to(
        &self,
        id: RunId,
        order: Option<Digest>,
        topic_records: Vec<(String, Vec<u8>)>,
    ) -> Result<bool, NotTaken> {
        let write = self.journal.write(move |db| {
            let (Some((.., keep_until)), topic) = (custody::resident(db, id)?, topics::resident(id)) else {
                return Ok(Ok(false));
            };
            if journal::topics::first(db, &topic, topics::LEAVING)?.is_some() {
                return Ok(Err(NotTaken::Busy("the resident is moving: try again".into())));
            }
            if let Some(key) = order.map(|order| format!("summons/{order}")) {
                if once::answer(db, &key)?.is_some() {
                    return Ok(Ok(true));
                } else if journal::topics::first(db, &topic, topics::PLACEMENT_ORDER)?.is_some() {
                    return Ok(Err(NotTaken::Busy(
                        "the resident has yet to carry out an earlier order: try again".into(),
                    )));
                }
                once::settle(db, &key, b"", clock::now() + REMEMBER_REFUSAL)?;
            }
            topic_records.into_iter().try_for_each(|(key, body)| {
                journal::topics::replace(db, &TopicRecord { topic: topic.clone(), key, body, keep_until })
            })?;
            Ok(Ok(true))
        });
        write.await?.inspect(|_| self.ring(&topics::resident(id)))
    }

    async fn receive_resident(
        self: &Arc<Self>,
        key: String,
        verify: impl FnOnce() -> Result<VerifiedResident, Refusal>,
    ) -> Result<(), NotTaken> {
        let answer: Answer = match self.journal.look(|db| once::answer(db, &key))? {
            Some(earlier) => serde_json::from_slice(&earlier).map_err(anyhow::Error::from)?,
            None => match self.prepare_for(verify()).await {
                Ok((held, topic_records)) => self.commit_arrival(held, topic_records, key).await?,
                Err(NotTaken::Refused(refusal)) => {
                    let keep_until = clock::now() + REMEMBER_REFUSAL;
                    self.journal.write(move |db| settle(db, &key, Some(refusal), keep_until)).await?
                }
                Err(other) => return Err(other),
            },
        };
        answer.map_or(Ok(()), |refusal| Err(refusal.into()))
    }

    /// A host that would deny its calls refuses it, so that it stays where it can work.
    async fn prepare_for(
        self: &Arc<Self>,
        verified: Result<VerifiedResident, Refusal>,
    ) -> Result<(HeldRun, Vec<TopicRecord>), NotTaken> {
        let VerifiedResident { run, work, topic_records } = verified?;
        let refuse = |why: String| NotTaken::from(Reason::Unauthorized.because(why));
        if self.is_draining() {
            return Err(refuse(format!("{} is being drained", self.name)));
        }
        let mut needs = run.resident_step().map_or(Ok(Vec::new()), |step| step.needs(&run.params)).map_err(refuse)?;
        needs.retain(|need| catalogue::operation(need).is_none_or(Operation::takes_a_grant));
        needs.extend(run.export().map(|(name, _)| Capability::on_name(("names", "bind"), name)));
        needs
            .iter()
            .try_for_each(|need| self.settings().adapters.permits(&run.signer, need))
            .map_err(|why| refuse(why.to_string()))?;
        Ok((self.fetch_for(HeldRun::receive_resident(self, run, work).map_err(NotTaken::Busy)?).await?, topic_records))
    }

    async fn commit_arrival(
        &self,
        held: HeldRun,
        topic_records: Vec<TopicRecord>,
        key: String,
    ) -> Result<Answer, NotTaken> {
        let (id, moves) = (
            held.run().resident().context("it is no resident")?,
            held.custody.phase().placement().map_or(0, |it| it.moves),
        );
        let (mut commit, update_at_fork) =
            (held.to_commit(Some(format!("resident/{id}/{moves}"))), held.update_at_fork());
        let stale = [topics::LEAVING, topics::PLACEMENT_ORDER, topics::CHECKPOINT]
            .map(|key| RecordChange::Remove(topics::resident(id), key.into()));
        commit.record_changes = stale.into_iter().chain(topic_records.into_iter().map(RecordChange::Put)).collect();
        let write = self.journal.write(move |db| match once::answer(db, &key)? {
            Some(earlier) => Ok(Some((serde_json::from_slice(&earlier)?, false))),
            // It left here a moment ago, and what it left behind has yet to be cleared away.
            None if custody::resident(db, id)?.is_some() => Ok(None),
            None => {
                let taken = commit.apply(db)?;
                taken.then(|| runs::record(db, &update_at_fork)).transpose()?;
                let refusal =
                    (!taken).then(|| Reason::Replayed.because("this host has had that move of the resident before"));
                Ok(Some((settle(db, &key, refusal, commit.keep_until)?, taken)))
            }
        });
        let (answer, taken) =
            write.await?.ok_or_else(|| NotTaken::Busy(format!("{} still holds the resident", self.name)))?;
        if taken {
            info!(resident = %id, worklet = %held.run().plan.name, "took a resident in");
            held.start();
        }
        Ok(answer)
    }

    pub fn is_draining(&self) -> bool {
        is_draining(&self.journal)
    }

    /// While a host is drained, its residents leave if they can, and it is passed over wherever there is a choice.
    pub async fn drain(&self, is_on: bool) -> Result<()> {
        let change = match is_on {
            true => RecordChange::Put(TopicRecord {
                topic: topics::DRAIN.into(),
                key: topics::DRAIN.into(),
                body: Vec::new(),
                keep_until: Time::from_millis(i64::MAX),
            }),
            false => RecordChange::Remove(topics::DRAIN.into(), String::new()),
        };
        self.journal.write(move |db| journal::topics::perform(db, &change)).await?;
        self.ring(topics::DRAIN);
        self.names.review_exports();
        self.announce_member_record().await?;
        self.touch(topics::NAMES).await
    }

    /// Tells the fleet how this host now stands.
    pub async fn announce_member_record(&self) -> Result<()> {
        let settings = self.settings();
        let flags = wvm_fleet::MemberFlags { draining: self.is_draining(), ..settings.flags.clone() };
        let renewal = SwimInput::Renew(Box::new(settings.credentials.signer.clone()), settings.peers.clone(), flags);
        self.swim.send(renewal).await.ok().context("membership has stopped")
    }
}

pub fn is_draining(journal: &journal::Journal) -> bool {
    journal
        .look(|db| journal::topics::first(db, topics::DRAIN, topics::DRAIN))
        .is_ok_and(|topic_record| topic_record.is_some())
}
