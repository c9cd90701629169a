//! The host's side of the contract, on the guest's thread. Whatever needs the host is passed to the task that runs it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use wasmtime::{ResourceLimiter, Result, Trap, bail, format_err};
use wvm_types::{Fault, limits, text::clip};

use crate::{Input, wasi::Wasi};

wasmtime::component::bindgen!({ path: "../wit", world: "junctions", imports: { default: trappable } });

use wvm::junction::host;

pub(crate) enum Request {
    Call { capability: String, args: String },
    Emit { kind: String, data: String },
    Sleep { milliseconds: u64 },
    Now,
}

pub(crate) type Exchange = (Request, oneshot::Sender<Result<String, Fault>>);

/// What a junction has logged. It can be read after the junction was stopped.
#[derive(Clone, Default)]
pub struct Logs(Arc<Mutex<Lines>>);

#[derive(Default)]
struct Lines {
    kept: Vec<String>,
    bytes: usize,
    dropped: u64,
}

impl Logs {
    pub(crate) fn add(&self, line: &str) {
        let mut lines = self.0.lock();
        if lines.bytes >= limits::LOG_BYTES {
            lines.dropped += 1;
            return;
        }
        let line = clip(line, limits::LOG_BYTES - lines.bytes);
        lines.bytes += line.len() + 1;
        lines.kept.push(line);
    }

    pub fn take(&self) -> Vec<String> {
        let Lines { mut kept, dropped, .. } = std::mem::take(&mut *self.0.lock());
        if dropped > 0 {
            kept.push(format!("… {dropped} more lines, over the limit of {}", limits::size(limits::LOG_BYTES)));
        }
        kept
    }
}

pub(crate) struct Guest {
    requests: mpsc::Sender<Exchange>,
    pub logs: Logs,
    pub wasi: Wasi,
    /// What it may burn, if it is a route function.
    pub fuel: Option<u64>,
    /// What a route function has had the host do, in bytes, and what its clock says.
    host_work: usize,
    stopped_clock: Option<i64>,
    pub panic: Option<String>,
    memory_limit: usize,
    memory_bytes: usize,
    table_elements: usize,
    calls: usize,
    events: usize,
}

impl Guest {
    pub fn new(requests: mpsc::Sender<Exchange>, logs: Logs, input: &Input<'_>) -> Self {
        Self {
            requests,
            logs,
            wasi: if input.fuel.is_some() {
                Wasi::seeded(input.context.to_string().as_bytes())
            } else {
                Wasi::default()
            },
            fuel: input.fuel,
            host_work: 0,
            stopped_clock: None,
            panic: None,
            memory_limit: input.memory_bytes,
            memory_bytes: 0,
            table_elements: 0,
            calls: 0,
            events: 0,
        }
    }

    /// Fails once nobody waits for the junction any more.
    pub fn check_wanted(&self) -> Result<()> {
        if self.requests.is_closed() {
            bail!("it was stopped");
        }
        Ok(())
    }

    /// Bounds what a route function has the host do, which fuel does not count. A junction has its timeout for that.
    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        self.host_work = self.host_work.saturating_add(bytes).saturating_add(limits::ROUTE_CALL_BYTES);
        if self.fuel.is_some() && self.host_work > limits::ROUTE_HOST_BYTES {
            return Err(Trap::OutOfFuel.into());
        }
        Ok(())
    }

    fn ask(&self, request: Request) -> Result<Result<String, host::Fault>> {
        let (reply, answer) = oneshot::channel();
        // If this fails the reply is dropped with it, which the next line reports.
        let _ = self.requests.blocking_send((request, reply));
        let answer = answer.blocking_recv().map_err(|_| format_err!("it was stopped"))?;
        Ok(answer.map_err(|fault| {
            let kind = match fault {
                Fault::Denied(_) => host::FaultKind::Denied,
                Fault::Failed(_) => host::FaultKind::Failed,
                Fault::Timeout(_) => host::FaultKind::Timeout,
            };
            host::Fault { kind, message: fault.to_string() }
        }))
    }
}

fn count(counter: &mut usize, limit: usize, what: &str) -> Result<()> {
    *counter += 1;
    if *counter > limit {
        bail!("it went over the limit of {limit} {what}");
    }
    Ok(())
}

impl host::Host for Guest {
    fn call(&mut self, capability: String, args: String) -> Result<Result<String, host::Fault>> {
        count(&mut self.calls, limits::CALLS, "adapter calls")?;
        self.ask(Request::Call { capability, args })
    }

    fn emit(&mut self, kind: String, data: String) -> Result<Result<(), host::Fault>> {
        count(&mut self.events, limits::EVENTS_EMITTED, "events")?;
        Ok(self.ask(Request::Emit { kind, data })?.map(drop))
    }

    fn log(&mut self, line: String) -> Result<()> {
        self.charge(line.len())?;
        self.logs.add(&line);
        Ok(())
    }

    fn sleep(&mut self, milliseconds: u64) -> Result<()> {
        if self.fuel.is_some() {
            bail!("it cannot sleep: give the next junction a `delay`");
        }
        self.ask(Request::Sleep { milliseconds }).map(drop)
    }

    fn now(&mut self) -> Result<i64> {
        self.charge(0)?;
        if let Some(now) = self.stopped_clock {
            return Ok(now);
        }
        let now = self.ask(Request::Now)?.unwrap_or_default().parse()?;
        self.stopped_clock = self.fuel.and(Some(now));
        Ok(now)
    }

    fn panicking(&mut self, message: String) -> Result<()> {
        self.charge(message.len())?;
        self.panic = Some(clip(&message, limits::ERROR_BYTES));
        Ok(())
    }
}

/// A component may have several memories and tables, so the limits are on their sums.
impl ResourceLimiter for Guest {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.memory_bytes = self.memory_bytes.saturating_add(desired - current);
        if self.memory_bytes > self.memory_limit {
            let limit = limits::size(self.memory_limit);
            let setting = if self.fuel.is_none() { " (`limits.junction_memory` in the host's file)" } else { "" };
            bail!("it went over the memory limit of {limit}{setting}");
        }
        Ok(true)
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.table_elements = self.table_elements.saturating_add(desired - current);
        if self.table_elements > limits::TABLE_ELEMENTS {
            bail!("it went over the limit of {} table elements", limits::TABLE_ELEMENTS);
        }
        Ok(true)
    }

    fn instances(&self) -> usize {
        64
    }

    fn tables(&self) -> usize {
        16
    }

    fn memories(&self) -> usize {
        4
    }
}
