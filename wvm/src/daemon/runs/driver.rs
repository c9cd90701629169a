//! The task of one run: it asks custody what to do, commits, does that, and reports back.

use serde_json::Value;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{info, warn};
use wvm_adapters::Prepared;
use wvm_fleet::clock;
use wvm_types::{Capability, Fault, Name, Outcome, Time, text::printable};
use wvm_worklet::{
    Reason,
    custody::{Attempt, Failure, Input, Job, LockRequest, Next, Phase, Turn},
};

use super::{Held, locks::Guard};
use crate::{
    attempt::{Surroundings, attempt},
    journal::leases::{self, Lease},
};

impl Held {
    /// Moves the run on, now that it is committed.
    pub fn start(self) {
        self.start_with(Input::Wake);
    }

    pub(super) fn start_with(mut self, input: Input) {
        if self.node.cancellation(self.run().id).is_ok_and(|found| found.is_some()) {
            self.seat.cancelled.cancel();
        }
        self.seat.reach(self.node.epoch(self.run().id).unwrap_or_default());
        let is_whole = self.run().branch().is_none();
        if is_whole {
            self.post(self.news());
            self.node.forewarn(self.run());
        }
        tokio::spawn(async move {
            let (node, id, origin) = (self.node.clone(), self.run().id, self.run().origin.clone());
            let (seat, epoch) = (node.board.seat(id), self.run().epoch());
            tokio::select! {
                biased;
                () = seat.outgrown(epoch) => {
                    warn!(run = %id, "dropped this copy of the run, since an operator has resolved it");
                    self.release().await;
                }
                () = self.drive(input) => {}
                () = node.keep_informed(&origin, id), if is_whole && origin != node.name => {}
            }
        });
    }

    async fn drive(&mut self, mut input: Input) {
        let (mut link, mut changing, mut lock) = (None, None, None);
        let mut logged = self.run().trail.len();
        loop {
            let node = self.node.clone();
            let world = node.certified_world().await;
            let cancelled = self.seat.cancelled.is_cancelled();
            if cancelled {
                self.custody.cancel();
            }
            let was_joining = matches!(self.custody.phase(), Phase::Joining { .. });
            let Turn { commit, next } = self.custody.handle(input, &world);
            if commit {
                self.commit(None).await;
            }
            self.log_from(&mut logged, was_joining);
            if !matches!(next, Next::Claim(_) | Next::Release) {
                changing = None;
            }
            if !self.custody.holds_lock() {
                lock = None;
            }
            input = match next {
                Next::Lock(request) => Input::Locked(self.lock(request, cancelled, &mut lock).await),
                Next::Fork(clones) => (Input::Wake, Box::pin(self.fork(clones)).await).0,
                Next::Count(until) => (Input::Wake, self.count(until, cancelled).await).0,
                Next::Join(wake) => (Input::Wake, self.gather(wake).await).0,
                Next::Sleep(until) => self.sleep(until, cancelled).await,
                Next::Claim(visit) => Input::Claimed(self.commit(Some(visit)).await),
                Next::Run(job) => Input::Ended(self.work(&job, &mut changing).await),
                Next::Connect(host) => match self.node.live_link(&host).await {
                    Ok(made) => (Input::Connected, link = Some(made)).0,
                    Err(error) => Input::NotSent(error.to_string()),
                },
                Next::Send(_) => self.deliver(link.take()).await,
                Next::Report(host) => Box::pin(self.report(&host)).await,
                Next::Release => return self.release().await,
            };
            if matches!(&input, Input::Refused(refusal) if refusal.reason == Reason::Superseded) {
                self.insist(|| node.supersede(self.run().id, self.run().epoch() + 1)).await;
                return std::future::pending().await;
            }
        }
    }

