//! The one task that owns the graph. It does what it is sent, commits all that came of it, and only then answers.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use tokio::sync::{mpsc, watch};
use tracing::{error, warn};
use wvm_gauges::{Audience, Graph, Host as _, Nature, Placed, Row, Signal, Source, Tap, Task};
use wvm_types::{ClockStep, Event, Name, Span, Time};

use super::{EngineParts, Work, hub_copies::PartsToCopy, pending::Pending, probe::RunningProbe};
use crate::{Bug, PAUSE_AFTER_FAULT, deployments::Deployed, incidents::Hubbed, sealed::Sealed};

/// How many waiting pieces of work share one commit.
const BATCHES: usize = 64;
/// How long the samples in a window may wait for a commit, while nothing comes of them. Every commit has all that waits, so after
/// a crash a gauge is as it would be had its daemon stopped that much sooner.
const WINDOW_LAG: Span = Span::minutes(2);

pub struct Engine {
    pub graph: Graph,
    pub host: Pending,
    /// The gauges that run on this host, each with one of these for each probe.
    pub running: BTreeMap<Name, (Arc<Deployed>, Vec<RunningProbe>)>,
    /// Each with the time that it lapses.
    pub taps: BTreeMap<String, (Tap, Time)>,
    pub placed: Vec<Placed>,
    found: Vec<Vec<(Name, Name)>>,
    /// The hosts that were stranded when the outbox was last looked through.
    pub given_up: Vec<Name>,
    /// Since when each sender's events have waited for a gauge, by `Env::steady`.
    pub stalls: BTreeMap<Name, Time>,
    /// The sum of the clock's steps that the graph's times allow for, in memory and as they were last committed.
    clock_steps: ClockStep,
    committed_clock_steps: ClockStep,
    /// When the changes of windows must be committed, if there are any. It is a time of `Env::steady`.
    pub save_windows_at: Option<Time>,
}

impl Engine {
    /// `clock_steps` is the sum of the clock's steps that the journal has.
    pub async fn serve(parts: Arc<EngineParts>, mut queue: mpsc::Receiver<Work>, clock_steps: ClockStep) {
        let mut engine = Engine::new(&parts, clock_steps);
        let mut members = parts.members.changes();
        let mut clock_steps = parts.env.clock().steps();
        let mut works = Vec::new();
        if !parts.deployments.by_name().is_empty() {
            Box::pin(parts.gossip.await_the_fleet()).await;
            Box::pin(parts.host_records.catch_up()).await;
            engine.reconcile();
        }
        parts.incidents.set_hubbed(engine.hubbed());
        let mut stalls = parts.gossip.stalls.count();
        let (parts_to_copy, wanted) = watch::channel(PartsToCopy::new());
        parts.env.spawn_service("copying hubs", parts.clone().keep_copying_hubs(wanted));
        loop {
            let lapses = engine.taps.values().map(|(_, lapses)| *lapses);
            let save_at = engine.save_windows_at.map(|steady| steady + engine.clock_steps);
            let due = engine.graph.due().into_iter().chain(lapses).chain(save_at).min();
            tokio::select! {
                biased;
                _ = members.changed() => engine.follow_hubs(),
                _ = clock_steps.changed() => {}
                _ = queue.recv_many(&mut works, BATCHES) => {}
                () = parts.env.sleep_until(due.unwrap_or_default()), if due.is_some() => {}
            }
            // Another host may have fired for this one's keys while it was paused.
            if std::mem::replace(&mut stalls, parts.gossip.stalls.count()) != stalls && !engine.placed.is_empty() {
                Box::pin(parts.host_records.catch_up()).await;
            }
            let mut replies = Vec::new();
            for work in works.drain(..) {
                engine.read_clock();
                engine.graph.wake(&mut engine.host);
                replies.push(work(&mut engine));
                tokio::task::consume_budget().await;
            }
            if parts.env.has(Bug::AcknowledgeEventsFirst) {
                replies.drain(..).for_each(|reply| reply(Ok(())));
            }
            let outcome = engine.commit().await.map_err(|why| format!("{why:#}"));
            for reply in replies {
                reply(outcome.clone());
            }
            if let Err(why) = outcome {
                error!("{why}");
                // Senders try again at once, and each failure costs reading the whole graph back.
                tokio::time::sleep(PAUSE_AFTER_FAULT).await;
                engine.graph.reset();
                (engine.committed_clock_steps - engine.clock_steps)
                    .shift(engine.taps.values_mut().map(|(_, lapses)| lapses));
                engine.clock_steps = engine.committed_clock_steps;
                engine.rebuild_as_stored();
            }
            engine.switch_probes();
            parts.incidents.set_hubbed(engine.hubbed());
            let to_copy = engine.parts_to_copy();
            parts_to_copy.send_if_modified(|known| std::mem::replace(known, to_copy) != *known);
            for task in engine.graph.tasks() {
                parts.env.spawn("a custom operator", parts.clone().run_operator(task));
            }
        }
    }

