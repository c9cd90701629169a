//! A witness's votes. Each is committed before it is given.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    sync::{MutexGuard, Semaphore},
    time::Instant,
};
use tracing::warn;
use wvm_protocol::witness::{Ballot, Proposal, Vote, split_header, with_header};
use wvm_store::Write;
use wvm_types::{Digest, Identity, Name, RunId, Span, Time, limits, text::printable, to_json};
use wvm_worklet::{
    Reason, Refusal, Run,
    topics::{REMEMBER, RecordChange, TopicRecord},
    witness::{Subject, Witness, WitnessRecord},
};

use crate::{
    Bug,
    runs::{NotTaken, RunManager},
};

/// The topics under which a witness keeps, by each subject's id: its record, its bytes, and its record once it is closed.
pub(super) const OPEN: &str = "witness/open";
const BYTES: &str = "witness/bytes";
const CLOSED: &str = "witness/closed";
/// A witness stops voting this long before it forgets a subject, so that it never votes without its memory.
const MARGIN: Span = Span::days(1);
const TURNS: usize = 64;
/// With many more, each would answer so late on a busy host that none succeeded.
const TAKEOVERS_AT_ONCE: usize = 8;

/// The subjects that this host is watching.
pub(in crate::runs) struct Witnessed {
    /// A vote reads a record and then writes it, so the votes on one subject take turns. Several subjects share each lock.
    turns: [tokio::sync::Mutex<()>; TURNS],
    pub(super) timers: Mutex<HashMap<RunId, Timers>>,
    pub(super) takeovers: Semaphore,
}

#[derive(Clone, Copy)]
pub(super) struct Timers {
    /// When a host last confirmed custody.
    pub confirmed: Instant,
    /// When this witness last promised an epoch to another, whom it then gives time to begin it.
    pub promised: Option<Instant>,
}

impl Default for Witnessed {
    fn default() -> Self {
        Self {
            turns: std::array::from_fn(|_| Default::default()),
            timers: Mutex::default(),
            takeovers: Semaphore::new(TAKEOVERS_AT_ONCE),
        }
    }
}

impl Witnessed {
    pub(super) async fn turn(&self, id: RunId) -> MutexGuard<'_, ()> {
        self.turns[usize::from(Digest::of(id.to_string().as_bytes()).as_bytes()[0]) % TURNS].lock().await
    }

    pub(super) fn note_confirmed(&self, id: RunId) {
        self.timers.lock().entry(id).and_modify(|timers| timers.confirmed = Instant::now());
    }
}

/// A witness's record of a subject while a vote is changing it.
struct Draft<'a> {
    record: WitnessRecord,
    /// The record as it is committed, if it is.
    committed: Option<Vec<u8>>,
    /// The subject's bytes, if they are to replace those that are committed.
    later: Option<&'a [u8]>,
    was_closed: bool,
}

fn put(topic: &str, id: RunId, body: Vec<u8>, last_moment: Time) -> Write {
    let record = TopicRecord { topic: topic.into(), key: id.to_string(), body, keep_until: last_moment + REMEMBER };
    Write::ChangeRecords(RecordChange::Put(record))
}

fn remove(topic: &str, id: RunId) -> Write {
    Write::ChangeRecords(RecordChange::Remove(topic.into(), id.to_string()))
}

/// The writes that close a record.
pub(super) fn closing(mut record: WitnessRecord) -> Vec<Write> {
    record.close();
    let id = record.summary.id;
    vec![remove(OPEN, id), remove(BYTES, id), put(CLOSED, id, to_json(&record), record.summary.last_moment)]
}

impl RunManager {
    pub(super) fn witness_record(&self, id: RunId) -> Result<Option<WitnessRecord>> {
        for topic in [OPEN, CLOSED] {
            if let Some((_, json)) = self.journal.read(|journal| journal.first_record(topic, &id.to_string()))? {
                return Ok(Some(serde_json::from_slice(&json)?));
            }
        }
        Ok(None)
    }

    pub(super) fn witnessed_bytes(&self, id: RunId) -> Result<Option<Vec<u8>>> {
        Ok(self.journal.read(|journal| journal.first_record(BYTES, &id.to_string()))?.map(|(_, bytes)| bytes))
    }

