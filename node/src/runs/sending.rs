//! What hosts send each other about a run: its envelope, and updates for its origin.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use http::StatusCode;
use tracing::debug;
use wvm_fleet::{LinkError, Reply};
use wvm_protocol::{Problem, complaint, peer};
use wvm_store::{RunUpdate, Write};
use wvm_types::{Name, RunId, Signed, to_json};
use wvm_worklet::{Reason, Refusal, Run, Situation, custody::Input};

use super::{Broadcast, HeldRun, NotTaken, RunManager};
use crate::{Connection, QUESTION, TRANSFER};

/// A run that passes through more quickly than this sends no progress home.
const UPDATE_DELAY: Duration = Duration::from_millis(200);
const UPDATE_RETRY: Duration = Duration::from_secs(3);

/// An update on the wire: the situation as a line of JSON, then the envelope.
pub fn frame(update: &RunUpdate) -> Bytes {
    [&to_json(&update.situation), &b"\n"[..], &update.envelope.whole().encode()].concat().into()
}

/// What an answer says about whether the receiver has committed what was sent.
pub(super) fn outcome(reply: Result<Reply, LinkError>) -> Input {
    match reply {
        Ok(reply) if reply.status.is_success() => Input::Acknowledged,
        Ok(reply) if reply.status == StatusCode::UNPROCESSABLE_ENTITY => {
            let reason = serde_json::from_slice::<Problem>(&reply.body).ok().and_then(|problem| problem.reason);
            match reason.unwrap_or(Reason::Other) {
                // The envelope may be taken once the host has been upgraded.
                Reason::Version => Input::NotSent(complaint(&reply)),
                reason => Input::Refused(reason.because(complaint(&reply))),
            }
        }
        Ok(reply) if reply.status == StatusCode::SERVICE_UNAVAILABLE || reply.status.is_client_error() => {
            Input::NotSent(complaint(&reply))
        }
        Ok(reply) => Input::Unanswered(complaint(&reply)),
        Err(LinkError::NotSent(why)) => Input::NotSent(why),
        Err(LinkError::Unanswered(why)) => Input::Unanswered(why),
    }
}

impl HeldRun {
    pub(super) fn addressee(&self) -> peer::Addressee {
        peer::Addressee { incarnation: self.custody.phase().addressee() }
    }

    pub(super) async fn deliver(&self, host: &Name, connection: &(dyn Connection + 'static)) -> Input {
        let request =
            |bytes: Vec<u8>| peer::DELIVER.query(&self.addressee()).bytes(bytes).urgent_if(self.run().plan.is_urgent());
        let send = async |bytes: Vec<u8>| outcome(connection.send(request(bytes), TRANSFER).await);
        if let Some(delta) = self.run().delta_for(host) {
            match send(delta.encode()).await {
                Input::Refused(refusal) if refusal.reason == Reason::Abridged => {}
                answer => return answer,
            }
        }
        send(self.run().envelope().encode()).await
    }

    /// Tells a host that the run, or this clone of it, has ended.
    pub(super) async fn report(&self, host: &Name) -> Input {
        let (manager, update, is_clone) = (&self.manager, self.update(), self.run().branch().is_some());
        let generation = match (*host == manager.name, is_clone) {
            (false, true) => {
                return outcome(
                    manager
                        .peers
                        .request(host, peer::RETURN_CLONE.bytes(update.envelope.whole().encode()), TRANSFER)
                        .await,
                );
            }
            (false, false) => {
                return outcome(manager.peers.request(host, peer::UPDATE.bytes(frame(&update)), TRANSFER).await);
            }
            (true, true) => manager.take_back(self.run()).await,
            (true, false) => manager.receive_update(self.run(), &update.situation).await.map(drop),
        };
        match generation {
            Ok(()) => Input::Acknowledged,
            Err(NotTaken::Refused(refusal)) => Input::Refused(refusal),
            Err(why) => Input::NotSent(why.to_string()),
        }
    }
}

impl RunManager {
    /// Sends a run's progress home for as long as this is polled. The answer may be that it was cancelled.
    pub(super) async fn send_progress(&self, origin: &Name, id: RunId) -> Infallible {
        let handle = self.active.handle(id);
        let mut latest = handle.update.subscribe();
        loop {
            tokio::time::sleep(UPDATE_DELAY).await;
            let update = latest.borrow_and_update().clone().filter(|update| !update.summary.is_final());
            let told = match update {
                Some(update) => {
                    self.tell(origin, &update).await.inspect_err(|why| debug!(run = %id, "progress: {why:#}")).is_ok()
                }
                None => true,
            };
            tokio::select! {
                biased;
                _ = latest.changed() => {}
                () = tokio::time::sleep(UPDATE_RETRY), if !told => {}
            }
        }
    }

    async fn tell(&self, origin: &Name, update: &RunUpdate) -> Result<()> {
        let answer =
            self.peers.ask(origin, peer::UPDATE.bytes(frame(update)), QUESTION).await.map_err(anyhow::Error::msg)?;
        if let Some(cancellation) = answer {
            self.take_broadcast(&Broadcast::Cancellation(cancellation)).await?;
        }
        Ok(())
    }

    /// Verifies an update from another host.
    pub fn open_update(&self, framed: &Bytes) -> Result<(Run, Situation), Refusal> {
        let mut parts = framed.splitn(2, |byte| *byte == b'\n');
        let situation =
            serde_json::from_slice(parts.next().unwrap_or_default()).map_err(|why| Reason::Malformed.because(why))?;
        Ok((self.verifier.open(parts.next().unwrap_or_default())?, situation))
    }

    /// Keeps an update of a run that began here, has a lock from here or is awaited here, and gives its cancellation if it has one.
    pub async fn receive_update(&self, run: &Run, situation: &Situation) -> Result<Option<Signed>, NotTaken> {
        self.check_epoch(run).await?;
        let is_awaited = self.announce_ending(run, situation).await?;
        match run.lock_kept_by(&self.name).filter(|_| run.verdict().is_some()) {
            Some(lock) => self.locks.end_lease(lock, run.id).await?,
            None if run.origin == self.name || is_awaited => {}
            None => {
                return Err(Reason::Unauthorized.because(format!("the run began on {}, not here", run.origin)).into());
            }
        }
        let update = RunUpdate::of(run, situation);
        if self.journal.commit(vec![Write::SaveUpdate(update.clone())]).await?.has_kept_update {
            self.active.handle(run.id).show(update);
            if situation.custodian != self.name {
                self.telemetry.note_update(run);
            }
        }
        if run.verdict().is_none() {
            return Ok(self.cancellation(run)?);
        }
        if let Some((_, topic_record)) =
            run.result_for_parent().filter(|(host, _)| run.parent().is_some() && **host == self.name)
        {
            self.post_result(topic_record).await?;
        }
        Ok(None)
    }
}
