//! `dev`, `init`, `join`, `serve` and `hosts`.

use std::{net::SocketAddr, path::PathBuf};

use anstream::println;
use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use tracing::Level;
use tracing_subscriber::{Layer as _, filter::Targets, layer::SubscriberExt as _, util::SubscriberInitExt as _};
use wvm_fleet::{Enrolment, RelayedAddress};
use wvm_protocol::Host;
use wvm_types::{Kind, Labels, Name, text::join};

use super::{Exit, Home, Output, Remote, paint, pair, stop_signal};
use crate::{
    config::{DEFAULT_PORT, machine_name, with_port},
    daemon,
    enrol::{self, Site},
    local::{Fleet, MOST_HOSTS},
    pidfile,
};

#[derive(Args)]
pub struct Dev {
    /// The fleet's folder; one that exists is started again as it was
    #[arg(long, default_value = "wvm-dev")]
    dir: PathBuf,
    /// How many hosts [default: 3, or as many as the folder has]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=i64::from(MOST_HOSTS)))]
    hosts: Option<u16>,
    /// Leave the daemons running, and return
    #[arg(long)]
    detach: bool,
    /// Stop the folder's daemons
    #[arg(long, conflicts_with_all = ["hosts", "detach"])]
    stop: bool,
    #[command(flatten)]
    output: Output,
}

impl Dev {
    pub(super) async fn main(self) -> Result<Exit> {
        let mut fleet = Fleet::open(&self.dir)?;
        let (had, dir) = (fleet.hosts.len(), fleet.dir.clone());
        if self.stop {
            ensure!(had > 0, "there is no fleet in {}", dir.display());
            let stopped = fleet.stop().await?;
            return self.output.show(&json!({"stopped": stopped}), |_| println!("Stopped {stopped} daemons."));
        }
        let wanted = self.hosts.map_or(if had == 0 { 3 } else { had }, usize::from);
        ensure!(wanted >= had, "{} has {had} hosts already: use another folder for fewer", dir.display());
        let parse = |text: &str| text.parse::<Name>().map_err(anyhow::Error::msg);
        for number in had + 1..=wanted {
            fleet.add(
                &Enrolment::host(parse(&format!("host-{number}"))?, Labels::from([(parse("fleet")?, parse("dev")?)])),
                "",
            )?;
        }
        let (stopped, lifeline) = (stop_signal()?, (!self.detach).then(|| dir.join("dev.pid")));
        let _held = lifeline.as_deref().map(pidfile::hold).transpose()?;
        if let Err(why) = fleet.start(&std::env::current_exe()?, lifeline.as_deref()).await {
            fleet.abandon()?;
            return Err(why);
        }
        self.output.show(&fleet, |fleet| {
            let row = |it: &crate::local::Host| {
                [it.name.to_string(), it.pid.to_string(), it.address.clone(), it.config.display().to_string()]
            };
            paint::table(["HOST", "PID", "ADDRESS", "FILE"], fleet.hosts.iter().map(row));
            println!("\nTo use this fleet:  export WVM_HOME={}", quoted(&fleet.home()));
            println!(
                "To stop it:         {}",
                if self.detach { format!("wvm dev --dir {} --stop", quoted(&dir)) } else { "Ctrl-C".into() }
            );
        })?;
        if !self.detach {
            stopped.await;
            fleet.stop().await?;
        }
        Ok(Exit::Succeeded)
    }
}

/// A path as a shell would need it.
fn quoted(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[derive(Args)]
struct SiteArgs {
    /// The host's file
    #[arg(long, default_value = "wvm.toml", value_name = "FILE")]
    config: PathBuf,
    /// Where the host keeps its keys, journal and modules [default: `state`, beside the file]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Where the daemon listens [default: 0.0.0.0:7400]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Where others reach it, if that is not where it listens
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
}

impl SiteArgs {
    fn site(self) -> Result<Site> {
        let Self { config, state_dir, listen, advertise } = self;
        let port = listen.map_or(DEFAULT_PORT, |listen| listen.port());
        let advertise = advertise.map(|text| with_port(&text, port)).transpose().map_err(anyhow::Error::msg)?;
        Ok(Site { config, state_dir, listen, advertise, dial_out: false })
    }
}

#[derive(Args)]
pub struct Init {
    /// The first host's name [default: this machine's]
    #[arg(long, value_parser = Name::of_host)]
    name: Option<Name>,
    /// A label of the first host
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = pair::<Name, Name>)]
    labels: Vec<(Name, Name)>,
    /// The first operator's name; they have the role `admin`
    #[arg(long, default_value = "admin")]
    operator: Name,
    #[command(flatten)]
    site: SiteArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    home: Home,
}

