//! What hosts send each other about a run: its envelope, and updates for its origin.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use http::StatusCode;
use tokio::time::Instant;
use tracing::debug;
use wvm_fleet::{LinkError, Member, Reply};
use wvm_protocol::{
    Problem, complaint, peer,
    witness::{split_header, with_header},
};
use wvm_store::{RunUpdate, Write};
use wvm_types::{Name, RunId, Signed};
use wvm_worklet::{Reason, Refusal, Run, Situation, custody::Input};

use super::{Broadcast, HeldRun, NotTaken, RunManager};
use crate::{Connection, QUESTION, TRANSFER};

/// A run that passes through more quickly than this sends no progress home.
const UPDATE_DELAY: Duration = Duration::from_millis(200);
const UPDATE_RETRY: Duration = Duration::from_secs(3);

/// Spaces out the times at which a sender in doubt asks every member about its run.
#[derive(Default)]
pub(super) struct Pause(Option<(Instant, Duration)>);

impl Pause {
    const BOUNDS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(600)];

    /// Says whether it is time to ask, and if so begins a pause of twice the length.
    fn is_over(&mut self) -> bool {
        let length = match self.0 {
            Some((began, length)) if began.elapsed() < length => return false,
            Some((_, length)) => Self::BOUNDS[1].min(2 * length),
            None => Self::BOUNDS[0],
        };
        self.0 = Some((Instant::now(), length));
        true
    }
}

/// An update on the wire: the situation as a line of JSON, then the envelope.
pub fn frame(update: &RunUpdate) -> Bytes {
    with_header(&update.situation, &update.envelope.whole().encode())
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
            match serde_json::from_slice::<Problem>(&reply.body) {
                Ok(Problem { fetching: true, error, .. }) => Input::Fetching(error),
                _ => Input::NotSent(complaint(&reply)),
            }
        }
        Ok(reply) => Input::Unanswered(complaint(&reply)),
        Err(LinkError::NotSent(why)) => Input::NotSent(why),
        Err(LinkError::Unanswered(why)) => Input::Unanswered(why),
    }
}

/// The same for what this host has asked of itself.
pub(super) fn local_outcome(taken: Result<(), NotTaken>) -> Input {
    match taken {
        Ok(()) => Input::Acknowledged,
        Err(NotTaken::Refused(refusal)) => Input::Refused(refusal),
        Err(why) => Input::NotSent(why.to_string()),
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

    /// Whether a hand-over in doubt was taken, by the word of other hosts than its receiver, which will never say.
    pub(super) async fn was_taken(&self, pause: &mut Pause) -> bool {
        let (manager, run) = (&self.manager, self.run());
        let Some(receiver) = run.due_host().filter(|_| self.custody.situation().in_doubt) else { return false };
        let is_addressee = |it: Member| it.alive && it.flags.incarnation == self.custody.phase().addressee();
        if manager.members.table().get(&receiver).is_some_and(is_addressee) || !pause.is_over() {
            return false;
        }
        // The report may have come here, and to no other host.
        let ended = manager.known(run.id).ok().flatten().filter(|found| found.run.verdict().is_some());
        let later = if ended.is_some() { ended } else { manager.known_to_others(run.id).await };
        let Some(later) = later else { return false };
        let has_gone_on = run.is_whole() && later.run.trail.len() > run.trail.len();
        let was_taken = later.run.epoch() == run.epoch() && (has_gone_on || later.run.verdict().is_some());
        was_taken && manager.journal.commit(vec![Write::SaveUpdate(later.update())]).await.is_ok()
    }

    /// Tells a host that the run, or this clone of it, has ended.
    pub(super) async fn report(&self, host: &Name) -> Input {
        let (manager, update, is_clone) = (&self.manager, self.update(), self.run().branch().is_some());
        let taken = match (*host == manager.name, is_clone) {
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
        local_outcome(taken)
    }
}

impl RunManager {
    /// Sends a run's progress home for as long as this is polled. The answer may be that it was cancelled.
    pub(super) async fn send_progress(self: &Arc<Self>, origin: &Name, id: RunId) -> Infallible {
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

    async fn tell(self: &Arc<Self>, origin: &Name, update: &RunUpdate) -> Result<()> {
        let answer =
            self.peers.ask(origin, peer::UPDATE.bytes(frame(update)), QUESTION).await.map_err(anyhow::Error::msg)?;
        if let Some(cancellation) = answer {
            self.take_broadcast(&Broadcast::Cancellation(cancellation)).await?;
        }
        Ok(())
    }

    /// Verifies an update from another host.
    pub fn open_update(&self, framed: &Bytes) -> Result<(Run, Situation), Refusal> {
        let (situation, envelope) = split_header(framed)?;
        Ok((self.verifier.open(envelope)?, situation))
    }

    /// Keeps an update of a run that began here, has a lock from here or is awaited here, and gives its cancellation if it has one.
    pub async fn receive_update(&self, run: &Run, situation: &Situation) -> Result<Option<Signed>, NotTaken> {
        self.check_epoch(run).await?;
        if run.origin == self.name && run.verdict().is_some() && run.ender_of_program().is_some() {
            self.check_programs(run).await?;
        }
        let is_awaited = self.announce_ending(run, situation).await?;
        let lock = run.lock_kept_by(&self.name).filter(|_| run.verdict().is_some());
        if lock.is_none() && run.origin != self.name && !is_awaited {
            return Err(Reason::Unauthorized.because(format!("the run began on {}, not here", run.origin)).into());
        }
        let update = RunUpdate::of(run, situation);
        if self.journal.commit(vec![Write::SaveUpdate(update.clone())]).await?.has_kept_update {
            self.active.handle(run.id).show(update);
            if situation.custodian != self.name {
                self.telemetry.note_update(run);
            }
        }
        // Only now, so that a keeper which has freed the lock knows that the run has ended, and gives it no slot again.
        if let Some(lock) = lock {
            self.free_lock(run, lock).await?;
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
