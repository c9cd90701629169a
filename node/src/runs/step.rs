//! One attempt of a step: its turn in the host's queue, its adapters, and the watchdog that may halt it.

use serde_json::Value;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{error, info};
use wvm_adapters::Prepared;
use wvm_store::AuditEntry;
use wvm_types::{Capability, Effect, Fault, Name, Outcome, Time, text::printable};
use wvm_worklet::{
    custody::{Attempt, Failure, Job, Watchdog},
    topics,
    tuples::Load,
};

use super::{CallSource, HeldRun, active::ChangeUnderWay};
use crate::{
    Bug, PAUSE_AFTER_FAULT,
    attempt::{Surroundings, attempt},
    audit,
};

/// Held from an attempt's first change until its end is committed, so that a daemon that is stopping waits. A later epoch
/// of a run with witnesses waits too.
pub(super) type Changing = Option<(TaskTrackerToken, Option<ChangeUnderWay>)>;

impl HeldRun {
    pub(super) async fn work(
        &mut self,
        (job, watchdog): &mut (Job, Watchdog),
        mut generation: u64,
        changing: &mut Changing,
    ) -> Attempt {
        let manager = self.manager.clone();
        // A delivery has been checked already. A run may also come by a takeover, a resolution or a resident's move.
        if let Err(why) = Box::pin(manager.programs.check(self.run())).await {
            return Attempt::refused(Failure::new(Outcome::Denied, why));
        }
        let hops: Vec<Name> = self.run().hops().take(8).chain([&self.run().origin]).cloned().collect();
        let rank = watchdog.rank;
        let mut clock_steps = self.clock_steps;
        let halt = async {
            loop {
                manager.journal.wait(&watchdog.wait, generation).await;
                let looked_at = manager.journal.generation();
                let world = manager.world();
                watchdog.follow_clock(world.clock_steps() - clock_steps);
                clock_steps = world.clock_steps();
                let failure = watchdog.check(&world);
                match (world.check_reads(), failure) {
                    (Ok(()), Some(failure)) => return failure,
                    (Ok(()), None) => generation = looked_at,
                    (Err(why), _) => {
                        error!("{why:#}");
                        tokio::time::sleep(PAUSE_AFTER_FAULT).await;
                    }
                }
            }
        };
        job.dry_run &= !manager.env.has(Bug::WetRun);
        manager.telemetry.note_attempt(&self.custody, job);
        let mut admission = None;
        let module = async {
            let module = manager.modules.load(job.module, &hops).await;
            admission = Some(manager.junction_slots.acquire(rank).await);
            module
        };
        let mut step = Step { held: self, changing, args: Value::Null };
        let mut ended = attempt(module, manager.settings.get().limits.junction_bytes(), job, &mut step, halt).await;
        drop(admission);
        if manager.env.has(Bug::ForgottenCalls) && ended.result.is_err() {
            ended.calls = Default::default();
        }
        if step.changing.is_some() {
            step.held.audit.lock().outcome =
                Some(ended.result.as_ref().map_or_else(|failure| failure.outcome, |_| Outcome::Ok));
        }
        if job.dry_run && ended.result.is_ok() && ended.calls.withheld() {
            let permits = |need| manager.settings.get().machine.permits(&step.held.run().signer, need);
            if let Err(why) = job.undo_needs.iter().try_for_each(permits) {
                ended.result = Err(Failure::new(Outcome::Denied, format!("its undo would be denied: {why}")));
            }
        }
        // It may have failed only because the daemon is stopping. Unmarked, it simply runs again after the restart.
        if step.changing.is_none() && manager.stopping.is_cancelled() { std::future::pending().await } else { ended }
    }
}

struct Step<'a> {
    held: &'a mut HeldRun,
    changing: &'a mut Changing,
    /// The arguments of the change that was last prepared, as the audit log is to have them.
    args: Value,
}

