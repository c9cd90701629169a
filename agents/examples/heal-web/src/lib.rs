use std::time::Duration;

use serde::{Deserialize, Serialize};
use wvm::{Context, Result};

/// A server that has just started may need a moment before it answers.
const CHECKS: u32 = 20;
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Repair {
    service: String,
}

#[derive(Serialize)]
struct Report {
    healthy: bool,
    /// The end of the error log, as it was before the restart.
    before: Vec<String>,
}

#[wvm::junction]
fn repair(ctx: &mut Context, args: Repair) -> Result<Report> {
    // The log is evidence for whoever reads the report. Being unable to read it must not stop the repair.
    let before = ctx.files().tail("logs/error.log", 20).unwrap_or_else(|error| vec![error.to_string()]);
    let mut report = Report { healthy: false, before };
    ctx.service(&args.service).restart().map_err(|error| error.with_output(&report))?;
    for _ in 0..CHECKS {
        report.healthy = ctx.http("local").get("/healthz")?.ok();
        if report.healthy || ctx.is_dry_run() {
            break;
        }
        ctx.sleep(PAUSE);
    }
    Ok(report)
}
