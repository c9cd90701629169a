//! The one task that owns the rules' memory. Events, what rules made of them and the runs they launch share a commit.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::Arc,
};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;
use tracing::{error, info, warn};
use wvm_fleet::clock;
use wvm_gauges::{Dispatcher, Memory, Nature, Origin, Rule};
use wvm_types::{Event, Name, RunId, Span, Time, text::printable};
use wvm_worklet::{Cause, mail};

use super::{
    Deployed,
    deployed::rule_part,
    probe::{self, Readings},
};
use crate::{
    daemon::{Node, runs::Held},
    journal::{
        events,
        gauges::{self, StateRow},
        mail::stir,
        runs,
    },
    protocol::GaugeOnHost,
};

/// How many waiting batches share one commit.
const BATCHES: usize = 64;
const PAUSE_AFTER_FAULT: Span = Span::seconds(1);

pub struct Batch {
    /// The gauge whose probe gave these. Without one they are stored, and every gauge sees them.
    pub gauge: Option<Name>,
    pub events: Vec<(Event, Origin, Nature)>,
    /// The probe's state, if that changed.
    pub state: Option<StateRow>,
}

pub enum Message {
    Events(Batch, oneshot::Sender<Result<(), String>>),
    Reconcile(oneshot::Sender<()>),
    Status(oneshot::Sender<BTreeMap<Name, GaugeOnHost>>),
    Samples(Option<String>, oneshot::Sender<Vec<Event>>),
}

pub struct Inbox(pub(super) mpsc::Receiver<Message>);

/// A gauge that runs on this host.
struct Running {
    deployed: Arc<Deployed>,
    /// One for each rule, and one for each probe.
    memories: Vec<Memory>,
    probes: Vec<(Arc<Mutex<Readings>>, AbortOnDropHandle<()>)>,
}

/// What has been decided and not yet committed.
#[derive(Default)]
struct Pending {
    /// Events that rules have yet to see.
    unseen: VecDeque<(Option<Name>, (Event, Origin, Nature))>,
    events: Vec<Event>,
    identities: HashSet<String>,
    rows: Vec<StateRow>,
    runs: Vec<Held>,
    replies: Vec<oneshot::Sender<Result<(), String>>>,
}

struct Engine {
    node: Arc<Node>,
    running: BTreeMap<Name, Running>,
    pending: Pending,
}

impl Inbox {
    pub async fn serve(mut self, node: Arc<Node>) {
        let mut engine = Engine { node, running: BTreeMap::new(), pending: Pending::default() };
        let (mut messages, mut not_before) = (Vec::new(), Time::default());
        engine.reconcile();
        loop {
            let due = engine.running.values().flat_map(|it| &it.memories).filter_map(Memory::due).min();
            tokio::select! {
                _ = self.0.recv_many(&mut messages, BATCHES) => {}
                () = clock::sleep_until(due.unwrap_or_default().max(not_before)), if due.is_some() => {}
            }
            let mut questions = Vec::new();
            for message in messages.drain(..) {
                match message {
                    Message::Events(batch, reply) => {
                        engine
                            .pending
                            .unseen
                            .extend(batch.events.into_iter().map(|event| (batch.gauge.clone(), event)));
                        engine.pending.rows.extend(batch.state);
                        engine.pending.replies.push(reply);
                    }
                    other => questions.push(other),
                }
            }
            let outcome = engine.judge_and_commit().await.map_err(|why| format!("{why:#}"));
            if let Err(why) = &outcome {
                error!("{why}");
                engine.running.values_mut().for_each(|it| it.memories = recall(&engine.node, &it.deployed));
                not_before = clock::now() + PAUSE_AFTER_FAULT;
            }
            std::mem::take(&mut engine.pending).replies.into_iter().for_each(|reply| drop(reply.send(outcome.clone())));
            questions.into_iter().for_each(|question| engine.answer(question));
        }
    }
}

