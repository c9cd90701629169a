//! The task of one run: it asks custody what to do, commits, does that, and reports back.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tracing::{error, info, warn};
use wvm_fleet::Link;
use wvm_store::{Lease, Write};
use wvm_types::{Outcome, Time, text::printable};
use wvm_worklet::{
    Reason, World as _,
    custody::{Input, LockRequest, Next, Phase, Turn, Wait},
};

use super::{HeldRun, locks::Guard, step::Changing};

/// How long a run waits in memory before it is parked.
const LINGER: Duration = Duration::from_secs(2);

/// Why the task of a run ends.
enum Exit {
    Release,
    /// `seen` is the position of the topic records from before the wait was decided on.
    Park {
        wait: Wait,
        seen: i64,
    },
    /// A decision rested on a read that failed, so the run is to be resumed from its last commit.
    ReadFailed(anyhow::Error),
}

/// What the task keeps from one turn to the next.
#[derive(Default)]
struct Resources {
    /// The connection that [`Next::Connect`] made, for [`Next::Send`].
    link: Option<Link>,
    lock: Option<Guard>,
    changing: Changing,
}

impl HeldRun {
    /// Moves the run on, now that it is committed.
    pub fn start(self) {
        self.start_with(Input::Wake);
    }

    pub(super) fn start_with(mut self, input: Input) {
        let node = self.node.clone();
        let is_whole = self.run().is_whole();
        if is_whole {
            self.show(self.update());
            node.hint_prefetch(self.run());
        }
        node.see_to_export(self.run(), self.custody.phase().placement().map_or(0, |placement| placement.moves));
        self.node.clone().tasks.spawn("a run", async move {
            let id = self.run().id;
            let origin = self.run().origin.clone();
            let epoch = self.run().epoch();
            let is_resident = self.run().resident().is_some();
            let handle = node.active.handle(id);
            handle.reach(self.retry_forever(|| std::future::ready(node.epoch(id))).await);
            let mut resources = Resources::default();
            let exit = tokio::select! {
                biased;
                // The new epoch goes back to a resident as the old one would have.
                () = handle.outgrown(epoch), if !is_resident => {
                    warn!(run = %id, "dropped this copy of the run, since an operator has resolved it");
                    Exit::Release
                }
                exit = self.drive(input, &mut resources) => exit,
                never = node.send_progress(&origin, id), if is_whole && origin != node.name => match never {},
            };
            resources.lock = None;
            match exit {
                Exit::Release => self.release().await,
                Exit::Park { wait, seen } => Box::pin(self.park(wait, seen)).await,
                Exit::ReadFailed(why) => {
                    error!(run = %id, "it will be resumed from its last commit: {why:#}");
                    node.resume_later(self.custody_key(), Some(handle));
                }
            }
        });
    }

