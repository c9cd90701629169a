//! How a run comes into custody: by a launch or by a delivery (promise 1).

use std::sync::Arc;

use anyhow::Result;
use rusqlite::Connection;
use tracing::warn;
use wvm_fleet::clock;
use wvm_registry::Error as ModuleError;
use wvm_types::{Digest, Name, RunId, Signed, Span, Time, text::printable, to_json};
use wvm_worklet::{Reason, Refusal, Run, wire::Parcel};

use super::held::{Commit, HeldRun};
use crate::{
    daemon::Node,
    journal::{once, runs},
};

/// How long a refusal stands, in case an earlier copy of the envelope is still on its way.
pub(super) const REMEMBER_REFUSAL: Span = Span::days(1);

/// How many of the latest hops are asked for a module before the origin is.
const HOPS_ASKED: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum NotTaken {
    /// For good.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// For now: nothing was committed.
    #[error("{0}")]
    Busy(String),
    #[error("upload the modules in `missing`, and ask again")]
    Missing(Vec<Digest>),
    /// Whether it was committed is unknown.
    #[error("{0:#}")]
    Fault(#[from] anyhow::Error),
}

/// How a delivery was answered: nothing if it was taken.
pub(super) type Answer = Option<Refusal>;

impl Node {
    /// Launches an operator's charter, unless it has been launched.
    pub async fn launch(self: Arc<Self>, charter: Signed) -> Result<RunId, NotTaken> {
        let run = self.verifier.launch(charter, None, &self.world())?;
        let held = HeldRun::take(&self, run).map_err(NotTaken::Busy)?;
        self.require(held.run().charter.modules.values().copied().collect()).await?;
        let (id, commit) = (held.run().id, held.first_commit());
        let launch = move |db: &Connection| {
            Ok(once::settle(db, &format!("launch/{id}"), b"", commit.keep_until)?.is_none() && commit.apply(db)?)
        };
        if self.journal.write(launch).await? {
            held.start();
        }
        Ok(id)
    }

    /// Refuses a request from an operator until the modules that it names have been uploaded.
    pub async fn require(&self, modules: Vec<Digest>) -> Result<(), NotTaken> {
        let mut missing = Vec::new();
        for digest in modules {
            if !self.is_ready(&digest) && self.held_module(digest).await.is_none() {
                missing.push(digest);
            }
        }
        if missing.is_empty() { Ok(()) } else { Err(NotTaken::Missing(missing)) }
    }

    pub fn refuse(&self, refusal: Refusal, sender: &Name) -> NotTaken {
        warn!(from = %sender, "refused a worklet: {}", printable(&refusal.message));
        self.metrics.count_refusal(refusal.reason);
        refusal.into()
    }

    /// Takes an envelope from `sender`. The same delivery always gets the same answer.
    pub async fn receive(self: Arc<Self>, envelope: &[u8], sender: &Name) -> Result<(), NotTaken> {
        let refuse = |refusal: Refusal| self.refuse(refusal, sender);
        let parcel = Parcel::decode(envelope).map_err(refuse)?;
        let key = format!("delivery/{sender}/{}", parcel.fingerprint());
        let answer = match self.journal.look(|db| once::answer(db, &key))? {
            Some(earlier) => serde_json::from_slice(&earlier).map_err(anyhow::Error::from)?,
            None => match self.admit(parcel, sender).await {
                Ok(held) => self.accept(held, key).await?,
                Err(NotTaken::Refused(it)) if it.reason == Reason::Abridged => return Err(it.into()),
                // These depend on the bytes and the release alone, so there is nothing to remember.
                Err(NotTaken::Refused(it))
                    if matches!(it.reason, Reason::Malformed | Reason::TooLarge | Reason::Forged | Reason::Version) =>
                {
                    Some(it)
                }
                Err(NotTaken::Refused(refusal)) => {
                    let keep_until = clock::now() + REMEMBER_REFUSAL;
                    self.journal.write(move |db| settle(db, &key, Some(refusal), keep_until)).await?
                }
                Err(other) => return Err(other),
            },
        };
        answer.map_or(Ok(()), |refusal| Err(refuse(refusal)))
    }

    async fn admit(self: &Arc<Self>, parcel: Parcel, sender: &Name) -> Result<HeldRun, NotTaken> {
        let run = self.verifier.admit(parcel, sender, &self.world())?;
        self.gauges.check_template(&run)?;
        self.check_epoch(&run).await?;
        let held = HeldRun::take(self, run).map_err(NotTaken::Busy)?;
        self.fetch_for(held).await
    }

    /// Once this host acknowledges, it may be the only one left that has the modules.
    pub(super) async fn fetch_for(self: &Arc<Self>, held: HeldRun) -> Result<HeldRun, NotTaken> {
        let hops: Vec<Name> = held.run().hops().take(HOPS_ASKED).chain([&held.run().origin]).cloned().collect();
        for digest in held.run().charter.modules.values().filter(|digest| !self.is_ready(digest)) {
            self.module_bytes(*digest, &hops).await.map_err(|error| match error {
                ModuleError::Final(why) => NotTaken::Refused(Reason::Module.because(why)),
                ModuleError::Passing(why) => NotTaken::Busy(why),
            })?;
        }
        Ok(held)
    }

    async fn accept(&self, held: HeldRun, key: String) -> Result<Answer> {
        let (commit, launch) = (held.first_commit(), template_launch(held.run()));
        // If the host that a clone left is lost, this is where the run can still be found.
        let fork = held.run().branch().map(|_| held.update_at_fork());
        let decide = move |db: &Connection| match once::answer(db, &key)? {
            Some(earlier) => Ok((serde_json::from_slice(&earlier)?, false)),
            None => {
                let answer = settle(db, &key, judge(db, &commit, launch.as_ref())?, commit.keep_until)?;
                let taken = answer.is_none();
                fork.iter().filter(|_| taken).try_for_each(|update| runs::record(db, update).map(drop))?;
                Ok((answer, taken))
            }
        };
        let (answer, taken) = self.journal.write(decide).await?;
        if taken {
            held.start();
        }
        Ok(answer)
    }
}

/// The answer that stands: an earlier one, or else this.
pub(super) fn settle(db: &Connection, key: &str, answer: Answer, keep_until: Time) -> Result<Answer> {
    once::settle(db, key, &to_json(&answer), keep_until)?
        .map_or(Ok(answer), |earlier| Ok(serde_json::from_slice(&earlier)?))
}

fn judge(db: &Connection, commit: &Commit, launch: Option<&runs::Launch>) -> Result<Answer> {
    if let Some(launch) = launch
        && let Some((bound, rate)) = runs::count_launch(db, launch, clock::now())?
    {
        return Ok(Some(
            Reason::Budget.because(format!("rule {} has used its {bound} of {rate} on this host", launch.rule)),
        ));
    }
    Ok((!commit.apply(db)?).then(|| Reason::Replayed.because("this host has had this step of the run before")))
}

fn template_launch(run: &Run) -> Option<runs::Launch> {
    let (bounds, cause) = run.bounds().zip(run.cause.as_ref()).filter(|_| !run.is_undoing())?;
    let root = run.root();
    Some(runs::Launch {
        rule: format!("{}/{}/{}", bounds.gauge, bounds.rule, bounds.action).trim_end_matches('/').into(),
        launcher_and_key: format!("{}/{}", root.origin, cause.key),
        run: root.id,
        at: root.launched,
        budget: bounds.budget,
        breaker: bounds.breaker,
        keep_until: run.last_moment() + bounds.budget.per.max(bounds.breaker.per),
    })
}
