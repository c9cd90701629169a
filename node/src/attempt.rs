//! One attempt of a junction: the sandbox on one side, the step's rights and the record of its calls on the other.
//!
//! Steps, probes and sealed junctions all come through here, and differ only in their [`Surroundings`].

use std::time::Duration;

use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::{sync::watch, time::Instant};
use wvm_adapters::{
    Answer, Interruption, Operation, Prepared, catalogue, check_needs,
    daemon::{self, tuples::TupleStorage},
};
use wvm_sandbox::{Ending, Host, Input, Logs};
use wvm_types::{Capability, Effect, Fault, Name, Outcome, Span, Time, limits};
use wvm_worklet::{
    CallResult, Calls, Edit,
    custody::{Attempt, Failure, Job, Success},
    tuples::{Changes, Load, Own},
};

use crate::Guest;

pub trait Surroundings: Send {
    /// Whether the junction is a step on a route, which it may ask to edit.
    const HAS_ROUTE: bool = true;

    /// Checks a call that the step asked for.
    fn prepare(&mut self, call: &Capability, args: Value) -> Result<Prepared, Fault>;

    /// Whether [`Surroundings::confirm`] must be called before each change and each event.
    fn has_witnesses(&self) -> bool {
        false
    }

    /// Ends once a majority of the run's witnesses has accepted this change, or without one an event.
    fn confirm(&mut self, _change: Option<&Capability>) -> impl Future<Output = ()> + Send {
        std::future::ready(())
    }

    /// Called before each call that only reads. It ends once the junction may touch the host.
    fn await_custody(&self) -> impl Future<Output = ()> + Send {
        std::future::ready(())
    }

    /// Called before each change, which is made only if this succeeds.
    fn mark(&mut self, change: &Capability) -> impl Future<Output = Result<(), Fault>> + Send;

    fn emit(&mut self, kind: &str, data: Value) -> impl Future<Output = Result<(), Fault>> + Send;

    /// What reads the pages of a resident's tuples.
    fn pages(&self) -> Load {
        Box::new(|_, _| Ok(None))
    }

    fn now(&self) -> Time;
}

pub fn overran(timeout: Span) -> Failure {
    Failure::new(Outcome::Timeout, format!("it was still running after {timeout}, its `timeout`"))
}

/// Runs a job until it ends, its timeout passes or `halt` says why it must stop.
pub async fn attempt(
    guest: impl Future<Output = Result<Box<dyn Guest>, String>>,
    memory_bytes: usize,
    job: &Job,
    surroundings: &mut impl Surroundings,
    halt: impl Future<Output = Failure>,
) -> Attempt {
    let (deadline, watched_deadline) = watch::channel(None);
    let mut gate = Gate {
        job,
        deadline,
        tuples: Own::new(&job.state, job.pages, surroundings.pages()),
        move_to: None,
        surroundings,
        calls: Calls::default(),
        edits: Vec::new(),
        under_way: None,
        unstoppable: None,
        unsettled: false,
        last_fault: None,
    };
    let logs = Logs::default();
    let run = async {
        let guest = guest.await.map_err(|why| Failure::new(Outcome::Failed, why))?;
        let input = Input {
            junction: &job.junction,
            args: &job.args,
            state: &job.state,
            context: &job.context,
            memory_bytes,
            fuel: None,
        };
        tokio::select! {
            biased;
            ending = guest.run(input, &mut gate, &logs) => Ok(ending),
            () = passed(watched_deadline) => Err(overran(job.timeout)),
        }
    };
    let ending = tokio::select! {
        biased;
        // No junction starts after its deadline, which may have passed during a slow commit.
        failure = halt => Err(failure),
        ending = run => ending,
    };
    if let Some(Unstoppable { change, longest }) = gate.unstoppable.take() {
        // It must not land after its undo.
        let _ = tokio::time::timeout(longest, change).await;
    }
    if let Some((call, effect)) = gate.under_way.take() {
        gate.record(call, Some(effect), CallResult::Unfinished);
    }
    let (mut tuples, now) = (Changes::default(), gate.surroundings.now());
    let result = ending.and_then(|ending| match ending {
        Ending::Succeeded { output, mut state } => {
            tuples = gate.tuples.close(&mut state, now).map_err(|why| Failure::new(Outcome::Failed, why))?;
            Ok(Success { output, state })
        }
        // A guest cannot name its own outcome: that follows from what the host saw.
        Ending::Failed { error, output } => {
            Err(Failure { output, ..Failure::new(gate.last_fault.unwrap_or(Outcome::Failed), error) })
        }
    });
    Attempt {
        result,
        calls: gate.calls,
        logs: logs.take(),
        edits: gate.edits,
        tuples,
        move_to: gate.move_to,
        unsettled: gate.unsettled,
    }
}

/// Returns once the deadline has passed. There is none while the attempt's timeout is paused.
async fn passed(mut deadline: watch::Receiver<Option<Instant>>) {
    loop {
        let until = *deadline.borrow_and_update();
        tokio::select! {
            biased;
            _ = deadline.changed() => {}
            () = tokio::time::sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => return,
        }
    }
}

/// A change under way that dropping would not stop, and how long it may still take.
struct Unstoppable {
    change: BoxFuture<'static, Result<Answer, Fault>>,
    longest: Duration,
}

struct Gate<'a, S> {
    job: &'a Job,
    deadline: watch::Sender<Option<Instant>>,
    surroundings: &'a mut S,
    calls: Calls,
    edits: Vec<Edit>,
    tuples: Own<'a>,
    move_to: Option<Name>,
    under_way: Option<(Capability, Effect)>,
    unstoppable: Option<Unstoppable>,
    unsettled: bool,
    last_fault: Option<Outcome>,
}

