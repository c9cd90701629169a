//! The junctions that come with wvm, named as `std#call` and so on.

mod nagios;

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use wvm::{Context, Error, Result, Value, json};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    capability: String,
    args: Value,
}

/// A step's `call`. An answer that is not `ok` fails it.
#[wvm::junction]
fn call(ctx: &mut Context, call: Call) -> Result<Value> {
    let answer: Value = ctx.call(&call.capability, call.args)?;
    if answer["ok"] == false {
        let why = answer["error"].as_str().unwrap_or("it did not succeed");
        return Err(Error::new(format!("{}: {why}", call.capability)).with_output(answer));
    }
    Ok(answer)
}

/// A probe's `call` on a host of release 0.1. Later hosts make the call themselves. Any answer is a sample, but a file
/// gives an event for each line, and a scrape one for each series.
#[wvm::junction]
fn probe(ctx: &mut Context, mut call: Call) -> Result<Value> {
    if call.capability.starts_with("http.scrape:") {
        return ctx.call(&call.capability, call.args).map(|mut answer: Value| answer["series"].take());
    }
    if !call.capability.starts_with("files.follow:") {
        return ctx.call(&call.capability, call.args);
    }
    if let Some(cursor) = ctx.state().get("cursor") {
        call.args["cursor"] = cursor.clone();
    }
    let answer: wvm::adapters::Lines = ctx.call(&call.capability, call.args)?;
    ctx.set("cursor", answer.cursor)?;
    Ok(answer.lines.into_iter().map(|line| json!({"line": line})).collect())
}

/// Gives its arguments as its output.
#[wvm::junction]
fn echo(_: &mut Context, args: Value) -> Result<Value> {
    Ok(args)
}

/// Puts each of its arguments into the state.
#[wvm::junction]
fn set(ctx: &mut Context, args: BTreeMap<String, Value>) -> Result<()> {
    ctx.state_mut().extend(args);
    Ok(())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Emit {
    r#type: String,
    #[serde(default)]
    data: Value,
}

#[wvm::junction]
fn emit(ctx: &mut Context, event: Emit) -> Result<()> {
    ctx.emit(&event.r#type, event.data)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Sleep {
    seconds: f64,
}

#[wvm::junction]
fn sleep(ctx: &mut Context, args: Sleep) -> Result<()> {
    ctx.sleep(Duration::try_from_secs_f64(args.seconds)?);
    Ok(())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fail {
    message: String,
}

#[wvm::junction]
fn fail(_: &mut Context, args: Fail) -> Result<()> {
    Err(Error::new(args.message))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Prune {
    path: String,
    older_than_days: f64,
    #[serde(default)]
    suffix: String,
}

#[derive(Default, Serialize)]
struct Pruned {
    removed: usize,
    freed_bytes: u64,
    /// The old files that are still there: those that could not be removed, and those past one attempt's limit of calls.
    left: usize,
    /// The first of those that could not be removed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failed: Vec<Failed>,
}

#[derive(Serialize)]
struct Failed {
    name: String,
    error: String,
}

/// Removes the old files directly in a folder, the oldest first. One that cannot be removed does not stop the others.
#[wvm::junction]
fn prune(ctx: &mut Context, args: Prune) -> Result<Pruned> {
    const MOST: usize = 9000;
    const MOST_LISTED: usize = 100;
    let least_age = Duration::try_from_secs_f64(args.older_than_days * 86_400.0)?.as_secs();
    let mut old = ctx.files().list(&args.path)?;
    old.retain(|entry| entry.kind == "file" && entry.age_seconds >= least_age && entry.name.ends_with(&args.suffix));
    old.sort_unstable_by_key(|entry| u64::MAX - entry.age_seconds);
    let mut pruned = Pruned { left: old.len().saturating_sub(MOST), ..Pruned::default() };
    let mut last_error = None;
    for entry in old.iter().take(MOST) {
        match ctx.files().remove_entry(&args.path, entry) {
            Ok(true) => {
                pruned.removed += 1;
                pruned.freed_bytes += entry.size;
            }
            Ok(false) => {}
            Err(error) => {
                pruned.left += 1;
                if pruned.failed.len() < MOST_LISTED {
                    pruned.failed.push(Failed { name: entry.name.clone(), error: error.to_string() });
                }
                last_error = Some(error);
            }
        }
    }
    match last_error {
        Some(error) if pruned.removed == 0 => Err(error.with_output(&pruned)),
        _ => Ok(pruned),
    }
}
