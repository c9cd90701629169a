//! A keeper that has been rebuilt or restored has forgotten whom it gave its locks to. A host cannot always tell that from
//! being new, so each incarnation asks every member once, before its first grant, which runs have a lock that it keeps.
//!
//! The keeper first waits to meet the lock's other keepers, since a host with no seeds cannot otherwise tell that it has a fleet.
//! It skips a member that is down or cannot be reached, and asks that member later. But it waits for another keeper that
//! cannot be reached and is not known to be down, since no other host may know of that keeper's grants.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Result, anyhow, bail};
use futures_util::{StreamExt as _, stream};
use http::StatusCode;
use tracing::warn;
use wvm_fleet::LinkError;
use wvm_protocol::{complaint, witness};
use wvm_store::{Lease, Write};
use wvm_types::{Name, RunId, Time, limits};
use wvm_worklet::{
    Run,
    custody::LockKey,
    topics::{self, RecordChange, TopicRecord},
};

use super::RunManager;
use crate::QUESTION;

const AT_ONCE: usize = 64;

/// The members that this incarnation has heard from, once they have been read from the journal.
pub(super) type Heard = tokio::sync::Mutex<Option<BTreeSet<Name>>>;

/// The writes by which a host that holds a run can tell the run's keepers of it later.
pub(super) fn note_keepers(run: &Run) -> impl Iterator<Item = Write> {
    let keepers = run.plan.lock.iter().filter(|_| !run.is_dry()).flat_map(|lock| lock.keepers.iter());
    keepers.map(|keeper| {
        let record = TopicRecord {
            topic: topics::kept_by(keeper),
            key: run.id.to_string(),
            body: Vec::new(),
            keep_until: run.lease_lapses(),
        };
        Write::ChangeRecords(RecordChange::Put(record))
    })
}

impl RunManager {
    /// Answers [`witness::LOCKED_RUNS`].
    pub async fn locked_runs(&self, keeper: &Name) -> Result<Vec<RunId>> {
        let (topic, now) = (topics::kept_by(keeper), self.env.now());
        let scan = self.journal.scan(move |journal| {
            let mut runs = Vec::new();
            for (key, _) in journal.record_times(&topic, now, limits::RUNS_HELD as u32)? {
                let id = key.parse().map_err(anyhow::Error::msg)?;
                if journal.run_rank(id)?.is_none_or(|rank| !rank.is_final()) {
                    runs.push(id);
                }
            }
            Ok(runs)
        });
        scan.await
    }

    /// What a member knows of the runs with this keeper's locks. It is `None` if the member cannot be connected to.
    async fn ask_for_locked_runs(&self, host: &Name) -> Result<Option<Vec<RunId>>, String> {
        if *host == self.name {
            return self.locked_runs(host).await.map(Some).map_err(|why| format!("{why:#}"));
        }
        match self.peers.request(host, witness::LOCKED_RUNS, QUESTION).await {
            Ok(reply) if reply.status.is_success() => {
                serde_json::from_slice(&reply.body).map_err(|why| why.to_string())
            }
            // A host of release 0.1 cannot say.
            Ok(reply) if reply.status == StatusCode::NOT_FOUND => Ok(Some(Vec::new())),
            Ok(reply) => Err(complaint(&reply)),
            Err(LinkError::NotSent(_)) => Ok(None),
            Err(LinkError::Unanswered(why)) => Err(why),
        }
    }

    /// Ends once every member that is up has been heard from, or says why the run's lock cannot be granted yet.
    pub(super) async fn recover_leases(self: &Arc<Self>, run: &Run) -> Result<(), String> {
        let Some(lock) = run.plan.lock.as_ref().filter(|_| !self.is_in_fixed_fleet()) else { return Ok(()) };
        let hearing = self.clone().hear_members(lock.name.clone(), lock.keepers.to_vec());
        // A caller may give up, and what has been found must still be committed.
        let recovery = self.env.run_apart("recovering leases", hearing);
        recovery.await.and_then(|heard| heard).map_err(|why| format!("{why:#}"))
    }

