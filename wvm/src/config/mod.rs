//! A host's file, `wvm.toml`, with the fragments in `wvm.d`.

mod identity;
mod listener;
mod sources;

use bytesize::ByteSize;
use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};
use wvm_node::Limits;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_adapters::{AdaptersSpec, Grant, SecretSource, Secrets};
use wvm_fleet::RelayedAddress;
use wvm_jacket::Calendar;
use wvm_registry::oci::Address;
use wvm_types::{Export, Labels, Name, Problems, Selector, Several, Short, Span, limits};

use self::listener::ListenerSpec;
pub use self::{
    listener::{Endpoint, Listening},
    sources::{FRAGMENTS_DIR, HostSources},
};
use crate::policy::Delegation;
use wvm_author::files;

pub const DEFAULT_PORT: u16 = 7400;
/// In the state folder: the hosts that `wvm join` heard of, for a file that has no `peers`.
pub const SEEDS_FILE: &str = "seeds";
const SHORTEST_TOKEN: usize = 16;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostFile {
    version: Option<u32>,
    /// That of the certificate, if left out. After loading it is missing only if that cannot be read.
    pub name: Option<Name>,
    /// After loading, whether the file left the name out.
    #[serde(skip)]
    pub is_nameless: bool,
    /// The default is 0.0.0.0:7400.
    listen: Option<SocketAddr>,
    advertise: Option<String>,
    /// Listen for nobody, and be reached through relays, as behind NAT.
    #[serde(default)]
    pub dial_out: bool,
    /// The members that may be its relays. The default is any.
    pub relays: Option<Selector>,
    #[serde(default)]
    peers: Vec<String>,
    /// Those of the certificate, if left out.
    pub labels: Option<Labels>,
    /// After loading, the file's `labels` if `wvm label` has since given the host others.
    #[serde(skip)]
    pub superseded_labels: Option<Labels>,
    /// The worklets that this host wants to see.
    #[serde(default)]
    pub interest: Several<Name>,
    #[serde(default = "default_state_dir")]
    pub state_dir: PathBuf,
    /// The key of the fleet's CA, on a host that enrols others.
    pub authority: Option<PathBuf>,
    pub ingest: Option<Ingest>,
    #[serde(default)]
    listener: Vec<ListenerSpec>,
    /// After loading, those of `listener`.
    #[serde(skip)]
    pub listeners: Vec<Arc<Listening>>,
    /// The repositories that are asked for a module that no host has.
    #[serde(default)]
    pub registries: Several<Address>,
    pub nats: Option<Short<Nats>>,
    /// The services that it offers by name.
    #[serde(default)]
    pub export: Vec<Short<Export>>,
    #[serde(default)]
    pub limits: Limits,
    /// When steps that may change this host can start.
    #[serde(default)]
    pub maintenance: Calendar,
    #[serde(default)]
    pub telemetry: Telemetry,
    /// What adapters refer to as `${secret.NAME}`.
    #[serde(default)]
    secrets: std::collections::BTreeMap<Name, SecretSource>,
    #[serde(default)]
    pub adapters: AdaptersSpec,
    #[serde(default)]
    pub grant: Vec<Grant>,
    /// Who may sign further adapters and grants for this host, and within what bounds.
    pub policy: Option<Delegation>,
}

pub fn default_listen() -> SocketAddr {
    ([0, 0, 0, 0], DEFAULT_PORT).into()
}

