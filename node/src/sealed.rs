//! Custom operators and the processors of schemas: junctions that are given events and a state, and can reach nothing else.

use serde_json::Value;
use wvm_adapters::Prepared;
use wvm_gauges::Task;
use wvm_jacket::Scope;
use wvm_schemas::Call;
use wvm_types::{Capability, Digest, Fault, Identity, Time, limits};
use wvm_worklet::{Modules, custody::Job};

use crate::{
    Guest,
    attempt::{Surroundings, attempt},
};

/// A junction's output, and its state if that was changed.
type Ended = Result<(Value, Option<Value>), String>;

/// The host on which a sealed junction runs, at one moment.
pub struct Sealed<'a> {
    pub host: &'a Identity,
    pub now: Time,
    pub memory_bytes: usize,
}

fn sealed<T>() -> Result<T, Fault> {
    Err(Fault::Denied("this junction only has its events and its state, and gives its events as its output".into()))
}

impl Surroundings for Sealed<'_> {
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
        self.now
    }
}

impl Sealed<'_> {
    /// Runs a stream's custom operator. `load` compiles one of the gauge's `modules`.
    pub async fn operate<F: Future<Output = Result<Box<dyn Guest>, String>>>(
        self,
        Task { gauge, stream, events, state, .. }: Task,
        modules: &Modules,
        load: impl FnOnce(Digest) -> F,
    ) -> Ended {
        let stream = &gauge.streams[stream];
        let action = stream.action().ok_or("the stream has no junction")?;
        let mut args = action.arguments(&Scope::at(self.now), &[])?;
        args["events"] = events.into();
        let module = *modules.get(&action.junction.module).ok_or("the gauge lacks the module")?;
        let context = Job::context(&gauge.name, stream.id.as_str(), 1, self.host, false);
        let job = Job::new((module, action.junction.name.clone()), (args, state), context, limits::OPERATOR_TIMEOUT);
        self.run(&job, load(module)).await
    }

    /// Runs a bundle's processor.
    pub async fn process<F: Future<Output = Result<Box<dyn Guest>, String>>>(
        self,
        Call { bundle, module, junction, args, state }: Call,
        load: impl FnOnce(Digest) -> F,
    ) -> Ended {
        let context = Job::context(&bundle, &junction, 1, self.host, false);
        let job = Job::new((module, junction), (args, state), context, limits::PROCESSOR_TIMEOUT);
        self.run(&job, load(module)).await
    }

    async fn run(mut self, job: &Job, guest: impl Future<Output = Result<Box<dyn Guest>, String>>) -> Ended {
        let ended = attempt(guest, self.memory_bytes, job, &mut self, std::future::pending()).await;
        ended.result.map(|success| (success.output, success.state)).map_err(|failure| failure.error)
    }
}
