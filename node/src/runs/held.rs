//! A run in this host's custody: making room for it, and its commits.

use std::sync::Arc;

use anyhow::Result;
use futures_util::TryFutureExt as _;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use wvm_registry::Pin;
use wvm_store::{AuditNotes, CustodyRow, ResidentProfile, RunUpdate, Write};
use wvm_types::{ClockStep, Time, limits};
use wvm_worklet::{
    Run, Situation, Stage,
    custody::{Custody, Phase, Work},
    topics::{self, REMEMBER, RecordChange},
};

use super::{
    RunManager, View,
    active::{Room, RunHandle},
    arrival::Arrival,
    incident_notes::Milestone,
    lease_recovery::note_keepers,
};
use crate::retry_forever;

pub struct HeldRun {
    pub(super) manager: Arc<RunManager>,
    pub(super) custody: Custody,
    pub(super) handle: RunHandle,
    /// It knows the latest epoch of the run, or for a resident that of the resident itself.
    pub(super) fence: RunHandle,
    /// Cancelled once this copy has been found to be of an epoch that is over.
    pub(super) abandoned: CancellationToken,
    /// Whether it was read from a journal that has gone backwards, and so may have gone on since.
    pub(super) is_restored: bool,
    /// What its next commit adds to the audit log.
    pub(super) audit: Mutex<AuditNotes>,
    /// The last milestone that incidents have been told of.
    milestone: Mutex<Milestone>,
    /// The sum of the clock's steps that the times in `custody` allow for.
    pub(super) clock_steps: ClockStep,
    /// There is one if its task was started before its first commit.
    pub(super) arrival: Option<Arrival>,
    /// The length of its trail when it arrived, which tells this custody from an earlier one of the same run.
    leg: u32,
    _pins: Vec<Pin>,
    /// There is none if the host's memory was used up.
    room: Option<Room>,
}

fn leg_of(run: &Run) -> u32 {
    run.trail.len().try_into().unwrap_or(u32::MAX)
}

impl HeldRun {
    /// Makes room for a run, or says why there is none. It is not this host's until [`HeldRun::first_writes`] are committed.
    pub fn take(manager: &Arc<RunManager>, run: Run) -> Result<Self, String> {
        let held = Self::take_regardless(manager, run).map_err(|why| why.to_string())?.if_room()?;
        let run = held.run();
        if run.bounds().is_some() && !run.is_undoing() && run.epoch() == 0 {
            let admitted = manager.full_disk.admit(
                manager.journal.room(),
                &run.plan.name,
                run.plan.is_urgent(),
                manager.env.steady(),
            );
            admitted.map_err(|why| format!("{}: {why}", manager.name))?;
        }
        Ok(held)
    }

    /// Takes a run even past the limits.
    pub(super) fn take_regardless(manager: &Arc<RunManager>, run: Run) -> Result<Self> {
        let leg = leg_of(&run);
        let world = manager.world();
        let custody = Custody::take(run, &world);
        world.check_reads()?;
        Ok(Self { milestone: Mutex::default(), ..Self::new(manager, custody, leg, world.clock_steps()) })
    }

    /// Makes room for a resident that has come from elsewhere, or says why there is none.
    pub(super) fn take_resident(manager: &Arc<RunManager>, run: Run, work: Work) -> Result<Self, String> {
        let leg = leg_of(&run);
        let world = manager.world();
        let custody = Custody::recover(run, Phase::Working(Box::new(work)), None, &world);
        Self::new(manager, custody, leg, world.clock_steps()).if_room()
    }

    pub(super) fn new(manager: &Arc<RunManager>, custody: Custody, leg: u32, clock_steps: ClockStep) -> Self {
        let run = custody.run();
        Self {
            manager: manager.clone(),
            handle: manager.active.handle(run.id),
            fence: manager.active.handle(custody.subject().0),
            abandoned: CancellationToken::new(),
            room: manager.active.room(run.envelope().size()),
            _pins: run.charter.modules.values().map(|digest| manager.modules.pin(*digest)).collect(),
            milestone: Mutex::new(manager.milestone(run, custody.situation())),
            custody,
            leg,
            clock_steps,
            is_restored: false,
            arrival: None,
            audit: Mutex::default(),
        }
    }

    fn if_room(self) -> Result<Self, String> {
        let (manager, run) = (&self.manager, self.run());
        // New runs are turned away first, so that those under way can still move between hosts that are all busy.
        let (percent, whom) = match () {
            _ if run.plan.is_urgent() || run.is_undoing() || run.epoch() > 0 => (100, "any run"),
            _ if run.trail.is_empty() => (80, "a new run without a `priority`"),
            _ => (90, "a run without a `priority`"),
        };
        let most = manager.settings.get().limits.runs;
        let limit = match self.room.is_none() || manager.active.is_past(percent, most) {
            true => format!("{most} runs or {}", limits::size(limits::BYTES_HELD)),
            false if manager.parked.is_full() => format!("{} parked runs", limits::RUNS_PARKED),
            false => return Ok(self),
        };
        Err(format!("{} is too near its limit of {limit} to take {whom}", manager.name))
    }

    pub fn run(&self) -> &Run {
        self.custody.run()
    }

    pub(super) fn custody_key(&self) -> String {
        self.run().custody_key(self.leg)
    }

    /// Until when the keys of its deliveries and visits are kept.
    pub(super) fn keep_until(&self) -> Time {
        self.run().last_moment() + REMEMBER
    }

    /// Moves the custody's times by the steps that the clock has taken since they were reckoned.
    pub(super) fn follow_clock(&mut self, world: &View<'_>) {
        self.custody.follow_clock(world.clock_steps() - self.clock_steps);
        self.clock_steps = world.clock_steps();
    }

