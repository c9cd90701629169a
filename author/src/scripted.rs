//! What stands under the hosts of a rehearsal: adapters that answer from the script, and guests that run in step with a
//! clock that jumps.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{FutureExt as _, future::BoxFuture};
use parking_lot::Mutex;
use serde_json::{Value, json};
use wvm_adapters::{Caller, Interruption, Prepared, Store, catalogue};
use wvm_node::{Guest, Guests, Machine};
use wvm_sandbox::{Ending, Host, Input, Logs, Module, ModuleSource};
use wvm_types::{Capability, Digest, Effect, Fault, Identity, Name, Query, Time};

use crate::script::{Script, mismatch};

/// What the junctions of a rehearsal have done.
#[derive(Default)]
pub struct Transcript {
    /// How often each of the script's answers was used, by its place.
    uses: BTreeMap<usize, u32>,
    noted: Vec<String>,
    pub emitted: Vec<Value>,
}

impl Transcript {
    pub fn note(&mut self, surprise: String) {
        if !self.noted.contains(&surprise) {
            self.noted.push(surprise);
        }
    }

    /// The calls that had no answer, and the answers that had no call.
    pub fn surprises(&self, script: &Script) -> Vec<String> {
        let unused = script.answer.iter().enumerate().filter_map(|(place, answer)| {
            let uses = self.uses.get(&place).copied().unwrap_or_default();
            let is_unused = uses < answer.times.unwrap_or(1);
            is_unused.then(|| format!("answer {} (`{}`) was used {uses} times", place + 1, answer.call))
        });
        self.noted.iter().cloned().chain(unused).collect()
    }
}

/// It grants everything, and has no store.
pub struct ScriptedMachine {
    pub host: Name,
    pub script: Arc<Script>,
    pub transcript: Arc<Mutex<Transcript>>,
}

impl Machine for ScriptedMachine {
    fn prepare(&self, _: Caller<'_>, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let mut transcript = self.transcript.lock();
        let found = self.script.answer.iter().enumerate().find(|(place, answer)| {
            catalogue::allows(answer.call.as_pattern(), call)
                && answer.times.is_none_or(|times| transcript.uses.get(place).copied().unwrap_or_default() < times)
                && answer.host.as_ref().is_none_or(|host| *host == self.host)
                && answer.with.as_ref().is_none_or(|with| mismatch("", with, &args).is_none())
        });
        let Some((place, answer)) = found else {
            let why = format!("no [[answer]] fits `{call}` on {} with {args}", self.host);
            transcript.note(why.clone());
            return Err(Fault::Failed(why));
        };
        *transcript.uses.entry(place).or_default() += 1;
        if let Some(why) = &answer.denies {
            return Err(Fault::Denied(why.clone()));
        }
        let given = answer.gives.clone().unwrap_or(json!({"ok": true}));
        let result = answer.fails.clone().map_or(Ok(given.into()), |why| Err(Fault::Failed(why)));
        Ok(Prepared {
            effect: answer.effect.or(catalogue::effect(call)).unwrap_or(Effect::Change),
            dry_run_answer: Value::Null,
            interruption: Interruption::Stops,
            has_own_timeout: false,
            perform: std::future::ready(result).boxed(),
        })
    }

    fn permits(&self, _: &Identity, _: &Capability) -> Result<(), Fault> {
        Ok(())
    }

    fn guard(&self, _: &Identity, _: &str, _: &str) -> Result<(), Fault> {
        Ok(())
    }

    fn may_change(&self, need: &Capability) -> bool {
        catalogue::effect(need) != Some(Effect::Read)
    }

    fn stores(&self) -> &BTreeMap<Name, Store> {
        const { &BTreeMap::new() }
    }

    fn facts(&self) -> Value {
        let mut facts =
            json!({"load1": 0.0, "load5": 0.0, "load15": 0.0, "memory_used_percent": 0.0, "cpus": 1, "roots": {}});
        // So a step that `reboots` finds that its host has done so, once any of its calls has been answered.
        facts["boot_id"] = json!(self.transcript.lock().uses.values().sum::<u32>().to_string());
        for (name, value) in &self.script.facts {
            facts[name] = value.clone();
        }
        facts["name"] = json!(self.host);
        facts["labels"] = json!(self.script.hosts.get(&self.host));
        facts
    }

    fn locate(&self, query: &Query) -> Option<Result<Vec<Name>, String>> {
        let found = self.script.names.iter().find(|(name, _)| name.parse().as_ref() == Ok(query));
        Some(found.map(|(_, hosts)| hosts.to_vec()).ok_or_else(|| {
            format!("the test does not say where {query} leads: add names = {{ \"{query}\" = \"host-1\" }}")
        }))
    }
}

/// The worklet's modules, which were compiled before the rehearsal's clock was started.
pub struct CompiledGuests {
    pub modules: BTreeMap<Digest, Result<Arc<Module>, String>>,
    pub transcript: Arc<Mutex<Transcript>>,
}

impl Guests for CompiledGuests {
    fn is_compiled(&self, digest: &Digest) -> bool {
        self.modules.contains_key(digest)
    }

    fn load<'a>(
        self: Arc<Self>,
        digest: Digest,
        _: &'a dyn ModuleSource,
    ) -> BoxFuture<'a, Result<Box<dyn Guest>, String>> {
        Box::pin(async move {
            let module = self.modules.get(&digest).ok_or("the module is missing")?.clone()?;
            Ok(Box::new(GuestInStep { module, transcript: self.transcript.clone() }) as Box<dyn Guest>)
        })
    }
}

struct GuestInStep {
    module: Arc<Module>,
    transcript: Arc<Mutex<Transcript>>,
}

impl Guest for GuestInStep {
    fn run<'a>(&'a self, input: Input<'a>, host: &'a mut dyn Host, logs: &'a Logs) -> BoxFuture<'a, Ending> {
        Box::pin(async move {
            let mut host = Recorder { host, transcript: &self.transcript };
            self.module.clone().run_in_step(input, &mut host, logs).await
        })
    }
}

/// Notes the events that a junction has emitted.
struct Recorder<'a> {
    host: &'a mut dyn Host,
    transcript: &'a Mutex<Transcript>,
}

impl Host for Recorder<'_> {
    fn begin(&mut self) {
        self.host.begin();
    }

    fn call<'a>(&'a mut self, capability: &'a str, args: Value) -> BoxFuture<'a, Result<Value, Fault>> {
        self.host.call(capability, args)
    }

    fn emit<'a>(&'a mut self, kind: &'a str, data: Value) -> BoxFuture<'a, Result<(), Fault>> {
        Box::pin(async move {
            let event = json!({"type": kind, "data": data});
            self.host.emit(kind, data).await?;
            self.transcript.lock().emitted.push(event);
            Ok(())
        })
    }

    fn now(&self) -> Time {
        self.host.now()
    }
}
