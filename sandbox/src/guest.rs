//! The host's side of the contract, on the guest's thread. Whatever needs the host is passed to the task that runs it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use wasmtime::{ResourceLimiter, Result, bail, format_err};
use wvm_types::{Fault, limits, text::clip};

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
    fn add(&self, line: &str) {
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
    logs: Logs,
    pub panic: Option<String>,
    memory_limit: usize,
    memory_bytes: usize,
    table_elements: usize,
    calls: usize,
    events: usize,
}

impl Guest {
    pub fn new(requests: mpsc::Sender<Exchange>, logs: Logs, memory_limit: usize) -> Self {
        Self { requests, logs, panic: None, memory_limit, memory_bytes: 0, table_elements: 0, calls: 0, events: 0 }
    }

    /// Fails once nobody waits for the junction any more.
    pub fn check_wanted(&self) -> Result<()> {
        if self.requests.is_closed() {
            bail!("it was stopped");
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
        self.logs.add(&line);
        Ok(())
    }

    fn sleep(&mut self, milliseconds: u64) -> Result<()> {
        self.ask(Request::Sleep { milliseconds }).map(drop)
    }

    fn now(&mut self) -> Result<i64> {
        Ok(self.ask(Request::Now)?.unwrap_or_default().parse()?)
    }

    fn panicking(&mut self, message: String) -> Result<()> {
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
            bail!("it went over the memory limit of {limit} (`limits.junction_memory` in the host's file)");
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
