//! A witness asks a subject's custodian, a few times in each `takeover_after`, whether it still has the subject.
//!
//! It is the witness that asks, so a run that is parked needs no task and no timer on its own host.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt as _, future::join_all, stream};
use rand::RngExt as _;
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, warn};
use wvm_protocol::witness::{self, CustodyAnswer, CustodyQuestion};
use wvm_store::{RunUpdate, Write};
use wvm_types::{Name, RunId};
use wvm_worklet::{
    Situation, Stage,
    witness::{Subject, Summary, WitnessRecord},
};

use super::{
    backoff::Backoff,
    voting::{OPEN, Timers, closing},
};
use crate::{
    QUESTION,
    runs::{HeldRun, NotTaken, RunManager},
};

const ASKS_IN_EACH_WAIT: u32 = 3;
const ASK_SELDOM: Duration = Duration::from_secs(10);
/// The least time that a host is given to answer.
const SHORTEST_QUESTION: Duration = Duration::from_secs(1);
/// Each witness waits this much longer than the one before it, so that two seldom ask for promises at once.
const STAGGER: Duration = Duration::from_millis(400);
const CLONES_AT_ONCE: usize = 16;

/// What one round of asking found.
enum Finding {
    Held,
    /// This host knows of a longer trail.
    Later(Name),
    /// The run's last custodian has told all who must hear of its verdict.
    Delivered,
    /// No host has it. These are the hosts that did not answer.
    Unheld(Vec<Name>),
}

/// What a watch remembers from one round to the next.
#[derive(Default)]
pub(super) struct Attempts {
    /// No lower epoch is worth asking for.
    pub least_epoch: i64,
    /// The hosts that have failed to start the resident again.
    pub shunned: Vec<Name>,
    /// Why the latest takeover failed, so that the log says it once.
    problem: Option<String>,
    /// After the latest failure.
    pause: Duration,
    is_listed: bool,
}

impl RunManager {
    /// Goes on watching whatever this host was a witness of when it stopped.
    pub(crate) fn resume_watching(self: &Arc<Self>) -> Result<()> {
        for (id, _) in self.journal.read(|journal| journal.record_times(OPEN, self.env.now(), u32::MAX))? {
            self.start_watching(id.parse().map_err(anyhow::Error::msg)?);
        }
        Ok(())
    }

    pub(super) fn start_watching(self: &Arc<Self>, id: RunId) {
        let mut timers = self.witnessed.timers.lock();
        if self.is_in_fixed_fleet() || timers.contains_key(&id) {
            return;
        }
        timers.insert(id, Timers { confirmed: Instant::now(), promised: None });
        self.env.spawn("watching as a witness", self.clone().keep_watching(id));
    }

    async fn keep_watching(self: Arc<Self>, id: RunId) {
        let mut attempts = Attempts::default();
        let mut backoff = Backoff::default();
        let mut pins = None;
        let mut pause = None;
        loop {
            sleep(pause.unwrap_or_default()).await;
            let turn = self.witnessed.turn(id).await;
            let record = match self.witness_record(id) {
                Ok(Some(record)) if !record.is_closed => record,
                Ok(_) => {
                    self.witnessed.timers.lock().remove(&id);
                    return;
                }
                Err(why) => {
                    error!(run = %id, "{why:#}");
                    pause = Some(crate::PAUSE_AFTER_FAULT);
                    continue;
                }
            };
            drop(turn);

            let extra = backoff.extra_wait(record.next_epoch());
            let usual = (record.summary.takeover_after.duration() / ASKS_IN_EACH_WAIT).min(ASK_SELDOM);
            if pins.is_none() {
                pins = Some(self.keep_modules(&record.summary));
                pause = Some(usual);
                continue;
            }
            pause = match Box::pin(self.look_after(record, extra, &mut attempts)).await {
                Ok(sooner) => Some(sooner.unwrap_or(usual).min(usual)),
                Err(why) => {
                    let problem = why.to_string();
                    if attempts.problem.replace(problem.clone()).as_ref() != Some(&problem) {
                        warn!(run = %id, "as its witness, cannot take it over yet: {problem}");
                    }
                    attempts.pause = (2 * attempts.pause).clamp(usual.min(QUESTION), ASK_SELDOM);
                    Some(attempts.pause.mul_f32(self.env.with_rng(|rng| rng.random_range(0.5..1.5))))
                }
            };
        }
    }

