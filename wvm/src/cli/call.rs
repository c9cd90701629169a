//! `call`: one step on many hosts, with no file.

use std::num::NonZeroUsize;

use anstream::println;
use anyhow::{Context as _, Result, ensure};
use clap::Args;
use serde_json::{Value, json};
use wvm_author::Worklet;
use wvm_protocol::new_run_id;
use wvm_types::{Capability, Object, Selector, Span, text::hint};
use wvm_worklet::Status;

use super::{Exit, Remote, outputs, paint, render, runs::follow};

const STEP: &str = "call";
/// How long a host that cannot be reached is tried.
const REACH: Span = Span::seconds(5);
/// How long the launch waits for the run's end, which spares a quick call a second request.
const FIRST_WAIT: Span = Span::seconds(1);

#[derive(Args)]
pub struct Call {
    /// An adapter's operation with its resource, such as exec.run:uptime
    capability: Capability,
    /// A host, labels such as role=web, or '*'
    #[arg(long, value_name = "SELECTOR")]
    on: Selector,
    /// The arguments, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = parse_arguments)]
    with: Option<Object>,
    /// Only this many of the hosts: those that are up come first, in the order of their names
    #[arg(long, value_name = "COUNT")]
    limit: Option<NonZeroUsize>,
    /// Report a change without making it
    #[arg(long)]
    dry_run: bool,
    /// Stop waiting after this long; the run goes on
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    #[command(flatten)]
    remote: Remote,
}

fn parse_arguments(text: &str) -> Result<Object, String> {
    serde_json::from_str(text).map_err(|why| format!("write a JSON object, as in '{{\"lines\": 20}}': {why}"))
}

/// The same value in a manifest, where `${` would otherwise begin a template.
fn as_literal(value: Value) -> Value {
    match value {
        Value::String(text) => text.replace("${", "$${").into(),
        Value::Array(items) => items.into_iter().map(as_literal).collect(),
        Value::Object(fields) => fields.into_iter().map(|(key, field)| (key, as_literal(field))).collect(),
        other => other,
    }
}

impl Call {
    pub(super) async fn main(self) -> Result<Exit> {
        wvm_adapters::catalogue::find(&self.capability).map_err(anyhow::Error::msg)?;
        let operator = self.remote.operator().await?;
        let mut hosts = operator.hosts().await?.hosts;
        let all = Vec::from_iter(hosts.iter().map(|host| host.name.clone()));
        hosts.retain(|host| self.on.fits(&host.name, &host.labels));
        ensure!(
            !hosts.is_empty(),
            match &self.on {
                Selector::Host(name) => format!("the fleet has no host called {name}: {}", hint(name.as_str(), all)),
                labels => format!("no host matches `{labels}`: `wvm hosts` lists the labels"),
            }
        );
        let matching = hosts.len();
        hosts.sort_by_key(|host| !host.alive);
        hosts.truncate(self.limit.map_or(matching, NonZeroUsize::get));
        let on =
            if hosts.len() < matching { hosts.iter().map(|host| json!(host.name)).collect() } else { json!(self.on) };
        let step = json!({
            "id": STEP, "on": on, "within": self.on, "visit": "all", "reach": REACH, "on_failure": "continue",
            "call": as_literal(json!(self.capability)), "with": as_literal(self.with.unwrap_or_default().into()),
        });
        let worklet = Worklet::of_std(&json!({"name": "call", "step": [step]})).context("the call cannot be made")?;

        let run = operator.launch(&worklet, &Object::new(), (new_run_id(), self.dry_run), Some(FIRST_WAIT)).await?;
        let run = follow(&operator, run, self.timeout, false).await?;
        let visits = Vec::from_iter(run.trail.iter().filter(|record| record.control.is_none()));
        let failed = visits.iter().filter(|visit| visit.outcome.is_failure()).count();
        self.remote.output.show(&run, |run| {
            outputs::print(&visits);
            if run.status != Status::Succeeded {
                render::waiting(run);
                render::ending(run);
            }
            let dry = if run.dry_run { ", which was dry and changed nothing" } else { "" };
            let left_out = if hosts.len() < matching { format!(", of {matching} that match") } else { String::new() };
            let counts = format!("{} ok, {failed} failed{left_out}", visits.len() - failed);
            println!("{}", paint::dim(format_args!("{counts}, in run {}{dry}", run.id)));
        })?;
        Ok(if run.status == Status::Succeeded { Exit::failed_if(failed > 0) } else { Exit::from(&run) })
    }
}
