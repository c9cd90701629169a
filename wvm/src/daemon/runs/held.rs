//! A run in this host's custody, and its commits.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::Mutex;
use rusqlite::Connection;
use tracing::error;
use wvm_registry::Pin;
use wvm_types::{RunId, Span, Time, limits};
use wvm_worklet::{
    Run, Situation, Stage,
    custody::{Custody, Phase, Work},
    topics::RecordChange,
};

use super::active::{Room, RunHandle};
use crate::{
    daemon::Node,
    journal::{
        audit,
        custody::{self, Profile, Stay},
        once,
        runs::RunUpdate,
        topics,
    },
};

/// How long after a run's last moment its deliveries and visits are still recognised.
pub(super) const REMEMBER: Span = Span::days(30);
const RETRY_COMMIT: Duration = Duration::from_secs(1);

pub struct HeldRun {
    pub(super) node: Arc<Node>,
    pub(super) custody: Custody,
    pub(super) handle: RunHandle,
    /// Whether it was read from a journal that has been put back, and so may have gone on since.
    pub(super) is_restored: bool,
    pub(super) audit: Mutex<audit::Notes>,
    leg: u32,
    _pins: Vec<Pin>,
    room: Option<Room>,
}

/// One commit of a run in custody.
pub struct Commit {
    stay: Stay,
    /// The visit that this begins, which must be new to this host.
    claim: Option<String>,
    /// One that an edit has put off, so that it may come again.
    given_back: Option<String>,
    pub(super) record_changes: Vec<RecordChange>,
    pub(super) keep_until: Time,
    audit: audit::Notes,
}

impl Commit {
    /// Does nothing, and gives false, if the visit has been made before.
    pub fn apply(&self, db: &Connection) -> Result<bool> {
        self.given_back.iter().try_for_each(|visit| once::remove(db, &format!("visit/{visit}")))?;
        if let Some(visit) = &self.claim
            && once::settle(db, &format!("visit/{visit}"), b"", self.keep_until)?.is_some()
        {
            return Ok(false);
        }
        self.record_changes.iter().try_for_each(|change| topics::perform(db, change))?;
        audit::save(db, &self.stay.key, &self.audit)?;
        custody::hold(db, &self.stay).map(|()| true)
    }
}

impl HeldRun {
    /// Makes room for a run. It is not this host's until [`HeldRun::first_commit`] has been applied.
    pub fn take(node: &Arc<Node>, run: Run) -> Result<Self, String> {
        Self::take_regardless(node, run).if_room()
    }

    fn if_room(self) -> Result<Self, String> {
        let (node, run) = (&self.node, self.run());
        // New runs are turned away first, so that those under way can still move between hosts that are all busy.
        let (percent, whom) = match () {
            _ if run.plan.is_urgent() || run.is_undoing() || run.epoch() > 0 => (100, "any run"),
            _ if run.trail.is_empty() => (80, "a new run without a `priority`"),
            _ => (90, "a run without a `priority`"),
        };
        let most = node.settings().limits.runs;
        let limit = match self.room.is_none() || node.active.is_past(percent, most) {
            true => format!("{most} runs or {}", limits::size(limits::BYTES_HELD)),
            false if node.parked.is_full() => format!("{} parked runs", limits::RUNS_PARKED),
            false => return Ok(self),
        };
        Err(format!("{} is too near its limit of {limit} to take {whom}", node.name))
    }

    /// The same, even past the limits.
    pub(super) fn take_regardless(node: &Arc<Node>, run: Run) -> Self {
        let leg = run.trail.len().try_into().unwrap_or(u32::MAX);
        Self::new(node, Custody::take(run, &node.world()), leg)
    }

    /// Makes room for a resident that has come from elsewhere.
    pub(super) fn receive_resident(node: &Arc<Node>, run: Run, work: Work) -> Result<Self, String> {
        let leg = run.trail.len().try_into().unwrap_or(u32::MAX);
        Self::new(node, Custody::recover(run, Phase::Working(Box::new(work)), None, &node.world()), leg).if_room()
    }

