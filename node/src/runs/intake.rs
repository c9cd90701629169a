//! How a run comes into custody: by a launch or by a delivery.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tracing::warn;
use wvm_store::{RuleLaunch, Write};
use wvm_types::{Name, RunId, Signed, text::printable};
use wvm_worklet::{Reason, Refusal, Run, wire::Parcel};

use super::{HeldRun, NotTaken, RunManager, handover::Incoming};
use crate::QUESTION;

/// How long a repeated launch waits for the first to show its run. It waits in vain only if that run is long forgotten.
const FIRST_UPDATE: Duration = Duration::from_secs(5);

impl RunManager {
    /// Launches an operator's charter, unless it has been launched.
    pub async fn launch(self: Arc<Self>, charter: Signed) -> Result<RunId, NotTaken> {
        if self.members.is_seeking_the_fleet() {
            self.members.await_the_fleet().await;
            if self.members.is_seeking_the_fleet() && self.verifier.wants_witnesses(&charter)? {
                return Err(NotTaken::Busy("it has found no other host yet, so it cannot choose witnesses".into()));
            }
        }
        let run = self.verifier.launch(charter, None, &self.world())?;
        let id = run.id;
        let mut held = HeldRun::take(&self, run).map_err(NotTaken::Busy)?;
        match held.run().rerun() {
            // Its operator has no files to upload, and the hosts of the earlier run have its modules.
            Some(_) => self.fetch_modules(&held).await?,
            None => self.modules.require(held.run().charter.modules.values().copied().collect()).await?,
        }
        let mut writes =
            vec![Write::Claim { key: format!("launch/{id}"), answer: Vec::new(), keep_until: held.keep_until() }];
        writes.extend(held.first_writes());
        let handle = self.active.handle(id);
        let is_new = match held.custody.has_unconfirmed_entry() {
            false => held.arrive(writes).await?.is_ok(),
            true if self.journal.try_commit(writes).await?.is_err() => false,
            true => {
                // An operator who has the run's id can rely on its witnesses. If they are slow, the report says what it waits for.
                let _ = tokio::time::timeout(QUESTION, Box::pin(held.confirm(None))).await;
                held.start();
                true
            }
        };
        if !is_new && self.known(id)?.is_none() {
            // Another copy of the request shared the commit, and has yet to start the run that the caller will ask for.
            let _ = tokio::time::timeout(FIRST_UPDATE, handle.update.subscribe().wait_for(Option::is_some)).await;
        }
        Ok(id)
    }

    pub fn refuse(&self, refusal: Refusal, sender: &Name) -> NotTaken {
        warn!(from = %sender, "refused a worklet: {}", printable(&refusal.message));
        self.telemetry.note_refusal(refusal.reason);
        refusal.into()
    }

    /// Takes an envelope from `sender`.
    pub async fn receive(self: Arc<Self>, envelope: &[u8], sender: &Name) -> Result<(), NotTaken> {
        let parcel = Parcel::decode(envelope).map_err(|refusal| self.refuse(refusal, sender))?;
        let key = format!("delivery/{sender}/{}", parcel.fingerprint());
        match self.receive_once(key, Box::pin(self.admit(parcel, sender)), depends_on_the_moment).await {
            // A sender whose delta cannot be used sends the whole envelope next, so that is not worth a warning.
            Err(NotTaken::Refused(refusal)) if refusal.reason != Reason::Abridged => Err(self.refuse(refusal, sender)),
            answer => answer,
        }
    }

    async fn admit(self: &Arc<Self>, parcel: Parcel, sender: &Name) -> Result<Incoming, NotTaken> {
        let run = self.verifier.admit(parcel, sender, &self.world())?;
        self.deployments.check_template(&run)?;
        self.check_epoch(&run).await?;
        let held = HeldRun::take(self, run).map_err(NotTaken::Busy)?;
        let arrival = held.handle.begin_arrival();
        self.fetch_modules(&held).await?;
        self.check_programs(held.run()).await?;
        drop(arrival);
        let mut writes = Vec::from_iter(template_launch(held.run()).map(Write::CountLaunch));
        writes.extend(held.first_writes());
        if held.run().branch().is_some() {
            // If the host that a clone left is lost, this is where the run can still be found.
            writes.push(Write::SaveUpdate(held.update_at_fork()));
        }
        Ok(Incoming { held, writes })
    }
}

/// Whether a later copy of the same envelope might be taken. Other refusals follow from its bytes and the release alone,
/// or ask for the whole envelope, and so need not be kept.
fn depends_on_the_moment(reason: Reason) -> bool {
    !matches!(reason, Reason::Abridged | Reason::Malformed | Reason::TooLarge | Reason::Forged | Reason::Version)
}

fn template_launch(run: &Run) -> Option<RuleLaunch> {
    let (bounds, cause) = run.bounds().zip(run.cause.as_ref()).filter(|_| !run.is_undoing())?;
    let root = run.root();
    Some(RuleLaunch {
        rule: format!("{}/{}/{}", bounds.gauge, bounds.rule, bounds.action).trim_end_matches('/').into(),
        launcher_and_key: format!("{}/{}", root.origin, cause.key),
        run: root.id,
        at: root.launched,
        budget: bounds.budget,
        breaker: bounds.breaker,
        keep_until: run.last_moment() + bounds.budget.per.max(bounds.breaker.per),
    })
}
