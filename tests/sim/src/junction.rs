//! What stands in for the sandbox and the adapters. A junction does as its arguments say and takes its time, and an
//! adapter tells the ledger what it changed.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::time::sleep;
use wvm_adapters::{Answer, Caller, Interruption, Prepared, Store};
use wvm_node::{Guest, Guests, Machine, Telemetry, program::ROUTE};
use wvm_sandbox::{Ending, Host, Input, Logs, ModuleSource};
use wvm_testfleet::current_task;
use wvm_types::{Capability, Digest, Effect, Fault, Identity, Name};
use wvm_worklet::{
    Run,
    custody::{Custody, Job},
};

use crate::{
    cast::START,
    ledger::{Change, Check, End},
    sim::Sim,
};

/// How often a change fails, unless its junction's arguments say.
const FAILS: f64 = 0.06;

/// What the checkers need to know of a junction that is about to run.
pub struct Attempt {
    pub run: Run,
    pub round: u32,
    pub needs: Vec<Capability>,
    pub is_undo: bool,
    pub is_dry: bool,
}

impl Attempt {
    pub fn of(custody: &Custody, job: &Job) -> Self {
        Self {
            run: custody.run().clone(),
            round: custody.phase().rounds().0,
            needs: job.needs.clone(),
            is_undo: job.junction == "undo",
            is_dry: job.dry_run,
        }
    }
}

#[derive(Clone)]
pub struct SimulatedMachine {
    pub sim: Weak<Sim>,
    pub host: usize,
}

/// Calls a function when it is dropped, as it is in a crash.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl SimulatedMachine {
    fn sim(&self) -> Arc<Sim> {
        self.sim.upgrade().expect("no host outlives the simulation")
    }
}

impl Sim {
    fn attempt(&self) -> Arc<Attempt> {
        self.attempts.lock()[&current_task()].clone()
    }

    async fn change(self: Arc<Self>, host: usize, attempt: Arc<Attempt>, fails: f64) -> Result<Answer, Fault> {
        self.may_crash(host).await;
        // A command takes a moment to start.
        sleep(Duration::from_millis(self.roll(0..if attempt.is_undo { 300 } else { 3 }))).await;
        let change = Change::of(host, &attempt, self.now());
        tracing::info!("changes: {change:?}");
        let place = {
            let mut ledger = self.ledger.lock();
            ledger.check_breaker(host, &attempt);
            ledger.note_work_under_lock(&attempt.run, self.now());
            ledger.begin_change(change)
        };
        let _unless_ended = OnDrop(|| self.ledger.lock().end_change(place, End::Unknown, self.now()));
        self.may_crash(host).await;
        let most = if self.chance(0.2) { 4000 } else { 100 };
        sleep(Duration::from_millis(self.roll(1..most))).await;
        let has_failed = self.chance(fails);
        // If it has not helped, its `ensure` may call for another attempt.
        let has_helped = !has_failed && self.chance(0.8);
        self.ledger.lock().end_change(place, if has_helped { End::Succeeded } else { End::Failed }, self.now());
        if has_failed { Err(Fault::Failed("it failed".into())) } else { Ok(json!({"has_helped": has_helped}).into()) }
    }

    async fn junction(&self, host: usize, input: Input<'_>, calls: &mut dyn Host) -> Result<Value, Fault> {
        calls.begin();
        let attempt = self.attempt();
        let task = current_task();
        {
            let mut ledger = self.ledger.lock();
            ledger.check_authority(&self.cast.hosts[host].identity, &attempt, calls.now());
            if input.args["forged"] == true {
                ledger.breach(Check::WithinCharter, format!("h{host} ran a step that the program did not ask for"));
            }
            ledger.start_junction(host, task, &attempt.run);
        }
        let _until_it_stops = OnDrop(|| self.ledger.lock().stop_junction(host, task));
        // A quick junction shares the commit of its arrival, and a slow one does not.
        let most = if self.chance(0.5) { 5 } else { 30 };
        sleep(Duration::from_millis(self.roll(0..most))).await;
        let args = input.args;
        let mut answer = Value::Null;
        if args["reads"] != true {
            answer = calls.call(&attempt.needs[0].to_string(), json!({"fails": args["fails"]})).await?;
        }
        if args["edit"].is_object() {
            calls.call("route.edit", args["edit"].clone()).await?;
        }
        if args["moves"] == true {
            calls.call("resident.move", json!({"to": self.name(self.any_host())})).await?;
        }
        Ok(json!({"ok": answer["has_helped"] != false}))
    }
}

impl Telemetry for SimulatedMachine {
    fn note_attempt(&self, custody: &Custody, job: &Job) {
        self.sim().attempts.lock().insert(current_task(), Arc::new(Attempt::of(custody, job)));
    }
}

impl Guests for SimulatedMachine {
    fn is_compiled(&self, _: &Digest) -> bool {
        false
    }

    fn load<'a>(
        self: Arc<Self>,
        digest: Digest,
        source: &'a dyn ModuleSource,
    ) -> BoxFuture<'a, Result<Box<dyn Guest>, String>> {
        Box::pin(async move { source.read(digest).await.map(|_| Box::new(Self::clone(&self)) as Box<dyn Guest>) })
    }
}

impl Guest for SimulatedMachine {
    fn run<'a>(&'a self, input: Input<'a>, host: &'a mut dyn Host, _: &'a Logs) -> BoxFuture<'a, Ending> {
        Box::pin(async move {
            if input.junction == ROUTE {
                return self.sim().route(input.args, host).await;
            }
            let state = json!({"count": input.state["count"].as_u64().unwrap_or(0) + 1});
            match self.sim().junction(self.host, input, host).await {
                Ok(output) => Ending::Succeeded { output, state: Some(state) },
                Err(fault) => Ending::Failed { error: fault.to_string(), output: Value::Null },
            }
        })
    }
}

impl Machine for SimulatedMachine {
    /// `exec.run` makes a change, and any other call is the probe's look at this host's health.
    fn prepare(&self, _: Caller<'_>, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let sim = self.sim();
        let is_change = self.may_change(call);
        let perform: BoxFuture<'static, _> = match is_change {
            true => Box::pin(sim.clone().change(self.host, sim.attempt(), args["fails"].as_f64().unwrap_or(FAILS))),
            false => Box::pin(std::future::ready(Ok(
                json!({"ok": !sim.ledger.lock().unhealthy.contains(&self.host)}).into()
            ))),
        };
        Ok(Prepared {
            effect: if is_change { Effect::Change } else { Effect::Read },
            dry_run_answer: Value::Null,
            interruption: Interruption::Stops,
            has_own_timeout: false,
            perform,
        })
    }

    fn permits(&self, _: &Identity, _: &Capability) -> Result<(), Fault> {
        Ok(())
    }

    fn guard(&self, _: &Identity, _: &str, _: &str) -> Result<(), Fault> {
        Ok(())
    }

    fn may_change(&self, need: &Capability) -> bool {
        need.adapter() == "exec"
    }

    fn stores(&self) -> &BTreeMap<Name, Store> {
        const { &BTreeMap::new() }
    }

    fn facts(&self) -> Value {
        let sim = self.sim();
        let load = (sim.now().since(START).as_millis() / 2000 + 3 * self.host as i64) % 10;
        let me = &sim.cast.hosts[self.host].identity;
        json!({"load1": load as f64, "cpus": 1, "name": me.name, "labels": me.labels})
    }
}
