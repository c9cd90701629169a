//! A step of a route function that waits for people.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Params, ask};
use crate::{Error, Result};

/// It fails as `Denied` if someone denies it, and as `Timeout` if nobody decides in time.
#[must_use = "an approval is not asked for until it is run"]
pub struct Approval {
    step: String,
    keys: Value,
}

#[derive(Deserialize)]
struct Approved {
    approved_by: Vec<String>,
    input: Value,
}

impl Approval {
    pub(super) fn new(step: &str, role: &str) -> Self {
        Self { step: step.into(), keys: json!({"role": role}) }
    }

    fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.keys[key] = value.into();
        self
    }

    /// What those who decide are told.
    pub fn message(self, text: impl Into<String>) -> Self {
        self.set("message", text.into())
    }

    /// How many people must approve.
    pub fn quorum(self, people: u32) -> Self {
        self.set("quorum", people)
    }

    /// Bars the operator who signed the run from approving it.
    pub fn second_person(self) -> Self {
        self.set("second_person", true)
    }

    /// Gives up after this long, such as `"10m"`.
    pub fn wait_at_most(self, duration: &str) -> Self {
        self.set("within", duration)
    }

    /// Gives the names of those who approved. A dry run asks nobody, and gives none.
    pub fn run(self) -> Result<Vec<String>> {
        Ok(self.wait()?.map(|approved| approved.approved_by).unwrap_or_default())
    }

    /// Has those who approve fill in the fields of `T`. A dry run asks nobody, and so ends here.
    pub fn ask<T: Params>(self) -> Result<T> {
        let field =
            |declared: Value| (declared["name"].as_str().unwrap_or_default().to_owned(), declared["keys"].clone());
        let fields: Value = T::declarations().into_iter().map(field).collect();
        let approved = self.set("input", fields).wait()?.ok_or_else(|| Error::new("a dry run has no answers"))?;
        Ok(serde_json::from_value(approved.input)?)
    }

    fn wait(self) -> Result<Option<Approved>> {
        let answer = ask(&json!({"approve": {"step": self.step, "approval": self.keys}}))?;
        answer.into_only_visit(&self.step)?.into_result(&self.step)
    }
}