impl Engine {
    async fn judge_and_commit(&mut self) -> Result<()> {
        while let Some((gauge, (event, origin, nature))) = self.pending.unseen.pop_front() {
            if gauge.is_none() {
                let identity = events::identity(&event);
                let is_new = !self.node.journal.look(|db| events::has(db, &identity))?
                    && self.pending.identities.insert(identity);
                self.pending.events.extend(is_new.then(|| event.clone()));
                // An alert that is sent again says that the trouble goes on.
                if !is_new && nature != Nature::Alert {
                    continue;
                }
            }
            let value = event.to_value();
            self.each_rule(gauge.as_ref(), |rule, memory, host| {
                if rule.from == origin {
                    rule.observe(memory, (&event, &value), nature, host);
                }
            });
            tokio::task::consume_budget().await;
        }
        self.each_rule(None, |rule, memory, host| {
            rule.wake(memory, host);
            let (gauge, changes) = (&host.deployed.deployment.name, memory.changes().into_iter());
            host.pending.rows.extend(changes.map(|(row, json)| StateRow {
                gauge: gauge.clone(),
                part: rule_part(&rule.id),
                row,
                json,
            }));
        });
        if !self.pending.unseen.is_empty() {
            return Box::pin(self.judge_and_commit()).await;
        }
        let (events, rows) = (std::mem::take(&mut self.pending.events), std::mem::take(&mut self.pending.rows));
        let commits: Vec<_> = self.pending.runs.iter().map(Held::first_commit).collect();
        if events.is_empty() && rows.is_empty() {
            return Ok(());
        }
        let topics: HashSet<String> = events.iter().map(|event| mail::event(&event.kind)).collect();
        let (stirred, now) = (topics.clone(), clock::now());
        let write = self.node.journal.write(move |db| {
            events::add(db, &events, now)?;
            stirred.iter().try_for_each(|topic| stir(db, topic, now))?;
            gauges::save_state(db, &rows)?;
            commits.iter().map(|commit| commit.apply(db)).collect::<Result<Vec<bool>>>()
        });
        let taken = write.await?;
        topics.iter().for_each(|topic| self.node.ring(topic));
        self.pending.runs.drain(..).zip(taken).filter(|(_, taken)| *taken).for_each(|(run, _)| run.start());
        Ok(())
    }

    fn each_rule(&mut self, only: Option<&Name>, mut visit: impl FnMut(&Rule, &mut Memory, &mut Launcher<'_>)) {
        for Running { deployed, memories, .. } in
            self.running.iter_mut().filter(|(name, _)| only.is_none_or(|only| only == *name)).map(|(_, it)| it)
        {
            for (rule, memory) in deployed.gauge.iter().flat_map(|gauge| &gauge.rules).zip(memories) {
                visit(
                    rule,
                    memory,
                    &mut Launcher { node: &self.node, deployed, rule, pending: &mut self.pending, now: clock::now() },
                );
            }
        }
    }

    fn answer(&mut self, question: Message) {
        match question {
            Message::Events(..) => {}
            Message::Reconcile(reply) => {
                self.reconcile();
                let _ = reply.send(());
            }
            Message::Status(reply) => {
                drop(
                    reply.send(
                        self.running
                            .iter()
                            .filter_map(|(name, it)| Some((name.clone(), it.status(&self.node.name)?)))
                            .collect(),
                    ),
                );
            }
            Message::Samples(kind, reply) => {
                let probes = self.running.values().flat_map(|it| &it.probes);
                let samples = probes.flat_map(|(readings, _)| readings.lock().samples().collect::<Vec<_>>());
                drop(
                    reply.send(samples.filter(|event| kind.as_ref().is_none_or(|kind| *kind == event.kind)).collect()),
                );
            }
        }
    }

    fn reconcile(&mut self) {
        let me = self.node.settings().credentials.signer.identity.clone();
        let mut wanted = self.node.gauges.deployed.read().clone();
        wanted.retain(|_, it| it.gauge.as_ref().is_some_and(|gauge| gauge.on.matches(&me)));
        self.running.retain(|name, it| wanted.get(name).is_some_and(|wanted| Arc::ptr_eq(wanted, &it.deployed)));
        for (name, deployed) in wanted {
            self.running.entry(name).or_insert_with(|| Running::start(&self.node, deployed));
        }
    }
}

impl Running {
    fn start(node: &Arc<Node>, deployed: Arc<Deployed>) -> Self {
        let start_probe = |index: usize| {
            let readings = Arc::<Mutex<Readings>>::default();
            (
                readings.clone(),
                AbortOnDropHandle::new(tokio::spawn(probe::run(node.clone(), deployed.clone(), index, readings))),
            )
        };
        let probes = (0..deployed.gauge.as_ref().map_or(0, |gauge| gauge.probes.len())).map(start_probe).collect();
        let (warming, modules) = (node.clone(), deployed.modules.clone());
        tokio::spawn(async move { warming.prefetch(&modules, &[]).await });
        Self { memories: recall(node, &deployed), deployed, probes }
    }

