//! Runs a worklet on real nodes and in the real sandbox, with scripted adapters, events and approvals.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use anyhow::{Context as _, Result, anyhow, bail};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;
use wvm_adapters::daemon::tuples::Tuple;
use wvm_fleet::{Enrolment, MemberFlags, clock};
use wvm_jacket::TUPLE;
use wvm_node::{Node, Telemetry};
use wvm_sandbox::Sandbox;
use wvm_store::MemoryDisk;
use wvm_testfleet::{Discovery, Equipment, Identities, Scenario, Scheduler, TestFleet, TooLong};
use wvm_types::{Digest, Effect, Event, Name, RunId, Signed, Time};
use wvm_worklet::{Decision, Mandate, Report, Run, Verifier};

use crate::{
    Uploads, Worklet,
    script::{Cue, Script},
    scripted::{CompiledGuests, ScriptedMachine, Transcript},
};

/// Enough for some weeks of a condition that is looked at twice a second.
const TURNS: u64 = 2_000_000;

pub struct Rehearsal {
    pub report: Report,
    pub events: Vec<Value>,
    /// Calls that had no answer, and answers that had no call.
    pub surprises: Vec<String>,
}

/// All that a rehearsal needs before its clock is started.
struct Setup {
    script: Arc<Script>,
    identities: Identities,
    start: Time,
    origin: Name,
    run: RunId,
    charter: Signed,
    uploads: Uploads,
    guests: Arc<CompiledGuests>,
}

struct ScriptedFleet {
    setup: Setup,
    fleet: Arc<TestFleet>,
    verifier: Verifier,
    ending: Arc<Ending>,
}

/// Is told when a host has the final report of the run.
struct Ending {
    run: RunId,
    has_come: Notify,
}

impl Telemetry for Ending {
    fn note_update(&self, run: &Run) {
        if run.id == self.run && run.verdict().is_some() {
            self.has_come.notify_one();
        }
    }
}

pub async fn rehearse(worklet: &Worklet, script: Arc<Script>, sandbox: &Sandbox) -> Result<Rehearsal> {
    let mut modules = BTreeMap::new();
    for digest in worklet.uploads.keys() {
        modules.insert(*digest, sandbox.module(*digest, &worklet.uploads).await);
    }
    let transcript = Arc::<Mutex<Transcript>>::default();
    let start = script.start.unwrap_or_else(clock::now);
    let identities = Identities::new(start)?;
    let first_up = script.hosts.keys().find(|host| !script.down.contains(host));
    let origin = script.origin.as_ref().or(first_up).context("every host is down")?.clone();
    let run = Digest::of(b"test").into();
    let author = identities.enrol(&Enrolment::operator("test".parse().map_err(anyhow::Error::msg)?, []))?;
    let mandate = Mandate::Once { id: run, origin: origin.clone(), dry_run: false };
    let setup = Setup {
        script: script.clone(),
        charter: author.sign(&worklet.charter(script.params.clone(), start, mandate)),
        uploads: worklet.uploads.clone(),
        guests: Arc::new(CompiledGuests { modules, transcript: transcript.clone() }),
        identities,
        start,
        origin,
        run,
    };
    // The fleet has a runtime of its own, whose clock jumps.
    let played =
        tokio::task::spawn_blocking(|| Scheduler::run(None, TURNS, |scheduler| play(setup, scheduler))).await?;
    let report = match played {
        Err(why) if why.is::<TooLong>() => bail!(
            "the run is still waiting after {TURNS} turns: give the step a `wait`, or the worklet a shorter `expires`"
        ),
        played => played??,
    };
    let transcript = std::mem::take(&mut *transcript.lock());
    Ok(Rehearsal { report, surprises: transcript.surprises(&script), events: transcript.emitted })
}

async fn play(setup: Setup, scheduler: Arc<Scheduler>) -> Result<Report> {
    let scripted = ScriptedFleet::new(setup, scheduler)?;
    let ScriptedFleet { setup: Setup { origin, charter, run, .. }, fleet, ending, .. } = &*scripted;
    fleet.start(origin).await?;
    let runs = fleet.node(origin).context("the origin has not started")?.runs().clone();
    runs.clone().launch(charter.clone()).await?;
    loop {
        ending.has_come.notified().await;
        // A host that keeps the run's lock hears of its end before its origin does.
        if let Some(report) = runs.known(*run)?.map(|found| found.report(false)).filter(|it| it.ended.is_some()) {
            return Ok(report);
        }
    }
}