    /// Fetches and pins a subject's modules, since the only host that has them may be the one that is lost.
    fn keep_modules(self: &Arc<Self>, summary: &Summary) -> Vec<wvm_registry::Pin> {
        for digest in summary.modules.iter().copied().filter(|digest| !self.modules.has(digest)) {
            let (modules, likely) = (self.modules.clone(), Vec::from_iter(summary.custodians.iter().rev().cloned()));
            self.env.spawn("fetching a witnessed module", async move { modules.fetch(digest, &likely).await.is_ok() });
        }
        summary.modules.iter().map(|digest| self.modules.pin(*digest)).collect()
    }

    /// One round of watching. It gives the pause before the next, if that is to be shorter than usual.
    /// `extra` is added to each wait before a takeover.
    async fn look_after(
        self: &Arc<Self>,
        record: WitnessRecord,
        extra: Duration,
        attempts: &mut Attempts,
    ) -> Result<Option<Duration>, NotTaken> {
        let summary = &record.summary;
        let place = summary.witnesses.iter().position(|witness| *witness == self.as_witness());
        let is_uncollected = self.is_uncollected(summary)?;
        let Some(place) = place.filter(|_| !is_uncollected) else {
            return self.close(summary, Vec::new()).await.map(|_| Some(Duration::ZERO));
        };
        let silent = match self.ask_custodians(summary).await {
            Finding::Held => {
                self.witnessed.note_confirmed(summary.id);
                *attempts = Attempts::default();
                return Ok(None);
            }
            Finding::Delivered => {
                return self.close(summary, self.keep_report(summary.id)?).await.map(|_| Some(Duration::ZERO));
            }
            Finding::Later(host) if self.catch_up(summary.id, &host).await? => return Ok(Some(STAGGER / 4)),
            Finding::Later(_) => Vec::new(),
            Finding::Unheld(silent) => silent,
        };

        if !std::mem::replace(&mut attempts.is_listed, true) {
            self.list_unheld(summary.id, &silent).await?;
        }
        let time_left = || {
            let Timers { confirmed, promised } = self.witnessed.timers.lock().get(&summary.id).copied()?;
            let due = confirmed + summary.takeover_after.duration() + STAGGER * place as u32;
            let due = promised.map_or(due, |promised| due.max(promised + QUESTION)) + extra;
            Some(due - Instant::now()).filter(|left| !left.is_zero())
        };
        if let Some(left) = time_left() {
            return Ok(Some(left));
        }
        let _place = self.witnessed.takeovers.acquire().await;
        // Much may have happened while it waited for its place.
        if time_left().is_some()
            || self.witness_record(summary.id)?.is_none_or(|it| it.summary.position != summary.position)
        {
            return Ok(None);
        }

        let Some(bytes) = self.witnessed_bytes(summary.id)? else { return Ok(None) };
        let subject = self.verifier.open_subject(&bytes)?;
        match subject {
            Subject::Run(run) => {
                // Its origin may have its report, and this host may have been told of a later epoch.
                for host in [&self.name, &run.origin].into_iter().filter(|host| !silent.contains(host)) {
                    if timeout(SHORTEST_QUESTION, self.fetch_later(summary.id, host))
                        .await
                        .is_ok_and(|it| it.is_ok_and(|it| it))
                    {
                        return Ok(Some(Duration::ZERO));
                    }
                }
                if summary.has_verdict {
                    // It is decided, so it needs no new epoch. Telling its origin and its keepers twice does no harm.
                    let held = HeldRun::take_regardless(self, *run)?;
                    if self.close(summary, held.first_writes()).await? {
                        held.start();
                    }
                    return Ok(Some(Duration::ZERO));
                }
                self.take_run_over(&record, Subject::Run(run), bytes, silent, attempts).await?;
            }
            resident => self.restart_resident(&record, resident, bytes, silent, attempts).await?,
        }
        Ok(None)
    }

    /// The write that keeps the report of a run that has ended, so that the report outlives the run's origin.
    fn keep_report(&self, id: RunId) -> Result<Vec<Write>, NotTaken> {
        let Some(run) = self.witnessed_run(id)? else { return Ok(Vec::new()) };
        let situation =
            Situation { stage: Stage::Arrived, custodian: run.origin.clone(), in_doubt: false, waiting_for: None };
        Ok(vec![Write::SaveUpdate(RunUpdate::of(&run, &situation))])
    }