impl Step<'_> {
    fn call_source(&self) -> CallSource {
        let run = self.held.run();
        CallSource {
            runs: self.held.manager.clone(),
            signer: run.signer.clone(),
            source: format!("/runs/{}", run.id),
            chain: run.chain_length(),
            worklet: Some(run.plan.name.clone()),
        }
    }
}

impl Surroundings for Step<'_> {
    fn prepare(&mut self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let prepared = self.call_source().prepare(call, args.clone(), None)?;
        if prepared.effect == Effect::Change {
            self.args = audit::redact(args, &*self.held.manager.settings.get().machine);
        }
        if self.held.manager.env.has(Bug::HastyUndo) && self.held.run().is_undoing() {
            drop(self.held.manager.env.run_apart("a hasty undo", prepared.perform));
            return Ok(Prepared { perform: Box::pin(std::future::ready(Ok(Value::Null.into()))), ..prepared });
        }
        Ok(prepared)
    }

    fn now(&self) -> Time {
        self.held.manager.env.now()
    }

    async fn await_custody(&self) {
        self.held.await_arrival().await;
    }

    async fn mark(&mut self, change: &Capability) -> Result<(), Fault> {
        let manager = self.held.manager.clone();
        // A junction that was running when the freeze came waits here, for as long as its timeout lets it.
        while let (generation, Some(_)) = (manager.journal.generation(), manager.deployments.freeze()) {
            manager.journal.changed(topics::MAINTENANCE, generation).await;
        }
        manager.trust.revocations.check(&self.held.run().signer).map_err(|why| Fault::Denied(why.to_string()))?;
        if self.changing.is_none() {
            let token = self.held.manager.changing.token();
            if self.held.manager.stopping.is_cancelled() {
                drop(token);
                return std::future::pending().await;
            }
            let epoch = Some(self.held.custody.subject().1).filter(|_| self.has_witnesses());
            *self.changing = Some((token, epoch.map(|epoch| self.held.fence.begin_change(epoch))));
        }
        self.held.check_fence().await;
        let run = self.held.run();
        let entry = AuditEntry {
            id: String::new(),
            at: manager.env.now(),
            host: manager.name.clone(),
            capability: change.clone(),
            args: std::mem::take(&mut self.args),
            run: run.id,
            worklet: run.plan.name.clone(),
            step: run.due_step().unwrap_or_default().into(),
            undo: run.is_undoing(),
            signer: run.signer.name.clone(),
            rule: run.bounds().map(|bounds| format!("{}/{}", bounds.gauge, bounds.rule)),
            outcome: None,
        };
        self.held.audit.lock().begun.push(entry);
        if self.held.custody.mark(change) && !manager.env.has(Bug::UnsavedMark) {
            self.held.commit(None).await;
            self.held.check_fence().await;
        }
        let run = self.held.run();
        let step = run.due_step().unwrap_or_default();
        info!(run = %run.id, worklet = %run.plan.name, step, by = %run.signer.name, "changing {}", printable(&change.to_string()));
        manager.telemetry.note_change(change);
        Ok(())
    }

    fn has_witnesses(&self) -> bool {
        self.held.run().is_witnessed()
    }

    async fn confirm(&mut self, change: Option<&Capability>) {
        if change.is_none_or(|change| !self.held.custody.has_marked(change)) {
            Box::pin(self.held.confirm(change.map(|change| vec![change.clone()]))).await;
        }
    }

    fn pages(&self) -> Load {
        let manager = self.held.manager.clone();
        Box::new(move |id, key| {
            let topic_record = manager.journal.read(|journal| journal.first_record(&topics::resident(id), key));
            topic_record.map(|it| it.map(|(_, body)| body)).map_err(|why| format!("{why:#}"))
        })
    }

    async fn emit(&mut self, kind: &str, data: Value) -> Result<(), Fault> {
        self.held.await_arrival().await;
        self.call_source().emit(kind, data).await
    }
}