    async fn hear_members(self: Arc<Self>, lock: Name, keepers: Vec<Name>) -> Result<()> {
        self.members.await_the_fleet().await;
        let topic = format!("heard-by-keeper/{}", self.members.incarnation());
        let mut heard = self.heard.lock().await;
        let heard = match &mut *heard {
            Some(heard) => heard,
            unread => {
                let records = self.journal.read(|journal| journal.records(&topic, ""))?;
                unread.insert(records.iter().filter_map(|(host, _)| host.parse().ok()).collect())
            }
        };
        if heard.is_empty()
            && let Some(host) = keepers.iter().find(|host| self.members.is_yet_to_meet(host))
        {
            bail!("{host} also keeps the lock, and this keeper has just started and has yet to meet it");
        }
        let members = self.members.table().all().into_iter().filter(|member| member.alive);
        let unheard: Vec<Name> =
            members.map(|it| it.identity.name.clone()).filter(|host| !heard.contains(host)).collect();
        if unheard.is_empty() {
            return Ok(());
        }

        let manager = &self;
        let ask = |host: Name| async move { (manager.ask_for_locked_runs(&host).await, host) };
        let answers: Vec<_> = stream::iter(unheard).map(ask).buffered(AT_ONCE).collect().await;
        let mut runs = BTreeSet::new();
        if heard.is_empty() {
            // A backup may have the leases of runs that have ended since.
            runs.extend(self.locks.holders(&LockKey::OfTheFleet(lock.clone())));
            runs.extend(self.slot_holders(&lock)?);
        }
        let mut answered = Vec::new();
        let mut problem = None;
        for (answer, host) in answers {
            match answer {
                Ok(Some(theirs)) => {
                    runs.extend(theirs);
                    answered.push(host);
                }
                Ok(None) if keepers.contains(&host) => {
                    problem =
                        Some(format!("{host} also keeps the lock, and can neither be reached nor is known to be down"));
                }
                Ok(None) => {}
                Err(why) => problem = Some(format!("{host} has yet to say which runs have the lock: {why}")),
            }
        }

        let mut looks = stream::iter(runs).map(|id| Box::pin(self.recover_lease_of(id))).buffered(AT_ONCE);
        while looks.next().await.transpose()?.is_some() {}
        let keep_until = Time::from_millis(i64::MAX);
        let record =
            |host: &Name| TopicRecord { topic: topic.clone(), key: host.to_string(), body: Vec::new(), keep_until };
        if !answered.is_empty() {
            self.journal
                .commit(answered.iter().map(|host| Write::ChangeRecords(RecordChange::Put(record(host)))).collect())
                .await?;
        }
        heard.extend(answered);
        problem.map_or(Ok(()), |why| Err(anyhow!(why)))
    }

    /// Makes this keeper's leases agree with the latest that the fleet knows of a run.
    async fn recover_lease_of(&self, id: RunId) -> Result<()> {
        let Some(run) = self.find(id).await?.map(|found| found.run) else { return Ok(()) };
        let Some(lock) = run.plan.lock.as_ref().filter(|lock| lock.keepers.contains(&self.name)) else { return Ok(()) };
        if let Some(entry) = run.lock_entry() {
            let is_news = match entry.output["slot"].as_u64() {
                None => self.locks.adopt(Lease { run: id, lock: lock.lock(), lapses: run.lease_lapses() }).await?,
                Some(slot) => {
                    let _one_at_a_time = self.granting.lock().await;
                    let is_news = !self.slot_holders(&lock.name)?.contains(&id);
                    self.commit_slot(&run, &lock.name, slot.try_into()?).await?;
                    is_news
                }
            };
            if is_news {
                warn!(run = %id, lock = %lock.name, "as its keeper, learnt that this run has the lock");
            }
        }
        // Its report may have come here while it was being looked for.
        let has_ended = self.journal.read(|journal| journal.run_rank(id))?.is_some_and(|rank| rank.is_final());
        if has_ended || run.verdict().is_some() {
            self.free_lock(&run, lock).await?;
        }
        Ok(())
    }
}
