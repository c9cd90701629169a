//! The receiver's side of a hand-over, for runs and residents alike (promise 1).
//!
//! The answer is committed under the delivery's key together with the custody, and only then sent. So the same delivery
//! always gets the same answer, and a sender that heard nothing can safely ask again.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use wvm_registry::Error as ModuleError;
use wvm_store::{Conflict, Write};
use wvm_types::{Digest, Name, Span, text::join, to_json};
use wvm_worklet::{Reason, Refusal};

use super::{HeldRun, RunManager};
use crate::Bug;

/// How long a refusal stands, in case an earlier copy of the delivery is still on its way.
pub(super) const REMEMBER_REFUSAL: Span = Span::days(1);
/// How many of the latest hops are asked for a module before the origin is.
const HOPS_ASKED: usize = 16;
/// How long a delivery waits for its modules before its sender is told to ask again. A sender that heard nothing for
/// [`crate::TRANSFER`] would be in doubt.
pub(super) const AWAIT_MODULES: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum NotTaken {
    /// It is refused for good.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// It is refused for now, and nothing was committed.
    #[error("{0}")]
    Busy(String),
    /// The same, because its modules are still on their way.
    #[error("{0}")]
    Fetching(String),
    #[error("upload the modules in `missing`, and ask again")]
    Missing(Vec<Digest>),
    /// Whether it was committed is unknown.
    #[error("{0:#}")]
    Fault(#[from] anyhow::Error),
}

/// A run or a resident that has been verified, with the writes that make it this host's.
pub(super) struct Incoming {
    pub held: HeldRun,
    pub writes: Vec<Write>,
}

/// The answer that is kept under a delivery's key is JSON: a refusal, or `null` if the delivery was taken.
fn kept_answer(json: &[u8]) -> Result<(), NotTaken> {
    let refusal: Option<Refusal> = serde_json::from_slice(json).map_err(anyhow::Error::from)?;
    refusal.map_or(Ok(()), |refusal| Err(refusal.into()))
}

impl RunManager {
    /// Answers the delivery `key`, and starts what it brings if that is new. `admit` is polled only for a new delivery.
    /// `is_kept` says which of its refusals must stand for later copies.
    pub(super) async fn receive_once(
        self: &Arc<Self>,
        key: String,
        admit: impl Future<Output = Result<Incoming, NotTaken>>,
        is_kept: fn(Reason) -> bool,
    ) -> Result<(), NotTaken> {
        if let Some(answer) = self.journal.read(|journal| journal.claimed(&key))? {
            return kept_answer(&answer);
        }
        let (refusal, keep_until) = match admit.await {
            Ok(Incoming { held, mut writes }) => {
                let keep_until = held.keep_until();
                writes.insert(0, Write::Claim { key: key.clone(), answer: to_json(&()), keep_until });
                if self.env.has(Bug::AcknowledgeFirst) {
                    let journal = self.journal.clone();
                    self.env.spawn("a late commit", async move { journal.commit(writes).await.map(|_| held.start()) });
                    return Ok(());
                }
                let is_resident = held.run().resident().is_some();
                let refusal = match held.arrive(writes).await? {
                    Ok(()) => return Ok(()),
                    Err(Conflict::Claimed { key: claimed, answer }) if claimed == key => return kept_answer(&answer),
                    Err(Conflict::Claimed { .. }) if is_resident => {
                        Reason::Replayed.because("this host has had that move of the resident before")
                    }
                    Err(Conflict::Claimed { .. }) => {
                        Reason::Replayed.because("this host has had this step of the run before")
                    }
                    Err(over @ Conflict::OverBudget { .. }) => Reason::Budget.because(over),
                    // The resident left here a moment ago, and what it left behind has yet to be cleared away.
                    Err(Conflict::ResidentIsHere) => {
                        return Err(NotTaken::Busy(format!("{} still holds the resident", self.name)));
                    }
                    Err(other) => return Err(NotTaken::Fault(other.into())),
                };
                (refusal, keep_until)
            }
            Err(NotTaken::Refused(refusal)) if is_kept(refusal.reason) => (refusal, self.env.now() + REMEMBER_REFUSAL),
            Err(other) => return Err(other),
        };
        // Another copy of the delivery may have been answered meanwhile, and then that answer stands.
        match self.journal.try_commit(vec![Write::Claim { key, answer: to_json(&refusal), keep_until }]).await? {
            Ok(_) => Err(refusal.into()),
            Err(Conflict::Claimed { answer, .. }) => kept_answer(&answer),
            Err(other) => Err(NotTaken::Fault(other.into())),
        }
    }

    /// Fetches a run's modules before it is acknowledged, since this host may then be the only one left that needs them.
    pub(super) async fn fetch_modules(&self, held: &HeldRun) -> Result<(), NotTaken> {
        let run = held.run();
        let missing = Vec::from_iter(run.charter.modules.values().copied().filter(|it| !self.modules.is_ready(it)));
        if missing.is_empty() {
            return Ok(());
        }
        let fetching = format!("it is still fetching module {}", join(missing.iter().map(Digest::short), ", "));
        let earlier = run.rerun().into_iter().flat_map(|rerun| [&rerun.here, &rerun.origin]);
        let hops: Vec<Name> = run.hops().take(HOPS_ASKED).chain([&run.origin]).chain(earlier).cloned().collect();
        let modules = self.modules.clone();
        let fetched = self.env.run_apart("fetching modules", async move {
            for digest in missing {
                let before = modules.bytes_kept(&digest);
                modules.fetch(digest, &hops).await.map_err(|error| match error {
                    ModuleError::Final(why) => NotTaken::Refused(Reason::Module.because(why)),
                    // It was moving until it was cut off, and goes on from there with the next delivery.
                    ModuleError::Passing(why) if modules.bytes_kept(&digest) > before => NotTaken::Fetching(why),
                    ModuleError::Passing(why) => NotTaken::Busy(why),
                })?;
            }
            Ok(())
        });
        tokio::time::timeout(AWAIT_MODULES, fetched).await.map_err(|_| NotTaken::Fetching(fetching))??
    }
}