    pub(super) fn update(&self) -> RunUpdate {
        RunUpdate::of(self.run(), self.custody.situation())
    }

    /// The update of the whole run as it was when this clone or resident parted from it.
    pub(super) fn update_at_fork(&self) -> RunUpdate {
        let custodian = self.run().last_hop().clone();
        RunUpdate::of(self.run(), &Situation { stage: Stage::Arrived, custodian, in_doubt: false, waiting_for: None })
    }

    pub(super) fn show(&self, update: RunUpdate) {
        if self.run().is_whole() {
            self.handle.show(update);
        }
    }

    pub(super) fn row(&self) -> Arc<CustodyRow> {
        let run = self.run();
        Arc::new(CustodyRow {
            key: self.custody_key(),
            leg: self.leg,
            branch: run.branch().cloned(),
            resident: run.resident(),
            profile: ResidentProfile::of(run),
            step: run.due_step().map(str::to_owned),
            phase: self.custody.phase().clone(),
            clock_steps: self.clock_steps,
            set_back: self.custody.set_back(),
            update: self.update(),
        })
    }

    /// The writes that make the run this host's. They conflict if this host has had that visit before.
    pub fn first_writes(&self) -> Vec<Write> {
        let mut writes = self.writes(self.row(), self.custody.claim());
        writes.extend(note_keepers(self.run()));
        writes
    }

    /// The writes of one commit. `visit` is the key of a visit that begins with it, which must be new to this host.
    pub(super) fn writes(&self, row: Arc<CustodyRow>, visit: Option<String>) -> Vec<Write> {
        let key = |visit: &str| format!("visit/{visit}");
        // An edit of the route has put this visit off, so the run must be allowed to come back for it.
        let mut writes = Vec::from_iter(self.custody.given_back().map(|visit| Write::Unclaim(key(visit))));
        if let Some(visit) = visit {
            writes.push(Write::Claim { key: key(&visit), answer: Vec::new(), keep_until: self.keep_until() });
        }
        writes.extend(self.custody.record_changes().iter().cloned().map(Write::ChangeRecords));
        writes.push(Write::Audit { custody: row.key.clone(), notes: self.audit.lock().clone() });
        writes.push(Write::SaveCustody(row));
        writes
    }

    /// The write that tells incidents of a new milestone. It belongs in the next commit.
    fn incident_write(&self) -> Option<Write> {
        let items = self.manager.note_milestone(self.run(), self.custody.situation(), *self.milestone.lock());
        self.manager.inbox.write(items)
    }

    /// Commits the custody, however long the disk takes. It gives false, and commits nothing, if `visit` is not new.
    pub(super) async fn commit(&self, visit: Option<String>) -> bool {
        let row = self.row();
        let writes = || self.writes(row.clone(), visit.clone()).into_iter().chain(self.incident_write()).collect();
        if visit.is_some() {
            self.await_arrival().await;
        }
        let is_committed = self.commit_with_arrival(writes).await
            || self.retry_forever(|| self.manager.journal.try_commit(writes())).await.is_ok();
        if is_committed {
            *self.milestone.lock() = self.manager.milestone(self.run(), self.custody.situation());
            std::mem::take(&mut *self.audit.lock());
            self.show(row.update.clone());
        } else if let Some(put_off) = self.custody.given_back() {
            self.retry_forever(|| self.manager.journal.commit(vec![Write::Unclaim(format!("visit/{put_off}"))])).await;
        }
        is_committed
    }

    pub(super) async fn release(self) {
        let row = self.row();
        let notes = std::mem::take(&mut *self.audit.lock());
        // A copy that a later epoch has replaced says nothing more of the run.
        let before = if self.abandoned.is_cancelled() { None } else { Some(*self.milestone.lock()) };
        let items = before.map(|before| self.manager.note_milestone(self.run(), self.custody.situation(), before));
        let incident = self.manager.inbox.record(&items.unwrap_or_default());
        let writes = || {
            let audit = Write::Audit { custody: row.key.clone(), notes: notes.clone() };
            let incident = incident.clone().map(Write::ChangeRecords);
            Vec::from_iter([audit, Write::ReleaseCustody(row.clone())].into_iter().chain(incident))
        };
        if row.update.summary.is_final() && self.run().origin == self.manager.name {
            self.retry_forever(|| self.manager.journal.commit(writes())).await;
            self.manager.telemetry.note_update(self.run());
            self.show(row.update.clone());
        } else if self.run().resident().is_some() {
            // A copy that has been started again elsewhere leaves its tuples and messages behind.
            let stale = topics::MOVING_PREFIXES.iter().filter(|_| self.abandoned.is_cancelled());
            let remove = |prefix: &&str| {
                Write::ChangeRecords(RecordChange::Remove(topics::resident(self.custody.subject().0), (*prefix).into()))
            };
            self.retry_forever(|| self.manager.journal.commit(stale.clone().map(remove).chain(writes()).collect()))
                .await;
            if self.run().export().is_some() {
                self.manager.names.review_exports();
            }
        } else {
            self.show(row.update.clone());
            self.manager.verifier.remember(self.custody.into_run());
            // If this commit is lost in a crash, the run is sent again and acknowledged again.
            retry_forever(|| self.manager.journal.commit_unhurried(writes())).await;
        }
    }

    /// The same as [`retry_forever`], with the run's id in each line of the log.
    pub(super) async fn retry_forever<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> T {
        retry_forever(|| attempt().map_err(|why| why.context(format!("run {}", self.run().id)))).await
    }
}
