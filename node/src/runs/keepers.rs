//! A lock with several keepers: the side of the run that asks for a slot, and that of each keeper.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt as _, future::join_all, stream::FuturesUnordered};
use rand::RngExt as _;
use serde::{Deserialize, Serialize};
use wvm_protocol::witness::{self, SlotAnswer, Ticket, split_header, with_header};
use wvm_store::Write;
use wvm_types::{Name, RunId, Signed, Time, text::join, to_json};
use wvm_worklet::{
    FleetLock, Grant, Reason, Run,
    topics::{self, RecordChange, TopicRecord},
    witness::majority,
};

use super::{HeldRun, NotTaken, RunManager, search::holders_clause};
use crate::QUESTION;

/// How many slots a run tries before it pauses.
const TRIES: usize = 3;
/// Two runs that have each had part of a majority wait up to this long, so that they do not meet again.
const BACK_OFF_MS: u64 = 150;

/// A slot that this keeper has granted.
#[derive(Serialize, Deserialize)]
struct Granted {
    run: RunId,
    /// An earlier epoch cannot have it granted again, and so cannot give it back.
    epoch: i64,
    lapses: Time,
    ticket: Ticket,
}

fn slot_key(slot: u32) -> String {
    format!("{slot:04}")
}

fn removal(lock: &Name, slot: u32) -> Write {
    Write::ChangeRecords(RecordChange::Remove(topics::slots(lock), slot_key(slot)))
}

impl RunManager {
    fn granted(&self, lock: &Name) -> Result<Vec<Granted>> {
        let records = self.journal.read(|journal| journal.records(&topics::slots(lock), ""))?;
        let mut granted =
            records.iter().map(|(_, json)| serde_json::from_slice(json)).collect::<Result<Vec<Granted>, _>>()?;
        granted.retain(|it| self.env.now() < it.lapses);
        Ok(granted)
    }

    /// The runs that this keeper has granted a slot of a lock.
    pub(super) fn slot_holders(&self, lock: &Name) -> Result<Vec<RunId>> {
        Ok(self.granted(lock)?.iter().map(|it| it.run).collect())
    }

    /// Commits that a slot is a run's. The caller must hold `self.granting`.
    pub(super) async fn commit_slot(&self, run: &Run, lock: &Name, slot: u32) -> Result<Ticket> {
        let ticket = Ticket { lock: lock.clone(), slot, id: self.env.new_id() };
        let lapses = run.lease_lapses();
        let body = to_json(&Granted { run: run.id, epoch: run.epoch(), lapses, ticket: ticket.clone() });
        let record = TopicRecord { topic: topics::slots(lock), key: slot_key(slot), body, keep_until: lapses };
        self.journal.commit(vec![Write::ChangeRecords(RecordChange::Put(record))]).await?;
        Ok(ticket)
    }

    /// Answers [`witness::ASK_FOR_SLOT`].
    pub async fn grant_slot(self: Arc<Self>, body: Bytes, caller: Name) -> Result<SlotAnswer, NotTaken> {
        let (slot, envelope): (u32, _) = split_header(&body)?;
        let run = self.verifier.open(envelope)?;
        let is_its = |lock: &&FleetLock| lock.keepers.contains(&self.name) && slot < lock.lock().slots;
        let lock = run.plan.lock.as_ref().filter(is_its).filter(|_| run.asks_keepers() && *run.last_hop() == caller);
        let lock = lock
            .ok_or_else(|| Reason::Unauthorized.because(format!("{caller} has no run that may ask for that slot")))?;
        self.check_epoch(&run).await?;
        self.recover_leases(&run).await.map_err(NotTaken::Busy)?;

        let _one_at_a_time = self.granting.lock().await;
        let granted = self.granted(&lock.name)?;
        let holder = granted.iter().find(|it| it.ticket.slot == slot);
        // A request may come late, after the run's report has freed its slots.
        let has_ended = self.journal.read(|journal| journal.run_rank(run.id))?.is_some_and(|rank| rank.is_final());
        if has_ended || holder.is_some_and(|it| it.run == run.id && it.epoch > run.epoch()) {
            return Err(Reason::Superseded.because("the run has gone on since").into());
        }
        if holder.is_some_and(|it| it.run != run.id) {
            let others = granted.iter().filter(|it| it.run != run.id);
            return Ok(SlotAnswer::Taken(others.map(|it| (it.ticket.slot, it.run)).collect()));
        }
        let ticket = self.commit_slot(&run, &lock.name, slot).await?;
        let grant = self.settings.get().signer.sign(&Grant { run: run.id, lock: lock.name.clone(), slot });
        Ok(SlotAnswer::Granted { grant, ticket })
    }