impl<S: Surroundings> Gate<'_, S> {
    fn record(&mut self, call: Capability, effect: Option<Effect>, result: CallResult) {
        self.unsettled |= effect == Some(Effect::Change) && result == CallResult::Unfinished;
        self.calls.record(call, effect, result);
    }

    /// Waiting for the witnesses does not count against the attempt's timeout.
    async fn await_witnesses(&mut self, change: Option<&Capability>) {
        if self.surroundings.has_witnesses() {
            let began = Instant::now();
            let deadline = self.deadline.send_replace(None);
            self.surroundings.confirm(change).await;
            self.deadline.send_replace(deadline.map(|deadline| deadline + began.elapsed()));
        }
    }

    async fn answer(&mut self, capability: &str, args: Value) -> Result<Value, Fault> {
        self.last_fault = Some(Outcome::Denied);
        let call: Capability = capability.parse().map_err(Fault::Denied)?;
        let answer = self.perform(&call, args).await;
        let (result, fault) = match &answer {
            Ok(answer) if !answer.settled => (CallResult::Unfinished, None),
            Ok(answer) if answer.value["ok"] == false => (CallResult::Failed, None),
            Ok(_) => (CallResult::Done, None),
            Err(Fault::Denied(_)) => (CallResult::Denied, Some(Outcome::Denied)),
            Err(Fault::Failed(_)) => (CallResult::Failed, None),
            Err(Fault::Timeout(_)) => (CallResult::Unfinished, Some(Outcome::Timeout)),
        };
        self.last_fault = fault;
        let effect = self.under_way.take().map(|(_, effect)| effect);
        if effect.is_some() || answer.is_err() {
            self.record(call, effect, result);
        }
        answer.map(|answer| answer.value)
    }

    async fn perform(&mut self, call: &Capability, args: Value) -> Result<Answer, Fault> {
        let operation = catalogue::operation(call);
        if operation.is_none_or(Operation::takes_a_need) {
            let now = self.surroundings.now();
            check_needs(&self.job.needs, call).map_err(|denial| match catalogue::check(call.as_pattern()) {
                // Asking for a call that no host has would not help.
                Err(why) if operation.is_none() => Fault::Denied(why),
                _ => denial,
            })?;
            self.job.permits.iter().try_for_each(|permit| permit.check(call, &args, now)).map_err(Fault::Denied)?;
        }
        if let Some(operation) = operation.filter(|operation| !operation.takes_a_grant()) {
            return operation.apply(self, call, args).map(Answer::from);
        }
        let Prepared { effect, dry_run_answer, interruption, has_own_timeout, perform } =
            self.surroundings.prepare(call, args)?;
        if effect == Effect::Change && self.job.dry_run {
            self.record(call.clone(), Some(effect), CallResult::Withheld);
            return Ok(dry_run_answer.into());
        }
        if effect == Effect::Change {
            self.await_witnesses(Some(call)).await;
            self.surroundings.mark(call).await?;
        } else {
            self.surroundings.await_custody().await;
        }
        self.under_way = Some((call.clone(), effect));
        let began = Instant::now();
        let paused =
            if has_own_timeout && self.job.is_timeout_default { self.deadline.send_replace(None) } else { None };
        let answer = match (effect, interruption) {
            (Effect::Change, Interruption::Continues(longest)) => {
                (&mut self.unstoppable.insert(Unstoppable { change: perform, longest }).change).await
            }
            _ => perform.await,
        };
        self.unstoppable = None;
        if let Some(deadline) = paused {
            self.deadline.send_replace(Some(deadline + began.elapsed()));
        }
        answer
    }
}

impl<S: Surroundings> daemon::Attempt for Gate<'_, S> {
    fn now(&self) -> Time {
        self.surroundings.now()
    }

    fn tuples(&mut self) -> &mut dyn TupleStorage {
        &mut self.tuples
    }

    fn move_to(&mut self, host: Name) -> Result<(), Fault> {
        if self.job.pages.is_none() && !self.job.dry_run {
            return Err(Fault::Failed("only a resident can move: give the step `drop_off = true`".into()));
        }
        self.move_to = Some(host);
        Ok(())
    }

    fn edit_route(&mut self, edit: Edit) -> Result<(), Fault> {
        if !S::HAS_ROUTE {
            return Err(Fault::Failed("`route.edit` is for the steps of a worklet".into()));
        }
        if self.edits.len() >= limits::EDITS {
            return Err(Fault::Failed(format!("a run takes at most {} edits", limits::EDITS)));
        }
        self.edits.push(edit);
        Ok(())
    }
}

impl<S: Surroundings> Host for Gate<'_, S> {
    fn begin(&mut self) {
        self.deadline.send_replace(Some(Instant::now() + self.job.timeout.duration()));
    }

    fn call<'a>(&'a mut self, capability: &'a str, args: Value) -> BoxFuture<'a, Result<Value, Fault>> {
        Box::pin(self.answer(capability, args))
    }

    fn emit<'a>(&'a mut self, kind: &'a str, data: Value) -> BoxFuture<'a, Result<(), Fault>> {
        Box::pin(async move {
            if self.job.dry_run {
                return Ok(());
            }
            self.await_witnesses(None).await;
            self.surroundings.emit(kind, data).await
        })
    }

    fn now(&self) -> Time {
        self.surroundings.now()
    }
}
