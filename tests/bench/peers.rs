//! Other tools, each measured by a script `bench_NAME.py` that prints one JSON object.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context as _, Result};
use serde_json::{Value, json};

use crate::rig::round;

/// A script that fails is listed as such, so that the others can still be compared.
pub fn measure(folder: &Path) -> Result<Vec<Value>> {
    let entries = std::fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut scripts = Vec::from_iter(entries.flatten().filter_map(|it| it.file_name().into_string().ok()));
    scripts.retain(|name| name.starts_with("bench_") && name.ends_with(".py"));
    scripts.sort();
    let run = |script: &String| {
        let ended = Command::new("python3").arg("-B").arg(folder.join(script)).stderr(Stdio::inherit()).output()?;
        let printed = serde_json::from_slice(&ended.stdout);
        Ok(printed.unwrap_or_else(|_| json!({"peer": script, "error": ended.status.to_string()})))
    };
    scripts.iter().map(run).collect()
}

/// How many times better than the best of the peers.
pub fn ratios(peers: &[Value], ours: &Value) -> Value {
    let compare = |(workload, field, pointer): (&str, &str, &str)| {
        let ours = ours.pointer(pointer)?.as_f64()?;
        let theirs = peers.iter().filter_map(|peer| {
            let mut rows = peer["results"].as_array()?.iter();
            let row = rows.find(|row| row["workload"] == workload && row.get("role").is_none_or(|it| it == "host"))?;
            let figure = row[field].as_f64()?;
            Some((if field == "per_s" { ours / figure } else { figure / ours }, &peer["peer"]))
        });
        let (times, peer) = theirs.min_by(|one, other| one.0.total_cmp(&other.0))?;
        Some((pointer.to_owned(), json!({"times": round(times), "than": peer})))
    };
    let figures = [
        ("tour", "p50_ms", "/tour/p50_ms"),
        ("tour", "p99_ms", "/tour/p99_ms"),
        ("tour_c32", "per_s", "/tour_c32/per_s"),
        ("react", "p50_ms", "/react/p50_ms"),
        ("idle", "idle_pss_mb", "/idle/memory/pss_mib"),
    ];
    figures.into_iter().filter_map(compare).collect()
}
