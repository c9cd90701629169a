//! What the attributes say of a program. `wvm build` asks the module for it, and makes the manifest of it.

use std::{any::TypeId, sync::Mutex};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Host, Route, Selector};
use crate::{
    Error, NoArgs, Result,
    entry::{PROGRAMS, lock},
};

/// The junctions through which a host reaches the program itself.
const ROUTE: &str = "(route)";
const DESCRIBE: &str = "(describe)";

/// Each function has a type of its own, by which a route function names it.
static JUNCTIONS: Mutex<Vec<(TypeId, Declaration)>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
pub struct Declaration {
    pub name: &'static str,
    /// Its file and line.
    pub place: &'static str,
    pub keys: fn() -> Value,
}

impl Declaration {
    fn to_json(self) -> Value {
        json!({"name": self.name, "place": self.place, "keys": (self.keys)()})
    }

    pub fn of_type<T: Param>(self) -> Value {
        let mut declared = self.to_json();
        declared["keys"]["type"] = T::TYPE.into();
        for (key, bound) in ["min", "max"].into_iter().zip(T::RANGE.into_iter().flatten()) {
            if declared["keys"].get(key).is_none() {
                declared["keys"][key] = bound.into();
            }
        }
        declared
    }
}

/// The parameters of a worklet, or the answers to an approval. Derive it, together with `Deserialize`.
pub trait Params: DeserializeOwned {
    #[doc(hidden)]
    fn declarations() -> Vec<Value>;
}

impl Params for NoArgs {
    fn declarations() -> Vec<Value> {
        Vec::new()
    }
}

/// A type that a parameter can have.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a parameter",
    note = "use String, a number, bool, wvm::Host or wvm::Selector, with `#[param(default = ...)]` if it may be left out"
)]
pub trait Param {
    /// What a manifest calls it.
    const TYPE: &'static str;
    /// The least and the greatest value that it can hold, if it is a whole number.
    const RANGE: Option<[f64; 2]> = None;
}

macro_rules! params_of_type {
    ("int": $($kind:ty),*) => {
        $(impl Param for $kind {
            const TYPE: &'static str = "int";
            const RANGE: Option<[f64; 2]> = Some([<$kind>::MIN as f64, <$kind>::MAX as f64]);
        })*
    };
    ($name:literal: $($kind:ty),*) => {
        $(impl Param for $kind {
            const TYPE: &'static str = $name;
        })*
    };
}

params_of_type!("string": String);
params_of_type!("int": u8, u16, u32, u64, usize, i8, i16, i32, i64);
params_of_type!("float": f32, f64);
params_of_type!("bool": bool);
params_of_type!("host": Host);
params_of_type!("selector": Selector);

pub fn declare<F: 'static>(_: &F, declaration: Declaration) {
    lock(&JUNCTIONS).push((TypeId::of::<F>(), declaration));
}

/// What the attribute of the function of this type says.
pub(crate) fn junction_of<F: 'static>() -> Result<Declaration> {
    let found = lock(&JUNCTIONS).iter().find(|(id, _)| *id == TypeId::of::<F>()).map(|(_, it)| *it);
    found.ok_or_else(|| Error::new(format!("`{}` lacks #[wvm::junction]", std::any::type_name::<F>())))
}

#[cfg(not(target_arch = "wasm32"))]
pub(crate) fn keys_of(name: &str) -> Option<Value> {
    lock(&JUNCTIONS).iter().find(|(_, it)| it.name == name).map(|(_, it)| (it.keys)())
}

pub fn register_program<P: Params + 'static, T: Serialize + 'static>(
    declaration: Declaration,
    function: fn(&mut Route, P) -> Result<T>,
) {
    let run = move |context: &str, params: &str| {
        let params = serde_json::from_str(params).map_err(|why| Error::new(format!("the parameters: {why}")))?;
        match function(&mut serde_json::from_str(context)?, params) {
            Ok(output) => Ok(serde_json::to_string(&output)?),
            // The output of a failed visit must not be taken for the route function's wish.
            Err(error) => Err(Error::new(&error).with_output(json!({"undo": !error.keeps_changes}))),
        }
    };
    lock(&PROGRAMS).push(Box::new(move |input| match input.junction.as_str() {
        ROUTE => Some(run(&input.context, &input.args)),
        DESCRIBE => {
            let junctions = Vec::from_iter(lock(&JUNCTIONS).iter().map(|(_, it)| it.to_json()));
            let whole = json!({"worklet": declaration.to_json(), "params": P::declarations(), "junctions": junctions});
            Some(Ok(whole.to_string()))
        }
        _ => None,
    }));
}