pub fn default_state_dir() -> PathBuf {
    "state".into()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ingest {
    pub listen: SocketAddr,
    /// After loading, the token from wherever it was given.
    #[serde(default)]
    pub token: String,
    token_file: Option<PathBuf>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Telemetry {
    /// Where `/metrics`, `/healthz` and `/readyz` are served, to anyone.
    pub listen: Option<SocketAddr>,
    /// The URL that spans are posted to, as OTLP in JSON.
    pub traces: Option<String>,
}

/// The broker that events cross between hosts by.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Nats {
    /// One server, or several with commas between.
    url: String,
    pub user: Option<String>,
    pub password: Option<String>,
    pub token: Option<String>,
    pub ca: Option<PathBuf>,
}

impl From<String> for Nats {
    fn from(url: String) -> Self {
        Self { url, ..Self::default() }
    }
}

impl Nats {
    pub fn servers(&self) -> Result<Vec<async_nats::ServerAddr>, String> {
        let parse = |url: &str| {
            url.trim().parse().map_err(|why| format!("write it as \"nats://HOST:4222\" or \"tls://HOST:4222\": {why}"))
        };
        self.url.split(',').map(parse).collect()
    }

    fn resolve(&mut self, base: &Path) -> Result<(), String> {
        self.ca = self.ca.as_ref().map(|path| base.join(path));
        match &self.ca {
            _ if self.url.contains('@') => Err("give `user` and `password`, or `token`, as keys of their own".into()),
            _ if self.user.is_some() != self.password.is_some() => Err("`user` and `password` go together".into()),
            Some(ca) if !ca.is_file() => Err(format!("there is no file {}", ca.display())),
            _ => self.servers().map(drop),
        }
    }
}

impl HostFile {
    /// Reads and checks the file. Its paths are then absolute.
    pub fn load(path: &Path) -> Result<Self> {
        HostSources::read(path)?.load(&[])
    }

    fn check(&mut self, base: &Path, problems: &mut Problems) {
        problems.check_version(self.version);
        if let Some(name) = &self.name {
            problems.take("name", Name::of_host(name.as_str()));
        }
        self.state_dir = base.join(&self.state_dir);
        self.complete_from_state();
        self.authority = self.authority.as_ref().map(|key| base.join(key));
        if self.listen().port() == 0 {
            problems.add("listen", "give a fixed port: other hosts remember it");
        }
        problems.add_if([
            (
                self.dial_out && self.listen.is_some(),
                "listen",
                "a host with `dial_out` listens for nobody: remove `listen`",
            ),
            (
                self.dial_out && self.advertise.is_some(),
                "advertise",
                "a host with `dial_out` has no address: remove `advertise`",
            ),
            (
                self.dial_out && self.authority.is_some(),
                "authority",
                "a host with `dial_out` cannot be reached by those who join",
            ),
            (!self.dial_out && self.relays.is_some(), "relays", "`relays` is for a host with `dial_out = true`"),
        ]);
        self.advertise = self
            .advertise
            .as_ref()
            .and_then(|address| problems.take("advertise", with_port(address, self.listen().port())));
        for (index, peer) in self.peers.iter_mut().enumerate() {
            *peer = problems.take(format!("peers/{index}"), check_address(peer)).unwrap_or_default();
        }
        if self.labels.as_ref().is_some_and(|labels| labels.len() > limits::LABELS) {
            problems.add("labels", format!("a host has at most {} labels", limits::LABELS));
        }
        if self.interest.len() > limits::INTERESTS {
            problems.add("interest", format!("a host has an interest in at most {} worklets", limits::INTERESTS));
        }
        if !(ByteSize::mib(2)..=ByteSize::gib(4)).contains(&self.limits.junction_memory) {
            problems.add("limits/junction_memory", "`junction_memory` is from \"2 MiB\" to \"4 GiB\"");
        }
        if !(limits::MIB..=limits::MODULE_BYTES).contains(&self.limits.module_bytes()) {
            problems.add(
                "limits/module_size",
                format!("`module_size` is from 1 MiB to {}", limits::size(limits::MODULE_BYTES)),
            );
        }
        if !(10..=limits::RUNS_HELD).contains(&self.limits.runs) {
            problems.add("limits/runs", format!("`runs` is from 10 to {}", limits::RUNS_HELD));
        }
        if self.limits.compile_time < Span::seconds(1) {
            problems.add("limits/compile_time", "`compile_time` is at least 1s");
        }
        if !(1..=limits::JUNCTIONS_RUNNING).contains(&self.limits.junctions) {
            problems.add("limits/junctions", format!("`junctions` is from 1 to {}", limits::JUNCTIONS_RUNNING));
        }
        if let Some(ingest) = &mut self.ingest {
            problems.take("ingest", ingest.resolve(base));
        }
        let listeners = self.listener.iter().enumerate();
        self.listeners =
            listeners.map(|(index, it)| Arc::new(it.compile(&format!("listener/{index}"), problems))).collect();
        let mut exported = std::collections::BTreeSet::new();
        for (index, Short(export)) in self.export.iter().enumerate() {
            let once =
                |(name, _)| exported.insert(name).then_some(()).ok_or("an earlier export has that name".to_owned());
            problems.take(format!("export/{index}"), export.parse().and_then(once));
        }
        if let Some(Short(nats)) = &mut self.nats {
            problems.take("nats", nats.resolve(base));
        }
        problems.add_if([(
            self.telemetry
                .traces
                .as_ref()
                .is_some_and(|url| !reqwest::Url::parse(url).is_ok_and(|it| it.scheme().starts_with("http"))),
            "telemetry/traces",
            "write the collector's URL for OTLP over HTTP, as in \"http://127.0.0.1:4318/v1/traces\"",
        )]);
        let secrets = Secrets::read(&self.secrets, base, problems);
        self.adapters.check(base, secrets, problems);
        for (index, grant) in self.grant.iter().enumerate() {
            grant.check(&format!("grant/{index}"), problems);
        }
        if let Some(delegation) = &mut self.policy {
            delegation.check(base, self.secrets.keys(), problems);
        }
    }

    /// The files and folders besides its own text that hold this host's keys and secrets.
    pub fn private_paths(&self, base: &Path) -> Vec<PathBuf> {
        let secrets = self.secrets.values().filter_map(|secret| secret.file(base));
        let token = self.ingest.iter().filter_map(|ingest| Some(base.join(ingest.token_file.as_ref()?)));
        secrets.chain(token).chain(self.authority.clone()).chain([self.state_dir.clone()]).collect()
    }

    pub fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or_else(default_listen)
    }

    /// Its name, for a message.
    pub fn title(&self) -> &str {
        self.name.as_ref().map_or("this host", Name::as_str)
    }

    /// Where other hosts and operators reach this one. If it dials out, its relays are added as it finds them.
    pub fn address(&self) -> String {
        if self.dial_out {
            return RelayedAddress { host: self.title(), relays: Vec::new() }.to_string();
        }
        self.advertise.clone().or_else(|| self.address_seen()).unwrap_or_else(|| default_address(self.listen()))
    }

    /// The hosts through which to find the fleet.
    pub fn seeds(&self) -> Vec<String> {
        if !self.peers.is_empty() {
            return self.peers.clone();
        }
        std::fs::read_to_string(self.state_dir.join(SEEDS_FILE))
            .unwrap_or_default()
            .lines()
            .map(str::to_owned)
            .collect()
    }

    pub fn identity_dir(&self) -> PathBuf {
        identity_dir(&self.state_dir)
    }
}

