//! Validating XML events beside libxml2, and what events that name no schema pay.

use std::{hint::black_box, path::Path, process::Command, time::Instant};

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};
use wvm_author::{BundleFiles, Own, Trial};

const EVENTS: usize = 20_000;
const ROUNDS: usize = 5;

/// A method call of just over 1 KB.
fn call(number: usize) -> String {
    let param = |index: usize| {
        let value = match index % 4 {
            0 => format!("<int>{}</int>", number + index),
            1 => format!("<string>report {number} of the night</string>"),
            2 => format!("<float>{number}.25</float>"),
            _ => "<bool>true</bool>".into(),
        };
        format!("<param name=\"argument_{index}\">{value}</param>")
    };
    let params: String = (0..16).map(param).collect();
    format!(
        "<methodCall xmlns=\"urn:example:method-call\"><class>jobs.Scheduler</class><method>set_status</method>{params}</methodCall>"
    )
}

pub async fn measure() -> Result<Value> {
    let (here, dir) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/bench"), tempfile::tempdir()?);
    let (example, calls) =
        (here.join("../../agents/examples/method-calls/call"), Vec::from_iter((0..EVENTS).map(call)));
    std::fs::copy(example.join("call.xsd"), dir.path().join("call.xsd"))?;
    std::fs::write(dir.path().join("schema.toml"), "name = \"call\"\nschema = \"call.xsd\"")?;
    std::fs::write(dir.path().join("events"), calls.join("\n"))?;
    let (mut ours, mut theirs) = (f64::MAX, f64::MAX);
    for _ in 0..ROUNDS {
        ours = ours.min(microseconds(dir.path(), &calls).await?);
        let mut libxml2 = Command::new("python3");
        let printed =
            libxml2.arg(here.join("libxml2.py")).args(["call.xsd", "events"]).current_dir(dir.path()).output()?;
        theirs = theirs.min(String::from_utf8(printed.stdout)?.trim().parse().context("libxml2 gave no figure")?);
    }
    let plain =
        Trial::new(vec![BundleFiles::load(dir.path(), Own::Skip)?])?.event("t", json!({"status": 500, "path": "/"}));
    let start = Instant::now();
    ensure!((0..1_000_000).all(|_| !wvm_schemas::names_a_schema(black_box(&plain))));
    let (plain, round) = (start.elapsed().as_secs_f64() * 1e3, |it: f64| (it * 10.0).round() / 10.0);
    Ok(json!({
        "bytes": calls[EVENTS / 2].len(), "validate_us": round(ours), "libxml2_us": round(theirs),
        "with_xslt_us": round(microseconds(&example, &calls[..EVENTS / 10]).await?), "no_schema_ns": round(plain),
    }))
}

/// For each event, from its text to its typed JSON.
async fn microseconds(bundle: &Path, calls: &[String]) -> Result<f64> {
    let mut trial = Trial::new(vec![BundleFiles::load(bundle, Own::Skip)?])?;
    let mut start = Instant::now();
    for (number, call) in calls.iter().chain(&calls[..1]).enumerate() {
        let mut event = trial.event("t", call.as_str().into());
        event.attributes.insert("datacontenttype".into(), "application/xml".into());
        ensure!(Box::pin(trial.read(event)).await.is_ok_and(|read| read.is_some()), "an event did not pass");
        // The first warms it.
        if number == 0 {
            start = Instant::now();
        }
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / calls.len() as f64)
}
