//! `reroute`: an operator's edit to a run in flight.

use anyhow::Result;
use clap::{ArgGroup, Args};
use serde_json::Value;
use wvm_types::{Name, RunId, Span};
use wvm_worklet::Edit;

use super::{Exit, Remote, paint, pair};

#[derive(Args)]
#[command(group = ArgGroup::new("step").args(["insert", "remove", "replace", "redirect"]))]
#[command(group = ArgGroup::new("edit").args(["insert", "remove", "replace", "redirect", "set"]).required(true).multiple(true))]
pub struct Reroute {
    id: RunId,
    /// Run this spare step after the one that is due
    #[arg(long, value_name = "SPARE")]
    insert: Option<String>,
    /// Insert it before this step instead, or at the `end`
    #[arg(long, value_name = "STEP", requires = "insert")]
    before: Option<String>,
    /// Leave this step out
    #[arg(long, value_name = "STEP")]
    remove: Option<String>,
    /// Run a spare step in place of this one
    #[arg(long, value_name = "STEP", requires = "with")]
    replace: Option<String>,
    /// The spare step for --replace
    #[arg(long, value_name = "SPARE", requires = "replace")]
    with: Option<String>,
    /// Send this step to the hosts of --on
    #[arg(long, value_name = "STEP", requires = "on")]
    redirect: Option<String>,
    /// Where the inserted, replacing or redirected step runs
    #[arg(long, value_name = "HOST,...", value_delimiter = ',', requires = "step", conflicts_with = "remove")]
    on: Vec<Name>,
    /// Set a key of the run's state; a value that is not JSON is text
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair::<String, String>)]
    set: Vec<(String, String)>,
    /// How long to wait for the run to take the edit
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    timeout: Span,
    #[command(flatten)]
    remote: Remote,
}

impl Reroute {
    pub(super) async fn main(self) -> Result<Exit> {
        let Self { id, insert, before, remove, replace, with, redirect, on, set, timeout, remote } = self;
        let value = |text: String| serde_json::from_str(&text).unwrap_or(Value::String(text));
        let edits = [
            Edit { set: set.into_iter().map(|(key, text)| (key, value(text))).collect(), ..Edit::default() },
            Edit { insert, before, remove, replace, with, redirect, on: on.into(), ..Edit::default() },
        ];
        let edits: Vec<Edit> = edits.into_iter().filter(|edit| *edit != Edit::default()).collect();
        let (amended, result) = remote.operator().await?.reroute(id, edits, timeout).await?;
        remote.output.show(&amended, |_| paint::order_result(&result, &paint::how_to_follow(id)))?;
        Ok(result.fate.into())
    }
}
