use std::collections::BTreeMap;

use serde::Serialize;
use wvm::{Context, Error, NoArgs, Result};

#[derive(Serialize)]
struct Faults {
    /// The result of haproxy's last check of each server that is down.
    down: BTreeMap<String, String>,
}

#[wvm::junction]
fn find_faults(ctx: &mut Context, _: NoArgs) -> Result<Faults> {
    let table = ctx.exec("servers").run()?.checked()?.stdout;
    // These columns come before the first that may hold a comma.
    let mut rows = table.lines().map(|line| line.split(',').collect::<Vec<_>>());
    let header = rows.next().unwrap_or_default();
    let column = |name: &str| {
        header.iter().position(|it| *it == name).ok_or_else(|| Error::new(format!("haproxy's answer has no `{name}`")))
    };
    let (name, status, check) = (column("svname")?, column("status")?, column("check_status")?);
    let down: BTreeMap<String, String> = rows
        .filter(|row| row.len() > check && row[name] != "BACKEND" && row[status].starts_with("DOWN"))
        .map(|row| (row[name].to_owned(), row[check].trim_start_matches("* ").to_owned()))
        .collect();
    if !down.is_empty() {
        ctx.route().insert("inspect").on(down.keys()).apply()?;
    }
    Ok(Faults { down })
}

#[derive(Serialize)]
struct Findings {
    /// If it answers here, the fault lies between it and the balancer.
    answers: bool,
    error: Option<String>,
    log: Vec<String>,
}

#[wvm::junction]
fn inspect(ctx: &mut Context, _: NoArgs) -> Result<Findings> {
    let health = ctx.http("local").get("/healthz")?;
    Ok(Findings { answers: health.ok, error: health.error, log: ctx.files().tail("logs/error.log", 10)? })
}