    /// The copy of a run that this host keeps as its witness.
    pub(in crate::runs) fn witnessed_run(&self, id: RunId) -> Result<Option<Run>> {
        let Some(bytes) = self.witnessed_bytes(id)? else { return Ok(None) };
        match self.verifier.open_subject(&bytes)? {
            Subject::Run(run) => Ok(Some(*run)),
            Subject::Resident(_) => Ok(None),
        }
    }

    pub(super) fn as_witness(&self) -> Witness {
        Witness { host: self.name.clone(), incarnation: self.members.incarnation() }
    }

    /// Refuses to vote on a subject of which this host may have forgotten something.
    fn check_memory(&self, subject: &Subject) -> Result<(), NotTaken> {
        let run = subject.run();
        let since = run.launched - limits::CLOCK_SKEW;
        let why = match () {
            _ if run.witnesses().iter().all(|witness| witness.host != self.name) => "it is no witness of the run",
            _ if self.env.has(Bug::RebuiltWitnessVotes) => return Ok(()),
            _ if !run.witnesses().contains(&self.as_witness()) => "it has been rebuilt or restored since the launch",
            _ if self.env.now() + MARGIN > run.last_moment() + REMEMBER => "the run expired too long ago",
            _ if self.journal.read(|journal| journal.has_lost_records(since))? => {
                "its journal has been damaged since the launch"
            }
            _ => return Ok(()),
        };
        Err(NotTaken::Busy(why.into()))
    }