impl ScriptedFleet {
    fn new(setup: Setup, scheduler: Arc<Scheduler>) -> Result<Arc<Self>> {
        let Setup { script, identities, .. } = &setup;
        let enrol =
            |(name, labels): (&Name, &_)| identities.enrol(&Enrolment::host(name.clone(), Clone::clone(labels)));
        let signers = script.hosts.iter().map(enrol).collect::<Result<Vec<_>>>()?;
        Ok(Arc::new_cyclic(|scenario: &Weak<Self>| {
            let trust = setup.identities.trust().clone();
            let mut fleet = TestFleet::new(scheduler, scenario.clone(), trust.clone(), setup.start, Discovery::Fixed);
            for signer in signers {
                let name = &signer.identity.name;
                let interest = setup.script.interest.get(name).map(|names| names.to_vec().into()).unwrap_or_default();
                let is_alive = !setup.script.down.contains(name);
                fleet.add_host(signer, MemberFlags { interest, ..MemberFlags::default() }, is_alive);
            }
            for (digest, bytes) in &setup.uploads {
                fleet.stock(*digest, bytes);
            }
            let ending = Arc::new(Ending { run: setup.run, has_come: Notify::new() });
            Self { fleet: Arc::new(fleet), verifier: Verifier::new(trust), ending, setup }
        }))
    }

    /// Raises the script's event at this place. An event of a store is a write to that store.
    async fn raise(&self, node: &Node, place: usize) -> Result<()> {
        let Cue { kind, data, after, .. } = &self.setup.script.event[place];
        let Some(store) = kind.strip_prefix(TUPLE) else {
            let time = self.setup.start + *after;
            let event = Event::new(kind, "/test".into(), place.to_string(), time, node.name().clone(), data.clone());
            return node.events().ingest(vec![event]).await;
        };
        let key = data["key"].as_str().map_or_else(|| place.to_string(), str::to_owned);
        let tuple = Tuple { value: data["value"].clone(), expires: None };
        let store = store.parse().map_err(|why| anyhow!("{kind} names no store: {why}"))?;
        node.tuple_stores()
            .perform(&store, Effect::Change, Box::new(move |store, _| store.set(&key, Some(tuple))))
            .await
    }

    /// The scripted reply to a run that waits for approval, from as many people as that takes.
    fn decisions(&self, run: &Run) -> Result<Vec<Signed>> {
        let reply = run.due_step().and_then(|step| self.setup.script.approval.get(step));
        let Some((asked, reply)) = run.awaited_approval().zip(reply) else { return Ok(Vec::new()) };
        let decision = Decision {
            run: run.id,
            point: run.point(),
            approve: reply.denies.is_none(),
            input: reply.input.clone(),
            reason: reply.denies.clone(),
            at: self.fleet.now(),
        };
        let sign = |number: usize| {
            let name = format!("person-{number}").parse().map_err(anyhow::Error::msg)?;
            Ok(self.setup.identities.enrol(&Enrolment::operator(name, [asked.role.clone()]))?.sign(&decision))
        };
        (1..=asked.quorum()).map(sign).collect()
    }
}

impl Scenario for ScriptedFleet {
    fn equip(&self, host: &Name) -> Equipment {
        let Setup { script, guests, .. } = &self.setup;
        let machine =
            ScriptedMachine { host: host.clone(), script: script.clone(), transcript: guests.transcript.clone() };
        Equipment { machine: Arc::new(machine), guests: guests.clone(), telemetry: self.ending.clone() }
    }

    /// A host starts when the run first needs it, and is then given the events that it would have had by now.
    fn on_start(self: Arc<Self>, node: Arc<Node>) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let cues = self.setup.script.event.iter().enumerate();
            let its = cues.filter(|(_, cue)| cue.host.as_ref().is_none_or(|host| host == node.name()));
            let mut due: Vec<(Time, usize)> = its.map(|(place, cue)| (self.setup.start + cue.after, place)).collect();
            due.sort();
            let later = due.split_off(due.partition_point(|(time, _)| *time <= self.fleet.now()));
            for (_, place) in due {
                self.raise(&node, place).await?;
            }
            self.clone().fleet.scheduler().spawn(async move {
                for (time, place) in later {
                    node.env().sleep_until(time).await;
                    if let Err(why) = self.raise(&node, place).await {
                        self.setup
                            .guests
                            .transcript
                            .lock()
                            .note(format!("event {} was not raised: {why:#}", place + 1));
                    }
                }
            });
            Ok(())
        })
    }

    fn check_reach(&self, to: &Name) -> Result<(), String> {
        if self.setup.script.down.contains(to) { Err("it is down, or not under [hosts]".into()) } else { Ok(()) }
    }

    fn on_commit(self: Arc<Self>, host: &Name, disk: &MemoryDisk, custodies: Vec<String>) {
        let Some(node) = self.fleet.node(host).filter(|_| !self.setup.script.approval.is_empty()) else { return };
        for key in custodies {
            let stored = disk.read(|journal| journal.custody(&key)).ok().flatten().and_then(Result::ok);
            let run = stored.and_then(|stored| self.verifier.open_envelope(stored.envelope).ok());
            for decision in run.iter().flat_map(|run| self.decisions(run)).flatten() {
                // It is refused if the run has moved on, or has had it before.
                node.env().spawn("a decision", node.runs().clone().decide(decision, false));
            }
        }
    }
}
