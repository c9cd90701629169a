//! A commit as data: the writes that a caller asks for, and what they changed.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use rusqlite::Connection;
use wvm_incidents::Record;
use wvm_types::{ClockStep, Event, Name, Rate, RunId, Signed, Time};
use wvm_worklet::topics::{RecordChange, TopicRecord};

use crate::{
    AuditEntry, AuditNotes, CustodyRow, DeadLetterRow, Lease, MemberRow, OutboxChange, Reader, RuleLaunch, RunUpdate,
    StateRow, TupleStore, TupleWrite,
};

/// Writes that are applied in order, and all or none of them.
pub struct Batch {
    pub(crate) now: Time,
    pub(crate) clock_steps: ClockStep,
    pub(crate) writes: Vec<Write>,
    pub(crate) is_unhurried: bool,
    pub(crate) spares_reserve: bool,
}

impl Batch {
    /// `now` is the time that the rows are given, and by which old ones are judged. `clock_steps` is the sum of the
    /// steps that the clock had taken by then.
    pub fn new(now: Time, clock_steps: ClockStep, writes: impl IntoIterator<Item = Write>) -> Self {
        Self { now, clock_steps, writes: writes.into_iter().collect(), is_unhurried: false, spares_reserve: false }
    }

    /// Lets the batch wait a moment to share another's sync. It keeps its place in the order.
    pub fn unhurried(self) -> Self {
        Self { is_unhurried: true, ..self }
    }

    /// Makes the batch fail rather than take the last of a full disk's reserve, which is kept for cleaning.
    pub fn sparing_reserve(self) -> Self {
        Self { spares_reserve: true, ..self }
    }
}

pub enum Write {
    /// Writes nothing, and conflicts unless the condition holds.
    Require(Condition),
    /// Writes whose conflict undoes only themselves. [`Changes::optional`] says whether they were applied.
    Optional(Vec<Write>),

    /// Uses up a key of something that may happen only once, and keeps the answer that it got.
    Claim {
        key: String,
        answer: Vec<u8>,
        keep_until: Time,
    },
    Unclaim(String),
    /// Counts a run against the budget and the breaker of the rule that launched it.
    CountLaunch(RuleLaunch),

    SaveCustody(Arc<CustodyRow>),
    ReleaseCustody(Arc<CustodyRow>),
    /// Ends the doubt about a custody that a backup brought back.
    ClearRestored(String),
    /// Sets aside a custody that passes its checksum, or has none, and still cannot be opened.
    SetAsideCustody {
        key: String,
        reason: String,
    },
    /// Keeps the update, unless a later one or the final report is here.
    SaveUpdate(RunUpdate),
    Audit {
        custody: String,
        notes: AuditNotes,
    },
    /// Keeps entries of another host's audit log, each with its position there.
    CopyAudit {
        author: String,
        entries: Vec<(i64, AuditEntry)>,
    },
    SaveIncident(Arc<Record>),
    SaveLease(Lease),
    /// Removes a run's lease, and any that have lapsed.
    RemoveLease(RunId),

    /// Parks a custody until a time, or until one of the topics has a record later than the position `seen`.
    Park {
        custody: String,
        until: Time,
        topics: Vec<String>,
        seen: i64,
    },
    /// Takes out up to this many parked custodies that are due. From then on, a restart resumes them.
    Unpark(u32),
    /// Makes the parked custodies that wait on a topic due.
    Wake(String),
    /// Wakes everything that waits, whatever it waits for.
    WakeAll,

    /// Adds a record, and conflicts if its topic has one of that key.
    AddRecord(TopicRecord),
    ChangeRecords(RecordChange),
    /// Removes all of a topic's records but the `count` that are to be kept the longest.
    KeepLatestRecords {
        topic: String,
        count: u32,
    },
    /// Wakes whoever waits on a topic, or is about to.
    Touch(String),
    /// Adds a message after those that wait for a resident, and an empty receipt for it.
    QueueMessage {
        resident: RunId,
        receipt: String,
        body: Vec<u8>,
        keep_until: Time,
    },
    Tuples(TupleStore, TupleWrite),

    SaveMembers(Vec<MemberRow>),
    ForgetMember(Name),
    /// Stores a gauge, and forgets the state of all its parts but `parts`.
    SaveGauge {
        name: Name,
        signed: Signed,
        parts: Vec<String>,
    },
    RemoveGauge(Name),
    SaveGaugeState(Vec<StateRow>),
    SaveBinding {
        key: String,
        signed: Signed,
    },
    RemoveBinding(String),
    AddEvents(Vec<Event>),
    SaveDeadLetters(Vec<DeadLetterRow>),
    /// By the identities of their events.
    RemoveDeadLetters(Vec<String>),

