//! The task of one run: it asks custody what to do, commits, does that, and reports back.

use std::{pin::pin, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{error, info, warn};
use wvm_store::Lease;
use wvm_types::{Outcome, Time, text::printable};
use wvm_worklet::{
    Reason, Run, World as _,
    custody::{Confirm, Input, LockRequest, Next, Phase, Turn, Wait},
};

use super::{HeldRun, sending::Pause, step::Changing};
use crate::{Bug, Connection, PAUSE_AFTER_FAULT, StepLock};

/// How long a run waits in memory before it is parked.
const LINGER: Duration = Duration::from_secs(2);

/// How many of the hosts ahead of a run are told to fetch its modules.
const HOSTS_AHEAD: usize = 8;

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
    connection: Option<Box<dyn Connection>>,
    lock: Option<StepLock>,
    changing: Changing,
    pause: Pause,
    /// The clones or the resident whose first commit is under way.
    unstarted: Vec<HeldRun>,
}

impl HeldRun {
    /// Moves the run on, now that it is committed.
    pub fn start(self) {
        self.start_with(Input::Wake);
    }

    pub(super) fn start_with(self, input: Input) {
        let manager = self.manager.clone();
        if self.run().is_whole() {
            if !self.is_arriving() {
                self.show(self.update());
            }
            manager.modules.hint_prefetch(self.run(), self.run().hosts_ahead(&manager.world(), HOSTS_AHEAD));
        }
        manager
            .names
            .see_to_export(self.run(), self.custody.phase().placement().map_or(0, |placement| placement.moves));
        let not_taken = self.not_taken();
        manager.env.spawn("a run", async {
            tokio::select! {
                biased;
                () = not_taken => {}
                () = self.run_task(input) => {}
            }
        });
    }

    async fn run_task(mut self, input: Input) {
        let manager = self.manager.clone();
        let is_whole = self.run().is_whole();
        let id = self.run().id;
        let origin = self.run().origin.clone();
        let (subject, epoch) = self.custody.subject();
        let is_witnessed = self.run().is_witnessed();
        // A later epoch of the run goes back to a resident as the earlier one would have.
        let has_rivals = self.run().resident().is_none() || is_witnessed;
        let witnesses = if is_whole { self.witness_names() } else { Vec::new() };
        let abandoned = self.abandoned.clone();
        let handle = manager.active.handle(subject);
        handle.reach(self.retry_forever(|| std::future::ready(manager.epoch(subject))).await);
        let outgrown = async {
            handle.outgrown(epoch).await;
            // An attempt that is under way may end, so that this host can tell the later epoch how it did.
            handle.changes_ended_before(epoch + 1).await;
        };
        // A copy whose visit was not new has no commit to be resumed from.
        let unclaimed = matches!(input, Input::Claimed(false)).then(|| Box::new(self.run().clone()));
        let mut resources = Resources::default();
        let exit = tokio::select! {
            biased;
            () = outgrown, if has_rivals => {
                let why = if is_witnessed { "it has been taken over" } else { "an operator has resolved it" };
                warn!(run = %id, "dropped this copy of the run, since {why}");
                abandoned.cancel();
                Exit::Release
            }
            () = abandoned.cancelled(), if is_witnessed => Exit::Release,
            exit = self.drive(input, &mut resources) => exit,
            never = manager.send_progress(&origin, id), if is_whole && origin != manager.name => match never {},
            never = manager.inform_witnesses(id, &witnesses), if !witnesses.is_empty() => match never {},
        };
        resources.lock = None;
        self.await_arrival().await;
        if is_witnessed && abandoned.is_cancelled() {
            self.custody.abandon();
            self.audit.lock().outcome.get_or_insert(Outcome::Interrupted);
        }
        join_all(resources.unstarted.drain(..).map(Self::release)).await;
        match exit {
            Exit::Release => self.release().await,
            Exit::Park { wait, seen } => Box::pin(self.park(wait, seen)).await,
            Exit::ReadFailed(why) if let Some(run) = unclaimed => {
                error!(run = %id, "its clone will start again: {why:#}");
                tokio::time::sleep(PAUSE_AFTER_FAULT).await;
                let take = || std::future::ready(Self::take_regardless(&manager, Run::clone(&run)));
                Box::pin(self.retry_forever(take)).await.start_with(Input::Claimed(false));
            }
            Exit::ReadFailed(why) => {
                error!(run = %id, "it will be resumed from its last commit: {why:#}");
                manager.resume_later(self.custody_key(), Some(handle));
            }
        }
    }