    /// Whether this is a resident that its run will not go back to, or that has expired.
    fn is_uncollected(&self, summary: &Summary) -> Result<bool> {
        let Some((run, left_at)) = summary.left_by else { return Ok(false) };
        let has_forgotten = |run: WitnessRecord| {
            run.is_closed && !run.summary.witnesses.is_empty()
                || run.summary.position > left_at && !run.summary.residents.contains(&summary.id)
        };
        Ok(self.env.now() > summary.last_moment || self.witness_record(run)?.is_some_and(has_forgotten))
    }

    /// Closes a subject's record together with these writes, unless it has come further since `summary`. Says whether it did.
    pub(super) async fn close(&self, summary: &Summary, mut writes: Vec<Write>) -> Result<bool, NotTaken> {
        let _turn = self.witnessed.turn(summary.id).await;
        let record =
            self.witness_record(summary.id)?.filter(|it| it.summary.position == summary.position && !it.is_closed);
        let Some(record) = record else { return Ok(false) };
        writes.extend(closing(record));
        self.journal.commit_unhurried(writes).await?;
        Ok(true)
    }

    async fn ask_for_custody(&self, host: &Name, summary: &Summary) -> Option<CustodyAnswer> {
        let question = CustodyQuestion {
            run: summary.left_by.map_or(summary.id, |(run, _)| run),
            resident: summary.left_by.map(|_| summary.id),
            epoch: summary.position.epoch,
        };
        if *host == self.name {
            return self.answer_for_custody(question).ok();
        }
        let limit = (summary.takeover_after.duration() / 2).clamp(SHORTEST_QUESTION, QUESTION);
        timeout(limit, self.peers.ask(host, witness::CUSTODY.json(&question), limit)).await.ok()?.ok()
    }

    /// A run is held if its custodian has it and, where it waits for clones, one of those is at work too.
    async fn ask_custodians(&self, summary: &Summary) -> Finding {
        let ask = |host: Name| async move {
            let answer = self.ask_for_custody(&host, summary).await;
            (host, answer)
        };
        let mut silent = Vec::new();
        let mut is_delivered = false;
        let mut awaits_clones = false;
        for (host, answer) in join_all(summary.custodians.iter().cloned().map(ask)).await {
            match answer {
                None => silent.push(host),
                Some(answer) if summary.left_by.is_none() && answer.rank > Some(summary.rank) => {
                    return Finding::Later(host);
                }
                Some(answer) if answer.has_it && (!answer.awaits_clones || answer.has_clone) => return Finding::Held,
                Some(answer) if answer.has_it => awaits_clones = true,
                Some(answer) => is_delivered |= summary.has_verdict && answer.rank == Some(summary.rank),
            }
        }
        if is_delivered {
            return Finding::Delivered;
        }
        let mut clones = stream::iter(summary.clones.clone()).map(ask).buffer_unordered(CLONES_AT_ONCE);
        while let Some((host, answer)) = clones.next().await {
            match answer {
                None if !silent.contains(&host) => silent.push(host),
                Some(answer) if answer.has_clone && awaits_clones => return Finding::Held,
                _ => {}
            }
        }
        Finding::Unheld(silent)
    }

    /// Takes a longer trail from a host, if it has one, and says whether it had.
    async fn fetch_later(self: &Arc<Self>, id: RunId, host: &Name) -> Result<bool, NotTaken> {
        let Some(found) = self.known_to(host, id).await else { return Ok(false) };
        let bytes = found.run.envelope().encode();
        let (manager, host) = (self.clone(), host.clone());
        let learning = async move { manager.learn(&Subject::Run(found.run.into()), &bytes, &host).await };
        self.env.run_apart("learning of a run", learning).await?
    }

    /// A run that moves faster than its witnesses can follow is held all the same.
    async fn catch_up(self: &Arc<Self>, id: RunId, host: &Name) -> Result<bool, NotTaken> {
        let has_moved = self.fetch_later(id, host).await?;
        if has_moved {
            self.witnessed.note_confirmed(id);
        }
        Ok(has_moved)
    }

    /// Lists a run here whose custodian is silent, since no other host that is up may know of it.
    async fn list_unheld(&self, id: RunId, silent: &[Name]) -> Result<(), NotTaken> {
        if let Some(custodian) = silent.first().cloned()
            && let Some(run) = self.witnessed_run(id)?
            && run.verdict().is_none()
        {
            let situation = Situation { stage: Stage::Leaving, custodian, in_doubt: false, waiting_for: None };
            self.journal.commit_unhurried(vec![Write::SaveUpdate(RunUpdate::of(&run, &situation))]).await?;
        }
        Ok(())
    }
}
