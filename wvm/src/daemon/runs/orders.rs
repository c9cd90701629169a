//! An operator's orders about a run, which every host is told: its cancellation, and its resolution into a new epoch.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::join_all;
use rusqlite::Connection;
use tracing::warn;
use wvm_fleet::clock;
use wvm_types::{Name, RunId, Signed, Span, to_json};
use wvm_worklet::{Reason, Refusal, Resolution, Run};

use super::{Held, NotTaken, frame};
use crate::{
    daemon::{Node, peers::QUESTION},
    journal::{once, runs},
    protocol::{Cancellation, Ordered},
};

pub const CANCEL_PATH: &str = "/peer/v1/cancellations";
pub const EPOCHS_PATH: &str = "/peer/v1/epochs";

const TELL_AGAIN: Duration = Duration::from_secs(3);
const KEEP_TELLING: Duration = Duration::from_secs(3600);
const REMEMBER: Span = Span::days(90);

/// Records that a run has reached this epoch, and says whether that is news.
fn fence(db: &Connection, run: RunId, epoch: i64) -> Result<bool> {
    Ok(once::settle(db, &format!("epoch/{run}/{epoch}"), &to_json(&epoch), clock::now() + REMEMBER)?.is_none())
}

impl Node {
    /// Tells every host, and for a while goes on telling those that are cut off.
    async fn tell_all(self: Arc<Self>, run: RunId, path: &'static str, body: Bytes) -> Ordered {
        let answers = self.ask_all(path, Some(body.clone()), QUESTION).await;
        let unreachable: Vec<Name> =
            answers.into_iter().filter(|(_, answer)| answer.is_err()).map(|(host, _)| host).collect();
        let mut untold = unreachable.clone();
        tokio::spawn(tokio::time::timeout(KEEP_TELLING, async move {
            while !untold.is_empty() {
                tokio::time::sleep(TELL_AGAIN).await;
                let answers =
                    join_all(untold.iter().map(|host| self.ask(host, path, Some(body.clone()), QUESTION))).await;
                untold = untold
                    .into_iter()
                    .zip(answers)
                    .filter(|(_, answer)| answer.is_err())
                    .map(|(host, _)| host)
                    .collect();
            }
        }));
        Ordered { run, unreachable }
    }

    /// Records a cancellation, for the run if it is here and in case it comes.
    pub async fn cancel(&self, signed: Signed) -> Result<RunId, NotTaken> {
        let ((Cancellation { run }, signer), now) = (self.trust.open(&signed).map_err(Refusal::from)?, clock::now());
        signer.valid_at(now).map_err(Refusal::from)?;
        self.journal
            .write(move |db| once::settle(db, &format!("cancel/{run}"), &to_json(&signed), now + REMEMBER))
            .await?;
        self.board.seat(run).cancelled.cancel();
        Ok(run)
    }

    pub async fn cancel_everywhere(self: Arc<Self>, signed: Signed) -> Result<Ordered, NotTaken> {
        let body = Bytes::from(to_json(&signed));
        let run = self.cancel(signed).await?;
        Ok(self.tell_all(run, CANCEL_PATH, body).await)
    }

    pub(super) fn cancellation(&self, id: RunId) -> Result<Option<Signed>> {
        let stored = self.journal.look(|db| once::answer(db, &format!("cancel/{id}")))?;
        Ok(stored.map(|json| serde_json::from_slice(&json)).transpose()?)
    }

    /// Takes a run over from the latest that any host knows of it.
    pub async fn resolve(self: Arc<Self>, signed: Signed) -> Result<Ordered, NotTaken> {
        let (Resolution { run: id, .. }, signer) = self.trust.open(&signed).map_err(Refusal::from)?;
        let found = self
            .find(id)
            .await?
            .ok_or_else(|| Reason::Unauthorized.because(format!("no host that answers knows of a run {id}")))?;
        let held =
            Held::take(&self, self.verifier.resolve(found.run, signed, &self.world())?).map_err(NotTaken::Busy)?;
        let (epoch, commit, news) = (held.run().epoch(), held.first_commit(), held.news());
        if self.epoch(id)? > epoch
            || !self.journal.write(move |db| Ok(fence(db, id, epoch)? && commit.apply(db)?)).await?
        {
            return Err(Reason::Replayed.because("the run has been resolved meanwhile: look at it again").into());
        }
        warn!(run = %id, by = %signer.name, "took the run over");
        self.board.seat(id).reach(epoch);
        held.start();
        Ok(self.tell_all(id, EPOCHS_PATH, frame(&news)).await)
    }

    /// Keeps news of a run's new epoch, which the signatures in it prove.
    pub async fn hear_epoch(&self, framed: &Bytes) -> Result<(), NotTaken> {
        let (run, situation) = self.open_news(framed)?;
        if run.epoch() == 0 {
            return Err(Reason::Unauthorized.because("the run has not been resolved").into());
        }
        let news = runs::News::of(&run, &situation);
        self.supersede(run.id, run.epoch()).await?;
        self.board.seat(run.id).post(news.clone());
        Ok(self.journal.write(move |db| runs::record(db, &news).map(drop)).await?)
    }

    /// Ends whatever this host holds of a run's earlier epochs, and refuses them from now on.
    pub(super) async fn supersede(&self, run: RunId, epoch: i64) -> Result<()> {
        self.journal.write(move |db| fence(db, run, epoch)).await?;
        self.board.seat(run).reach(epoch);
        Ok(())
    }

    /// The latest epoch of a run that this host knows of.
    pub(super) fn epoch(&self, run: RunId) -> Result<i64> {
        let known = self.journal.look(|db| once::answers_under(db, &format!("epoch/{run}/")))?;
        known.iter().try_fold(0, |latest: i64, json| Ok(latest.max(serde_json::from_slice(json)?)))
    }

    /// Refuses a run of an epoch that is over, and learns of one that is new.
    pub(super) async fn check_epoch(&self, run: &Run) -> Result<(), NotTaken> {
        match self.epoch(run.id)? {
            known if known > run.epoch() => Err(Reason::Superseded
                .because("an operator has resolved the run, and it went on from elsewhere")
                .into()),
            known if known < run.epoch() => Ok(self.supersede(run.id, run.epoch()).await?),
            _ => Ok(()),
        }
    }
}