    /// Answers [`witness::GIVE_SLOT_BACK`].
    pub async fn take_slot_back(&self, ticket: Ticket) -> Result<()> {
        let _one_at_a_time = self.granting.lock().await;
        if self.granted(&ticket.lock)?.iter().any(|it| it.ticket == ticket) {
            self.journal.commit(vec![removal(&ticket.lock, ticket.slot)]).await?;
        }
        Ok(())
    }

    /// Frees all that a run which has ended had of a lock here.
    pub(super) async fn free_lock(&self, run: &Run, lock: &FleetLock) -> Result<()> {
        if lock.sole_keeper().is_some() {
            return self.locks.end_lease(&lock.name, run.id).await;
        }
        let _one_at_a_time = self.granting.lock().await;
        let its = self.granted(&lock.name)?.into_iter().filter(|it| it.run == run.id);
        self.journal.commit(its.map(|it| removal(&lock.name, it.ticket.slot)).collect()).await.map(drop)
    }

    async fn ask_for_slot(self: Arc<Self>, keeper: Name, body: Bytes) -> Result<SlotAnswer, String> {
        if keeper == self.name {
            return self.grant_slot(body, keeper).await.map_err(|why| why.to_string());
        }
        self.peers.ask(&keeper, witness::ASK_FOR_SLOT.bytes(body), QUESTION).await
    }

    /// A grant that cannot be given back is freed with the rest when the run ends.
    async fn give_slot_back(&self, keeper: Name, ticket: Ticket) {
        match keeper == self.name {
            true => drop(self.take_slot_back(ticket).await),
            false => drop(self.peers.ask(&keeper, witness::GIVE_SLOT_BACK.json(&ticket), QUESTION).await),
        }
    }
}

impl HeldRun {
    /// The grants of a majority of the keepers for one slot, or else what the run waits for.
    pub(super) async fn ask_keepers(&self) -> Result<Vec<Signed>, String> {
        let manager = &self.manager;
        let lock = self.run().plan.lock.as_ref().ok_or("a lock that it does not have")?;
        let envelope = self.run().envelope().encode();
        let needed = majority(lock.keepers.len());
        // What each keeper has said that it has given to other runs, and why the others gave no answer.
        let mut taken = BTreeMap::<Name, BTreeMap<u32, RunId>>::new();
        let mut problems = BTreeMap::new();
        let mut tried = Vec::new();

        while tried.len() < TRIES {
            let against = |slot: &u32| taken.values().filter(|held| held.contains_key(slot)).count();
            let open = (0..lock.lock().slots)
                .filter(|slot| !tried.contains(slot) && against(slot) + needed <= lock.keepers.len());
            let Some(slot) = open.min_by_key(against) else { break };
            tried.push(slot);

            let body = with_header(&slot, &envelope);
            let ask = |keeper: &Name| {
                let keeper = keeper.clone();
                let answer = manager
                    .env
                    .run_apart("asking a keeper", manager.clone().ask_for_slot(keeper.clone(), body.clone()));
                async move { (keeper, answer.await.unwrap_or_else(|why| Err(why.to_string()))) }
            };
            let mut answers: FuturesUnordered<_> = lock.keepers.iter().map(ask).collect();
            let mut grants = Vec::new();
            let mut tickets = Vec::new();
            while let Some((keeper, answer)) = answers.next().await {
                match answer {
                    Ok(SlotAnswer::Granted { grant, ticket }) => {
                        grants.push(grant);
                        tickets.push((keeper, ticket));
                    }
                    Ok(SlotAnswer::Taken(held)) => drop(taken.insert(keeper, held)),
                    Err(why) => drop(problems.insert(keeper, why)),
                }
                if grants.len() >= needed {
                    return Ok(grants);
                }
            }

            if !tickets.is_empty() {
                join_all(tickets.into_iter().map(|(keeper, ticket)| manager.give_slot_back(keeper, ticket))).await;
                let pause = manager.env.with_rng(|rng| rng.random_range(0..BACK_OFF_MS));
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            if problems.len() + needed > lock.keepers.len() {
                let problems = join(problems.iter().map(|(keeper, why)| format!("{keeper}: {why}")), "; ");
                return Err(format!("a majority of the keepers of the lock `{}` ({problems})", lock.name));
            }
        }
        let holders = taken.values().flat_map(BTreeMap::values).copied().collect();
        Err(format!("the lock `{}`{}", lock.name, holders_clause(&holders)))
    }
}
