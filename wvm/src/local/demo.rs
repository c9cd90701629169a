//! `wvm demo`: a local fleet breaks, notices and repairs itself. This only breaks it, and watches.

use std::{
    net::SocketAddr,
    path::Path,
    time::{Duration, Instant},
};

use anstream::println;
use anyhow::{Context as _, Result, bail, ensure};
use rustix::process::{self, Signal, WaitOptions};
use serde_json::json;
use wvm_fleet::Enrolment;
use wvm_protocol::{Applied, Gauges, routes};
use wvm_types::{Labels, Name};
use wvm_worklet::{Report, Status};

use super::{
    Fleet,
    demo_service::{fetch, lifeline, pid_file},
    free_port,
};
use crate::{
    cli::{Follower, paint, stop_signal},
    console,
    operator::Operator,
    pidfile,
};
use wvm_author::{GAUGE_FILE, GaugeFiles, MANIFEST_FILE, Own};

const HOSTS: [(&str, &str); 3] = [("lb-1", "lb"), ("web-1", "web"), ("web-2", "web")];
const VICTIM: &str = "web-1";
const BREAK_EVERY: Duration = Duration::from_secs(35);
const PATIENCE: Duration = Duration::from_secs(120);

pub async fn demo(with_console: bool) -> Result<()> {
    let stopped = stop_signal()?;
    let dir = tempfile::Builder::new().prefix("wvm-demo-").tempdir()?;
    let _lifeline = pidfile::hold(&lifeline(dir.path()))?;
    // The services outlive the commands that start them. This way they become ours to wait for.
    process::set_child_subreaper(Some(process::getpid()))?;
    let mut fleet = Fleet::open(dir.path())?;
    let whole = async {
        tokio::time::timeout(PATIENCE, play(&mut fleet)).await.context("the demo did not end in time")??;
        if with_console { Box::pin(show(&fleet)).await } else { Ok(()) }
    };
    let result = tokio::select! {
        result = whole => result,
        () = stopped => if with_console { Ok(()) } else { Err(anyhow::anyhow!("interrupted")) },
    };
    let daemons = fleet.stop().await?;
    let services =
        pidfile::stop(&HOSTS.map(|(name, _)| pid_file(dir.path(), name)), Signal::TERM, Duration::from_secs(2)).await?;
    if result.is_err() {
        let logs =
            fleet.hosts.iter().flat_map(|host| std::fs::read_to_string(fleet.log(&host.name))).collect::<String>();
        logs.lines().filter(|line| !line.contains(" INFO ")).for_each(|line| anstream::eprintln!("{line}"));
    }
    let start = Instant::now();
    while process::wait(WaitOptions::NOHANG).is_ok() && start.elapsed() < Duration::from_secs(2) {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    println!(
        "\nStopped {daemons} daemons and {services} services. Next: `wvm dev` starts a fleet for worklets of your own."
    );
    result
}

fn heading(text: &str) {
    println!("\n{}", paint::bold(text));
}

async fn play(fleet: &mut Fleet) -> Result<()> {
    let (wvm, dir) = (std::env::current_exe()?, fleet.dir.clone());
    heading("1. Three hosts, each with a daemon and a service");
    let balancer = build(fleet, &wvm).await?;
    fleet.start(&wvm, Some(&lifeline(&dir))).await?;
    for (host, (_, role)) in fleet.hosts.iter().zip(HOSTS) {
        println!("  {:<6} role={role:<4} daemon {} on {}", host.name, host.pid, host.address);
    }
    ensure!(visit(balancer).await?, "the services did not start");

    heading("2. A gauge watches the web servers");
    std::fs::write(dir.join(MANIFEST_FILE), include_str!("../../../agents/demo/worklet.toml"))?;
    std::fs::write(dir.join(GAUGE_FILE), include_str!("../../../agents/demo/gauge.toml"))?;
    let (operator, gauge) = (Operator::open(&fleet.home())?, GaugeFiles::load(&dir, Own::Skip)?);
    let applied: Applied =
        operator.call_with(routes::APPLY.json(&gauge.sign(operator.signer())?), &gauge.uploads).await?;
    ensure!(applied.pending.is_empty(), "the gauge did not reach every host: {}", json!(applied.pending));
    let has_sampled = |gauges: Gauges| {
        gauges.gauges.iter().flat_map(|it| &it.hosts).flat_map(|it| it.probes.values()).all(|it| it.sampled.is_some())
    };
    while !has_sampled(operator.call(routes::GAUGES).await?) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    println!(
        "  {} runs on {}. From here on, no command is given.",
        applied.name,
        wvm_types::text::join(&applied.hosts, " and ")
    );

    let pid = pidfile::holder(&pid_file(&dir, VICTIM)).context("the service is not running")?;
    heading(&format!("3. The service on {VICTIM} is killed: kill -9 {}", pid.as_raw_pid()));
    let broken = Instant::now();
    pidfile::stop(&[pid_file(&dir, VICTIM)], Signal::KILL, Duration::from_secs(2)).await?;
    visit(balancer).await?;

    let run = await_run(&operator).await?;
    heading("4. The gauge notices, and a worklet crosses the hosts");
    let run = Follower::new(&operator, true).follow(run, None).await?;
    if run.status != Status::Succeeded {
        bail!("the repair ended as {}", run.status);
    }

    heading(&format!("5. The service answers again, {:.1}s after it was killed", broken.elapsed().as_secs_f32()));
    ensure!(visit(balancer).await?, "the service is still down");
    Ok(())
}

/// Serves the console, and now and then breaks a web server for it to show.
async fn show(fleet: &Fleet) -> Result<()> {
    heading(&format!("6. The console. Every {BREAK_EVERY:?} a web server is killed"));
    let listener = tokio::net::TcpListener::bind((std::net::Ipv4Addr::LOCALHOST, 0)).await?;
    let break_things = async {
        for (name, _) in HOSTS[1..].iter().rev().cycle() {
            tokio::time::sleep(BREAK_EVERY).await;
            pidfile::stop(&[pid_file(&fleet.dir, name)], Signal::KILL, Duration::from_secs(2)).await?;
        }
        Ok(())
    };
    tokio::select! {
        served = console::serve((Operator::open(&fleet.home())?, vec![fleet.dir.clone()]), listener, true, console::announce) => served,
        broken = break_things => broken,
    }
}

/// Writes the hosts' files and starts their services. Gives the balancer's address.
async fn build(fleet: &mut Fleet, wvm: &Path) -> Result<SocketAddr> {
    let addresses = [free_port()?, free_port()?, free_port()?];
    for ((name, role), address) in HOSTS.into_iter().zip(addresses) {
        let mut restart = vec![json!(wvm), json!("demo-service"), json!("--restart"), json!("--dir"), json!(fleet.dir)];
        restart.extend([json!(format!("--name={name}")), json!(format!("--listen={address}"))]);
        if role == "lb" {
            restart.extend(
                HOSTS
                    .iter()
                    .zip(addresses)
                    .skip(1)
                    .map(|((name, _), address)| json!(format!("--backend={name}={address}"))),
            );
        }
        let adapters = format!(
            "[adapters.http.endpoints]\nlocal = \"http://{address}\"\n[adapters.service.units.web]\nrestart = {}\n",
            json!(restart)
        );
        let parse = |text: &str| text.parse::<Name>().map_err(anyhow::Error::msg);
        fleet.add(&Enrolment::host(parse(name)?, Labels::from([(parse("role")?, parse(role)?)])), &adapters)?;
        let args = restart[1..].iter().filter_map(|arg| arg.as_str());
        ensure!(
            tokio::process::Command::new(wvm).args(args).status().await?.success(),
            "the service of {name} did not start"
        );
    }
    Ok(addresses[0])
}

/// Asks the balancer once for each backend, and says whether all answered.
async fn visit(balancer: SocketAddr) -> Result<bool> {
    let mut all = true;
    for _ in 1..HOSTS.len() {
        let (status, text) = fetch(balancer).await?;
        println!("  GET http://{balancer}/  {}  {text}", paint::verdict(status.is_success(), status.as_str()));
        all &= status.is_success();
    }
    Ok(all)
}

async fn await_run(operator: &Operator) -> Result<Report> {
    loop {
        if let Some(run) = operator.call(routes::RUNS.query(&Default::default())).await?.runs.pop() {
            return Ok(run);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