impl Init {
    pub(super) fn main(self) -> Result<Exit> {
        let name = self
            .name
            .map_or_else(|| Name::of_host(&machine_name()), Ok)
            .map_err(|why| anyhow::anyhow!("{why}: give --name"))?;
        let (site, home) = (self.site.site()?, self.home.path()?);
        let address = enrol::init(
            &site,
            &Enrolment::host(name.clone(), self.labels.into_iter().collect()),
            self.operator.clone(),
            &home,
        )?;
        let made =
            json!({"host": name, "address": address, "config": site.config, "operator": self.operator, "home": home});
        self.output.show(&made, |_| {
            println!(
                "Made a fleet. Its first host is {name}, at {address}; operator {} is in {}.\n",
                self.operator,
                home.display()
            );
            println!(
                "Start the host:  wvm serve --config {}\nAdd another:     wvm invite NAME --label role=web",
                quoted(&site.config)
            );
        })
    }
}

#[derive(Args)]
pub struct Join {
    /// What `wvm invite` printed, or `-` to read it from standard input
    token: String,
    /// With a token for many hosts, this host's name [default: that in its file, or else this machine's]
    #[arg(long, value_parser = Name::of_host)]
    name: Option<Name>,
    /// Listen for nobody, and be reached through other members, as behind NAT
    #[arg(long, conflicts_with_all = ["listen", "advertise"])]
    dial_out: bool,
    #[command(flatten)]
    site: SiteArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    home: Home,
}

impl Join {
    pub(super) async fn main(self) -> Result<Exit> {
        let token = if self.token == "-" {
            wvm_author::files::text("/dev/stdin".as_ref(), wvm_types::limits::FILE_BYTES)?
        } else {
            self.token
        };
        let (site, home) = (Site { dial_out: self.dial_out, ..self.site.site()? }, self.home.path()?);
        let enrol::Joined { identity: joined, is_repeat } =
            enrol::join(token.parse()?, self.name, &site, &home).await?;
        let place = if joined.kind == Kind::Host { &site.config } else { &home };
        self.output.show(
            &json!({"kind": joined.kind, "name": joined.name, "path": place, "expires": joined.not_after}),
            |_| match joined.kind {
                Kind::Host if is_repeat => println!("This is {joined} already, so nothing was done."),
                Kind::Host => println!("Joined as {joined}. Start it with: wvm serve --config {}", quoted(place)),
                Kind::Operator => println!("Joined as {joined}, in {}. Try: wvm hosts", place.display()),
            },
        )
    }
}

#[derive(Args)]
pub struct Serve {
    /// The host's file
    #[arg(long, default_value = "wvm.toml", value_name = "FILE")]
    config: PathBuf,
    /// error, warn, info or debug
    #[arg(long, env = "WVM_LOG", default_value = "info", value_name = "LEVEL")]
    log: Level,
    /// `json` is one object a line
    #[arg(long, env = "WVM_LOG_FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
    /// Exit when the process that has locked this file does
    #[arg(long, hide = true)]
    lifeline: Option<PathBuf>,
}

impl Serve {
    pub(super) async fn main(self) -> Result<Exit> {
        // The log may be on a disk that is full, and reporting that there too would panic.
        let lines =
            tracing_subscriber::fmt::layer().with_target(false).log_internal_errors(false).with_writer(std::io::stderr);
        let lines = if self.log_format == "json" { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
        tracing_subscriber::registry().with(lines).with(Targets::new().with_target("wvm", self.log)).init();
        daemon::serve(&self.config, pidfile::outlive(self.lifeline.as_deref())).await.map(|()| Exit::Succeeded)
    }
}

fn state(host: &Host) -> String {
    let states = [
        Some(if host.alive { "up" } else { "down" }),
        host.draining.then_some("draining"),
        host.ephemeral.map(|_| "ephemeral"),
    ];
    join(states.into_iter().flatten(), ", ")
}

pub(super) async fn hosts(remote: &Remote) -> Result<Exit> {
    remote.output.show(&remote.operator().await?.hosts().await?, |listed| {
        let name_at = |address: &str| {
            listed.hosts.iter().find(|it| it.address == address).map_or(address.to_owned(), |it| it.name.to_string())
        };
        let row = |host: &Host| {
            let labels = join(host.labels.iter().map(|(key, value)| format!("{key}={value}")), ",");
            let address = match RelayedAddress::parse(&host.address).map(|address| address.relays) {
                Some(relays) if relays.is_empty() || !host.alive => "dials out".into(),
                Some(relays) => format!("through {}", join(relays.into_iter().map(name_at), ", ")),
                None => host.address.clone(),
            };
            [host.name.to_string(), state(host), address, labels]
        };
        paint::table(["HOST", "STATE", "ADDRESS", "LABELS"], listed.hosts.iter().map(row));
    })
}
