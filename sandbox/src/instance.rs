//! One run of one junction, in a fresh instance on a thread of its own.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
    task::JoinHandle,
};
use wasmtime::{Engine, Store, Trap, UpdateDeadline};
use wvm_types::{Fault, Time, limits};

use crate::{
    Logs, Module, Sandbox,
    guest::{Exchange, Guest, Junctions, Request, exports::wvm::junction::guest},
};

/// How long a guest may compute before [`Module::run_in_step`] lets the clock move, by as much.
const STEP: Duration = Duration::from_secs(1);
/// How often a blocked thread looks whether its guest has something to say.
const LOOK_EVERY: Duration = Duration::from_micros(50);

/// What a junction's imports lead to.
pub trait Host: Send {
    /// The junction has had its turn, and starts now.
    fn begin(&mut self);

    fn call<'a>(&'a mut self, capability: &'a str, args: Value) -> BoxFuture<'a, Result<Value, Fault>>;

    fn emit<'a>(&'a mut self, kind: &'a str, data: Value) -> BoxFuture<'a, Result<(), Fault>>;

    fn now(&self) -> Time;
}

pub struct Input<'a> {
    pub junction: &'a str,
    pub args: &'a Value,
    pub state: &'a Value,
    pub context: &'a Value,
    pub memory_bytes: usize,
    /// What a route function may burn. With this the guest cannot sleep, and its random numbers follow from `context`.
    pub fuel: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub enum Ending {
    /// `state` is nothing if it was left alone.
    Succeeded { output: Value, state: Option<Value> },
    /// It returned an error, panicked, trapped or broke a limit.
    Failed { error: String, output: Value },
}

impl Sandbox {
    /// Runs a junction once fewer than the limit are running. Dropping the future stops it, even in a loop that calls nothing.
    pub async fn run(&self, module: Arc<Module>, input: Input<'_>, host: &mut dyn Host, logs: &Logs) -> Ending {
        if input.fuel.is_some() {
            return module.run_on_fuel(input, host, logs).await;
        }
        let slot = self.slots.clone().acquire_owned().await.expect("the semaphore is never closed");
        host.begin();
        let engine = module.linked.engine().clone();
        let (work, requests) = prepare(module, &input, logs);
        let thread = tokio::task::spawn_blocking(move || {
            // The slot is given back only when the guest has really ended.
            let _slot = slot;
            work()
        });
        let mut running = Running { engine, thread: Some(thread) };
        // Declared after `running`, so that it is closed before the guest is interrupted to look at it.
        let mut requests = requests;
        while let Some((request, reply)) = requests.recv().await {
            let _ = reply.send(answer(request, host).await);
        }
        let thread = running.thread.take().expect("it is taken only here and when dropped");
        thread.await.unwrap_or_else(|error| failure(format!("the sandbox failed: {error}")))
    }
}

impl Module {
    /// Runs a route function. It is suspended for most of its life, so it takes no slot and no thread of the runtime's.
    /// Once the future is dropped it ends at its next call, or when its fuel is gone.
    async fn run_on_fuel(self: Arc<Self>, input: Input<'_>, host: &mut dyn Host, logs: &Logs) -> Ending {
        host.begin();
        let (work, mut requests) = prepare(self, &input, logs);
        let (sender, ending) = oneshot::channel();
        if let Err(why) = std::thread::Builder::new().name("route".into()).spawn(move || sender.send(work())) {
            return failure(format!("the sandbox failed: {why}"));
        }
        while let Some((request, reply)) = requests.recv().await {
            let _ = reply.send(answer(request, host).await);
        }
        ending.await.unwrap_or_else(|_| failure("the sandbox failed".into()))
    }

    /// Runs a junction under a clock that jumps. The caller's thread is blocked while the guest computes, so nothing else
    /// happens meanwhile, and a test goes the same way each time.
    pub async fn run_in_step(self: Arc<Self>, input: Input<'_>, host: &mut dyn Host, logs: &Logs) -> Ending {
        host.begin();
        let engine = self.linked.engine().clone();
        let (work, requests) = prepare(self, &input, logs);
        let mut running = RunningInStep { engine, thread: Some(std::thread::spawn(work)) };
        // Declared after `running`, for the same reason as in `Sandbox::run`.
        let mut requests = requests;
        let mut since = Instant::now();
        loop {
            match requests.try_recv() {
                Ok((request, reply)) => drop(reply.send(answer(request, host).await)),
                Err(mpsc::error::TryRecvError::Disconnected) => break,
                Err(_) if since.elapsed() >= STEP => tokio::time::sleep(STEP).await,
                Err(_) => {
                    std::thread::sleep(LOOK_EVERY);
                    continue;
                }
            }
            since = Instant::now();
        }
        let thread = running.thread.take().expect("it is taken only here and when dropped");
        thread.join().unwrap_or_else(|_| failure("the sandbox failed".into()))
    }
}

