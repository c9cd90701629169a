//! `reroute`: an operator's edit to a run in flight.

use std::time::{Duration, Instant};

use anstream::println;
use anyhow::Result;
use clap::{ArgGroup, Args};
use serde_json::Value;
use wvm_fleet::clock;
use wvm_protocol::{Fate, WaitQuery, routes};
use wvm_types::{
    Name, RunId, Span,
    text::{join, printable},
};
use wvm_worklet::{Amendment, Edit};

use super::{Exit, Remote, paint, pair};

const POLL: Duration = Duration::from_secs(15);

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
        let (operator, asked) = (remote.operator().await?, printable(&join(&edits, "; ")));
        let order = operator.signer().sign(&Amendment { run: id, edits, at: clock::now() });
        let until = Instant::now() + timeout.duration();
        let amended = loop {
            let wait = until.saturating_duration_since(Instant::now()).min(POLL);
            let query = WaitQuery { wait: Some(Span::of(wait)) };
            let amended = operator.call(routes::AMEND.query(&query).json(&order)).await?;
            if amended.outcome != Fate::Pending || wait < POLL {
                break amended;
            }
        };
        remote.output.show(&amended, |amended| match amended.outcome {
            Fate::Made => {
                println!("{} {asked}. To follow it: wvm status {id} --wait", paint::verdict(true, "Rerouted:"))
            }
            Fate::Refused => {
                println!(
                    "{} {}",
                    paint::verdict(false, "Refused:"),
                    printable(amended.error.as_deref().unwrap_or_default())
                )
            }
            Fate::Pending => {
                if !amended.unreachable.is_empty() {
                    paint::warn(format_args!("these hosts have not heard of it: {}", join(&amended.unreachable, ", ")));
                }
                println!(
                    "The run is busy, and judges the edit when it next waits or ends a step: wvm status {id} --wait"
                );
            }
        })?;
        Ok(match amended.outcome {
            Fate::Made => Exit::Succeeded,
            Fate::Refused => Exit::Failed,
            Fate::Pending => Exit::Unknown,
        })
    }
}