    fn status(&self, host: &Name) -> Option<GaugeOnHost> {
        let (gauge, now) = (self.deployed.gauge.as_ref()?, clock::now());
        let probes = gauge
            .probes
            .iter()
            .zip(&self.probes)
            .map(|(probe, (readings, _))| (probe.id.clone(), readings.lock().status.clone()));
        let rules =
            gauge.rules.iter().zip(&self.memories).map(|(rule, memory)| (rule.id.clone(), memory.summary(rule, now)));
        Some(GaugeOnHost { host: host.clone(), probes: probes.collect(), rules: rules.collect() })
    }
}

/// What each rule of a gauge had committed.
fn recall(node: &Node, deployed: &Deployed) -> Vec<Memory> {
    let (gauge, rules) = (&deployed.deployment.name, deployed.gauge.iter().flat_map(|gauge| &gauge.rules));
    let recall = |rule: &Rule| {
        let mut memory = Memory::default();
        let rows = node.journal.look(|db| gauges::load_state(db, gauge, &rule_part(&rule.id)));
        if let Err(why) = rows.and_then(|rows| Ok(rows.iter().try_for_each(|(row, json)| memory.restore(row, json))?)) {
            error!(%gauge, rule = %rule.id, "the rule's cooldowns and budgets cannot be read: {why:#}");
        }
        memory
    };
    rules.map(recall).collect()
}

struct Launcher<'a> {
    node: &'a Arc<Node>,
    deployed: &'a Deployed,
    rule: &'a Rule,
    pending: &'a mut Pending,
    now: Time,
}

impl Dispatcher for Launcher<'_> {
    fn now(&self) -> Time {
        self.now
    }

    fn is_in_flight(&self, run: RunId) -> bool {
        self.pending.runs.iter().any(|held| held.run().id == run)
            || self.node.journal.look(|db| runs::is_in_flight(db, run, self.now)).unwrap_or(true)
    }

    fn launch(&mut self, cause: Cause) -> Result<RunId, String> {
        let template = self.deployed.deployment.templates.get(&self.rule.id).ok_or("the gauge lacks the template")?;
        let key = printable(&cause.key);
        // The launch bears the very time that the budget counts, so other hosts count it alike.
        let run = self.node.verifier.launch(template.clone(), Some(cause), &self.node.world_at(self.now));
        let held = Held::take(self.node, run.map_err(|refusal| refusal.message)?)?;
        let run = held.run().id;
        info!(gauge = %self.deployed.deployment.name, rule = %self.rule.id, %run, "dispatched for {key}");
        self.pending.runs.push(held);
        Ok(run)
    }

    fn announce(&mut self, kind: &str, mut data: Value) {
        let (gauge, rule) = (&self.deployed.deployment.name, &self.rule.id);
        warn!(%gauge, %rule, "{kind}: {}", printable(&data.to_string()));
        (data["gauge"], data["rule"]) = (gauge.as_str().into(), rule.as_str().into());
        let event = self.node.new_event(kind, format!("/gauges/{gauge}/rules/{rule}"), data);
        self.pending.unseen.push_back((None, (event, Origin::Events, Nature::Occurrence)));
    }
}