/// The work of a guest's thread, and the requests that it will make.
fn prepare(
    module: Arc<Module>,
    input: &Input<'_>,
    logs: &Logs,
) -> (impl FnOnce() -> Ending + use<>, mpsc::Receiver<Exchange>) {
    let (sender, requests) = mpsc::channel(1);
    let guest = Guest::new(sender, logs.clone(), input);
    let input = guest::Input {
        junction: input.junction.to_owned(),
        args: input.args.to_string(),
        state: input.state.to_string(),
        context: input.context.to_string(),
    };
    (move || enter(&module, guest, &input).unwrap_or_else(failure), requests)
}

fn failure(error: String) -> Ending {
    Ending::Failed { error, output: Value::Null }
}

struct RunningInStep {
    engine: Engine,
    thread: Option<std::thread::JoinHandle<Ending>>,
}

impl Drop for RunningInStep {
    fn drop(&mut self) {
        while self.thread.as_ref().is_some_and(|thread| !thread.is_finished()) {
            self.engine.increment_epoch();
            std::thread::sleep(LOOK_EVERY);
        }
    }
}

struct Running {
    engine: Engine,
    thread: Option<JoinHandle<Ending>>,
}

impl Drop for Running {
    /// Nothing ticks while junctions behave. One tick could come before the guest has set its deadline, hence the loop.
    fn drop(&mut self) {
        let (Some(thread), Ok(runtime)) = (self.thread.take(), Handle::try_current()) else { return };
        let engine = self.engine.clone();
        engine.increment_epoch();
        runtime.spawn(async move {
            while !thread.is_finished() {
                tokio::time::sleep(Duration::from_millis(5)).await;
                engine.increment_epoch();
            }
        });
    }
}

async fn answer(request: Request, host: &mut dyn Host) -> Result<String, Fault> {
    match request {
        Request::Call { capability, args } => {
            let args = parse("the call's arguments", &args, limits::CALL_BYTES).map_err(Fault::Failed)?;
            Ok(host.call(&capability, args).await?.to_string())
        }
        Request::Emit { kind, data } => {
            let data = parse("the event's data", &data, limits::EVENT_BYTES).map_err(Fault::Failed)?;
            host.emit(&kind, data).await.map(|()| String::new())
        }
        Request::Sleep { milliseconds } => {
            tokio::time::sleep(Duration::from_millis(milliseconds).min(limits::LONGEST_SPAN.duration())).await;
            Ok(String::new())
        }
        Request::Now => Ok(host.now().as_millis().to_string()),
    }
}

fn call_guest(
    module: &Module,
    store: &mut Store<Guest>,
    input: &guest::Input,
) -> wasmtime::Result<Result<guest::Success, guest::Failure>> {
    store.data().check_wanted()?;
    store.set_fuel(store.data().fuel.unwrap_or(u64::MAX))?;
    let Some(script) = &module.script else {
        return module.linked.instantiate(&mut *store)?.wvm_junction_guest().call_run(store, input);
    };
    let instance = module.linked.instance_pre().instantiate(&mut *store)?;
    instance.get_typed_func::<(&[u8],), ()>(&mut *store, "load")?.call(&mut *store, (&script.code,))?;
    Junctions::new(&mut *store, &instance)?.wvm_junction_guest().call_run(store, input)
}

fn enter(module: &Module, guest: Guest, input: &guest::Input) -> Result<Ending, String> {
    let subject = if guest.fuel.is_some() { "the route function" } else { "the junction" };
    let mut store = Store::new(module.linked.engine(), guest);
    store.limiter(|guest| guest);
    store.set_hostcall_fuel(4 * limits::CALL_BYTES);
    store.set_epoch_deadline(1);
    store.epoch_deadline_callback(|store| store.data().check_wanted().map(|()| UpdateDeadline::Continue(1)));
    let result = call_guest(module, &mut store, input);
    store.data_mut().flush_output();
    let output = |json: &str| parse(&format!("{subject}'s output"), json, limits::OUTPUT_BYTES);
    match result {
        Ok(Ok(success)) => {
            let state = success.state.map(|state| parse("the state", &state, limits::STATE_BYTES)).transpose()?;
            if state.as_ref().is_some_and(|state| !state.is_object()) {
                return Err("the junction left a state that is not an object".into());
            }
            Ok(Ending::Succeeded { output: output(&success.output)?, state })
        }
        Ok(Err(failure)) => Ok(Ending::Failed {
            error: wvm_types::text::clip(&failure.message, limits::ERROR_BYTES),
            output: output(&failure.output).unwrap_or_default(),
        }),
        Err(error) => Err(match (store.data_mut().panic.take(), error.downcast_ref::<Trap>()) {
            (Some(panic), _) => format!("{subject} {panic}"),
            (None, Some(Trap::OutOfFuel)) => {
                format!("{subject} ran out of fuel: it loops for ever, or does work that belongs in a junction")
            }
            (None, Some(trap)) => format!("{subject} trapped: {}", trap.to_string().trim_start_matches("wasm trap: ")),
            (None, None) => format!("{subject} was halted: {}", error.root_cause()),
        }),
    }
}

fn parse(what: &str, json: &str, limit: usize) -> Result<Value, String> {
    limits::check_size(what, json.len(), limit)?;
    let value = serde_json::from_str(json).map_err(|error| format!("{what} cannot be read as JSON: {error}"))?;
    limits::check_json(what, &value, limit).map(|()| value)
}