    async fn drive(&mut self, mut input: Input, resources: &mut Resources) -> Exit {
        if self.is_restored && !Box::pin(self.await_resolution()).await {
            return Exit::Release;
        }
        self.fence.changes_ended_before(self.custody.subject().1).await;
        if self.custody.has_unconfirmed_entry() {
            Box::pin(self.confirm(None)).await;
        }
        let manager = self.manager.clone();
        let mut logged = self.run().trail.len();
        let mut park_at = None;
        loop {
            let is_idle = park_at.is_some_and(|time| Instant::now() >= time);
            let seen = match is_idle.then(|| manager.journal.read(|journal| journal.record_position())).transpose() {
                Ok(seen) => seen,
                Err(why) => return Exit::ReadFailed(why),
            };
            let generation = manager.journal.generation();
            let mut world = manager.certified_world().await;
            // No record up to `seen` will wake the run once it is parked, so this turn must miss none of them.
            if seen.is_some() {
                world.read_afresh();
            }
            let was_joining = matches!(self.custody.phase(), Phase::Joining { .. });
            self.follow_clock(&world);
            let Turn { commit, confirm, next } = self.custody.handle(input, &world);
            if let Err(why) = world.check_reads() {
                return Exit::ReadFailed(why);
            }
            if let Next::Wait(wait) = &next {
                self.await_arrival().await;
                self.retry_forever(|| Box::pin(manager.await_endings(&wait.topics))).await;
            }
            if confirm == Some(Confirm::Resident) {
                Box::pin(self.confirm(None)).await;
            }
            if commit {
                self.commit(None).await;
            }
            // A junction awaits the arrival before any effect, a route function has none, and a claim is a commit.
            if !matches!(next, Next::Run(_) | Next::AskProgram | Next::Claim(_)) {
                self.await_arrival().await;
            }
            if !self.is_arriving() {
                self.log_from(&mut logged, was_joining);
            }
            if !matches!(next, Next::Claim(_) | Next::Post(_) | Next::AskProgram | Next::Release) {
                resources.changing = None;
            }
            if !self.custody.holds_lock() {
                resources.lock = None;
            }
            match confirm {
                Some(Confirm::Trail) => Box::pin(self.confirm(None)).await,
                Some(Confirm::Offspring) => Box::pin(self.confirm(Some(Vec::new()))).await,
                Some(Confirm::Resident) | None => {}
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
                        (Some(time), None) => drop(timeout_at(time, manager.journal.wait(&wait, generation)).await),
                        _ => manager.journal.wait(&wait, generation).await,
                    }
                    tokio::task::consume_budget().await;
                    Input::Wake
                }
                Next::Sleep(until) if until <= world.now() => {
                    tokio::task::consume_budget().await;
                    Input::Wake
                }
                Next::Sleep(_) if Box::pin(self.was_taken(&mut resources.pause)).await => Input::Acknowledged,
                Next::Sleep(until) => self.sleep(until, generation).await,
                Next::Lock(request) => Input::Locked(self.lock(request, generation, &mut resources.lock).await),
                Next::AskKeepers => Input::Granted(Box::pin(self.ask_keepers()).await),
                Next::Fork(clones) => {
                    Box::pin(self.fork(clones, &mut resources.unstarted)).await;
                    Input::Wake
                }
                Next::Survey(hosts) => Input::Surveyed(Box::pin(manager.survey(hosts)).await),
                Next::AskProgram => Box::pin(self.ask_program()).await,
                Next::Post(record) => {
                    self.retry_forever(|| manager.journal.post(record.clone())).await;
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
                Next::Connect(host) => match manager.peers.connect_live(&host).await {
                    Ok(connection) => {
                        resources.connection = Some(connection);
                        Input::Connected
                    }
                    Err(error) => Input::NotSent(error.to_string()),
                },
                Next::Send(host) => match resources.connection.take() {
                    Some(connection) if self.run().resident().is_some() => {
                        Box::pin(self.send_resident(&*connection)).await
                    }
                    Some(connection) => self.deliver(&host, &*connection).await,
                    None => Input::NotSent("there is no connection".into()),
                },
                Next::Report(host) => Box::pin(self.report(&host)).await,
            };
            if let (true, Input::Unanswered(why)) = (manager.env.has(Bug::SilenceMeansNo), &input) {
                input = Input::NotSent(why.clone());
            }
            let is_superseded = matches!(&input, Input::Refused(refusal) if refusal.reason == Reason::Superseded);
            if is_superseded && self.run().resident().is_none() {
                // The later epoch ends this task.
                self.retry_forever(|| manager.supersede(self.run().id, self.run().epoch() + 1)).await;
                return std::future::pending().await;
            }
        }
    }

    async fn sleep(&self, until: Time, generation: u64) -> Input {
        let mut members = self.manager.members.table().changes();
        let wait = self.custody.wait(until);
        tokio::select! {
            biased;
            () = self.manager.journal.wait(&wait, generation) => {}
            // The host that it waits for may be back.
            _ = members.changed() => {}
        }
        Input::Wake
    }

    /// Says whether the lock was taken before the request's wait was over.
    async fn lock(&self, request: LockRequest, generation: u64, guard: &mut Option<StepLock>) -> bool {
        let LockRequest { lock, lease, rank, wait } = request;
        let locks = &self.manager.locks;
        let mut give_up = pin!(self.manager.journal.wait(&wait, generation));
        if let Some(lapses) = lease {
            while let Err(why) = Box::pin(self.manager.recover_leases(self.run())).await {
                warn!(run = %self.run().id, "it cannot be given the lock `{}` yet: {why}", lock.name);
                if timeout(PAUSE_AFTER_FAULT, &mut give_up).await.is_ok() {
                    return false;
                }
            }
            return locks.lease(Lease { run: self.run().id, lock, lapses }, rank, give_up).await;
        }
        tokio::select! {
            biased;
            taken = locks.lock_step(&lock, self.run().id, rank) => *guard = Some(taken),
            () = give_up => return false,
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
            self.manager.telemetry.note_step(run, place);
            let why = record.error.as_ref().map(|error| format!(": {}", printable(error))).unwrap_or_default();
            info!(run = %run.id, worklet = %run.plan.name, "step {} {}{why}", record.step, record.outcome);
        }
        *logged = run.trail.len();
    }
}