    /// Adds a row of `count` events for another host.
    AddToOutbox {
        host: Name,
        count: u64,
        json: String,
    },
    /// Leaves only these events in a row of the outbox, if it is still there.
    ReduceOutbox {
        position: i64,
        count: u64,
        json: String,
    },
    /// Drops the oldest rows until the outbox is within its limit. It is given each host's bytes from before the batch.
    TrimOutbox(BTreeMap<Name, u64>),
    /// Removes the rows that a host has acknowledged, up to and with `position`.
    RemoveFromOutbox {
        host: Name,
        position: i64,
    },
    /// Notes how far this host has taken another's outbox.
    SetInboxPosition {
        host: Name,
        position: i64,
    },

    /// Notes the sum of all the steps that this host's clock has taken.
    SetClockSteps(ClockStep),
    /// Forgets up to `count` old rows of each table. [`Changes::forgotten`] says how many went.
    Forget {
        runs_before: Time,
        audit_before: Time,
        count: u32,
    },
}

pub enum Condition {
    /// The topic has no record whose key starts so.
    NoRecord {
        topic: String,
        prefix: String,
    },
    ResidentIsHere(RunId),
    ResidentIsNotHere(RunId),
}

/// Why a batch was not applied, although the journal is sound.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Conflict {
    #[error("`{key}` has happened before")]
    Claimed { key: String, answer: Vec<u8> },
    #[error("there is a record `{key}` already")]
    Record { key: String, body: Vec<u8> },
    /// `bound` is "budget" or "breaker".
    #[error("rule {rule} has used its {bound} of {rate} on this host")]
    OverBudget { rule: String, bound: &'static str, rate: Rate },
    #[error("the resident is not here")]
    ResidentIsNotHere,
    #[error("the resident is here")]
    ResidentIsHere,
    #[error("the resident's mailbox is full")]
    MailboxFull,
}

/// What a batch changed.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// The topics whose waiters are to look again, and whether those of every topic are.
    pub topics: Vec<String>,
    pub wakes_all: bool,
    /// How many more custodies are parked than before.
    pub parked: isize,
    /// Whether a parked custody may be due sooner than any was before.
    pub is_due_sooner: bool,
    /// The keys of the custodies that [`Write::Unpark`] took out.
    pub unparked: Vec<String>,
    /// For each [`Write::Optional`] in turn, whether it was applied.
    pub optional: Vec<bool>,
    /// Whether a [`Write::SaveUpdate`] was kept.
    pub has_kept_update: bool,
    pub outbox: Vec<OutboxChange>,
    pub forgotten: usize,
}

/// A batch that is being applied. Each table's file adds its writes.
pub(crate) struct Transaction<'a> {
    pub db: &'a Connection,
    pub now: Time,
    /// The sum of the clock's steps at `now`. The store's own upkeep has none.
    pub clock_steps: Option<ClockStep>,
    pub changes: Changes,
}

impl<'a> Transaction<'a> {
    pub fn new(db: &'a Connection, now: Time) -> Self {
        Self { db, now, clock_steps: None, changes: Changes::default() }
    }

