//! The benchmark: release daemons with their defaults, so mutual TLS, signatures and syncs are all on.
//!
//! `cargo bench --bench workloads -- [--peers FOLDER] [PART...]` prints one JSON object. `docs/performance.md` describes
//! each part, and `docs/reliability.md` the trials.

mod authoring;
mod console;
mod edge;
mod events;
mod floor;
mod incidents;
mod members;
mod overload;
mod packs;
mod peers;
mod programs;
mod residents;
mod rig;
mod runs;
mod scale;
mod schemas;
mod soak;
mod takeover;

use std::fs;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use serde_json::{Value, json};
use wvm::operator::Operator;
use wvm_types::Object;

use crate::rig::{in_repository, on_a_fleet};

#[derive(Parser)]
struct Options {
    /// All but the trials, if none is named
    parts: Vec<Part>,
    /// A folder of scripts that measure other tools
    #[arg(long)]
    peers: Option<String>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
    /// Prints the memory that so many keys take in a fresh process
    #[arg(long, hide = true)]
    keys: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
enum Part {
    Runs,
    Syncs,
    Cold,
    Takeover,
    Fan,
    Members,
    Edge,
    History,
    Parked,
    Authoring,
    Programs,
    Packs,
    Gauges,
    Log,
    Keys,
    Quiet,
    Incidents,
    Console,
    Residents,
    Schemas,
    // The trials.
    Overload,
    Soak,
}

impl Part {
    async fn measure(self) -> Result<Value> {
        match self {
            Self::Runs => on_a_fleet(3, "", async |it| runs::measure(it).await).await,
            Self::Syncs => on_a_fleet(3, "", runs::slow_syncs).await,
            Self::Cold => on_a_fleet(5, "", async |it| runs::cold(it).await).await,
            Self::Takeover => on_a_fleet(3, "", takeover::measure).await,
            Self::Fan => {
                let of = async |hosts| on_a_fleet(hosts, "", async |it| scale::fan(it).await).await;
                Ok(json!({"10": of(10).await?, "100": of(100).await?}))
            }
            Self::Members => on_a_fleet(2, "", members::measure).await,
            Self::Edge => on_a_fleet(5, "", edge::measure).await,
            Self::History => on_a_fleet(3, "", scale::history).await,
            Self::Parked => on_a_fleet(1, "", async |it| scale::parked(it).await).await,
            Self::Authoring => on_a_fleet(1, "", async |it| authoring::measure(it)).await,
            Self::Programs => on_a_fleet(3, "", programs::measure).await,
            Self::Packs => packs::measure().await,
            Self::Gauges => events::graph(),
            Self::Log => on_a_fleet(3, "", async |it| events::log(it, &Operator::open(&it.home())?).await).await,
            Self::Keys => on_a_fleet(1, "", async |it| events::many_keys(it, &Operator::open(&it.home())?).await).await,
            Self::Quiet => {
                let logs = on_a_fleet(1, "", async |it| events::idle_logs(it, &Operator::open(&it.home())?).await);
                let windows = on_a_fleet(1, "", async |it| {
                    Ok(events::bytes_per_sample(it, &Operator::open(&it.home())?).await?.into())
                });
                Ok(json!({"idle_logs": logs.await?, "bytes_per_sample_in_a_window": windows.await?}))
            }
            Self::Incidents => Box::pin(incidents::measure()).await,
            Self::Console => on_a_fleet(3, "", console::measure).await,
            Self::Residents => Ok(json!({
                "moving": on_a_fleet(2, "", async |it| residents::moving(it).await).await?,
                "names": on_a_fleet(10, "", async |it| residents::names(it).await).await?,
            })),
            Self::Schemas => Box::pin(schemas::measure()).await,
            Self::Overload => on_a_fleet(1, overload::ADAPTERS, async |it| overload::measure(it).await).await,
            Self::Soak => on_a_fleet(3, soak::SETTINGS, async |it| soak::measure(it).await).await,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    wvm_fleet::tls::install_provider();
    let Options { mut parts, peers, keys, .. } = Options::parse();
    if let Some(count) = keys {
        return events::keys(count);
    }
    if parts.is_empty() {
        parts.extend(Part::value_variants().iter().filter(|part| **part < Part::Overload));
    }
    if parts.contains(&Part::Soak) {
        ensure!(parts.len() == 1 && peers.is_none(), "run `soak` alone: it changes the clock");
        soak::take_the_clock()?;
    }
    let (before, mut results) = (cpu_ticks()?, Object::new());
    let peers = peers.map(|folder| peers::measure(&in_repository(&folder))).transpose()?;
    for part in parts {
        let (name, figures) = (part.to_possible_value().unwrap_or_default(), Box::pin(part.measure()).await?);
        eprintln!("{}: {figures}", name.get_name());
        results.insert(name.get_name().into(), figures);
    }
    let ratios = peers.as_ref().zip(results.get("runs")).map(|(peers, ours)| peers::ratios(peers, ours));
    let after = cpu_ticks()?;
    let steal = (100.0 * (after.0 - before.0) / (after.1 - before.1)).round();
    let version = env!("CARGO_PKG_VERSION");
    println!(
        "{:#}",
        json!({"version": version, "cpu_steal_pct": steal, "results": results, "peers": peers, "times_better": ratios})
    );
    Ok(())
}

/// The ticks stolen by the hypervisor, and all ticks.
fn cpu_ticks() -> Result<(f64, f64)> {
    let ticks: Vec<f64> = fs::read_to_string("/proc/stat")?
        .split_whitespace()
        .skip(1)
        .take(8)
        .map(str::parse)
        .collect::<Result<_, _>>()?;
    Ok((ticks[7], ticks.iter().sum()))
}