    async fn drive(&mut self, mut input: Input, resources: &mut Resources) -> Exit {
        if self.is_restored && !Box::pin(self.await_resolution()).await {
            return Exit::Release;
        }
        let node = self.node.clone();
        let mut logged = self.run().trail.len();
        let mut park_at = None;
        loop {
            let is_idle = park_at.is_some_and(|time| Instant::now() >= time);
            let seen = match is_idle.then(|| node.store.read(|journal| journal.record_position())).transpose() {
                Ok(seen) => seen,
                Err(why) => return Exit::ReadFailed(why),
            };
            let generation = node.notifier.generation();
            let world = node.certified_world().await;
            let was_joining = matches!(self.custody.phase(), Phase::Joining { .. });
            self.follow_clock(&world);
            let Turn { commit, next } = self.custody.handle(input, &world);
            if let Err(why) = world.check_reads() {
                return Exit::ReadFailed(why);
            }
            if let Next::Wait(wait) = &next {
                self.retry_forever(|| Box::pin(node.await_endings(&wait.topics))).await;
            }
            if commit {
                self.commit(None).await;
            }
            self.log_from(&mut logged, was_joining);
            if !matches!(next, Next::Claim(_) | Next::Post(_) | Next::Release) {
                resources.changing = None;
            }
            if !self.custody.holds_lock() {
                resources.lock = None;
            }
            let may_park = matches!(next, Next::Wait(_)) && resources.lock.is_none();
            park_at = may_park.then(|| park_at.unwrap_or(Instant::now() + LINGER));
            input = match next {
                Next::Release => return Exit::Release,
                Next::Wait(wait) => {
                    match (park_at, seen) {
                        (Some(_), Some(seen)) if wait.until.since(world.now()).duration() > LINGER => {
                            return Exit::Park { wait, seen };
                        }
                        (Some(time), None) => drop(timeout_at(time, node.notifier.wait(&wait, generation)).await),
                        _ => node.notifier.wait(&wait, generation).await,
                    }
                    tokio::task::consume_budget().await;
                    Input::Wake
                }
                Next::Sleep(until) if until <= world.now() => {
                    tokio::task::consume_budget().await;
                    Input::Wake
                }
                Next::Sleep(until) => self.sleep(until, generation).await,
                Next::Lock(request) => Input::Locked(self.lock(request, generation, &mut resources.lock).await),
                Next::Fork(runs) => {
                    Box::pin(self.fork(runs)).await;
                    Input::Wake
                }
                Next::Survey(hosts) => Input::Surveyed(Box::pin(node.survey(hosts)).await),
                Next::Post(record) => {
                    self.retry_forever(|| node.post(record.clone())).await;
                    Input::Wake
                }
                Next::Recall(hosts) => {
                    Box::pin(self.recall(hosts)).await;
                    Input::Wake
                }
                Next::Claim(visit) => Input::Claimed(self.commit(Some(visit)).await),
                Next::Run(mut job) => {
                    Input::Ended(Box::pin(self.work(&mut job, generation, &mut resources.changing)).await)
                }
                Next::Connect(host) => match node.live_link(&host).await {
                    Ok(link) => {
                        resources.link = Some(link);
                        Input::Connected
                    }
                    Err(error) => Input::NotSent(error.to_string()),
                },
                Next::Send(host) => match resources.link.take() {
                    Some(link) if self.run().resident().is_some() => Box::pin(self.send_resident(link)).await,
                    Some(link) => self.deliver(&host, link).await,
                    None => Input::NotSent("there is no connection".into()),
                },
                Next::Report(host) => Box::pin(self.report(&host)).await,
            };
            let is_superseded = matches!(&input, Input::Refused(refusal) if refusal.reason == Reason::Superseded);
            if is_superseded && self.run().resident().is_none() {
                // The later epoch ends this task.
                self.retry_forever(|| node.supersede(self.run().id, self.run().epoch() + 1)).await;
                return std::future::pending().await;
            }
        }
    }

    async fn sleep(&self, until: Time, generation: u64) -> Input {
        let mut members = self.node.members.changes();
        let wait = self.custody.wait(until);
        tokio::select! {
            () = self.node.notifier.wait(&wait, generation) => {}
            // The host that it waits for may be back.
            _ = members.changed() => {}
        }
        Input::Wake
    }

    /// Says whether the lock was taken before the request's wait was over.
    async fn lock(&self, request: LockRequest, generation: u64, guard: &mut Option<Guard>) -> bool {
        let LockRequest { lock, lease, rank, wait } = request;
        let node = &self.node;
        // A run, its clones and its residents can be at work on one host together, and each needs a slot of a step's lock.
        let run = if lease.is_some() { self.run().id } else { wvm_protocol::new_run_id() };
        tokio::select! {
            biased;
            () = node.locks.acquire(&lock, (run, rank), lease) => {}
            () = node.notifier.wait(&wait, generation) => return false,
        }
        match lease {
            Some(lapses) => {
                let lease = Lease { run, lock, lapses };
                self.retry_forever(|| node.commit(vec![Write::SaveLease(lease.clone())])).await;
            }
            None => *guard = Some(Guard { node: node.clone(), name: lock.name, run }),
        }
        true
    }

    /// Logs the entries that this host has signed since the last call.
    fn log_from(&self, logged: &mut usize, was_joining: bool) {
        let run = self.run();
        // The entries of clones are logged where they were made.
        let fresh = run.trail.iter().enumerate().skip(*logged);
        for (place, record) in
            fresh.filter(|(_, it)| !was_joining && (it.control.is_none() || it.outcome != Outcome::Ok))
        {
            self.node.note_step(run, place);
            let why = record.error.as_ref().map(|error| format!(": {}", printable(error))).unwrap_or_default();
            info!(run = %run.id, worklet = %run.plan.name, "step {} {}{why}", record.step, record.outcome);
        }
        *logged = run.trail.len();
    }
}
