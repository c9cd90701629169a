//! Where the host enters a module: finds the junction, and turns its types to and from JSON.

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Context, Error, Result,
    bindings::exports::wvm::junction::guest::{Failure, Guest, Input, Success},
    host,
};

type Junction = fn(&mut Context, &str) -> Result<String>;
/// It answers the host's calls that are for the program itself, and gives nothing for any other.
pub(crate) type Program = Box<dyn Fn(&Input) -> Option<Result<String>> + Send>;

// The constructors that the attributes add fill these, before the host's call does anything.
static JUNCTIONS: Mutex<Vec<(&str, Junction)>> = Mutex::new(Vec::new());
pub(crate) static PROGRAMS: Mutex<Vec<Program>> = Mutex::new(Vec::new());

/// A test that panics leaves these lists as they were.
pub(crate) fn lock<T>(list: &Mutex<T>) -> MutexGuard<'_, T> {
    list.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn register(name: &'static str, junction: Junction) {
    lock(&JUNCTIONS).push((name, junction));
}

pub fn invoke<A: DeserializeOwned, T: Serialize>(
    context: &mut Context,
    args: &str,
    junction: impl FnOnce(&mut Context, A) -> Result<T>,
) -> Result<String> {
    let args = serde_json::from_str(args).map_err(|error| {
        // The position is in JSON that the user never wrote.
        let why = error.to_string();
        Error::new(format!("`with` does not fit the junction: {}", why.split(" at line ").next().unwrap_or(&why)))
    })?;
    Ok(serde_json::to_string(&junction(context, args)?)?)
}

pub struct Module;

impl Guest for Module {
    fn run(input: Input) -> Result<Success, Failure> {
        std::panic::set_hook(Box::new(|panic| host::panicking(&panic.to_string().replace(":\n", ": "))));
        run(&input).map_err(|error| Failure { message: error.to_string(), output: error.output().to_string() })
    }
}

pub(crate) fn run(input: &Input) -> Result<Success> {
    if let Some(output) = lock(&PROGRAMS).first().and_then(|program| program(input)) {
        return Ok(Success { output: output?, state: None });
    }
    let junction = lock(&JUNCTIONS).iter().copied().find(|(name, _)| *name == input.junction);
    let (_, junction) =
        junction.ok_or_else(|| Error::new(format!("the module has no junction `{}`", input.junction)))?;
    let mut context = Context::new(&input.context, &input.state)?;
    let output = junction(&mut context, &input.args)?;
    Ok(Success { output, state: context.changed_state()? })
}