impl Ingest {
    fn resolve(&mut self, base: &Path) -> Result<(), String> {
        match &self.token_file {
            Some(_) if !self.token.is_empty() => return Err("give `token` or `token_file`, not both".into()),
            Some(file) => {
                self.token = files::text(&base.join(file), limits::KIB).map_err(|why| format!("{why:#}"))?.trim().into()
            }
            None => {}
        }
        if self.token.len() < SHORTEST_TOKEN {
            return Err(format!(
                "give a `token` or a `token_file`, with a secret of at least {SHORTEST_TOKEN} characters"
            ));
        }
        Ok(())
    }
}

pub fn identity_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("identity")
}

pub fn machine_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn default_address(listen: SocketAddr) -> String {
    if listen.ip().is_unspecified() { format!("{}:{}", machine_name(), listen.port()) } else { listen.to_string() }
}

/// `host:port`, with the usual port if it was left out.
pub fn check_address(text: &str) -> Result<String, String> {
    with_port(text, DEFAULT_PORT)
}

pub fn with_port(text: &str, port: u16) -> Result<String, String> {
    match text.trim().parse::<http::uri::Authority>() {
        Ok(address) if address.port_u16().is_some() && !text.contains('@') => Ok(address.to_string()),
        Ok(address) if address.host() == address.as_str() => Ok(format!("{address}:{port}")),
        _ => Err(format!("{text:?} is not an address: write \"host:port\", as in \"lb-1.example:{DEFAULT_PORT}\"")),
    }
}