    async fn sleep(&self, until: Time, cancelled: bool) -> Input {
        let mut members = self.node.members.changes();
        tokio::select! {
            () = clock::sleep_until(until) => {}
            () = self.seat.cancelled.cancelled(), if !cancelled => {}
            // The host that it waits for may be back.
            _ = members.changed(), if !matches!(self.custody.phase(), Phase::Working(_)) => {}
        }
        Input::Wake
    }

    async fn lock(
        &self,
        LockRequest { lock, lease, until }: LockRequest,
        cancelled: bool,
        guard: &mut Option<Guard>,
    ) -> bool {
        let (node, run) = (&self.node, self.run().id);
        tokio::select! {
            biased;
            () = node.locks.acquire(&lock, run, lease) => {}
            () = clock::sleep_until(until) => return false,
            () = self.seat.cancelled.cancelled(), if !cancelled => return false,
        }
        match lease.map(|lapses| Lease { run, lock: lock.clone(), lapses }) {
            Some(lease) => {
                let save = |lease: Lease| node.journal.write(move |db| leases::save(db, &lease));
                self.insist(|| save(lease.clone())).await;
            }
            None => *guard = Some(Guard { node: node.clone(), name: lock.name, run }),
        }
        true
    }

    async fn work(&mut self, job: &Job, changing: &mut Option<TaskTrackerToken>) -> Attempt {
        let (node, cancelled) = (self.node.clone(), self.seat.cancelled.clone());
        let hops: Vec<Name> = self.run().hops().take(8).chain([&self.run().origin]).cloned().collect();
        let halt = async {
            tokio::select! {
                () = clock::sleep_until(job.deadline) => Failure::new(Outcome::Timeout, "the junction was halted"),
                () = cancelled.cancelled(), if job.cancellable => Failure::new(Outcome::Interrupted, "the junction was halted"),
            }
        };
        let mut step = Step { held: self, changing };
        let mut ended = attempt(node.sandbox(), node.module(job.module, &hops), job, &mut step, halt).await;
        if job.dry_run && ended.result.is_ok() && ended.calls.withheld() {
            let permitted = job
                .undo_needs
                .iter()
                .try_for_each(|need| node.settings().adapters.permits(&step.held.run().signer, need));
            if let Err(why) = permitted {
                ended.result = Err(Failure::new(Outcome::Denied, format!("its undo would be denied: {why}")));
            }
        }
        // It may have failed only because the daemon is stopping. Unmarked, it simply runs again after the restart.
        if step.changing.is_none() && node.stopping.is_cancelled() { std::future::pending().await } else { ended }
    }

    /// Logs the entries that this host has signed since the last call.
    fn log_from(&self, logged: &mut usize, was_joining: bool) {
        let run = self.run();
        // The entries of clones are logged where they were made.
        for record in
            run.trail[*logged..].iter().filter(|it| !was_joining && (it.errand.is_none() || it.outcome != Outcome::Ok))
        {
            let why = record.error.as_ref().map(|error| format!(": {}", printable(error))).unwrap_or_default();
            info!(run = %run.id, worklet = %run.plan.name, "step {} {}{why}", record.step, record.outcome);
        }
        *logged = run.trail.len();
    }
}

struct Step<'a> {
    held: &'a mut Held,
    changing: &'a mut Option<TaskTrackerToken>,
}

impl Surroundings for Step<'_> {
    fn prepare(&mut self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        self.held.node.settings().adapters.prepare(&self.held.run().signer, call, args)
    }

    async fn mark(&mut self, change: &Capability) -> Result<(), Fault> {
        if self.changing.is_none() {
            let token = self.held.node.changing.token();
            if self.held.node.stopping.is_cancelled() {
                drop(token);
                return std::future::pending().await;
            }
            *self.changing = Some(token);
        }
        if self.held.custody.mark(change) {
            self.held.commit(None).await;
        }
        Ok(())
    }

    async fn emit(&mut self, kind: &str, data: Value) -> Result<(), Fault> {
        self.held.node.emit(kind, format!("/runs/{}", self.held.run().id), data).await
    }
}
