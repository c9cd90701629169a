//! Custom operators and the processors of schemas: junctions that are given events and a state, and can reach nothing else.

use std::sync::Arc;

use serde_json::Value;
use wvm_adapters::Prepared;
use wvm_gauges::Task;
use wvm_jacket::Scope;
use wvm_node::attempt::{Surroundings, attempt};
use wvm_sandbox::{Module, Sandbox};
use wvm_schemas::Call;
use wvm_types::{Capability, Digest, Fault, Identity, Time, limits};
use wvm_worklet::{Modules, custody::Job};

struct Sealed(Time);

fn sealed<T>() -> Result<T, Fault> {
    Err(Fault::Denied("this junction only has its events and its state, and gives its events as its output".into()))
}

impl Surroundings for Sealed {
    const HAS_ROUTE: bool = false;

    fn prepare(&mut self, _: &Capability, _: Value) -> Result<Prepared, Fault> {
        sealed()
    }

    async fn mark(&mut self, _: &Capability) -> Result<(), Fault> {
        sealed()
    }

    async fn emit(&mut self, _: &str, _: Value) -> Result<(), Fault> {
        sealed()
    }

    fn now(&self) -> Time {
        self.0
    }
}

/// Gives the output, and the state if it was changed. `load` compiles one of the gauge's `modules`.
pub async fn operate<F: Future<Output = Result<Arc<Module>, String>>>(
    Task { gauge, stream, events, state, .. }: Task,
    (me, now): (&Identity, Time),
    sandbox: (&Sandbox, usize),
    (modules, load): (&Modules, impl FnOnce(Digest) -> F),
) -> Result<(Value, Option<Value>), String> {
    let stream = &gauge.streams[stream];
    let action = stream.action().ok_or("the stream has no junction")?;
    let mut args = action.arguments(&Scope::at(now), &[])?;
    args["events"] = events.into();
    let module = *modules.get(&action.junction.module).ok_or("the gauge lacks the module")?;
    let context = Job::context(&gauge.name, stream.id.as_str(), 1, me, false);
    let job = Job::new((module, action.junction.name.clone()), (args, state), context, limits::OPERATOR_TIMEOUT);
    run_sealed(&job, now, sandbox, load(module)).await
}

/// The same for a bundle's processor.
pub async fn process<F: Future<Output = Result<Arc<Module>, String>>>(
    Call { bundle, module, junction, args, state }: Call,
    (me, now): (&Identity, Time),
    sandbox: (&Sandbox, usize),
    load: impl FnOnce(Digest) -> F,
) -> Result<(Value, Option<Value>), String> {
    let context = Job::context(&bundle, &junction, 1, me, false);
    run_sealed(
        &Job::new((module, junction), (args, state), context, limits::PROCESSOR_TIMEOUT),
        now,
        sandbox,
        load(module),
    )
    .await
}

async fn run_sealed(
    job: &Job,
    now: Time,
    sandbox: (&Sandbox, usize),
    module: impl Future<Output = Result<Arc<Module>, String>>,
) -> Result<(Value, Option<Value>), String> {
    let ended = attempt(sandbox, module, job, &mut Sealed(now), std::future::pending()).await;
    ended.result.map(|success| (success.output, success.state)).map_err(|failure| failure.error)
}
