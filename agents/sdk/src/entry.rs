//! Where the host enters a module: finds the junction, and turns its types to and from JSON.

use std::cell::RefCell;

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Context, Error, Result,
    bindings::{
        exports::wvm::junction::guest::{Failure, Guest, Input, Success},
        wvm::junction::host,
    },
};

type Junction = fn(&mut Context, &str) -> Result<String>;

thread_local! {
    /// Filled by the constructors that `#[junction]` adds, which run before the host's call does.
    static JUNCTIONS: RefCell<Vec<(&'static str, Junction)>> = const { RefCell::new(Vec::new()) };
}

pub fn register(name: &'static str, junction: Junction) {
    JUNCTIONS.with_borrow_mut(|all| all.push((name, junction)));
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

fn run(input: &Input) -> Result<Success> {
    let junction = JUNCTIONS.with_borrow(|all| all.iter().copied().find(|(name, _)| *name == input.junction));
    let (_, junction) =
        junction.ok_or_else(|| Error::new(format!("the module has no junction `{}`", input.junction)))?;
    let mut context = Context::new(&input.context, &input.state)?;
    let output = junction(&mut context, &input.args)?;
    Ok(Success { output, state: context.changed_state()? })
}
