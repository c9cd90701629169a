//! `verify`: derives a report again from its receipt, and compares (promise 6).

use std::path::PathBuf;

use anstream::println;
use anyhow::{Context as _, Result};
use clap::Args;
use serde_json::{Value, json};
use wvm_fleet::Credentials;
use wvm_types::{
    Trust, limits,
    text::{join, printable},
};
use wvm_worklet::{Report, Run, Situation, Stage, Status, Verifier};

use super::{Exit, Home, Output, paint};
use wvm_author::{files, replay_programs};

#[derive(Args)]
pub struct Verify {
    /// What `wvm run --json` or `wvm status --json` printed
    file: PathBuf,
    /// The fleet's CA certificate [default: the operator's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// For a program: its folder as it was at the launch, or its built module. A child's report takes its parents' too
    #[arg(long, value_name = "PATH")]
    module: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    home: Home,
}

impl Verify {
    pub(super) async fn main(self) -> Result<Exit> {
        let trust = Credentials::load_trust(&self.ca.clone().map_or_else(|| self.home.path(), Ok)?)?;
        let what = || format!("{} is not a report: save one with `wvm status ID --json`", self.file.display());
        let given: Value =
            serde_json::from_str(&files::text(&self.file, 8 * limits::ENVELOPE_BYTES)?).with_context(what)?;
        given.get("receipt").with_context(what)?;
        let checked = match check(&given, trust) {
            Ok(run) => Box::pin(replay_programs(&run, &self.module)).await?.map(|replayed| (run, replayed)),
            Err(why) => Err(why),
        };
        match checked {
            Ok((run, replayed)) => {
                let mut hosts: Vec<_> = run.hops().collect();
                hosts.sort();
                hosts.dedup();
                let facts = json!({"verified": true, "id": run.id, "status": run.verdict(), "signer": run.signer.name, "hosts": hosts});
                self.output.show(&facts, |_| {
                    let status = run.verdict().map_or("not ended".to_owned(), |status| status.to_string());
                    println!("{} run {} of {}: {status}", paint::verdict(true, "verified"), run.id, run.plan.name);
                    println!(
                        "  the charter is signed by {}, and its {} entries by {}",
                        run.signer,
                        run.visits().count(),
                        join(&hosts, ", ")
                    );
                    if replayed > 0 {
                        println!("  a replay of the program asks for the same steps");
                    }
                })
            }
            Err(why) => {
                let text = |_: &Value| println!("{} {}", paint::verdict(false, "not verified:"), printable(&why));
                self.output.show(&json!({"verified": false, "error": why}), text).map(|_| Exit::Failed)
            }
        }
    }
}

fn check(given: &Value, trust: Trust) -> Result<Run, String> {
    let claimed: Report =
        serde::Deserialize::deserialize(given).map_err(|why| format!("the report was altered: {why}"))?;
    let run =
        Verifier::new(trust.into()).open(&claimed.receipt.unwrap_or_default()).map_err(|refusal| refusal.message)?;
    // Where an unfinished run stands is news, which nobody signs.
    let custodian = claimed.custodian.unwrap_or(claimed.origin);
    let situation = Situation {
        stage: Stage::Arrived,
        custodian,
        in_doubt: claimed.status == Status::InDoubt,
        waiting_for: claimed.waiting_for,
    };
    let derived = json!(run.report(&situation));
    let mut fields = given.as_object().into_iter().flatten().filter(|(key, _)| *key != "receipt");
    match fields.find(|(key, value)| !same(value, &derived[key.as_str()])) {
        Some((key, _)) => Err(format!("`{key}` is not what the signatures say: the report was altered")),
        None => Ok(run),
    }
}

/// Tools such as jq write `1.0` as `1`.
fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| same(a, b)))
        }
        (Value::Number(a), Value::Number(b)) if a.is_f64() != b.is_f64() => a.as_f64() == b.as_f64(),
        _ => a == b,
    }
}