    fn new(parts: &Arc<EngineParts>, clock_steps: ClockStep) -> Self {
        Self {
            graph: Graph::new(parts.name.clone()),
            host: Pending::new(parts.clone()),
            running: BTreeMap::new(),
            taps: BTreeMap::new(),
            placed: Vec::new(),
            found: Vec::new(),
            given_up: Vec::new(),
            stalls: BTreeMap::new(),
            committed_clock_steps: clock_steps,
            clock_steps,
            save_windows_at: None,
        }
    }

    /// Sets the time of the next piece of work, and first moves the graph's times if the clock has been set.
    fn read_clock(&mut self) {
        self.host.clock = self.host.parts.env.clock().read();
        let step = self.host.clock.steps - self.clock_steps;
        if step != ClockStep::NONE {
            self.graph.follow_clock(step);
            step.shift(self.taps.values_mut().map(|(_, lapses)| lapses));
            self.clock_steps = self.host.clock.steps;
        }
    }

    /// Stores an event from outside any gauge and has the graph see it, but for the gauges that leave it to other hosts.
    pub fn take(&mut self, event: Event, elsewhere: &[Name]) -> Result<Option<Signal>> {
        let (is_new, signal) = (self.host.store(&event)?, Signal::arisen(event));
        // An alert that is sent again says that the trouble goes on.
        let signal = (is_new || signal.nature == Nature::Alert).then_some(signal);
        if let Some(signal) = &signal {
            self.graph.take(signal.clone(), Audience::AllBut(elsewhere), &mut self.host);
        }
        Ok(signal)
    }

    async fn commit(&mut self) -> Result<()> {
        self.read_clock();
        let now = self.host.now();
        let taps = self.taps.len();
        self.taps.retain(|_, (_, lapses)| now < *lapses);
        if self.taps.len() < taps {
            self.rebuild();
        }
        self.graph.wake(&mut self.host);
        let mut outcome = Ok(());
        while let Some(event) = self.host.raised.pop_front() {
            outcome = outcome.and(self.take(event, &[]).map(drop));
            tokio::task::consume_budget().await;
        }
        self.collect_rows();
        let fresh = Pending::new(self.host.parts.clone());
        let mut pending = std::mem::replace(&mut self.host, fresh);
        outcome?;
        let recorded = std::mem::take(&mut pending.recorded);
        pending.commit().await?;
        self.host.recorded = recorded;
        self.committed_clock_steps = self.clock_steps;
        Ok(())
    }

    /// Takes the graph's changes for the next commit, unless only windows have any and those may wait.
    fn collect_rows(&mut self) {
        let now = self.host.parts.env.steady();
        self.host.rows.extend(self.graph.pressing_changes());
        let may_wait = !self.host.has_writes()
            && self.clock_steps == self.committed_clock_steps
            && self.save_windows_at.is_none_or(|due| now < due);
        if may_wait {
            self.save_windows_at = self.save_windows_at.or_else(|| self.graph.has_changes().then(|| now + WINDOW_LAG));
        } else {
            self.host.rows.extend(self.graph.changes());
            self.save_windows_at = None;
        }
    }

    pub fn rebuild(&mut self) {
        self.read_clock();
        self.rebuild_as_stored();
    }

    /// Rebuilds the graph without following the clock first, so that the next reading also moves the rows read back here.
    fn rebuild_as_stored(&mut self) {
        // A node that goes may have changes that were promised a commit. A part that its gauge has dropped must stay deleted.
        let parts = BTreeMap::from_iter(self.placed.iter().map(|it| (&it.gauge.name, it.gauge.parts())));
        let is_deployed = |row: &Row| parts.get(&row.gauge).is_some_and(|parts| parts.contains(&row.part));
        self.host.rows.extend(self.graph.changes().into_iter().filter(is_deployed));
        let (known, taps): (_, Vec<Tap>) =
            (self.graph.problems.clone(), self.taps.values().map(|(tap, _)| tap.clone()).collect());
        self.host.clock = self.host.parts.env.clock().read();
        self.found = self.find_all();
        self.graph.rebuild(&self.placed, &taps, &mut self.host);
        self.graph.problems.iter().filter(|it| !known.contains(it)).for_each(|(_, why)| warn!("{why}"));
    }

    /// Starts and stops gauges until those that match this host are running.
    pub fn reconcile(&mut self) {
        let parts = self.host.parts.clone();
        parts.names.refresh();
        parts.names.review_exports();
        let me = parts.settings.get().signer.identity.clone();
        let mut wanted = parts.deployments.by_name().clone();
        wanted.retain(|_, it| it.gauge.as_ref().is_some_and(|gauge| gauge.on.matches(&me)));
        self.running.retain(|name, (running, _)| wanted.get(name).is_some_and(|wanted| Arc::ptr_eq(wanted, running)));
        for (name, deployed) in wanted {
            self.running.entry(name).or_insert_with(|| (deployed.clone(), RunningProbe::start_all(&parts, &deployed)));
        }
        self.placed = parts.place_gauges();
        self.rebuild();
        self.readdress();
        self.switch_probes();
    }

