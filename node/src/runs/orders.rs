//! An operator's orders about a run, which every host is told: its cancellation, and its resolution into a new epoch.

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use tracing::warn;
use wvm_protocol::{Cancellation, Ordered};
use wvm_store::{RunUpdate, Write};
use wvm_types::{RunId, Signed, Span, Time, to_json};
use wvm_worklet::{
    Reason, Refusal, Resolution, Run,
    topics::{self, TopicRecord},
    witness::Subject,
};

use super::{Broadcast, HeldRun, NotTaken, RunManager, frame};

const REMEMBER: Span = Span::days(90);

/// The record which says that a run has reached an epoch, and so fences off the earlier ones.
fn fence(run: RunId, epoch: i64, now: Time) -> TopicRecord {
    let key = format!("{}{epoch}", topics::EPOCHS);
    TopicRecord { topic: topics::run(run), key, body: to_json(&epoch), keep_until: now + REMEMBER }
}

fn epoch_key(run: &Run) -> String {
    format!("epoch/{}/{}", run.id, run.epoch())
}

impl RunManager {
    /// Verifies a cancellation. Gives its key as a broadcast, and the writes that keep it for the run, here or to come.
    pub(super) fn admit_cancellation(&self, signed: &Signed) -> Result<(String, Vec<Write>), Refusal> {
        let (Cancellation { run }, signer) = self.trust.open(signed)?;
        let now = self.env.now();
        signer.valid_at(now)?;
        let record = TopicRecord {
            topic: topics::run(run),
            key: topics::CANCEL.into(),
            body: to_json(signed),
            keep_until: now + REMEMBER,
        };
        Ok((format!("cancellation/{run}"), vec![Write::Optional(vec![Write::AddRecord(record)])]))
    }

    pub async fn cancel_everywhere(self: Arc<Self>, signed: Signed) -> Result<Ordered, NotTaken> {
        let (Cancellation { run }, _) = self.trust.open(&signed).map_err(Refusal::from)?;
        let broadcast = Broadcast::Cancellation(signed);
        self.take_broadcast(&broadcast).await?;
        Ok(Ordered { run, unreachable: self.push(&broadcast).await })
    }

    /// The cancellation of this run, or of a run that it descends from.
    pub(super) fn cancellation(&self, run: &Run) -> Result<Option<Signed>> {
        for (topic, key) in run.cancellations() {
            if let Some((_, json)) = self.journal.read(|journal| journal.records(&topic, &key))?.pop() {
                return Ok(serde_json::from_slice(&json)?);
            }
        }
        Ok(None)
    }

    /// Takes a run over from the latest that any host knows of it.
    pub async fn resolve(self: Arc<Self>, signed: Signed) -> Result<Ordered, NotTaken> {
        let (resolution, signer) = self.trust.open::<Resolution>(&signed).map_err(Refusal::from)?;
        let id = resolution.run;
        let _resolving = self.become_sole_resolver(id).await?;
        let found = self
            .find(id)
            .await?
            .ok_or_else(|| Reason::Unauthorized.because(format!("no host that answers knows of a run {id}")))?;
        let (run, promises) = match found.run.is_witnessed() && !resolution.force {
            true => self.promises_for(found.run, &resolution, &signed).await?,
            false => (found.run, Vec::new()),
        };
        let run = self.verifier.resolve(run, signed, promises, &self.world())?;
        let broadcast = self.begin_epoch(HeldRun::take(&self, run).map_err(NotTaken::Busy)?).await?;
        warn!(run = %id, by = %signer.name, "took the run over");
        Ok(Ordered { run: id, unreachable: self.push(&broadcast).await })
    }

    /// Commits and starts a run that this host has just taken over. Gives the broadcast that tells the others.
    pub(super) async fn begin_epoch(&self, held: HeldRun) -> Result<Broadcast, NotTaken> {
        let (id, epoch) = (held.run().id, held.run().epoch());
        let broadcast = Broadcast::Epoch(frame(&held.update()).to_vec().into());
        let mut writes = vec![Write::AddRecord(fence(id, epoch, self.env.now()))];
        writes.extend(held.first_writes());
        writes.push(broadcast.first_listing(epoch_key(held.run()), self.env.now()));
        if self.epoch(id)? > epoch || self.journal.try_commit(writes).await?.is_err() {
            return Err(Reason::Replayed.because("the run has been resolved meanwhile: look at it again").into());
        }
        self.active.handle(id).reach(epoch);
        // The run is committed, so nothing may fail before its task is started.
        held.retry_forever(|| self.dismiss_strays(held.run())).await;
        held.start();
        Ok(broadcast)
    }

    /// Ends the earlier epochs of a run, whose new one the signatures in the update prove. Gives the update's key as a
    /// broadcast, and the write that keeps it.
    pub(super) async fn admit_epoch(self: &Arc<Self>, framed: &Bytes) -> Result<(String, Vec<Write>), NotTaken> {
        let (run, situation) = self.open_update(framed)?;
        if run.epoch() == 0 {
            return Err(Reason::Unauthorized.because("the run has not been resolved").into());
        }
        let update = RunUpdate::of(&run, &situation);
        self.supersede(run.id, run.epoch()).await?;
        self.dismiss_strays(&run).await?;
        self.active.handle(run.id).show(update.clone());
        let key = epoch_key(&run);
        if run.has_had_witnesses() {
            let (bytes, taker) = (run.envelope().encode(), run.last_hop().clone());
            self.learn(&Subject::Run(run.into()), &bytes, &taker).await?;
        }
        Ok((key, vec![Write::SaveUpdate(update)]))
    }

    /// Ends whatever this host holds of a run's earlier epochs, and refuses them from now on.
    pub(super) async fn supersede(&self, run: RunId, epoch: i64) -> Result<()> {
        self.journal.post(fence(run, epoch, self.env.now())).await?;
        self.active.handle(run).reach(epoch);
        Ok(())
    }

    /// The latest epoch of a run that this host knows of.
    pub(super) fn epoch(&self, run: RunId) -> Result<i64> {
        let topic = topics::run(run);
        let known = self.journal.read_topic(&topic, |journal| journal.records(&topic, topics::EPOCHS))?;
        known.iter().try_fold(0, |latest: i64, (_, json)| Ok(latest.max(serde_json::from_slice(json)?)))
    }

    /// Refuses a run of an epoch that is over, and learns of one that is new.
    pub(super) async fn check_epoch(&self, run: &Run) -> Result<(), NotTaken> {
        match self.epoch(run.id)? {
            known if known > run.epoch() => Err(Reason::Superseded
                .because("the run has been resolved or taken over, and went on from elsewhere")
                .into()),
            known if known < run.epoch() => Ok(self.supersede(run.id, run.epoch()).await?),
            _ => Ok(()),
        }
    }
}
