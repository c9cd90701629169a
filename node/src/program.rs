//! Runs a program's route function against a trail: to check the steps that the trail has, and to learn the next one.
//!
//! The function is the junction [`ROUTE`] of the program's own module. It has one call, [`STEP`], which asks for a step
//! and returns once that has ended. While the trail has the step, the call returns at once.

use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use wvm_sandbox::{Ending, Host, Input, Logs};
use wvm_types::{Digest, Fault, Time, limits, text::clip};
use wvm_worklet::{ProgramInput, ProgramTurn, Replayed, Run, Unproven};

use crate::Guest;

pub const ROUTE: &str = "(route)";
pub const STEP: &str = "program.step";

/// A route function that is suspended in a call of [`STEP`], or has ended.
pub struct Replay {
    function: BoxFuture<'static, Ending>,
    requests: mpsc::Receiver<Request>,
    /// What it has logged since it was last told how a step ended.
    logs: Logs,
    /// What it last said. There is nothing while it computes.
    said: Option<ProgramTurn>,
    reply: Option<oneshot::Sender<Value>>,
    /// How many of its steps it has been told the end of.
    turn: usize,
    /// The length and the digest of the trail that it has been told of.
    length: usize,
    head: Digest,
}

enum Request {
    Step {
        instruction: Value,
        reply: oneshot::Sender<Value>,
    },
    /// It has tried what only a junction may do.
    Forbidden(String),
}

/// All that a route function can reach.
struct Seal {
    requests: mpsc::Sender<Request>,
    now: Time,
}

impl Seal {
    /// The function is never answered, so it cannot catch the refusal and go on.
    async fn forbid<T>(&self, what: String) -> T {
        let _ = self.requests.send(Request::Forbidden(what)).await;
        std::future::pending().await
    }
}

impl Host for Seal {
    fn begin(&mut self) {}

    fn call<'a>(&'a mut self, capability: &'a str, instruction: Value) -> BoxFuture<'a, Result<Value, Fault>> {
        Box::pin(async move {
            if capability != STEP {
                return self.forbid(format!("called `{}`", clip(capability, 80))).await;
            }
            let (reply, answer) = oneshot::channel();
            let _ = self.requests.send(Request::Step { instruction, reply }).await;
            answer.await.map_err(|_| Fault::Failed("it was stopped".into()))
        })
    }

    fn emit<'a>(&'a mut self, _: &'a str, _: Value) -> BoxFuture<'a, Result<(), Fault>> {
        Box::pin(self.forbid("raised an event".into()))
    }

    fn now(&self) -> Time {
        self.now
    }
}

impl Replay {
    /// The route function of a run, at its beginning. `load` compiles its module.
    pub async fn start<F>(run: &Run, fuel: u64, load: impl FnOnce(Digest) -> F) -> Result<Self, Unproven>
    where
        F: Future<Output = Result<Box<dyn Guest>, String>>,
    {
        let ProgramInput { module, params, context, now } = run.program_input().map_err(Unproven::NoModule)?;
        let guest = load(module).await.map_err(Unproven::NoModule)?;
        let (sender, requests) = mpsc::channel(1);
        let logs = Logs::default();
        let its_logs = logs.clone();
        let function = Box::pin(async move {
            let input = Input {
                junction: ROUTE,
                args: &params,
                state: &json!({}),
                context: &context,
                memory_bytes: limits::ROUTE_MEMORY_BYTES,
                fuel: Some(fuel),
            };
            guest.run(input, &mut Seal { requests: sender, now }, &its_logs).await
        });
        Ok(Self { function, requests, logs, said: None, reply: None, turn: 0, length: 0, head: run.head_after(0) })
    }

    /// Whether all that it has been told is in this run's trail too, and it is not past the entry number `until`.
    pub fn fits(&self, run: &Run, until: Option<usize>) -> bool {
        let is_past = until.is_some_and(|until| self.turn > until);
        !is_past && self.length <= run.trail.len() && run.head_after(self.length) == self.head
    }

    /// Whether it waits for a step, so that keeping it may spare a replay from the beginning.
    pub fn is_suspended(&self) -> bool {
        self.reply.is_some()
    }

    /// Runs the function as far as the trail goes, or to its entry number `until`, and gives what it says there. At the end
    /// of the trail that is the next step, if one is due.
    pub async fn follow(&mut self, run: &Run, until: Option<usize>) -> Result<Replayed, Unproven> {
        loop {
            let said = match &self.said {
                Some(said) => said.clone(),
                None => self.compute().await,
            };
            if self.turn == run.program_turns() {
                return Ok(Replayed { turn: said, logs: self.logs.take() });
            }
            run.check_program_turn(self.turn, &said).map_err(Unproven::Forged)?;
            let end = run.end_of_program_turn(self.turn).filter(|_| until.is_none_or(|until| self.turn < until));
            let Some(length) = end else { return Ok(Replayed { turn: said, logs: Vec::new() }) };
            let Some(reply) = self.reply.take() else {
                return Err(Unproven::Forged("the trail goes on after the program has ended".into()));
            };
            self.logs.take();
            let _ = reply.send(run.program_answer(self.turn));
            self.said = None;
            self.turn += 1;
            self.length = length;
            self.head = run.head_after(length);
        }
    }

    async fn compute(&mut self) -> ProgramTurn {
        let said = tokio::select! {
            biased;
            ending = &mut self.function => match ending {
                Ending::Succeeded { output, .. } => ProgramTurn::Returned(output),
                Ending::Failed { error, output } => ProgramTurn::Failed { error, keeps_changes: output["undo"] == false },
            },
            Some(request) = self.requests.recv() => match request {
                Request::Step { instruction, reply } => {
                    self.reply = Some(reply);
                    ProgramTurn::Asked(instruction)
                }
                Request::Forbidden(what) => {
                    let error = format!("the route function {what}, which only a junction may do");
                    ProgramTurn::Failed { error, keeps_changes: false }
                }
            },
        };
        self.said.insert(said).clone()
    }
}