    /// What this host has of the sources that are names.
    fn find_all(&self) -> Vec<Vec<(Name, Name)>> {
        let sources = self
            .placed
            .iter()
            .flat_map(|it| it.gauge.sources())
            .chain(self.taps.values().flat_map(|(tap, _)| &tap.from));
        sources
            .filter_map(|source| if let Source::Named(query) = source { Some(self.host.find(query)) } else { None })
            .collect()
    }

    pub fn follow_names(&mut self) {
        if self.find_all() != self.found {
            self.rebuild();
        }
    }

    fn follow_hubs(&mut self) {
        let placed = self.host.parts.place_gauges();
        if !placed.iter().map(|it| (&it.hub, &it.hosts)).eq(self.placed.iter().map(|it| (&it.hub, &it.hosts))) {
            self.placed = placed;
            self.rebuild();
            self.readdress();
        } else if self.stranded() != self.given_up {
            self.readdress();
        }
    }

    fn hubbed(&self) -> Hubbed {
        let hubbed = self.placed.iter().filter(|it| it.hub.as_ref() == Some(&self.host.parts.name));
        hubbed.filter(|it| it.gauge.reads_lifecycle()).map(|it| (it.gauge.name.clone(), it.issued)).collect()
    }

    fn parts_to_copy(&self) -> PartsToCopy {
        let hubbed = self.placed.iter().filter(|it| it.hub.as_ref() == Some(&self.host.parts.name));
        let parts = hubbed.map(|it| (it.gauge.name.clone(), self.graph.parts_to_copy(&it.gauge.name)));
        parts.filter(|(_, parts)| !parts.is_empty()).collect()
    }

    /// Tells each probe until when it is on.
    fn switch_probes(&self) {
        let (parts, mut focus) = (&self.host.parts, None);
        let switches = parts.deployments.switches();
        for (name, (deployed, samplings)) in &self.running {
            for (probe, sampling) in deployed.gauge.iter().flat_map(|gauge| &gauge.probes).zip(samplings) {
                let told = switches
                    .iter()
                    .rev()
                    .filter(|it| it.is_for((name, &probe.id), &parts.name))
                    .find_map(|it| it.active);
                sampling.keep_on(match told.unwrap_or(probe.is_active) {
                    true => Time::from_millis(i64::MAX),
                    false if probe.is_active => Time::default(),
                    false => focus
                        .get_or_insert_with(|| self.graph.focus())
                        .get(&(name.clone(), probe.id.clone()))
                        .copied()
                        .unwrap_or_default(),
                });
            }
        }
    }
}

impl EngineParts {
    /// Every gauge, with its hub: the elected of the hosts that are up, or if none is, of all.
    fn place_gauges(&self) -> Vec<Placed> {
        let me = self.settings.get().signer.identity.clone();
        let place = |it: &Arc<Deployed>| {
            let gauge = it.gauge.clone()?;
            let mut candidates: Vec<_> = gauge.hub.iter().flat_map(|hub| self.members.matching(hub)).collect();
            // A host of release 0.1 refuses such a gauge.
            candidates.retain(|it| it.flags.incarnation.is_some() || !gauge.reads_lifecycle());
            let elect = |only_up: bool| {
                let able = wvm_fleet::prefer_listening(candidates.iter().filter(|it| it.alive || !only_up).collect());
                gauge.elect(able.into_iter().map(|it| &it.identity.name))
            };
            let hub = elect(true).or_else(|| elect(false)).cloned();
            let hosts = if hub.as_ref() == Some(&self.name) { self.members.matching(&gauge.on) } else { Vec::new() };
            let (signer, issued, hosts) =
                (it.signer.clone(), it.deployment.issued, hosts.iter().map(|it| it.identity.name.clone()).collect());
            Some(Placed { runs_here: gauge.on.matches(&me), gauge, signer, issued, hub, hosts })
        };
        self.deployments.by_name().values().filter_map(place).collect()
    }

    async fn run_operator(self: Arc<Self>, task: Task) {
        let ticket = task.ticket;
        let settings = self.settings.get();
        let modules =
            self.deployments.get(&task.gauge.name).map(|it| it.deployment.modules.clone()).unwrap_or_default();
        let sealed = Sealed {
            host: &settings.signer.identity,
            now: self.env.now(),
            memory_bytes: settings.limits.junction_bytes(),
        };
        let result = sealed.operate(task, &modules, |digest| self.modules.load(digest, &[])).await;
        // If the commit fails, the operator is recalled as it was and runs again.
        drop(self.graph.act(move |engine| engine.graph.finish(ticket, result, &mut engine.host)).await);
    }
}
