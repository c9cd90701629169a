//! Runs a Nagios plugin, and reads its exit code and its performance data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wvm::{Context, Error, Result};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Plugin {
    command: String,
    #[serde(default)]
    args: Vec<String>,
}

#[derive(Serialize)]
struct Check {
    ok: bool,
    status: &'static str,
    text: String,
    /// The value of each label, in the plugin's own unit.
    perf: BTreeMap<String, f64>,
}

#[wvm::junction]
fn nagios(ctx: &mut Context, plugin: Plugin) -> Result<Check> {
    let output = plugin.args.iter().fold(ctx.exec(&plugin.command), |command, arg| command.arg(arg)).run()?;
    let (first, rest) = output.stdout.split_once('\n').unwrap_or((&output.stdout, ""));
    let (text, perf) = first.split_once('|').unwrap_or((first, ""));
    let status = match output.code {
        Some(0) => "ok",
        Some(1) => "warning",
        Some(2) => "critical",
        _ => {
            let why =
                [text.trim(), output.stderr.trim()].into_iter().find(|it| !it.is_empty()).or(output.error.as_deref());
            return Err(Error::new(format!("the plugin does not know: {}", why.unwrap_or_default())));
        }
    };
    let more = rest.split_once('|').map_or("", |(_, more)| more);
    Ok(Check {
        ok: status == "ok",
        status,
        text: text.trim().into(),
        perf: figures(perf).chain(figures(more)).collect(),
    })
}

/// Each is `'label'=value[unit];warn;crit;min;max`. A value of `U` is unknown, and is left out.
fn figures(mut rest: &str) -> impl Iterator<Item = (String, f64)> {
    let next = move || {
        let (label, after) = rest.split_once('=')?;
        let value;
        (value, rest) = after.split_once(char::is_whitespace).unwrap_or((after, ""));
        let number = value.split(';').next()?.trim_end_matches(|c: char| !c.is_ascii_digit()).replace(',', ".");
        Some(number.parse().ok().map(|number| (label.trim().trim_matches('\'').replace("''", "'"), number)))
    };
    std::iter::from_fn(next).flatten()
}
