//! The task of one run: it asks custody what to do, commits, does that, and reports back.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};
use wvm_types::{Outcome, Time, text::printable};
use wvm_worklet::{
    Reason, World as _,
    custody::{Input, LockRequest, Next, Phase, Turn, Wait},
};

use super::{HeldRun, locks::Guard};
use crate::journal::{
    leases::{self, Lease},
    topics,
};

/// How long a run waits in memory before it is parked.
const LINGER: Duration = Duration::from_secs(2);

impl HeldRun {
    /// Moves the run on, now that it is committed.
    pub fn start(self) {
        self.start_with(Input::Wake);
    }

    pub(super) fn start_with(mut self, input: Input) {
        self.handle.reach(self.node.epoch(self.run().id).unwrap_or_default());
        let is_whole = self.run().is_whole();
        if is_whole {
            self.show(self.update());
            self.node.hint_prefetch(self.run());
        }
        self.node.see_to_export(self.run(), self.custody.phase().placement().map_or(0, |placement| placement.moves));
        tokio::spawn(async move {
            let (node, id, origin) = (self.node.clone(), self.run().id, self.run().origin.clone());
            let (handle, epoch, is_resident) =
                (node.active.handle(id), self.run().epoch(), self.run().resident().is_some());
            let mut changing = None;
            let parking = tokio::select! {
                biased;
                // The new epoch goes back to a resident as the old one would have.
                () = handle.outgrown(epoch), if !is_resident => {
                    warn!(run = %id, "dropped this copy of the run, since an operator has resolved it");
                    None
                }
                parking = self.drive(input, &mut changing) => parking,
                never = node.send_progress(&origin, id), if is_whole && origin != node.name => match never {},
            };
            match parking {
                Some((wait, seen)) => Box::pin(self.park(wait, seen)).await,
                None => self.release().await,
            }
        });
    }

    /// Ends when the run is to be released, or else parked with this wait and this position of the topic records.
    async fn drive(&mut self, mut input: Input, changing: &mut super::step::Changing) -> Option<(Wait, i64)> {
        if self.is_restored && !Box::pin(self.await_word()).await {
            return None;
        }
        let (node, mut link, mut lock) = (self.node.clone(), None, None);
        let (mut logged, mut park_at) = (self.run().trail.len(), None);
        loop {
            let is_idle = park_at.is_some_and(|time| Instant::now() >= time);
            let seen = is_idle.then(|| node.journal.look(topics::position).unwrap_or_default());
            let (generation, world) = (node.notifier.generation(), node.certified_world().await);
            let was_joining = matches!(self.custody.phase(), Phase::Joining { .. });
            let Turn { commit, next } = self.custody.handle(input, &world);
            if let Next::Wait(wait) = &next {
                self.retry_forever(|| Box::pin(node.await_endings(&wait.topics))).await;
            }
            if commit {
                self.commit(None).await;
            }
            self.log_from(&mut logged, was_joining);
            if !matches!(next, Next::Claim(_) | Next::Post(_) | Next::Release) {
                *changing = None;
            }
            if !self.custody.holds_lock() {
                lock = None;
            }
            park_at =
                matches!(next, Next::Wait(_) if lock.is_none()).then(|| park_at.unwrap_or(Instant::now() + LINGER));
            input = match next {
                Next::Wait(wait) => {
                    match (park_at, seen) {
                        (Some(_), Some(seen)) if wait.until.since(world.now()).duration() > LINGER => {
                            return Some((wait, seen));
                        }
                        (Some(time), None) => drop(timeout_at(time, node.listen(&wait, generation)).await),
                        _ => node.listen(&wait, generation).await,
                    }
                    tokio::task::consume_budget().await;
                    Input::Wake
                }
                Next::Sleep(until) if until <= world.now() => (Input::Wake, tokio::task::consume_budget().await).0,
                Next::Sleep(until) => self.sleep(until, generation).await,
                Next::Lock(request) => Input::Locked(self.lock(request, generation, &mut lock).await),
                Next::Fork(runs) => (Input::Wake, Box::pin(self.fork(runs)).await).0,
                Next::Survey(hosts) => Input::Surveyed(Box::pin(node.survey(hosts)).await),
                Next::Post(topic_record) => {
                    (Input::Wake, self.retry_forever(|| node.post(topic_record.clone())).await).0
                }
                Next::Recall(hosts) => (Input::Wake, Box::pin(self.recall(hosts)).await).0,
                Next::Claim(visit) => Input::Claimed(self.commit(Some(visit)).await),
                Next::Run(job) => Input::Ended(Box::pin(self.work(&job, generation, changing)).await),
                Next::Connect(host) => match node.live_link(&host).await {
                    Ok(made) => (Input::Connected, link = Some(made)).0,
                    Err(error) => Input::NotSent(error.to_string()),
                },
                Next::Send(_) if self.run().resident().is_some() => Box::pin(self.send_resident(link.take())).await,
                Next::Send(host) => self.deliver(&host, link.take()).await,
                Next::Report(host) => Box::pin(self.report(&host)).await,
                Next::Release => return None,
            };
            if matches!(&input, Input::Refused(refusal) if refusal.reason == Reason::Superseded && self.run().resident().is_none())
            {
                self.retry_forever(|| node.supersede(self.run().id, self.run().epoch() + 1)).await;
                return std::future::pending().await;
            }
        }
    }

    async fn sleep(&self, until: Time, generation: u64) -> Input {
        let (mut members, wait) = (self.node.members.changes(), self.custody.wait(until));
        tokio::select! {
            () = self.node.listen(&wait, generation) => {}
            // The host that it waits for may be back.
            _ = members.changed() => {}
        }
        Input::Wake
    }

    async fn lock(&self, request: LockRequest, generation: u64, guard: &mut Option<Guard>) -> bool {
        let (node, run, LockRequest { lock, lease, rank, wait }) = (&self.node, self.run(), request);
        // A run, its clones and its residents can be at work on one host together, and each needs a slot of a step's lock.
        let run = if lease.is_some() { run.id } else { crate::protocol::new_run_id() };
        tokio::select! {
            biased;
            () = node.locks.acquire(&lock, (run, rank), lease) => {}
            () = node.listen(&wait, generation) => return false,
        }
        match lease.map(|lapses| Lease { run, lock: lock.clone(), lapses }) {
            Some(lease) => {
                let save = |lease: Lease| node.journal.write(move |db| leases::save(db, &lease));
                self.retry_forever(|| save(lease.clone())).await;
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
