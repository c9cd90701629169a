//! The descriptors of adapters and of their operations.
//!
//! A descriptor takes its types of arguments and answer from the function that performs the operation. A function
//! that no descriptor names is dead code, and a change without a dry-run answer does not compile.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{FutureExt as _, TryFutureExt as _};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use wvm_types::{Capability, Effect, Fault, Name, Span};

use crate::{
    Adapters, AdaptersSpec, Caller, Prepared,
    daemon::Attempt,
    failed,
    work::{Answer, Work},
};

/// The name of an operation that stands for all those that a host's file names.
pub(crate) const NAMED_BY_HOST: &str = "*";

pub struct Adapter {
    pub name: &'static str,
    pub resource: Resource,
    pub operations: Vec<Operation>,
    pub(crate) table: Option<Table>,
    /// Whether it acts on the daemon and not on the host. Its answers have no secrets to withhold.
    pub(crate) is_daemons_own: bool,
}

/// What follows the `:` of an adapter's capabilities.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Resource {
    None,
    Name,
    Path,
}

/// The table of a host's file that names an adapter's resources.
#[derive(Clone, Copy)]
pub(crate) struct Table {
    /// Its key under `[adapters]`.
    pub key: &'static str,
    pub names: fn(&AdaptersSpec) -> Vec<&Name>,
}

impl Adapter {
    pub(crate) fn new(name: &'static str, resource: Resource, operations: Vec<Operation>) -> Self {
        Self { name, resource, operations, table: None, is_daemons_own: false }
    }

    pub(crate) fn configured_in(self, key: &'static str, names: fn(&AdaptersSpec) -> Vec<&Name>) -> Self {
        Self { table: Some(Table { key, names }), ..self }
    }

    pub(crate) fn of_the_daemon(self) -> Self {
        Self { is_daemons_own: true, ..self }
    }

    pub fn operation(&self, name: &str) -> Option<&Operation> {
        self.operations.iter().find(|operation| operation.name == name || operation.name == NAMED_BY_HOST)
    }
}

pub struct Operation {
    pub name: &'static str,
    /// The operation of the same adapter whose grant allows this one too.
    pub included_in: Option<&'static str>,
    pub sampling: Sampling,
    /// Whether a probe may call it although it is a change.
    pub is_open_to_probes: bool,
    effect: EffectRule,
    arguments: fn() -> Value,
    answer: fn() -> Value,
    handler: Handler,
}

/// How a probe makes events of an operation's answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sampling {
    /// The answer is one sample.
    Whole,
    /// Each of its `lines` is an occurrence, and its `cursor` is an argument of the next call.
    Lines,
    /// Each of its `series` is a sample.
    Series,
}

enum EffectRule {
    Fixed(Effect),
    /// The host's file says. Where it does not, the call is a change.
    Configured(fn(&AdaptersSpec, &Capability) -> Option<Effect>),
}