    pub fn reader(&self) -> Reader<'a> {
        Reader { db: self.db }
    }

    /// Runs a statement from the cache, and gives how many rows it changed.
    pub fn execute(&self, sql: &str, parameters: impl rusqlite::Params) -> Result<usize> {
        Ok(self.db.prepare_cached(sql)?.execute(parameters)?)
    }

    /// Does `work` whole or not at all. A [`Conflict`] travels as an error up to here.
    pub fn atomically(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Result<(), Conflict>> {
        let before = self.changes.clone();
        self.execute("SAVEPOINT part", [])?;
        let result = work(self);
        if result.is_err() {
            self.changes = before;
            if self.db.is_autocommit() {
                // SQLite has given up the whole transaction, as it may on a full disk.
                return result.map(Ok);
            }
            self.execute("ROLLBACK TO part", [])?;
        }
        self.execute("RELEASE part", [])?;
        match result {
            Ok(()) => Ok(Ok(())),
            Err(why) => why.downcast().map(Err),
        }
    }

    pub fn apply_all(&mut self, writes: Vec<Write>) -> Result<()> {
        writes.into_iter().try_for_each(|write| self.apply(write))
    }

    fn apply(&mut self, write: Write) -> Result<()> {
        match write {
            Write::Require(condition) => self.require(condition),
            Write::Optional(writes) => {
                let is_applied = self.atomically(|part| part.apply_all(writes))?.is_ok();
                self.changes.optional.push(is_applied);
                Ok(())
            }
            Write::Claim { key, answer, keep_until } => self.claim(key, &answer, keep_until),
            Write::Unclaim(key) => self.unclaim(&key),
            Write::CountLaunch(launch) => self.count_launch(&launch),
            Write::SaveCustody(row) => self.save_custody(&row),
            Write::ReleaseCustody(row) => self.release_custody(&row),
            Write::ClearRestored(key) => self.clear_restored(&key),
            Write::SetAsideCustody { key, reason } => self.set_aside_custody(&key, &reason),
            Write::SaveUpdate(update) => self.save_update(&update),
            Write::Audit { custody, notes } => self.save_audit(&custody, &notes),
            Write::CopyAudit { author, entries } => self.copy_audit(&author, &entries),
            Write::SaveIncident(record) => self.save_incident(&record),
            Write::SaveLease(lease) => self.save_lease(&lease),
            Write::RemoveLease(run) => self.remove_lease(run),
            Write::Park { custody, until, topics, seen } => self.park(&custody, until, &topics, seen),
            Write::Unpark(count) => self.unpark(count),
            Write::Wake(topic) => self.wake(&topic),
            Write::WakeAll => self.wake_all(),
            Write::AddRecord(record) => self.add_record(&record),
            Write::ChangeRecords(RecordChange::Put(record)) => self.put_record(&record),
            Write::ChangeRecords(RecordChange::Remove(topic, prefix)) => self.remove_records(topic, &prefix),
            Write::KeepLatestRecords { topic, count } => self.keep_latest_records(&topic, count),
            Write::Touch(topic) => self.touch(topic),
            Write::QueueMessage { resident, receipt, body, keep_until } => {
                self.queue_message(resident, receipt, body, keep_until)
            }
            Write::Tuples(store, write) => self.write_tuples(&store, write),
            Write::SaveMembers(members) => self.save_members(&members),
            Write::ForgetMember(name) => self.forget_member(&name),
            Write::SaveGauge { name, signed, parts } => self.save_gauge(&name, &signed, &parts),
            Write::RemoveGauge(name) => self.remove_gauge(&name),
            Write::SaveGaugeState(rows) => self.save_gauge_state(&rows),
            Write::SaveBinding { key, signed } => self.save_binding(&key, &signed),
            Write::RemoveBinding(key) => self.remove_binding(&key),
            Write::AddEvents(events) => self.add_events(&events),
            Write::SaveDeadLetters(letters) => self.save_dead_letters(&letters),
            Write::RemoveDeadLetters(identities) => self.remove_dead_letters(&identities),
            Write::AddToOutbox { host, count, json } => self.add_to_outbox(host, count, &json),
            Write::ReduceOutbox { position, count, json } => self.reduce_outbox(position, count, &json),
            Write::TrimOutbox(sizes) => self.trim_outbox(sizes),
            Write::RemoveFromOutbox { host, position } => self.remove_sent(host, position),
            Write::SetInboxPosition { host, position } => self.set_inbox_position(&host, position),
            Write::SetClockSteps(total) => self.set_clock_steps(total),
            Write::Forget { runs_before, audit_before, count } => {
                self.changes.forgotten += self.forget_runs(runs_before, count)?
                    + self.forget_audit(audit_before, count)?
                    + self.forget_incidents(runs_before, count)?
                    + self.forget_claims(count)?
                    + self.forget_records(count)?
                    + self.forget_tuples(count)?
                    + self.forget_losses()?;
                self.forget_launches()
            }
        }
    }

    fn require(&self, condition: Condition) -> Result<()> {
        let reader = self.reader();
        let conflict = match condition {
            Condition::NoRecord { topic, prefix } => {
                reader.first_record(&topic, &prefix)?.map(|(key, body)| Conflict::Record { key, body })
            }
            Condition::ResidentIsHere(id) => reader.resident(id)?.is_none().then_some(Conflict::ResidentIsNotHere),
            Condition::ResidentIsNotHere(id) => reader.resident(id)?.map(|_| Conflict::ResidentIsHere),
        };
        conflict.map_or(Ok(()), |conflict| Err(conflict.into()))
    }
}