    /// The record of a subject, once it has learnt of this copy. The caller must have the subject's turn.
    fn draft<'a>(&self, subject: &Subject, bytes: &'a [u8], sender: &Name) -> Result<Draft<'a>, NotTaken> {
        let Some(mut record) = self.witness_record(subject.id())? else {
            if self.witnessed.timers.lock().len() >= limits::RUNS_WITNESSED {
                return Err(NotTaken::Busy(format!("it is a witness of its limit of {} runs", limits::RUNS_WITNESSED)));
            }
            let record = WitnessRecord::new(subject, sender);
            return Ok(Draft { record, committed: None, later: Some(bytes), was_closed: false });
        };
        let committed = Some(to_json(&record));
        let was_closed = record.is_closed;
        let later = record.learn(subject, sender)?.then_some(bytes);
        Ok(Draft { record, committed, later, was_closed })
    }

    async fn commit_draft(self: &Arc<Self>, Draft { record, committed, later, .. }: Draft<'_>) -> Result<()> {
        let (id, last_moment) = (record.summary.id, record.summary.last_moment);
        let json = to_json(&record);
        if record.is_closed {
            return Ok(());
        }
        if committed.as_ref() != Some(&json) {
            let mut writes = vec![put(OPEN, id, json, last_moment)];
            writes.extend(later.map(|bytes| put(BYTES, id, bytes.to_vec(), last_moment)));
            self.journal.commit(writes).await?;
        }
        self.start_watching(id);
        Ok(())
    }

    /// Keeps a later copy of a subject, if this host is a witness of it. This is no vote.
    pub(in crate::runs) async fn learn(
        self: &Arc<Self>,
        subject: &Subject,
        bytes: &[u8],
        sender: &Name,
    ) -> Result<bool, NotTaken> {
        let _turn = self.witnessed.turn(subject.id()).await;
        // A run whose resolution was forced has no witnesses any more, and those that it had must hear of that.
        if self.witness_record(subject.id())?.is_none() && self.check_memory(subject).is_err() {
            return Ok(false);
        }
        let draft = self.draft(subject, bytes, sender)?;
        let is_later = draft.later.is_some();
        self.commit_draft(draft).await?;
        Ok(is_later)
    }

    /// Logs a refusal, since a host that asks for what it may not is fenced off, or else is broken or dishonest.
    fn refuse_vote(&self, what: &str, caller: &Name, why: NotTaken) -> NotTaken {
        if let NotTaken::Refused(refusal) = &why {
            warn!(from = %caller, "as a witness, refused {what}: {}", printable(&refusal.message));
            self.telemetry.note_refusal(refusal.reason);
        }
        why
    }

    /// Answers [`wvm_protocol::witness::ACCEPT`].
    pub async fn accept(self: Arc<Self>, body: Bytes, caller: Arc<Identity>) -> Result<(), NotTaken> {
        let (Proposal { mark }, bytes) = split_header(&body)?;
        let what = if mark.is_some() { "the mark of a change" } else { "a trail" };
        let accepting = async {
            let subject = self.verifier.open_subject(bytes)?;
            self.check_memory(&subject)?;
            let key = mark.as_ref().map(|_| self.verifier.mark_key(&subject, &caller)).transpose()?;
            let (id, position) = (subject.id(), subject.position());

            let _turn = self.witnessed.turn(id).await;
            let mut draft = self.draft(&subject, bytes, &caller.name)?;
            let is_current = key.is_some() || position >= draft.record.summary.position;
            match draft.record.accept(&subject, key.zip(mark)) {
                Err(_) if self.env.has(Bug::WitnessAcceptsOldEpoch) => {}
                // A child that is sent back to undo may be refused for an old promise. Its witnesses must then take it over.
                Err(why) if draft.was_closed => {
                    return self.commit_draft(draft).await.map_err(NotTaken::Fault).and(Err(why.into()));
                }
                voted => voted?,
            }
            // A resolution that was forced has had no promise, and fences off the earlier epochs all the same.
            if self.epoch(id)? > position.epoch && !self.env.has(Bug::WitnessAcceptsOldEpoch) {
                return Err(Reason::Superseded.because(format!("epoch {} is over", position.epoch)).into());
            }
            self.commit_draft(draft).await?;
            if is_current {
                self.witnessed.note_confirmed(id);
            }
            Ok(())
        };
        accepting.await.map_err(|why| self.refuse_vote(what, &caller.name, why))
    }

    /// Refuses a ballot that is neither a witness's nor on an operator's word.
    fn check_ballot(&self, subject: &Subject, ballot: &Ballot, caller: &Name) -> Result<(), Refusal> {
        let run = subject.run();
        let is_allowed = match (&ballot.resolution, subject) {
            (Some(signed), Subject::Run(run)) => {
                let (resolution, _) = self.verifier.resolution(run, signed, caller, self.env.now())?;
                resolution.at.as_millis() == ballot.epoch && ballot.taker == *caller
            }
            (Some(_), Subject::Resident(_)) => false,
            (None, _) => run.witnesses().iter().any(|witness| witness.host == *caller),
        };
        let why = || format!("{caller} asked for epoch {} of run {}, and may not take it over", ballot.epoch, run.id);
        is_allowed.then_some(()).ok_or_else(|| Reason::Unauthorized.because(why()))
    }

    /// Answers [`wvm_protocol::witness::PROMISE`].
    pub async fn promise(self: Arc<Self>, body: Bytes, caller: Arc<Identity>) -> Result<Bytes, NotTaken> {
        let promising = async {
            let (ballot, bytes): (Ballot, _) = split_header(&body)?;
            let subject = self.verifier.open_subject(bytes)?;
            self.check_memory(&subject)?;
            self.check_ballot(&subject, &ballot, &caller.name)?;
            let id = subject.id();

            let _turn = self.witnessed.turn(id).await;
            let mut draft = self.draft(&subject, bytes, &caller.name)?;
            let record = &mut draft.record;
            // So a witness that alone is cut off from the custodian cannot unseat it.
            let lately = record.summary.takeover_after.duration() / 2;
            let is_held = self.witnessed.timers.lock().get(&id).is_some_and(|it| it.confirmed.elapsed() < lately);
            let vote = match () {
                _ if record.is_closed => Vote::Closed,
                _ if is_held && ballot.resolution.is_none() => Vote::Held,
                _ => match record.promise(ballot.epoch, ballot.taker, self.members.incarnation()) {
                    Some(promise) => Vote::Promised(self.settings.get().signer.sign(&promise)),
                    None => Vote::TooLow(record.next_epoch()),
                },
            };
            let has_more = record.summary.position > subject.position();
            self.commit_draft(draft).await?;
            if matches!(vote, Vote::Promised(_)) && caller.name != self.name {
                self.witnessed.timers.lock().entry(id).and_modify(|timers| timers.promised = Some(Instant::now()));
            }
            let own = if has_more { self.witnessed_bytes(id)? } else { None };
            Ok(with_header(&vote, &own.unwrap_or_default()))
        };
        promising.await.map_err(|why| self.refuse_vote("a takeover", &caller.name, why))
    }
}