type Prepare = dyn Fn(&Call<'_>, Effect, Value) -> Result<Prepared, Fault> + Send + Sync;
type Apply = dyn Fn(&mut dyn Attempt, &Capability, Value) -> Result<Value, Fault> + Send + Sync;

enum Handler {
    /// It takes a need and a grant.
    Host(Box<Prepare>),
    /// It acts on the attempt that calls it, so it takes no grant and a dry run performs it.
    Attempt { takes_a_need: bool, apply: Box<Apply> },
    /// It is a right for grants and needs, and is never called. The text says what to do instead.
    Right(&'static str),
}

/// One call, as its operation's function sees it.
pub(crate) struct Call<'a> {
    pub capability: &'a Capability,
    pub caller: Caller<'a>,
    pub adapters: &'a Adapters,
}

/// The function of an operation checks a call, and gives the work that performs it.
type Function<A, R> = fn(&Call<'_>, A) -> Result<Work<R>, Fault>;

pub(crate) trait Arguments: DeserializeOwned + JsonSchema + 'static {}
impl<T: DeserializeOwned + JsonSchema + 'static> Arguments for T {}

pub(crate) trait Output: Serialize + JsonSchema + Send + 'static {}
impl<T: Serialize + JsonSchema + Send + 'static> Output for T {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NoArguments {}

/// The answer of an operation that either succeeds or is a fault.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Done {
    ok: bool,
}

pub(crate) const DONE: Done = Done { ok: true };

impl Operation {
    pub(crate) fn read<A: Arguments, R: Output>(name: &'static str, function: Function<A, R>) -> Self {
        Self::on_host(name, EffectRule::Fixed(Effect::Read), function, None)
    }

    /// `dry_run` makes up the answer that a dry run gives in place of the change.
    pub(crate) fn change<A: Arguments, R: Output>(
        name: &'static str,
        function: Function<A, R>,
        dry_run: fn(&A) -> R,
    ) -> Self {
        Self::on_host(name, EffectRule::Fixed(Effect::Change), function, Some(dry_run))
    }

    /// An operation whose effect the host's file declares.
    pub(crate) fn configured<A: Arguments, R: Output>(
        name: &'static str,
        effect: fn(&AdaptersSpec, &Capability) -> Option<Effect>,
        function: Function<A, R>,
        dry_run: fn(&A) -> R,
    ) -> Self {
        Self::on_host(name, EffectRule::Configured(effect), function, Some(dry_run))
    }

    fn on_host<A: Arguments, R: Output>(
        name: &'static str,
        effect: EffectRule,
        function: Function<A, R>,
        dry_run: Option<fn(&A) -> R>,
    ) -> Self {
        let prepare = move |call: &Call<'_>, effect: Effect, args: Value| {
            let args = parse(call.capability, args)?;
            let dry_run_answer = json!(dry_run.map(|answer| answer(&args)));
            let Work { interruption, has_own_timeout, future } = function(call, args)?;
            let erase = |it: Answer<R>| Answer { value: json!(it.value), settled: it.settled, coverage: it.coverage };
            let perform = future.map_ok(erase).boxed();
            Ok(Prepared { effect, dry_run_answer, interruption, has_own_timeout, perform })
        };
        Self::new::<A, R>(name, effect, Handler::Host(Box::new(prepare)))
    }

    /// An operation on the attempt that calls it. It changes no host, so it counts as a read.
    pub(crate) fn on_attempt<A: Arguments, R: Output>(
        name: &'static str,
        function: fn(&mut dyn Attempt, A) -> Result<R, Fault>,
    ) -> Self {
        let apply = move |attempt: &mut dyn Attempt, capability: &Capability, args: Value| {
            Ok(json!(function(attempt, parse(capability, args)?)?))
        };
        let handler = Handler::Attempt { takes_a_need: true, apply: Box::new(apply) };
        Self::new::<A, R>(name, EffectRule::Fixed(Effect::Read), handler)
    }

    /// A right that is never called. It counts as a change, since it may include one.
    pub(crate) fn right(name: &'static str, advice: &'static str) -> Self {
        Self::new::<NoArguments, ()>(name, EffectRule::Fixed(Effect::Change), Handler::Right(advice))
    }

    fn new<A: JsonSchema, R: JsonSchema>(name: &'static str, effect: EffectRule, handler: Handler) -> Self {
        Self {
            name,
            included_in: None,
            sampling: Sampling::Whole,
            is_open_to_probes: false,
            effect,
            arguments: || schema::<A>(SchemaSettings::draft07().for_deserialize()),
            answer: answer_schema::<R>,
            handler,
        }
    }

    pub(crate) fn included_in(self, operation: &'static str) -> Self {
        Self { included_in: Some(operation), ..self }
    }

    pub(crate) fn sampled_as(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    pub(crate) fn open_to_probes(self) -> Self {
        Self { is_open_to_probes: true, ..self }
    }

    /// Lets every junction call this operation on its attempt, whatever its step asks for.
    pub(crate) fn without_a_need(mut self) -> Self {
        if let Handler::Attempt { takes_a_need, .. } = &mut self.handler {
            *takes_a_need = false;
        }
        self
    }

    /// Its effect on every host. It has none if that is for each host's file to say.
    pub fn effect(&self) -> Option<Effect> {
        match self.effect {
            EffectRule::Fixed(effect) => Some(effect),
            EffectRule::Configured(_) => None,
        }
    }

    pub(crate) fn effect_on(&self, spec: &AdaptersSpec, capability: &Capability) -> Effect {
        match self.effect {
            EffectRule::Fixed(effect) => effect,
            EffectRule::Configured(effect) => effect(spec, capability).unwrap_or(Effect::Change),
        }
    }

    /// Whether a step must ask for it, in its `call` or `needs`.
    pub fn takes_a_need(&self) -> bool {
        !matches!(self.handler, Handler::Attempt { takes_a_need: false, .. })
    }

    /// Whether a host must grant it. If not, it acts on its attempt, through [`Operation::apply`].
    pub fn takes_a_grant(&self) -> bool {
        !matches!(self.handler, Handler::Attempt { .. })
    }

    pub fn is_callable(&self) -> bool {
        !matches!(self.handler, Handler::Right(_))
    }

    /// The JSON Schema of its arguments, with no references.
    pub fn arguments_schema(&self) -> Value {
        (self.arguments)()
    }

    /// The JSON Schema of its answer, with no references.
    pub fn answer_schema(&self) -> Value {
        (self.answer)()
    }

    /// Performs an operation that takes no grant.
    pub fn apply(&self, attempt: &mut dyn Attempt, capability: &Capability, args: Value) -> Result<Value, Fault> {
        match &self.handler {
            Handler::Attempt { apply, .. } => apply(attempt, capability, args),
            _ => Err(failed(format!("`{capability}` is performed by a host"))),
        }
    }

    pub(crate) fn prepare(&self, call: &Call<'_>, args: Value) -> Result<Prepared, Fault> {
        let capability = call.capability;
        match &self.handler {
            Handler::Host(prepare) => prepare(call, self.effect_on(call.spec(), capability), args),
            Handler::Attempt { .. } => Err(failed(format!("`{capability}` is for the steps of a worklet"))),
            Handler::Right(advice) => Err(failed(format!("`{capability}` is for `needs` and grants: {advice}"))),
        }
    }
}

impl<'a> Call<'a> {
    pub fn spec(&self) -> &'a AdaptersSpec {
        &self.adapters.spec
    }

    /// The entry of the adapter's table that the call names.
    pub fn resource<'t, T>(&self, table: &'t BTreeMap<Name, T>) -> Result<&'t T, Fault> {
        let (name, _) = self.capability.resource();
        table.get(name).ok_or_else(|| Fault::Denied(format!("`{}`: this host has no `{name}`", self.capability)))
    }

    /// The first segment of the call's resource.
    pub fn resource_name(&self) -> Result<Name, Fault> {
        self.capability.resource().0.parse().map_err(Fault::Failed)
    }

    /// `timeout`, or less if the caller needs its answer sooner.
    pub fn bound(&self, timeout: Span) -> Span {
        let millis = |patience: Duration| Span::millis(patience.as_millis().try_into().unwrap_or(u32::MAX));
        self.caller.patience.map_or(timeout, |patience| timeout.min(millis(patience)))
    }
}

fn parse<A: DeserializeOwned>(capability: &Capability, args: Value) -> Result<A, Fault> {
    serde_json::from_value(args).map_err(|why| failed(format!("the arguments of `{capability}` are wrong: {why}")))
}

pub(crate) fn answer_schema<T: JsonSchema>() -> Value {
    schema::<T>(SchemaSettings::draft07().for_serialize())
}

fn schema<T: JsonSchema>(mut settings: SchemaSettings) -> Value {
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    settings.into_generator().into_root_schema_for::<T>().to_value()
}
