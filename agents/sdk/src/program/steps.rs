//! What a route function can send to a host: a junction, or a child worklet.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::declare::junction_of;
use crate::{Context, Result};

/// A function with `#[wvm::junction]`, or a [`child`]. `M` only tells their shapes apart.
#[diagnostic::on_unimplemented(
    message = "this is not a junction that a route can run",
    note = "its arguments and its output travel both ways, so each must implement `Serialize` and `Deserialize`"
)]
pub trait Step<M> {
    /// It is `()` for a step that takes none.
    type Args: Serialize;
    type Output: DeserializeOwned;

    /// Its name as `step`, and as `with` any arguments that it has already.
    #[doc(hidden)]
    fn instruction(&self) -> Result<Value>;

    #[doc(hidden)]
    const TAKES_ARGS: bool;
}

impl<F, T> Step<fn() -> T> for F
where
    F: Fn(&mut Context) -> Result<T> + 'static,
    T: DeserializeOwned,
{
    type Args = ();
    type Output = T;
    const TAKES_ARGS: bool = false;

    fn instruction(&self) -> Result<Value> {
        Ok(json!({"step": junction_of::<F>()?.name}))
    }
}

impl<F, A, T> Step<fn(A) -> T> for F
where
    F: Fn(&mut Context, A) -> Result<T> + 'static,
    A: Serialize,
    T: DeserializeOwned,
{
    type Args = A;
    type Output = T;
    const TAKES_ARGS: bool = true;

    fn instruction(&self) -> Result<Value> {
        Ok(json!({"step": junction_of::<F>()?.name}))
    }
}

/// One of the `children` of `#[wvm::worklet]`, which is launched on the hosts that the route sends it to.
pub fn child(name: &str) -> Child {
    Child(json!({"step": name, "with": {}}))
}

pub struct Child(Value);

impl Child {
    /// Gives it a parameter. One that decides a right of the child's belongs in its `with` instead.
    pub fn param(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.0["with"][name] = value.into();
        self
    }
}

/// A child that has succeeded.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct ChildRun {
    pub id: String,
    pub state: Value,
    /// What its route function returned, or else the output of its last step.
    pub output: Value,
}

impl Step<Child> for Child {
    type Args = ();
    type Output = ChildRun;
    const TAKES_ARGS: bool = false;

    fn instruction(&self) -> Result<Value> {
        Ok(self.0.clone())
    }
}