    pub(super) fn new(node: &Arc<Node>, custody: Custody, leg: u32) -> Self {
        let run = custody.run();
        let pins = run.charter.modules.values().map(|digest| node.registry.pin(*digest)).collect();
        let (handle, room) = (node.active.handle(run.id), node.active.room(run.envelope().size()));
        Self {
            node: node.clone(),
            handle,
            custody,
            leg,
            _pins: pins,
            room,
            is_restored: false,
            audit: Mutex::default(),
        }
    }

    pub fn run(&self) -> &Run {
        self.custody.run()
    }

    pub fn first_commit(&self) -> Commit {
        self.to_commit(self.custody.claim())
    }

    pub(super) fn update(&self) -> RunUpdate {
        RunUpdate::of(self.run(), self.custody.situation())
    }

    /// The news of its run as it was when this copy parted from it.
    pub(super) fn update_at_fork(&self) -> RunUpdate {
        let custodian = self.run().witness().clone();
        RunUpdate::of(self.run(), &Situation { stage: Stage::Arrived, custodian, in_doubt: false, waiting_for: None })
    }

    pub(super) fn show(&self, update: RunUpdate) {
        if self.run().is_whole() {
            self.handle.show(update);
        }
    }

    pub(super) fn stay(&self) -> Stay {
        let run = self.run();
        Stay {
            key: run.custody_key(self.leg),
            leg: self.leg,
            branch: run.branch().cloned(),
            resident: run.resident(),
            profile: Profile::of(run),
            step: run.due_step().map(str::to_owned),
            phase: self.custody.phase().clone(),
            update: self.update(),
        }
    }

    pub(super) fn to_commit(&self, claim: Option<String>) -> Commit {
        let (given_back, keep_until) = (self.custody.given_back().cloned(), self.run().last_moment() + REMEMBER);
        Commit {
            stay: self.stay(),
            claim,
            given_back,
            record_changes: self.custody.record_changes().to_vec(),
            keep_until,
            audit: self.audit.lock().clone(),
        }
    }

    pub(super) async fn try_commit(&self, claim: Option<String>) -> Result<bool> {
        let commit = self.to_commit(claim);
        let update = commit.stay.update.clone();
        let applied = self.node.journal.write(move |db| commit.apply(db)).await?;
        if applied {
            std::mem::take(&mut *self.audit.lock());
            self.show(update);
        }
        if let Some(id) = self.run().resident().filter(|_| !self.custody.record_changes().is_empty()) {
            self.node.ring(&wvm_worklet::topics::resident(id));
        }
        Ok(applied)
    }

    /// The run can do nothing until this is on disk, so it waits for a full disk to be freed.
    pub(super) async fn commit(&self, claim: Option<String>) -> bool {
        self.retry_forever(|| self.try_commit(claim.clone())).await
    }

    pub(super) async fn release(self) {
        let (stay, id) = (Arc::new(self.stay()), self.run().id);
        let notes = Arc::new(std::mem::take(&mut *self.audit.lock()));
        let change = || {
            let (stay, notes) = (stay.clone(), notes.clone());
            move |db: &Connection| audit::save(db, &stay.key, &notes).and_then(|()| custody::release(db, &stay))
        };
        if stay.update.summary.is_final() && self.run().origin == self.node.name {
            self.retry_forever(|| self.node.journal.write(change())).await;
            self.node.note_ending(self.run());
            return self.show(stay.update.clone());
        }
        if self.run().resident().is_some() {
            self.retry_forever(|| self.node.journal.write(change())).await;
            return self.run().export().iter().for_each(|_| self.node.names.review_exports());
        }
        self.show(stay.update.clone());
        self.node.verifier.remember(self.custody.into_run());
        // If this is lost in a crash, the run is sent again and acknowledged again.
        retry_forever(id, || self.node.journal.write_unhurried(change())).await;
    }

    pub(super) async fn retry_forever<T, F: Future<Output = Result<T>>>(&self, write: impl Fn() -> F) -> T {
        retry_forever(self.run().id, write).await
    }
}

async fn retry_forever<T, F: Future<Output = Result<T>>>(run: RunId, write: impl Fn() -> F) -> T {
    loop {
        match write().await {
            Ok(value) => return value,
            Err(why) => error!(%run, "{why:#}"),
        }
        tokio::time::sleep(RETRY_COMMIT).await;
    }
}
